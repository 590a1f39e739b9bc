"""Runs the collectives of one process set: a cycle of negotiation, then whatever became ready.

One thread at a time makes progress. A caller that waits takes that role when it is free, so a
blocking call involves no other thread; the communicator's own progress thread has it the rest of
the time. A rank with nothing pending stays out of the cycles, since nothing can be ready without
it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np

from hvdp.control.messages import Loss
from hvdp.core.collectives import Gather, Join
from hvdp.core.executor import Execution, execute
from hvdp.core.negotiation import JOIN, SERVED, Negotiator, Response, WaitTracker, merge
from hvdp.core.request import NO_METADATA, Key, Metadata, Observer, Request, label
from hvdp.core.senders import Senders
from hvdp.core.serving import Collect, Parts
from hvdp.core.settings import Settings
from hvdp.errors import HorovodInternalError, MismatchError, PeerError
from hvdp.transport.base import SLICE_SECONDS, Transport
from hvdp.transport.scheduling import take_short_turns
from hvdp.transport.staged import DeviceState
from hvdp.transport.tree import Level

_LONGEST_NAP_SECONDS = 0.005
_CLOSE_SECONDS = 5.0
_LOOK_SECONDS = 0.05
_LONGEST_HOLD_SECONDS = 2.0


class RankState(NamedTuple):
    """What all communicators of one rank share."""

    settings: Settings
    waits: WaitTracker
    gpu: DeviceState
    abandon: Callable[[BaseException], None]
    """Tells the job that this rank has stopped in the middle of a collective."""
    note_loss: Callable[[Loss], None]


class QueueState(NamedTuple):
    cycles: int
    executing: bool
    pending: dict[Key, Request]


class Communicator:
    """Any thread may submit, wait, cancel and fail.

    `_lock` guards the queues, `failure` and `_progressing`. The thread named in `_progressing`
    owns the transport, the negotiator, `senders`, `cycles` and `executing`. No other lock is
    taken under `_lock`, and `transport.abort`, which runs under it, never blocks.
    """

    def __init__(
        self,
        set_id: int,
        ranks: Sequence[int],
        transport: Transport,
        levels: Sequence[Level],
        connect: Callable[[str], Transport],
        shared: RankState,
    ) -> None:
        """`connect(name)` is a collective over `ranks` that opens one more transport."""
        self.transport, self._levels = transport, levels
        self._links = {transport, *(level.transport for level in levels)}
        self.set_id, self.ranks = set_id, list(ranks)
        self.rank, self.size = self.transport.rank, self.transport.size
        self.global_rank = self.ranks[self.rank]
        self.settings, self.waits, self.gpu, self._abandon, self._note_loss = shared
        self.observer: Observer | None = None
        self.cycles = 0
        """Cycles that this rank has seen through, the work that they released included."""
        self.executing = False
        self.failure: str | None = None
        self.forked = False
        """Whether this is the copy in a forked child, which shares its parent's connections."""
        self._negotiator = Negotiator(self.ranks, self.rank, self.settings.cache_capacity)
        self.senders, self.parts = Senders(self, connect), Parts(self.waits)
        self._pending: dict[Key, Request] = {}
        self._unsent: list[Request] = []
        self._cancellations: list[Request] = []
        self._unnamed: dict[str, int] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._work_arrived = threading.Condition(self._lock)
        self._sleepers = 0
        self._progressing: int | None = None
        self._thread: threading.Thread | None = None
        self._holding: tuple[float, float, float] | None = None
        self._quiet_since: float | None = None
        self._last_cycle: tuple[int, str, int | None] | None = None
        self._closing, self._spinning = False, True
        self.transport.call_when_slow(self.waits.tick)

    def observe(self, observer: Observer | None) -> None:
        self.observer = observer

    def after_fork(self) -> None:
        self.forked = True

    def refuse_forked_child(self) -> None:
        if self.forked:
            raise HorovodInternalError(
                "A collective was called in a forked child, such as a DataLoader worker. "
                "Only the process that called init() can communicate."
            )

    def submit(self, request: Request, name: str, unnamed: bool = False, wake: bool = True) -> None:
        """Queue `request`. A caller that will wait at once passes `wake=False`."""
        if self.forked:
            self.refuse_forked_child()
        if threading.get_ident() not in self.waits.submitters:
            self.waits.submitting()
        with self._lock:
            if self.failure is not None:
                self._report_loss(name)
                raise PeerError(self.failure)
            number = -1
            if unnamed:
                number = self._unnamed[name] = self._unnamed.get(name, 0) + 1
            key = (name, number)
            request.attach(self, key)
            if key in self._pending:
                raise ValueError(
                    f"{label(key)!r} is already in flight on rank {self.global_rank}. "
                    "Wait for it first, or give this collective another name."
                )
            self._pending[key] = request
            self._unsent.append(request)
            if self.observer:
                self.observer.submitted(request)
            if self._sleepers:
                self._changed.notify_all()
            if wake and not (request.deferred and self._holding):
                self._wake_thread()

    def cancel(self, request: Request) -> None:
        """Take `request` back unless it matches first. Either way it still has to be awaited."""
        with self._lock:
            if not request.done and request not in self._cancellations:
                self._cancellations.append(request)
                self._changed.notify_all()

    def wait(self, request: Request) -> Any:
        """The result of `request`, or its error."""
        if not request.done:
            self.block(request)
        if request.error is not None:
            raise request.error
        return request.result

    def block(
        self,
        request: Request,
        cancellable: Sequence[Request] = (),
        is_cancelled_first: bool = False,
    ) -> None:
        """Return when `request` is done, successfully or not.

        If all ranks turn out to be waiting for different things, `cancellable` are cancelled.
        """
        if self.forked:
            self.refuse_forked_child()
        self.waits.begin(request, cancellable, is_cancelled_first)
        try:
            if self._take_over_progress(request):
                self._progress(request)
        finally:
            wait = self.waits.end()
        if self.parts.orphans and wait:
            self.parts.met(request.key)
        if wait and self.observer:
            self.observer.waited(request, monotonic() - wait.since)

    def gather(self, name: str, value: Any) -> dict[int, Any]:
        """The members' small plain values by global rank, without those in `join()`."""
        request = Gather(value)
        self.submit(request, name, wake=False)
        values = zip(self.ranks, self.wait(request), strict=True)
        return {rank: each for rank, each in values if each is not None}

    def offer_for_now(self, name: str, part: object) -> None:
        """Offer `part` until the ranks next meet. It takes no lock, so a finalizer may call it."""
        self.parts.offers[name], self.parts.orphans[name] = lambda: part, set(self._pending)

    def wake(self) -> None:
        """Have the progress thread look whether it should take part in cycles."""
        with self._lock:
            self._wake_thread()

    def snapshot(self) -> QueueState:
        with self._lock:
            return QueueState(self.cycles, self.executing, dict(self._pending))

    def _take_over_progress(self, request: Request) -> bool:
        """Sleep while another thread makes progress. False if that has completed `request`."""
        me = threading.get_ident()
        with self._lock:
            while self._progressing is not None and not request.done:
                if self._progressing == me:
                    raise HorovodInternalError(
                        f"{label(request.key)!r} was awaited inside another collective, as from "
                        "a signal handler. Set a flag there, and communicate in the main loop."
                    )
                self._set_spinning(True)
                self._sleep(SLICE_SECONDS)
                self._lock.release()
                try:
                    self.waits.tick()
                finally:
                    self._lock.acquire()
            if request.done:
                return False
            self._progressing, self._holding = me, None
            return True

    def _set_spinning(self, spin_wait: bool) -> None:
        if spin_wait != self._spinning:
            self._spinning = spin_wait
            for link in self._links:
                link.set_spinning(spin_wait)

    def _sleep(self, seconds: float) -> None:
        self._sleepers += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._sleepers -= 1

    def _has_work(self) -> bool:
        return self.failure is None and (bool(self._pending) or self.waits.is_long())

    def _wake_thread(self) -> None:
        if self._progressing is not None:
            return
        if self._thread is None:
            name = f"hvdp-set-{self.set_id}"
            self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
            self._thread.start()
        self._work_arrived.notify()

    def _serve(self) -> None:
        if self.transport.overlaps:
            take_short_turns()
        while True:
            with self._lock:
                while self._progressing is not None or not self._has_work() or self._hold_back():
                    if self.failure is not None:
                        return
                    self._work_arrived.wait(_LOOK_SECONDS if self._holding else None)
                    if not self._pending or self._progressing is not None:
                        self._holding = None
                self._holding = None
                self._progressing = threading.get_ident()
            self._progress(None)

    def _hold_back(self) -> bool:
        """Whether all that is pending can wait for an idle core, and the process is computing."""
        if not self._pending or not all(request.deferred for request in self._pending.values()):
            return False
        now, used = monotonic(), process_time()
        first, looked, used_before = self._holding or (now, now, used)
        if now - looked < _LOOK_SECONDS / 2:
            self._holding = (first, looked, used_before)
            return True
        self._holding = (first, now, used)
        return used - used_before > (now - looked) / 4 and now - first < _LONGEST_HOLD_SECONDS

    def _progress(self, until: Request | None) -> None:
        self._set_spinning(until is not None)
        try:
            if (
                until is not None
                and until.fits_in_negotiation_message
                and self.transport.processor_bound
            ):
                self._try_shortcut(until)
            while self._has_work() if until is None else not until.done:
                self._cycle()
            if self._last_cycle is not None and self.cycles >= self._last_cycle[0]:
                # The rank that left during this cycle may be waiting for this one to release NCCL.
                self.fail(self._last_cycle[1])
        except PeerError as error:
            self.fail(str(error))
        except BaseException as error:
            # Peers are in the middle of a collective that this rank will not finish.
            self.abandon(error)
            if until is not None:
                raise
        finally:
            with self._lock:
                self._progressing = None
                if self.failure is not None:
                    self._fail_pending()
                elif self._pending:
                    self._wake_thread()
                if self._sleepers:
                    self._changed.notify_all()

    def _try_shortcut(self, request: Request) -> None:
        """Only shared memory is so quick that this matters, and that a vain try costs little."""
        if self._unsent != [request] or self._last_cycle or self._cancellations or self.observer:
            return
        if (metadata := self._negotiator.shortcut(self.transport, request)) is None:
            return
        with np.errstate(all="ignore"):
            result = request.run(self.transport, metadata)  # type: ignore[arg-type]
        self.cycles, self._quiet_since = self.cycles + 1, None
        with self._lock:
            del self._unsent[0], self._pending[request.key]
            if request in self._cancellations:
                self._cancellations.remove(request)
            request.mark_done(result, None)

    def _cycle(self) -> None:
        with self._lock:
            if self._quiet_since is not None and not (self._unsent or self._cancellations):
                # Every rank waits for something else, and only a new submission can help.
                self._sleep(min((monotonic() - self._quiet_since) / 4, _LONGEST_NAP_SECONDS))
            if self._last_cycle is not None and self.cycles >= self._last_cycle[0]:
                raise PeerError(self._last_cycle[1])
            if self.failure is not None:
                raise PeerError(self.failure)
            new, self._unsent = self._unsent, []
            cancelled, self._cancellations = self._cancellations, []
        observer = self.observer
        trace, sent = (observer.outgoing(self), perf_counter()) if observer else (None, 0.0)
        status = self.waits.status(self.set_id)
        message, counts = self._negotiator.compose(new, cancelled, status, trace)
        outcome = self._negotiator.apply(merge(self._levels, self.size, message, counts))
        if observer:
            observer.incoming(self, sent, Metadata(outcome.traces, self.size))
        for key, absent in outcome.cancelled.items():
            request = self._pending[key]
            request.mark_cancelled(absent)
            self._complete(Execution(request, NO_METADATA))
        if outcome.news:
            self._quiet_since, self.executing = None, True
            self._execute(outcome.responses)
            self.executing = False
        else:
            self._quiet_since = self._quiet_since or monotonic()
            self.waits.quiet_cycle(self, outcome.blocked, self._quiet_since)
        self.cycles += 1

    def _execute(self, responses: list[Response]) -> None:
        joining = [responses.pop()] if responses and responses[-1].key == JOIN else None
        execute(self.transport, self._match(responses), self._complete)
        if joining:  # last, since nothing may be left running once join() returns
            with self._lock:
                self._unnamed.clear()  # the ranks have made different numbers of calls
            execute(self.transport, self._match(joining), self._complete)

    def _match(self, responses: list[Response]) -> Iterator[Execution]:
        """Pair each response with this rank's request or, if the rank has joined, a shadow.

        One at a time, so that a shadow's memory is free again before the next is made.
        """
        mine = self._pending
        if JOIN in mine:  # such a rank may have queued a request of the same name meanwhile
            with self._lock:
                mine = {key: each for key, each in mine.items() if each not in self._unsent}
        for key, signature, metadata, error in responses:
            request = mine.get(key)
            if error is not None:
                if request is not None:
                    self._complete(Execution(request, NO_METADATA, error=MismatchError(error)))
                continue
            if signature[0] == SERVED and not metadata[self.rank]:
                request = Collect(self.parts, asks=False)
                request.attach(self, key)
            elif request is None:
                join = self._pending[JOIN]
                assert isinstance(join, Join)
                request = join.shadow_for(key, signature)
                request.attach(self, key)
            yield Execution(request, metadata)

    def _complete(self, execution: Execution) -> None:
        request = execution.request
        if self.observer and execution.ended and execution.error is None:
            self.observer.ran(request, execution.began, execution.ended)
        with self._lock:
            if self._pending.get(request.key) is request:
                del self._pending[request.key]
                if request in self._cancellations:
                    self._cancellations.remove(request)
            request.mark_done(execution.result, execution.error)
            if self._sleepers:
                self._changed.notify_all()

    def peer_left(self, cycles: int, reason: str, rank: int | None) -> None:
        """A member left after so many cycles, so those can finish and no later one can."""
        with self._lock:
            if self._last_cycle is None or cycles < self._last_cycle[0]:
                self._last_cycle = (cycles, reason, rank)
        if self.cycles >= cycles:
            self.fail(reason)

    def abandon(self, error: BaseException) -> None:
        """This rank stopped in the middle of a collective, so its peers must not wait for it."""
        self._abandon(error)

    def fail(self, reason: str) -> None:
        """Fail every pending and later request."""
        with self._lock:
            if self.failure is None:
                self.failure = reason
            self.transport.abort(self.failure)
            # A thread in progress may be writing into a request's arrays, and fails them later.
            if self._progressing is None:
                self._fail_pending()
            self._changed.notify_all()
            self._work_arrived.notify()

    def _fail_pending(self) -> None:
        for key, request in self._pending.items():
            self._report_loss(label(key))
            request.mark_done(None, PeerError(f"{label(key)!r} cannot finish. {self.failure}"))
        self._pending.clear()
        self._unsent.clear()

    def _report_loss(self, name: str) -> None:
        if not self._closing:
            self._note_loss(Loss(self._last_cycle[2] if self._last_cycle else None, name))

    def close(self, reason: str) -> None:
        self._closing = True
        self.fail(reason)
        with self._lock:
            deadline = monotonic() + _CLOSE_SECONDS
            while self._progressing not in (None, threading.get_ident()) and monotonic() < deadline:
                self._sleep(SLICE_SECONDS)
            idle = self._progressing is None
        self.parts.offers.clear()
        if idle:
            self.senders.close()
            self.transport.close()
            if self._thread is not None:
                self._thread.join()
