"""The interface of a transport, and the fusion of small arrays that all transports share."""

from __future__ import annotations

import ctypes
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from hvdp.errors import PeerError
from hvdp.transport.device import DeviceArray
from hvdp.transport.reduction import Array, DType, Reduction, cast, dtype_named, fold
from hvdp.transport.signing import Signer

Flat = Any
"""A one-dimensional, contiguous host array or `DeviceArray`."""
Flats = Sequence[Flat]

SLICE_SECONDS = 0.1
"""The longest that a transport sleeps before it looks whether the wait was abandoned."""
_SLOW_YIELD_SECONDS = 1e-3
_ALIGNMENT = 64  # TensorFlow and JAX adopt an array without a copy only at this alignment
_dtype, _dtype_and_nbytes = attrgetter("dtype"), attrgetter("dtype", "nbytes")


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


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def even_counts(total: int, parts: int) -> list[int]:
    """Split `total`; the earlier parts are one longer when it does not divide."""
    share, extra = divmod(total, parts)
    return [share + (part < extra) for part in range(parts)]


def split(array: Flat, counts: Sequence[int]) -> list[Flat]:
    """Consecutive views of `array` with the given lengths."""
    return [array[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]


def as_bytes(array: Array) -> Array:
    return array.view(np.uint8)


def fusion_groups(
    items: Iterable[tuple[Hashable, int]], alone_from: float, capacity: int
) -> Iterator[list[int]]:
    """The indices of the items that travel together. An item is a kind and a size.

    Those of one kind fill a group in order, up to `capacity`. Empty ones are left out. Gloo and
    NCCL round a sum by its place in the buffer, so another grouping gives other weights.
    """
    groups: dict[Hashable, list[int]] = {}
    filled: dict[Hashable, int] = {}
    for index, (kind, size) in enumerate(items):
        if size >= alone_from:
            yield [index]
        elif size:
            total = filled.get(kind, 0) + size
            if total > capacity:
                yield groups.pop(kind)
                total = size
            filled[kind] = total
            groups.setdefault(kind, []).append(index)
    yield from groups.values()


def pack(parts: Flats, array: Flat) -> None:
    """Copy `parts` end to end into `array`, on the host or a GPU, casting them if need be."""
    is_uniform = _is_uniform(parts)
    if is_uniform and isinstance(array, np.ndarray) and parts[0].dtype == array.dtype:
        np.concatenate(parts, out=array)
    elif is_uniform and isinstance(array, DeviceArray) and array.device.computes:
        array.device.copy_parts(parts, array, packs=True)
    else:
        for part, place in zip(parts, split(array, list(map(len, parts))), strict=True):
            cast(part, place)


def unpack(array: Flat, parts: Flats) -> None:
    """The reverse of `pack`."""
    if isinstance(array, DeviceArray) and array.device.computes and _is_uniform(parts):
        array.device.copy_parts(parts, array, packs=False)
    else:
        for part, place in zip(parts, split(array, list(map(len, parts))), strict=True):
            if part.dtype is place.dtype:
                part[...] = place  # spares each of many small parts a Python call
            else:
                cast(place, part)


def _is_uniform(parts: Flats) -> bool:
    """Whether a single kernel can copy all of `parts`."""
    return len(set(map(_dtype, parts))) == 1


class Transport(ABC):
    """Collectives over a fixed group of ranks, called by one thread at a time.

    That thread owns all fields, but any thread may call `abort`.
    Arrays are one-dimensional and contiguous, and counts are in elements.
    """

    name: str
    processor_bound = False
    """Whether its time goes into copying, rather than into waiting for a wire or a device."""
    overlaps = False
    """Whether gradients travel beside the backward pass, on further transports of this kind."""
    pack_below = 64 << 10
    """Arrays of fewer bytes are packed together; the others are reduced where they lie."""
    pack_bytes = 1 << 20
    signer = Signer(os.urandom(32))
    """For the objects that it carries. `connect` puts one with the job's secret in its place."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._spin_wait = True
        self._on_slow: Callable[[], None] | None = None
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

    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        """What `allreduce` is built on: one array that is not empty. `out` may be `source`."""
        raise NotImplementedError

    def allreduce(
        self, sources: Flats, outs: Flats, reduction: Reduction, ordered: bool = False
    ) -> None:
        """Reduce each source into its out, which may be the same array.

        `ordered` asks for sums that do not depend on which arrays travel together.
        """
        for group in self._groups(sources):
            if len(group) == 1:
                self._allreduce(sources[group[0]], outs[group[0]], reduction, ordered)
                continue
            parts = [sources[index] for index in group]
            buffer = self.fusion_buffer(parts, parts[0].dtype)
            pack(parts, buffer)
            self._allreduce(buffer, buffer, reduction, ordered)
            unpack(buffer, [outs[index] for index in group])

    def ring_reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        """`reducescatter` in the order that suits the links, which may round differently."""
        self.reducescatter(source, out, counts, reduction)

    def broadcast_all(self, arrays: Flats, root: int) -> None:
        """Overwrite each array with the root's."""
        for group in self._groups(arrays):
            parts = [arrays[index] for index in group]
            if len(parts) == 1:
                self.broadcast(parts[0], root)
                continue
            buffer = self.fusion_buffer(parts, parts[0].dtype)
            if self.rank == root:
                pack(parts, buffer)
            self.broadcast(buffer, root)
            if self.rank != root:
                unpack(buffer, parts)

    def _groups(self, arrays: Flats) -> Iterator[list[int]]:
        return fusion_groups(map(_dtype_and_nbytes, arrays), self.pack_below, self.pack_bytes)

    def fusion_buffer(self, parts: Flats, dtype: DType) -> Flat:
        """Room for `parts` as `dtype`, in memory that the next such buffer may reuse."""
        return self.scratch("fusion", sum(map(len, parts)), dtype)

    def scratch(self, purpose: str, count: int, dtype: DType) -> Flat:
        """A buffer that is kept between calls, and overwritten by the next with this purpose."""
        nbytes = count * dtype.itemsize
        buffer = self._scratches.get(purpose)
        if buffer is None or len(buffer) < nbytes:
            buffer = self._scratches[purpose] = aligned_empty((nbytes,), dtype_named("uint8"))
        return buffer[:nbytes].view(dtype)

    def set_spinning(self, spin_wait: bool) -> None:
        """A background thread turns it off, since it should sleep and not hog the core."""
        self._spin_wait = spin_wait

    def call_when_slow(self, callback: Callable[[], None]) -> None:
        """Have `callback` called now and then during a long wait."""
        self._on_slow = callback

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

    def still_waiting(self) -> None:
        """Call this now and then during a long wait. It raises once the wait is abandoned."""
        if self._aborted is not None:
            raise PeerError(self._aborted)
        if self._on_slow is not None:
            self._on_slow()


class ScatteringTransport(Transport):
    """Builds collectives of any size from one move: each rank sends a bounded piece to each."""

    @abstractmethod
    def _step(self, array: Array) -> int:
        """The most elements of `array` in a piece."""

    @abstractmethod
    def _scatter(self, source: Array, pieces: list[Array], counts: list[int]) -> list[Array]:
        """Send piece j of `source` to rank j, and return the `counts[j]` elements that j sent."""

    def alltoall(self, source: Array, out: Array, counts: Sequence[Sequence[int]]) -> None:
        sent = split(source, counts[self.rank])
        received = split(out, [row[self.rank] for row in counts])
        step = self._step(source)
        for start in range(0, max(map(max, counts)), step):
            targets = [part[start : start + step] for part in received]
            pieces = [part[start : start + step] for part in sent]
            arrived = self._scatter(source, pieces, list(map(len, targets)))
            for target, piece in zip(targets, arrived, strict=True):
                target[...] = piece

    def reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        parts, step = split(source, counts), self._step(source)
        for start in range(0, max(counts), step):
            target = out[start : start + step]
            pieces = [part[start : start + step] for part in parts]
            fold(self._scatter(source, pieces, [len(target)] * self.size), target, reduction)

    def _exchange_long(self, message: bytes, lengths: Sequence[int]) -> list[bytes]:
        """Finishes an `exchange` whose first move had room for the lengths but not the messages."""
        joined = np.empty(sum(lengths), np.uint8)
        self.allgather(np.frombuffer(message, np.uint8), joined, lengths)
        return [part.tobytes() for part in split(joined, lengths)]


class SoloTransport(Transport):
    """A group of one. It also takes `DeviceArray`s, which stay on their GPU."""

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
        self._allreduce(source, out, reduction, ordered=False)

    def _allreduce(self, source: Flat, out: Flat, reduction: Reduction, ordered: bool) -> None:
        if isinstance(out, DeviceArray):
            out[...] = source
            out.scale(reduction.prescale)
            out.scale(reduction.postscale, reduction.divisor)
        else:
            fold([source], out, reduction)
