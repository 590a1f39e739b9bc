"""A bucket of `.grad` tensors, reduced where they lie whenever that is safe."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hvdp.core.arrays import GPU, Array, dtype_name
from hvdp.core.buckets import Slot
from hvdp.core.gradients import Bucket, GradientExchange, Sparse
from hvdp.core.reducer import Reducer
from hvdp.torch import device
from hvdp.torch.backward import shares_memory
from hvdp.torch.packing import Packer
from hvdp.torch.tensors import address, flat_view, locate, numpy_dtype, to_array, to_tensor
from hvdp.transport.base import Transport
from hvdp.transport.reduction import Reduction

_dtype = cache(np.dtype)


def slot_of(param: Tensor, name: str) -> Slot:
    """Autograd lays a gradient out like its parameter, channels_last included."""
    axes = None
    if param.layout is torch.strided and not param.is_contiguous():
        axes = tuple(sorted(range(param.ndim), key=lambda axis: -param.stride()[axis]))
    shape = tuple(param.size() if axes is None else map(param.size, axes))
    dtype = (getattr(param, "grad_dtype", None) if param.requires_grad else None) or param.dtype
    place = GPU if param.device.type == device.GPU_TYPE else "cpu"
    return Slot(dtype_name(numpy_dtype(dtype)), shape, name, axes, place)


def lies_as(grad: Tensor, slot: Slot) -> bool:
    """Whether a dense gradient's memory holds exactly the slot's values, in the slot's order."""
    laid = grad if slot.axes is None or grad.ndim != len(slot.axes) else grad.permute(slot.axes)
    return (
        laid.shape == slot.shape
        and laid.dtype == getattr(torch, slot.dtype)
        and laid.is_contiguous()
        and not (laid.is_conj() or laid.is_neg())
    )


def require_readable(grad: Tensor, slot: Slot) -> int:
    """Returns the address of a dense gradient, and 0 for a sparse one."""
    try:
        if grad.layout is not torch.strided and not grad.is_sparse:
            raise ValueError(f"It is {grad.layout}; use a dense or a sparse COO parameter.")
        return 0 if grad.is_sparse else address(grad)
    except ValueError as error:
        raise ValueError(f"The gradient of {slot.name!r} cannot be reduced. {error}") from None


class Workspace(NamedTuple):
    """What the buckets of one optimizer share."""

    packers: WeakKeyDictionary[Transport, Packer]
    storages: set[int]
    """The ids of the storages that the buckets of the present round use."""


