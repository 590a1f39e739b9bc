"""One flat array for many tensors: on the host or a GPU, for gradients or for weights.

As in DDP, tensors are copied in and out on the caller's stream, by one launch for all. The side
stream so never touches a gradient, which may be freed or share its memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdp.adapter import GPU, DType, dtype_name
from hvdp.adapter import Flat as FlatArray
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.plan import FlatLayout
from hvdp.torch import compat, device
from hvdp.torch.device import TorchDevice, copy_all
from hvdp.torch.tensors import numpy_dtype, torch_dtype, view


class Piece(NamedTuple):
    """The elements from `start` to `stop` of a layout's tensor at position `at`."""

    owner: int
    at: int
    start: int
    stop: int


def axes_of(tensor: Tensor) -> tuple[int, ...] | None:
    """The order of its axes in memory, if that is not the usual one."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))


def spec_of(
    param: Tensor, name: str, dtype: torch.dtype, axes: tuple[int, ...] | None
) -> TensorSpec:
    shape = tuple(param.size() if axes is None else map(param.size, axes))
    place = GPU if param.device.type == device.GPU_TYPE else "cpu"
    return TensorSpec(dtype_name(numpy_dtype(dtype)), shape, name, axes, place)


def like_parameter(flat: Tensor, spec: TensorSpec) -> Tensor:
    """The elements in the parameter's shape, and with its strides."""
    laid = flat.view(spec.shape)
    return laid if spec.axes is None else laid.permute(np.argsort(spec.axes).tolist())


def in_memory_order(tensor: Tensor, spec: TensorSpec) -> Tensor:
    is_permuted = spec.axes is not None and tensor.ndim == len(spec.axes)
    return tensor.permute(spec.axes or ()) if is_permuted else tensor


def lies_as(tensor: Tensor, spec: TensorSpec) -> bool:
    """Whether a dense tensor's memory holds exactly the spec's values, in the spec's order."""
    laid = in_memory_order(tensor, spec)
    return (
        laid.shape == spec.shape
        and laid.dtype == getattr(torch, spec.dtype)
        and laid.is_contiguous()
        and not (laid.is_conj() or laid.is_neg())
    )


def allocate(size: int, dtype: DType, gpu: TorchDevice | None) -> Tensor:
    with torch.inference_mode(False):
        if gpu is None:
            return torch.empty(size, dtype=torch_dtype(dtype), device="cpu")
        tensor: Tensor = gpu.empty((size,), dtype).owner
        return tensor


def array_on(flat: Tensor, gpu: TorchDevice | None) -> FlatArray:
    return view(flat) if gpu is None else gpu.array(flat)


class Flat:
    """Cuts `memory` into a view for each piece. By default a piece is a whole tensor."""

    def __init__(
        self,
        layout: FlatLayout,
        memory: Tensor,
        gpu: TorchDevice | None,
        pieces: Sequence[Piece] = (),
    ) -> None:
        self.layout, self.memory, self.array = layout, memory, array_on(memory, gpu)
        self.pieces = pieces
        self.is_staging = True
        """Whether its views only ever hold copies, and never become `.grad`."""
        every = pieces or [Piece(0, at, 0, spec.size) for at, spec in enumerate(layout.specs)]
        self._positions = [piece.at for piece in every]
        self._cuts: list[tuple[int, slice]] = []
        with torch.inference_mode(False):
            self.views = list(memory.split([piece.stop - piece.start for piece in every]))
            for row, (_, at, start, stop) in enumerate(every):
                if stop - start == layout.specs[at].size:
                    self.views[row] = like_parameter(self.views[row], layout.specs[at])
                else:
                    self._cuts.append((row, slice(start, stop)))
            # These may become `.grad`, so each needs a version of its own.
            self.views = [each.data for each in self.views]
        self._addresses = list(map(Tensor.data_ptr, self.views))
        self._when_free = self._holders()

    def parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What each view stands for. `tensors` are in the layout's order."""
        parts = list(map(tensors.__getitem__, self._positions) if self.pieces else tensors)
        for row, span in self._cuts:
            parts[row] = parts[row].reshape(-1)[span]
        return parts

    def pack(self, tensors: Sequence[Tensor]) -> None:
        with torch.inference_mode():
            copy_all(self.views, self.parts(tensors))

    def _holders(self) -> tuple[int, int]:
        return compat.references(self.views), compat.tensors_on_memory(self.memory)

    def _is_intact(self) -> bool:
        """False if a view was given other memory, as by `model.double()`."""
        return list(map(Tensor.data_ptr, self.views)) == self._addresses

    def is_free(self) -> bool:
        """Whether nothing else can see its memory, so that it may be overwritten."""
        return self._holders() == self._when_free and self._is_intact()

    def holds(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether these are its own views."""
        return all(map(is_, tensors, self.views)) and self._is_intact()
