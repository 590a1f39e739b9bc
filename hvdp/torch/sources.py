"""The two ways in which a prepared loader gets an epoch's batches: by index, and from a stream."""

from __future__ import annotations

import copy
import importlib
import io
import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Sampler

from hvdp.adapter import allgather_object, broadcast_object, even_counts, runtime
from hvdp.adapter.dealing import Pace, count_rows, deal, take_rows
from hvdp.adapter.fingerprint import fingerprint
from hvdp.adapter.order import of_sample
from hvdp.torch import compat
from hvdp.torch.generators import on_host

Cost = Callable[[Any], float] | Sequence[float] | None
_BATCHES_PER_MESSAGE = 64


class Step(NamedTuple):
    """One global batch, as a rank sees it."""

    counts: Sequence[int]
    work: float
    token: object
    """What tells this batch from others, as `Source.read` gives it."""
    generators: dict[str, object]
    """The global ones, just before the batch was read."""


class Epoch(NamedTuple):
    loader: DataLoader[Any]
    cost: Cost
    lanes: int
    starts_workers: bool
    kept: dict[object, Any]
    """What lasts from epoch to epoch: the samples' costs, and loaders with persistent workers."""


def _variant(loader: DataLoader[Any], **changes: object) -> DataLoader[Any]:
    variant = copy.copy(loader)
    vars(variant).update(changes, **{compat.LOADER_ITERATOR: None})
    return variant


def _seeded(seed: int, indices: list[Any]) -> list[Any]:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return indices


class _Task(list[Any]):
    """Indices that seed the worker which receives them.

    So ranks with one seed augment differently, and a resumed run augments as the first one did.
    """

    seed = 0

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _seeded, (self.seed, list(self))


class _Tasks(deque[list[Any]]):
    """The batch sampler of a rank's own loader, which is filled as that empties it."""

    def __iter__(self) -> Iterator[list[Any]]:
        while self:
            yield self.popleft()


class Indexed:
    """Rank 0's sampler chooses the samples, and each rank loads its own.

    The other ranks run their samplers too, so that generators which were seeded alike stay so.
    """

    def __init__(self, epoch: Epoch) -> None:
        self._epoch, self._loader = epoch, epoch.loader
        sampler: Any = self._loader.batch_sampler
        if epoch.starts_workers:
            iter(sampler)  # a DataLoader does so too, and some samplers shuffle in each call
        self._batches, self._read = iter(sampler), 0

    def start(self, workers: torch.Generator) -> None:
        kept = self._epoch.kept if self._loader.persistent_workers else {}
        inner = _variant(self._loader, batch_sampler=_Tasks(), generator=workers, in_order=True)
        self._inner = kept.setdefault("loader", inner)

    def read(self) -> Any:
        self._read += 1
        return next(self._batches, None)

    def _chosen(self) -> Iterator[tuple[list[list[Any]], dict[str, object]]]:
        """Rank 0's batches, several at a time, with the generators from before them."""
        sampler: Any = self._loader.batch_sampler
        inner, is_alone = getattr(sampler, "sampler", sampler), runtime.size() == 1
        # A sampler of the script's own may depend on the training, so it is not read ahead.
        is_stock = {type(sampler).__module__, type(inner).__module__} == {Sampler.__module__}
        read, is_last = self._read, False
        while not is_last:
            amount = _BATCHES_PER_MESSAGE if is_stock and not is_alone else 1
            # Nor is the end, if the sampler may draw once more there from the script's generator.
            if amount > 1 and getattr(inner, "generator", None) is not None:
                amount = min(max(len(sampler) - read - 1, 1), amount)
            generators = on_host.state_dict()
            batches = list(itertools.islice(self._batches, amount))
            is_last = len(batches) < amount
            if not is_alone:
                batches, is_last = broadcast_object((batches, is_last), 0, "data.order")
            read += len(batches)
            yield batches, generators

    def _costs_of(self, indices: Sequence[Any]) -> list[float] | None:
        if (cost := self._epoch.cost) is None or runtime.size() == 1:
            return None
        if not callable(cost):
            return [float(cost[index]) for index in indices]
        known = self._epoch.kept.setdefault("costs", {})
        if new := [index for index in map(int, indices) if index not in known]:
            with on_host.borrowed():
                mine = new[runtime.rank() :: runtime.size()]
                found = {index: float(cost(self._loader.dataset[index])) for index in mine}
            for theirs in allgather_object(found, "data.costs"):
                known |= theirs
        return [known[int(index)] for index in indices]

    def steps(self, pace: Pace, position: dict[str, Any], ahead: int) -> Iterator[Any]:
        """Yields None once it is ready, and then pairs of a `Step` and this rank's part."""
        loader, rank, size = self._loader, runtime.rank(), runtime.size()
        tasks, dealt = cast(_Tasks, self._inner.batch_sampler), deque[tuple[Step, int, int]]()
        tasks.clear()

        def dealing() -> Iterator[bool]:
            """Many batches in each turn, which is faster, unless speeds or costs matter."""
            numbers = itertools.count(self._read)
            for batches, generators in self._chosen():
                for indices, number in zip(batches, numbers, strict=False):
                    costs = self._costs_of(indices)
                    parts = deal(len(indices), pace.speeds, costs)
                    task = _Task([indices[place] for place in parts[rank] or parts[0]])
                    task.seed = hash((position["seed"], position["epochs"], number, rank)) % 2**63
                    tasks.append(task if size > 1 else indices)
                    work = sum(costs[place] for place in parts[rank]) if costs else len(parts[rank])
                    step = Step(list(map(len, parts)), work, indices, generators)
                    dealt.append((step, number, task.seed))
                    if pace.is_measured or costs:
                        yield True
                yield True

        turns = dealing()

        def has_more() -> bool:
            while len(dealt) <= ahead and next(turns, False):
                pass
            return bool(dealt)

        if ahead:
            has_more()
        batches = iter(self._inner)
        yield None
        while has_more():
            step, number, own_seed = dealt.popleft()
            is_due = position.get("draws") or number % _BATCHES_PER_MESSAGE == 0
            if loader.num_workers or size == 1 or not is_due:
                yield step, next(batches)
                continue
            # Seeding takes time, so it goes on only once loading is seen to draw random numbers.
            with on_host.borrowed():
                _seeded(own_seed, [])
                before = None if position.get("draws") else fingerprint(on_host.state_dict())
                batch = next(batches)
                position["draws"] = before is None or before != fingerprint(on_host.state_dict())
            yield step, batch


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A tensor's own pickle has all of its storage, which for a slice may be the corpus."""
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy().copy(),)
        except (TypeError, RuntimeError):
            return value.clone().__reduce_ex__(5)


