"""Reuses the memory of reduced gradients, since fresh pages cost more than the reduction."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdp.core.arrays import Array, aligned_empty, flat
from hvdp.core.buckets import Slot
from hvdp.core.gradients import Bucket

LARGE_BYTES = 128 << 10  # the allocator reuses smaller blocks by itself
_SPARES = 2  # a framework may let go of one step's results only during the next


class Attempt(NamedTuple):
    """What a rank says in each of a round's buckets."""

    rank: int
    """Its index in the process set."""
    number: int
    """How many of its backward passes have failed in this step."""
    finished: bool = False
    """Whether this one has ended, and so can no longer fail."""
    repeated: bool = False
    """Whether it sends the bucket again, because another rank's pass has failed."""


class Spares:
    """Memory for each slot. A block comes back when the last view of it has gone."""

    def __init__(self) -> None:
        self._blocks: dict[Slot, deque[Array]] = {}

    def take(self, slot: Slot) -> Array:
        dtype, nbytes = np.dtype(slot.dtype), slot.nbytes
        if nbytes < LARGE_BYTES:
            return aligned_empty((math.prod(slot.shape),), dtype)
        free = self._blocks.setdefault(slot, deque(maxlen=_SPARES))
        block = free.pop() if free else aligned_empty((nbytes,), np.dtype(np.uint8))
        # NumPy makes every view refer to the last array in a chain, and the memoryview ends it.
        lent = np.frombuffer(memoryview(block), np.uint8)  # type: ignore[arg-type]
        weakref.finalize(lent, free.append, block).atexit = False
        return lent.view(dtype)


class RecyclingBucket(Bucket):
    """Reduces the gradients at the `owned` positions where they lie, and others into spares.

    While the bucket may have to be sent again, all go into spares. Its `extra` is an `Attempt`.
    """

    def __init__(self, spares: Spares, owned: Container[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._spares, self._owned = spares, owned

    def load(self, positions: Sequence[int]) -> tuple[list[Array], list[Array]]:
        sources, outs = [], []
        attempts = [Attempt(*extra) for extra in self.extras]
        sure = sum(each.finished and not each.number for each in attempts) == self.lane.size
        owned = self._owned if sure else ()
        for at in positions:
            gradient = self.gradients[at]
            in_place = at in owned and gradient is not None and gradient.flags.writeable
            out = flat(gradient) if in_place else self._spares.take(self.slots[at])
            if gradient is None:
                out[...] = 0
            sources.append(out if in_place or gradient is None else flat(gradient))
            outs.append(out)
        return sources, outs
