"""One rank's engine: its communicators, and what happens to them when ranks come and go."""

from __future__ import annotations

import threading
import traceback
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from hvdp.control.messages import Goodbye, Loss
from hvdp.control.net.network import LOOPBACK
from hvdp.control.stalls import RankSnapshot, Waited
from hvdp.core import devices
from hvdp.core.collectives import Gather, Join, Shadow
from hvdp.core.communicator import Communicator, RankState
from hvdp.core.mismatch import who_sent
from hvdp.core.negotiation import LEAVING, WaitTracker
from hvdp.core.settings import Settings, has_spare_core
from hvdp.core.tracer import Tracer
from hvdp.core.wait_reporter import WaitReporter
from hvdp.errors import PeerError
from hvdp.log import log
from hvdp.transport.connect import connect, connect_with_tree
from hvdp.transport.staged import DeviceState
from hvdp.transport.store import Membership

_FIRST_DERIVED_ID = 1 << 32


class Job(Membership, Protocol):
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    waited: Callable[[], Waited | None]

    def on_leave(self, callback: Callable[[int, Goodbye | None], None]) -> None: ...

    def put_first(self, key: str, value: bytes) -> bytes: ...

    def note_loss(self, loss: Loss) -> None: ...

    def report_waits(self, sample: Callable[[], RankSnapshot | None]) -> None: ...

    def close(self, goodbye: Goodbye | None = None) -> None: ...


