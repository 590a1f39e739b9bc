import copy

import pytest
import torch
from torch import nn, optim

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.torch.loops import World, check, mlp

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


def network(width=260):
    """One tensor that is split, several that are not, one frozen and one unused."""
    torch.manual_seed(0)
    layers = nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 257), nn.Tanh(), nn.Linear(257, 2)
    model = nn.Sequential(*layers)
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    return model.double()


def train(world, model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.5)
        optimizer.step()
        if scheduler:
            scheduler.step()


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
