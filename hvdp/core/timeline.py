"""Writes the timeline: a Chrome trace that is valid after every write. See docs/timeline.md."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

FORMAT_VERSION = 2
DATA, SCRIPT = "DATA", "SCRIPT"
"""The kinds of sampled spans: in a data loader, and in other code outside the model."""
_END = b"\n]\n"
_ROW_NAME = b'{"name": "process_name"'
_HEADER_BYTES = 16 << 20  # it has the name of each rank's host


class Timeline:
    """Times are in seconds on rank 0's clock. Opening it and `flush` may raise `OSError`."""

    def __init__(
        self,
        path: str,
        start: float,
        group: Mapping[str, Any],
        mark_cycles: bool,
        job: str = "",
    ) -> None:
        """`group` describes the ranks. A file of the same `job` is continued, any other erased."""
        self.path, self.mark_cycles = path, mark_cycles
        self._start = start
        self._pids: dict[str, int] = {}
        self._last_ends: dict[str, float] = {}
        self._events: list[dict[str, Any]] = []
        self._length = 0
        """Of the file without its closing bracket."""
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with suppress(OSError, ValueError, LookupError, TypeError):
            self._length = self._read_earlier(job) if job and os.path.isfile(path) else 0
        if self._length:
            self._mark("GROUP", start, args=dict(group))
            data = b""
        else:
            self._start, self._pids = start, {}
            args = {"start_time_since_epoch_in_micros": int(start * 1e6), "name": "hvdp"}
            header = {"name": "process_name", "ph": "M", "pid": 0}
            header["args"] = {**args, "hvdp_format": FORMAT_VERSION, "job": job, **group}
            data = b"[\n" + json.dumps(header).encode()
        self._file = open(path, "r+b" if self._length else "wb", buffering=0)  # noqa: SIM115
        try:
            if self._length:
                self._file.truncate(self._length)
            self._append(data)
            self.flush()
        except OSError:
            self.close()
            raise

    def _read_earlier(self, job: str) -> int:
        """Learn the rows that this job has written so far. Returns where its last event ends."""
        with open(self.path, "rb") as file:
            if file.read(2) != b"[\n":
                return 0
            header = json.loads(file.readline(_HEADER_BYTES).rstrip(b",\n"))["args"]
            if header["job"] != job:
                return 0
            self._start = header["start_time_since_epoch_in_micros"] / 1e6
            length = position = file.seek(0)
            for line in file:
                # A writer that was killed may have left its last line unfinished.
                if line.endswith((b"},\n", b"}\n")):
                    length = position + len(event := line.rstrip(b",\n"))
                    if line.startswith(_ROW_NAME) and (row := json.loads(event))["pid"]:
                        self._pids[row["args"]["name"]] = row["pid"]
                position += len(line)
        return length

    def _microseconds(self, when: float) -> int:
        return max(0, round((when - self._start) * 1e6))

    def _mark(self, name: str, when: float, **fields: Any) -> None:
        """An instant that concerns all rows."""
        event = {"ph": "i", "name": name, "s": "g", "ts": self._microseconds(when), "pid": 0}
        self._events.append(event | fields)

    def _add(self, phase: str, row: str, when: float, **fields: Any) -> None:
        pid = self._pids.get(row)
        if pid is None:
            pid = self._pids[row] = len(self._pids) + 1
            for what, args in (("name", {"name": row}), ("sort_index", {"sort_index": pid})):
                self._events.append(
                    {"name": f"process_{what}", "ph": "M", "pid": pid, "args": args}
                )
        self._events.append({"ph": phase, "ts": self._microseconds(when), "pid": pid, **fields})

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

    def activity(self, rank: int, kind: str, place: str, began: float, ended: float) -> None:
        """Sampled spans need not nest with the waits, so they have a row of their own."""
        if began >= self._start:
            duration, args = round((ended - began) * 1e6), {"rank": rank, "at": place}
            self._add("X", f"script of rank {rank}", began, name=kind, dur=duration, args=args)

    def step(self, rank: int, name: str, when: float) -> None:
        if when >= self._start:
            self._add(
                "i", f"rank {rank}", when, name="STEP", s="p", args={"rank": rank, "of": name}
            )

    def cycle(self, when: float) -> None:
        if self.mark_cycles:
            self._mark("CYCLE_START", when)

    def flush(self) -> None:
        events, self._events = self._events, []
        # A rank 0 that was frozen and has been replaced must not write over its successor.
        if events and self._file.seek(0, os.SEEK_END) == self._length + len(_END):
            self._append("".join(f",\n{json.dumps(event)}" for event in events).encode())

    def _append(self, data: bytes) -> None:
        """One write replaces the closing bracket, so a kill leaves the old file or the new."""
        self._file.seek(self._length)
        rest = data + _END
        try:
            while rest:  # a full disk takes a part, and gives its error only for the next
                rest = rest[self._file.write(rest) :]
        except OSError:
            with suppress(OSError):
                self._file.truncate(self._length and self._length + len(_END))
                self._file.seek(self._length)
                self._file.write(_END if self._length else b"[]\n")
            raise
        self._length += len(data)

    def close(self) -> None:
        with suppress(OSError):  # a network folder may repeat the error of an earlier write
            self._file.close()
