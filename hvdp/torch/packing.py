"""Packs a bucket's small gradients by address. A call into torch or NumPy for each costs more."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hvdp.core.arrays import Array, aligned_empty
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.reducer import BucketLayout
from hvdp.torch.tensors import FIRST_ADDRESS, MEMORY, Located, flat_view
from hvdp.transport.base import Transport
from hvdp.transport.reduction import Reduction

_SMALL_BYTES = 64 << 10
_BUFFER_BYTES = 4 << 20


class Packing(NamedTuple):
    small: list[int]
    """The positions that are packed."""
    sizes: list[int]
    places: list[memoryview]
    array: Array
    """The memory of `places`."""

    def pack(self, addresses: Sequence[int]) -> list[int]:
        """Takes the checked address of each gradient in the bucket. Returns what `unpack` needs."""
        # Numbers rather than views, of which so many would set off the garbage collector.
        starts = [addresses[at] - FIRST_ADDRESS for at in self.small]
        for start, size, place in zip(starts, self.sizes, self.places, strict=True):
            place[:] = MEMORY[start : start + size]
        return starts

    def unpack(self, starts: Sequence[int]) -> None:
        for start, size, place in zip(starts, self.sizes, self.places, strict=True):
            MEMORY[start : start + size] = place


class Plan(NamedTuple):
    packings: list[Packing]
    """They take turns in the buffer."""
    large: list[int]


_buffers: WeakKeyDictionary[Transport, Array] = WeakKeyDictionary()


def allreduce_in_place(
    transport: Transport,
    layout: BucketLayout,
    positions: Sequence[int],
    located: Located,
    reduction: Reduction,
) -> None:
    """`located` has the checked address of each of the bucket's gradients."""
    known = layout.cache.get(transport)
    if known is None or known[0] != positions:
        if transport not in _buffers:
            _buffers[transport] = aligned_empty((_BUFFER_BYTES,), np.dtype(np.uint8))
        plan = _Planner(_buffers[transport])._lay_out(layout.specs, positions)
        known = layout.cache[transport] = (positions, plan)
    plan, (addresses, storages) = known[1], located
    arrays = []
    for at in plan.large:
        dtype = np.dtype(layout.specs[at].dtype)
        count = layout.sizes[at] // dtype.itemsize
        arrays.append(flat_view(addresses[at], storages[at], dtype, count))
    for packing in plan.packings:
        starts = packing.pack(addresses)
        arrays.append(packing.array)  # large ones share the first call, to save a trip
        transport.allreduce(arrays, arrays, reduction)
        packing.unpack(starts)
        arrays = []
    if arrays:
        transport.allreduce(arrays, arrays, reduction)


class _Planner:
    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer

    def _lay_out(self, specs: Sequence[TensorSpec], positions: Sequence[int]) -> Plan:
        large, runs = [], []
        latest: dict[str, list[int]] = {}
        filled: dict[str, int] = {}
        for at in positions:
            dtype, size = specs[at].dtype, specs[at].nbytes
            if not 0 < size < _SMALL_BYTES:
                large.append(at)
                continue
            if dtype not in latest or filled[dtype] + size > _BUFFER_BYTES:
                latest[dtype], filled[dtype] = [], 0
                runs.append(latest[dtype])
            latest[dtype].append(at)
            filled[dtype] += size
        return Plan([self._packing(specs, run) for run in runs], large)

    def _packing(self, specs: Sequence[TensorSpec], run: list[int]) -> Packing:
        sizes = [specs[at].nbytes for at in run]
        ends = list(accumulate(sizes, initial=0))
        places = [self._buffer[start:end].data for start, end in pairwise(ends)]
        return Packing(run, sizes, places, self._buffer[: ends[-1]].view(specs[run[0]].dtype))
