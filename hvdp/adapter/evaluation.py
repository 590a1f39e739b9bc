"""Shards of data, and metrics over several ranks that count each sample exactly once."""

from __future__ import annotations

import importlib
import itertools
import math
import mmap
import numbers
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hvdp.adapter import order
from hvdp.adapter.following import following
from hvdp.core import runtime
from hvdp.core.arrays import Array
from hvdp.core.calls import allgather_object
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet, global_process_set

__all__ = ["average_metrics", "shard"]


class _Part(NamedTuple):
    """Which samples a rank gets: every `size`-th, and if `equal`, only from whole rounds."""

    rank: int
    size: int
    equal: bool = False

    def indices(self, length: int) -> range:
        return range(self.rank, length - length % self.size * self.equal, self.size)

    def pick(self, samples: Iterable[Any]) -> Iterator[Any]:
        if self.equal:
            return (each[self.rank] for each in zip(*[iter(samples)] * self.size, strict=False))
        return itertools.islice(samples, self.rank, None, self.size)


class _Following:
    """Gives the part for the ranks as they are now."""

    def __init__(self, process_set: ProcessSet, equal: bool) -> None:
        self.process_set, self.check = process_set, order.OrderCheck("shard", process_set)
        self._equal = equal
        self._shared = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        """The rank and the size, in memory that workers which were forked earlier see too."""
        _following.add(self)

    def __call__(self) -> _Part:
        if runtime.current() is not None:
            comm = runtime.communicator(self.process_set)
            self._shared[:] = comm.rank, comm.size
        return _Part(int(self._shared[0]), int(self._shared[1]), self._equal)


_following: weakref.WeakSet[_Following] = weakref.WeakSet()


def follow_ranks() -> None:
    """The ranks have changed. A stream's persistent workers would learn that in no other way."""
    for each in _following:
        if each.process_set.process_set_id is not None and each.process_set.included():
            each()


class _Subset(Sequence[Any]):
    """Some samples of a data set that can only be indexed one by one."""

    is_shard = True

    def __init__(self, data: Any, indices: range | Callable[[], _Part]) -> None:
        self._data, self._indices = data, indices

    def _now(self) -> range:
        indices = self._indices
        return indices if isinstance(indices, range) else indices().indices(len(self._data))

    def __len__(self) -> int:
        return len(self._now())

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Subset(self._data, self._now()[at])
        return self._data[self._now()[at]]

    def __reduce__(self) -> Any:
        return _Subset, (self._data, self._now())


class _Stream:
    """A part of the samples, on each pass."""

    is_shard = True

    def __init__(self, data: Any, part: Callable[[], _Part]) -> None:
        self._data, self._part = data, part

    def __iter__(self) -> Iterator[Any]:
        samples, part = self._data, self._part
        if isinstance(part, _Following):
            samples = part.check.passing(samples)
        return part().pick(samples)

    def __reduce__(self) -> Any:
        return _stream, (self._data, *self._part())


def _stream(data: Any, rank: int, size: int, equal: bool = False) -> Any:
    return _view(data, lambda: _Part(rank, size, equal))


def _view(data: Any, part: Callable[[], _Part]) -> Any:
    """A DataLoader needs an `IterableDataset`, so the shard of one inherits that class too."""
    bases = [kind for kind in type(data).__mro__ if kind.__name__ == "IterableDataset"][-1:]
    return type("Shard", (_Stream, *bases), {})(data, part)


