"""Batch normalisation over all ranks, with hvdp's layer, torch's, or a converted one."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvdp.torch as hvd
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
