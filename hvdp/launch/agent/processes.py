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
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import IO

import psutil

from hvdp.control.net.codec import Message
from hvdp.control.process.cgroups import OomKills
from hvdp.launch.errors import describe_exit
from hvdp.launch.messages import KILL_SECONDS, Exited, Output, Started
from hvdp.launch.mpi_proxy import Identity
from hvdp.threads import start_thread

_DRAIN_SECONDS = 0.5
_RESUME_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: 0


@dataclass
class _RankProcess:
    """The process that the command became. It leads a group, which holds its descendants."""

    rank: int
    process: subprocess.Popen[bytes]
    relays: list[threading.Thread]
    awaited: list[psutil.Process] | None = None  # after `stop`, the members that got the signal


class Processes:
    """Reaps every child of this process, so only an agent may make one.

    Call `start` from the main thread: Linux ends a worker when the thread that started it ends.
    Other threads reap, relay output and call `report`; `_changed` guards what they share.
    """

    def __init__(self, report: Callable[[Message], None]) -> None:
        self._report = report
        self._changed = threading.Condition()
        self._workers: dict[int, _RankProcess] = {}  # by process id, until the exit is reported
        self._oom_kills = OomKills()
        # Orphaned descendants then become this process's children, and can still be found.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        start_thread(self._reap)

    def start(
        self, command: list[str], env: dict[str, str], stdin: int | None, identity: Identity
    ) -> None:
        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if identity.cpus:
                os.sched_setaffinity(0, identity.cpus)

        rank = identity.rank
        with self._changed:
            process = subprocess.Popen(
                command,
                env=env,
                stdin=stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=identity.descriptors,
                start_new_session=True,
                preexec_fn=prepare,
            )
            self._report(Started(rank, process.pid))  # before any of its output, or its exit
            relays = [
                start_thread(self._relay, rank, stream, getattr(process, stream))
                for stream in ("stdout", "stderr")
            ]
            self._workers[process.pid] = _RankProcess(rank, process, relays)
            self._changed.notify_all()

    def send_signal(self, number: int, rank: int | None = None) -> None:
        """Signals one rank or all, with their children, whom only SIGUSR1 and SIGUSR2 spare."""
        with self._changed:
            for pid, worker in self._workers.items():
                if rank is not None and rank != worker.rank:
                    continue
                if number not in (signal.SIGUSR1, signal.SIGUSR2):
                    _signal_group(pid, number)
                elif worker.process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
                if number == signal.SIGTERM:
                    _signal_group(pid, signal.SIGCONT)

    def stop(self, number: int, joined: Collection[int]) -> None:
        """Passes on an outside signal, with the effect that it has on a script that runs alone.

        A terminal signals a whole group. `kill` does not, so SIGTERM spares the children of the
        `joined` processes: PyTorch raises an error in a script whose data-loading workers it kills.
        A shell around the script may die at once, and the script then still gets its time.
        """
        # Until a stopped process runs again, any of its threads may take the signal, and Python's
        # main thread would then sleep on.
        self.send_signal(signal.SIGCONT)
        time.sleep(_RESUME_SECONDS)
        with self._changed:
            spared, groups = _descendants_of(joined if number == signal.SIGTERM else ()), _groups()
            for pid, worker in self._workers.items():
                members = [each for each in groups.get(pid, ()) if each not in spared]
                if number == signal.SIGTERM:
                    for member in members:
                        with contextlib.suppress(psutil.Error):
                            member.terminate()
                else:
                    _signal_group(pid, number)
                    # A shell starts its background commands with these signals ignored.
                    members = [each for each in members if each.pid in joined]
                worker.awaited = members
            self._changed.notify_all()

    def stopped(self) -> list[int]:
        with self._changed:
            return [worker.rank for pid, worker in self._workers.items() if _is_stopped(pid)]

    def end_all(self, *, sweep: bool, grace: float = KILL_SECONDS) -> None:
        """SIGTERM, then SIGKILL. `sweep` also ends descendants that made sessions of their own."""
        for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, KILL_SECONDS)):
            self.send_signal(number)
            with self._changed:
                self._changed.wait_for(lambda: not self._workers, seconds)
        if sweep:
            _end_descendants()

    def _relay(self, rank: int, stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(1 << 16):
                self._report(Output(rank, stream, data))

    def _reap(self) -> None:
        def is_any_running() -> bool:
            return any(worker.process.returncode is None for worker in self._workers.values())

        while True:
            with self._changed:
                self._changed.wait_for(is_any_running)
            with contextlib.suppress(ChildProcessError):
                pid, status = os.wait()
                with self._changed:
                    if worker := self._workers.get(pid):
                        worker.process.returncode = os.waitstatus_to_exitcode(status)
                        start_thread(self._report_exit, worker)

    def _report_exit(self, worker: _RankProcess) -> None:
        process, relays = worker.process, worker.relays
        with self._changed:
            # If every process was signalled, the launcher's StopRanks is still on its way.
            if process.returncode == -signal.SIGTERM and _signal_group(process.pid, 0):
                self._changed.wait_for(lambda: worker.awaited is not None, _DRAIN_SECONDS)
        psutil.wait_procs(worker.awaited or [])  # SIGKILL ends this wait once the grace is over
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
        out_of_memory = killed and self._oom_kills.explain_a_death()
        self._report(Exited(worker.rank, process.returncode, out_of_memory))
        with self._changed:
            del self._workers[process.pid]
            self._changed.notify_all()


def fork_from_keeper() -> int:
    """Returns in a child, which becomes the agent, with a pipe that closes if the parent ends.

    The parent only waits. If the agent is killed, it inherits and ends the ranks' descendants.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored one would hide every exit code
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reader, writer = os.pipe()
    if (agent := os.fork()) == 0:
        os.close(writer)
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT), 0, 0, 0)  # a stopped agent must notice too
        return reader
    if code := os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1]):
        _end_descendants()
    if code < 0:
        print(f"it {describe_exit(code)}", file=sys.stderr, flush=True)
    os._exit(int(code != 0))


def _has_no_writer(pipe: IO[bytes]) -> bool:
    poll = select.poll()
    try:
        poll.register(pipe, select.POLLHUP)
    except ValueError:  # closed by its relay
        return True
    return bool(poll.poll(0))


def _is_stopped(pid: int) -> bool:
    """A stopped child counts too, since the process may be a shell."""
    with contextlib.suppress(psutil.Error):
        family = [process := psutil.Process(pid), *process.children()]
        return any(each.status() in ("stopped", "tracing-stop") for each in family)
    return False


def _signal_group(leader: int, number: int) -> bool:
    """Returns whether anyone is left in the group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
        return True
    return False


def _groups() -> dict[int, list[psutil.Process]]:
    """This process's descendants, by the leaders of their groups."""
    groups: dict[int, list[psutil.Process]] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            groups.setdefault(os.getpgid(process.pid), []).append(process)
    return groups


def _descendants_of(pids: Collection[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True) if process.pid in pids else ())
    return found


def _end_descendants() -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                end(process)
        psutil.wait_procs(descendants, timeout=1.0)
