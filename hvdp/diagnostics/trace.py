"""Reads a timeline back into collectives, waits and steps. Times are in seconds."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdp.core.timeline import DATA, FORMAT_VERSION, SCRIPT
from hvdp.diagnostics import json_files
from hvdp.diagnostics.json_files import name, number, shortened, whole

_FIRST_SAMPLED_VERSION = 2


class Span(NamedTuple):
    began: float
    ended: float

    @property
    def seconds(self) -> float:
        return self.ended - self.began


class RecordedCollective(NamedTuple):
    name: str
    ready: dict[int, float]
    span: Span
    kind: str
    nbytes: int
    ranks: int
    compression: str
    dtype: str


class Activity(NamedTuple):
    """Where a rank's training thread was, outside the model and hvdp."""

    place: str
    span: Span


@dataclass(eq=False)
class Trace:
    """What one group of ranks did. An elastic job, or a new `init()`, starts another."""

    hosts: list[str]
    transport: str
    is_sampled: bool = False
    collectives: list[RecordedCollective] = field(default_factory=list)
    waits: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))
    loading: dict[int, list[Activity]] = field(default_factory=lambda: defaultdict(list))
    scripting: dict[int, list[Activity]] = field(default_factory=lambda: defaultdict(list))
    steps: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """When rank 0 stepped, for each optimizer."""

    @property
    def seconds(self) -> float:
        spans = [each.span for each in self.collectives] or [Span(0, 0)]
        return max(span.ended for span in spans) - min(span.began for span in spans)


def parse_groups(content: Any, path: Path) -> list[Trace]:
    events = content.get("traceEvents") if isinstance(content, dict) else content
    events = events if isinstance(events, list) else []
    # An editor or a viewer may have sorted the events, or put its own first.
    header = next((args for args in map(_args, events) if "hvdp_format" in args), None)
    if header is None:
        raise ValueError(
            f"{path} is not a timeline from hvdp. Record one with `horovodrun "
            "--timeline-filename FILE`."
        )
    if isinstance(version := header["hvdp_format"], int) and version > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer hvdp. Upgrade to read it.")
    where = "its first event"
    try:
        reader = _Reader(header)
        for count, event in enumerate(events, 1):
            where = f"event {count}"
            reader.take(event)
        where = "its hosts"
        return reader.finish()
    except ValueError as error:
        raise ValueError(
            f"{path} has been changed or damaged: in {where}, {error}. Use the file as hvdp "
            "wrote it, or cut off only its end."
        ) from None


def main_group(groups: list[Trace]) -> Trace:
    """The last that is long enough to tell anything, and has several ranks if any has."""
    groups = [group for group in groups if len(group.hosts) > 1 and group.collectives] or groups
    longest = max(group.seconds for group in groups)
    return [group for group in groups if group.seconds >= longest / 10][-1]


def _args(event: Any) -> dict[str, Any]:
    args = event.get("args") if isinstance(event, dict) else None
    return args if isinstance(args, dict) else {}


class _Reader:
    """Takes the events in order. One that makes no sense raises a `ValueError`."""

    def __init__(self, header: dict[str, Any]) -> None:
        self._is_sampled = whole(header, "hvdp_format") >= _FIRST_SAMPLED_VERSION
        self._groups: list[Trace] = []
        self._names: dict[int, str] = {}
        self._ready: dict[int, dict[int, float]] = {}
        self._began: dict[int, tuple[str, float]] = {}
        self._add_group(header)

    def _add_group(self, args: dict[str, Any]) -> None:
        hosts = json_files.field(args, "hosts", list, "a list")
        if not hosts or not all(isinstance(host, str) for host in hosts):
            raise ValueError("'hosts' must have a name for each rank")
        transport = name(args, "transport")
        self._groups.append(Trace(list(map(shortened, hosts)), transport, self._is_sampled))

    def take(self, event: Any) -> None:
        phase = json_files.field(event, "ph", str, "a string")
        title, args, trace = event.get("name"), _args(event), self._groups[-1]
        if phase == "M" and title == "process_name":
            self._names.setdefault(whole(event, "pid"), name(args, "name"))
        elif phase == "i" and title == "GROUP":
            self._add_group(args)
        elif phase == "i" and title == "STEP" and whole(args, "rank") == 0:
            trace.steps[name(args, "of")].append(_time(event))
        elif phase == "X" and title == "WAIT":
            trace.waits[whole(args, "rank")].append(_span(event))
        elif phase == "X" and title in (DATA, SCRIPT):
            activities = (trace.loading if title == DATA else trace.scripting)[whole(args, "rank")]
            activities.append(Activity(name(args, "at"), _span(event)))
        elif phase in ("B", "X", "E"):
            self._take_part_of_collective(phase, event, args)

    def _take_part_of_collective(self, phase: str, event: Any, args: dict[str, Any]) -> None:
        """One whose other events were deleted is left out."""
        pid, when = whole(event, "pid"), _time(event)
        title = "" if phase == "E" else name(event, "name")
        if phase == "B" and title.startswith("NEGOTIATE_"):
            self._ready[pid] = {}
            self._began.pop(pid, None)
        elif phase == "B":
            self._began.setdefault(pid, (title, when))
        elif phase == "X" and title.isdecimal() and pid in self._ready:
            self._ready[pid][int(title)] = when
        elif phase == "E" and args and pid in self._began:
            kind, began = self._began.pop(pid)
            if when < began:
                raise ValueError("a collective ends before it begins")
            row, ready = self._names.get(pid, f"row {pid}"), self._ready.pop(pid, {})
            sizes = whole(args, "bytes"), whole(args, "ranks", 1)
            types = name({"compression": "none"} | args, "compression"), name(args, "dtype")
            collective = RecordedCollective(row, ready, Span(began, when), kind, *sizes, *types)
            self._groups[-1].collectives.append(collective)

    def finish(self) -> list[Trace]:
        for trace in self._groups:
            ranks = set(trace.waits).union(*(each.ready for each in trace.collectives))
            # Version 1 names only the first group's hosts, although an elastic job may have grown.
            while len(trace.hosts) in ranks and not self._is_sampled:
                trace.hosts.append("an unknown host")
            if max(ranks, default=0) >= len(trace.hosts):
                raise ValueError(f"rank {max(ranks)} is missing")
        return self._groups


def _time(event: Any) -> float:
    return whole(event, "ts") / 1e6


def _span(event: Any) -> Span:
    began = _time(event)
    return Span(began, began + number(event, "dur") / 1e6)
