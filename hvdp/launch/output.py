"""The ranks' output: whole lines, each marked with its rank."""

import contextlib
import os
import re
import select
import sys
import threading
import time
from pathlib import Path

from hvdp.launch.errors import UsageError
from hvdp.launch.plan import LaunchPlan
from hvdp.log import printable

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE = 1 << 20
_READER_SECONDS = 3.0
_write_lock = threading.Lock()
_abandoned: set[int] = set()
is_stopping = threading.Event()
"""Set by a signal that ends the job. A reader that has stopped must then not hold up the exit."""
lost: dict[str, str] = {}
"""For each stream on which some of the ranks' output was lost, the reason."""


def fill_closed_streams() -> None:
    """After `>&-`, the next file or socket to be opened would take the stream's number."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


def say(text: str) -> None:
    """One line from the launcher itself."""
    relay(f"horovodrun: {text}\n")


def relay(text: str) -> None:
    """What a program that the launcher runs, other than a rank, has printed."""
    with contextlib.suppress(OSError):
        show(printable(text, lines=True).encode(), "stderr")


def show(data: bytes, stream: str = "stdout") -> None:
    """Waits for as long as the reader does, and raises OSError if the data cannot be written."""
    target = getattr(sys, stream)
    if target is None or getattr(target, "closed", False):
        return
    with _write_lock:
        target.flush()
        if target is getattr(sys, f"__{stream}__"):
            # Python's buffer would keep what cannot be written, and complain of it at the exit.
            write_all(target.fileno(), data)
        elif hasattr(target, "buffer"):
            target.buffer.write(data)
        else:  # a notebook
            target.write(data.decode(errors="replace"))
        target.flush()


def write_all(descriptor: int, data: bytes) -> None:
    """Writes no more at a time than a pipe takes at once, so that it can always give up."""
    view = memoryview(data)
    while view:
        seconds = 0 if is_stopping.is_set() and descriptor in _abandoned else _READER_SECONDS
        if select.select([], [descriptor], [], seconds)[1]:
            _abandoned.discard(descriptor)
            with contextlib.suppress(BlockingIOError):  # another writer may have set O_NONBLOCK
                view = view[os.write(descriptor, view[: select.PIPE_BUF]) :]
        elif is_stopping.is_set():
            _abandoned.add(descriptor)
            return


class RankOutput:
    """One stream of one rank. A carriage return ends a line too, so progress bars move."""

    def __init__(self, rank: int, stream: str, path: Path | None, timestamps: bool) -> None:
        self.last_line = ""
        self.lacks_reader = False
        """Whether the launcher's stream is a pipe that has been closed, as by `head`."""
        self._stream = stream
        self._prefix = f"[{rank}]<{stream}>:".encode()
        self._path = path
        self._timestamps = timestamps
        self._unfinished = b""
        self._after_return = False
        if path:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
            except OSError as error:
                raise UsageError(
                    f"--output-filename: cannot write {path}: {error.strerror}"
                ) from None

    def feed(self, data: bytes) -> None:
        data = self._unfinished + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, self._unfinished = _LINE.findall(data, 0, end), data[end:]
        self._emit(lines)
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        if self._unfinished or self._after_return:
            self._emit([self._unfinished + b"\n"])
            self._unfinished = b""

    def _emit(self, lines: list[bytes]) -> None:
        prefix = (time.asctime().encode() if self._timestamps else b"") + self._prefix
        parts = []
        for line in lines:
            parts.append(line if self._after_return and line == b"\n" else prefix + line)
            self._after_return = line.endswith(b"\r")
        for line in reversed(lines):
            if line.strip():
                self.last_line = line.strip()[:500].decode(errors="replace")
                break
        if parts:
            self._deliver(b"".join(parts))

    def _deliver(self, data: bytes) -> None:
        try:
            show(data, self._stream)
        except BrokenPipeError:
            self.lacks_reader = True
        except OSError as error:
            if self._stream not in lost:
                lost[self._stream] = error.strerror or str(error)
                say(f"cannot write to {self._stream}: {lost[self._stream]}; the job goes on")
        if self._path:
            try:
                with self._path.open("ab") as file:
                    file.write(data)
            except OSError as error:
                reason = lost[f"output in {self._path}"] = error.strerror or str(error)
                say(f"cannot write {self._path} any more: {reason}; the job goes on")
                self._path = None


def open_outputs(rank: int, plan: LaunchPlan) -> dict[str, RankOutput]:
    size = plan.elastic.start_size if plan.elastic else plan.size
    name, directory = f"rank.{rank:0{len(str(size - 1))}}", plan.output_directory
    paths = {s: Path(directory, name, s) if directory else None for s in ("stdout", "stderr")}
    return {s: RankOutput(rank, s, path, plan.timestamps) for s, path in paths.items()}
