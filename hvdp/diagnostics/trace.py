"""Reads a timeline back into collectives, waits and steps. Times are in seconds."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdp.core.timeline import FORMAT_VERSION


class Span(NamedTuple):
    began: float
    ended: float


class Collective(NamedTuple):
    name: str
    ready: dict[int, float]
    span: Span
    kind: str
    nbytes: int
    ranks: int
    compression: str
    dtype: str


@dataclass
class Trace:
    hosts: list[str]
    transport: str
    collectives: list[Collective] = field(default_factory=list)
    waits: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))
    steps: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """When rank 0 stepped, for each optimizer."""


def read_json(path: Path) -> Any:
    """Also reads a list of one item per line that was cut short, as by a full disk or a copy."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        return json.loads(data)
    except ValueError as error:
        problem = f"{path} is not JSON ({error})."
    try:
        return json.loads(data[: data.rindex(b",\n")] + b"]")
    except ValueError:
        raise ValueError(problem) from None


def parse_trace(events: Any, path: Path) -> Trace:
    events = events.get("traceEvents") if isinstance(events, dict) else events
    try:
        header = events[0]["args"]
        if header["hvdp_format"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer hvdp. Upgrade to read it.")
        trace = Trace(list(header["hosts"]), header["transport"])
        _collect(events, trace)
    except (KeyError, IndexError, TypeError):
        raise ValueError(
            f"{path} is not a timeline from hvdp. Record one with `horovodrun "
            "--timeline-filename FILE`."
        ) from None
    return trace


def _collect(events: list[dict[str, Any]], trace: Trace) -> None:
    names: dict[int, str] = {}
    ready: dict[int, dict[int, float]] = {}
    began: dict[int, tuple[str, float]] = {}
    for event in events:
        phase, pid, name, args = event["ph"], event["pid"], event.get("name"), event.get("args", {})
        when = event.get("ts", 0) / 1e6
        if phase == "M":
            names.setdefault(pid, args.get("name"))
        elif name == "WAIT":
            trace.waits[args["rank"]].append(Span(when, when + event["dur"] / 1e6))
        elif name == "STEP" and args["rank"] == 0:
            trace.steps[args["of"]].append(when)
        elif phase == "X":
            ready[pid][int(event["name"])] = when
        elif phase == "B" and event["name"].startswith("NEGOTIATE_"):
            ready[pid] = {}
        elif phase == "B":
            began.setdefault(pid, (event["name"], when))
        elif phase == "E" and args:
            kind, start = began.pop(pid)
            size = (args["bytes"], args["ranks"], args.get("compression", "none"), args["dtype"])
            trace.collectives.append(
                Collective(names[pid], ready[pid], Span(start, when), kind, *size)
            )
