"""Writes the timeline: a Chrome trace that is valid after every write. See docs/timeline.md."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

FORMAT_VERSION = 1
_END = b"\n]\n"


class Timeline:
    """Times are in seconds on rank 0's clock."""

    def __init__(self, path: str, start: float, job: Mapping[str, Any], mark_cycles: bool) -> None:
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self._file = open(path, "wb", buffering=0)  # noqa: SIM115  (closed by `close`)
        except OSError as error:
            raise ValueError(
                f"The timeline cannot be written to {path!r}: {error.strerror}. Choose another."
            ) from None
        self.path, self.mark_cycles = path, mark_cycles
        self._start = start
        self._pids: dict[str, int] = {}
        self._last_ends: dict[str, float] = {}
        self._events: list[dict[str, Any]] = []
        args = {"start_time_since_epoch_in_micros": int(start * 1e6), "name": "hvdp"}
        header = {"name": "process_name", "ph": "M", "pid": 0}
        header["args"] = {**args, "hvdp_format": FORMAT_VERSION, **job}
        self._file.write(b"[\n" + json.dumps(header).encode() + _END)

    def _add(self, phase: str, row: str, when: float, **fields: Any) -> None:
        pid = self._pids.get(row)
        if pid is None:
            pid = self._pids[row] = len(self._pids) + 1
            for what, args in (("name", {"name": row}), ("sort_index", {"sort_index": pid})):
                self._events.append(
                    {"name": f"process_{what}", "ph": "M", "pid": pid, "args": args}
                )
        microseconds = max(0, round((when - self._start) * 1e6))
        self._events.append({"ph": phase, "ts": microseconds, "pid": pid, **fields})

    def collective(
        self,
        name: str,
        kind: str,
        transport: str,
        ready: Mapping[int, float],
        began: float,
        ended: float,
        args: Mapping[str, Any],
    ) -> None:
        """`ready` is when each rank submitted it."""
        # A quick rank submits a name again before this one has ended it, but a row's spans nest.
        earliest = min(self._last_ends.get(name, self._start), began)
        self._last_ends[name] = ended
        first = max(min(ready.values(), default=began), earliest)
        self._add("B", name, first, name=f"NEGOTIATE_{kind}")
        for rank, when in sorted(ready.items(), key=lambda item: item[1]):
            self._add("X", name, max(when, earliest), name=str(rank), dur=0)
        self._add("E", name, began)
        self._add("B", name, began, name=kind)
        self._add("B", name, began, name=f"{transport}_{kind}")
        self._add("E", name, ended)
        self._add("E", name, ended, args=dict(args))

    def wait(self, rank: int, name: str, began: float, ended: float) -> None:
        if began >= self._start:
            duration = round((ended - began) * 1e6)
            args = {"rank": rank, "for": name}
            self._add("X", f"rank {rank}", began, name="WAIT", dur=duration, args=args)

    def step(self, rank: int, name: str, when: float) -> None:
        if when >= self._start:
            self._add(
                "i", f"rank {rank}", when, name="STEP", s="p", args={"rank": rank, "of": name}
            )

    def cycle(self, when: float) -> None:
        if self.mark_cycles:
            microseconds = max(0, round((when - self._start) * 1e6))
            event = {"ph": "i", "name": "CYCLE_START", "s": "g", "ts": microseconds, "pid": 0}
            self._events.append(event)

    def flush(self) -> None:
        """One write replaces the closing bracket, so a kill leaves the old file or the new."""
        events: Sequence[Any] = self._events
        if events:
            self._events = []
            self._file.seek(-len(_END), os.SEEK_END)
            self._file.write("".join(f",\n{json.dumps(event)}" for event in events).encode() + _END)

    def close(self) -> None:
        self._file.close()
