"""`hvd.save` and `hvd.load`, and what elastic states keep for each rank."""

import argparse
import os
import random
import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.core.collectives import Broadcast
from hvdp.elastic.folder import CommitFolder
from hvdp.elastic.handlers import CopyingHandler
from hvdp.errors import HostsUpdatedInterrupt, MismatchError
from tests.harness import ROOT, on_ranks

pytestmark = pytest.mark.xdist_group("torch")

OPTIONS = {
    "plain": lambda: {},
    "shard_optimizer": lambda: {"shard_optimizer": True},
    "shard_gradients": lambda: {"shard_gradients": True},
    "residuals": lambda: {"compression": hvd.Compression.topk(0.25, min_elements=8)},
    "accumulation": lambda: {"backward_passes_per_step": 2},
}


class Reader:
    """Each rank reads a file of its own."""

    def __init__(self):
        self.position = {"file": hvd.rank(), "line": 0}

    def read(self):
        self.position["line"] += 1 + self.position["file"]
        return tuple(self.position.values())

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state


class SortingReader(Reader):
    def load_state_dicts(self, states):
        self.given = states


def seed(number):
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(number)


def draws():
    return torch.rand(1).item(), np.random.normal(), random.random()


def build(number, kind="plain", is_random=True):
    seed(number)
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if is_random else []
    model = nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 2)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    if kind:
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), **OPTIONS[kind]())
        seed(10 * number + hvd.rank())
    # With NumPy's numbers, which weights_only does not open.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def learn(parts, inputs, steps=True):
    parts["model"](inputs).square().mean().backward()
    if steps:
        parts["optimizer"].step()
        parts["scheduler"].step()
        parts["optimizer"].zero_grad()


def weights(parts):
    return nn.utils.parameters_to_vector(parts["model"].parameters()).tolist()


@pytest.mark.parametrize("kind", [kind for kind in OPTIONS if kind != "accumulation"])
def test_a_resumed_run_with_dropout_repeats_the_whole_one_bit_for_bit(tmp_path, kind):
    def work():
        def train(parts, steps):
            for _ in range(steps):
                noise = sum(draws()) + parts["numbers"].random() + sum(parts["reader"].read())
                learn(parts, torch.randn(4, 6, generator=parts["rows"]).double() + noise)
            return weights(parts)

        def start(number):
            own = 7 * number + hvd.rank()
            rows, numbers = torch.Generator().manual_seed(own), np.random.default_rng(own)
            return {**build(number, kind), "reader": Reader(), "rows": rows, "numbers": numbers}

        path, parts = tmp_path / "new" / "run.pt", start(0)
        assert hvd.load(path, **parts) is None
        train(parts, 3)
        hvd.save(path, **parts, step=3, mine=hvd.rank(), best=np.float64(0.5), seen=np.arange(3))
        whole = train(parts, 3)
        values = hvd.load(path, **(parts := start(1)), step=0, added=4)
        assert values.pop("seen").tolist() == [0, 1, 2]
        assert values == {"step": 3, "mine": hvd.rank(), "best": 0.5, "added": 4}
        assert train(parts, 3) == whole

    on_ranks(3, work)
    saved, alone = torch.load(tmp_path / "new/run.pt", weights_only=True), build(2, None)
    for name, part in alone.items():
        part.load_state_dict(saved[name])
    assert saved["step"] == 3 and len(alone["optimizer"].state) == 6
    assert os.listdir(tmp_path / "new") == ["run.pt"]


@pytest.mark.parametrize("kind", ["shard_gradients", "accumulation"])
def test_other_numbers_of_ranks_go_on_as_one_process(tmp_path, kind):
    passes = 2 if kind == "accumulation" else 1

    def train(parts, steps, rank=0, size=1):
        for step in steps:
            rows = torch.randn(6, 6, generator=torch.Generator().manual_seed(step)).double()
            learn(parts, rows[rank::size], (step + 1) % passes == 0)
        return weights(parts)

    def launch(stop):
        parts = build(0 if stop == 3 else stop, kind, is_random=False)
        saved = hvd.load(tmp_path / "run.pt", **parts) or {"step": 0}
        result = train(parts, range(saved["step"], stop), hvd.rank(), hvd.size())
        hvd.save(tmp_path / "run.pt", **parts, step=stop)
        return result

    results = [on_ranks(size, launch, stop) for size, stop in ((3, 3), (2, 5), (3, 8))]
    np.testing.assert_allclose(results[-1], [train(build(0, None, False), range(8))] * 3)


