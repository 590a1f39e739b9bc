"""Collectives on torch tensors, as operations to start and finish. Autograd is not involved.

The core works on a tensor's own memory if that is contiguous, and on the host or the rank's GPU.
Any other tensor travels in a copy. On a GPU, both halves run on the caller's stream.

If a tensor cannot be sent, the operation fails on all ranks when it is awaited.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdp.adapter import Communicator, DeviceArray, ProcessSet, Request, calls, runtime
from hvdp.adapter.collectives import Allreduce, Alltoall, Broadcast
from hvdp.adapter.framework import Collective
from hvdp.torch.aliasing import shared, write_back
from hvdp.torch.device import TorchDevice, copy_to, gpu_for, lies_on
from hvdp.torch.refusals import readable, refusal
from hvdp.torch.tensors import is_plain, plain_copy, to_tensor, view

Tensors = Sequence[Tensor]


class Operation(NamedTuple):
    comm: Communicator
    request: Request
    finish: Callable[[Any], Tensors]
    """Turns the request's result into tensors."""

    def run(self, kind: str, name: str | None) -> Tensors:
        return self.finish(calls.run(self.comm, self.request, kind, name))


def prepare(
    collective: Collective,
    tensors: Tensors,
    process_set: ProcessSet,
    in_place: bool = False,
    copied: bool = False,
    tied_alike: bool = False,
) -> Operation:
    """The operation finishes with one result for each tensor, and `Alltoall` with the splits too.

    With `copied` it works on copies, so the caller may do anything to the tensors meanwhile.
    `tied_alike` promises that tensors share memory here only as they do on a broadcast's root.
    """
    comm, splits = runtime.communicator(process_set), []
    try:
        if len(tensors) == 1 and collective.keeps_shape and not copied and is_plain(tensors[0]):
            # The commonest call is so short that the general way would add to it noticeably.
            source = view(tensors[0])
            results = [tensors[0] if in_place else torch.empty_like(tensors[0])]
            out = source if in_place else view(results[0])
            request = collective.request(comm, [source], [out], "cpu")
            return Operation(comm, request, lambda _: results)
        device = _device_type(tensors)
        gpu = None if device == "cpu" else gpu_for(comm.gpu, tensors)
        if collective.keeps_shape:
            # Memory that is given twice would be reduced twice, so it travels in copies.
            overlaps = shared(tensors) if in_place and len(tensors) > 1 and not tied_alike else ()
            sources, outs, finish = _same_shape(tensors, gpu, in_place, copied, overlaps)
        else:
            if isinstance(collective, Alltoall) and isinstance(collective.splits, Tensor):
                if (dtype := collective.splits.dtype) != torch.int32:
                    raise ValueError(f"`splits` must be a list or an int32 tensor, not {dtype}.")
                splits = [collective.splits]
                collective = Alltoall(_source(collective.splits, None, False))
            sources, outs = [_source(tensor, gpu, copied) for tensor in tensors], None
            finish = partial(_new_tensors, [each.device for each in (*tensors, *splits)])
    except Exception as error:
        return Operation(comm, refusal([*tensors, *splits], error), tuple)
    request = collective.request(comm, sources, outs, device)
    return Operation(comm, request, partial(finish, request))


def _device_type(tensors: Tensors) -> str:
    for tensor in tensors:
        if not getattr(tensor, "is_cpu", True):  # `is_plain` explains what is no tensor
            return tensor.device.type
    return "cpu"


def is_usable(tensor: Tensor, gpu: TorchDevice | None) -> bool:
    return is_plain(tensor) if gpu is None else lies_on(readable(tensor), gpu)


def _copy(tensor: Tensor, gpu: TorchDevice | None) -> Tensor:
    return plain_copy(readable(tensor)) if gpu is None else copy_to(tensor, gpu)


def _source(tensor: Tensor, gpu: TorchDevice | None, copied: bool) -> Any:
    sent = tensor if is_usable(tensor, gpu) and not copied else _copy(tensor, gpu)
    return view(sent) if gpu is None else gpu.array(sent)


def _same_shape(
    tensors: Tensors,
    gpu: TorchDevice | None,
    in_place: bool,
    copied: bool,
    overlaps: Collection[int],
) -> tuple[list[Any], list[Any] | None, Callable[[Request, Any], Tensors]]:
    """The sources, the outs and the last step of a collective that keeps shapes."""
    array: Callable[[Tensor], Any] = view if gpu is None else gpu.array
    sources, outs, results = [], [], []
    staged: list[tuple[int, Tensor, Tensor]] = []
    for at, tensor in enumerate(tensors):
        usable = is_usable(tensor, gpu)
        if usable and not copied and at not in overlaps:
            source = array(tensor)
            result = tensor if in_place else torch.empty_like(tensor)
            out = source if in_place else array(result)
        elif usable and not in_place and gpu is None:
            result = readable(tensor).detach().clone()
            source = out = array(result)
        else:
            copy = _copy(tensor, gpu)
            result = tensor if in_place else torch.empty_like(tensor)
            source = out = array(copy)
            staged.append((at, result, copy))
        sources.append(source)
        outs.append(out)
        results.append(result)

    def finish(request: Request, _: Any) -> Tensors:
        if request.stream is not None:
            request.stream.wait([outs[at] for at, *_ in staged])
        if staged:
            write_back(staged, overlaps)
        return results

    return sources, outs, finish


def _new_tensors(devices: Sequence[torch.device], request: Request, outs: Sequence[Any]) -> Tensors:
    """Results that the request has allocated, each moved to the device of its input."""
    if request.stream is not None:
        request.stream.wait([out for out in outs if isinstance(out, DeviceArray)])
    # `data`, because autograd forbids changing a view that a custom function returns.
    results = [
        out.device.tensor(out).data if isinstance(out, DeviceArray) else to_tensor(out)
        for out in outs
    ]
    for at, device in enumerate(devices):
        results[at] = results[at].to(device)
    return results


def allreduce(
    tensors: Tensors, op: int, prescale: float, postscale: float, process_set: ProcessSet
) -> Operation:
    return prepare(Allreduce(op, prescale, postscale), tensors, process_set)


def broadcast(
    tensors: Tensors,
    root_rank: int,
    process_set: ProcessSet,
    in_place: bool = False,
    names: Sequence[str] | None = None,
    tied_alike: bool = False,
) -> Operation:
    collective = Broadcast(root_rank, names)
    return prepare(collective, tensors, process_set, in_place, tied_alike=tied_alike)
