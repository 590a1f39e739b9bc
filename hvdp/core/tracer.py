"""Records what a rank does for the timeline. An engine has a tracer only if one was asked for.

Records ride to rank 0 inside the negotiation messages, so tracing adds no collective.
"""

from __future__ import annotations

import errno
import hashlib
import math
import os
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hvdp.control import environment
from hvdp.control.rank import elastic_client
from hvdp.core.arrays import GPU
from hvdp.core.communicator import Communicator
from hvdp.core.request import Context, Request, label
from hvdp.core.sampler import Sampler
from hvdp.core.timeline import Timeline
from hvdp.log import notice
from hvdp.transport.nccl import NcclTransport
from hvdp.transport.reduction import dtype_named

DYNAMIC = "DYNAMIC"
_KEPT_RECORDS = 100_000  # by a rank that shares no collective with rank 0 for a long time
_EPOCH = time.time() - time.perf_counter()
_READY, _RAN, _WAIT, _STEP, _ACTIVITY = range(5)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROCESS = uuid.uuid4().hex

Target = tuple[str, bool]
"""A timeline's path, and whether cycles are marked in it."""


@dataclass
class _EarlierGroup:
    """What a worker of an elastic job remembers, since it may be rank 0 in the next group."""

    existed: bool = False
    target: Target | None = None


_earlier = _EarlierGroup()


def _job_name() -> str:
    """The same for all groups that write to one file, and for no other job."""
    if not elastic_client.current():
        return _PROCESS
    return hashlib.sha256(f"timeline {os.environ[environment.SECRET]}".encode()).hexdigest()[:32]


def clock() -> float:
    return _EPOCH + time.perf_counter()


def _describe(request: Request) -> tuple[str, dict[str, Any]]:
    fields = dict(zip(request.fields, request.signature[1:], strict=False))
    tensors = fields.get("tensors", ())
    kind = request.shown_as or request.kind
    sizes = (
        math.prod(n for n in shape if n != "any") * dtype_named(dtype).itemsize
        for dtype, shape, *_ in tensors
    )
    args = {
        "dtype": ", ".join(dict.fromkeys(tensor[0] for tensor in tensors)),
        "shape": str(list(tensors[0][1])) if len(tensors) == 1 else f"{len(tensors)} tensors",
        "bytes": sum(sizes) if request.nbytes is None else request.nbytes,
        "ranks": request.comm.size,
    }
    if "compression" in fields:
        args["compression"] = fields["compression"]
    return ("adasum" if fields.get("op") == "Adasum" else kind).upper(), args


def _route(request: Request, began: float) -> str:
    """Even where NCCL is in use, Adasum and some compressors take GPU tensors through the host."""
    host = request.comm.transport
    link = host.children.get(GPU) if request.stream and request.stream.device else None
    by_nccl = isinstance(link, NcclTransport) and link.last_launch >= began
    return "NCCL" if by_nccl else host.name


