"""One rank's membership of a job, under any launcher or none."""

import atexit
import contextlib
import dataclasses
import functools
import operator
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent import futures
from types import TracebackType
from typing import Any

from hvdp._version import __version__
from hvdp.control import (
    elastic_client,
    environment,
    exits,
    hints,
    master,
    mpi,
    network,
    rendezvous,
    stacks,
    wire,
)
from hvdp.control.environment import Launcher
from hvdp.control.limits import Limits
from hvdp.control.link import Link
from hvdp.control.pulse import Pulse
from hvdp.control.reminder import remind_after
from hvdp.errors import PeerError

__all__ = ["Job", "join_job"]

_FAREWELL_SECONDS = 5.0
_open_jobs: list["Job"] = []
_hooked_pid: int | None = None


class Job:
    """Who the ranks are, a key-value store among them, and word of their ends."""

    def __init__(
        self,
        rank: int,
        hosts: list[str],
        *,
        backend: str = "auto",
        mpi_comm: Any = None,
        address: str = network.LOOPBACK,
        link: Link | None = None,
        limits: Limits | None = None,
        place: environment.Placement | None = None,
    ) -> None:
        place = place or environment.place_ranks(hosts)[rank]
        self.rank, self.size = rank, place.size
        self.local_rank, self.local_size = place.local_rank, place.local_size
        self.cross_rank, self.cross_size = place.cross_rank, place.cross_size
        self.hosts = hosts
        self.backend = backend
        self.mpi_comm = mpi_comm
        self.address = address
        self._link = link
        self._values: dict[str, bytes] = {}  # the store of a job with no coordinator
        self._pid = os.getpid()
        self._pulse = Pulse(link, limits or Limits(), address) if link else None
        if link:
            _open_jobs.append(self)

    def report_waits(self, sample: Callable[[], wire.Message | None]) -> None:
        """Has a background thread tell the job's monitor, about once a second, what this gives."""
        if self._pulse:
            self._pulse.sample = sample

    def put(self, key: str, value: bytes) -> None:
        if self._link:
            self._link.put(key, value)
        else:
            self._values[key] = value

    def get(self, key: str, source: int | None = None) -> bytes:
        """Waits for the key without limit; raises PeerError once it cannot come any more.

        That is when the job has failed, every other rank has left, or `source`, the rank that
        would put the key, has left.
        """
        if self._link:
            return self._link.get(key, source)
        if key not in self._values:
            raise PeerError(f"No other rank exists that could provide {key!r}.")
        return self._values[key]

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Calls back once, on a background thread, when a rank died or the coordinator is lost.

        A failure from before this call is delivered too.
        """
        once = threading.Lock()

        def handle(event: wire.Message) -> None:
            if event["event"] == "failure" and once.acquire(blocking=False):
                callback(event["text"])

        if self._link:
            self._link.subscribe(handle)

    def on_leave(self, callback: Callable[[int], None]) -> None:
        """Calls back with each rank that says goodbye, or has said so already."""

        def handle(event: wire.Message) -> None:
            if event["event"] == "leave":
                callback(event["rank"])

        if self._link:
            self._link.subscribe(handle)

    def close(self) -> None:
        """Says goodbye. Harmless when repeated or in a forked child. Never finalises MPI."""
        if self._link and self._pid == os.getpid() and self in _open_jobs:
            _open_jobs.remove(self)
            error = _error_in_flight()
            self._tell("goodbye", **({"during": _describe(error)} if error else {}))
            self._link.close()
            master.release_rank()

    def _tell(self, op: str, **fields: Any) -> None:
        if self._link:
            with contextlib.suppress(PeerError, futures.TimeoutError):
                self._link.submit(op, **fields).result(_FAREWELL_SECONDS)


def join_job(comm: Any = None) -> Job:
    """Blocks until every rank has called it. Each call gets a fresh key space.

    `comm` is a list of world ranks or an mpi4py communicator; those ranks alone call, and become
    the whole job, numbered from 0 in that order.
    """
    backend = environment.read_backend()
    launcher = environment.detect_launcher()
    by_mpi = _started_by_mpi(launcher, wanted=backend == "mpi" or mpi.is_communicator(comm))
    launcher = _with_known_size(launcher, by_mpi)
    worker, place = elastic_client.current(), None
    if launcher.size > 1 or launcher.kind == "horovodrun":
        _install_exit_hooks(by_mpi)
    if worker is None:
        ranks = _ranks(comm, launcher)
    elif by_mpi or comm not in (None, [], ()):
        raise ValueError("The launcher chooses the ranks of an elastic job, so leave `comm` out.")
    else:
        place = worker.next_group()
        ranks, launcher = worker.workers, Launcher(launcher.kind, worker.worker, place.size)

    @functools.cache
    def mpi_comm() -> Any:
        if not by_mpi or mpi.is_communicator(comm):
            return comm if by_mpi else None
        return mpi.communicator_of(ranks, mpi.start_world(launcher))

    if len(ranks) == 1 and launcher.kind != "horovodrun":
        return Job(0, [socket.gethostname()], backend=backend, mpi_comm=mpi_comm())
    limits = Limits.from_environment()
    link, welcome = _meet(launcher, ranks, mpi_comm, limits)
    address = os.environ.get(environment.OWN_ADDRESS) or welcome["address"]
    return Job(
        ranks.index(launcher.rank),
        welcome["hosts"],
        backend=backend,
        mpi_comm=mpi_comm(),
        address=address if len(set(welcome["hosts"])) > 1 else network.LOOPBACK,
        link=link,
        limits=limits,
        place=place,
    )


def _with_known_size(launcher: Launcher | None, by_mpi: bool) -> Launcher:
    """A job of one comes about only if no launcher has said otherwise, or if one asked for it."""
    asked_for = launcher is not None and launcher.kind != "srun"
    if launcher is None and by_mpi:
        world = mpi.start_world(None)
        launcher = Launcher("mpirun", world.rank, world.size)
    launcher = launcher or Launcher("", 0, 1)
    if launcher.size == 1 and not asked_for:
        environment.require_alone()
    return launcher


def _meet(
    launcher: Launcher, ranks: list[int], mpi_comm: Callable[[], Any], limits: Limits
) -> tuple[Link, wire.Message]:
    host = socket.gethostname()
    if launcher.kind == "horovodrun":
        host = os.environ.get("HOROVOD_HOSTNAME", host)
    with contextlib.ExitStack() as stack:
        with _warning_of_delay(launcher, ranks, limits):
            endpoint = stack.enter_context(
                rendezvous.find_coordinator(launcher, ranks, host, mpi_comm, limits)
            )
        link = Link(endpoint)
        try:
            who = {"rank": launcher.rank, "host": host, "pid": os.getpid(), "version": __version__}
            welcome = link.submit(
                "join", b"", ranks=ranks, limits=dataclasses.asdict(limits), **who
            )
            # MPI starts only now, so that the coordinator can name a rank that it waits for.
            mpi_comm()
            return link, welcome.result()[0]
        except BaseException:
            link.close()
            raise


def _warning_of_delay(
    launcher: Launcher, ranks: list[int], limits: Limits
) -> contextlib.AbstractContextManager[None]:
    """These launchers make ranks wait before a coordinator exists that could name the late ones."""
    speaks = limits.check and launcher.rank in (ranks[0], ranks[-1])
    if not speaks or launcher.kind not in ("mpirun", "torchrun") or mpi.loaded_module():
        return contextlib.nullcontext()
    return remind_after(
        limits.warning,
        f"hvdp: rank {launcher.rank} has waited {limits.warning:g} s for other ranks to reach "
        "hvd.init(); still waiting.",
    )


def _started_by_mpi(launcher: Launcher | None, *, wanted: bool) -> bool:
    if launcher is None:
        return wanted or any(name in os.environ for name in environment.MPI_RANK_VARIABLES)
    if launcher.kind == "srun":
        return wanted or "PMIX_RANK" in os.environ
    if launcher.kind == environment.ENV_LAUNCHER:
        return wanted  # and start_world() then checks that MPI sees as many ranks
    if launcher.kind == "mpirun" or environment.STARTED_BY_MPI in os.environ:
        return True
    if launcher.size > 1 and (wanted or (launcher.kind == "horovodrun" and mpi.loaded_module())):
        raise ValueError(
            f"This script uses MPI, but {launcher.kind} started its {launcher.size} ranks without "
            "it, so each has a COMM_WORLD of its own. Start it with `horovodrun --mpi` or mpirun."
        )
    return wanted


def _ranks(comm: Any, launcher: Launcher) -> list[int]:
    """The members of the job, in order, as the launcher numbers them."""
    if mpi.is_communicator(comm):
        return mpi.world_ranks(comm, mpi.start_world(launcher))
    rank, size = launcher.rank, launcher.size
    problem = f"init(comm=...) takes a list of ranks or an mpi4py communicator, not {comm!r}."
    if comm is None:
        return list(range(size))
    if not isinstance(comm, Iterable) or isinstance(comm, str | bytes):
        raise ValueError(problem)
    try:
        ranks = [operator.index(each) for each in comm] or list(range(size))
    except TypeError:
        raise ValueError(problem) from None
    if len(set(ranks)) < len(ranks) or not all(0 <= each < size for each in ranks):
        raise ValueError(f"init(comm={ranks}) needs distinct ranks from 0 to {size - 1}.")
    if rank not in ranks:
        raise ValueError(f"Rank {rank} called init(comm={ranks}), which only those ranks may do.")
    return ranks


def _install_exit_hooks(by_mpi: bool) -> None:
    """A clean exit is a goodbye; an uncaught exception is a death that names its cause."""
    global _hooked_pid
    if _hooked_pid is not None:
        return
    _hooked_pid = os.getpid()
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if os.getpid() == _hooked_pid and not (hasattr(sys, "ps1") or sys.flags.inspect):
            report_exception(error)
            mpi.abort_at_exit()

    sys.excepthook = hook
    if by_mpi:
        exits.on_failing_exit(_report_exit)
    atexit.register(_close_jobs)


def _error_in_flight() -> BaseException | None:
    """Under `finally: shutdown()`, or another library's excepthook, ours comes late or never."""
    is_exiting = not threading.main_thread().is_alive()
    error = getattr(sys, "last_value", None) if is_exiting else sys.exc_info()[1]
    return error if isinstance(error, Exception) else None


