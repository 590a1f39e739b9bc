"""The asynchronous and the in-place collectives. They bypass autograd.

Every member of the process set makes each call. An asynchronous one works on a copy of its input,
since torch lets the caller free a tensor's memory at any time. In place, its result arrives in
`synchronize`, or by itself once the script has dropped the handle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from hvdp.adapter import (
    Average,
    ProcessSet,
    Sum,
    calls,
    choose_op,
    global_process_set,
    runtime,
    who_sent,
)
from hvdp.adapter.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.adapter.framework import Call, Collective
from hvdp.errors import MismatchError
from hvdp.gradients import join as joining
from hvdp.torch import compat, pending
from hvdp.torch.aliasing import mark_changed
from hvdp.torch.device import claim_index
from hvdp.torch.operations import Tensors, prepare
from hvdp.torch.pending import poll, synchronize
from hvdp.torch.refusals import Refusal, fault
from hvdp.torch.tensors import never_compiled

__all__ = [
    "allgather_async",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall_async",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather_async",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]


def _start(
    call: Call,
    collective: Collective,
    tensors: Tensors,
    form: Callable[[Tensors], object] = itemgetter(0),
    in_place: bool = False,
) -> int:
    """A handle that yields `form` of the results."""
    pending.raise_unseen_error()
    comm, request, finish = prepare(collective, tensors, call.process_set, in_place, copied=True)
    calls.start(comm, request, call.kind, call.name)
    if isinstance(request, Refusal):
        calls.wait(request)  # raises at the call that was given the tensor

    def deliver() -> object:
        results = finish(calls.wait(request))
        if in_place:
            mark_changed(results)
        return form(results)

    return pending.track(request, deliver, in_place)


@never_compiled
def join(device: int = -1) -> int:
    """Serve the others' reductions until all ranks have called this. Returns the last to call.

    `device` is the GPU for this rank's zeros. It matters only if the rank has sent no GPU tensor.
    """
    if isinstance(device, int) and device >= 0:
        claim_index(runtime.engine().gpu, device)
    return joining.join()


@never_compiled
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Reduce `tensor` in place and return it."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    comm, request, finish = prepare(collective, [tensor], process_set, in_place=True)
    mark_changed(finish(calls.run(comm, request, "allreduce", name)))
    return tensor


@never_compiled
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields the reduced tensor."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    return _start(Call("allreduce", name, process_set), collective, [tensor])


@never_compiled
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields `tensor`, reduced in place."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    return _start(Call("allreduce", name, process_set), collective, [tensor], in_place=True)


@never_compiled
def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """Reduce `tensors` in place, as one collective, and return them."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    tensors = tuple(tensors)
    operation = prepare(collective, tensors, process_set, in_place=True)
    mark_changed(operation.run("grouped_allreduce", name))
    return tensors


@never_compiled
def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields a tuple of the reduced tensors."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    return _start(Call("grouped_allreduce", name, process_set), collective, list(tensors), tuple)


@never_compiled
def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields a tuple of `tensors`, reduced in place."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    call = Call("grouped_allreduce", name, process_set)
    return _start(call, collective, list(tensors), tuple, in_place=True)


@never_compiled
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """A function that waits, and gives an uncoalesced COO tensor of all ranks' entries."""
    if op not in (Average, Sum):
        raise ValueError("Sparse tensors take op=Average or op=Sum. Use to_dense() for others.")
    size = runtime.communicator(process_set).size
    call = Call("sparse_allreduce", name, process_set)
    if tensor.layout is torch.strided and fault(tensor):
        _start(call, Allgather(), [tensor])  # which refuses it on all ranks
    if tensor.layout is not torch.sparse_coo:
        tensor = tensor.detach().to_sparse_coo()
    shape = torch.tensor(tensor.shape, device=tensor.device).unsqueeze(0)
    parts = [compat.sparse_indices(tensor).T, compat.sparse_values(tensor), shape]
    handle = _start(call, Allgather(), parts, tuple)

    @functools.cache
    def result() -> Tensor:
        indices, values, shapes = synchronize(handle)
        if (shapes != shape).any():
            sent = who_sent(dict(zip(process_set.ranks or (), shapes.tolist(), strict=True)))
            raise MismatchError(f"The ranks disagree on the shape in {name!r}: {sent}.")
        values = values / size if op == Average else values
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return result


@never_compiled
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """A handle that yields the ranks' tensors, joined along the first dimension."""
    return _start(Call("allgather", name, process_set), Allgather(), [tensor])


@never_compiled
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """A handle that yields a tuple of the gathered tensors."""
    return _start(Call("grouped_allgather", name, process_set), Allgather(), list(tensors), tuple)


@never_compiled
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Overwrite `tensor` with the root's and return it."""
    operation = prepare(Broadcast(root_rank), [tensor], process_set, in_place=True)
    mark_changed(operation.run("broadcast", name))
    return tensor


@never_compiled
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields a copy of the root's tensor."""
    return _start(Call("broadcast", name, process_set), Broadcast(root_rank), [tensor])


@never_compiled
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields `tensor`, overwritten with the root's."""
    call = Call("broadcast", name, process_set)
    return _start(call, Broadcast(root_rank), [tensor], in_place=True)


@never_compiled
def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """A handle that yields the received rows and how many came from each rank."""
    return _start(Call("alltoall", name, process_set), Alltoall(splits), [tensor], tuple)


@never_compiled
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """A handle that yields this rank's rows of the reduced tensor."""
    collective = Reducescatter(op, prescale_factor, postscale_factor)
    return _start(Call("reducescatter", name, process_set), collective, [tensor])


@never_compiled
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """A handle that yields a tuple with this rank's rows of each reduced tensor."""
    collective = Reducescatter(op, prescale_factor, postscale_factor)
    return _start(
        Call("grouped_reducescatter", name, process_set), collective, list(tensors), tuple
    )
