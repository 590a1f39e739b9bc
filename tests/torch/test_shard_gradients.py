"""`shard_gradients=True` gives one process's weights, and no use of a weight sees a stale one."""

import contextlib
import copy
import gc
import io
import os
import pickle
import threading
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from hvdp.gradients.transfer import Transfer
from hvdp.torch.elastic.state import ModelStateHandler
from hvdp.torch.sharding.gather import WeightFlat
from tests.harness import on_ranks
from tests.torch import catalogue, generator
from tests.torch.loops import World, check, late_gathers, mlp, replicas, sgd, with_buckets
from tests.torch.test_counts import accumulating

pytestmark = pytest.mark.xdist_group("torch")

HOSTS = ("-H", "localhost:2,127.0.0.1:1")
REFUSED = {
    "line_search_with_a_closure": "LBFGS cannot be sharded",
    "sparse_gradients": "Sparse gradients cannot be sharded",
    "sparse_gradients_sent_dense": "Sparse gradients cannot be sharded",
    "kept_gradients_are_not_overwritten": "kept from an earlier step",
}


def scattered(loop, seconds=0.005):
    """Runs `loop(world)` with the option on every optimizer, and with gathers that are late."""

    def run(world):
        world.options["shard_gradients"] = True
        if world.distributed:
            torch.compiler.reset()  # an earlier test's compilation would make step() wait
        with late_gathers(seconds):
            return loop(world)

    return run


@contextlib.contextmanager
def counting_rounds():
    """Yields a list with an entry for each round of all-reduces."""
    rounds, make = [], Transfer.__init__

    def counted(transfer, plan, hook, reports, verdict, sent):
        rounds.extend([1] * (not verdict.scatters))
        make(transfer, plan, hook, reports, verdict, sent)

    with mock.patch.object(Transfer, "__init__", counted):
        yield rounds


def clip(world, model, optimizer, *arguments):
    if world.distributed:
        return optimizer.clip_grad_norm_(*arguments)
    return clip_grad_norm_(model.parameters(), *arguments)


@pytest.mark.parametrize(
    ("size", "flags", "op"), [(3, HOSTS, hvd.Average), (2, (), hvd.Sum)], ids=["hosts", "Sum"]
)
@pytest.mark.parametrize("function", catalogue.LOOPS, ids=lambda function: function.__name__)
def test_the_catalogue(function, size, flags, op):
    def refused(world):
        with pytest.raises((ValueError, RuntimeError), match=REFUSED[function.__name__]):
            torch.stack([each.sum() for each in function(world, op)])
        return []

    if function.__name__ in REFUSED:
        replicas(scattered(refused), size, flags=flags)
    else:
        check(scattered(lambda world: function(world, op)), size, flags=flags)


@pytest.mark.parametrize("job", range(len(generator.JOBS)))
def test_generated_loops(job):
    for seed in range(job, 16, len(generator.JOBS)):
        generator.check_seed(seed, scattered=True)


