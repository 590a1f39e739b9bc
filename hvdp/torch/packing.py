"""Packs a bucket's small gradients by address. A call into torch or NumPy for each costs more."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hvdp.core.arrays import Array, aligned_empty
from hvdp.core.buckets import Slot
from hvdp.torch.tensors import FIRST_ADDRESS, MEMORY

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


class Packer:
    """One buffer serves an optimizer's buckets on one transport, which takes them in turn."""

    def __init__(self) -> None:
        self._buffer = aligned_empty((_BUFFER_BYTES,), np.dtype(np.uint8))
        self._known: dict[str, tuple[Sequence[Slot], Sequence[int], Plan]] = {}

    def plan(self, name: str, slots: Sequence[Slot], positions: Sequence[int]) -> Plan:
        known = self._known.get(name)
        if known is None or known[0] is not slots or known[1] != positions:
            known = self._known[name] = (slots, positions, self._lay_out(slots, positions))
        return known[2]

    def _lay_out(self, slots: Sequence[Slot], positions: Sequence[int]) -> Plan:
        large, runs = [], []
        latest: dict[str, list[int]] = {}
        filled: dict[str, int] = {}
        for at in positions:
            dtype, size = slots[at].dtype, slots[at].nbytes
            if not 0 < size < _SMALL_BYTES:
                large.append(at)
                continue
            if dtype not in latest or filled[dtype] + size > _BUFFER_BYTES:
                latest[dtype], filled[dtype] = [], 0
                runs.append(latest[dtype])
            latest[dtype].append(at)
            filled[dtype] += size
        return Plan([self._packing(slots, run) for run in runs], large)

    def _packing(self, slots: Sequence[Slot], run: list[int]) -> Packing:
        sizes = [slots[at].nbytes for at in run]
        ends = list(accumulate(sizes, initial=0))
        places = [self._buffer[start:end].data for start, end in pairwise(ends)]
        return Packing(run, sizes, places, self._buffer[: ends[-1]].view(slots[run[0]].dtype))
