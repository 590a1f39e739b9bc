"""Reads the ranks' snapshots of what they wait for: who is missing, and whether anything can move.

Ranks are numbered as `hvd.rank()` numbers them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hvdp.control.net.codec import Message
from hvdp.log import name_ranks, printable

_NAMES_PER_RANK = 6
_MOST_LINES = 16
_WASTED_SHARE, _LEAST_WAITS = 0.2, 10
REMEDY = (
    "Every rank must call the same collectives under the same names. If ranks have different "
    "numbers of batches, call hvd.join() on each after its last one."
)
NEWCOMER_REMEDY = (
    "A rank that joins an elastic job runs the script's top alone, so no collective may come "
    "before the function under @hvd.elastic.run. That function already broadcasts the state."
)


class CommunicatorState(Message):
    set_id: int
    ranks: list[int] | None  # None for all
    cycles: int
    moving: bool  # whether a cycle has ended since the last snapshot
    executing: bool
    pending: dict[str, float]  # each name's age


class WaitState(Message):
    set_id: int
    name: str
    number: int  # differs from one wait to the next
    where: str


class Waited(Message):
    """How long and how often a rank has waited in collectives, up to a time on its own clock."""

    clock: float
    seconds: float
    count: int


class RankSnapshot(Message):
    communicators: list[CommunicatorState]
    waits: list[WaitState]
    where: str  # the place in the script at which the training thread is
    blocked: bool  # whether that thread can do nothing until a wait ends
    others: list[str]  # threads that could still submit

    def without_times(self) -> object:
        """The part that stays the same for as long as a rank makes no progress."""
        pending = [list(comm.pending) for comm in self.communicators]
        return self.blocked, self.others, [wait.number for wait in self.waits], pending


class Stall(NamedTuple):
    """A collective that some ranks have had pending for a while."""

    name: str
    members: list[int]
    present: set[int]
    missing: list[int]
    """Empty if it is under way."""
    age: float


class StallInspector:
    def __init__(
        self,
        hosts: Mapping[int, str],
        snapshots: Mapping[int, RankSnapshot],
        silent: set[int],
        oldest: float = math.inf,
    ) -> None:
        """`hosts` has every rank that is still in the job, and `snapshots` those that wait.

        No wait counts as older than `oldest`.
        """
        self.hosts = hosts
        self.snapshots = snapshots
        self.stalls: dict[tuple[int, str], Stall] = {}
        self._states: dict[int, list[CommunicatorState]] = {}
        ages: dict[tuple[int, str], dict[int, float]] = {}
        for rank, snapshot in snapshots.items():
            for comm in snapshot.communicators:
                self._states.setdefault(comm.set_id, []).append(comm)
                for name, age in comm.pending.items():
                    ages.setdefault((comm.set_id, name), {})[rank] = min(age, oldest)
        for (set_id, name), by_rank in ages.items():
            members = self._states[set_id][0].ranks or sorted(hosts)
            here = by_rank.keys() | (ages.get((0, "join"), ()) if set_id == 0 else ())
            absent = silent if self._is_cycle_unfinished(set_id) else hosts.keys() - here
            missing = [rank for rank in members if rank in absent]
            stall = Stall(name, members, set(by_rank), missing, max(by_rank.values()))
            self.stalls[set_id, name] = stall

    def _is_cycle_unfinished(self, set_id: int) -> bool:
        """Whether all ranks have begun a cycle, and some rank is stuck in it."""
        states = self._states[set_id]
        if any(comm.moving for comm in states):
            return False
        return any(comm.executing or comm.cycles != states[0].cycles for comm in states)

    def nothing_can_match(self) -> bool:
        """Whether every rank is blocked, in collectives that all lack a rank."""
        return (
            self.snapshots.keys() == self.hosts.keys()
            and all(snapshot.blocked for snapshot in self.snapshots.values())
            and all(stall.missing for stall in self.stalls.values())
        )

    def remedy(self) -> str:
        return NEWCOMER_REMEDY if (0, "elastic.begin") in self.stalls else REMEDY

    def other_threads(self) -> list[str]:
        return [
            f"On rank {rank}, thread {', '.join(map(repr, snapshot.others))} could still submit."
            for rank, snapshot in sorted(self.snapshots.items())
            if snapshot.others
        ][:_MOST_LINES]

    def missing_lines(self, warning: float, shutdown: float) -> list[str]:
        """Horovod's form, for which log readers search."""
        late: dict[int, list[Stall]] = {}
        for stall in self.stalls.values():
            for rank in stall.missing if stall.age >= warning else ():
                late.setdefault(rank, []).append(stall)
        lines = []
        for rank, stalls in sorted(late.items()):
            mark = "!" if any(0 < shutdown <= stall.age for stall in stalls) else ""
            names = ", ".join(printable(stall.name) for stall in stalls[:_NAMES_PER_RANK])
            lines.append(f"{rank}{mark}: [{names}{' ...' * (len(stalls) > _NAMES_PER_RANK)}]")
        return ["Missing ranks:", *lines] if lines else []

    def waiting_lines(self) -> list[str]:
        """A line per rank. In a large job, ranks that would have the same line share it."""
        doing = {rank: self._describe_waits(each) for rank, each in sorted(self.snapshots.items())}
        if len(doing) <= _MOST_LINES:
            return [f"rank {rank} on {self.hosts[rank]} {what}" for rank, what in doing.items()]
        alike: dict[str, list[int]] = {}
        for rank, what in doing.items():
            alike.setdefault(what, []).append(rank)
        return [f"{name_ranks(ranks)}: {what}" for what, ranks in alike.items()]

    def _describe_waits(self, snapshot: RankSnapshot) -> str:
        parts = []
        for wait in snapshot.waits:
            stall = self.stalls.get((wait.set_id, wait.name))
            inside = f" of process set {wait.set_id}" if wait.set_id else ""
            lacking = f" (missing: {name_ranks(stall.missing)})" if stall and stall.missing else ""
            parts.append(f"waits for {wait.name!r}{inside}{_at(wait.where)}{lacking}")
        if parts:
            return ", and ".join(parts)
        names = [name for comm in snapshot.communicators for name in comm.pending]
        return f"has started {names[0]!r} and is now{_at(snapshot.where) or ' elsewhere'}"


