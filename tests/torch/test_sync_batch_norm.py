"""Batch normalisation over all ranks, with hvdp's layer, torch's, or a converted one."""

import copy
import itertools
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvdp.torch as hvd
from tests.gpu import streams
from tests.gpu.conftest import gpus, pretending, real  # noqa: F401
from tests.gpu.test_torch import HOST_TRAFFIC, place
from tests.harness import on_ranks
from tests.torch.loops import World, check, sgd

convert = hvd.SyncBatchNorm.convert_sync_batchnorm


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        how = (self.weight, self.bias, self.training, self.momentum, self.eps)
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, *how).tanh()


class TorchsWithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Branches(nn.Module):
    def __init__(self, norm, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = (nn.Sequential(nn.Linear(6, 4), norm(4)) for _ in range(2))
        self.again, self.head, self.reentrant = self.left[1], nn.Linear(4, 2), reentrant

    def forward(self, x):
        x = x.detach().requires_grad_()
        left = checkpoint(self.left, x, use_reentrant=self.reentrant)
        return self.head(self.again(left.sin() + self.right(x).cos()))


def train(world, model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        world.loss(model, step).backward()
        optimizer.step()
    return model


NORMS = {
    "plain": nn.BatchNorm1d,
    "torch's": nn.SyncBatchNorm,
    "torch's, bare": lambda n: nn.SyncBatchNorm(n, affine=False, track_running_stats=False),
    "torch's, frozen": lambda n: nn.SyncBatchNorm(n, momentum=None).requires_grad_(False),
    "torch's subclass": TorchsWithActivation,
    "subclass": WithActivation,
    "lazy": lambda _: nn.LazyBatchNorm1d(),
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_converted_model_trains_as_one_process_does(kind):
    def loop(world):
        model = Branches(NORMS[kind], reentrant=kind == "plain").double()
        optimizer, before = sgd(model), list(model.parameters())
        if world.distributed:
            assert convert(model) is model and model.again is model.left[1]
            assert list(map(id, model.parameters())) == list(map(id, before))
        if kind == "lazy":
            model(world.batch(9)[0])
        train(world, model, world.wrap(optimizer, model))
        return train(world, twin := pickle.loads(pickle.dumps(model)), world.wrap(sgd(twin)))

    check(loop, 3, tolerance=1e-9)


@pytest.mark.parametrize("kind", [kind for kind in NORMS if kind.startswith("torch's")])
def test_torchs_layer_works_when_hvdp_sees_only_the_parameters(kind):
    def loop(world):
        model, teacher = (Branches(NORMS[kind]).double() for _ in range(2))
        trained = [param for param in model.parameters() if param.requires_grad]
        train(world, model, world.wrap(torch.optim.SGD(trained, 0.1), model))
        if world.distributed:
            hvd.broadcast_parameters(teacher.state_dict(), 0)
        means = [world.average(world.loss(each, 5)) for each in (teacher, copy.deepcopy(model))]
        assert b"hvdp" not in pickle.dumps(model) and isinstance(model.again, nn.SyncBatchNorm)
        if 1 in world.ranks:  # these involve no other rank
            model.eval()(world.batch(6)[0])
            Branches(NORMS[kind]).double()(world.batch(6)[0])
        return model, means

    check(loop, 3, tolerance=1e-9)


ROWS = (6, 0, 1)
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random_parts(seed, *shape):
    """Every rank's rows of a batch."""
    return torch.randn(sum(ROWS), *shape, generator=torch.Generator().manual_seed(seed))


def own(joined):
    return joined.split(ROWS)[hvd.rank()]


def layers(**options):
    """hvdp's layer, and torch's in float64 for the joined batches. Both take any shape."""
    reference = nn.SyncBatchNorm(3, dtype=torch.float64, **options)
    with torch.no_grad():
        for param in reference.parameters():
            param.copy_(torch.tensor([0.5, 0, -2]))
    return convert(copy.deepcopy(reference)), reference


def assert_near(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def compare_first_derivatives(device):
    def channels_last(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1)

    def strided(x):
        return torch.stack([x, x], -1)[..., 0]

    layouts = (torch.clone, channels_last, strided)
    cases = [((), torch.clone, torch.clone), ((2, 3, 2), channels_last, channels_last)]
    cases += [((4, 5), *pair) for pair in itertools.product(layouts, repeat=2)]
    for dtype, (shape, x_layout, dy_layout) in itertools.product(TOLERANCES, cases):
        layer, reference = layers(affine=x_layout is not strided)
        # Weights in float32 beside a narrower input are what autocast gives.
        layer.to(device, dtype if dy_layout is strided else torch.promote_types(dtype, torch.float))
        x, dy = (random_parts(seed, 3, *shape).add(2).to(dtype) for seed in range(2))
        mine, x = x_layout(own(x).to(device)).requires_grad_(), x.double().requires_grad_()
        out, expected = layer(mine), reference(x)
        out.backward(dy_layout(own(dy).to(device)))
        expected.backward(dy.double())
        assert out.dtype == dtype
        assert_near(out, own(expected), dtype)
        assert_near(mine.grad, own(x.grad), dtype)
        for actual, wanted in zip(layer.buffers(), reference.buffers(), strict=True):
            assert_near(actual, wanted.double(), dtype)
        for actual, wanted in zip(layer.parameters(), reference.parameters(), strict=True):
            scale = dy.numel() ** 0.5  # each rank's sum is rounded
            total = hvd.allreduce(actual.grad.double(), op=hvd.Sum)
            assert_near(total / scale, wanted.grad / scale, dtype)


def compare_higher_derivatives(device):
    """A gradient penalty, and a penalty on that penalty's gradient."""

    def gradients(layer, x, order, of_input):
        x = x.detach().requires_grad_(of_input)
        loss, of = layer(x).sin().sum(), [x] if of_input else [layer.weight]
        for _ in range(order - 1):
            (gradient,) = torch.autograd.grad(loss, of, create_graph=True)
            loss = gradient.sin().sum() if of_input else gradient.sum()
        return torch.autograd.grad(loss, [layer.weight, layer.bias, *of])

    def by_hand(x):
        """Autograd takes torch's own layer to have constant statistics in a third derivative."""
        variance, mean = torch.var_mean(x, (0, 2), correction=0, keepdim=True)
        return (x - mean) / (variance + 1e-5).sqrt() * by_hand.weight[:, None] + by_hand.bias[
            :, None
        ]

    x = random_parts(0, 3, 4).double() + 5
    for order, of_input in itertools.product((2, 3), (True, False)):
        layer, reference = layers()
        by_hand.weight, by_hand.bias = reference.parameters()
        *actual, dx = gradients(layer.to(device), own(x).to(device), order, of_input)
        *expected, whole = gradients(reference if order == 2 else by_hand, x, order, of_input)
        total = hvd.allreduce(torch.stack(actual), op=hvd.Sum)
        assert_near(total, torch.stack(expected), torch.float64)
        if of_input:
            assert_near(dx, own(whole), torch.float64)


@pytest.mark.parametrize("compare", [compare_first_derivatives, compare_higher_derivatives])
def test_uneven_batches_give_the_values_of_the_joined_batch(compare):
    on_ranks(3, compare, "cpu")


@pytest.mark.xdist_group("gpu")
def test_a_gpu_gives_those_values_with_the_fused_kernels_and_reads_nothing(gpus):  # noqa: F811
    def run():
        compare_first_derivatives(place())
        compare_higher_derivatives(place())
        x = torch.ones(2, 3, device=place(), requires_grad=True)
        layer = hvd.SyncBatchNorm(3).to(place())
        streams.counts.clear()
        layer(x).sum().backward()
        assert not streams.counts[HOST_TRAFFIC]
        assert x.is_cuda or streams.counts["batch_norm_backward_elemt"] == 1

    gpus(3, run)


def test_only_the_input_and_the_statistics_are_kept_for_backward():
    def run():
        for dtype in (torch.bfloat16, torch.float32):
            x, kept = torch.randn(8, 16, 32, 32, dtype=dtype, requires_grad=True), {}

            def keep(tensor, kept=kept):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                out = hvd.SyncBatchNorm(16)(x)
            assert kept.pop(x.data_ptr()) == x.nbytes and sum(kept.values()) <= 16 * 40
            # Nor does anything else hold the input or the output, once the pass has run.
            hidden = x.clone()
            out = hvd.SyncBatchNorm(16)(hidden).relu_()
            hidden, loss, out = weakref.ref(hidden), out.sum(), weakref.ref(out)
            loss.backward()
            assert hidden() is None and out() is None

    on_ranks(3, run)


def test_branches_may_run_on_threads_in_any_order():
    def run():
        model, reference = convert(Branches(nn.BatchNorm1d)), Branches(nn.BatchNorm1d)
        x, rank = World(3).batch(0)[0].float(), hvd.rank()
        names = ["left", "right"][:: -1 if rank == 1 else 1]
        with ThreadPoolExecutor(2) as pool:
            outs = pool.map(lambda name: getattr(model, name)(x.chunk(3)[rank]), names)
        for name, out in zip(names, outs, strict=True):
            torch.testing.assert_close(out, getattr(reference, name)(x).chunk(3)[rank])

    on_ranks(3, run)


def test_a_process_set_and_a_frozen_mode_are_respected():
    def run():
        hvd.init(process_sets=[pair := hvd.ProcessSet([0, 2])])
        x, rank = World(3).batch(0)[0].float().chunk(3), hvd.rank()
        layer = convert(nn.BatchNorm1d(6), pair)
        joined = x[1] if rank == 1 else torch.cat([x[rank], x[2 - rank]])
        torch.testing.assert_close(layer(x[rank]), nn.BatchNorm1d(6)(joined)[:4])
        frozen = convert(nn.BatchNorm1d(6).eval().requires_grad_(False))
        assert type(frozen) is hvd.SyncBatchNorm
        assert not frozen.training and not frozen.weight.requires_grad

    on_ranks(3, run, init=False)


def test_what_would_stay_local_is_refused():
    class ByHand(nn.BatchNorm1d):
        def forward(self, x):
            return x - x.mean(0)

    def run():
        world = World(hvd.size(), hvd.rank())
        with pytest.raises(ValueError, match=r"ByHand does not call .* hvd\.SyncBatchNorm"):
            convert(ByHand(6))(torch.ones(2, 6))
        model = Branches(nn.BatchNorm1d).double()
        optimizer = world.wrap(sgd(model), model)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        with pytest.raises(ValueError, match=r"added after .*hvd\.SyncBatchNorm\.convert"):
            train(world, model, optimizer)

    on_ranks(2, run)


def test_torchs_layer_works_in_a_compiled_model():
    def loop(world):
        model = nn.Sequential(nn.Linear(6, 2), nn.SyncBatchNorm(2)).double()
        nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
        optimizer = world.wrap(sgd(model), model)
        if not world.distributed:
            return train(world, model, optimizer), model.eval()(World(2).batch(0)[0])
        train(world, torch.compile(model, backend="eager"), optimizer)
        whole = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
        return model.eval(), whole(World(2).batch(0)[0])

    check(loop, tolerance=1e-9)


def test_the_compiler_stays_out_of_a_backward_pass_inside_a_compiled_step():
    def run():
        def step(layer, x):
            layer(x).sin().sum().backward()

        (layer, reference), x = layers(), random_parts(0, 3).double().requires_grad_()
        mine = own(x).detach().requires_grad_()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.compile(step, backend="eager")(layer, mine)
        assert [each for each in caught if "hvdp" in str(each.message)] == []
        step(reference, x)
        assert_near(mine.grad, own(x.grad), torch.float64)

    on_ranks(3, run)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("then", ["retry", "skip"])
def test_a_pass_that_fails_on_one_rank_between_the_layers_fails_on_all(then, named):
    def out_of_memory(_):
        raise MemoryError

    def loop(world):
        torch.manual_seed(0)
        norm = hvd.SyncBatchNorm if world.distributed else nn.BatchNorm1d
        layers = [norm(8, affine=named), nn.Linear(8, 8), norm(8, affine=named), nn.Linear(8, 2)]
        model = nn.Sequential(nn.Linear(6, 8), *layers).double()
        optimizer = world.wrap(sgd(model), model)
        for step in range(5):
            if step % 2:
                x, y = world.batch(step)
                hidden = model[:3](x)
                if 1 in world.ranks:
                    hidden.register_hook(out_of_memory)
                error, text = (
                    (MemoryError, None) if 1 in world.ranks else (hvd.StepAbortedError, "rank 1 ")
                )
                with pytest.raises(error, match=text):
                    (model[3:](hidden) - y).square().mean().backward()
                if then == "skip":
                    continue
            optimizer.zero_grad()
            world.loss(model, step).backward()
            optimizer.step()
        return model

    check(loop, 3, tolerance=1e-9)
