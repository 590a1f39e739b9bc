"""Collectives on device arrays that pass through the host. NCCL's transport builds on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdp.transport.base import Transport
from hvdp.transport.device import Device, DeviceArray, Event, on_host
from hvdp.transport.reduction import Reduction

Flat = Any
"""A flat `DeviceArray`, where `Transport` has a host array."""


class StagedTransport(Transport):
    """Each call is the same call on the host's transport, so a peer may be making that one."""

    def __init__(self, host: Transport, device: Device) -> None:
        super().__init__(host.rank, host.size)
        self.name = f"{host.name}, through the host"
        self.host = host
        self.device = device
        self._buffers: dict[str, DeviceArray] = {}

    def finish(self, keep: Any) -> Event:
        """An event after the calls so far. `keep` stays alive for as long as they need it."""
        done = self.device.record()
        done.synchronize()
        return done

    def check(self) -> None:
        """Raise `PeerError` if some work was given up after its `finish`."""

    def _scale(self, array: DeviceArray, factor: float, divisor: int = 1) -> None:
        if factor != divisor and array.size:
            self.device.scale(array, factor, divisor)

    def exchange(self, message: bytes) -> list[bytes]:
        return self.host.exchange(message)

    def broadcast(self, array: Flat, root: int) -> None:
        sides = ([array], []) if self.rank == root else ([], [array])
        with on_host(*sides) as (sent, received):
            self.host.broadcast((sent + received)[0], root)

    def allgather(self, source: Flat, out: Flat, counts: Sequence[int]) -> None:
        with on_host([source], [out]) as ((sent,), (received,)):
            self.host.allgather(sent, received, counts)

    def alltoall(self, source: Flat, out: Flat, counts: Sequence[Sequence[int]]) -> None:
        with on_host([source], [out]) as ((sent,), (received,)):
            self.host.alltoall(sent, received, counts)

    def reducescatter(self, source: Flat, out: Flat, counts: Sequence[int], how: Reduction) -> None:
        with on_host([source], [out]) as ((sent,), (received,)):
            self.host.reducescatter(sent, received, counts, how)

    def _allreduce(self, source: Flat, out: Flat, how: Reduction, ordered: bool) -> None:
        StagedTransport.allreduce(self, [source], [out], how, ordered)

    def allreduce(
        self, sources: Sequence[Flat], outs: Sequence[Flat], how: Reduction, ordered: bool = False
    ) -> None:
        with on_host(sources, outs) as (sent, received):
            self.host.allreduce(sent, received, how, ordered)

    def scratch(self, purpose: str, count: int, dtype: np.dtype[np.generic]) -> Flat:
        nbytes = count * dtype.itemsize
        buffer = self._buffers.get(purpose)
        if buffer is None or len(buffer) < nbytes:
            buffer = self._buffers[purpose] = self.device.empty((nbytes,), np.dtype(np.uint8))
        return buffer[:nbytes].view(dtype)

    def close(self) -> None:
        self._buffers.clear()


class LoneTransport(StagedTransport):
    """A group of one, whose arrays stay on the device."""

    def __init__(self, host: Transport, device: Device) -> None:
        super().__init__(host, device)
        self.name = host.name

    def broadcast(self, array: Flat, root: int) -> None:
        pass

    def allgather(self, source: Flat, out: Flat, counts: Sequence[int]) -> None:
        out[...] = source

    def alltoall(self, source: Flat, out: Flat, counts: Sequence[Sequence[int]]) -> None:
        out[...] = source[: len(out)]

    def reducescatter(self, source: Flat, out: Flat, counts: Sequence[int], how: Reduction) -> None:
        self.allreduce([source], [out], how)

    def allreduce(
        self, sources: Sequence[Flat], outs: Sequence[Flat], how: Reduction, ordered: bool = False
    ) -> None:
        for source, out in zip(sources, outs, strict=True):
            out[...] = source
            self._scale(out, how.prescale)
            self._scale(out, how.postscale, how.divisor)
