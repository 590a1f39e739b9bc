"""Deals the samples of one global batch among the ranks, for every framework."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from hvdp.core import runtime
from hvdp.transport.base import even_counts

_STEPS_PER_MEASUREMENT = 8
_NOISE = 1.15
"""Ranks whose speeds lie within this factor count as equal, since uneven parts have a cost too."""


def deal(
    length: int, speeds: Sequence[float], costs: Sequence[float] | None = None
) -> list[Sequence[int]]:
    """For each rank, the places in a batch of its samples, so that all need about equally long.

    A rank gets none only if there are fewer samples than ranks, and rank 0 is the last to.
    """
    size = len(speeds)
    if length <= size or (costs is None and min(speeds) == max(speeds)):
        ends = [0, *itertools.accumulate(even_counts(length, size))]
        return [range(*pair) for pair in itertools.pairwise(ends)]
    if costs is None:
        # A rank ends its k-th sample at k / speed. Its first is certain, and the earliest follow.
        times = np.arange(2, length + 1)[:, None] / np.array(speeds)
        takers = np.argsort(times, axis=None, kind="stable")[: length - size] % size
        ends = [0, *np.cumsum(np.bincount(takers, minlength=size) + 1).tolist()]
        return [range(*pair) for pair in itertools.pairwise(ends)]
    if not all(0 <= cost < np.inf for cost in costs):
        raise ValueError(f"cost must give numbers of 0 or more, but a batch has {list(costs)}.")
    parts: list[list[int]] = [[] for _ in speeds]
    loads, rates, idle = np.zeros(size), np.array(speeds), set(range(size))
    for turn, place in enumerate(sorted(range(length), key=lambda place: -costs[place])):
        is_needed = len(idle) == length - turn
        rank = min(idle) if is_needed else int(((loads + costs[place]) / rates).argmin())
        parts[rank].append(place)
        loads[rank] += costs[place]
        idle.discard(rank)
    return [sorted(part) for part in parts]


class Pace:
    """Measures how much work each rank does in a second in which it waits for no other."""

    def __init__(self, is_measured: bool) -> None:
        self.is_measured = is_measured and runtime.size() > 1
        self.speeds = [1.0] * runtime.size()
        self._steps, self._began = 0, 0.0
        self._rates = deque[float](maxlen=_STEPS_PER_MEASUREMENT)

    def begin(self) -> None:
        self._began = monotonic() - runtime.engine().waits.seconds

    def end(self, work: float) -> None:
        """All ranks call, after each step."""
        began, self._steps = self._began, self._steps + 1
        self.begin()
        self._rates.append(work / max(self._began - began, 1e-9))
        if self._steps % _STEPS_PER_MEASUREMENT == 0 or self._steps == 3:
            # The median leaves out a step that loads kernels, evaluates or saves a checkpoint.
            speeds = runtime.engine().gather("data.speeds", float(np.median(self._rates)))
            if min(speeds) > 0:
                self.speeds = speeds if max(speeds) > _NOISE * min(speeds) else [1.0] * len(speeds)


def map_columns(function: Callable[[Any], Any], data: Any) -> Any:
    """Applies `function` to each array in a nest of tuples and dicts, or to each list of values."""
    if isinstance(data, Mapping):
        return {key: map_columns(function, column) for key, column in data.items()}
    if isinstance(data, tuple | list) and not all(map(np.isscalar, data)):
        columns = [map_columns(function, column) for column in data]
        return getattr(type(data), "_make", type(data))(columns)
    return data if data is None else function(data)


def columns(data: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(found.append, data)
    return found


def count_rows(data: Any) -> int:
    lengths = [
        len(column)
        if isinstance(column, tuple | list | range)
        else (*getattr(column, "shape", ()), None)[0]
        for column in columns(data)
    ]
    if len(set(lengths)) != 1 or lengths[0] is None:
        raise ValueError(
            "Data is divided by rows, so it must be an array, or a tuple or dict of arrays of "
            f"equal length, such as (inputs, labels). Here the lengths are {lengths}."
        )
    return int(lengths[0])


def take_rows(data: Any, rows: Sequence[int]) -> Any:
    def take(column: Any) -> Any:
        if isinstance(column, tuple | list | range):
            return [column[row] for row in rows]
        if type(column).__module__.startswith("tensorflow."):  # which takes no array as an index
            return sys.modules["tensorflow"].gather(column, np.array(rows, np.intp))
        return getattr(column, "iloc", column)[np.array(rows, np.intp)]

    return map_columns(take, data)
