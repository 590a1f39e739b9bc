"""MPI through mpi4py. Importing this module starts MPI, so only `connect` does, when needed."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from hvdp.errors import HorovodInternalError, PeerError
from hvdp.transport.base import SLICE_SECONDS, split
from hvdp.transport.network import CALL_BYTES, NetworkTransport
from hvdp.transport.reduction import Array

_SPIN_SECONDS = 1e-3
_LONGEST_NAP_SECONDS = 5e-3
_BUSY_NAP_SECONDS = 100e-6
_PIECE_BYTES = 60 << 10
"""Open MPI sends up to 64 KiB over TCP at once. For more it first awaits the receiver's answer,
which queues behind the data going the other way, so that the two directions take turns."""

# A collective cannot be cancelled, so MPI may write to an abandoned one's buffers at any time.
_abandoned: list[object] = []


def threads_supported() -> bool:
    return bool(MPI.Query_thread() == MPI.THREAD_MULTIPLE)


class MpiTransport(NetworkTransport):
    """Uses only nonblocking calls: blocking ones spin a core and cannot be abandoned."""

    name = "MPI"

    def __init__(self, world: MPI.Intracomm, ranks: Sequence[int]) -> None:
        """Called by the `ranks` of the communicator `world` alone."""
        # Whichever thread waits for a collective calls MPI, and two sets may do so at once.
        if not threads_supported():
            raise HorovodInternalError(
                f"MPI on rank {MPI.COMM_WORLD.rank} allows only one thread at a time, but hvdp "
                "calls it from several. Leave mpi4py.rc.threads and mpi4py.rc.thread_level at "
                "their defaults, or pass MPI.THREAD_MULTIPLE to Init_thread. "
                "HOROVOD_CONTROLLER=gloo sends no data through MPI."
            )
        everyone = world.Get_group()
        members = everyone.Incl(list(ranks))
        self._comm = world.Create_group(members)
        members.Free()
        everyone.Free()
        self._clean = True
        super().__init__(self._comm.Get_rank(), self._comm.Get_size())
        # In place, or with under four ranks, Open MPI adds up along a tree that sends in one
        # direction at a time. That takes twice as long as scattering and gathering.
        self._is_open_mpi = MPI.get_vendor()[0] == "Open MPI"
        self.sum_bytes = 0 if self._is_open_mpi and self.size < 4 else CALL_BYTES

    def _finish(
        self, requests: list[MPI.Request], *buffers: Array, all_present: bool = True
    ) -> None:
        started = checked = time.perf_counter()
        try:
            while not MPI.Request.Testall(requests):
                now = time.perf_counter()
                if now - checked > SLICE_SECONDS or self._aborted is not None:
                    checked = now
                    self.still_waiting()
                waited = now - started
                # Data moves only during Test, so a transfer under way is polled often.
                spin_for = SLICE_SECONDS if all_present else _SPIN_SECONDS
                if self._spin_wait and waited < spin_for and self._spin():
                    continue
                if all_present and waited < 10 * SLICE_SECONDS:
                    time.sleep(_BUSY_NAP_SECONDS)
                else:
                    time.sleep(min(waited / 16, _LONGEST_NAP_SECONDS))
        except BaseException as error:
            self._clean = False
            _abandoned.append((requests, buffers))
            if isinstance(error, MPI.Exception):
                raise PeerError(f"MPI failed on rank {self.rank}: {error}") from error
            raise

    def _trade(self, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """Send each rank its bytes, and receive that rank's."""
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        requests = [
            start([parts[peer][at : at + _PIECE_BYTES], MPI.BYTE], peer, 0)
            for start, parts in ((self._comm.Irecv, received), (self._comm.Isend, sent))
            for peer in peers
            for at in range(0, len(parts[peer]), _PIECE_BYTES)
        ]
        # Such a send counts as done once it is queued, but moves only while this rank calls MPI.
        # So an empty message follows, whose send ends only when the peer has received it.
        for start in (self._comm.Irecv, self._comm.Issend):
            requests += [start([None, 0, MPI.BYTE], peer, 0) for peer in peers]
        received[self.rank][...] = sent[self.rank]
        self._finish(requests, *sent, *received)

    def _gather_equal(self, source: Array, out: Array) -> None:
        if self._is_open_mpi and len(source) > _PIECE_BYTES:
            self._trade([source] * self.size, np.split(out, self.size))
            return
        request = self._comm.Iallgather([source, MPI.BYTE], [out, MPI.BYTE])
        self._finish([request], source, out, all_present=len(source) > 4096)

    def _broadcast(self, data: Array, root: int) -> None:
        self._finish([self._comm.Ibcast([data, MPI.BYTE], root)], data)

    def _alltoall(self, source: Array, sent: list[int], out: Array, received: list[int]) -> None:
        if self._is_open_mpi:
            self._trade(split(source, sent), split(out, received))
            return
        request = self._comm.Ialltoallv([source, sent, MPI.BYTE], [out, received, MPI.BYTE])
        self._finish([request], source, out)

    def _sum(self, array: Array) -> None:
        if not self._is_open_mpi:
            self._finish([self._comm.Iallreduce(MPI.IN_PLACE, array)], array)
            return
        source = self.scratch("send", len(array), array.dtype)
        source[...] = array
        self._finish([self._comm.Iallreduce(source, array)], source, array)

    def close(self) -> None:
        if self._clean and not MPI.Is_finalized():
            self._clean = False
            self._comm.Free()
        super().close()
