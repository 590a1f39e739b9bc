"""The coordinator's watch over running ranks: stalls, deadlocks, frozen ranks and cut links.

It works from the ranks' pulses and from lookouts, so it needs nothing of the data path.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hvdp.control import network, wire
from hvdp.control.limits import Limits
from hvdp.control.lookout import Lookout
from hvdp.control.stalls import Standstill, name_ranks

if TYPE_CHECKING:
    from hvdp.control.coordinator import _Peer as Peer

_SILENT_PULSES = 3
_STEADY_PULSES = 2
_STACK_SECONDS = 3.0
_MOST_STACKS = 3
_STOPPED = ("stopped", "tracing-stop")
_CHECK_NETWORK = "Check that the host is up, and its network and firewall."

Answer = Callable[[wire.Message], None]


@dataclass(eq=False)
class _Rank:
    peer: Peer
    heard: float
    about: wire.Message = field(default_factory=dict)
    picture: wire.Message | None = None
    changed: float = 0.0
    """When its waits last changed."""
    unanswered: dict[str, float] = field(default_factory=dict)
    """The addresses that ignore its packets, and since when."""
    asked: float | None = None
    """When its lookout was asked a question that is still open."""
    state: str = ""
    stopped_since: float = math.inf
    named_as_frozen: bool = False
    wants_stack: bool = False
    stack: list[str] | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Job:
    ranks: dict[int, _Rank]
    limits: Limits
    warned_at_age: float = 0.0
    warned_of_threads: bool = False
    collecting_since: float | None = None
    """When stacks were asked for, for a report that is due."""


class Monitor:
    """Every method is called, and `conclude` is called back, with the coordinator's lock held.

    `conclude(kind, peers, text)` takes the kinds "stuck", "frozen", "cut" and "late".
    """

    def __init__(
        self,
        lock: threading.Condition,
        conclude: Callable[[str, Sequence[Peer], str], None],
        retire_frozen: bool,
    ) -> None:
        self._lock = lock
        self._conclude = conclude
        self._retire_frozen = retire_frozen
        self._jobs: list[_Job] = []
        self._ranks: dict[Peer, _Rank] = {}
        self._own_lookout = Lookout()
        self._lookouts: dict[str, Peer | None] = {}
        """By host; None while it is starting."""
        self._questions: dict[int, Answer] = {}
        self._ids = itertools.count()
        self._now = 0.0
        """Stands still while this process does, so that a suspended job is not taken for dead."""
        self._closed = threading.Event()
        network.start_thread(self._run)

    def close(self) -> None:
        self._closed.set()

    def admit(self, members: Sequence[Peer]) -> None:
        ranks = {number: _Rank(peer, self._now) for number, peer in enumerate(members)}
        self._ranks.update((rank.peer, rank) for rank in ranks.values())
        self._jobs.append(_Job(ranks, members[0].limits))

    def on_pulse(self, peer: Peer, message: wire.Message, body: bytes) -> None:
        reply = {"id": message["id"]}
        if rank := self._ranks.get(peer):
            self._hear(rank, message)
            reply.update(stack=rank.wants_stack, warnings=rank.warnings)
            rank.warnings = []
            if not _is_local(peer) and peer.host not in self._lookouts:
                self._lookouts[peer.host] = None
                reply["lookout"] = peer.host
        peer.send(reply)

    def _hear(self, rank: _Rank, message: wire.Message) -> None:
        picture = message["picture"]
        if _essence(picture) != _essence(rank.picture):
            rank.changed = self._now
        rank.heard, rank.picture, rank.about = self._now, picture, message.get("about", rank.about)
        rank.state, rank.stopped_since, rank.named_as_frozen = "", math.inf, False
        if "unanswered" in message or not picture:
            addresses = message.get("unanswered", ())
            rank.unanswered = {each: rank.unanswered.get(each, self._now) for each in addresses}
        if "stack" in message:
            rank.stack, rank.wants_stack = message["stack"], False

    def on_lookout(self, peer: Peer, message: wire.Message, body: bytes) -> None:
        peer.is_lookout = True
        self._lookouts[message["host"]] = peer

    def on_looked(self, peer: Peer, message: wire.Message, body: bytes) -> None:
        self._questions.pop(message["id"])(message)

    def lookout_ended(self, peer: Peer) -> None:
        """Its host will be asked for a new one. Until then, silence there proves nothing."""
        for host in [host for host, lookout in self._lookouts.items() if lookout is peer]:
            del self._lookouts[host]
            for rank in self._ranks.values():
                if rank.peer.host == host:
                    rank.asked = None

    def look(self, peer: Peer, answer: Answer, **question: object) -> bool:
        """Has the lookout on `peer`'s host look at it, if there is one."""
        question["pid"] = peer.pid

        def look_here() -> None:
            seen = self._own_lookout.look(question)
            with self._lock:
                answer(seen)

        if _is_local(peer):
            network.start_thread(look_here)
            return True
        if lookout := self._lookouts.get(peer.host):
            number = next(self._ids)
            self._questions[number] = answer
            lookout.send({"id": number, **question})
        return lookout is not None

    def _run(self) -> None:
        pause, before = 0.1, time.monotonic()
        while not self._closed.wait(pause):
            with self._lock:
                now = time.monotonic()
                self._now, before = self._now + min(now - before, 2 * pause), now
                self._forget_the_departed()
                for job in self._jobs:
                    self._review(job)
                pause = min((job.limits.pulse for job in self._jobs), default=1.0) / 2

    def _forget_the_departed(self) -> None:
        for job in self._jobs:
            for number, rank in list(job.ranks.items()):
                if rank.peer.rank < 0 or rank.peer.group.failure:
                    del job.ranks[number]
                    self._ranks.pop(rank.peer, None)
        self._jobs = [job for job in self._jobs if job.ranks]

    def _review(self, job: _Job) -> None:
        patience = _SILENT_PULSES * job.limits.pulse
        silent = {n for n, rank in job.ranks.items() if self._now - rank.heard > patience}
        for number in silent:
            self._ask_about(job.ranks[number])
        if self._find_cut_host(job) or self._find_cut_link(job, silent) or self._find_frozen(job):
            return
        pictures = {n: r.picture for n, r in job.ranks.items() if r.picture and n not in silent}
        if job.limits.check:
            hosts = {number: rank.peer.host for number, rank in job.ranks.items()}
            self._judge(job, Standstill(hosts, pictures, silent))

    def _ask_about(self, rank: _Rank) -> None:
        heard = rank.heard
        dump = rank.about.get("dump") if rank.wants_stack else None

        def note(seen: wire.Message) -> None:
            rank.asked = None
            if rank.heard == heard:
                rank.state = seen["state"]
                stopped = rank.state in _STOPPED
                rank.stopped_since = min(rank.stopped_since, self._now) if stopped else math.inf
                if dump:
                    rank.stack, rank.wants_stack = seen.get("stack", []), False

        if rank.asked is None and self.look(rank.peer, note, dump=dump):
            rank.asked = self._now

    def _find_cut_host(self, job: _Job) -> bool:
        silence = job.limits.silence
        for rank in job.ranks.values():
            if rank.asked is None or self._now - rank.asked < silence / 2 or _is_local(rank.peer):
                continue
            there = _on_host(job, rank.peer.host)
            if all(self._now - each.heard >= silence for each in there.values()):
                text = (
                    f"host {rank.peer.host} ({name_ranks(there)}) has not answered for "
                    f"{silence:g} s: it is down, or the link to it is cut. {_CHECK_NETWORK}"
                )
                self._conclude("cut", [each.peer for each in there.values()], text)
                return True
        return False

    def _find_cut_link(self, job: _Job, silent: set[int]) -> bool:
        """Both ends still reach the coordinator, but not each other."""
        for number, rank in job.ranks.items():
            for address, since in rank.unanswered.items():
                if self._now - since < job.limits.silence or number in silent:
                    continue
                ends = [n for n, each in job.ranks.items() if each.about.get("address") == address]
                if ends and not silent.issuperset(ends):
                    near, far = rank.peer.host, job.ranks[ends[0]].peer.host
                    text = (
                        f"the link between {near} and {far} is cut: rank {number} has had no "
                        f"answer from {address} for {job.limits.silence:g} s. Check the network "
                        "and the firewalls between them."
                    )
                    later = _on_host(job, far if ends[0] > number else near)
                    for (
                        each
                    ) in later.values():  # the job fails without them, so they would not hear
                        each.peer.send({"event": "failure", "text": text})
                    self._conclude("cut", [each.peer for each in later.values()], text)
                    return True
        return False

    def _find_frozen(self, job: _Job) -> bool:
        limits = job.limits
        for number, rank in job.ranks.items():
            if self._now - rank.stopped_since < limits.silence / 4:
                continue
            text = self._whereabouts(number, rank)
            if self._retire_frozen and self._now - rank.heard >= limits.silence:
                self._conclude("frozen", [rank.peer], text)
                return True
            if limits.check and not rank.named_as_frozen:
                rank.named_as_frozen = True
                self._warn(job, f"{text} `kill -CONT {rank.peer.pid}` there resumes it.")
        return False

    def _judge(self, job: _Job, standstill: Standstill) -> None:
        limits, ranks = job.limits, job.ranks.values()
        # The pictures were taken at different times, so all must have lasted through one stretch.
        overlap = min(rank.heard for rank in ranks) - max(rank.changed for rank in ranks)
        if overlap >= _STEADY_PULSES * limits.pulse and standstill.nothing_can_match():
            lines, threads = standstill.waiting_lines(), standstill.other_threads()
            if not threads:
                head = "deadlock: every rank waits, and none of the collectives can match."
                text = _lines(head, lines, standstill.remedy())
                self._conclude("stuck", [rank.peer for rank in ranks], text)
                return
            if not job.warned_of_threads:
                job.warned_of_threads = True
                head = "Possible deadlock: every rank waits, and none of the collectives can match."
                self._warn(job, _lines(head, lines + threads, standstill.remedy()))
        self._report_stalls(job, standstill)

    def _report_stalls(self, job: _Job, standstill: Standstill) -> None:
        limits, stalls = job.limits, standstill.stalls.values()
        age = max((stall.age for stall in stalls), default=-1.0)
        if age < job.warned_at_age:
            job.warned_at_age = 0.0
        fatal = any(stall.missing and 0 < limits.shutdown <= stall.age for stall in stalls)
        if not fatal and age < max(limits.warning, 2 * job.warned_at_age):
            job.collecting_since = None
            return
        old = [stall for stall in stalls if stall.age >= limits.warning]
        missing = sorted({rank for stall in old for rank in stall.missing})
        # A rank that itself waits explains less than one that is busy or silent.
        culprits = [n for n in missing if not standstill.pictures.get(n, {}).get("waits")]
        shown = {number: job.ranks[number] for number in culprits[:_MOST_STACKS]}
        if not self._stacks_are_in(job, list(shown.values())):
            return
        lines = standstill.missing_lines(limits.warning, limits.shutdown if fatal else 0.0)
        lines += standstill.waiting_lines()
        for number, rank in shown.items():
            lines += [self._whereabouts(number, rank), *(rank.stack or ())]
        if fatal:
            head = f"a collective waited longer than the stall limit of {limits.shutdown:g} s."
            waiting = [job.ranks[number].peer for number in sorted(standstill.pictures)]
            self._conclude("stuck", waiting, _lines(head, lines))
        else:
            job.warned_at_age = max(age, limits.pulse)
            why = "for ranks that have not started it" if missing else "on the transfer"
            head = f"A collective has waited {age:.0f} s {why}; still waiting."
            self._warn(job, _lines(head, lines), old[0].members)

    def _stacks_are_in(self, job: _Job, ranks: Sequence[_Rank]) -> bool:
        if job.collecting_since is None:
            job.collecting_since = self._now
            for rank in ranks:
                rank.wants_stack, rank.stack = True, None
        waited = self._now - job.collecting_since
        if any(rank.wants_stack for rank in ranks) and waited < _STACK_SECONDS:
            return False
        job.collecting_since = None
        return True

    def _whereabouts(self, number: int, rank: _Rank) -> str:
        who = f"rank {number} on {rank.peer.host}"
        if rank.state in _STOPPED:
            return f"{who} is frozen: process {rank.peer.pid} is stopped, by a signal or debugger."
        if rank.state == "disk-sleep":
            return f"{who} is held up in the kernel, as by a disk, a network folder or swapping."
        if rank.state in ("running", "sleeping"):
            return (
                f"{who} is alive, in one long call that holds the GIL{':' if rank.stack else '.'}"
            )
        return f"{who} is busy here:" if rank.stack else f"{who} does not answer."

    def _warn(self, job: _Job, text: str, preferred: Sequence[int] = ()) -> None:
        """The first rank that answers logs it, so that it lands where that rank's output does."""
        for number in (*preferred, *job.ranks):
            rank = job.ranks.get(number)
            if rank and self._now - rank.heard <= _SILENT_PULSES * job.limits.pulse:
                rank.warnings.append(text)
                return
        self._conclude("late", [rank.peer for rank in job.ranks.values()], text)


def _is_local(peer: Peer) -> bool:
    address = peer.channel.remote_address
    return address == peer.channel.local_address or network.is_loopback(address)


def _on_host(job: _Job, host: str) -> dict[int, _Rank]:
    return {number: rank for number, rank in job.ranks.items() if rank.peer.host == host}


def _essence(picture: wire.Message | None) -> object:
    """What stays the same for as long as a rank gets nowhere."""
    return picture and (
        picture["blocked"],
        picture["others"],
        [wait["number"] for wait in picture["waits"]],
        [list(lane["pending"]) for lane in picture["lanes"]],
    )


def _lines(head: str, lines: Sequence[str], *tail: str) -> str:
    return "\n".join([head, *lines, *tail])
