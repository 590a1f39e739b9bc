"""The coordinator's watch over a running group: stalls, deadlocks, frozen ranks and cut links.

It works from the ranks' heartbeats and from process probes, so it needs nothing of the data path.
"""

import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from hvdp.control.messages import Heartbeat, HeartbeatReply, Inspect, Join, ProcessState
from hvdp.control.process import exits
from hvdp.control.process.probe import RUNNING, STOPPED, Probes
from hvdp.control.stalls import SlowRanks, StallInspector
from hvdp.log import name_ranks
from hvdp.threads import start_thread

Finding = Literal[
    "late",  # only a warning
    "stuck",  # a deadlock, or the stall limit
    "frozen",  # its process is stopped, or cannot exit
    "cut",  # its host cannot be reached
]
_SILENT_BEATS = 3
_STEADY_BEATS = 2
_STACK_SECONDS = 3.0
_MOST_STACKS = 3
_SUSPENSION_SECONDS = 2.0


@dataclass(eq=False)
class _Rank:
    host: str
    pid: int
    beat: Heartbeat = field(default_factory=lambda: Heartbeat("", None, None, None, None))
    heard: float = 0.0
    changed: float = 0.0  # when its waits last changed
    unanswered: dict[str, float] = field(default_factory=dict)  # since when, by address
    inspection: Future[ProcessState] | None = None
    asked: float = 0.0  # when that began
    state: str = ""
    stopped_since: float = math.inf
    exited_since: float = math.inf  # its script has exited, but not its process
    named_as_frozen: bool = False
    wants_stack: bool = False
    stack: list[str] | None = None
    warnings: tuple[str, ...] = ()

    def record_heartbeat(self, beat: Heartbeat, now: float) -> tuple[str, ...]:
        """Returns the warnings that this rank is to log."""
        old, new = self.beat.snapshot, beat.snapshot
        if (old and old.without_times()) != (new and new.without_times()):
            self.changed = now
        self.beat, self.heard, self.inspection = beat, now, None
        self.state, self.stopped_since, self.named_as_frozen = "", math.inf, False
        self.exited_since = min(self.exited_since, now) if beat.held_up_by else math.inf
        if beat.unanswered is not None or not new:
            self.unanswered = {a: self.unanswered.get(a, now) for a in beat.unanswered or ()}
        if beat.stack is not None:
            self.stack, self.wants_stack = beat.stack, False
        warnings, self.warnings = self.warnings, ()
        return warnings

    def inspect(self, probes: Probes, now: float) -> None:
        """Takes in the answer of the probe on a silent rank's host, and asks it again."""
        if self.inspection and not self.inspection.done():
            return
        if self.inspection and not self.inspection.exception():
            seen = self.inspection.result()
            self.state = seen.state
            self.stopped_since = min(self.stopped_since, now) if seen.state in STOPPED else math.inf
            if seen.stack is not None:
                self.stack, self.wants_stack = seen.stack, False
        question = Inspect(self.pid, self.beat.dump if self.wants_stack else None)
        self.inspection, self.asked = probes.inspect(self.host, question), now


