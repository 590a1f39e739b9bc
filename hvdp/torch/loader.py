"""The loader that `prepare` returns, and its position.

A position is how many batches of the epoch have been given out, with the random generators that
chose them. Resuming reads that far again, and compares the last batch with the one it was before.
"""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from hvdp.adapter import broadcast_object, runtime, who_sent
from hvdp.adapter.dealing import Pace
from hvdp.adapter.order import is_hugging_face_stream, of_sample, outline
from hvdp.elastic.ranks import Generator
from hvdp.gradients.digest import of_value, sides
from hvdp.torch.generators import on_host
from hvdp.torch.pickling import from_plain, mapped, to_plain
from hvdp.torch.sources import Cost, Epoch, Indexed, Step, Streamed
from hvdp.torch.weighting import Dealt, is_evaluating, weighting

_VERSION = 1
Position = dict[str, Any]


class _Mark(NamedTuple):
    epoch: Position
    """What is the same for all batches of the epoch."""
    batches: int
    step: Step | None = None


class PreparedLoader:
    """Gives this rank its part of each batch. All ranks iterate over it together.

    What it lacks, such as `dataset` and `batch_size`, is that of the loader it was made from.
    """

    def __init__(
        self, loader: DataLoader[Any], balance: bool, cost: Cost, reads_ahead: bool | None
    ) -> None:
        self._loader, self._balance, self._cost = loader, balance, cost
        self._is_indexed = loader.batch_sampler is not None and not isinstance(
            loader.dataset, IterableDataset
        )
        self._refuse_what_cannot_be_dealt()
        self.count = 0
        """How many samples of the latest batch are this rank's."""
        self._marks = deque([_Mark({"epochs": 0, "seed": 0}, 0)], maxlen=3)
        """The latest places between batches, of which a loop may hold two untrained."""
        self._resumed_at: Position | None = None
        """Where the last loop began, if it was to go on with an epoch of training."""
        self._is_resumed = self._is_saved = False
        self._engine: weakref.ref[object] | None = None
        self._kept: dict[object, Any] = {}
        self._dealt, self._open = Dealt(reads_ahead), 0

    def _refuse_what_cannot_be_dealt(self) -> None:
        loader, cost = self._loader, self._cost
        if type(loader).__iter__ is not DataLoader.__iter__:
            raise ValueError(
                f"prepare() would bypass the __iter__ of {type(loader).__name__}. Pass a plain "
                "DataLoader; the prepared one has state_dict() and load_state_dict()."
            )
        marks = ("is_shard", "_distributed")  # from hvd.shard and split_dataset_by_node
        is_shard = any(getattr(loader.dataset, mark, None) for mark in marks)
        if is_shard or any(hasattr(o, "num_replicas") for o in self._parts()):
            raise ValueError(
                "This loader's data is divided among the ranks already, and prepare() would divide "
                "rank 0's part again. Give it the whole data set, with no DistributedSampler, "
                "ElasticSampler or hvd.shard, and the batch size of all ranks together."
            )
        is_table = self._is_indexed and hasattr(cost, "__getitem__")
        if cost is not None and not (loader.batch_sampler and (callable(cost) or is_table)):
            raise ValueError(
                "cost must be a function of a sample, or for indexed data a number for each "
                "sample. It needs a loader that makes the batches, so not batch_size=None."
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def _parts(self) -> list[Any]:
        """The objects that decide the order."""
        loader = self._loader
        inner = getattr(loader.batch_sampler, "sampler", None)
        stream = loader.dataset if isinstance(loader.dataset, IterableDataset) else None
        return [loader, loader.batch_sampler, loader.sampler, inner, stream]

    def _generators(self) -> dict[str, Generator]:
        return {
            f"{number}.{name}": generator
            for number, part in enumerate(self._parts())
            for name, value in getattr(part, "__dict__", {}).items()
            if (generator := Generator.of(value))
        }

    def _own_state(self) -> dict[str, Any]:
        """Their generators and epochs."""
        epochs = [getattr(part, "epoch", None) for part in self._parts()]
        state = {key: generator.state_dict() for key, generator in self._generators().items()}
        return {**state, "epochs": [each if isinstance(each, int) else None for each in epochs]}

    def _set_own_state(self, state: Mapping[str, Any]) -> None:
        for part, epoch in zip(self._parts(), state["epochs"], strict=True):
            if epoch is not None and part is not None:
                getattr(part, "set_epoch", partial(setattr, part, "epoch"))(epoch)
        for key, generator in self._generators().items():
            if (saved := state.get(key)) is not None:
                generator.load_state_dict(saved)

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch that was trained on. It involves no other rank."""
        self._is_saved = True
        plain: dict[str, Any] = mapped(to_plain, {"version": _VERSION, **self._position()})
        return plain

    def _position(self) -> Position:
        back = weighting.untrained(self._dealt)
        epoch, batches, step = self._marks[-1 - back]
        position = {**epoch, "batches": batches}
        if step is not None:
            position.update(last=step.generators, check=of_sample(step.token))
            position["trains"] = bool(back) or self._dealt.has_trained
        elif not (batches or back):
            position["own"] = self._own_state()
        return position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop over the loader goes on from there, on any number of ranks."""
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise ValueError(
                "This is not the state of a loader from hvd.prepare, or a later release wrote it."
            )
        position = mapped(from_plain, copy.deepcopy(dict(state)))
        self._marks.append(_Mark(position, position["batches"]))
        # A loop that is still open then no longer moves the position.
        self._dealt = Dealt(self._dealt.reads_ahead)
        self._resumed_at, self._is_resumed = None, True
        self._set_own_state(position["own"])

    def load_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Takes the states of another number of ranks, of which rank 0's decides the order."""
        self.load_state_dict(states[0])

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch()
        next(epoch)  # it draws its seeds and starts its workers now, as a DataLoader does
        return epoch

    def _agree(self, past: Position | None) -> tuple[int, int]:
        """The lanes of a stream, and how many batches the workers of any rank load ahead."""
        loader, size = self._loader, runtime.size()
        ahead = int(loader.num_workers * (loader.prefetch_factor or 0))
        if size == 1:
            return past["lanes"] if past else 1, ahead
        by_files = (
            not (past or self._is_indexed or self._balance or self._cost)
            and (loader.batch_size or 0) >= size
            and is_hugging_face_stream(loader.dataset)
            and self.dataset.n_shards % size == 0
        )
        data = outline(loader.dataset) if self._is_indexed else None
        data = of_sample(next(iter(loader.dataset), None)) if by_files else data
        mine = (past["batches"] if past else 0, past and past["lanes"], of_value(data), ahead)
        everyone = runtime.engine().gather("data.epoch", mine)
        batches, lanes, outlines, aheads = zip(*everyone, strict=True)
        if len(set(batches)) > 1:
            said = who_sent({rank: f"batch {each}" for rank, each in enumerate(batches)})
            raise ValueError(f"The loaders begin at different places: {said}. Load on all ranks.")
        if (differing := sides(dict(enumerate(outlines)))) and self._is_indexed:
            raise ValueError(
                f"The data set differs between {differing}, so an index does not mean the same "
                "sample. Give every rank the whole of it, sort lists of files, and seed what "
                "splits or shuffles it, such as random_split, alike on all ranks."
            )
        return lanes[0] or (size if by_files and not differing else 1), max(aheads)

    def _begin(self, position: Position) -> tuple[Indexed | Streamed, int]:
        """Draws random numbers just as the loader itself would. Returns the seed too."""
        loader, seed = self._loader, position["seed"]
        is_new = not (loader.persistent_workers and position["epochs"])
        starts_workers = is_new and loader.num_workers > 0
        epoch = Epoch(loader, self._cost, position["lanes"], starts_workers, self._kept)
        source = Indexed(epoch) if self._is_indexed else Streamed(epoch)
        workers = torch.Generator().manual_seed(seed)
        if is_new:
            workers.set_state((loader.generator or torch.default_generator).get_state())
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        source.start(workers)
        return source, seed

    def _replay(self, past: Position) -> tuple[Indexed | Streamed, int]:
        with on_host.borrowed():
            self._set_own_state(past["own"])
            on_host.load_state_dict(past["start"])
            source, seed = self._begin(past)
            on_host.load_state_dict(past["first"])
            for number in range(1, past["batches"] + 1):
                if number == past["batches"]:
                    on_host.load_state_dict(past["last"])
                token = source.read()
        if broadcast_object(of_sample(token) != past["check"], 0, "data.resumed"):
            raise ValueError(
                f"The loader cannot resume: batch {past['batches']} of the epoch is not what it "
                "was. Keep the data, batch_size and a stream's num_workers the same, and let a "
                "sampler or stream of your own shuffle with a seeded generator that is one of its "
                "attributes. To begin the epoch anew, leave the loader out when loading."
            )
        return source, seed

    def _epoch(self) -> Iterator[Any]:
        if self._resumed_at and not self._dealt.has_trained:
            self.load_state_dict(self._resumed_at)  # the last loop has only looked at some batches
        is_regrouped = self._engine is not None and self._engine() is not runtime.engine()
        if is_regrouped or self._engine is None:
            self._engine, self._kept = weakref.ref(runtime.engine()), {}
            self._pace = Pace(self._balance)
        # Ranks that have only become fewer go on from their commit without loading it.
        is_resumed = self._is_resumed or (is_regrouped and self._is_saved)
        past = self._position() if is_resumed else None
        past, is_resumed = (past, True) if past and past["batches"] else (None, False)
        # An evaluation on the training data, in the middle of an epoch, leaves the position.
        is_aside = bool(past.get("trains") if past else self._open) and is_evaluating()
        past, self._is_resumed = None if is_aside else past, is_resumed and is_aside
        self._resumed_at = {"version": _VERSION, **past} if past and past.get("trains") else None
        lanes, ahead = self._agree(past)
        dealt, last = Dealt() if is_aside else self._dealt, self._marks[-1]
        position = past or {
            "epochs": last.epoch["epochs"] + bool(last.batches),
            "seed": last.epoch["seed"],
            "batches": 0,
            "lanes": lanes,
            "own": self._own_state(),
            "start": on_host.state_dict(),
        }
        source, position["seed"] = self._replay(past) if past else self._begin(position)
        steps = source.steps(self._pace, position, ahead)
        next(steps)
        if last.batches:
            dealt.waiting = 0  # the last loop was left early
        weighting.begin(dealt)
        self._open += 1
        try:
            yield None
            yield from self._give_out(steps, position, dealt)
        finally:
            self._open -= 1
            weighting.end(dealt)

    def _give_out(self, steps: Iterator[Any], position: Position, dealt: Dealt) -> Iterator[Any]:
        rank, pace = runtime.rank(), self._pace
        skipped, first = position["batches"], list[weakref.ref[torch.Tensor]]()
        mark = _Mark(position, skipped)
        pace.begin()
        for number, (step, batch) in enumerate(steps):
            position.setdefault("first", step.generators)
            before, mark = mark, _Mark(position, mark.batches + 1, step)
            if dealt is self._dealt:
                self._marks[-1] = before  # which is new if an epoch has begun
                self._marks.append(mark)
                self._is_saved = False
            self.count, is_training = step.counts[rank], weighting.is_training(dealt, not number)
            # A rank with no sample must still take the step. In an evaluation it need not.
            if self.count or is_training:
                weighting.deal(dealt, step.counts, is_training)
                if number < 2:
                    first += map(weakref.ref, _tensors(batch)[:1])
                yield batch
            if pace.is_measured:
                pace.end(step.work)
        if dealt is self._dealt:
            self._marks[-1] = _Mark({"epochs": position["epochs"] + 1, "seed": position["seed"]}, 0)
            self._resumed_at = None
            if not (dealt.is_early or (dealt.lead is None and position.get("trains"))):
                dealt.waiting = 0  # the loop has left out the last batches, or only evaluates
            if mark.batches > skipped + 2 and (skipped or any(dealt.factors)):
                dealt.first_batches = first


def _tensors(batch: object) -> list[torch.Tensor]:
    batch = list(batch.values()) if isinstance(batch, Mapping) else batch
    parts = batch if isinstance(batch, tuple | list) else [batch]
    return [part for part in parts if isinstance(part, torch.Tensor)]
