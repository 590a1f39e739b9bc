"""Collectives on device arrays that pass through the host. NCCL's transport builds on it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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

    def broadcast_all(self, arrays: Sequence[Flat], root: int) -> None:
        for run in self.packs(arrays):
            parts = [arrays[index] for index in run]
            if len(parts) == 1:
                self.broadcast(parts[0], root)
                continue
            pack = self.device.empty((sum(map(len, parts)),), parts[0].dtype)
            if self.rank == root:
                self.device.pack(parts, pack)
            self.broadcast(pack, root)
            if self.rank != root:
                self.device.unpack(pack, parts)

    def allgather(self, source: Flat, out: Flat, counts: Sequence[int]) -> None:
        with on_host([source], [out]) as ((sent,), (received,)):
            self.host.allgather(sent, received, counts)

    def alltoall(self, source: Flat, out: Flat, counts: Sequence[Sequence[int]]) -> None:
        with on_host([source], [out]) as ((sent,), (received,)):
            self.host.alltoall(sent, received, counts)

    def reducescatter(
        self, source: Flat, out: Flat, counts: Sequence[int], reduction: Reduction
    ) -> None:
        with on_host([source], [out]) as ((sent,), (received,)):
            self.host.reducescatter(sent, received, counts, reduction)

    def _allreduce(self, source: Flat, out: Flat, reduction: Reduction, ordered: bool) -> None:
        StagedTransport.allreduce(self, [source], [out], reduction, ordered)

    def allreduce(
        self,
        sources: Sequence[Flat],
        outs: Sequence[Flat],
        reduction: Reduction,
        ordered: bool = False,
    ) -> None:
        with on_host(sources, outs) as (sent, received):
            self.host.allreduce(sent, received, reduction, ordered)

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

    def reducescatter(
        self, source: Flat, out: Flat, counts: Sequence[int], reduction: Reduction
    ) -> None:
        self.allreduce([source], [out], reduction)

    def allreduce(
        self,
        sources: Sequence[Flat],
        outs: Sequence[Flat],
        reduction: Reduction,
        ordered: bool = False,
    ) -> None:
        for source, out in zip(sources, outs, strict=True):
            out[...] = source
            self._scale(out, reduction.prescale)
            self._scale(out, reduction.postscale, reduction.divisor)


class DeviceState:
    """What the communicators of one rank share of its GPU. Any thread may use it."""

    def __init__(self, local_rank: int, is_on_one_host: bool) -> None:
        self.local_rank, self.is_on_one_host = local_rank, is_on_one_host
        self.device: Device | None = None
        """The one GPU through which this rank communicates, if it has one yet."""
        self.launch_lock = threading.Lock()
        self.world_launches = 0
        """Counted under `launch_lock`."""
        self._notices: set[str] = set()

    def claim(self, device: Device) -> Device:
        """Offer `device` as the rank's GPU, and return the first that was offered."""
        self.device = self.device or device
        return self.device

    def count_world_launch(self) -> None:
        self.world_launches += 1

    def is_news(self, notice: str) -> bool:
        is_new = notice not in self._notices
        self._notices.add(notice)
        return is_new


class StreamOrder:
    """Orders one request's work on the side stream after its inputs, and its users after that.

    It is made on the thread, and under the stream, that produced the inputs.
    """

    def __init__(self, device: Device | None) -> None:
        """`device` is None on a joined rank without a GPU, which works on host arrays."""
        self.device = device
        self._ready = None if device is None else device.record()
        self._finished: tuple[StagedTransport, Event] | None = None

    @contextmanager
    def launching(self, link: StagedTransport, keep: object) -> Iterator[None]:
        """Inside, the work goes to `link`. `keep` stays alive for as long as that needs it."""
        assert self._ready is not None
        link.device.wait(self._ready)
        try:
            yield
        except BaseException:
            with suppress(Exception):
                link.finish(keep)
            raise
        self._finished = link, link.finish(keep)

    def wait(self, made: Sequence[DeviceArray] = ()) -> None:
        """Order the current stream after the results, of which the request has allocated `made`."""
        if self._finished is not None:
            link, finished = self._finished
            link.device.wait(finished, made)
            link.check()
