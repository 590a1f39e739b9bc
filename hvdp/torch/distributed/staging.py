"""Shows the tensors of one call to the core as flat arrays, on the host or on the rank's GPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdp.adapter import Communicator, Flat, dtype_name
from hvdp.adapter.ordered import Layout
from hvdp.torch.device import gpu_for
from hvdp.torch.operations import is_usable
from hvdp.torch.refusals import readable
from hvdp.torch.tensors import numpy_dtype, view


def layout(tensors: Sequence[Tensor]) -> Layout:
    """Scripts mix 0-d tensors with those of shape (1,), which other backends allow."""
    return tuple([(dtype_name(numpy_dtype(t.dtype)), tuple(t.shape) or (1,)) for t in tensors])


def counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


class Staging:
    """A contiguous tensor travels in its own memory. Others, and lists, pass through a copy.

    The caller's thread fills it in, under its stream. Whichever thread runs the request calls
    `finish`, under the side stream, so the results arrive even if nobody waits for them.
    """

    def __init__(self, comm: Communicator, first: Tensor | None = None) -> None:
        tensors = [first] if isinstance(first, Tensor) else []
        self._where = tensors[0].device if tensors else torch.device("cpu")
        self.gpu = None if self._where.type == "cpu" else gpu_for(comm.gpu, tensors)
        self._results: list[tuple[Tensor, Tensor]] = []
        self.finished: torch.Event | None = None
        """On a GPU, it follows the last of the call's work."""
        if self._where.type != "cpu" and (self.gpu is None or self.gpu.where != self._where):
            readable(tensors[0])
            own = f"on {self.gpu.name}, this rank's GPU" if self.gpu else "on the rank's CUDA GPU"
            raise ValueError(
                f"The hvdp backend takes tensors on the host or {own}, but got one on "
                f"{self._where}. Move it there."
            )

    def array(self, tensor: Tensor) -> Flat:
        return (view(tensor) if self.gpu is None else self.gpu.array(tensor)).ravel()

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self._where)

    def finish(self) -> None:
        if self._results:
            with torch.inference_mode():  # so that inference tensors can be written too
                for tensor, part in self._results:
                    tensor.copy_(part)
        if self.gpu is not None:
            self.finished = self.gpu.record()

    def source(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Flat:
        """The tensors' elements, end to end."""
        if self._is_usable(tensors, dtype):
            return self.array(tensors[0])
        return self.array(self._joined(tensors, dtype))

    def target(self, tensors: Sequence[Tensor], dtype: torch.dtype, apart: Flat = None) -> Flat:
        """Room for the tensors' elements, which shares no memory with the array `apart`."""
        if self._is_usable(tensors, dtype):
            array = self.array(tensors[0])
            if apart is None or not self._overlap(array, apart):
                return array
        return self._copied_back(tensors, self.empty(sum(counts(tensors)), dtype))

    def in_place(self, tensor: Tensor) -> Flat:
        if self._is_usable([tensor], tensor.dtype):
            return self.array(tensor)
        return self._copied_back([tensor], self._joined([tensor], tensor.dtype))

    def _is_usable(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> bool:
        for tensor in tensors:
            if (tensor.dtype, tensor.device) != (dtype, self._where):
                raise ValueError(
                    f"The tensors of this collective must all be {dtype} on {self._where}, but "
                    f"one is {tensor.dtype} on {tensor.device}."
                )
        return len(tensors) == 1 and is_usable(tensors[0], self.gpu)

    def _overlap(self, *arrays: Flat) -> bool:
        starts = [array.ctypes.data if self.gpu is None else array.pointer for array in arrays]
        ends = [start + array.nbytes for start, array in zip(starts, arrays, strict=True)]
        return max(starts) < min(ends)

    def _joined(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        joined = self.empty(sum(counts(tensors)), dtype)
        if self.gpu is not None:  # as under NCCL, it reads the results of calls not yet waited for
            with self.gpu.side():
                earlier = self.gpu.record()
            self.gpu.wait(earlier)
        for tensor, part in _pairs(tensors, joined):
            part.copy_(tensor)
        return joined

    def _copied_back(self, tensors: Sequence[Tensor], joined: Tensor) -> Flat:
        self._results += _pairs(tensors, joined)
        return self.array(joined)


def _pairs(tensors: Sequence[Tensor], joined: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each tensor with its part. Writes through `data` leave alone what autograd checks."""
    parts = joined.split(counts(tensors)) if tensors else ()
    return [(readable(t).data, part.view(t.shape)) for t, part in zip(tensors, parts, strict=True)]
