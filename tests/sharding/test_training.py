"""Sharded training gives one process's weights and state, or is refused with the reason."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.sharding.support import (
    HOSTS,
    REFUSED,
    clip,
    counting_rounds,
    network,
    scattered,
    train,
    train_briefly,
)
from tests.torch import catalogue, generator
from tests.torch.loops import World, check, mlp, replicas, sgd, with_buckets
from tests.torch.test_counts import accumulating

pytestmark = pytest.mark.xdist_group("torch")


OPTIMIZERS = {
    "SGD": lambda params: optim.SGD(params, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "AdamW": lambda params: optim.AdamW(params, 0.01, amsgrad=True),
    "fused Adam": lambda params: optim.Adam(params, 0.01, fused=True),
    "LARS": lambda params: hvd.LARS(params, 0.5, weight_decay=0.01),
    "LAMB": lambda params: hvd.LAMB(params, 0.01, weight_decay=0.01),
    "Muon": lambda params: optim.Muon([param for param in params if param.ndim == 2]),
    **{
        name: getattr(optim, name)
        for name in (
            "Adamax",
            "Adagrad",
            "Adadelta",
            "ASGD",
            "NAdam",
            "RAdam",
            "Rprop",
            *(["Adafactor"] if torch.__version__ >= "2.5" else []),
        )
    },
    "RMSprop": lambda params: optim.RMSprop(params, 1e-3, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_weights_and_state_equal_the_unsharded_run(kind):
    def run():
        world, results = World(hvd.size(), hvd.rank()), []
        for sharded in (False, True):
            model = network(3100 if kind == "AdamW" else 260)  # wide enough for several pieces
            optimizer = OPTIMIZERS[kind](model.parameters())
            scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
            optimizer = hvd.DistributedOptimizer(optimizer, shard_optimizer=sharded)
            for steps in (range(2), range(2, 4)):
                train(world, model, optimizer, steps, scheduler)
                optimizer.consolidate_state_dict()
            results.append((model.state_dict(), optimizer.state_dict()["state"]))
        torch.testing.assert_close(results[1], results[0], rtol=1e-12, atol=1e-14)
        return sum(param.sum().item() for param in model.parameters())

    assert len(set(on_ranks(3, run))) == 1


@pytest.mark.quick
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_closures_hooks_and_added_groups(fused):
    def loop(world):
        model, seen = network().float(), []
        plain = optim.SGD(model[2:].parameters(), 0.05, momentum=0.9, fused=fused)
        optimizer = world.wrap(plain, shard_optimizer=True)
        optimizer.register_step_post_hook(lambda *_: seen.append(model[2].weight.detach().mean()))
        scaler = torch.amp.GradScaler("cpu", init_scale=64)

        def loss_at(step):
            model.zero_grad()
            x, y = world.batch(step)
            return (model(x.float()) - y.float()).square().mean()

        for step in range(5):
            if step == 3:
                optimizer.add_param_group({"params": model[0].weight, "lr": 0.2})
            overflow = torch.inf if step == 1 and 1 in world.ranks else 1
            scaler.scale(loss_at(step) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
        last = optimizer.step(lambda: (loss := loss_at(9), loss.backward())[0])
        return model, seen, scaler.get_scale(), last

    check(loop, tolerance=1e-5)


def test_a_checkpoint_loads_with_any_number_of_ranks_and_into_a_plain_optimizer():
    def stage(saved, steps):
        model = network()
        optimizer = hvd.DistributedOptimizer(optim.AdamW(model.parameters()), shard_optimizer=True)
        world = World(6)  # every rank has the whole batch, so that the runs are comparable
        if saved:
            train(world, model, optimizer, [99])
            if hvd.rank() == 0:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            hvd.broadcast_parameters(model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
        train(world, model, optimizer, steps)
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            copy.deepcopy(optimizer)
        collected = optimizer.state_dict()
        held = [
            state
            for entry in optimizer.state.values()
            for share in entry.shares
            for state in share.states
            if state
        ]
        trained = sum(param.numel() for param in model.parameters() if param.grad is not None)
        assert sum(state["exp_avg"].numel() for state in held) < 1.1 * trained / hvd.size()
        optimizer.consolidate_state_dict()
        torch.testing.assert_close(
            collected["state"], optimizer.state_dict()["state"], rtol=0, atol=0
        )
        return model.state_dict(), collected

    saved = on_ranks(2, stage, None, range(2))[1]
    saved = on_ranks(3, stage, saved, range(2, 4))[2]
    model, reference = network(), network()
    optimizer = optim.AdamW(model.parameters())
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(World(6), model, optimizer, range(4, 6))
    train(World(6), reference, optim.AdamW(reference.parameters()), range(6))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_what_cannot_be_sharded_is_refused_with_the_reason():
    class Renamed(optim.SGD):
        pass

    class Coupled(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    def run():
        def shard(optimizer, **options):
            return hvd.DistributedOptimizer(optimizer, shard_optimizer=True, **options)

        for kind in (optim.LBFGS, optim.SparseAdam, Coupled):
            with pytest.raises(ValueError, match=f"{kind.__name__} cannot be sharded"):
                shard(kind(mlp().parameters()))
        with pytest.raises(ValueError, match="Adasum"):
            shard(optim.SGD(mlp().parameters()), op=hvd.Adasum)
        embedding = nn.Embedding(3, 2, sparse=True)
        optimizer = shard(Renamed(embedding.parameters()))
        embedding(torch.tensor([1])).sum().backward()
        with pytest.raises(ValueError, match="Sparse gradients cannot be sharded"):
            optimizer.step()
        with pytest.raises(hvd.HorovodInternalError, match="equally many batches"):
            hvd.join()
        del embedding, optimizer
        hvd.join()

    on_ranks(2, run)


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


@pytest.mark.parametrize("how", ["none", "declared", "no_sync", "undeclared"])
def test_counts(how):
    check(scattered(accumulating(how)), 3, flags=HOSTS)
    check(scattered(accumulating(how, compression=hvd.Compression.bf16)), 2, 5e-2)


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
