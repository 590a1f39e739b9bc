"""Packs a bucket's small gradients by address. A call into torch or NumPy for each costs more."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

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

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `tensors` may be read and written by address."""
        return (
            all(map(attrgetter("is_cpu"), tensors))
            and all(map(Tensor.is_contiguous, tensors))
            and list(map(attrgetter("nbytes"), tensors)) == self.sizes
        )

    def pack(self, tensors: Sequence[Tensor]) -> list[int]:
        """Returns what `unpack` needs. The caller keeps `tensors` alive."""
        # Numbers rather than views, of which so many would set off the garbage collector.
        starts = [address - FIRST_ADDRESS for address in map(Tensor.data_ptr, tensors)]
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
        self._known: dict[int, tuple[Sequence[Slot], Sequence[int], Plan]] = {}

    def plan(self, number: int, slots: Sequence[Slot], positions: Sequence[int]) -> Plan:
        known = self._known.get(number)
        if known is None or known[0] is not slots or known[1] != positions:
            known = self._known[number] = (slots, positions, self._lay_out(slots, positions))
        return known[2]

    def _lay_out(self, slots: Sequence[Slot], positions: Sequence[int]) -> Plan:
        large, runs = [], []
        latest: dict[str, list[int]] = {}
        filled: dict[str, int] = {}
        for at in positions:
            dtype, size = slots[at].dtype, slots[at].nbytes
            plain = slots[at].axes is None and "complex" not in dtype  # may be lazily conjugate
            if not (plain and 0 < size < _SMALL_BYTES):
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
