"""The collectives on a GPU's arrays. Such a request is done once its work is on the side stream.

It is made on the thread, and under the stream, that produced its inputs, and whoever takes the
result calls `hand_over` first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdp.core import adasum, devices, ops
from hvdp.core.arrays import GPU, aligned_empty
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.gradients import Bucket, GradientExchange
from hvdp.core.request import Key, Request, Signature
from hvdp.transport.base import Transport
from hvdp.transport.device import Device, DeviceArray, DType, Event, on_host
from hvdp.transport.reduction import Reduction, identity
from hvdp.transport.staged import StagedTransport

if TYPE_CHECKING:
    from hvdp.core.lane import Lane

Arrays = Sequence[Any]
"""`DeviceArray`s, or host arrays on a joined rank that has no GPU."""


class OnDevice(Request):
    device: Device | None
    _link: StagedTransport | None = None
    _finished: Event | None = None

    def _begin(self, device: Device | None) -> None:
        """The inputs are what the current stream will have made of them."""
        self.device = device
        self._ready = None if device is None else device.record()

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return (aligned_empty if self.device is None else self.device.empty)(shape, dtype)

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        with devices.launching(self.lane, self.device) as link:
            if link is None or self._ready is None:
                return self._launch(transport, notes)
            self._link = link
            link.device.wait(self._ready)
            try:
                result = self._launch(link, notes)
            except BaseException:
                with suppress(Exception):
                    link.finish(self)
                raise
            self._finished = link.finish(self)
            return result

    def _launch(self, transport: Transport, notes: Sequence[Any]) -> Any:
        return super().run(transport, notes)

    def hand_over(self, made: Sequence[DeviceArray] = ()) -> None:
        """Order the current stream after the results, of which `run` has allocated `made`."""
        if self._link is not None and self._finished is not None:
            self._link.device.wait(self._finished, made)
            self._link.check()


class DeviceAllreduce(OnDevice, Allreduce):
    """Never fused with others: timing would decide how NCCL rounds the sums."""

    _factor = 1.0

    def __init__(
        self,
        lane: Lane,
        arrays: Arrays,
        outs: Arrays,
        op: int = ops.Average,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> None:
        super().__init__(lane, arrays, outs, op, prescale, postscale, GPU)
        self.fusion = None
        self._begin(arrays[0].device if isinstance(arrays[0], DeviceArray) else None)

    def _prescaled(self, arrays: Arrays, factor: float) -> Arrays:
        self._factor = factor  # applied on the side stream
        return arrays

    def _launch(self, transport: Transport, notes: Sequence[Any]) -> Any:
        outs: Arrays = [out.ravel() for out in self._outs]
        sources: Arrays = [
            flat if array is out else array.ravel()
            for array, out, flat in zip(self._arrays, self._outs, outs, strict=True)
        ]
        if self._factor != 1.0:
            for source, out in zip(sources, outs, strict=True):
                out[...] = source
                if out.size:
                    out.device.scale(out, self._factor)
            sources = outs
        if self._how.combine != "adasum":
            transport.allreduce(sources, outs, self._how)
        elif self.device is None:
            adasum.allreduce(transport, sources, outs, self._how)
        else:
            with on_host(sources, outs) as copies:
                adasum.allreduce(self.lane.transport, *copies, self._how)
        return self._outs

    @classmethod
    def stand_in(cls, lane: Lane, key: Key, signature: Signature) -> Request:
        _, layout, op_name, prescale, postscale, _ = signature
        op = getattr(ops, op_name)
        combine = ops.reduction(op, lane.size).combine
        device = devices.claimed(lane.engine)
        arrays: Arrays
        if device is None:
            arrays = [np.full(shape, identity(combine, np.dtype(t)), t) for t, shape in layout]
        else:
            with device.side():
                arrays = [device.empty(shape, np.dtype(dtype)) for dtype, shape in layout]
                for array in arrays:
                    array[...] = identity(combine, array.dtype)
        request = cls(lane, arrays, arrays, op, prescale, postscale)
        request._factor = 1.0
        return request


class DeviceAllgather(OnDevice, Allgather):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays, GPU)
        self._begin(arrays[0].device)


class DeviceBroadcast(OnDevice, Broadcast):
    def __init__(
        self,
        lane: Lane,
        arrays: Arrays,
        outs: Arrays,
        root: int,
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(lane, arrays, outs, root, GPU, names)
        self._begin(arrays[0].device)

    def _launch(self, transport: Transport, notes: Sequence[Any]) -> Any:
        is_root = transport.rank == self._root
        if is_root:
            for array, out in zip(self._arrays, self._outs, strict=True):
                out[...] = array
        outs: Arrays = [out.ravel() for out in self._outs]
        for run in transport.packs(outs):
            parts = [outs[index] for index in run]
            if len(parts) == 1:
                transport.broadcast(parts[0], self._root)
                continue
            pack = self._empty((sum(map(len, parts)),), parts[0].dtype)
            if is_root:
                pack.device.pack(parts, pack)
            transport.broadcast(pack, self._root)
            if not is_root:
                pack.device.unpack(pack, parts)
        return self._outs


class DeviceAlltoall(OnDevice, Alltoall):
    """The splits, given and received, are on the host."""

    def __init__(self, lane: Lane, array: Any, splits: Any = None) -> None:
        super().__init__(lane, array, splits, GPU)
        self._begin(array.device)


class DeviceReducescatter(OnDevice, Reducescatter):
    def __init__(
        self,
        lane: Lane,
        arrays: Arrays,
        op: int = ops.Average,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> None:
        super().__init__(lane, arrays, op, prescale, postscale, GPU)
        self._begin(arrays[0].device)


class DeviceBucket(OnDevice, Bucket):
    """Yields dense gradients on the GPU. Sparse ones, given and gathered, are on the host."""

    def __init__(
        self, device: Device | None, exchange: GradientExchange, *arguments: Any, **options: Any
    ) -> None:
        super().__init__(exchange, *arguments, **options)
        self._begin(device)

    def _launch(self, transport: Transport, notes: Sequence[Any]) -> Any:
        return Bucket.run(self, self.lane.transport, notes)

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        sources, outs = [], []
        for at in positions:
            slot, gradient = self.slots[at], self.gradients[at]
            out = self._empty((math.prod(slot.shape),), np.dtype(slot.dtype))
            if not isinstance(gradient, DeviceArray):
                out[...] = 0 if gradient is None else gradient.ravel()
                gradient = out
            sources.append(gradient.ravel())
            outs.append(out)
        return sources, outs

    def _densify(self, at: int, zeros: Any) -> None:
        with on_host([], [zeros]) as (_, (dense,)):
            dense[...] = 0
            super()._densify(at, dense)

    def reduce(
        self, transport: Transport, positions: Sequence[int], how: Reduction, uniform: bool
    ) -> Arrays:
        if self._link is None or self._exchange.reducer.runs_on(self.device):
            return Bucket.reduce(self, self._link or transport, positions, how, uniform)
        sources, outs = self._load_dense(positions)
        if positions:
            slots = [self.slots[at] for at in positions]
            with on_host(sources, outs) as copies:
                self._exchange.reducer.reduce(transport, slots, *copies, how)
        return outs
