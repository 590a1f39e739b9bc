"""Makes the request that fits the arrays, which are all on the host or all on the rank's GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdp.core import device_requests as on_gpu
from hvdp.core import ops
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.lane import Lane
from hvdp.transport.device import DeviceArray

Arrays = Sequence[Any]


def _on_host(arrays: Arrays) -> bool:
    return not (arrays and isinstance(arrays[0], DeviceArray))


def _alike(arrays: Arrays) -> Arrays:
    return [array.device.empty(array.shape, array.dtype) for array in arrays]


def allreduce(
    lane: Lane, arrays: Arrays, op: int = ops.Average, *scales: float, in_place: bool = False
) -> Allreduce:
    if _on_host(arrays):
        return Allreduce(lane, arrays, arrays if in_place else None, op, *scales)  # type: ignore[arg-type]
    return on_gpu.DeviceAllreduce(lane, arrays, arrays if in_place else _alike(arrays), op, *scales)


def allgather(arrays: Arrays) -> Allgather:
    return Allgather(arrays) if _on_host(arrays) else on_gpu.DeviceAllgather(arrays)


def broadcast(lane: Lane, arrays: Arrays, root: int) -> Broadcast:
    if _on_host(arrays):
        return Broadcast(lane, arrays, None, root)
    return on_gpu.DeviceBroadcast(lane, arrays, _alike(arrays), root)


def alltoall(lane: Lane, array: Any, splits: Any) -> Alltoall:
    return (Alltoall if _on_host([array]) else on_gpu.DeviceAlltoall)(lane, array, splits)


def reducescatter(lane: Lane, arrays: Arrays, *how: Any) -> Reducescatter:
    return (Reducescatter if _on_host(arrays) else on_gpu.DeviceReducescatter)(lane, arrays, *how)