class Monitor:
    """Reviews the ranks on a thread of its own, until none is left.

    The coordinator's lock is held in that thread, in every method and in `on_finding`.
    """

    def __init__(
        self,
        members: Sequence[Join],
        lock: threading.Condition,
        probes: Probes,
        on_finding: Callable[[Finding, list[int], str], None],
        retire_frozen: bool,
        is_debugged: Callable[[], bool],
    ) -> None:
        self._ranks = {number: _Rank(join.host, join.pid) for number, join in enumerate(members)}
        self._timeouts = members[0].timeouts
        self._probes, self._on_finding, self._retire_frozen = probes, on_finding, retire_frozen
        self._now = 0.0
        """A clock that skips the time when this process is suspended, so no rank seems silent."""
        self._is_debugged = is_debugged
        self._resumed = -math.inf
        """When the job was last held by Ctrl-Z or a debugger. No wait counts from before that."""
        self._slow_ranks = SlowRanks(self._timeouts.warning / 6)
        self._silent: set[int] = set()
        self._warned_at_age = 0.0
        self._warned_of_threads = self._warned_of_bug = False
        self._collecting_since: float | None = None
        """When stacks were asked for, for a report that is due."""
        self._all_have_left = threading.Event()
        start_thread(self._run, lock)

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._ranks.pop(number, None)
        if not self._ranks:
            self._all_have_left.set()

    def record_heartbeat(self, number: int, beat: Heartbeat) -> HeartbeatReply:
        if (rank := self._ranks.get(number)) is None:
            return HeartbeatReply()
        warnings = rank.record_heartbeat(beat, self._now)
        probe_host = rank.host if self._probes.needs_probe(rank.host) else ""
        return HeartbeatReply(rank.wants_stack, warnings, probe_host)

    def _run(self, lock: threading.Condition) -> None:
        pause, before = self._timeouts.heartbeat / 2, time.monotonic()
        while not self._all_have_left.wait(pause):
            with lock:
                now = time.monotonic()
                self._now += min(now - before, 2 * pause)
                if now - before > _SUSPENSION_SECONDS or self._is_debugged():
                    self._resumed = self._now
                before = now
                try:
                    self._review()
                except Exception:  # the job itself is sound, and the next review may succeed
                    if self._ranks and not self._warned_of_bug:
                        self._warned_of_bug = True
                        self._warn(f"A bug in hvdp may hide hangs:\n{traceback.format_exc()}")

    def _on_host(self, host: str) -> list[int]:
        return [number for number, rank in self._ranks.items() if rank.host == host]

    def _review(self) -> None:
        since = self._now - _SILENT_BEATS * self._timeouts.heartbeat
        silent = self._silent = {
            number for number, rank in self._ranks.items() if rank.heard < since
        }
        for number in silent:
            self._ranks[number].inspect(self._probes, self._now)
        if self._find_cut_host() or self._find_cut_link() or self._find_frozen():
            return
        if self._ranks and self._timeouts.check and self._resumed < self._now:
            hosts = {number: rank.host for number, rank in self._ranks.items()}
            beats = {n: rank.beat for n, rank in self._ranks.items() if n not in silent}
            snapshots = {number: beat.snapshot for number, beat in beats.items() if beat.snapshot}
            inspector = StallInspector(hosts, snapshots, silent, self._now - self._resumed)
            if not self._find_held_up_exit(inspector):
                self._find_deadlock(inspector)
            waited = {number: rank.beat.waited for number, rank in self._ranks.items()}
            if text := self._slow_ranks.review(waited, hosts):
                self._warn(text)

    def _find_cut_host(self) -> bool:
        """Neither the host's ranks nor its probe answer."""
        silence = self._timeouts.silence
        for rank in self._ranks.values():
            if not (rank.inspection and self._now - rank.asked >= silence / 2):
                continue
            there = self._on_host(rank.host) if self._probes.is_remote(rank.host) else []
            if there and all(self._now - self._ranks[n].heard >= silence for n in there):
                text = (
                    f"host {rank.host} ({name_ranks(there)}) has not answered for {silence:g} s: "
                    "it is down, or the link to it is cut. Check that the host is up, and its "
                    "network and firewall."
                )
                self._on_finding("cut", there, text)
                return True
        return False

    def _find_cut_link(self) -> bool:
        """Both ends still reach the coordinator, but not each other. The later host is given up."""
        silence, silent = self._timeouts.silence, self._silent
        for number, rank in self._ranks.items():
            for address, since in rank.unanswered.items():
                if self._now - since < silence or number in silent:
                    continue
                ends = [n for n, each in self._ranks.items() if each.beat.address == address]
                if not silent.issuperset(ends):
                    near, far = rank.host, self._ranks[ends[0]].host
                    text = (
                        f"the link between {near} and {far} is cut: rank {number} has had no "
                        f"answer from {address} for {silence:g} s. Check the network and the "
                        "firewalls between them."
                    )
                    self._on_finding("cut", self._on_host(far if ends[0] > number else near), text)
                    return True
        return False

    def _find_frozen(self) -> bool:
        for number, rank in self._ranks.items():
            if self._now - rank.stopped_since < self._timeouts.silence / 4:
                continue
            text = _describe_state(number, rank)
            if self._retire_frozen and self._now - rank.heard >= self._timeouts.silence:
                self._on_finding("frozen", [number], text)
                return True
            if self._timeouts.check and not rank.named_as_frozen:
                rank.named_as_frozen = True
                self._warn(f"{text} `kill -CONT {rank.pid}` there resumes it.")
        return False

    def _find_held_up_exit(self, inspector: StallInspector) -> bool:
        """Finds a rank whose script has exited while a thread keeps its process alive.

        That is no fault if the other ranks' scripts have exited too, and threads do the training.
        """
        for stall in inspector.stalls.values():
            waiting = [n for n in stall.present if not self._ranks[n].beat.held_up_by]
            for number in stall.missing if waiting else ():
                rank = self._ranks[number]
                if min(stall.age, self._now - rank.exited_since) >= exits.THREAD_SECONDS:
                    text = (
                        f"rank {number} on {rank.host} has exited its script, but thread "
                        f"{', '.join(map(repr, rank.beat.held_up_by))} keeps its process alive, "
                        f"while {name_ranks(waiting)} still needed it for {stall.name!r}. Stop "
                        "the thread before the exit, or start it with daemon=True."
                    )
                    self._on_finding("frozen" if self._retire_frozen else "stuck", [number], text)
                    return True
        return False

    def _find_deadlock(self, inspector: StallInspector) -> None:
        ranks = self._ranks.values()
        # The snapshots date from different moments, so all the waits must overlap for a while.
        began = max(self._resumed, *(rank.changed for rank in ranks))
        overlap = min(rank.heard for rank in ranks) - began
        if overlap >= _STEADY_BEATS * self._timeouts.heartbeat and inspector.nothing_can_match():
            threads = inspector.other_threads()
            lines = "\n".join([*inspector.waiting_lines(), *threads, inspector.remedy()])
            if not threads:
                head = "deadlock: every rank waits, and none of the collectives can match."
                self._on_finding("stuck", list(self._ranks), f"{head}\n{lines}")
                return
            if not self._warned_of_threads:
                self._warned_of_threads = True
                head = "Possible deadlock: every rank waits, and none of the collectives can match."
                self._warn(f"{head}\n{lines}")
        self._report_stalls(inspector)

    def _report_stalls(self, inspector: StallInspector) -> None:
        timeouts, stalls = self._timeouts, inspector.stalls.values()
        age = max((stall.age for stall in stalls), default=-1.0)
        if age < self._warned_at_age:
            self._warned_at_age = 0.0
        fatal = any(stall.missing and 0 < timeouts.shutdown <= stall.age for stall in stalls)
        if not fatal and age < max(timeouts.warning, 2 * self._warned_at_age):
            self._collecting_since = None
            return
        old = [stall for stall in stalls if stall.age >= timeouts.warning]
        missing = {rank for stall in old for rank in stall.missing}
        # A rank that itself waits explains less than one that is busy or silent.
        waiting = {number for number, snapshot in inspector.snapshots.items() if snapshot.waits}
        shown = {n: self._ranks[n] for n in sorted(missing - waiting)[:_MOST_STACKS]}
        if not self._collect_stacks(list(shown.values())):
            return
        lines = inspector.missing_lines(timeouts.warning, timeouts.shutdown if fatal else 0.0)
        lines += inspector.waiting_lines()
        for number, rank in shown.items():
            lines += [_describe_state(number, rank), *(rank.stack or ())]
        if fatal:
            head = f"a collective waited longer than the stall limit of {timeouts.shutdown:g} s."
            self._on_finding("stuck", sorted(inspector.snapshots), "\n".join([head, *lines]))
        else:
            self._warned_at_age = max(age, timeouts.heartbeat)
            why = "for ranks that have not started it" if missing else "on the transfer"
            head = f"A collective has waited {age:.0f} s {why}; still waiting."
            self._warn("\n".join([head, *lines]), old[0].members)

    def _collect_stacks(self, ranks: Sequence[_Rank]) -> bool:
        """Asks for them on the first call. Returns whether all have come, or the time is up."""
        if self._collecting_since is None:
            self._collecting_since = self._now
            for rank in ranks:
                rank.wants_stack, rank.stack = True, None
        waited = self._now - self._collecting_since
        if any(rank.wants_stack for rank in ranks) and waited < _STACK_SECONDS:
            return False
        self._collecting_since = None
        return True

    def _warn(self, text: str, preferred: Sequence[int] = ()) -> None:
        """The first rank that answers logs it, so that it lands where that rank's output does."""
        for number in (*preferred, *self._ranks):
            if (rank := self._ranks.get(number)) and number not in self._silent:
                rank.warnings += (text,)
                return
        self._on_finding("late", list(self._ranks), text)


def _describe_state(number: int, rank: _Rank) -> str:
    who = f"rank {number} on {rank.host}"
    if rank.state in STOPPED:
        return f"{who} is frozen: process {rank.pid} is stopped, by a signal or debugger."
    if rank.state == "disk-sleep":
        return f"{who} is held up in the kernel, as by a disk, a network folder or swapping."
    if rank.state in RUNNING:
        return f"{who} is alive, in one long call that holds the GIL{':' if rank.stack else '.'}"
    return f"{who} is busy here:" if rank.stack else f"{who} does not answer."
