"""The interface of a transport, and the packing that all of them share."""

from __future__ import annotations

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from time import perf_counter

import numpy as np

from hvdp.errors import PeerError
from hvdp.transport.reduction import Array, DType, Reduction, fold

SLICE_SECONDS = 0.1
"""The longest that a transport sleeps before it looks whether the wait was abandoned."""
_SLOW_YIELD_SECONDS = 1e-3


class _Memory(ctypes.c_char * (1 << 60)):  # type: ignore[misc]
    """The bytes from an address on."""

    __slots__ = ("owner",)


FIRST_ADDRESS = 4096  # a buffer may not begin at the null pointer
MEMORY = memoryview(_Memory.from_address(FIRST_ADDRESS)).cast("B")
"""The address space from `FIRST_ADDRESS` on. Slicing it is the quickest way to a tensor's bytes."""


def view_at(address: int, owner: object, dtype: DType, shape: int | Sequence[int]) -> Array:
    """An array on memory that the caller has checked. It keeps `owner` alive, and so the memory."""
    if not address:  # frameworks give an empty tensor no memory
        return np.empty(shape, dtype)
    memory = _Memory.from_address(address)
    memory.owner = owner  # a transfer that was abandoned may still write to it
    return np.ndarray(shape, dtype, memory)


def even_counts(total: int, parts: int) -> list[int]:
    """Split `total`; the earlier parts are one longer when it does not divide."""
    share, extra = divmod(total, parts)
    return [share + (part < extra) for part in range(parts)]


