"""Collectives on torch tensors, as operations to start and finish. Autograd is not involved.

With `copied`, an operation works on copies, so its caller may do anything to the tensors while it
is in flight. If a tensor cannot be sent, the operation fails on all ranks when it is awaited.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from hvdp.core import calls, runtime
from hvdp.core.arrays import Array
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.communicator import Communicator
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import Request
from hvdp.torch import device_operations
from hvdp.torch.aliasing import shared, write_back
from hvdp.torch.device import gpu_for
from hvdp.torch.refusals import fault, readable, refusal
from hvdp.torch.tensors import is_plain, plain_copy, to_tensor, view

Tensors = Sequence[torch.Tensor]


class Operation(NamedTuple):
    comm: Communicator
    request: Request
    finish: Callable[[Any], Tensors]
    """Turns the request's result into tensors."""

    def run(self, kind: str, name: str | None) -> Tensors:
        return self.finish(calls.run(self.comm, self.request, kind, name))


def _device(tensors: Tensors) -> str:
    for tensor in tensors:
        if not getattr(tensor, "is_cpu", True):  # `is_plain` explains what is no tensor
            return tensor.device.type
    return "cpu"


def _same_shape(
    tensors: Tensors, in_place: bool, copied: bool, overlaps: Collection[int]
) -> tuple[list[Array], list[Array], Callable[[Any], Tensors]]:
    """The sources, the outs and the finisher of a collective that keeps shapes."""
    sources, outs, results = [], [], []
    staged: list[tuple[int, torch.Tensor, torch.Tensor]] = []
    for at, tensor in enumerate(tensors):
        plain = is_plain(tensor)
        if plain and not copied and at not in overlaps:
            source = view(tensor)
            result = tensor if in_place else torch.empty_like(tensor)
            out = source if in_place else view(result)
        elif plain and not in_place:
            result = readable(tensor).detach().clone()
            source = out = view(result)
        else:
            copy = plain_copy(readable(tensor))
            result = tensor if in_place else torch.empty_like(tensor)
            source = out = view(copy)
            staged.append((at, result, copy))
        sources.append(source)
        outs.append(out)
        results.append(result)

    def finish(_: Any) -> Tensors:
        if staged:
            write_back(staged, overlaps)
        return results

    return sources, outs, finish


def _arrays(tensors: Tensors, copied: bool) -> list[Array]:
    return [
        view(tensor if is_plain(tensor) and not copied else plain_copy(readable(tensor)))
        for tensor in tensors
    ]


def _on_devices(devices: Sequence[torch.device]) -> Callable[[Any], Tensors]:
    return lambda outs: [to_tensor(out).to(to) for out, to in zip(outs, devices, strict=True)]


def _refused(comm: Communicator, tensors: Tensors, error: Exception) -> Operation:
    return Operation(comm, refusal(tensors, error), tuple)


def allreduce(
    tensors: Tensors,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    in_place: bool = False,
    copied: bool = False,
) -> Operation:
    comm = runtime.communicator(process_set)
    try:
        if len(tensors) == 1 and not copied and is_plain(tensor := tensors[0]):
            # The commonest call is so short that the general way would add to it noticeably.
            source = view(tensor)
            results = [tensor if in_place else torch.empty_like(tensor)]
            out = source if in_place else view(results[0])
            request = Allreduce(comm, [source], [out], op, prescale, postscale)
            return Operation(comm, request, lambda _: results)
        device = _device(tensors)
        # Memory that is given twice would be reduced twice, so it travels in copies.
        overlaps = shared(tensors) if in_place and len(tensors) > 1 else ()
        if device != "cpu" and (gpu := gpu_for(comm.gpu, tensors)):
            how = ((in_place, copied, overlaps), op, prescale, postscale)
            return Operation(comm, *device_operations.allreduce(comm, gpu, tensors, *how))
        sources, outs, finish = _same_shape(tensors, in_place, copied, overlaps)
    except Exception as error:
        return _refused(comm, tensors, error)
    request = Allreduce(comm, sources, outs, op, prescale, postscale, device)
    return Operation(comm, request, finish)


def broadcast(
    tensors: Tensors,
    root_rank: int,
    process_set: ProcessSet,
    in_place: bool = False,
    names: Sequence[str] | None = None,
    copied: bool = False,
    tied_alike: bool = False,
) -> Operation:
    """`tied_alike` promises that tensors share memory here only as they do on the root."""
    comm, device = runtime.communicator(process_set), _device(tensors)
    try:
        overlaps = shared(tensors) if in_place and len(tensors) > 1 and not tied_alike else ()
        if device != "cpu" and (gpu := gpu_for(comm.gpu, tensors)):
            how = ((in_place, copied, overlaps), root_rank, names)
            return Operation(comm, *device_operations.broadcast(comm, gpu, tensors, *how))
        sources, outs, finish = _same_shape(tensors, in_place, copied, overlaps)
    except Exception as error:
        return _refused(comm, tensors, error)
    request = Broadcast(comm, sources, outs, root_rank, device, names)
    return Operation(comm, request, finish)


def allgather(tensors: Tensors, process_set: ProcessSet, copied: bool = False) -> Operation:
    comm, device = runtime.communicator(process_set), _device(tensors)
    try:
        if device != "cpu" and (gpu := gpu_for(comm.gpu, tensors)):
            return Operation(comm, *device_operations.allgather(gpu, tensors, copied))
        request = Allgather(_arrays(tensors, copied), device)
    except Exception as error:
        return _refused(comm, tensors, error)
    return Operation(comm, request, _on_devices([tensor.device for tensor in tensors]))


def alltoall(
    tensor: torch.Tensor, splits: Any, process_set: ProcessSet, copied: bool = False
) -> Operation:
    """Finishes with the output and the received splits."""
    comm, device = runtime.communicator(process_set), _device([tensor])
    given, splits_device = [tensor], torch.device("cpu")
    try:
        if isinstance(splits, torch.Tensor):
            if splits.dtype != torch.int32:
                raise ValueError(f"`splits` must be a list or an int32 tensor, not {splits.dtype}.")
            given.append(splits)
            splits, splits_device = _arrays([splits], False)[0], splits.device
        if device != "cpu" and (gpu := gpu_for(comm.gpu, [tensor])):
            parts = device_operations.alltoall(comm, gpu, tensor, copied, splits, splits_device)
            return Operation(comm, *parts)
        (array,) = _arrays([tensor], copied)
    except Exception as error:
        return _refused(comm, given, error)
    request = Alltoall(comm, array, splits, device)
    return Operation(comm, request, _on_devices([tensor.device, splits_device]))


def reducescatter(
    tensors: Tensors,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    copied: bool = False,
) -> Operation:
    comm, device = runtime.communicator(process_set), _device(tensors)
    try:
        if device != "cpu" and (gpu := gpu_for(comm.gpu, tensors)):
            how = (copied, op, prescale, postscale)
            return Operation(comm, *device_operations.reducescatter(comm, gpu, tensors, *how))
        arrays = _arrays(tensors, copied)
    except Exception as error:
        return _refused(comm, tensors, error)
    request = Reducescatter(comm, arrays, op, prescale, postscale, device)
    return Operation(comm, request, _on_devices([tensor.device for tensor in tensors]))


def refuse(tensors: Tensors, process_set: ProcessSet, kind: str, name: str | None) -> None:
    """Raise on all ranks if a tensor cannot be read, for callers that read it before sending."""
    if any(map(fault, tensors)):
        _refused(runtime.communicator(process_set), tensors, ValueError()).run(kind, name)
