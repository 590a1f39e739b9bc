"""Shows the tensors of one call to the core as flat arrays, on the host or on the rank's GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from hvdp.adapter import Communicator, Flat, Request, dtype_name
from hvdp.adapter.ordered import Layout, Ordered, Plan
from hvdp.torch.device import gpu_for
from hvdp.torch.operations import is_usable
from hvdp.torch.refusals import readable
from hvdp.torch.tensors import numpy_dtype, view

Tensors = Sequence[Tensor]
_HOST = torch.device("cpu")


def layout(tensors: Tensors) -> Layout:
    """Scripts mix 0-d tensors with those of shape (1,), which other backends allow."""
    return tuple([(dtype_name(numpy_dtype(t.dtype)), tuple(t.shape) or (1,)) for t in tensors])


def counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


class Call:
    """A contiguous tensor travels in its own memory. Others, and lists, pass through a copy.

    The caller's thread fills it in, under its stream. Whichever thread runs the request calls
    `_finish`, under the side stream, so the results arrive even if nobody waits for them.
    """

    finished: torch.Event | None = None
    """On a GPU, it follows the last of the call's work."""
    on_gloo: Callable[[dist.ProcessGroup], dist.Work] | None = None
    """Does the work once the ranks have agreed, since Gloo names no mismatch and no deadlock."""

    def __init__(self, comm: Communicator, kind: str, outputs: Tensors, *inputs: Tensor) -> None:
        """The first of the tensors decides where all must lie."""
        self.comm, self._kind, self.outputs = comm, kind, outputs
        self._results: list[tuple[Tensor, Tensor]] = []
        tensors = [*inputs, *outputs][:1]
        self._where = getattr(tensors[0], "device", _HOST) if tensors else _HOST
        self.gpu = None if self._where == _HOST else gpu_for(comm.gpu, tensors)
        if self._where != (self.gpu.where if self.gpu else _HOST):
            readable(tensors[0])
            own = f"on {self.gpu.name}, this rank's GPU" if self.gpu else "on the rank's CUDA GPU"
            raise ValueError(
                f"The hvdp backend takes tensors on the host or {own}, but got one on "
                f"{self._where}. Move it there."
            )

    def does(
        self, plan: Plan, tensors: Layout, op: str | None = None, root: int | None = None
    ) -> Call:
        """The ranks must agree on all that follows `plan`."""
        self._plan = plan
        self._agreed = (tensors, op, None if root is None else self.comm.ranks[root])
        return self

    def request(self) -> Request:
        return Ordered(self._kind, self._agreed, self._plan, self.gpu, self._finish)

    def array(self, tensor: Tensor) -> Flat:
        return (view(tensor) if self.gpu is None else self.gpu.array(tensor)).ravel()

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self._where)

    def _finish(self) -> None:
        if self._results:
            with torch.inference_mode():  # so that inference tensors can be written too
                for tensor, part in self._results:
                    tensor.copy_(part)
        if self.gpu is not None:
            self.finished = self.gpu.record()

    def source(self, tensors: Tensors, dtype: torch.dtype) -> Flat:
        """The tensors' elements, end to end."""
        if self._is_usable(tensors, dtype):
            return self.array(tensors[0])
        return self.array(self._joined(tensors, dtype))

    def target(self, tensors: Tensors, dtype: torch.dtype, apart: Flat = None) -> Flat:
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

    def _is_usable(self, tensors: Tensors, dtype: torch.dtype) -> bool:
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

    def _joined(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        joined = self.empty(sum(counts(tensors)), dtype)
        if self.gpu is not None:  # as under NCCL, it reads the results of calls not yet waited for
            with self.gpu.side():
                earlier = self.gpu.record()
            self.gpu.wait(earlier)
        for tensor, part in _pairs(tensors, joined):
            part.copy_(tensor)
        return joined

    def _copied_back(self, tensors: Tensors, joined: Tensor) -> Flat:
        self._results += _pairs(tensors, joined)
        return self.array(joined)


def _pairs(tensors: Tensors, joined: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each tensor with its part. Writes through `data` leave alone what autograd checks."""
    parts = joined.split(counts(tensors)) if tensors else ()
    return [(readable(t).data, part.view(t.shape)) for t, part in zip(tensors, parts, strict=True)]
