"""A bucket of `.grad` tensors, reduced where they lie whenever that is safe."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from hvdp.core.arrays import GPU, Array, dtype_name
from hvdp.core.buckets import Slot
from hvdp.core.gradients import Bucket, GradientExchange, Sparse
from hvdp.core.reducer import Reducer
from hvdp.torch import device
from hvdp.torch.backward import shares_memory
from hvdp.torch.packing import Packer
from hvdp.torch.tensors import flat_view, numpy_dtype, to_array, to_tensor
from hvdp.transport.base import Transport
from hvdp.transport.reduction import Reduction

_dtype = cache(np.dtype)


def all_dense(grads: Sequence[Tensor | None]) -> bool:
    try:
        return not any(map(attrgetter("is_sparse"), grads))
    except AttributeError:  # one is None
        return False


def slot_of(param: Tensor, name: str) -> Slot:
    """Autograd lays a gradient out like its parameter, channels_last included."""
    axes = None
    if not param.is_contiguous():
        axes = tuple(sorted(range(param.ndim), key=lambda axis: -param.stride()[axis]))
    shape = tuple(param.size() if axes is None else map(param.size, axes))
    dtype = (getattr(param, "grad_dtype", None) if param.requires_grad else None) or param.dtype
    place = GPU if param.device.type == device.GPU_TYPE else "cpu"
    return Slot(dtype_name(numpy_dtype(dtype)), shape, name, axes, place)


class GradBucket(Bucket):
    """Yields, for each slot, None or what `reduced` needs."""

    def __init__(
        self,
        exchange: GradientExchange,
        number: int,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        fresh: int,
        packers: WeakKeyDictionary[Transport, Packer],
        guarded: bool,
        extra: Any = None,
    ) -> None:
        """`guarded` means that other tensors on a gradient's memory must not see it change yet."""
        self.params, self.fresh = params, fresh
        self.staged: dict[int, Tensor] = {}
        """Reduced in a copy, by position."""
        self.shares: dict[int, float] = {}
        """Factors to apply first, by position."""
        self.is_whole = False
        """Whether every slot was reduced."""
        self._packers, self._guarded = packers, guarded
        self._all_dense = all_dense(grads)
        sparse = {
            at: Sparse(to_array(grad._indices().T), to_array(grad._values()))
            for at, grad in enumerate(() if self._all_dense else grads)
            if grad is not None and grad.is_sparse
        }
        super().__init__(exchange, number, grads, fresh, sparse, extra)

    def _usable(self, at: int) -> Tensor:
        """The gradient, or a tensor that takes its place if it is missing or must not change."""
        grad = self.gradients[at]
        if grad is None or at in self.sparse:
            return self._stage(at).zero_()
        # Autograd may have kept a view of a tensor that it is still using.
        if self._guarded and shares_memory(grad):
            return self._stage(at).copy_(grad.detach())
        return grad

    def _stage(self, at: int) -> Tensor:
        slot = self.slots[at]
        laid = torch.empty(slot.shape, dtype=getattr(torch, slot.dtype), device="cpu")
        self.staged[at] = (
            laid if slot.axes is None else laid.permute(np.argsort(slot.axes).tolist())
        )
        return self.staged[at]

    def load(self, positions: Sequence[int]) -> tuple[list[Array], list[Array]]:
        arrays = []
        for at in positions:
            dtype, shape, _, axes, _ = self.slots[at]
            grad = self._usable(at)
            laid = grad if axes is None else grad.permute(axes)
            count = math.prod(shape)
            fits = laid.is_cpu and laid.nbytes == count * _dtype(dtype).itemsize
            if not (fits and laid.is_contiguous()) or laid.is_conj():
                grad = self._stage(at).copy_(grad.detach())
            arrays.append(flat_view(grad, _dtype(dtype), count))
            if at in self.shares:
                arrays[-1] *= self.shares[at]
        return arrays, arrays

    def reduce(
        self, transport: Transport, positions: Sequence[int], how: Reduction, uniform: bool
    ) -> Sequence[Array]:
        if not uniform or type(self._exchange.reducer) is not Reducer:
            return super().reduce(transport, positions, how, uniform)
        if transport not in self._packers:
            self._packers[transport] = Packer()
        plan = self._packers[transport].plan(self.number, self.slots, positions)
        as_they_are = self._all_dense and not self._guarded
        usable = self.gradients.__getitem__ if as_they_are else self._usable
        arrays = self.load(plan.large)[0]
        for packing in plan.packings:
            small = list(map(usable, packing.small))
            if not packing.fits(small):
                pairs = zip(packing.small, small, strict=True)
                small = [self._stage(at).copy_(grad.detach()) for at, grad in pairs]
            starts = packing.pack(small)
            arrays.append(packing.array)  # large ones share the first call, to save a trip
            transport.allreduce(arrays, arrays, how)
            packing.unpack(starts)
            arrays = []
        if arrays:
            transport.allreduce(arrays, arrays, how)
        return ()

    def results(self, positions: Sequence[int], outs: Sequence[Array]) -> list[Any]:
        self.is_whole = len(positions) == len(self.slots)
        results: list[Any] = [self.is_whole or None] * len(self.slots)
        for at in () if self.is_whole else positions:
            results[at] = True
        return results

    def reduced(self, at: int) -> Tensor:
        """The reduced gradient at a position; the tensor that was sent, if that was dense."""
        param, sent, result = self.params[at], self.gradients[at], self.result[at]
        if isinstance(result, Sparse):
            indices, values = (to_tensor(array).to(param.device) for array in result)
            return torch.sparse_coo_tensor(indices.T, values, param.shape, check_invariants=False)
        if sent is not None and not sent.is_sparse:
            if at in self.staged:
                sent.data.copy_(self.staged[at])
            return sent
        staged = self.staged[at].to(param.device)
        return staged.to_sparse(self.sparse_dims[at]) if at in self.sparse_dims else staged
