"""Tracks what a rank's threads wait for, so that a cancellable wait can give way.

`backward()` waits for its gradients in that way: if every other rank is itself blocked on something
else, the requests are cancelled and `step()` makes up for them. Ranks tell each other their
status in every cycle of negotiation.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from hvdp.core.request import Context, Request

_LONG_SECONDS = 0.1
_STABLE_SECONDS = 0.5

Status = tuple[int, bool, bool] | None
"""The process set that a rank is blocked in, whether its last message told of the same wait, and
that wait's `yields_first`. It has nothing of the rank's own, so that equal messages can merge."""


@dataclass(slots=True)
class Wait:
    request: Request
    cancellable: Sequence[Request]
    """What to cancel if no rank can move."""
    number: int
    since: float
    yields_first: bool
    """Whether it is cancelled while the other ranks' cancellable waits go on."""


class WaitTracker:
    """One serves all communicators of a rank.

    It has no lock. Each thread writes only its own entries, each in one operation that the GIL
    makes atomic, and a reader that sees an old entry merely acts one cycle later.
    """

    def __init__(self, wake_all: Callable[[], None]) -> None:
        """`wake_all` makes every communicator take part in cycles, to say that this rank waits."""
        self.training_thread = threading.get_ident()
        """The thread whose waits count; another one may block while this one is on its way."""
        self.by_thread: dict[int, Wait] = {}
        self.submitters: set[int] = set()
        """The threads that have ever submitted a request."""
        self.native_ids: dict[int, int] = {}
        """The kernel's numbers for the threads that have had a slow wait."""
        self._wake_all = wake_all
        self._count = 0
        self._told: dict[int, int] = {}
        """For each process set, the number of the wait in this rank's last message, or 0."""
        self._changed = 0.0
        """When some rank's wait was last seen to change."""

    def submitting(self) -> None:
        self.submitters.add(threading.get_ident())

    def begin(self, request: Request, cancellable: Sequence[Request], yields_first: bool) -> None:
        self._count += 1
        wait = Wait(request, cancellable, self._count, monotonic(), yields_first)
        self.by_thread[threading.get_ident()] = wait

    def end(self) -> Wait | None:
        """Returns the wait if it held up the training."""
        thread = threading.get_ident()
        wait = self.by_thread.pop(thread, None)
        return wait if thread == self.training_thread else None

    def train_on_this_thread(self) -> None:
        self.training_thread = threading.get_ident()

    @contextmanager
    def as_training_thread(self) -> Iterator[None]:
        """Inside, this thread's waits count, since the training thread is waiting for it."""
        before, self.training_thread = self.training_thread, threading.get_ident()
        try:
            yield
        finally:
            self.training_thread = before

    def status(self, set_id: int) -> Status:
        """For the next message in this process set."""
        wait = self.by_thread.get(self.training_thread)
        if wait is None or wait.request.done or wait.request.comm.executing:
            self._told[set_id] = 0
            return None
        told, self._told[set_id] = self._told.get(set_id), wait.number
        return wait.request.comm.set_id, told == wait.number, wait.yields_first

    def is_long(self) -> bool:
        """Whether to take part in every set's cycles, just to say that this rank is blocked."""
        wait = self.by_thread.get(self.training_thread)
        return wait is not None and monotonic() - wait.since > _LONG_SECONDS

    def tick(self) -> None:
        """Called now and then by a thread that has been waiting for a while."""
        self.native_ids[threading.get_ident()] = threading.get_native_id()
        if self.is_long():
            self._wake_all()

    def quiet_cycle(self, comm: Context, statuses: Sequence[Status], since: float) -> None:
        """Called after a cycle in which no rank had anything new, as has been so `since` then."""
        self.tick()
        stuck = all(status is not None and status[0] == comm.set_id for status in statuses)
        if not stuck and comm.set_id == 0:
            # Waits in other sets may be about to end, so they must be seen to last.
            if not all(status and status[1] for status in statuses):
                self._changed = monotonic()
            stuck = monotonic() - max(self._changed, since) > _STABLE_SECONDS
        wait = self.by_thread.get(self.training_thread)
        if not stuck or wait is None or wait.number != self._told[comm.set_id]:
            return
        if wait.yields_first or not any(status and status[2] for status in statuses):
            for request in wait.cancellable:
                request.comm.cancel(request)