class Engine:
    """Constructing one is a collective over the job.

    The script's thread adds and removes sets. The job's threads and the communicators' only call
    `fail`, `abandon` and `_on_leave`, which work on copies of the dictionaries.
    """

    def __init__(self, job: Job, settings: Settings | None = None) -> None:
        # glibc gives freed memory back to the system, so that each step faults its gradients in
        # again, until it has seen a larger block freed. This is the largest that it learns from.
        np.empty((32 << 20) - 8192, np.uint8)
        self.job = job
        self.settings = settings or Settings()
        self.waits = WaitTracker(self._wake_all)
        self.gpu = DeviceState(
            job.local_rank, job.address == LOOPBACK, len(set(job.hosts)) < job.size
        )
        self.tracer: Tracer | None = None
        self.communicators: dict[int, Communicator] = {}
        """By process set, for the sets that this rank is in."""
        self.sets: dict[int, list[int]] = {}
        """The ranks of every process set."""
        self.oversubscribed = not has_spare_core(job.local_size)
        self._set_keys: dict[int, str] = {}
        self._closed_after: dict[int, int] = {}
        """The cycles of closed communicators, whose last one a peer may still be finishing."""
        self._opened = 0
        self.failure: str | None = None
        self._left: dict[int, Goodbye] = {}
        self._goodbye_lock = threading.Lock()
        self._said_goodbye = False
        job.on_failure(self.fail)
        job.on_leave(self._on_leave)
        job.report_waits(WaitReporter(self.communicators, self.waits))
        job.waited = self.waits.totals
        try:
            self._open_set(0, list(range(job.size)))
            for variable, value in self.settings.shared().items():
                self.require_equal(variable, value)
            if self.settings.timeline:
                world = self.communicators[0]
                self.tracer = Tracer(world, job.hosts)
                world.observe(self.tracer)
                self.tracer.open()
        except BaseException:
            self.close()
            raise
        log("INFO", f"Rank {job.rank} of {job.size} uses: {self.communicators[0].transport.name}.")

    def bucket_bytes(self, on_gpu: bool) -> int:
        if on_gpu and self.settings.gpu_bucket_bytes:
            return self.settings.gpu_bucket_bytes
        is_local = self.communicators[0].transport.processor_bound
        return (is_local and self.settings.local_bucket_bytes) or self.settings.bucket_bytes

    def _wake_all(self) -> None:
        if len(self.communicators) > 1:
            for comm in list(self.communicators.values()):
                comm.wake()

    def gather(self, name: str, value: Any) -> list[Any]:
        """Every rank's `value`, which is small and made of plain values. All ranks call."""
        values = self.communicators[0].gather(name, value)
        return list(map(values.get, range(self.job.size)))

    def require_equal(self, what: str, value: Any) -> None:
        values = self.gather(f"agree.{what}", value)
        if any(other != values[0] for other in values):
            sent = who_sent(dict(enumerate(values)))
            raise ValueError(f"{what} must be the same on all ranks: {sent}.")

    def join(self, **shadows: Shadow) -> int:
        """Serve the others' reductions until all ranks have called this. Returns the last."""
        request, world = Join(shadows), self.communicators[0]
        world.submit(request, "join", wake=False)
        return int(world.wait(request))

    def synchronize(self) -> None:
        """Wait for what is queued on the GPU, and raise if any collective has failed for good."""
        communicators = list(self.communicators.values())
        devices.synchronize(self.gpu, communicators)
        for comm in communicators:
            if comm.failure is not None:
                raise PeerError(comm.failure)

    def add_set(self, ranks: Sequence[int]) -> int:
        """Register a process set and return its id. All ranks call, members or not."""
        members = sorted(ranks)
        self.require_equal("The process set being added", members)
        size = self.job.size
        if not members or len(set(members)) < len(members) or members[0] < 0 or members[-1] >= size:
            raise ValueError(
                f"A process set needs distinct ranks from 0 to {size - 1}, but got {members}."
            )
        if members in self.sets.values():
            raise ValueError(f"A process set with ranks {members} exists already; use that one.")
        set_id = min(set(range(len(self.sets) + 1)) - set(self.sets))
        self._open_set(set_id, members)
        return set_id

    def remove_set(self, set_id: int) -> None:
        """All ranks call, members or not."""
        self.require_equal("The process set being removed", set_id)
        del self.sets[set_id]
        self.close_communicator(set_id)

    def close_communicator(self, set_id: int) -> None:
        if comm := self.communicators.pop(set_id, None):
            self._closed_after[set_id] = comm.cycles
            comm.close(f"Process set {set_id} was removed.")
            for link in devices.links([comm]):
                link.await_release()

    def _open_set(self, set_id: int, ranks: list[int]) -> None:
        self._opened += 1
        self.sets[set_id] = ranks
        if self.job.rank in ranks:
            self._connect_set(set_id, ranks, f"set/{self._opened}")

    def communicator_among(self, ranks: Sequence[int], apart: int = 0) -> Communicator:
        """The communicator of these ranks, in this order, or another for each number `apart`.

        Only they call. The others do not hear of it, so its id is derived and not counted.
        """
        members = list(ranks)
        is_world = members == self.sets[0] and not apart
        set_id = 0 if is_world else _FIRST_DERIVED_ID + zlib.crc32(repr((members, apart)).encode())
        if set_id not in self.communicators:
            self._connect_set(set_id, members, f"among/{set_id}")
        return self.communicators[set_id]

    def _connect_set(self, set_id: int, ranks: list[int], key: str) -> None:
        self._set_keys[set_id] = key
        shared = RankState(self.settings, self.waits, self.gpu, self.abandon, self.job.note_loss)
        transport, levels = connect_with_tree(self.job, ranks, f"{key}/main")
        comm = self.communicators[set_id] = Communicator(
            set_id,
            ranks,
            transport,
            levels,
            lambda name: connect(self.job, ranks, f"{key}/{name}"),
            shared,
        )
        comm.observe(self.tracer)
        if self.failure is not None:
            comm.fail(self.failure)
        for rank in list(self._left):
            self._apply_goodbye(rank)

    def fail(self, reason: str) -> None:
        """Fail every pending and later collective. Any thread may call this."""
        self.failure = self.failure or reason
        for comm in list(self.communicators.values()):
            comm.fail(self.failure)

    def abandon(self, error: BaseException) -> None:
        """This rank stopped in the middle of a collective, so its peers must not wait for it."""
        reason = f"Rank {self.job.rank} was interrupted in a collective by {error!r}."
        if isinstance(error, Exception) and threading.get_ident() not in self.waits.by_thread:
            log("ERROR", "".join(traceback.format_exception(error)))  # no caller will see it
        self.fail(reason)
        self._say_goodbye(reason)

    def _say_goodbye(self, reason: str, causes: dict[str, str] | None = None) -> None:
        """`causes` has, for each set that had failed before this rank left, why it had."""
        with self._goodbye_lock:
            if self._said_goodbye:
                return
            self._said_goodbye = True
        done = {set_id: comm.cycles for set_id, comm in list(self.communicators.items())}
        done = self._closed_after | done
        cycles = {key: done.get(set_id, 0) for set_id, key in list(self._set_keys.items())}
        self.job.close(Goodbye(reason, cycles, causes or {}))

    def _on_leave(self, rank: int, goodbye: Goodbye | None) -> None:
        self._left[rank] = goodbye or Goodbye(f"rank {rank} has left the job.", {}, {})
        self._apply_goodbye(rank)

    def _apply_goodbye(self, rank: int) -> None:
        goodbye = self._left[rank]
        for set_id, comm in list(self.communicators.items()):
            if rank in comm.ranks:
                # A rank that left because of a third one must not get the blame.
                key = self._set_keys[set_id]
                cycles, cause = goodbye.cycles.get(key, 0), goodbye.causes.get(key)
                comm.peer_left(cycles, cause or goodbye.reason, None if cause else rank)

    def wait_for_askers(self) -> None:
        """Serve this rank's parts until all leave, or turn out to wait for something else."""
        for comm in [comm for comm in self.communicators.values() if comm.parts.offers]:
            with suppress(PeerError), self.waits.as_training_thread():
                comm.submit(request := Gather(), LEAVING[0], wake=False)
                comm.block(request, [request], is_cancelled_first=True)

    def close(self) -> None:
        """Leave the job. It waits for work that is on the GPU, but for no other rank's script."""
        communicators = list(self.communicators.values())
        causes = {self._set_keys[c.set_id]: c.failure for c in communicators if c.failure}
        for comm in communicators:
            comm.close("hvdp was shut down on this rank.")
        if self.tracer:
            self.tracer.close()
        self._say_goodbye(
            f"Rank {self.job.rank} has exited or called shutdown(). If it ran out of data "
            "before the others, call hvd.join() on every rank after the last batch.",
            causes,
        )
        # NCCL may wait for the peers to release it too, which they do on hearing the goodbye.
        for link in devices.links(communicators):
            link.await_release()
