"""Packs gradients that are arrays, as every framework but PyTorch hands them over."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hvdp.core.arrays import Array, aligned_empty
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.plan import FlatLayout, mask_of
from hvdp.gradients.protocol import ALL
from hvdp.gradients.round import Outcome, Packing
from hvdp.gradients.transfer import Packed
from hvdp.transport.base import Flat, pack, split
from hvdp.transport.device import Device, DeviceArray

LARGE_BYTES = 128 << 10  # the allocator reuses smaller blocks by itself
_SPARES = 2  # a framework may let go of one step's results only during the next

Gradient = Array | DeviceArray | Sparse | None
Piece = int | tuple[int, ...]
"""The position of a gradient, or those of the gradients in a pack."""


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
    elif all(isinstance(array, DeviceArray) and array.size for array in arrays):
        pack([array.ravel() for array in arrays], out)
    else:
        _copy_each(out, specs, arrays)
    return out


def _copy_each(out: Flat, specs: Sequence[TensorSpec], arrays: Sequence[Flat]) -> None:
    for part, array in zip(split_like(out, specs), arrays, strict=True):
        if isinstance(array, Sparse):
            dense = np.zeros(part.shape, part.dtype)
            np.add.at(dense, tuple(array.indices.T), array.values)
            array = dense
        part[...] = 0 if array is None else array.reshape(part.shape)


class ArrayStore:
    """A `GradientStore`. The gradients at the `owned` indices may be reduced where they lie."""

    def __init__(
        self,
        gradients: list[Gradient],
        device: Device | None = None,
        pool: BufferPool | None = None,
        owned: Container[int] = (),
    ) -> None:
        self.gradients, self.device = gradients, device
        self._pool, self._owned = pool or BufferPool(), owned

    def describe(self) -> dict[str, object]:
        """The fields of a `Report` that say which gradients there are."""
        forms = set(map(type, self.gradients))
        pairs = list(enumerate(self.gradients)) if forms & {Sparse, type(None)} else []
        return {
            "used": mask_of(i for i, each in pairs if each is not None) if pairs else ALL,
            "sparse": tuple((i, *g.indices.shape) for i, g in pairs if isinstance(g, Sparse)),
        }

    def pack(self, layout: FlatLayout, packing: Packing) -> Packed:
        arrays: list[Any] = [
            None if packing.is_blank else self.gradients[i] for i in layout.indices
        ]
        if layout.is_on_gpu and self.device is not None:
            computed = self.device.record()
            with self.device.side():
                self.device.wait(computed)
                out: Flat = concatenate(self.device, layout.specs, arrays)
        elif not {np.ndarray}.issuperset(map(type, arrays)):
            _copy_each(out := self._pool.take(layout.whole), layout.specs, arrays)
        elif len(arrays) > 1:
            out = np.concatenate(arrays, axis=None, out=self._pool.take(layout.whole))
        else:
            source = arrays[0].ravel()
            is_ours = packing.in_place and layout.indices[0] in self._owned
            out = source if is_ours and source.flags.writeable else self._pool.take(layout.whole)
            return Packed(layout, source, out)
        return Packed(layout, out, out)

    def sparse(self, index: int) -> Sparse | None:
        gradient = self.gradients[index]
        return gradient if isinstance(gradient, Sparse) else None

    def results(self, outcome: Outcome) -> dict[int, Gradient]:
        """The reduced gradients by index. The dense ones are views of the flat arrays."""
        used, results = outcome.verdict.used, dict[int, Gradient](outcome.gathered)
        for layout, _, out, _ in outcome.flats:
            pairs = zip(layout.indices, split_like(out, layout.specs), strict=True)
            results.update(pair for pair in pairs if used >> pair[0] & 1)
        return results


class PackStore(ArrayStore):
    """Also takes packs, which are gradients that the framework has laid end to end.

    A pack that is an array of the plan travels as it is, since cutting one up and joining it again
    costs more than its reduction. Until it is cut up, it stands in for each of its gradients.
    """

    def __init__(self, specs: Sequence[TensorSpec], pool: BufferPool, owned: Container[int]):
        super().__init__([None] * len(specs), None, pool, owned)
        self._specs, self._packs = specs, dict[tuple[int, ...], Flat]()

    def add(self, indices: tuple[int, ...], flat: Flat) -> None:
        for index in indices:
            self.gradients[index] = flat
        self._packs[indices] = flat

    def cut_up(self, mask: int = ALL) -> list[Gradient]:
        """The gradients. Those in `mask` are arrays of their own."""
        for indices, flat in list(self._packs.items()):
            if self.gradients[indices[0]] is flat and mask & mask_of(indices):
                parts = split_like(flat, [self._specs[index] for index in indices])
                for index, part in zip(indices, parts, strict=True):
                    self.gradients[index] = part
        return self.gradients

    def pack(self, layout: FlatLayout, packing: Packing) -> Packed:
        first = layout.indices[0]
        if (flat := self._packs.get(layout.indices)) is not None:
            one = ArrayStore([flat], self.device, self._pool, [0] * (first in self._owned))
            whole = FlatLayout((0,), (layout.whole,), 1, layout.whole)
            return one.pack(whole, packing)._replace(layout=layout)
        if any(self.gradients[i] is flat for flat in list(self._packs.values()) for i in layout[0]):
            self.cut_up(layout.mask)
        return super().pack(layout, packing)

    def results_by_pack(self, outcome: Outcome) -> dict[Piece, Gradient]:
        """`results`, in which a pack that has travelled as it is stays whole."""
        flats, packs = outcome.flats, self._packs
        rest = outcome._replace(flats=[each for each in flats if each.layout.indices not in packs])
        whole = {each.layout.indices: each.out for each in flats if each.layout.indices in packs}
        return dict([*self.results(rest).items(), *whole.items()])