def test_what_differs_is_sorted_out_or_refused_on_another_number_of_ranks(tmp_path):
    def first():
        parts = build(0)
        np.random.seed(5)
        parts["model"](torch.randn(4, 6).double())  # which leaves each rank its own statistics
        hvd.save(tmp_path / "run.pt", model=parts["model"], reader=Reader(), mine=hvd.rank())
        return draws()

    def second():
        model, reader = build(1)["model"], SortingReader()
        before = model[0].weight.clone()
        with pytest.raises(ValueError, match=r"'reader' differs between the 2 ranks.*are now 3"):
            hvd.load(tmp_path / "run.pt", model=model, reader=Reader())
        assert torch.equal(model[0].weight, before)
        values = hvd.load(tmp_path / "run.pt", model=model, reader=reader)
        hvd.check_replicas(model.state_dict())
        assert values and [state["file"] for state in reader.given] == [0, 1]
        with pytest.raises(ValueError, match="'mine' differs"):
            values.get("mine")
        return draws()

    before, after = on_ranks(2, first), on_ranks(3, second)
    assert after[:2] == before
    assert [len(set(column)) for column in zip(*after, strict=True)] == [3, 1, 3]


def test_a_failure_on_one_rank_is_an_error_on_all_and_leaves_the_file(tmp_path):
    def work():
        path, parts, reader = tmp_path / "run.pt", build(0), Reader()
        hvd.save(path, **parts, reader=reader)
        good, is_odd = path.read_bytes(), hvd.rank() == 2

        def fails(kind, words, call=hvd.save, where=path, **state):
            with pytest.raises(kind, match=words):
                call(where, **state)
            assert path.read_bytes() == good and os.listdir(tmp_path) == ["run.pt"]
            hvd.barrier()

        def altering(request, *arguments, run=Broadcast.run):
            result = run(request, *arguments)
            for array in result:
                array.reshape(-1)[:1] ^= array.size == len(good)
            return result

        fails(MismatchError, "keywords.*ranks 0-1 and rank 2", **{"a" if is_odd else "b": 1})
        fails(ValueError, "'args' holds an object", args=argparse.Namespace())
        fails(ValueError, "'args' holds an object", args=argparse.Namespace() if is_odd else 1)
        fails(ValueError, "keyword of its own", models=[parts["model"]])
        fails(ValueError, "could not be written", where=path / "below", step=1)
        fails(ValueError, "has no other, only model", hvd.load, other=parts["model"])
        fails(ValueError, "a folder with no commit", hvd.load, where=tmp_path)
        fails(ValueError, "'model' in .* does not fit", hvd.load, model=nn.Linear(1, 1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
            fails(ValueError, "On rank 0: .*No space left", **parts)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Broadcast, "run", altering if is_odd else Broadcast.run)
            fails(ValueError, "On rank 2: .*altered on its way", hvd.load, **parts)
        if is_odd:
            reader.state_dict = reader.load_state_dict = lambda *_: 1 / 0
            parts["model"][0].weight.data[0, 0] += 1
        fails(ValueError, "On rank 2: .*division", reader=reader)
        fails(ValueError, "On rank 2: .*division", hvd.load, reader=reader)
        fails(MismatchError, "'0.weight' differs between ranks 0-1 and rank 2", **parts)
        hvd.keep_local(parts["model"][0])
        hvd.save(path, **parts)
        hvd.load(path, **(again := build(1)))
        assert weights(again) == weights(parts)

    on_ranks(3, work)


def test_a_damaged_or_foreign_file_is_neither_loaded_nor_replaced(tmp_path):
    def work():
        path, parts = tmp_path / "run.pt", build(0)
        hvd.save(path, **parts, ones=torch.ones(500))
        whole, parts = path.read_bytes(), build(1)
        before, at = weights(parts), whole.index(torch.ones(500).numpy().tobytes())
        torch.save({"model": parts["model"].state_dict()}, mine := tmp_path / f"{hvd.rank()}.pt")
        flipped = whole[:at] + b"?" + whole[at + 1 :]
        for data in (b"", whole[:-30], flipped, b"text", mine.read_bytes()):
            hvd.barrier()
            if hvd.rank() == 0:
                path.write_bytes(data)
            with pytest.raises(ValueError, match=r"run\.pt is damaged, or hvd\.save"):
                hvd.load(path, **parts)
        with pytest.raises(ValueError, match="left as it is, and the checkpoint is in") as caught:
            hvd.save(path, step=7)
        assert weights(parts) == before and path.read_bytes() == (tmp_path / "0.pt").read_bytes()
        assert hvd.load(str(caught.value).split(" is in ")[1].split(". Remove")[0]) == {"step": 7}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("hvdp.torch.checkpoint.VERSION", 9)
            hvd.save(tmp_path / "later.pt")
        with pytest.raises(ValueError, match=r"has format 9.*Upgrade"):
            hvd.load(tmp_path / "later.pt")

    on_ranks(2, work)


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_state_keeps_each_ranks_reader_and_generators_through_every_event(tmp_path, has_folder):
    def work():
        def job(events, stop, number=0):
            @hvd.elastic.run
            def train(state):
                while state.step < stop:
                    seen[state.step] = state.reader.read(), draws(), state.numbers.random()
                    state.step += 1
                    if state.step not in events or state.step == 2:
                        state.commit()
                    if state.step in events:
                        hvd.barrier()
                        raise events.pop(state.step)

            seed(own := 10 * number + hvd.rank())
            state = hvd.elastic.TorchState(reader=Reader(), numbers=random.Random(own), step=0)
            if has_folder and seen is not whole:
                state.commit_to(tmp_path)
            train(state)

        seen = whole = {}
        job({}, 8)
        seen, failure = {}, hvd.HorovodInternalError("planned")
        job({2: HostsUpdatedInterrupt(), 3: HostsUpdatedInterrupt(), 5: failure}, 6)
        if has_folder:
            job({}, 8, number=1)
        assert seen == {step: whole[step] for step in range(8 if has_folder else 6)}
        return seen[0][0]

    assert on_ranks(3, work) == [(0, 1), (1, 2), (2, 3)]


def test_a_commit_from_other_ranks_is_sorted_out_or_refused(tmp_path):
    def launch(kind):
        state = hvd.elastic.TorchState(reader=kind())
        state.commit_to(tmp_path)
        hvd.elastic.run(lambda state: state.commit())(state)
        return [each["file"] for each in getattr(state.reader, "given", ())]

    def refused():
        with pytest.raises(ValueError, match=r"'reader' differs between the 3 ranks.*are now 1"):
            launch(Reader)

    on_ranks(3, launch, Reader)
    runtime.init()
    try:
        refused()
    finally:
        runtime.shutdown()
    assert on_ranks(2, launch, SortingReader) == [[0, 1, 2]] * 2


def test_a_loaded_state_is_not_read_back_and_a_callbacks_change_is_kept(tmp_path):
    class Forgetful(Reader):
        """As torchdata's loader, it counts twice what it has skipped."""

        def state_dict(self):
            return {"line": self.position["line"] * (2 if "skipped" in self.position else 1)}

        def load_state_dict(self, state):
            self.position = {**state, "skipped": True}

    def work():
        state = hvd.elastic.TorchState(reader=Forgetful(), other=Reader())
        state.reader.position["line"], events = 4, [hvd.HorovodInternalError("planned")]
        state.register_reset_callbacks([lambda: state.other.position.update(line=9)])
        state.commit_to(tmp_path)

        @hvd.elastic.run
        def train(state):
            hvd.barrier()
            if events:
                raise events.pop()

        train(state)
        return state.reader.position["line"], state.other.position

    assert on_ranks(2, work) == [(4, {"file": rank, "line": 9}) for rank in range(2)]


def test_each_rank_keeps_its_plain_values_and_hears_once_of_any_that_is_replaced(tmp_path, capsys):
    def launch(stop):
        events = {2: HostsUpdatedInterrupt(), 4: hvd.HorovodInternalError("planned")}

        @hvd.elastic.run
        def train(state):
            while state.step < stop:
                state.step += 1
                state.loss = state.loss + torch.ones((), requires_grad=True) * hvd.rank()
                state.seen.add(f"line {hvd.rank() // 2}")
                if state.step != 4 or 4 not in events:
                    state.commit()
                if state.step in events:
                    hvd.barrier()
                    raise events.pop(state.step)

        state = hvd.elastic.TorchState(step=0, loss=0, seen={*"abc"}, file=hvd.rank() * (stop == 5))
        state.commit_to(tmp_path)
        train(state)
        return state.file, state.loss.item(), max(state.seen)

    def mentioned():
        return re.findall(r"state\.(\w+) differs", capsys.readouterr().out)

    assert on_ranks(3, launch, 5) == [(0, 0, "line 0"), (0, 5, "line 0"), (0, 10, "line 1")]
    assert mentioned() == ["file"]
    assert on_ranks(3, launch, 6) == [(0, 0, "line 0"), (0, 6, "line 0"), (0, 12, "line 1")]
    assert mentioned() == []
    assert [loss for _, loss, _ in on_ranks(4, launch, 6)] == [0, 6, 12, 0]
    assert mentioned() == ["loss", "seen"]


def test_arrays_that_have_not_changed_are_written_once(tmp_path):
    class Variables(CopyingHandler):
        def read(self):
            return [array.copy() for array in self.value]

    handler, folder = Variables([np.zeros(9000), np.zeros(2000)]), CommitFolder(tmp_path)
    for number in (1, 2, 3):
        handler.value[1][-1] = number
        handler.save()
        folder.write(number, handler.saved, handler.frozen)
    sizes = {path.name[:16]: path.stat().st_size // 1000 for path in tmp_path.iterdir()}
    assert sizes == {"frozen-000000001": 72, "commit-000000002": 16, "commit-000000003": 16}
    np.testing.assert_equal(CommitFolder(tmp_path).read(), (3, handler.value))


def test_frozen_weights_are_copied_and_written_once(tmp_path):
    def work():
        def launch(number, train):
            torch.manual_seed(number)
            model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 1))
            state = hvd.elastic.TorchState(model, step=0)
            state.commit_to(tmp_path)
            hvd.elastic.run(train)(state)
            files = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
            hvd.barrier()
            return model, {name for name, size in files.items() if size > 200_000}

        def train(state, merges=False):
            copies = []
            for step in range(4):
                state.model[1].weight.data += 1
                if merges and step == 0:
                    state.model[0].weight.data[250, 250] += 1  # which changes no version
                state.step += 1
                state.commit()
                state._writer.finish()
                copies.append(state._handlers["model"].saved["0.weight"])
            assert all(each is copies[0] for each in copies)

        (_, first), (_, second) = launch(0, train), launch(1, train)
        model, third = launch(2, lambda state: train(state, merges=True))
        assert len(first) == len(third) == 1 and first == second != third
        for path in (tmp_path, tmp_path / "commit-000000012.hvdp"):
            other = nn.Sequential(nn.Linear(500, 500), nn.Linear(500, 1))
            assert hvd.load(path, model=other) == {"optimizer": None, "step": 12}
            torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        if hvd.rank() == 0:
            os.truncate(tmp_path / min(third), 1000)
        with pytest.raises(ValueError, match=f"torn or truncated: {min(third)}"):
            hvd.load(tmp_path, model=other)

    on_ranks(2, work)


@pytest.mark.parametrize("release", ["41a8678", "f828a7e"])
def test_load_opens_the_commits_of_a_release(tmp_path, release):
    folder = shutil.copytree(ROOT / "tests/release" / release / "torch-commits", tmp_path / "copy")
    for path in folder.iterdir():
        path.chmod(0o600)

    def work():
        model, sampler = nn.Linear(8, 6), hvd.elastic.ElasticSampler(range(10))
        values = hvd.load(folder, model=model, sampler=sampler)
        hvd.check_replicas(model)
        return values["step"], sampler.processed_num

    assert on_ranks(3, work) == [(3, 4)] * 3
