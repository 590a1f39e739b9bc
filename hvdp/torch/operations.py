"""Collectives on torch tensors, as operations to start and finish. Autograd is not involved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hvdp.core import calls, runtime
from hvdp.core.arrays import Array
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.lane import Lane
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import Request
from hvdp.torch import device_operations
from hvdp.torch.device import gpu_for
from hvdp.torch.tensors import is_plain, plain_copy, to_array, to_tensor, view

Tensors = Sequence[torch.Tensor]


class Operation(NamedTuple):
    lane: Lane
    request: Request
    finish: Callable[[Any], Tensors]
    """Turns the request's result into tensors."""

    def run(self, kind: str, name: str | None) -> Tensors:
        return self.finish(calls.run(self.lane, self.request, kind, name))


def _device(tensors: Tensors) -> str:
    for tensor in tensors:
        if not getattr(tensor, "is_cpu", True):  # `is_plain` explains what is no tensor
            return tensor.device.type
    return "cpu"


def _same_shape(
    tensors: Tensors, in_place: bool
) -> tuple[list[Array], list[Array], Callable[[Any], Tensors]]:
    """The sources, the outs and the finisher of a collective that keeps shapes."""
    sources, outs, results, staged = [], [], [], []
    for tensor in tensors:
        plain = is_plain(tensor)
        result = tensor if in_place else torch.empty_like(tensor)
        if plain:
            source = view(tensor)
            out = source if in_place else view(result)
        else:
            copy = plain_copy(tensor)
            source = out = view(copy)
            staged.append((result, copy))
        sources.append(source)
        outs.append(out)
        results.append(result)

    def finish(_: Any) -> Tensors:
        for result, copy in staged:
            result.data.copy_(copy)
        return results

    return sources, outs, finish


def _on_devices(devices: Sequence[torch.device]) -> Callable[[Any], Tensors]:
    return lambda outs: [to_tensor(out).to(to) for out, to in zip(outs, devices, strict=True)]


def allreduce(
    tensors: Tensors,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    in_place: bool = False,
) -> Operation:
    lane, device = runtime.lane(process_set), _device(tensors)
    if device != "cpu" and (gpu := gpu_for(lane.engine, tensors)):
        how = (op, prescale, postscale)
        return Operation(lane, *device_operations.allreduce(lane, gpu, tensors, in_place, *how))
    sources, outs, finish = _same_shape(tensors, in_place)
    request = Allreduce(lane, sources, outs, op, prescale, postscale, device)
    return Operation(lane, request, finish)


def broadcast(
    tensors: Tensors,
    root_rank: int,
    process_set: ProcessSet,
    in_place: bool = False,
    names: Sequence[str] | None = None,
) -> Operation:
    lane, device = runtime.lane(process_set), _device(tensors)
    if device != "cpu" and (gpu := gpu_for(lane.engine, tensors)):
        how = (root_rank, names)
        return Operation(lane, *device_operations.broadcast(lane, gpu, tensors, in_place, *how))
    sources, outs, finish = _same_shape(tensors, in_place)
    request = Broadcast(lane, sources, outs, root_rank, device, names)
    return Operation(lane, request, finish)


def allgather(tensors: Tensors, process_set: ProcessSet) -> Operation:
    lane, device = runtime.lane(process_set), _device(tensors)
    if device != "cpu" and (gpu := gpu_for(lane.engine, tensors)):
        return Operation(lane, *device_operations.allgather(gpu, tensors))
    request = Allgather([to_array(tensor) for tensor in tensors], device)
    return Operation(lane, request, _on_devices([tensor.device for tensor in tensors]))


def alltoall(tensor: torch.Tensor, splits: Any, process_set: ProcessSet) -> Operation:
    """Finishes with the output and the received splits."""
    lane, device = runtime.lane(process_set), _device([tensor])
    splits_device = torch.device("cpu")
    if isinstance(splits, torch.Tensor):
        if splits.dtype != torch.int32:
            raise ValueError(f"`splits` must be a list or an int32 tensor, not {splits.dtype}.")
        splits, splits_device = to_array(splits), splits.device
    if device != "cpu" and (gpu := gpu_for(lane.engine, [tensor])):
        parts = device_operations.alltoall(lane, gpu, tensor, splits, splits_device)
        return Operation(lane, *parts)
    request = Alltoall(lane, to_array(tensor), splits, device)
    return Operation(lane, request, _on_devices([tensor.device, splits_device]))


def reducescatter(
    tensors: Tensors, op: int, prescale: float, postscale: float, process_set: ProcessSet
) -> Operation:
    lane, device = runtime.lane(process_set), _device(tensors)
    if device != "cpu" and (gpu := gpu_for(lane.engine, tensors)):
        how = (op, prescale, postscale)
        return Operation(lane, *device_operations.reducescatter(lane, gpu, tensors, *how))
    arrays = [to_array(tensor) for tensor in tensors]
    request = Reducescatter(lane, arrays, op, prescale, postscale, device)
    return Operation(lane, request, _on_devices([tensor.device for tensor in tensors]))
