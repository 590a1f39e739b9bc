"""Reads the ranks' pictures of what they wait for: who is missing, and whether anything can move.

A picture has `lanes` (for each process set: `set`, `ranks` or None for all, `rounds`, `moving`,
`executing`, and `pending` with each name's age), `waits` (`set`, `name`, `number`, `where`),
`where` the training thread is, whether it is `blocked`, and `others`: threads that could submit.
Ranks are numbered as `hvd.rank()` numbers them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hvdp.control import wire

_NAMES_PER_RANK = 6
_MOST_LINES = 16
REMEDY = (
    "Every rank must call the same collectives under the same names. If ranks have different "
    "numbers of batches, call hvd.join() on each after its last one."
)
NEWCOMER_REMEDY = (
    "A rank that joins an elastic job runs the script's top alone, so no collective may come "
    "before the function under @hvd.elastic.run. That function already broadcasts the state."
)


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    shown = ", ".join(map(str, ordered[:12]))
    more = f" and {len(ordered) - 12} more" if len(ordered) > 12 else ""
    return f"rank{'s' if len(ordered) > 1 else ''} {shown}{more}"


@dataclass
class Stall:
    """A collective that some ranks have had pending for a while."""

    name: str
    members: list[int]
    age: float = 0.0
    present: set[int] = field(default_factory=set)
    missing: list[int] = field(default_factory=list)
    """Empty if it is under way."""


class Standstill:
    def __init__(
        self, hosts: Mapping[int, str], pictures: Mapping[int, wire.Message], silent: set[int]
    ) -> None:
        """`hosts` has every rank that is still in the job, and `pictures` those that wait."""
        self.hosts = hosts
        self.pictures = pictures
        self.stalls: dict[tuple[int, str], Stall] = {}
        self._lanes: dict[int, list[wire.Message]] = {}
        for rank, picture in pictures.items():
            for lane in picture["lanes"]:
                self._lanes.setdefault(lane["set"], []).append(lane)
                for name, age in lane["pending"].items():
                    key = (lane["set"], name)
                    if key not in self.stalls:
                        self.stalls[key] = Stall(name, lane["ranks"] or sorted(hosts))
                    self.stalls[key].present.add(rank)
                    self.stalls[key].age = max(self.stalls[key].age, age)
        joined = self.stalls.get((0, "join"))
        for (set_id, _), stall in self.stalls.items():
            here = stall.present | (joined.present if joined and set_id == 0 else set())
            absent = silent if self._in_transit(set_id) else hosts.keys() - here
            stall.missing = [rank for rank in stall.members if rank in absent]

    def _in_transit(self, set_id: int) -> bool:
        """Whether a round has begun everywhere, and some rank has not seen it through."""
        lanes = self._lanes[set_id]
        if any(lane["moving"] for lane in lanes):
            return False
        return any(lane["executing"] or lane["rounds"] != lanes[0]["rounds"] for lane in lanes)

    def nothing_can_match(self) -> bool:
        """Whether every rank is blocked, in collectives that all lack a rank."""
        return (
            self.pictures.keys() == self.hosts.keys()
            and all(picture["blocked"] for picture in self.pictures.values())
            and all(stall.missing for stall in self.stalls.values())
        )

    def remedy(self) -> str:
        return NEWCOMER_REMEDY if (0, "elastic.begin") in self.stalls else REMEDY

    def other_threads(self) -> list[str]:
        return [
            f"On rank {rank}, thread {', '.join(map(repr, picture['others']))} could still submit."
            for rank, picture in sorted(self.pictures.items())
            if picture["others"]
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
            names = ", ".join(stall.name for stall in stalls[:_NAMES_PER_RANK])
            lines.append(f"{rank}{mark}: [{names}{' ...' * (len(stalls) > _NAMES_PER_RANK)}]")
        return ["Missing ranks:", *lines] if lines else []

    def waiting_lines(self) -> list[str]:
        """A line per rank. In a large job, ranks that would have the same line share it."""
        doing = {rank: self._doing(self.pictures[rank]) for rank in sorted(self.pictures)}
        if len(doing) <= _MOST_LINES:
            return [f"rank {rank} on {self.hosts[rank]} {what}" for rank, what in doing.items()]
        alike: dict[str, list[int]] = {}
        for rank, what in doing.items():
            alike.setdefault(what, []).append(rank)
        return [f"{name_ranks(ranks)}: {what}" for what, ranks in alike.items()]

    def _doing(self, picture: wire.Message) -> str:
        parts = []
        for wait in picture["waits"]:
            stall = self.stalls.get((wait["set"], wait["name"]))
            inside = f" of process set {wait['set']}" if wait["set"] else ""
            lacking = f" (missing: {name_ranks(stall.missing)})" if stall and stall.missing else ""
            parts.append(f"waits for {wait['name']!r}{inside}{_at(wait['where'])}{lacking}")
        if parts:
            return ", and ".join(parts)
        names = [name for lane in picture["lanes"] for name in lane["pending"]]
        return f"has started {names[0]!r} and is now{_at(picture['where']) or ' elsewhere'}"


def _at(where: str) -> str:
    return f" at {where}" if where else ""
