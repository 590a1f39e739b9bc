"""The worker processes of one host: starting them, relaying output, and leaving none behind."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from hvdp.control.codec import Message
from hvdp.control.messages import Inspect
from hvdp.control.network import start_thread
from hvdp.control.process_probe import STOPPED, ProcessProbe
from hvdp.launch.messages import Exited, Output, Started

KILL_SECONDS = 5.0
_DRAIN_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0


class Processes:
    """Reaps every child of this process, so only an agent may make one.

    Call `start` from the main thread: Linux ends a worker when the thread that started it ends.
    Other threads reap, relay output and call `report`; `_changed` guards what they share.
    """

    def __init__(self, report: Callable[[Message], None]) -> None:
        self._report = report
        self._changed = threading.Condition()
        self._running: dict[int, tuple[int, subprocess.Popen[bytes], list[threading.Thread]]] = {}
        self._unreported = 0
        self._probe = ProcessProbe()
        # Orphaned descendants then become this process's children, and can still be found.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        start_thread(self._reap)

    def start(
        self,
        rank: int,
        command: list[str],
        env: dict[str, str],
        stdin: int | None,
        keep: Sequence[int],
        cpus: Sequence[int],
    ) -> None:
        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            if cpus:
                os.sched_setaffinity(0, cpus)

        with self._changed:
            process = subprocess.Popen(
                command,
                env=env,
                stdin=stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=keep,
                start_new_session=True,
                preexec_fn=prepare,
            )
            relays = [
                start_thread(self._relay, rank, stream, getattr(process, stream))
                for stream in ("stdout", "stderr")
            ]
            self._running[process.pid] = (rank, process, relays)
            self._unreported += 1
            self._changed.notify_all()
        self._report(Started(rank, process.pid))

    def send_signal(self, number: int, rank: int | None = None) -> None:
        """Signals one rank or all. Their children get only the signals that end a job."""
        with self._changed:
            for pid, (its_rank, _, _) in self._running.items():
                if rank is not None and rank != its_rank:
                    continue
                if number in (signal.SIGTERM, signal.SIGKILL):
                    _signal_group(pid, number)
                    _signal_group(pid, signal.SIGCONT)
                else:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)

    def stopped(self) -> list[int]:
        with self._changed:
            ranks = {rank: Inspect(pid, children=True) for pid, (rank, *_) in self._running.items()}
        return [rank for rank, ask in ranks.items() if self._probe.inspect(ask).state in STOPPED]

    def end_all(self, *, sweep: bool) -> None:
        """SIGTERM, then SIGKILL. `sweep` also ends descendants that made sessions of their own."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.send_signal(number)
            with self._changed:
                self._changed.wait_for(lambda: not self._running, KILL_SECONDS)
        with self._changed:
            self._changed.wait_for(lambda: not self._unreported, KILL_SECONDS)
        if sweep:
            _end_descendants()

    def _relay(self, rank: int, stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(1 << 16):
                self._report(Output(rank, stream, data))

    def _reap(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._running)
            try:
                pid, status = os.wait()
            except ChildProcessError:
                continue
            with self._changed:
                entry = self._running.pop(pid, None)
                self._changed.notify_all()
            if entry:
                entry[1].returncode = os.waitstatus_to_exitcode(status)
                start_thread(self._report_exit, *entry)

    def _report_exit(
        self, rank: int, process: subprocess.Popen[bytes], relays: list[threading.Thread]
    ) -> None:
        # The rank's children may hold its pipes. They get a moment: one may be freeing memory.
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + _DRAIN_SECONDS
            for relay in relays:
                relay.join(max(deadline - time.monotonic(), 0))
            _signal_group(process.pid, number)
        for relay, pipe in zip(relays, (process.stdout, process.stderr), strict=True):
            if pipe and _has_no_writer(pipe):
                relay.join()  # only a slow reader of the launcher's output holds it up
        # A shell around the rank turns the signal into an exit code.
        killed = process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
        starved = killed and self._probe.inspect(Inspect(None)).out_of_memory
        self._report(Exited(rank, process.returncode, starved))
        with self._changed:
            self._unreported -= 1
            self._changed.notify_all()


def _has_no_writer(pipe: IO[bytes]) -> bool:
    poll = select.poll()
    try:
        poll.register(pipe, select.POLLHUP)
    except ValueError:  # closed by its relay
        return True
    return bool(poll.poll(0))


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _end_descendants() -> None:
    import psutil

    for end in (psutil.Process.terminate, psutil.Process.kill):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                end(process)
        psutil.wait_procs(descendants, timeout=1.0)


def usable_cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    import psutil

    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                counts.append(max(quota // period, 1))
    return min(counts)