class Tracer:
    """An `Observer`. Any thread appends records, and `_lock` guards taking and writing them."""

    def __init__(self, world: Communicator, hosts: Sequence[str]) -> None:
        self._world, self._rank, self._hosts = world, world.rank, hosts
        self._lock = threading.RLock()
        self._records: deque[tuple[Any, ...]] = deque(maxlen=_KEPT_RECORDS)
        self._cycles: dict[int, tuple[int, float, float]] = {}
        """For each set, the number, the start and the end of the latest exchange."""
        self._offsets: dict[int, float] = defaultdict(float)
        self._next_cycle: dict[int, int] = defaultdict(int)
        """For each set, the first cycle that can carry what is submitted now."""
        self._ready: dict[tuple[int, str], dict[int, deque[tuple[float, int]]]] = {}
        self._timeline: Timeline | None = None
        self._target: Target | None = None
        """What rank 0 is writing, as far as this rank knows."""
        self._sampler: Sampler | None = None
        self._is_closed = False

    def open(self) -> None:
        """Begin the file that the settings name, or go on with that of the job's last group."""
        settings = self._world.settings
        is_regrouped = _earlier.existed and elastic_client.current() is not None
        _earlier.existed = True
        target = _earlier.target if is_regrouped else None
        if settings.timeline != DYNAMIC:
            target = (settings.timeline, settings.mark_cycles)
        if self._rank != 0:
            self._follow(target)
        elif target is not None:
            self._begin(target, _job_name(), may_refuse=not is_regrouped)

    def _begin(self, target: Target, job: str, may_refuse: bool = True) -> None:
        path, mark_cycles = target
        group = {"hosts": self._hosts, "transport": self._world.transport.name}
        try:
            self._timeline = Timeline(path, clock(), group, mark_cycles, job)
        except OSError as error:
            problem = f"The timeline cannot be written to {path!r}: {error.strerror}."
            if may_refuse and error.errno not in _DISK_FULL:
                raise ValueError(f"{problem} Choose another.") from None
            notice(f"{problem} Training goes on without it.")
        else:
            self._follow(target)

    def _follow(self, target: Target | None) -> None:
        """Record if rank 0 has a `target`."""
        with self._lock:
            if self._is_closed:
                return
            self._target = _earlier.target = target
            if target is not None and self._sampler is None:
                self._sampler = Sampler(lambda: self._world.waits.training_thread, self._sampled)
            elif target is None and self._sampler is not None:
                self._sampler.stop()
                self._sampler = None

    def start(self, path: str, mark_cycles: bool) -> None:
        """An elastic job's function calls this anew in each group, which must erase nothing."""
        target, is_elastic = (path, mark_cycles), elastic_client.current() is not None
        with self._lock:
            if self._rank != 0:
                self._follow(target)
            elif not (is_elastic and target == self._target):
                self.stop()
                self._begin(target, _job_name() if is_elastic else "")

    def stop(self) -> None:
        with self._lock:
            self._flush()
            self._end()

    def _end(self) -> None:
        if self._timeline is not None:
            self._timeline.close()
        self._timeline = None
        self._ready.clear()
        self._follow(None)

    def _flush(self) -> None:
        if self._rank == 0:
            self._write({0: self._take()})

    def close(self) -> None:
        """The engine is closing. Unlike after `stop`, an elastic job's next group goes on."""
        with self._lock:
            self._flush()
            self._is_closed = True
            self._end()
            if self._sampler is not None:
                self._sampler.stop()

    def _sampled(self, kind: str, place: str, began: float, ended: float) -> None:
        self._records.append((_ACTIVITY, _EPOCH + began, _EPOCH + ended, kind, place))

    def submitted(self, request: Request) -> None:
        if self._target:
            set_id = request.comm.set_id
            what = (set_id, label(request.key), self._next_cycle[set_id])
            self._records.append((_READY, clock(), *what))

    def ran(self, request: Request, began: float, ended: float) -> None:
        comm = request.comm
        if self._target and comm.rank == 0:
            via = _route(request, began)
            what = (comm.set_id, label(request.key), comm.cycles, via, *_describe(request))
            self._records.append((_RAN, _EPOCH + began, _EPOCH + ended, *what))

    def waited(self, request: Request, seconds: float) -> None:
        if self._target:
            now = clock()
            self._records.append((_WAIT, now - seconds, now, label(request.key)))

    def stepped(self, name: str) -> None:
        if self._target:
            self._records.append((_STEP, clock(), name))

    def _take(self) -> list[tuple[Any, ...]]:
        with self._lock:
            return [self._records.popleft() for _ in range(len(self._records))]

    def outgoing(self, comm: Context) -> Any:
        """What to add to this rank's next message."""
        self._next_cycle[comm.set_id] = comm.cycles + 1
        if comm.ranks[0] != 0:
            return None
        if self._rank == 0:
            return self._target
        return self._cycles.get(comm.set_id), self._take()

    def incoming(self, comm: Context, sent: float, traces: Sequence[Any]) -> None:
        if comm.ranks[0] != 0:
            return
        before, sent = self._cycles.get(comm.set_id), _EPOCH + sent
        self._cycles[comm.set_id] = (comm.cycles, sent, clock())
        if self._rank != 0:
            self._follow(traces[0])
            return
        with self._lock:
            records = {0: self._take()}
            for rank, (theirs, sent_here) in zip(comm.ranks[1:], traces[1:], strict=True):
                records[rank] = sent_here
                if before and theirs and before[0] == theirs[0]:
                    # Nobody ends an exchange before all have begun it. That bounds the offset
                    # of their clock to within the latency, and follows its drift.
                    low, high = before[1] - theirs[2], before[2] - theirs[1]
                    self._offsets[rank] = min(max(self._offsets[rank], low), high)
            if self._timeline is not None:
                self._timeline.cycle(sent)
            self._write(records)

    def _write(self, records: dict[int, list[tuple[Any, ...]]]) -> None:
        timeline = self._timeline
        if timeline is None:
            return
        ran = []
        for rank, of_rank in records.items():
            offset = self._offsets[rank]
            for kind, when, *rest in of_rank:
                if kind == _READY:
                    times = self._ready.setdefault((rest[0], rest[1]), {})
                    times.setdefault(rank, deque()).append((when + offset, rest[2]))
                elif kind == _RAN:
                    ran.append((when + offset, rest[0] + offset, *rest[1:]))
                elif kind == _WAIT:
                    timeline.wait(rank, rest[1], when + offset, rest[0] + offset)
                elif kind == _ACTIVITY:
                    timeline.activity(rank, rest[1], rest[2], when + offset, rest[0] + offset)
                else:
                    timeline.step(rank, rest[0], when + offset)
        for began, ended, set_id, name, number, via, kind, args in ran:
            ready = self._claim_ready((set_id, name), began, number)
            row = f"{name} (set {set_id})" if set_id else name
            via = via.upper().replace(" + ", "_").replace(" ", "_")
            timeline.collective(row, kind, via, ready, began, ended, args)
        try:
            timeline.flush()
        except OSError as error:  # a full disk must not end the training
            notice(f"The timeline {timeline.path!r} ends here: {error.strerror}.")
            self._end()

    def _claim_ready(self, key: tuple[int, str], began: float, number: int) -> dict[int, float]:
        """For what ran in cycle `number`. If the name was submitted again, that time stays."""
        ready, waiting = {}, self._ready.pop(key, {})
        for rank, times in waiting.items():
            while times and times[0][1] <= number:  # all but the last were cancelled or refused
                ready[rank] = min(times.popleft()[0], began)
        if later := {rank: times for rank, times in waiting.items() if times}:
            self._ready[key] = later
        return ready
