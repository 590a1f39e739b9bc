"""The state classes, the sampler and the folder, without deaths."""

import hashlib
import importlib
import os
import pickle
import random
import threading

import numpy as np
import pytest
from horovod.common.elastic import ObjectState, run_fn
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.core import runtime
from hvdp.elastic import run
from hvdp.elastic.folder import CommitFolder
from hvdp.errors import HorovodInternalError, HostsUpdatedInterrupt
from tests.harness import on_ranks
from tests.launch.support import wait_until

pytestmark = pytest.mark.xdist_group("torch")


@pytest.fixture
def alone():
    runtime.init()
    yield
    runtime.shutdown()


@pytest.mark.quick
def test_values_are_rolled_back_even_if_changed_in_place():
    state = ObjectState(seen=[1], step=0)
    for _ in range(2):
        state.seen.append(2)
        state.step, state.later = 5, "kept"
        state.restore()
        assert (state.seen, state.step, state.later) == ([1], 0, "kept")


def test_bad_states_and_calls():
    with pytest.raises(ValueError, match=r"state\.lock cannot be committed"):
        ObjectState(lock=threading.Lock())
    with pytest.raises(ValueError, match="has a method commit"):
        ObjectState(commit=3)
    with pytest.raises(ValueError, match="must be its state"):
        run(lambda state: 0)({})


def test_the_loop_in_a_plain_job(alone):
    state, seen = ObjectState(step=0), []
    state.register_reset_callbacks([lambda: seen.append("callback")])
    errors = [HorovodInternalError(), HostsUpdatedInterrupt(skip_sync=True)]

    def train(state, word, *, other):
        seen.append(state.step)
        state.step += 1
        state.commit()
        state.step += 10
        if errors:
            raise errors.pop(0)
        return word + other

    state.step = 100  # as from the user's own checkpoint
    assert run_fn(train, lambda: seen.append("reset"))(state, "a", other="b") == "ab"
    assert seen == [100, "reset", "callback", 101, "reset", "callback", 112]


def test_a_commit_cut_or_changed_anywhere_is_passed_over(tmp_path, capsys):
    folder = CommitFolder(tmp_path, keep=2)
    for number in (1, 2, 3):
        folder.write(number, {"weights": np.full((2, 3), number).T})
    older, newest = sorted(tmp_path.iterdir())
    whole = newest.read_bytes()
    header = whole.index(b"\n") + 1
    flipped = [whole[:at] + b"?" + whole[at + 1 :] for at in range(len(whole))]
    for damaged in {*(whole[:at] for at in range(len(whole))), *flipped, whole + b"\0"} - {whole}:
        newest.write_bytes(damaged)
        number, content = folder.read()
        assert (number, content["weights"].tolist()) == (2, [[2, 2]] * 3)
        assert f"falls back to {older.name}" in capsys.readouterr().err
    older.write_bytes(whole[:header])
    with pytest.raises(ValueError, match=r"Every commit in .* is torn"):
        folder.read()


def test_the_format_stays_readable_and_others_are_refused(tmp_path):
    path, folder = tmp_path / "commit-000000007.hvdp", CommitFolder(tmp_path)
    assert folder.read() is None
    data = b"hvdp elastic commit, format 1\n" + pickle.dumps({"step": 3})
    path.write_bytes(data + hashlib.sha256(data).digest())
    assert folder.read() == (7, {"step": 3})
    path.chmod(0o666)
    with pytest.raises(ValueError, match="trusted=True"):
        folder.read()
    path.write_bytes(data.replace(b"format 1", b"format 3"))
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        CommitFolder(tmp_path, trusted=True).read()
    with pytest.raises(ValueError, match="Cannot keep commits"):
        CommitFolder(path)


def test_a_full_disk_and_a_folder_of_another_script(tmp_path, alone, capsys, monkeypatch):
    @run
    def train(state):
        state.commit()
        state.commit()

    state = ObjectState(step=0)
    state.commit_to(tmp_path, every=2)
    train(state)
    monkeypatch.setattr(os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
    with pytest.raises(OSError, match=r"last commit could not be written.*commit 3 to 4 is lost"):
        train(state)
    assert "Commit 4 could not be written" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["commit-000000002.hvdp"]
    other = ObjectState(epoch=0)
    other.commit_to(tmp_path)
    with pytest.raises(ValueError, match="have no epoch, only step"):
        run(lambda state: None)(other)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 40), st.integers(1, 4), st.randoms(use_true_random=False))