def _own_shard(data: Any, part: _Part) -> Any:
    """For tf.data and Hugging Face's datasets, which have a `shard` of their own."""
    if order.is_hugging_face_stream(data) and data.n_shards < part.size:
        split = importlib.import_module("datasets.distributed").split_dataset_by_node
        return split(data, part.rank, part.size)
    mine = data.shard(part.size, part.rank)
    if not part.equal:
        return mine
    with suppress(TypeError):  # the length is not known
        return mine.take(len(data) // part.size)
    if hasattr(data, "zip"):  # it ends with the shorter of the two, and the last shard is shortest
        return data.zip((mine, data.shard(part.size, part.size - 1))).map(lambda each, _: each)
    return _stream(data, *part)


def _rows(data: Any, part: _Part) -> Any:
    return data[part.rank : part.indices(len(data)).stop if part.equal else None : part.size]


def _shard(data: Any, rank: int, size: int, equal: bool = False) -> Any:
    return _divide(data, lambda: _Part(rank, size, equal))


def _divide(data: Any, now: Callable[[], _Part]) -> Any:
    part, has_own = now(), callable(getattr(data, "shard", None))
    must_follow = isinstance(now, _Following) and order.is_before_elastic_run()
    if isinstance(data, numbers.Integral) and int(data) >= 0:
        data = range(int(data))
    if order.is_hugging_face_stream(data) and (must_follow or part.equal):
        return _view(data, now)
    if isinstance(data, Mapping | tuple) and not has_own:
        return _shard_columns(data, now)
    if (
        has_own
        or getattr(data, "shape", None)
        or (isinstance(data, list | range) and not must_follow)
    ):
        divide = partial(_own_shard if has_own else _rows, data)
        return following(data, now, divide) if must_follow else divide(part)
    if not isinstance(data, str | bytes):
        is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if is_indexed and not order.inherits(data, "IterableDataset"):
            return _Subset(data, now)
        if isinstance(data, Iterable) and not isinstance(data, set | frozenset):
            return iter(_view(data, now)) if isinstance(data, Iterator) else _view(data, now)
    raise ValueError(
        "shard takes a count, an array, a list, a data set or a stream with the same order on all "
        f"ranks, not this {type(data).__name__}."
    )


def _shard_columns(data: Any, now: Callable[[], _Part]) -> Any:
    columns = list(data.values() if isinstance(data, Mapping) else data)
    lengths = [
        len(column) if hasattr(column, "__len__") and not isinstance(column, str) else None
        for column in columns
    ]
    if len(set(lengths)) > 1 or None in lengths:
        raise ValueError(
            "shard takes a tuple or a dict as columns of equal length, such as (inputs, labels), "
            f"but their lengths are {lengths}. Pass samples as a list."
        )
    parts = [_divide(list(c) if isinstance(c, tuple) else c, now) for c in columns]
    return dict(zip(data, parts, strict=True)) if isinstance(data, Mapping) else tuple(parts)


def shard(data: Any, process_set: ProcessSet = global_process_set, *, equal: bool = False) -> Any:
    """This rank's part of `data`. The parts are disjoint and complete, so their sizes may differ.

    With `equal`, fewer than N samples are left out, so that all ranks take equally many steps. A
    count gives indices, and a tuple or dict of arrays is sharded column by column. This waits for
    no other rank, but raises if one is known to have the data in another order.
    """
    runtime.communicator(process_set)  # raises unless this rank is a member
    part = _Following(process_set, bool(equal))
    mine = _divide(data, part)
    if part.check and order.is_hugging_face_stream(mine):
        list(itertools.islice(part.check.passing(data), order.SAMPLES + 1))
    elif part.check:
        part.check.require_same(order.outline(data))
    return mine


def _numbers(what: str, value: Any) -> Any:
    try:
        if value is None:
            raise TypeError
        return np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{what} must be a number or an array of them, not {value!r}") from None


def _contribution(metrics: Mapping[Any, Any], weight: Any) -> tuple[float, dict[Any, Any]]:
    count = _numbers("the weight", weight)
    if count.size != 1 or not 0 <= count.item() < math.inf:
        raise ValueError(f"the weight must be one number of 0 or more, not {weight!r}")
    return count.item(), {
        key: _numbers("the metric" + f" {key!r}" * (key is not None), value)
        for key, value in metrics.items()
    }


def average_metrics(
    metrics: Any, weight: Any = 1, process_set: ProcessSet = global_process_set
) -> Any:
    """The mean over the ranks of a number, or of each value in a dict, by each rank's `weight`.

    All members call, with their own mean and the number of samples behind it. A weight of 0
    leaves a rank out, even if its mean is NaN. A key is averaged over the ranks that have it.
    """
    named = metrics if isinstance(metrics, Mapping) else {None: metrics}
    mine: Any
    try:
        mine = _contribution(named, weight)
    except ValueError as error:
        mine = str(error)  # all ranks raise, so that none is left waiting
    ranks = runtime.communicator(process_set).ranks
    everyone = dict(zip(ranks, allgather_object(mine, None, process_set), strict=True))
    for rank, theirs in everyone.items():
        if isinstance(theirs, str):
            raise ValueError(f"average_metrics: on rank {rank}, {theirs}.")
    means = weighted_means(everyone)
    return means if isinstance(metrics, Mapping) else means[None]


def weighted_means(everyone: Mapping[int, tuple[float, Mapping[Any, Array]]]) -> dict[Any, Any]:
    """From each rank's weight and values. A key is averaged over the ranks that have it."""
    means = {}
    for key in dict.fromkeys(key for _, values in everyone.values() for key in values):
        terms = {r: (w, values[key]) for r, (w, values) in everyone.items() if w and key in values}
        shapes = {rank: f"shape {value.shape}" for rank, (_, value) in terms.items()}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"average_metrics: for {key!r}, {who_sent(shapes)}.")
        total = sum(w for w, _ in terms.values())
        mean = sum(w * value for w, value in terms.values()) / total if total else math.nan
        means[key] = mean if np.ndim(mean) else float(mean)
    return means
