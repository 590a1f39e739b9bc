"""Tracks whether a rank's training thread is blocked, so that a soft wait can give way.

`backward()` waits softly for its gradients: if every other rank is itself blocked on something
else, the requests are withdrawn and `step()` makes up for them. Ranks tell each other their
status in every round of negotiation.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from hvdp.core.request import Request

if TYPE_CHECKING:
    from hvdp.core.engine import Engine
    from hvdp.core.lane import Lane

_LONG_SECONDS = 0.1
_STABLE_SECONDS = 0.5

Status = tuple[int, int, bool] | None
"""The process set that a rank is blocked in, the number of that wait, and its `yields_first`."""


class Wait(NamedTuple):
    request: Request
    soft: Sequence[Request]
    """What to withdraw if no rank can move."""
    number: int
    since: float
    yields_first: bool
    """Whether it is withdrawn while the other ranks' soft waits go on."""


class Blockage:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.trainer = threading.get_ident()
        """The thread whose waits count; another one may block while this one is on its way."""
        self.waits: dict[int, Wait] = {}
        """What each thread is waiting for."""
        self.submitters: set[int] = set()
        """The threads that have ever submitted a request."""
        self.native_ids: dict[int, int] = {}
        """The kernel's numbers for the threads that have had a slow wait."""
        self._count = 0
        self._seen: tuple[Sequence[Status], float] = ((), 0.0)

    def wait(
        self, request: Request, soft: Sequence[Request] = (), yields_first: bool = False
    ) -> None:
        thread = threading.get_ident()
        self._count += 1
        wait = self.waits[thread] = Wait(request, soft, self._count, monotonic(), yields_first)
        try:
            request.lane.wait(request)
        finally:
            self.waits.pop(thread, None)
        if self._engine.tracer and thread == self.trainer:
            self._engine.tracer.waited(request, monotonic() - wait.since)

    @contextmanager
    def as_trainer(self) -> Iterator[None]:
        """Inside, this thread's waits count, since the training thread is waiting for it."""
        trainer, self.trainer = self.trainer, threading.get_ident()
        try:
            yield
        finally:
            self.trainer = trainer

    def status(self) -> Status:
        wait = self.waits.get(self.trainer)
        if wait is None or wait.request.done:
            return None
        lane = wait.request.lane
        if lane.executing:
            return None
        return lane.set_id, wait.number, wait.yields_first

    def is_long(self) -> bool:
        """Whether to take part in every set's rounds, just to say that this rank is blocked."""
        wait = self.waits.get(self.trainer)
        return wait is not None and monotonic() - wait.since > _LONG_SECONDS

    def tick(self) -> None:
        self.native_ids[threading.get_ident()] = threading.get_native_id()
        lanes = list(self._engine.lanes.values())
        if len(lanes) > 1 and self.is_long():
            for lane in lanes:
                lane.rouse()

    def quiet_round(self, lane: Lane, statuses: Sequence[Status]) -> None:
        """Called after a round in which no rank had anything new."""
        self.tick()
        stuck = all(status is not None and status[0] == lane.set_id for status in statuses)
        if not stuck and lane.set_id == 0:
            # Waits in other sets may be about to end, so they must be seen to last.
            if None in statuses or statuses != self._seen[0]:
                self._seen = (statuses, monotonic())
            stuck = monotonic() - self._seen[1] > _STABLE_SECONDS
        wait = self.waits.get(self.trainer)
        mine = statuses[lane.rank]
        if not stuck or wait is None or mine is None or mine[1] != wait.number:
            return
        if wait.yields_first or not any(status and status[2] for status in statuses):
            for request in wait.soft:
                senders = request.lane.negotiator.table.get(request.key, ())
                request.absent = [r for at, r in enumerate(request.lane.ranks) if at not in senders]
                request.lane.withdraw(request)