def _at(where: str) -> str:
    return f" at {where}" if where else ""


class SlowRanks:
    """Finds ranks that hold up the others for two periods in a row, and says so once."""

    def __init__(self, period: float) -> None:
        self._period, self._has_said = period, False
        self._before: dict[int, Waited] = {}
        self._suspects: list[int] = []

    def review(self, latest: Mapping[int, Waited | None], hosts: Mapping[int, str]) -> str:
        now, before = {rank: each for rank, each in latest.items() if each}, self._before
        if self._has_said or len(now) < max(len(latest), 2):
            return ""
        if now.keys() != before.keys():
            self._before = now
            return ""
        # One long wait is a stall or an evaluation, and a rank in join() waits only once.
        if any(
            now[r].clock - old.clock < self._period or now[r].count - old.count < _LEAST_WAITS
            for r, old in before.items()
        ):
            return ""
        shares = {
            r: (now[r].seconds - old.seconds) / (now[r].clock - old.clock)
            for r, old in before.items()
        }
        # The transfer is a wait for all ranks, the slowest included.
        least = min(shares.values())
        lost = [share - least for share in shares.values() if share - least > _WASTED_SHARE]
        slow = [rank for rank, share in shares.items() if share - least <= _WASTED_SHARE]
        self._has_said = len(lost) >= len(slow) and slow == self._suspects
        self._before, self._suspects = now, slow
        if not self._has_said:
            return ""
        return (
            f"The other ranks spend {sum(lost) / len(lost):.0%} of their time waiting for "
            f"{name_ranks(slow)} on {', '.join(sorted({hosts[rank] for rank in slow}))}. If that "
            "is slower hardware, hvd.prepare(..., balance=True) gives it fewer samples. If it has "
            "more to do, such as logging or longer samples, share that out. --timeline-filename "
            "and `hvdp report` show where its time goes."
        )