class Network(nn.Module):
    """With tied weights, weights that are read without calling their module, and a split one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 2)
        self.attention = nn.MultiheadAttention(8, 2)
        self.wide = nn.Parameter(torch.randn(8, 8200) / 100)
        self.turned = nn.Parameter(torch.randn(8, 8).T / 3)
        self.double()

    def forward(self, x):
        x = self.first(x).tanh() @ self.turned
        x = self.attention(x[None], x[None], x[None])[0][0] + (x @ self.wide) @ self.wide.T
        return self.last(x) + (x @ self.first.weight)[:, :2]


@pytest.mark.parametrize(
    ("size", "flags", "options", "tolerance"),
    [
        (2, (), {}, 1e-10),
        (4, (), {"gradient_predivide_factor": 3.0}, 1e-10),
        (3, HOSTS, {}, 1e-10),
        (3, HOSTS, {"compression": hvd.Compression.fp16}, 3e-3),
        (4, ("--mpi",), {}, 1e-10),
    ],
    ids=["2", "4", "hosts", "fp16", "mpi"],
)
def test_an_ordinary_loop_all_reduces_only_in_its_first_step(size, flags, options, tolerance):
    def train(world):
        model, norms = Network(), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2)
        optimizer = world.wrap(optimizer, model, backward_passes_per_step=2, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        scaler = torch.amp.GradScaler("cpu", 16)
        with counting_rounds() as rounds:
            for step in range(6):
                for at_pass in range(2):
                    scaler.scale(world.loss(model, 2 * step + at_pass)).backward()
                scaler.unscale_(optimizer)
                norms.append(clip(world, model, optimizer, 0.5, [2, 1, torch.inf][step % 3]))
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                (model if step % 2 else optimizer).zero_grad(set_to_none=step % 4 < 2)
        assert len(rounds) == world.distributed
        return model, norms

    check(scattered(train), size, tolerance, flags=flags, bucket_bytes=2000)


def test_a_collective_inside_the_backward_pass_costs_one_more_round():
    def train(world):
        layers = mlp()
        model = nn.Sequential(layers[:2], nn.BatchNorm1d(8).double(), layers[2:])
        if world.distributed:
            model = hvd.SyncBatchNorm.convert_sync_batchnorm(model)
        with counting_rounds() as rounds:
            train_briefly(world, model, range(5))
        assert len(rounds) <= 2
        return model

    check(scattered(train), 3, flags=HOSTS)


@pytest.mark.parametrize("where", ["backward", "weights"])
def test_a_rank_that_leaves_in_the_middle_is_an_error_on_the_others(where):
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        optimizer.wait_for_weights()
        run = {"backward": (Transfer, "send"), "weights": (WeightFlat, "gather")}[where]
        failure = mock.patch.object(*run, side_effect=OSError("unplugged"))
        with (
            failure if world.ranks == [2] else contextlib.nullcontext(),
            pytest.raises(hvd.HorovodInternalError, match="unplugged"),
        ):
            optimizer.zero_grad()
            world.loss(model, 3).backward()
            optimizer.step()
            model(X)
        assert not late(model)  # so that a handler can load a checkpoint
        return []

    replicas(scattered(train), 3, flags=HOSTS)


def test_a_new_rank_and_a_survivor_agree_on_scattering():
    def train(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model)
        for step in range(9):
            if step == 6 and world.distributed:
                optimizer.consolidate_state_dict()
                hvd.shutdown()
                hvd.init()
                if world.ranks == [1]:
                    state, optimizer = optimizer.state_dict(), world.wrap(sgd(model), model)
                    optimizer.load_state_dict(state)
            optimizer.zero_grad()
            world.loss(model, step).backward()
            if step < 6:  # which makes the ranks stop scattering for a while
                clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    check(scattered(train))


@pytest.mark.parametrize("case", ["fused", "new group", "converted"])
def test_gradients_that_are_read_late(case):
    def train(world):
        model, norms = mlp(), []
        optimizer = torch.optim.SGD(model[2:].parameters(), 0.1, fused=case == "fused")
        optimizer, scaler = world.wrap(optimizer), torch.amp.GradScaler("cpu", 16)
        for step in range(4):
            model.zero_grad()
            scaler.scale(world.loss(model, step)).backward()
            if case == "new group" and step == 2:
                optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1).double())]})
                norms.append(model[4].weight.grad.norm())
            scaler.step(optimizer)
            scaler.update()
            grad = model[4].weight.grad
            norms += [grad.float().norm()] if case != "new group" and step % 3 < 2 else []
        return model, norms

    check(scattered(train), tolerance=1e-6)


def test_a_finished_model_is_freed():
    def train(world):
        first = mlp()
        train_briefly(world, first).wait_for_weights()
        storage = weakref.ref(first[4].weight)
        del first
        gc.collect()
        return storage() is None

    assert replicas(scattered(train))[0]


def test_an_overflow_on_one_rank_makes_all_skip():
    def train(world):
        model = mlp()
        optimizer, scaler = world.wrap(sgd(model), model), torch.amp.GradScaler("cpu", 256)
        for step in range(6):
            optimizer.zero_grad()
            loss = world.loss(model, step)
            if step == 2 and 1 in world.ranks:  # which only one owner's share shows
                loss = loss + model[4].bias[0] * torch.inf
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, scaler.get_scale()

    check(scattered(train), 3, flags=HOSTS)


@pytest.mark.parametrize("how", ["none", "declared", "no_sync", "undeclared"])
def test_counts(how):
    check(scattered(accumulating(how)), 3, flags=HOSTS)
    check(scattered(accumulating(how, compression=hvd.Compression.bf16)), 2, 5e-2)


def saved(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return list(torch.load(io.BytesIO(file.getvalue())).values())


def in_a_child(model):
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.write(write, pickle.dumps(model[4].bias.tolist()))
        os._exit(0)
    os.waitpid(child, 0)
    with open(read, "rb") as file, open(write, "wb"):
        return torch.tensor(pickle.load(file))


def in_a_thread(model):
    found = []
    thread = threading.Thread(target=lambda: found.append(model[4].weight.sum()))
    thread.start()
    thread.join()
    return found


def quietly(function, argument):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(argument)


def scripted(model):
    return quietly(torch.jit.script, model)


X = torch.ones(1, 6).double()
USES = {
    "evaluation": lambda model: torch.no_grad()(model)(X),
    "inference": lambda model: torch.inference_mode()(model)(X).clone(),
    "state_dict": saved,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "average": lambda model: torch.optim.swa_utils.AveragedModel(model).module,
    "foreach": lambda model: torch._foreach_mul(list(model.parameters()), 2),
    "keyword": lambda model: torch.add(X[0, :2], other=model[4].bias),
    "numpy": lambda model: model[4].weight.data.numpy().copy(),
    "tensor": lambda model: quietly(torch.tensor, model[4].weight),
    "as_tensor": lambda model: torch.as_tensor(model[4].weight, dtype=torch.float32),
    "new_tensor": lambda model: quietly(X.new_tensor, model[4].weight),
    "set data": lambda model: (setattr(x := X.clone(), "data", model[4].weight), x.clone())[1],
    "child": in_a_child,
    "thread": in_a_thread,
    "script": lambda model: scripted(model)(X),
    "compile": lambda model: torch.compile(model, backend="eager")(X),
    "commit": lambda model: ModelStateHandler(model).read()["4.weight"],
}


def late(model):
    return [name for name, param in model.named_parameters() if type(param) is not nn.Parameter]


def train_briefly(world, model, steps=range(3), **options):
    optimizer = world.wrap(sgd(model), model, **options)
    for step in steps:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        optimizer.step()
    return optimizer


def as_it_lies(param):
    """Reads a parameter behind hvdp's back, as a C++ extension would."""
    with torch._C.DisableTorchFunction():
        return param.detach().clone()


