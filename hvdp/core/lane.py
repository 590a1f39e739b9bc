"""Runs the collectives of one process set: rounds of negotiation, then whatever became ready.

One thread at a time drives the rounds. A caller that waits takes that role when it is free, so a
blocking call involves no other thread; the lane's own thread drives the rest of the time. A rank
with nothing pending stays out of the rounds, since nothing can be ready without it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from time import monotonic, process_time
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdp.core.channels import Channels
from hvdp.core.negotiation import JOIN, Negotiator, Verdict
from hvdp.core.request import KINDS, Key, Request, label
from hvdp.core.tracer import clock
from hvdp.errors import HorovodInternalError, MismatchError, PeerError
from hvdp.transport.base import SLICE_SECONDS, Transport
from hvdp.transport.scheduling import take_short_turns

if TYPE_CHECKING:
    from hvdp.core.engine import Engine

_LONGEST_NAP_SECONDS = 0.005
_CLOSE_SECONDS = 5.0
_LOOK_SECONDS = 0.05
_LONGEST_HOLD_SECONDS = 2.0


class Lane:
    def __init__(
        self, engine: Engine, set_id: int, ranks: Sequence[int], connect: Callable[[str], Transport]
    ) -> None:
        """`connect(name)` is a collective over `ranks` that opens one more transport."""
        transport = connect("main")
        self.engine = engine
        self.set_id = set_id
        self.ranks = list(ranks)
        self.rank = transport.rank
        self.size = transport.size
        self.transport = transport
        self.pending: dict[Key, Request] = {}
        self.rounds = 0
        """Rounds that this rank has seen through, the work that they released included."""
        self.executing = False
        self.failure: str | None = None
        self.forked = False
        """Whether this is the copy in a forked child, which shares its parent's connections."""
        self.negotiator = Negotiator(self.ranks, self.rank, engine.settings.cache_capacity)
        self._channels = Channels(self, connect, self._notify)
        self._unsent: list[Request] = []
        self._withdrawals: list[Key] = []
        self._unnamed: dict[str, int] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._wake = threading.Condition(self._lock)
        self._sleepers = 0
        self._began = 0.0
        self._driver: int | None = None
        self._thread: threading.Thread | None = None
        self._holding: tuple[float, float, float] | None = None
        self._quiet_since: float | None = None
        self._last_round: tuple[int, str] | None = None
        self._submitters = engine.blockage.submitters
        transport.on_slow = engine.blockage.tick

    def refuse_forked_child(self) -> None:
        if self.forked:
            raise HorovodInternalError(
                "A collective was called in a forked child, such as a DataLoader worker. "
                "Only the process that called init() can communicate."
            )

    def submit(self, request: Request, name: str, unnamed: bool = False, wake: bool = True) -> None:
        """Queue `request`. A caller that will wait at once passes `wake=False`."""
        self.refuse_forked_child()
        request.lane = self
        self._submitters.add(threading.get_ident())
        with self._lock:
            if self.failure is not None:
                raise PeerError(self.failure)
            number = -1
            if unnamed:
                number = self._unnamed[name] = self._unnamed.get(name, 0) + 1
            key = request.key = (name, number)
            if key in self.pending:
                raise ValueError(
                    f"{label(key)!r} is already in flight on rank {self.engine.job.rank}. "
                    "Wait for it first, or give this collective another name."
                )
            self.pending[key] = request
            self._unsent.append(request)
            if self.engine.tracer:
                self.engine.tracer.submitted(request)
            if self._sleepers:
                self._changed.notify_all()
            if wake and not (request.patient and self._holding):
                self._wake_thread()

    def withdraw(self, request: Request) -> None:
        """Take `request` back unless it matches first. Either way it still has to be awaited."""
        with self._lock:
            if not request.done and request.key not in self._withdrawals:
                self._withdrawals.append(request.key)
                self._changed.notify_all()

    def wait(self, request: Request) -> None:
        """Return when `request` is done, successfully or not."""
        self.refuse_forked_child()
        me = threading.get_ident()
        with self._lock:
            while self._driver is not None and not request.done:
                if self._driver == me:
                    raise HorovodInternalError(
                        f"{label(request.key)!r} was awaited inside another collective, as from "
                        "a signal handler. Set a flag there, and communicate in the main loop."
                    )
                self.transport.urgent = True
                self._sleep(SLICE_SECONDS)
                self._lock.release()
                try:
                    self.engine.blockage.tick()
                finally:
                    self._lock.acquire()
            if request.done:
                return
            self._driver, self._holding = me, None
        self._drive(request)

    def rouse(self) -> None:
        """Have the lane's thread look whether it should take part in rounds."""
        with self._lock:
            self._wake_thread()

    def reset_unnamed(self) -> None:
        with self._lock:
            self._unnamed.clear()

    def _sleep(self, seconds: float) -> None:
        self._sleepers += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._sleepers -= 1

    def _notify(self) -> None:
        with self._lock:
            self._changed.notify_all()

    def _has_work(self) -> bool:
        return self.failure is None and (bool(self.pending) or self.engine.blockage.is_long())

    def _wake_thread(self) -> None:
        if self._driver is not None:
            return
        if self._thread is None:
            name = f"hvdp-set-{self.set_id}"
            self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
            self._thread.start()
        self._wake.notify()

    def _serve(self) -> None:
        if self.transport.wants_channels:
            take_short_turns()
        while True:
            with self._lock:
                while self._driver is not None or not self._has_work() or self._hold_back():
                    if self.failure is not None:
                        return
                    self._wake.wait(_LOOK_SECONDS if self._holding else None)
                    if not self.pending or self._driver is not None:
                        self._holding = None
                self._holding = None
                self._driver = threading.get_ident()
            self._drive(None)

    def _hold_back(self) -> bool:
        """Whether all that is pending can wait for an idle core, and the process is computing."""
        if not all(request.patient for request in self.pending.values()) or not self.pending:
            return False
        now, used = monotonic(), process_time()
        first, looked, used_before = self._holding or (now, now, used)
        if now - looked < _LOOK_SECONDS / 2:
            self._holding = (first, looked, used_before)
            return True
        self._holding = (first, now, used)
        return used - used_before > (now - looked) / 4 and now - first < _LONGEST_HOLD_SECONDS

    def _drive(self, until: Request | None) -> None:
        self.transport.urgent = until is not None
        try:
            while self._has_work() if until is None else not until.done:
                while self._round():
                    pass
        except PeerError as error:
            self.fail(str(error))
        except BaseException as error:
            # Peers are in the middle of a collective that this rank will not finish.
            self.engine.abandon(error)
            if until is not None:
                raise
        finally:
            if self._channels.transfers:
                self._channels.close()  # the lane has failed, but they may still be writing
            with self._lock:
                self._driver = None
                if self.failure is not None:
                    self._fail_pending()
                elif self.pending:
                    self._wake_thread()
                if self._sleepers:
                    self._changed.notify_all()

    def _round(self) -> bool:
        """Returns whether transfers are under way. Then all ranks go on to another round."""
        blockage = self.engine.blockage
        with self._lock:
            if self._quiet_since is not None and not (self._unsent or self._withdrawals):
                # Every rank waits for something else, and only a new submission can help.
                self._sleep(min((monotonic() - self._quiet_since) / 4, _LONGEST_NAP_SECONDS))
            if self._last_round is not None and self.rounds >= self._last_round[0]:
                raise PeerError(self._last_round[1])
            if self.failure is not None:
                raise PeerError(self.failure)
            new, self._unsent = self._unsent, []
            withdrawals, self._withdrawals = self._withdrawals, []
        tracer = self.engine.tracer
        trace, sent = (tracer.outgoing(self), clock()) if tracer else (None, 0.0)
        message = self.negotiator.compose(new, withdrawals, blockage.status(), trace)
        messages = self.transport.exchange(message)
        verdicts, withdrawn, news, blocked, traces = self.negotiator.apply(messages)
        if tracer:
            tracer.incoming(self, sent, traces)
        for key in withdrawn:
            self.pending[key].withdrawn = True
            self._complete(self.pending[key])
        unfinished = False
        if news or self.executing:
            self._quiet_since = None
            self.executing = True
            transfers = self._channels.transfers
            before = len(transfers)
            with np.errstate(all="ignore"):  # an overflow is the user's result, not our warning
                self._execute(verdicts)
            if verdicts and len(transfers) == before + len(verdicts):
                unfinished = True
                self._await_channels(ahead=True)
            elif transfers:
                self._complete_transfers()
            self.executing = unfinished
        else:
            self._quiet_since = self._quiet_since or monotonic()
            blockage.quiet_round(self, blocked)
        self.rounds += 1
        return unfinished

    def _await_channels(self, ahead: bool = False) -> None:
        """Wait until they are idle or, with `ahead`, until this rank has more to negotiate."""
        while True:
            with self._lock:
                if self.failure is not None:
                    raise PeerError(self.failure)
                if self._channels.are_idle() or (ahead and self._has_more_than_transfers()):
                    return
                self._sleep(SLICE_SECONDS)
            self.engine.blockage.tick()

    def _has_more_than_transfers(self) -> bool:
        started = {transfer.request for transfer in self._channels.transfers}
        return not started.issuperset(self.pending.values())

    def _complete_transfers(self) -> None:
        """Not as each ends: a rank that had its results could leave, and it still owes a round."""
        self._await_channels()
        transfers = self._channels.transfers
        for transfer in transfers:
            span = (transfer.began, transfer.ended)
            self._complete(transfer.request, transfer.result, transfer.error, span)
        transfers.clear()

    def _execute(self, verdicts: list[Verdict]) -> None:
        fused: dict[Hashable, list[Request]] = {}
        # A joined rank may have queued a request of the same name since the round began.
        with self._lock:
            mine = {key: self.pending.get(key) for key, *_ in verdicts}
            for unsent in self._unsent:
                mine[unsent.key] = None
        for key, signature, notes, error in verdicts:
            request = mine[key]
            if error is not None:
                if request is not None:
                    self._complete(request, error=MismatchError(error))
                continue
            if request is None:
                request = KINDS[signature[0]].stand_in(self, key, signature)
                request.lane, request.key = self, key
            if key == JOIN:
                self._run_fused(fused)  # nothing may be left running once join() returns
                self._complete_transfers()
            if self.transport.wants_channels and request.is_followed(notes):
                self._channels.start(request, notes)
                continue
            if request.fusion is not None:
                fused.setdefault(request.fusion, []).append(request)
                continue
            try:
                self._began = clock() if self.engine.tracer else 0.0
                self._complete(request, request.run(self.transport, notes))
            except MismatchError as problem:
                self._complete(request, error=problem)
        if fused:
            self._run_fused(fused)

    def _run_fused(self, fused: dict[Hashable, list[Request]]) -> None:
        for requests in fused.values():
            self._began = clock() if self.engine.tracer else 0.0
            results = requests[0].run_fused(self.transport, requests)
            for request, result in zip(requests, results, strict=True):
                self._complete(request, result)
        fused.clear()

    def _complete(
        self,
        request: Request,
        result: Any = None,
        error: BaseException | None = None,
        span: tuple[float, float] | None = None,
    ) -> None:
        if self.engine.tracer and error is None and not request.withdrawn:
            self.engine.tracer.ran(request, *span or (self._began, clock()))
        with self._lock:
            if self.pending.get(request.key) is request:
                del self.pending[request.key]
                if request.key in self._withdrawals:
                    self._withdrawals.remove(request.key)
            request.result, request.error, request.done = result, error, True
            if self._sleepers:
                self._changed.notify_all()

    def peer_left(self, rounds: int, reason: str) -> None:
        """A member left after `rounds` rounds, so those can finish and no later one can."""
        with self._lock:
            if self._last_round is None or rounds < self._last_round[0]:
                self._last_round = (rounds, reason)
        if self.rounds >= rounds:
            self.fail(reason)

    def fail(self, reason: str) -> None:
        """Fail every pending and later request. Any thread may call this."""
        with self._lock:
            if self.failure is None:
                self.failure = reason
            self.transport.abort(self.failure)
            # A driver may be writing into a request's arrays; it fails them when it stops.
            if self._driver is None:
                self._fail_pending()
            self._changed.notify_all()
            self._wake.notify()

    def _fail_pending(self) -> None:
        for key, request in self.pending.items():
            request.error = PeerError(f"{label(key)!r} cannot finish. {self.failure}")
            request.done = True
        self.pending.clear()
        self._unsent.clear()

    def close(self, reason: str) -> None:
        self.fail(reason)
        with self._lock:
            deadline = monotonic() + _CLOSE_SECONDS
            while self._driver not in (None, threading.get_ident()) and monotonic() < deadline:
                self._sleep(SLICE_SECONDS)
            idle = self._driver is None
        if idle:
            self._channels.close()
            self.transport.close()
            if self._thread is not None:
                self._thread.join()
