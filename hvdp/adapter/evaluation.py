"""Shards of data, and metrics over several ranks that count each sample exactly once."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from hvdp.core import runtime
from hvdp.core.arrays import Array
from hvdp.core.calls import allgather_object
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet, global_process_set

__all__ = ["average_metrics", "shard"]


class _Subset(Sequence[Any]):
    """Some samples of a data set that can only be indexed one by one."""

    is_shard = True

    def __init__(self, data: Any, indices: range) -> None:
        self._data, self._indices = data, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Subset(self._data, self._indices[at])
        return self._data[self._indices[at]]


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


class _Stream:
    """A part of the samples, on each pass."""

    is_shard = True

    def __init__(self, data: Any, part: _Part) -> None:
        self._data, self._part = data, part

    def __iter__(self) -> Iterator[Any]:
        return self._part.pick(self._data)

    def __reduce__(self) -> Any:
        return _stream, (self._data, *self._part)


def _stream(data: Any, rank: int, size: int, equal: bool = False) -> Any:
    """A DataLoader needs an `IterableDataset`, so the shard of one inherits that class too."""
    bases = [kind for kind in type(data).__mro__ if kind.__name__ == "IterableDataset"][-1:]
    return type("Shard", (_Stream, *bases), {})(data, _Part(rank, size, equal))


def _own_shard(data: Any, part: _Part) -> Any:
    """For tf.data and Hugging Face's datasets, which have a `shard` of their own."""
    mine = data.shard(part.size, part.rank)
    if not part.equal:
        return mine
    with suppress(TypeError):  # the length is not known
        return mine.take(len(data) // part.size)
    if hasattr(data, "zip"):  # it ends with the shorter of the two, and the last shard is shortest
        return data.zip((mine, data.shard(part.size, part.size - 1))).map(lambda each, _: each)
    return _stream(data, *part)


def _shard(data: Any, rank: int, size: int, equal: bool = False) -> Any:
    part = _Part(rank, size, equal)
    if isinstance(data, numbers.Integral) and int(data) >= 0:
        return part.indices(int(data))
    if callable(getattr(data, "shard", None)):
        return _own_shard(data, part)
    if isinstance(data, Mapping | tuple):
        return _shard_columns(data, part)
    if isinstance(data, list | range) or getattr(data, "shape", None):
        return data[rank : part.indices(len(data)).stop if equal else None : size]
    streams = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    if not isinstance(data, str | bytes):
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not streams:
            return _Subset(data, part.indices(len(data)))
        if isinstance(data, Iterable) and not isinstance(data, set | frozenset):
            return part.pick(data) if isinstance(data, Iterator) else _stream(data, *part)
    raise ValueError(
        "shard takes a count, an array, a list, a data set or a stream with the same order on all "
        f"ranks, not this {type(data).__name__}."
    )


def _shard_columns(data: Any, part: _Part) -> Any:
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
    parts = [_shard(list(c) if isinstance(c, tuple) else c, *part) for c in columns]
    return dict(zip(data, parts, strict=True)) if isinstance(data, Mapping) else tuple(parts)


def shard(data: Any, process_set: ProcessSet = global_process_set, *, equal: bool = False) -> Any:
    """This rank's part of `data`. The parts are disjoint and complete, so their sizes may differ.

    With `equal`, fewer than N samples are left out, so that all ranks take equally many steps. A
    count gives indices, and a tuple or dict of arrays is sharded column by column. This involves
    no other rank.
    """
    comm = runtime.communicator(process_set)
    return _shard(data, comm.rank, comm.size, bool(equal))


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
