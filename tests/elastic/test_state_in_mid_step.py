"""Commits while gradients are adding up, and while some ranks are in `join()`."""

import contextlib
import os
import signal
import time

import pytest
import torch

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.elastic.folder import CommitFolder
from hvdp.errors import HostsUpdatedInterrupt
from tests.elastic.support import forgetting_signals
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")

BATCHES, PASSES, ROWS = 8, 4, 6
LOOPS = {
    "passes": {"backward_passes_per_step": PASSES},
    "every pass reduces": {},
    "no_sync": {},
    "sum": {"op": hvd.Sum, "backward_passes_per_step": PASSES},
    "sum in every pass": {"op": hvd.Sum},
    "counts": {"backward_passes_per_step": PASSES},
    "counts in every pass": {},
    "shard_optimizer": {"shard_optimizer": True, "backward_passes_per_step": PASSES},
    "shard_gradients": {"shard_gradients": True},
    "by hand": None,
}


def build(loop=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 2, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    if LOOPS.get(loop) is not None:
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), **LOOPS[loop])
    return hvd.elastic.TorchState(model, optimizer, done=0)


def learn(state, loop, is_alone=False):
    """One batch. Clipping shows whether the last pass has left the whole gradient."""
    model, optimizer, is_last = state.model, state.optimizer, (state.done + 1) % PASSES == 0
    torch.manual_seed(state.done)
    rows = torch.randn(ROWS, 5, dtype=torch.float64)
    mine = rows if is_alone else rows[hvd.rank() :: hvd.size()]
    if "counts" in loop and not is_alone:
        mine = rows.tensor_split([1, 2][: hvd.size() - 1])[hvd.rank()]
        optimizer.add_count(len(mine))
    losses = (model(mine) - 1).square().sum(1)
    loss = losses.sum() if "sum" in loop or "counts" in loop else losses.mean()
    is_quiet = loop == "no_sync" and not (is_last or is_alone)
    with optimizer.no_sync() if is_quiet else contextlib.nullcontext():
        (loss / (ROWS * PASSES) if "counts" in loop and is_alone else loss).backward()
    if is_last:
        if loop == "by hand" and not is_alone:
            hvd.grouped_allreduce_([param.grad for param in model.parameters()])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    state.done += 1


def check(state, loop):
    alone = build()
    while alone.done < BATCHES:
        learn(alone, loop, is_alone=True)
    torch.testing.assert_close(state.model.state_dict(), alone.model.state_dict())


def train_until(state, loop, stop):
    while state.done < stop:
        learn(state, loop)
        state.commit()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_job_resumes_in_an_accumulation_on_another_number_of_ranks(tmp_path, loop):
    def launch(stop):
        state = build(loop)
        state.commit_to(tmp_path)
        hvd.elastic.run(train_until)(state, loop, stop)
        if stop == BATCHES:
            check(state, loop)

    for size, stop in ((3, 1), (2, 6), (3, BATCHES)):
        on_ranks(size, launch, stop)


@pytest.mark.parametrize("loop", LOOPS)
def test_ranks_regroup_in_an_accumulation(loop):
    def work():
        events = {2: HostsUpdatedInterrupt(), 6: hvd.HorovodInternalError("planned")}
        events[7] = HostsUpdatedInterrupt(skip_sync=True)

        @hvd.elastic.run
        def train(state):
            while state.done < BATCHES:
                learn(state, loop)
                if state.done != 6 or 6 not in events:
                    state.commit()
                if state.done in events:
                    hvd.barrier()  # or a rank might leave while another is still in its commit
                    raise events.pop(state.done)

        train(state := build(loop))
        assert not events
        check(state, loop)

    on_ranks(3, work)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_commit_after_a_step_holds_no_gradients(tmp_path, is_wrapped):
    def work():
        state = build("no_sync" if is_wrapped else None)
        state.commit_to(tmp_path)

        @hvd.elastic.run
        def train(state):
            state.model.weight.sum().backward()
            state.optimizer.step()
            state.commit()

        train(state)

    on_ranks(2, work)
    assert CommitFolder(tmp_path).read()[1]["_gradients"] == {}


@pytest.mark.parametrize("signalled", [(0, 1, 2), (0,), (2,), ()])
def test_commits_reach_the_folder_while_rank_0_is_in_join(tmp_path, signalled):
    def work():
        pids, state = hvd.allgather_object(os.getpid()), build("no_sync")
        steps = (2, 3, 400 if signalled else 7)[hvd.rank()]

        @hvd.elastic.run
        def train(state):
            while state.done < steps:
                state.optimizer.zero_grad()
                state.model.weight.sum().backward()
                state.optimizer.step()
                state.done += 1
                for rank in signalled if state.done == 6 else ():
                    os.kill(pids[rank], signal.SIGTERM)
                state.commit()
                time.sleep(0.01)
            hvd.join()

        stop = pytest.raises(SystemExit, match="143") if signalled else contextlib.nullcontext()
        with forgetting_signals(), stop:
            state.commit_to(tmp_path, every=1000)
            train(state)
        runtime.shutdown()
        return state.done

    done = on_ranks(3, work)[2]
    assert 6 <= done < 400 and CommitFolder(tmp_path).read()[1]["done"] == done


@pytest.mark.parametrize("ending", ["return", "exit"])
def test_a_last_commit_that_cannot_be_written_fails_the_job(tmp_path, ending):
    def work():
        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 0:
                (tmp_path / "commits").rmdir()
            state.commit()
            if ending == "exit":
                raise SystemExit(0)

        state = build()
        state.commit_to(tmp_path / "commits")
        hvd.barrier()
        with pytest.raises((OSError, SystemExit)) as caught:
            train(state)
        return str(caught.value)

    outcomes = on_ranks(2, work)
    if ending == "exit":
        assert outcomes[0] == "1"
    else:
        assert all("The last commit could not be written" in text for text in outcomes)
