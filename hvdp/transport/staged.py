"""Collectives on device arrays that pass through the host. NCCL's transport builds on it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from hvdp.errors import PeerError
from hvdp.transport.base import Flat, Flats, Transport
from hvdp.transport.device import Device, DeviceArray, Event, on_host
from hvdp.transport.reduction import DType, Reduction


class StagedTransport(Transport):
    """Each call is the same call on the host's transport, so a peer may be making that one."""

    def __init__(self, host: Transport, device: Device) -> None:
        super().__init__(host.rank, host.size)
        self.name = host.name if self.size == 1 else f"{host.name}, through the host"
        self.host, self.device, self.signer = host, device, host.signer
        self.kept: dict[Event, object] = {}
        """What was given to each `finish`, while its work may need it. Any thread may drop one."""
        self.lost: str | None = None
        """Why work was given up, whose results are therefore undefined."""

    def finish(self, keep: object) -> Event:
        """An event after the calls so far. `keep` stays alive for as long as they need it."""
        done = self.device.record()
        done.synchronize()
        return done

    def check(self) -> None:
        if self.lost is not None:
            raise PeerError(self.lost)

    def await_release(self) -> None:
        """After `close`, wait for the queued work. The peers must have been told to close too."""

    def _staged(self, sources: Flats, outs: Flats) -> AbstractContextManager[tuple[Flats, Flats]]:
        """The arrays as the host's transport takes them. That of a single rank needs no copies."""
        return nullcontext((sources, outs)) if self.size == 1 else on_host(sources, outs)

    def exchange(self, message: bytes) -> list[bytes]:
        return self.host.exchange(message)

    def broadcast(self, array: Flat, root: int) -> None:
        sides = ([array], []) if self.rank == root else ([], [array])
        with self._staged(*sides) as (sent, received):
            self.host.broadcast((sent or received)[0], root)

    def allgather(self, source: Flat, out: Flat, counts: Sequence[int]) -> None:
        with self._staged([source], [out]) as ((sent,), (received,)):
            self.host.allgather(sent, received, counts)

    def alltoall(self, source: Flat, out: Flat, counts: Sequence[Sequence[int]]) -> None:
        with self._staged([source], [out]) as ((sent,), (received,)):
            self.host.alltoall(sent, received, counts)

    def reducescatter(
        self, source: Flat, out: Flat, counts: Sequence[int], reduction: Reduction
    ) -> None:
        with self._staged([source], [out]) as ((sent,), (received,)):
            self.host.reducescatter(sent, received, counts, reduction)

    def allreduce(
        self, sources: Flats, outs: Flats, reduction: Reduction, ordered: bool = False
    ) -> None:
        with self._staged(sources, outs) as (sent, received):
            self.host.allreduce(sent, received, reduction, ordered)

    def scratch(self, purpose: str, count: int, dtype: DType) -> DeviceArray:
        """The device's allocator reuses memory, and knows when the stream has done with it."""
        return self.device.empty((count,), dtype)


class DeviceState:
    """What the communicators of one rank share of its GPU. Any thread may use it."""

    def __init__(self, local_rank: int, is_on_one_host: bool, ranks_share_hosts: bool) -> None:
        self.local_rank, self.is_on_one_host = local_rank, is_on_one_host
        self.ranks_share_hosts = ranks_share_hosts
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
        self._origin = None if device is None else device.current_stream()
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
            if self._origin is not None and self._origin == link.device.current_stream():
                # The inputs' memory is reused on this stream, which now waits for their readers.
                link.kept.pop(finished, None)
            link.check()