def report_exception(error: BaseException) -> None:
    """Tells the other ranks that this one is ending because of `error`."""
    _report_end(**_describe(error))


def _describe(error: BaseException) -> dict[str, Any]:
    text = "".join(traceback.format_exception_only(error)).strip()
    if len(text) > 2000:  # frameworks put the original error last
        text = f"{text[:1000]} ... {text[-1000:]}"
    text += hints.for_error(error)
    frames = traceback.extract_tb(error.__traceback__)
    where = stacks.call_site(stacks.Place(f.filename, f.lineno or 0, f.name) for f in frames)
    # TensorFlow and JAX pass on a callback's exception as text inside one of their own.
    after_peer = f"{PeerError.__name__}: " in "".join(traceback.format_exception(error))
    after_peer |= isinstance(error, PeerError)
    return {"text": f"raised {text}", "where": where, "after_peer": after_peer}


def _report_exit(status: object) -> None:
    if os.getpid() == _hooked_pid and not sys.flags.inspect:
        code, words = (
            (status, "") if isinstance(status, int) else (1, f"; its last words: {status}")
        )
        _report_end(f"exited with code {code}{words}", "", after_peer=False)
        mpi.abort_at_exit(code)


def _report_end(text: str, where: str, after_peer: bool) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    for job in _open_jobs:
        job._tell("raised", text=text, where=where, after_peer=after_peer)


def _close_jobs() -> None:
    for job in list(_open_jobs):
        job.close()
    mpi.leave_if_aborting()
