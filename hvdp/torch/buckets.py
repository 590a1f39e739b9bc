"""A bucket of `.grad` tensors, reduced where they lie whenever that is safe."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdp.core.arrays import Array, dtype_name
from hvdp.core.buckets import Slot
from hvdp.core.gradients import Bucket, GradientExchange, Sparse
from hvdp.torch.backward import shares_memory
from hvdp.torch.tensors import flat_view, numpy_dtype, plain_copy, to_array, to_tensor

_dtype = cache(np.dtype)


def slot_of(param: Tensor, name: str) -> Slot:
    """Autograd lays a gradient out like its parameter, channels_last included."""
    axes = None
    if not param.is_contiguous():
        axes = tuple(sorted(range(param.ndim), key=lambda axis: -param.stride(axis)))
    shape = tuple(param.shape if axes is None else (param.shape[axis] for axis in axes))
    dtype = (getattr(param, "grad_dtype", None) if param.requires_grad else None) or param.dtype
    return Slot(dtype_name(numpy_dtype(dtype)), shape, name, axes)


class GradBucket(Bucket):
    """Yields, for each slot, None or what `reduced` needs."""

    def __init__(
        self,
        exchange: GradientExchange,
        number: int,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        fresh: int,
        guarded: bool,
        extra: Any = None,
    ) -> None:
        """`guarded` means that other tensors on a gradient's memory must not see it change yet."""
        self.params, self.fresh = params, fresh
        self.staged: dict[int, Tensor] = {}
        """Reduced in a copy, by position."""
        self.shares: dict[int, float] = {}
        """Factors to apply first, by position."""
        self._guarded = guarded
        sparse = {
            at: Sparse(to_array(grad._indices().T), to_array(grad._values()))
            for at, grad in enumerate(grads)
            if grad is not None and grad.is_sparse
        }
        super().__init__(exchange, number, grads, fresh, sparse, extra)

    def load(self, positions: Sequence[int]) -> tuple[list[Array], list[Array]]:
        arrays = []
        for at in positions:
            dtype, shape, _, axes = self.slots[at]
            grad = laid = self.gradients[at]
            if grad is None or at in self.sparse:
                laid = self.staged[at] = torch.zeros(
                    shape, dtype=getattr(torch, dtype), device="cpu"
                )
            else:
                # Autograd may have kept a view of a tensor that it is still using.
                shared = self._guarded and shares_memory(grad)
                if axes is not None:
                    laid = grad.permute(axes)
                if shared or not (laid.is_cpu and laid.is_contiguous()) or laid.is_conj():
                    laid = self.staged[at] = plain_copy(laid)
            arrays.append(flat_view(laid, _dtype(dtype), math.prod(shape)))
            if at in self.shares:
                arrays[-1] *= self.shares[at]
        return arrays, arrays

    def results(self, positions: Sequence[int], outs: Sequence[Array]) -> list[Any]:
        results: list[Any] = [None] * len(self.slots)
        for at in positions:
            results[at] = True
        return results

    def reduced(self, at: int) -> Tensor:
        """The reduced gradient at a position; the tensor that was sent, if that was dense."""
        param, sent, result = self.params[at], self.gradients[at], self.result[at]
        if isinstance(result, Sparse):
            indices, values = (to_tensor(array).to(param.device) for array in result)
            return torch.sparse_coo_tensor(indices.T, values, param.shape, check_invariants=False)
        if at not in self.staged:
            return sent  # type: ignore[no-any-return]
        staged, axes = self.staged[at], self.slots[at].axes
        if axes is not None:
            staged = staged.permute(np.argsort(axes).tolist())
        if sent is not None and not sent.is_sparse:
            sent.data.copy_(staged)
            return sent  # type: ignore[no-any-return]
        staged = staged.to(param.device)
        return staged.to_sparse(self.sparse_dims[at]) if at in self.sparse_dims else staged
