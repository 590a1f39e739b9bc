"""`state_dict()` on one rank alone, of an optimizer whose state lies on all of them."""

import gc
import time
import weakref

import pytest
import torch
from torch import nn, optim

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.errors import PeerError
from tests.compression.test_torch import CODECS, Trainer
from tests.harness import on_ranks
from tests.sharding.support import counting_rounds, network, train
from tests.torch.loops import World, check, overlap

pytestmark = pytest.mark.xdist_group("torch")


def adam(model, **options):
    optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-3)
    return hvd.DistributedOptimizer(optimizer, **options) if options else optimizer


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("option", ["shard_optimizer", "shard_gradients"])
def test_the_others_serve_in_the_next_step_in_a_barrier_and_as_they_leave(option, overlapped):
    def main(world, askers):
        model, saved = network(), []
        optimizer = adam(model, **{option: True} if world.distributed else {})
        for step, ranks in enumerate(askers):
            train(world, model, optimizer, [step])
            time.sleep(0.1 * (world.ranks == [0]))  # in which the others go ahead
            if not world.distributed or hvd.rank() in ranks:
                state = optimizer.state_dict()["state"]
                saved.append((step, {at: each["exp_avg_sq"].clone() for at, each in state.items()}))
            if world.distributed and step == 1:
                hvd.barrier()
        return saved

    def run():
        overlap(overlapped)
        saved = main(World(hvd.size(), hvd.rank()), askers)
        gc.collect()
        return saved

    askers = [[0], [2], [0, 1], [], [0]]
    expected = dict(main(World(3), askers))
    for rank, saved in enumerate(on_ranks(3, run)):
        assert [step for step, _ in saved] == [s for s, ranks in enumerate(askers) if rank in ranks]
        for step, state in saved:
            torch.testing.assert_close(state, expected[step])


def test_rank_zeros_checkpoint_holds_all_residuals():
    def run():
        first = Trainer(CODECS["topk"])
        first.train(range(3))
        data = first.save() if hvd.rank() == 0 else None
        expected = first.train(range(3, 6))
        return expected.equal(
            Trainer(CODECS["topk"]).load(hvd.broadcast_object(data)).train(range(3, 6))
        )

    assert on_ranks(3, run) == [True] * 3


def test_a_rank_that_leaves_early_is_still_an_error_for_the_others():
    def run():
        world, model = World(hvd.size(), hvd.rank()), network()
        optimizer = adam(model, shard_optimizer=True)
        train(world, model, optimizer, [0])
        if hvd.rank() != 1:
            with pytest.raises(PeerError, match="Rank 1 has exited"):
                train(world, model, optimizer, [1])
            with pytest.raises(RuntimeError, match="could not get the other ranks' parts"):
                optimizer.state_dict()

    on_ranks(3, run)


def test_a_rank_that_has_loaded_another_state_cannot_serve():
    def run():
        model = network()
        optimizer = adam(model, shard_optimizer=True)
        fresh = optimizer.state_dict()
        train(World(hvd.size(), hvd.rank()), model, optimizer, [0])
        if hvd.rank() == 1:
            optimizer.load_state_dict(fresh)
        elif hvd.rank() == 0:
            with pytest.raises(RuntimeError, match=r"hvd.save\(\)"):
                optimizer.state_dict()
        hvd.barrier()

    on_ranks(3, run)


def test_the_share_of_a_dropped_optimizer_goes_once_the_ranks_have_met():
    def run():
        model = network()
        optimizer = adam(model, shard_optimizer=True)
        train(World(hvd.size(), hvd.rank()), model, optimizer, [0])
        states = (s for e in optimizer.state.values() for share in e.shares for s in share.states)
        held = [weakref.ref(state["exp_avg"]) for state in states if state]
        del model, optimizer
        gc.collect()
        assert held and all(each() is not None for each in held)
        hvd.barrier()
        return any(each() is not None for each in held), runtime.communicator().parts.offers

    assert on_ranks(3, run) == [(False, {})] * 3


class Normalised(optim.Optimizer):
    """Its update needs each tensor whole."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[param]
            state["sum"] = state.get("sum", 0) + param.grad
            param -= self.param_groups[0]["lr"] * state["sum"] / (state["sum"].norm() + 0.1)


@pytest.mark.parametrize("second", ["shard_gradients", "shard_optimizer"])
def test_one_clip_spans_a_third_party_optimizer_and_another(second):
    def loop(world):
        model, norms = network(), []
        matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == k] for k in (1, 0))
        if world.distributed:
            with pytest.raises(ValueError, match="whole_tensors"):
                world.wrap(Normalised(matrices), shard_optimizer=True)
        optimizers = [
            world.wrap(Normalised(matrices), shard_optimizer="whole_tensors", shard_gradients=True),
            world.wrap(optim.AdamW(rest, 0.01, eps=1e-3), **{second: True}),
        ]
        with counting_rounds() as rounds:
            for step in range(4):
                model.zero_grad()
                world.loss(model, step).backward()
                clip = hvd.clip_grad_norm_ if world.distributed else nn.utils.clip_grad_norm_
                norms.append(clip(optimizers if world.distributed else model.parameters(), 0.1))
                for optimizer in optimizers:
                    optimizer.step()
        # Only an optimizer's first step has whole gradients, unless it is to have them always.
        assert len(rounds) == world.distributed * (2 if second == "shard_gradients" else 5)
        return model, norms

    check(loop)
