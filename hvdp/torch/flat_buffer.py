"""The memory in which a bucket's gradients travel on a GPU.

As in DDP, gradients are copied in and out on the stream of the backward pass, by one launch for
all. The side stream so never touches a gradient, which may be freed or share its memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdp.adapter import DeviceArray, DType
from hvdp.compression.hooks import WIDE
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.reducer import BucketLayout, GradientReducer
from hvdp.gradients.scatter import Piece
from hvdp.torch.device import TorchDevice, copy_all

Pieces = Mapping[int, Sequence[Piece]]
"""By position, who owns which elements of a sharded tensor."""

_requires_grad = attrgetter("requires_grad")


def like_parameter(laid: Tensor, spec: TensorSpec) -> Tensor:
    """A tensor of `spec.shape`, with its axes in the parameter's order."""
    return laid if spec.axes is None else laid.permute(np.argsort(spec.axes).tolist())


def travels_as(dtype: DType, wire: DType | None) -> DType:
    return wire if wire is not None and dtype.name in WIDE else dtype


def packed_as(reducer: GradientReducer) -> DType | None:
    """The type to cast to while packing. Counted sums could overflow it until they are divided."""
    return reducer.hook.wire_dtype if reducer.count is None else None


def device_addresses(grads: Sequence[Any]) -> list[int]:
    """Of plain dense tensors that have memory, with no Python code run for each.

    Empty if any gradient is missing, or needs a closer look.
    """
    try:
        if (
            {Tensor}.issuperset(map(type, grads))
            and not any(map(_requires_grad, grads))
            and not any(map(Tensor.storage_offset, grads))
            and all(addresses := list(map(Tensor.data_ptr, grads)))
        ):
            return addresses
    except RuntimeError:  # a sparse tensor has no address
        pass
    return []


class Segment(NamedTuple):
    """The pieces of one dtype, end to end and ordered by owner."""

    dtype: DType
    """That of the gradients. The array's may be narrower."""
    array: DeviceArray
    pieces: list[Piece]
    views: list[Tensor]
    """Of each piece: in the parameter's shape if it is a whole tensor, and otherwise flat."""
    positions: list[int]
    cut: list[int]
    """The indices of the pieces that are less than a whole tensor."""


def _make_segment(
    gpu: TorchDevice, specs: Sequence[TensorSpec], pieces: list[Piece], dtype: DType, wire: DType
) -> Segment:
    lengths = [piece.stop - piece.start for piece in pieces]
    with torch.inference_mode(False):
        array = gpu.empty((sum(lengths),), wire)
        views, cut = list(array.owner.split(lengths)), []
        for index, (piece, length) in enumerate(zip(pieces, lengths, strict=True)):
            spec = specs[piece.at]
            if length == spec.size:
                views[index] = like_parameter(views[index].view(spec.shape), spec)
            else:
                cut.append(index)
    return Segment(dtype, array, pieces, views, [piece.at for piece in pieces], cut)


class FlatBuffer:
    """Holds the gradients at some positions of a bucket, in one `Segment` for each dtype.

    A layout's cache keeps one from step to step. Whoever uses it takes it out, and `put_back`
    follows only once the caller's stream is ordered after all work on it. So a bucket that was
    given up, and may still be running, never shares memory with the next.
    """

    def __init__(
        self,
        gpu: TorchDevice,
        layout: BucketLayout,
        positions: list[int],
        wire: DType | None,
        owners: Pieces | None,
    ) -> None:
        """float32 and float64 are held as `wire`, if that is given."""
        self.gpu, self.positions, self._wire, self._owners = gpu, positions, wire, owners
        self._specs, by_dtype = layout.specs, dict[DType, list[Piece]]()
        for at in positions:
            spec = layout.specs[at]
            pieces = owners[at] if owners else [Piece(0, at, 0, spec.size)]
            by_dtype.setdefault(spec.numpy_dtype, []).extend(pieces)
        self.segments = [
            _make_segment(gpu, layout.specs, sorted(pieces), dtype, travels_as(dtype, wire))
            for dtype, pieces in by_dtype.items()
        ]
        self.arrays = [segment.array for segment in self.segments]
        self._each: list[DeviceArray] = []

    @classmethod
    def packed(
        cls,
        gpu: TorchDevice,
        layout: BucketLayout,
        grads: Sequence[Tensor | None],
        wire: DType | None,
        owners: Pieces | None = None,
    ) -> FlatBuffer:
        """With a copy of each of the dense `grads`, made on the current stream."""
        positions = list(range(len(grads)))
        if type(None) in map(type, grads):
            positions = [at for at in positions if grads[at] is not None]
        self: FlatBuffer | None = layout.cache.pop(cls, None)
        if self is None or not self._suits(gpu, positions, wire, owners):
            self = None  # its memory may then serve the new one
            self = cls(gpu, layout, positions, wire, owners)
        with torch.inference_mode():
            for segment in self.segments:
                sources: list[Tensor] = list(map(grads.__getitem__, segment.positions))  # type: ignore[arg-type]
                for index in segment.cut:
                    piece = segment.pieces[index]
                    sources[index] = sources[index].reshape(-1)[piece.start : piece.stop]
                copy_all(segment.views, sources)
        return self

    def _suits(
        self, gpu: TorchDevice, positions: list[int], wire: DType | None, owners: Pieces | None
    ) -> bool:
        is_same = self.gpu is gpu and self._wire is wire and self._owners is owners
        return is_same and self.positions == positions

    def put_back(self, layout: BucketLayout) -> None:
        layout.cache[FlatBuffer] = self

    def rearranged(self, layout: BucketLayout, positions: list[int]) -> FlatBuffer:
        """With exactly the positions that the ranks have agreed on. What this lacks is zeros."""
        if positions == self.positions:
            return self
        other = FlatBuffer(self.gpu, layout, positions, self._wire, self._owners)
        mine = {
            piece: view
            for each in self.segments
            for piece, view in zip(each.pieces, each.views, strict=True)
        }
        for segment in other.segments:
            common = [index for index, piece in enumerate(segment.pieces) if piece in mine]
            if len(common) < len(segment.pieces):
                segment.array[...] = 0
            copy_all([segment.views[i] for i in common], [mine[segment.pieces[i]] for i in common])
        return other

    def each(self) -> list[DeviceArray]:
        """A flat array for each position, if no tensor is cut."""
        if not self._each:
            arrays: dict[int, DeviceArray] = {}
            for segment in self.segments:
                lengths = [self._specs[at].size for at in segment.positions]
                parts = map(self.gpu.array, segment.array.owner.split(lengths))
                arrays.update(zip(segment.positions, parts, strict=True))
            self._each = [arrays[at] for at in self.positions]
        return self._each
