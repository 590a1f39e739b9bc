"""The memory of one bucket: its local gradients, and the place where the results go."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hvdp.core.arrays import Array, aligned_empty
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.transport.base import Flat, Transport, split
from hvdp.transport.device import Device, DeviceArray
from hvdp.transport.reduction import Reduction

LARGE_BYTES = 128 << 10  # the allocator reuses smaller blocks by itself
_SPARES = 2  # a framework may let go of one step's results only during the next

Gradient = Array | DeviceArray | Sparse | None


class BufferPool:
    """Reuses the memory of reduced gradients, since fresh pages cost more than the reduction.

    A block comes back when the last view of it has gone, on whichever thread that happens.
    """

    def __init__(self) -> None:
        self._blocks: dict[TensorSpec, deque[Array]] = {}

    def take(self, spec: TensorSpec) -> Array:
        dtype, nbytes = spec.numpy_dtype, spec.nbytes
        if nbytes < LARGE_BYTES:
            return aligned_empty((spec.size,), dtype)
        free = self._blocks.setdefault(spec, deque(maxlen=_SPARES))
        block = free.pop() if free else aligned_empty((nbytes,), np.dtype(np.uint8))
        # NumPy makes every view refer to the last array in a chain, and the memoryview ends it.
        lent = np.frombuffer(memoryview(block), np.uint8)  # type: ignore[arg-type]
        weakref.finalize(lent, free.append, block).atexit = False
        return lent.view(dtype)


def split_like(flat: Flat, specs: Sequence[TensorSpec]) -> list[Flat]:
    """Consecutive views of a flat array, with the shapes of `specs`."""
    parts = split(flat, [spec.size for spec in specs])
    return [part.reshape(spec.shape) for part, spec in zip(parts, specs, strict=True)]


def end_to_end(arrays: Sequence[Flat]) -> DeviceArray | None:
    """One flat view of them all, if they are consecutive views of one array on a GPU."""
    if not all(isinstance(array, DeviceArray) for array in arrays) or any(
        left.owner is not right.owner or left.pointer + left.nbytes != right.pointer
        for left, right in pairwise(arrays)
    ):
        return None
    first, size = arrays[0], sum(array.size for array in arrays)
    return DeviceArray(first.device, first.owner, first.pointer, (size,), first.dtype)


def concatenate(device: Device, specs: Sequence[TensorSpec], arrays: Sequence[Flat]) -> DeviceArray:
    """A copy of arrays of one dtype, with zeros for None. Call inside `device.side()`."""
    out = device.empty((sum(spec.size for spec in specs),), specs[0].numpy_dtype)
    if (whole := end_to_end(arrays)) is not None:
        out[...] = whole
        return out
    for part, array in zip(split_like(out, specs), arrays, strict=True):
        part[...] = 0 if array is None else array
    return out


class ArrayBuffers:
    """Gradients given as arrays. Those at the `owned` positions may be reduced where they lie."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        gradients: Sequence[Gradient],
        device: Device | None = None,
        pool: BufferPool | None = None,
        owned: Container[int] = (),
    ) -> None:
        """With a `device` the dense results are on that GPU, wherever the gradients were."""
        self.gradients, self.device = gradients, device
        self.sparse = {at: each for at, each in enumerate(gradients) if isinstance(each, Sparse)}
        self.used = sum(1 << at for at, each in enumerate(gradients) if each is not None)
        self._specs, self._pool, self._owned = specs, pool or BufferPool(), owned
        self._positions: Sequence[int] = ()
        self._views: dict[int, DeviceArray] = {}
        """Each position's part of the `flat_arrays`, if those were made."""

    def prepare(self, positions: Sequence[int], keep: bool) -> None:
        self._positions = positions
        if keep:
            self._owned = ()

    def allreduce(self, transport: Transport, positions: Sequence[int], _: Reduction) -> bool:
        return False

    def flat_arrays(self) -> list[DeviceArray]:
        """Only for a device without kernels, whose transport would copy each gradient twice."""
        if self.device is None or self.device.computes:
            return []
        groups: dict[str, list[int]] = {}
        for at in self._positions:
            groups.setdefault(self._specs[at].dtype, []).append(at)
        flats = []
        for group in groups.values():
            specs = [self._specs[at] for at in group]
            flats.append(concatenate(self.device, specs, [self.gradients[at] for at in group]))
            self._views.update(zip(group, split_like(flats[-1], specs), strict=True))
        return flats

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        sources, outs = [], []
        for at in positions:
            spec, given = self._specs[at], self.gradients[at]
            source: Any = None if given is None or isinstance(given, Sparse) else given.ravel()
            if self.device is not None:
                out: Any = self.device.empty((spec.size,), spec.numpy_dtype)
            elif at in self._owned and source is not None and source.flags.writeable:
                out = source
            else:
                out = self._pool.take(spec)
            if source is None or type(source) is not type(out):
                out[...] = 0 if source is None else source
                source = out
            sources.append(source)
            outs.append(out)
        return sources, outs

    def results(self, positions: Sequence[int], outs: Sequence[Any]) -> list[Any]:
        if self._views:
            return list(map(self._views.get, range(len(self._specs))))
        results: list[Any] = [None] * len(self._specs)
        for at, out in zip(positions, outs, strict=True):
            results[at] = out.reshape(self._specs[at].shape)
        return results

    def restore(self) -> None:
        """A result that may be thrown away was never written over its source."""
