"""The parts of a stop that need no launcher of their own: the writer, and the calls of a loop."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

from hvdp.adapter.basics import stop_requested
from hvdp.core import runtime
from hvdp.elastic import ObjectState, run
from hvdp.elastic.folder import CommitFolder
from hvdp.elastic.handlers import StateHandler
from tests.elastic.support import forgetting_signals
from tests.harness import on_ranks
from tests.launch.support import wait_until

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture
def state(tmp_path):
    with forgetting_signals():
        runtime.init()
        state = ObjectState(step=0)
        yield state
        runtime.shutdown()


@contextlib.contextmanager
def holding_writes():
    """Yields two events: a write has come as far as fsync, and it may go on."""
    reached, release, fsync = threading.Event(), threading.Event(), os.fsync
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: (reached.set(), release.wait(60), fsync(file)))
        yield reached, release


def commit(state, times=1):
    for _ in range(times):
        state.step += 1
        state.commit()


def test_a_slow_disk_holds_up_no_commit_and_the_newest_is_written_at_the_end(state, tmp_path):
    @run
    def train(state):
        with holding_writes() as (reached, release):
            commit(state)
            assert reached.wait(60)
            commit(state, 4)
            assert CommitFolder(tmp_path).read() is None
            release.set()

    state.commit_to(tmp_path, keep=9)
    train(state)
    assert sorted(os.listdir(tmp_path)) == ["commit-000000001.hvdp", "commit-000000005.hvdp"]
    assert CommitFolder(tmp_path).read() == (5, {"step": 5})
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_signal_starts_a_write_without_waiting_for_the_next_commit(state, tmp_path):
    @run
    def train(state):
        commit(state, 3)
        signal.raise_signal(signal.SIGTERM)
        assert wait_until(CommitFolder(tmp_path).read) == (3, {"step": 3})
        commit(state, 2)

    state.commit_to(tmp_path, every=50)
    with pytest.raises(SystemExit, match="143"):
        train(state)
    assert CommitFolder(tmp_path).read() == (4, {"step": 4})


def test_a_stop_whose_write_fails_is_a_failure(state, tmp_path, capsys):
    state.commit_to(tmp_path / "commits", every=50)
    (tmp_path / "commits").rmdir()
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit, match=r"^1$"):
        commit(state)
    assert "Commit 1 could not be written" in capsys.readouterr().err


def test_a_value_that_cannot_be_pickled_raises_in_the_training_thread(state, tmp_path):
    class Unpicklable:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            raise TypeError("not this one")

    @run
    def train(state):
        state.value = Unpicklable()
        wait_until(state.commit)

    state = ObjectState(value=None)
    state.commit_to(tmp_path)
    with pytest.raises(ValueError, match=r"cannot be pickled \(not this one\)"):
        train(state)


def test_a_handler_that_saves_in_place_does_not_change_a_commit(state, tmp_path):
    class InPlace(StateHandler):
        saved = np.zeros(1)

        def save(self):
            self.saved[...] = self.value

    weights = np.ones(1)
    state._adopt({"weights": InPlace(weights)})
    state.commit_to(tmp_path, every=50)
    state.commit()
    weights += 1
    state.save()
    with state._training():
        pass
    assert CommitFolder(tmp_path).read()[1]["weights"] == [1]


def test_two_writers_leave_the_later_commit_and_no_draft(tmp_path):
    (tmp_path / ".draft-commit-k3j_9xq2").touch()  # as an earlier release named them
    leaving = threading.Thread(target=CommitFolder(tmp_path).write, args=(3, "old"))
    with holding_writes() as (reached, release):
        leaving.start()
        assert reached.wait(60)
    CommitFolder(tmp_path).write(4, "new")
    release.set()
    leaving.join()
    assert os.listdir(tmp_path) == ["commit-000000004.hvdp"]


def test_a_handler_of_the_scripts_own_is_left_alone(state, tmp_path):
    calls = []
    signal.signal(signal.SIGTERM, lambda *_: calls.append(1))

    @run
    def train(state):
        assert not stop_requested(calls)
        signal.raise_signal(signal.SIGTERM)
        commit(state, 2)
        return stop_requested(), stop_requested(calls)

    state.commit_to(tmp_path, every=50)
    assert train(state) == (False, True)
    signal.raise_signal(signal.SIGTERM)
    assert calls == [1, 1] and CommitFolder(tmp_path).read() == (2, {"step": 2})


def terminate_from_outside(*pids):
    subprocess.run(["sh", "-c", 'kill "$@"', "sh", *map(str, pids)], check=True)


def test_all_ranks_stop_at_one_step_and_only_a_loaders_workers_outlive_the_signal():
    def work():
        import torch

        import hvdp.torch as hvd

        with forgetting_signals():
            assert not hvd.stop_requested()
            other = multiprocessing.get_context("fork").Process(target=signal.pause)
            other.start()
            loader = torch.utils.data.DataLoader(
                range(20), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
            )
            batches = iter(loader)
            (worker,) = batches._workers
            for step in batches:
                if step == 3:
                    terminate_from_outside(worker.pid, other.pid)
                if (step, hvd.rank()) == (12, 1):
                    signal.raise_signal(signal.SIGTERM)
                if hvd.stop_requested():
                    break
            worker.terminate()  # as multiprocessing does at exit
            for child in (worker, other):
                child.join(60)
            return int(step), worker.exitcode, other.exitcode

    assert on_ranks(2, work) == [(12, 0, -signal.SIGTERM)] * 2


@pytest.mark.parametrize("option", ["shard_gradients", "compression"])
@pytest.mark.parametrize("then", ["commit", "raise"])
def test_pytorch_resumes_bit_for_bit_after_a_signal_to_one_rank(tmp_path, option, then):
    def work():
        import torch

        import hvdp.torch as hvd

        @hvd.elastic.run
        def train(state, signal_at=None):
            while state.step < 8:
                if state.step == signal_at and (hvd.rank() == 1 or then == "raise"):
                    signal.raise_signal(signal.SIGTERM)
                    if hvd.rank() == 1 and then == "raise":
                        raise RuntimeError("DataLoader worker is killed by signal")
                torch.manual_seed(10 * state.step + hvd.rank())
                state.optimizer.zero_grad()
                state.model(torch.randn(4, 200)).square().mean().backward()
                state.optimizer.step()
                commit(state)
            return state.model.weight.tolist()

        def new_state(folder):
            torch.manual_seed(0)
            model = torch.nn.Linear(200, 100)
            options = {option: hvd.Compression.topk(0.05) if option == "compression" else True}
            optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), **options)
            state = hvd.elastic.TorchState(model, optimizer, step=0)
            state.commit_to(tmp_path / folder, every=50)
            return state

        with forgetting_signals(), pytest.raises(SystemExit, match="143"):
            train(new_state("stopped"), signal_at=4)
        number, _ = CommitFolder(tmp_path / "stopped").read()
        runtime.restart()
        return number, train(new_state("stopped")) == train(new_state("whole"))

    assert on_ranks(2, work) == [(5 if then == "commit" else 4, True)] * 2


def test_tensors_come_back_from_a_commit_as_they_were(tmp_path):
    import torch

    from hvdp.torch.elastic import TorchState

    large = torch.randn(300, 100)
    kinds = (torch.bfloat16, torch.float16, torch.bool, torch.int64, torch.complex64)
    tensors = [large, large.T, large[1:], large[:2], large.to_sparse(), large.clone()]
    tensors += [*map(large.to, kinds), (large * 1j).conj(), torch.nn.Parameter(large)]
    tensors[5].requires_grad_()
    folder = CommitFolder(tmp_path, reducers=TorchState._reducers)
    folder.write(1, tensors)
    for read, tensor in zip(folder.read()[1], tensors, strict=True):
        torch.testing.assert_close(read, tensor, rtol=0, atol=0, check_stride=True)
        assert (type(read), read.requires_grad) == (type(tensor), tensor.requires_grad)