def test_the_sampler_covers_an_epoch_however_the_ranks_change(count, batch, rng):
    from horovod.torch.elastic.sampler import ElasticSampler

    progress, seen = {"epoch": 3, "processed_num": 0}, []
    while progress["processed_num"] < count:
        size, steps, shares = rng.randint(1, 7), rng.randint(1, 3), []
        for rank in range(size):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(runtime, "rank", lambda rank=rank: rank)
                patch.setattr(runtime, "size", lambda size=size: size)
                sampler = ElasticSampler(range(count), seed=5)
                sampler.load_state_dict(progress)
            assert len(list(sampler)) == len(sampler)
            shares.append(list(sampler)[: steps * batch])
        seen += [index for row in zip(*shares, strict=True) for index in row]
        for number in range(steps):
            sampler.record_batch(number, batch)
        progress = sampler.state_dict()
    order = list(range(count))
    random.Random(5 + 3).shuffle(order)
    assert seen[:count] == order and len(seen) - count < 7


def test_torch_state_syncs_and_rolls_back_error_feedback():
    def work():
        import torch

        import hvdp.torch as hvd

        torch.manual_seed(hvd.rank())
        model, inputs = torch.nn.Linear(64, 64), torch.randn(8, 64)
        optimizer = torch.optim.SGD(model.parameters(), 0.1 + hvd.rank(), momentum=0.9)
        hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.topk(0.05))
        state = hvd.elastic.TorchState(optimizer=optimizer, batch=20 + hvd.rank())
        state.model = model
        state.sync()

        def steps():
            for _ in range(3):
                optimizer.zero_grad()
                state.loss = model(inputs).square().mean()
                state.loss.backward()
                optimizer.step()
            return model.weight.tolist()

        steps()
        state.commit()
        runs = [steps()]
        for recover in (state.restore, lambda: (runtime.restart(), state.restore(), state.sync())):
            recover()
            runs.append(steps())
        return state.batch, optimizer.param_groups[0]["lr"], runs

    first, second = on_ranks(2, work)
    assert first == second and first[:2] == (20, 0.1)
    assert first[2][0] == first[2][1] == first[2][2]


def test_handlers_of_ones_own(alone, tmp_path):
    import torch
    from horovod.torch.elastic import TorchState
    from horovod.torch.elastic import state as module

    class Cell(list):
        pass

    class CellHandler(module.StateHandler):
        def save(self):
            self.copy = list(self.value)

        def restore(self):
            self.value[:] = self.copy

    registry = module.get_handler_registry()
    module.set_handler_registry([(Cell, CellHandler), *registry])
    try:
        state = TorchState(cell=Cell([0]))
    finally:
        module.set_handler_registry(registry)
    state.cell = cell = Cell([1])
    cell.append(2)
    state.restore()
    assert state.cell is cell and cell == [1]
    with pytest.raises(ValueError, match="cannot go to a folder"):
        state.commit_to(tmp_path)
    with pytest.raises(ValueError, match="keyword of its own"):
        TorchState(models=[torch.nn.Linear(1, 1)])


def test_horovods_names():
    names = {
        "torch.elastic": "run TorchState ElasticSampler",
        "torch.elastic.state": "ModelStateHandler OptimizerStateHandler SamplerStateHandler",
        "common.elastic": "State ObjectState run_fn",
        "runner.elastic.discovery": "HostDiscovery HostDiscoveryScript FixedHosts",
    }
    for path, wanted in names.items():
        assert set(wanted.split()) <= set(importlib.import_module(f"horovod.{path}").__all__)


def test_a_parameter_group_that_was_added_after_the_commit_is_rolled_back():
    def run():
        import torch

        import hvdp.torch as hvd

        first, second = (torch.zeros(1, requires_grad=True) for _ in range(2))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first], 1.0))
        state = hvd.elastic.TorchState(optimizer=optimizer)
        for _ in range(2):
            optimizer.add_param_group({"params": [second]})
            state.restore()
        return len(optimizer.param_groups)

    assert on_ranks(2, run) == [1, 1]


def commit_after_the_other_rank_has_ended():
    state = ObjectState(step=0)
    state.step = 1
    if runtime.rank() == 0:
        wait_until(lambda: runtime.communicator().failure)
    state.commit()
    state.step = 2
    state.restore()
    return state.step


def test_the_slowest_rank_of_a_plain_job_makes_its_last_commit():
    assert on_ranks(2, commit_after_the_other_rank_has_ended) == [1, 1]


def test_a_rank_whose_commit_is_not_rank_0s_takes_its_values():
    def work():
        errors = [HorovodInternalError()]

        @run
        def train(state):
            if errors:
                state.step += 1
                if runtime.rank() == 1:
                    state.commit()
                raise errors.pop()
            return state.step

        return train(ObjectState(step=0))

    assert on_ranks(3, work) == [0, 0, 0]
