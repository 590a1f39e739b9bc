"""The operations on GPU tensors. Each gives a request, and what turns its result into tensors.

Both halves run on the caller's stream. A tensor that is strided, or on another device than the
rank's GPU, travels in a copy on that GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.communicator import Communicator
from hvdp.core.request import Request
from hvdp.torch.aliasing import write_back
from hvdp.torch.device import TorchDevice, copy_to, lies_on
from hvdp.torch.refusals import readable
from hvdp.torch.tensors import to_tensor
from hvdp.transport.device import DeviceArray

Tensors = Sequence[torch.Tensor]
Parts = tuple[Request, Callable[[Any], Tensors]]
Way = tuple[bool, bool, Collection[int]]
"""Whether in place, whether on copies, and the indices of the tensors that share memory."""


def _arrays(gpu: TorchDevice, tensors: Tensors, copied: bool) -> list[DeviceArray]:
    return [
        gpu.array(each if lies_on(each, gpu) and not copied else copy_to(each, gpu))
        for each in map(readable, tensors)
    ]


def _same_shape(
    gpu: TorchDevice, tensors: Tensors, way: Way, make: Callable[[Any, Any], Request]
) -> Parts:
    sources, outs, results, staged = [], [], [], []
    in_place, copied, overlaps = way
    for at, tensor in enumerate(map(readable, tensors)):
        result = tensor if in_place else torch.empty_like(tensor)
        if lies_on(tensor, gpu) and not copied and at not in overlaps:
            source = gpu.array(tensor)
            out = source if in_place else gpu.array(result)
        else:
            source = out = gpu.array(copy_to(tensor, gpu))
            staged.append((at, result, out))
        sources.append(source)
        outs.append(out)
        results.append(result)
    request = make(sources, outs)

    def finish(_: Any) -> Tensors:
        assert request.stream is not None
        request.stream.wait([copy for *_, copy in staged])
        write_back([(at, result, gpu.tensor(copy)) for at, result, copy in staged], overlaps)
        return results

    return request, finish


def _made_by(request: Request, gpu: TorchDevice, tensors: Tensors) -> Parts:
    places = [tensor.device for tensor in tensors]

    def finish(outs: Sequence[DeviceArray]) -> Tensors:
        assert request.stream is not None
        request.stream.wait(outs)
        # `data`, because autograd forbids changing a view that a custom function returns.
        return [gpu.tensor(out).data.to(place) for out, place in zip(outs, places, strict=True)]

    return request, finish


def allreduce(comm: Communicator, gpu: TorchDevice, tensors: Tensors, way: Way, *how: Any) -> Parts:
    return _same_shape(gpu, tensors, way, lambda *both: Allreduce(comm, *both, *how))


def broadcast(comm: Communicator, gpu: TorchDevice, tensors: Tensors, way: Way, *how: Any) -> Parts:
    return _same_shape(gpu, tensors, way, lambda a, b: Broadcast(comm, a, b, how[0], names=how[1]))


def allgather(gpu: TorchDevice, tensors: Tensors, copied: bool) -> Parts:
    return _made_by(Allgather(_arrays(gpu, tensors, copied)), gpu, tensors)


def alltoall(
    comm: Communicator,
    gpu: TorchDevice,
    tensor: torch.Tensor,
    copied: bool,
    splits: Any,
    splits_device: torch.device,
) -> Parts:
    (array,) = _arrays(gpu, [tensor], copied)
    request, finish = _made_by(Alltoall(comm, array, splits), gpu, [tensor])
    return request, lambda outs: [*finish(outs[:1]), to_tensor(outs[1]).to(splits_device)]


def reducescatter(
    comm: Communicator, gpu: TorchDevice, tensors: Tensors, copied: bool, *how: Any
) -> Parts:
    return _made_by(Reducescatter(comm, _arrays(gpu, tensors, copied), *how), gpu, tensors)
