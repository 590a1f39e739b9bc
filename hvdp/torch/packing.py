"""Packs a bucket's small gradients by address. A call into torch or NumPy for each costs more."""

from __future__ import annotations

from collections.abc import Sequence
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
    arrays: list[Array]
    """The memory of `places`, as one array for each dtype."""
    large: list[int]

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


class Packer:
    """One buffer serves all buckets of an optimizer, since they are reduced one at a time."""

    def __init__(self) -> None:
        self._buffer = aligned_empty((_BUFFER_BYTES,), np.dtype(np.uint8))
        self._known: dict[int, tuple[Sequence[Slot], Sequence[int], Packing]] = {}

    def packing(self, number: int, slots: Sequence[Slot], positions: Sequence[int]) -> Packing:
        known = self._known.get(number)
        if known is None or known[0] is not slots or known[1] != positions:
            known = self._known[number] = (slots, positions, self._lay_out(slots, positions))
        return known[2]

    def _lay_out(self, slots: Sequence[Slot], positions: Sequence[int]) -> Packing:
        packing = Packing([], [], [], [], [])
        end = 0
        for dtype in dict.fromkeys(slots[at].dtype for at in positions):
            start = end = -(-end // 64) * 64
            for at in (at for at in positions if slots[at].dtype == dtype):
                size = slots[at].nbytes
                plain = slots[at].axes is None and "complex" not in dtype  # may be lazily conjugate
                if plain and 0 < size < _SMALL_BYTES and end + size <= _BUFFER_BYTES:
                    packing.small.append(at)
                    packing.sizes.append(size)
                    packing.places.append(self._buffer[end : end + size].data)
                    end += size
                else:
                    packing.large.append(at)
            packing.arrays.append(self._buffer[start:end].view(dtype))
        return packing