@pytest.mark.parametrize("use", [*USES, "shutdown"])
def test_no_use_sees_a_stale_weight(use):
    def train(world):
        model = mlp()
        train_briefly(world, model)
        if world.distributed:
            assert len(late(model)) == 6
        if use == "shutdown":
            hvd.shutdown()
            return list(map(as_it_lies, model.parameters()))
        return USES[use](model)

    check(scattered(train, 0.1), 3, flags=HOSTS)


def test_step_returns_before_the_weights_have_arrived():
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        before = torch.cat([as_it_lies(param).flatten() for param in model.parameters()])
        optimizer.wait_for_weights()
        assert not late(model)
        assert not before.equal(nn.utils.parameters_to_vector(model.parameters()))
        return model

    replicas(scattered(train, 0.3), 3, flags=HOSTS)


@pytest.mark.parametrize("way", ["view", "script", "extension", "hook"])
def test_weights_that_are_read_unseen_are_awaited_in_step(way):
    class Extension(torch.autograd.Function):
        @staticmethod
        def forward(context, weight):
            return as_it_lies(weight)

        @staticmethod
        def backward(context, grad):
            return grad

    def train(world):
        model, seen = mlp(), []
        optimizer = world.wrap(sgd(model), model)
        if way == "hook":
            optimizer.register_step_post_hook(lambda *_: seen.append(model[4].weight.clone()))
        for step in range(6):
            if step == 3:  # when the weights are already known to be caught
                views = model.state_dict() if way == "view" else {}
                twin = scripted(model) if way == "script" else None
            optimizer.zero_grad()
            x, y = world.batch(step)
            weight = Extension.apply(model[4].weight) if way == "extension" else model[4].weight
            (model[:4](x) @ weight.T + model[4].bias - y).square().mean().backward()
            optimizer.step()
            if step >= 3:
                seen += [view.clone() for view in views.values()] + ([twin(X)] if twin else [])
        return seen, model

    check(scattered(train, 0.05), 3, flags=HOSTS)


def test_a_pass_that_begins_to_read_a_weight_unseen_is_an_error():
    def train(world):
        model = mlp()
        train_briefly(world, model)
        with torch._C.DisableTorchFunction():
            loss = model[4].bias.square().sum()
        with pytest.raises(RuntimeError, match=r"'4.bias'.*wait_for_weights"):
            loss.backward()
        return model

    replicas(scattered(train), 3, flags=HOSTS)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("who", ["all", "one"])
def test_reading_gradients_gives_whole_ones_or_an_error(who, when):
    def train(world):
        model, norms = mlp(), []
        optimizer = train_briefly(world, model)
        optimizer.zero_grad()
        world.loss(model, 3).backward()
        if when == "after":
            optimizer.step()
        if (who, when) == ("one", "after") and world.distributed:
            with pytest.raises(MismatchError, match=r"after step\(\) on rank 1.*synchronize"):
                float(model[0].bias.grad.norm()) if 1 in world.ranks else optimizer.step()
            return model
        if who == "all" or 1 in world.ranks:
            norms = [param.grad.norm() for param in model.parameters()]
        if when == "before":
            optimizer.step()
        norms = hvd.broadcast_object(norms, 1) if world.distributed else norms
        return model if (who, when) == ("one", "after") else (model, norms)

    check(scattered(train), 3)