def _pickled(sample: object) -> bytes:
    _Pickler(file := io.BytesIO(), 5).dump(sample)
    return file.getvalue()


class _Read(NamedTuple):
    token: int
    costs: list[float]
    content: Any


def _collate(how: Callable[[Any], Any], is_own: bool, cost: Any, is_whole: bool, data: Any) -> Any:
    """In a worker. `data` is a list of samples, or if it `is_whole`, a batch that is ready."""
    token = of_sample(data if is_whole else (data[0], data[-1]))
    costs = [1.0] if is_whole else [float(cost(each)) if cost else 1.0 for each in data]
    if is_whole:
        data = how(data)
        with suppress(ValueError, TypeError) if is_own else nullcontext():  # it need not be divided
            costs *= count_rows(data)
        return _Read(token, costs, data)
    return _Read(token, costs, how(data) if is_own else list(map(_pickled, data)))


class Streamed:
    """A stream is read in lanes: whole in one, or by its files in one for each rank.

    Where each rank has a lane, it keeps what it reads. Otherwise rank 0 reads all and deals.
    """

    def __init__(self, epoch: Epoch) -> None:
        self._loader, self._cost, self._lanes = epoch[:3]
        self._is_own = epoch.lanes == runtime.size()
        self._inner = epoch.kept if epoch.loader.persistent_workers and epoch.lanes == 1 else {}

    def _lane(self, lane: int, workers: torch.Generator) -> Iterator[_Read]:
        loader, changes = self._loader, dict[str, Any]()
        if self._lanes > 1:
            split = importlib.import_module("datasets.distributed").split_dataset_by_node
            changes["dataset"] = split(loader.dataset, lane, self._lanes)
            changes["dataset"].set_epoch(loader.dataset.epoch)  # type: ignore[attr-defined]
            sampler = changes["batch_sampler"] = copy.copy(loader.batch_sampler)
            sampler.batch_size = even_counts(sampler.batch_size, self._lanes)[lane]  # type: ignore[union-attr]
        how = (loader.collate_fn, self._is_own, self._cost, loader.batch_sampler is None)
        changes.update(collate_fn=partial(_collate, *how), pin_memory=False)
        changes["generator"] = torch.Generator().set_state(workers.get_state())
        return iter(self._inner.setdefault(lane, _variant(loader, **changes)))

    def start(self, workers: torch.Generator) -> None:
        rank = runtime.rank()
        lanes = [rank] if self._is_own else range(0 if rank else self._lanes)
        self._readers = [self._lane(lane, workers) for lane in lanes]

    def _next(self) -> tuple[int | None, list[_Read]]:
        reads = [next(reader, None) for reader in self._readers]
        return reads[0].token if reads and reads[0] else None, list(filter(None, reads))

    def read(self) -> Any:
        return self._next()[0]

    def steps(self, pace: Pace, position: dict[str, Any], ahead: int) -> Iterator[Any]:
        yield None
        while True:
            generators, (token, reads) = on_host.state_dict(), self._next()
            counts, work, batch = self._kept(reads) if self._is_own else self._dealt(reads, pace)
            if not any(counts):
                return
            if self._loader.pin_memory and torch.cuda.is_available():
                batch = compat.pin_memory(batch)
            yield Step(counts, work, token, generators), batch

    def _kept(self, reads: list[_Read]) -> tuple[list[int], float, Any]:
        count, batch = (len(reads[0].costs), reads[0].content) if reads else (0, None)
        counts = runtime.engine().gather("data.counts", count) if self._lanes > 1 else [count]
        if any(counts) and not all(counts):
            stand_in = broadcast_object(batch, counts.index(max(counts)), "data.stand_in")
            batch = batch if count else stand_in
        return counts, count, batch

    def _dealt(self, reads: list[_Read], pace: Pace) -> tuple[list[int], float, Any]:
        if not (reads := broadcast_object(reads, 0, "data.samples")):
            return [], 0, None
        is_whole, costs = self._loader.batch_sampler is None, [c for r in reads for c in r.costs]
        parts = deal(len(costs), pace.speeds, costs if self._cost else None)
        mine = parts[runtime.rank()] or parts[0]
        if is_whole:
            batch = take_rows(reads[0].content, mine)
        else:
            samples = [sample for read in reads for sample in read.content]
            batch = self._loader.collate_fn([pickle.loads(samples[place]) for place in mine])
        return list(map(len, parts)), sum(costs[place] for place in mine), batch