def split(array: Array, counts: Sequence[int]) -> list[Array]:
    """Consecutive views of `array` with the given lengths."""
    return [array[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]


def as_bytes(array: Array) -> Array:
    return array.view(np.uint8)


class Transport(ABC):
    """Collectives over a fixed group of ranks, called by one thread at a time.

    Arrays are one-dimensional and contiguous, and counts are in elements.
    """

    name: str
    processor_bound = False
    """Whether its time goes into copying, rather than into waiting for a wire or a device."""
    wants_pool = False
    """Whether buckets should take turns on further transports, to keep a wire busy."""
    pack_below = 64 << 10
    """Arrays of fewer bytes are packed together; the others are reduced where they lie."""
    pack_bytes = 1 << 20

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.spin_wait = True
        self.on_slow: Callable[[], None] = lambda: None
        self.children: dict[str, Transport] = {}
        self._aborted: str | None = None
        self._spin_again = 0.0
        self._scratches: dict[str, Array] = {}

    @abstractmethod
    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's `message`, in rank order. Peers may take any time to arrive."""

    @abstractmethod
    def broadcast(self, array: Array, root: int) -> None:
        """Overwrite `array` with the root's."""

    @abstractmethod
    def allgather(self, source: Array, out: Array, counts: Sequence[int]) -> None:
        """Join the ranks' `source`, of `counts` elements, in `out`, which may contain it."""

    @abstractmethod
    def alltoall(self, source: Array, out: Array, counts: Sequence[Sequence[int]]) -> None:
        """Send `counts[i][j]` consecutive elements from rank i to rank j."""

    @abstractmethod
    def reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        """Reduce `source`, and leave the `counts[rank]` elements of this rank's part in `out`."""

    @abstractmethod
    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        """Reduce one array that is not empty; `out` may be `source`."""

    def allreduce(
        self,
        sources: Sequence[Array],
        outs: Sequence[Array],
        reduction: Reduction,
        ordered: bool = False,
    ) -> None:
        """Reduce each source into its out, which may be the same array.

        `ordered` asks for sums that do not depend on which arrays travel together.
        """
        for run in self.packs(sources):
            if len(run) == 1:
                self._allreduce(sources[run[0]], outs[run[0]], reduction, ordered)
                continue
            parts = [sources[index] for index in run]
            pack = self.scratch("pack", sum(map(len, parts)), parts[0].dtype)
            np.concatenate(parts, out=pack)
            self._allreduce(pack, pack, reduction, ordered)
            start = 0
            for index in run:
                out = outs[index]
                end = start + len(out)
                out[...] = pack[start:end]
                start = end

    def broadcast_all(self, arrays: Sequence[Array], root: int) -> None:
        """Overwrite each array with the root's."""
        data = list(map(as_bytes, arrays))
        for run in self.packs(data):
            parts = [data[index] for index in run]
            if len(parts) == 1:
                self.broadcast(parts[0], root)
                continue
            pack = np.concatenate(parts)
            self.broadcast(pack, root)
            if self.rank != root:
                for part, piece in zip(parts, split(pack, list(map(len, parts))), strict=True):
                    part[...] = piece

    def packs(self, arrays: Sequence[Array]) -> Iterator[list[int]]:
        """Indices of the arrays that travel together: small ones of one dtype, or a large one."""
        runs: dict[object, list[int]] = {}
        filled: dict[object, int] = {}
        for index, array in enumerate(arrays):
            nbytes = array.nbytes
            if nbytes >= self.pack_below:
                yield [index]
            elif nbytes:
                dtype = array.dtype
                total = filled.get(dtype, 0) + nbytes
                if total > self.pack_bytes:
                    yield runs.pop(dtype)
                    total = nbytes
                filled[dtype] = total
                runs.setdefault(dtype, []).append(index)
        yield from runs.values()

    def scratch(self, purpose: str, count: int, dtype: np.dtype[np.generic]) -> Array:
        """A buffer that is kept between calls, and overwritten by the next with this purpose."""
        nbytes = count * dtype.itemsize
        buffer = self._scratches.get(purpose)
        if buffer is None or len(buffer) < nbytes:
            buffer = self._scratches[purpose] = np.empty(nbytes, np.uint8)
        return buffer[:nbytes].view(dtype)

    def set_spinning(self, spin_wait: bool) -> None:
        """A background thread turns it off, since it should sleep and not hog the core."""
        self.spin_wait = spin_wait

    def call_when_slow(self, callback: Callable[[], None]) -> None:
        """Have `callback` called now and then during a long wait."""
        self.on_slow = callback

    def adopt(self, name: str, child: Transport) -> None:
        """Have another transport over the same ranks aborted and closed with this one."""
        self.children[name] = child
        if self._aborted is not None:
            child.abort(self._aborted)

    def abort(self, reason: str) -> None:
        """Make present and later waits raise `PeerError(reason)`. Any thread may call this."""
        if self._aborted is None:
            self._aborted = reason
        for child in list(self.children.values()):
            child.abort(reason)

    def close(self) -> None:
        """Release everything, without waiting for peers. No call may be in progress."""
        self._scratches.clear()
        for child in self.children.values():
            child.close()

    def _spin(self) -> bool:
        """Give way for a moment without sleeping, or return False if sleeping is better.

        Yielding to a busy process costs its whole time slice, while a sleeper is woken at once.
        So after a slow yield, this refuses for a while.
        """
        before = perf_counter()
        if before < self._spin_again:
            return False
        os.sched_yield()
        after = perf_counter()
        if after - before > _SLOW_YIELD_SECONDS:
            self._spin_again = after + min(50 * (after - before), 1.0)
        return True

    def _still_waiting(self) -> None:
        if self._aborted is not None:
            raise PeerError(self._aborted)
        self.on_slow()


class SoloTransport(Transport):
    """A group of one."""

    name = "none"
    pack_below = 1

    def __init__(self) -> None:
        super().__init__(0, 1)

    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def broadcast(self, array: Array, root: int) -> None:
        pass

    def allgather(self, source: Array, out: Array, counts: Sequence[int]) -> None:
        out[...] = source

    def alltoall(self, source: Array, out: Array, counts: Sequence[Sequence[int]]) -> None:
        out[...] = source[: len(out)]

    def reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        fold([source], out, reduction)

    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        fold([source], out, reduction)