@pytest.mark.parametrize("way", ["tensor", "new_tensor", "tolist"])
def test_every_way_of_reading_a_gradient_gives_the_whole(way):
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        optimizer.zero_grad()
        world.loss(model, 3).backward()
        read = {"tensor": torch.tensor, "new_tensor": X.new_tensor}.get(way, lambda g: g.tolist())
        values = quietly(read, model[2].weight.grad)
        optimizer.step()
        return model, values

    check(scattered(train), 3, tolerance=1e-7, flags=HOSTS)


def test_a_branch_that_only_one_pass_of_one_rank_uses():
    def train(world):
        model = catalogue.heads(2)
        optimizer = world.wrap(sgd(model), model)
        for step in range(12):

            def loss_of(rank, step=step):
                return catalogue.head_loss(
                    world, model, step, rank, 1 + (rank == step % 3 - 1 == 0)
                )

            world.mean(loss_of).backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return model

    check(scattered(train), 3, flags=HOSTS)


def test_reading_gradients_while_the_others_wait_elsewhere_is_an_error():
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        optimizer.zero_grad()
        world.loss(model, 3).backward()
        if world.ranks == [0]:
            with pytest.raises(RuntimeError, match=r"were not there to reduce it.*synchronize"):
                model[0].bias.grad.norm()
        world.average(torch.zeros(1))
        optimizer.step()
        return model

    check(scattered(train), 3)


def test_a_flat_buffer_of_gradients_holds_whole_ones():
    def train(world):
        model, norms = mlp(), []
        optimizer = world.wrap(sgd(model), model)
        flat = torch.zeros(sum(param.numel() for param in model.parameters())).double()
        parts = flat.split([param.numel() for param in model.parameters()])
        for param, part in zip(model.parameters(), parts, strict=True):
            param.grad = part.view_as(param)
        for step in range(6):
            flat.zero_()
            world.loss(model, step).backward()
            norms.append(flat.norm())
            optimizer.step()
        return model, norms

    check(scattered(train))


def test_one_rank_clears_the_old_way_and_converts_its_model():
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        with counting_rounds() as rounds:
            for param in model.parameters():
                param.grad.data.zero_()
            world.loss(model, 3).backward()
            optimizer.step()
            result = copy.deepcopy(model)
            if world.ranks == [0]:
                model.cpu().float()
        assert not rounds
        return result

    check(scattered(train))


def test_a_loop_that_always_needs_whole_gradients_is_told_once(capsys):
    def train(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model)
        for step in range(8):
            optimizer.zero_grad()
            world.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    check(scattered(train))
    assert capsys.readouterr().out.count("optimizer.clip_grad_norm_()") == 1


def test_a_checkpoint_resumes_on_another_number_of_ranks():
    def train(world, steps, checkpoint=None):
        model = Network()
        optimizer = world.wrap(torch.optim.Adam(model.parameters(), 0.01, eps=1e-2), model)
        if checkpoint:
            model.load_state_dict(checkpoint[0])
            optimizer.load_state_dict(checkpoint[1])
        for step in steps:
            optimizer.zero_grad()
            world.loss(model, step).backward()
            optimizer.step()
        if world.distributed:
            optimizer.consolidate_state_dict()
        return model.state_dict(), optimizer.state_dict()

    def on(size, *arguments, **options):
        def run():
            return scattered(lambda world: train(world, *arguments))(World(size, hvd.rank()))

        return on_ranks(size, with_buckets, 2000, run, init=False, **options)[0]

    actual = on(2, range(3, 6), on(3, range(3), flags=HOSTS))
    expected = train(World(2), range(3, 6), train(World(3), range(3)))
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(actual[1]["state"], expected[1]["state"], rtol=1e-10, atol=1e-10)


def test_what_cannot_work_is_refused():
    def run():
        def wrap(**options):
            return hvd.DistributedOptimizer(sgd(mlp()), shard_gradients=True, **options)

        with pytest.raises(ValueError, match="use shard_optimizer=True"):
            wrap(compression=hvd.Compression.onebit())
        with pytest.raises(ValueError, match="Adasum"):
            wrap(op=hvd.Adasum)
        optimizer = wrap()
        with pytest.raises(hvd.HorovodInternalError, match="shard_gradients=True"):
            hvd.join()
        return optimizer is not None

    assert all(on_ranks(2, run))
