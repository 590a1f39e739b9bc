"""One rank's engine: its lanes, and what happens to them when ranks come and go."""

from __future__ import annotations

import gc
import json
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from hvdp.core.blockage import Blockage
from hvdp.core.collectives import Gather, Join
from hvdp.core.lane import Lane
from hvdp.core.mismatch import who_sent
from hvdp.core.request import Request
from hvdp.core.sampler import Sampler
from hvdp.core.settings import Settings, has_spare_core
from hvdp.core.tracer import Tracer
from hvdp.errors import HorovodInternalError, PeerError
from hvdp.log import log
from hvdp.transport.connect import connect
from hvdp.transport.store import Membership


class Job(Membership, Protocol):
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

    def on_leave(self, callback: Callable[[int], None]) -> None: ...

    def report_waits(self, sample: Callable[[], dict[str, Any] | None]) -> None: ...

    def close(self) -> None: ...


class Engine:
    """Constructing one is a collective over the job."""

    def __init__(self, job: Job, settings: Settings | None = None) -> None:
        self.job = job
        self.settings = settings or Settings()
        self.blockage = Blockage(self)
        self.tracer: Tracer | None = None
        self.lanes: dict[int, Lane] = {}
        """By process set, for the sets that this rank is in."""
        self.sets: dict[int, list[int]] = {}
        """The ranks of every process set."""
        self.crowded = not has_spare_core(job.local_size)
        self.stood_in = False
        """Whether a joined rank has stood in for gradients since the last join ended."""
        self.uneven_joins = 0
        self.broadcast_to_come = False
        """Set by a callback that will make the ranks' weights equal after some batches."""
        self.in_elastic_run = False
        """Whether the script's top, which every rank of an elastic job has run, is over."""
        self.exchanges: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The gradient exchanges in use, by name."""
        self.exchange_names: set[tuple[int | None, str]] = set()
        self._lane_keys: dict[int, str] = {}
        self._opened = 0
        self._failure: str | None = None
        self._left: dict[int, dict[str, Any]] = {}
        self._goodbye_lock = threading.Lock()
        self._said_goodbye = False
        job.on_failure(self.fail)
        job.on_leave(self._on_leave)
        job.report_waits(Sampler(self))
        try:
            self._open_set(0, list(range(job.size)))
            for variable, value in self.settings.shared().items():
                self.require_equal(variable, value)
            if self.settings.timeline:
                self.tracer = Tracer(self)
                self.tracer.open()
        except BaseException:
            self.close()
            raise
        log("INFO", f"Rank {job.rank} of {job.size} uses: {self.lanes[0].transport.name}.")

    @property
    def bucket_bytes(self) -> int:
        is_local = self.lanes[0].transport.processor_bound
        return (is_local and self.settings.local_bucket_bytes) or self.settings.bucket_bytes

    def wait(self, request: Request) -> Any:
        """The result of `request`, or its error."""
        if not request.done:
            self.blockage.wait(request)
        if request.error is not None:
            raise request.error
        return request.result

    def gather(self, name: str, value: Any, set_id: int = 0) -> list[Any]:
        """Every member's `value`, which is small and made of plain values. All members call."""
        request = Gather(value)
        self.lanes[set_id].submit(request, name, wake=False)
        return list(self.wait(request))

    def require_equal(self, what: str, value: Any) -> None:
        values = self.gather(f"agree.{what}", value)
        if any(other != values[0] for other in values):
            sent = who_sent(dict(enumerate(values)))
            raise ValueError(f"{what} must be the same on all ranks: {sent}.")

    def join(self) -> int:
        """Serve the others' reductions until all ranks have called this. Returns the last."""
        if self._join_refusal():
            gc.collect()  # an optimizer that was dropped has no say
            if refusal := self._join_refusal():
                raise HorovodInternalError(refusal)
        request = Join(self._all_joined)
        self.lanes[0].submit(request, "join", wake=False)
        return int(self.wait(request))

    def _join_refusal(self) -> str:
        return max((exchange.refuses_join for exchange in self.exchanges.values()), default="")

    def _all_joined(self) -> None:
        # The ranks have made different numbers of calls, so everything that counts starts anew.
        self.uneven_joins += self.stood_in
        self.stood_in = False
        self.lanes[0].reset_unnamed()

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
        if set_id in self.lanes:
            self.lanes.pop(set_id).close(f"Process set {set_id} was removed.")

    def _open_set(self, set_id: int, ranks: list[int]) -> None:
        self._opened += 1
        self.sets[set_id] = ranks
        if self.job.rank not in ranks:
            return
        key = self._lane_keys[set_id] = f"set/{self._opened}"
        lane = self.lanes[set_id] = Lane(
            self, set_id, ranks, lambda name: connect(self.job, ranks, f"{key}/{name}")
        )
        if self._failure is not None:
            lane.fail(self._failure)
        for rank in list(self._left):
            self._apply_goodbye(rank)

    def fail(self, reason: str) -> None:
        """Fail every pending and later collective. Any thread may call this."""
        self._failure = self._failure or reason
        for lane in list(self.lanes.values()):
            lane.fail(self._failure)

    def abandon(self, error: BaseException) -> None:
        """This rank stopped in the middle of a collective, so its peers must not wait for it."""
        reason = f"Rank {self.job.rank} was interrupted in a collective by {error!r}."
        if isinstance(error, Exception) and threading.get_ident() not in self.blockage.waits:
            log("ERROR", "".join(traceback.format_exception(error)))  # no caller will see it
        self.fail(reason)
        self._say_goodbye(reason)

    def _say_goodbye(self, reason: str) -> None:
        with self._goodbye_lock:
            if self._said_goodbye:
                return
            self._said_goodbye = True
        lanes = list(self.lanes.items())  # another thread may be adding or removing a set
        rounds = {self._lane_keys[set_id]: lane.rounds for set_id, lane in lanes}
        with suppress(PeerError):
            record = json.dumps({"reason": reason, "rounds": rounds})
            self.job.put(f"goodbye/{self.job.rank}", record.encode())
        self.job.close()

    def _on_leave(self, rank: int) -> None:
        def read_goodbye() -> None:
            try:
                self._left[rank] = json.loads(self.job.get(f"goodbye/{rank}", rank))
            except PeerError as error:
                self._left[rank] = {"reason": str(error), "rounds": {}}
            self._apply_goodbye(rank)

        # The job's own thread delivers the answer, so it cannot be the one that asks.
        threading.Thread(target=read_goodbye, name="hvdp-goodbye", daemon=True).start()

    def _apply_goodbye(self, rank: int) -> None:
        record = self._left[rank]
        for set_id, lane in list(self.lanes.items()):
            if rank in lane.ranks:
                lane.peer_left(record["rounds"].get(self._lane_keys[set_id], 0), record["reason"])

    def close(self) -> None:
        """Leave the job without waiting for the other ranks."""
        for lane in list(self.lanes.values()):
            lane.close("hvdp was shut down on this rank.")
        if self.tracer:
            self.tracer.flush()
        self._say_goodbye(
            f"Rank {self.job.rank} has exited or called shutdown(). If it ran out of data "
            "before the others, call hvd.join() on every rank after the last batch."
        )