class GradBucket(Bucket):
    """Yields, for each slot, None or what `reduced` needs.

    The thread that runs it holds its lock. `abandon` may come at any time, from a thread of
    autograd; everything else comes before it is submitted or after it is done.
    """

    def __init__(
        self,
        exchange: GradientExchange,
        number: int,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        fresh: int,
        workspace: Workspace,
        guarded: bool,
        extra: Any = None,
    ) -> None:
        """`guarded` means that other tensors on a gradient's memory must not see it change yet."""
        self.params, self.fresh = params, fresh
        self.staged: dict[int, Tensor] = {}
        """Reduced in a copy, by position."""
        self.shares: dict[int, float] = {}
        """Factors to apply first, by position."""
        self.positions: Sequence[int] = ()
        """The slots that were reduced as dense arrays."""
        self.abandoned = False
        self._packers, self._guarded = workspace.packers, guarded
        self._lock = threading.Lock()
        self._kept: Any = None
        self._to_stage: set[int] = set()
        """The positions whose gradients are missing, or cannot be reduced where they lie."""
        self._addresses: list[int]
        self._storages: list[Any]
        sparse = {}
        if exchange.is_plain[number] and (located := locate(grads, exchange.bucket_sizes[number])):
            self._addresses, self._storages = located
        else:
            sparse = self._locate_each(grads, exchange.bucket_slots[number])
        self._find_aliases(workspace.storages)
        super().__init__(exchange, number, grads, fresh, sparse, extra)

    def _locate_each(
        self, grads: Sequence[Tensor | None], slots: Sequence[Slot]
    ) -> dict[int, Sparse]:
        """Returns the sparse ones."""
        self._addresses, self._storages = [0] * len(grads), [None] * len(grads)
        sparse = {}
        for at, (grad, slot) in enumerate(zip(grads, slots, strict=True)):
            start = 0 if grad is None else require_readable(grad, slot)
            if grad is not None and grad.is_sparse:
                sparse[at] = Sparse(to_array(grad._indices().T), to_array(grad._values()))
            if grad is None or grad.is_sparse or not self._is_usable(grad, slot):
                self._to_stage.add(at)
            else:
                self._addresses[at], self._storages[at] = start, grad.untyped_storage()
        return sparse

    def _is_usable(self, grad: Tensor, slot: Slot) -> bool:
        return grad.is_cpu and lies_as(grad, slot)

    def _find_aliases(self, seen: set[int]) -> None:
        """Memory that two gradients share would be reduced twice."""
        ids = set(map(id, self._storages))
        if len(ids) < len(self._storages) or not seen.isdisjoint(ids):
            keys = list(map(id, self._storages))
            counts = Counter([*keys, *seen])
            self._to_stage.update(at for at, key in enumerate(keys) if counts[key] > 1)
        seen |= ids - {id(None)}

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        with self._lock:
            return super().run(transport, notes)

    def keep_sources(self, positions: Sequence[int]) -> None:
        self._prepare(positions)
        grads = [self.gradients[at] for at in positions if at not in self.staged]
        if grads:
            with torch.no_grad():
                self._kept = (grads, torch._foreach_mul(grads, 1))

    def _restore_sources(self) -> None:
        for grad, kept in zip(*self._kept, strict=True):
            grad.data.copy_(kept)

    def abandon(self) -> None:
        """Leave the gradients as they were before it started, and never touch them again.

        If it has not run yet, it will send zeros.
        """
        with self._lock:
            if self._kept is not None and not self.abandoned:
                self._restore_sources()
            self.abandoned, self._kept = True, None

    def _source(self, at: int) -> Tensor | None:
        """The dense gradient to send, or None for zeros."""
        return None if self.abandoned or at in self.sparse else self.gradients[at]

    def _prepare(self, positions: Sequence[int]) -> None:
        """Give each position memory that may be overwritten."""
        if not (self._to_stage or self._guarded or self.abandoned):
            return
        for at in positions:
            if at in self.staged:
                continue
            grad = self._source(at)
            if grad is None:
                self._stage(at).zero_()
            # Autograd may have kept a view of a tensor that it is still using.
            elif at in self._to_stage or (self._guarded and shares_memory(self._storages[at])):
                self._stage(at).copy_(grad.detach())

    def _stage(self, at: int) -> Tensor:
        slot = self.slots[at]
        laid = torch.empty(slot.shape, dtype=getattr(torch, slot.dtype), device="cpu")
        self._addresses[at], self._storages[at] = address(laid), laid.untyped_storage()
        self.staged[at] = (
            laid if slot.axes is None else laid.permute(np.argsort(slot.axes).tolist())
        )
        return self.staged[at]

    def load(self, positions: Sequence[int]) -> tuple[list[Array], list[Array]]:
        if not self.provisional:
            self._prepare(positions)
        arrays = self._arrays_at(positions)
        return arrays, arrays

    def _arrays_at(self, positions: Sequence[int]) -> list[Array]:
        arrays = []
        for at in positions:
            slot = self.slots[at]
            storage: UntypedStorage = self._storages[at]
            count = math.prod(slot.shape)
            arrays.append(flat_view(self._addresses[at], storage, _dtype(slot.dtype), count))
            if at in self.shares:
                arrays[-1] *= self.shares[at]
        return arrays

    def reduce(
        self, transport: Transport, positions: Sequence[int], how: Reduction, uniform: bool
    ) -> Sequence[Array]:
        if not uniform or type(self._exchange.reducer) is not Reducer:
            return super().reduce(transport, positions, how, uniform)
        if transport not in self._packers:
            self._packers[transport] = Packer()
        plan = self._packers[transport].plan(self.key[0], self.slots, positions)
        if not self.provisional:
            self._prepare(positions)
        arrays = self._arrays_at(plan.large)
        for packing in plan.packings:
            starts = packing.pack(self._addresses)
            arrays.append(packing.array)  # large ones share the first call, to save a trip
            transport.allreduce(arrays, arrays, how)
            packing.unpack(starts)
            arrays = []
        if arrays:
            transport.allreduce(arrays, arrays, how)
        return ()

    def results(self, positions: Sequence[int], outs: Sequence[Array]) -> list[Any]:
        self.positions = positions
        is_whole = len(positions) == len(self.slots)
        results: list[Any] = [is_whole or None] * len(self.slots)
        for at in () if is_whole else positions:
            results[at] = True
        return results

    def reduced(self, at: int, written: dict[int, Tensor]) -> Tensor:
        """The reduced gradient at a position; the tensor that was sent, if it can hold that.

        `written` has the results that were copied back so far, by address.
        """
        param, sent, result = self.params[at], self.gradients[at], self.result[at]
        if isinstance(result, Sparse):
            indices, values = (to_tensor(array).to(param.device) for array in result)
            return torch.sparse_coo_tensor(indices.T, values, param.shape, check_invariants=False)
        if at not in self.staged:
            return sent
        if sent is not None and not sent.is_sparse and not _repeats_elements(sent):
            # Two gradients that share memory on this rank alone have different results.
            first = written.setdefault(sent.data_ptr(), self.staged[at])
            if first is self.staged[at] or torch.equal(first, self.staged[at]):
                sent.data.copy_(self.staged[at])
                return sent
        staged = self.staged[at].to(param.device)
        return staged.to_sparse(self.sparse_dims[at]) if at in self.sparse_dims else staged


def _repeats_elements(tensor: Tensor) -> bool:
    """Whether several of its elements lie in one place, as after `expand` or `unfold`."""
    reach = 1
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += stride * (count - 1)
    return False
