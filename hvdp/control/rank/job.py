"""One rank's membership of a job, under any launcher or none."""

import atexit
import contextlib
import functools
import operator
import os
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from hvdp._version import __version__
from hvdp.control import environment, mpi
from hvdp.control.client import CoordinatorClient
from hvdp.control.environment import Launcher
from hvdp.control.messages import Get, Goodbye, GroupFailed, Join, Leave, Loss, Put, RankLeft
from hvdp.control.net import network, wire
from hvdp.control.process import exits
from hvdp.control.rank import elastic_client, rendezvous
from hvdp.control.rank.heartbeat import start_heartbeat
from hvdp.control.stalls import RankSnapshot, Waited
from hvdp.control.timeouts import Timeouts
from hvdp.errors import PeerError
from hvdp.log import log

_FAREWELL_SECONDS = 5.0
_DEFAULTS = Timeouts()
_open_jobs: list["JoinedJob"] = []
_first_join = threading.Lock()


class JoinedJob:
    """Who the ranks are, a key-value store among them, and word of their ends.

    Any thread may call its methods. The heartbeat and the callbacks run on threads of their own.
    """

    def __init__(
        self,
        rank: int,
        hosts: list[str],
        *,
        backend: str = "auto",
        mpi_comm: Any = None,
        address: str = network.LOOPBACK,
        client: CoordinatorClient | None = None,
        timeouts: Timeouts = _DEFAULTS,
        place: environment.Placement | None = None,
    ) -> None:
        place = place or environment.place_ranks(hosts)[rank]
        self.rank, self.size = rank, place.size
        self.local_rank, self.local_size = place.local_rank, place.local_size
        self.cross_rank, self.cross_size = place.cross_rank, place.cross_size
        self.hosts, self.address = hosts, address
        self.backend, self.mpi_comm = backend, mpi_comm
        self.secret = client.endpoint.secret if client else wire.make_secret()
        self.loss: Loss | None = None
        self._client = client
        self._values: dict[str, bytes] = {}  # the store of a job with no coordinator
        self._pid = os.getpid()
        self._sample: Callable[[], RankSnapshot | None] = lambda: None
        self.waited: Callable[[], Waited | None] = lambda: None
        if client:
            start_heartbeat(client, timeouts, address, lambda: (self._sample(), self.waited()))
            _open_jobs.append(self)

    def report_waits(self, sample: Callable[[], RankSnapshot | None]) -> None:
        """Has a background thread tell the job's monitor, about once a second, what this gives."""
        self._sample = sample

    def put(self, key: str, value: bytes) -> None:
        if self._client:
            self._client.call(Put(key, value))
        else:
            self._values[key] = value

    def put_first(self, key: str, value: bytes) -> bytes:
        """The value of whichever rank has called this first with the key."""
        return self._client.call(Put(key, value, only_if_first=True)) if self._client else value

    def get(self, key: str, source: int | None = None) -> bytes:
        """Waits for the key without limit; raises PeerError once it cannot come any more.

        That is when the job has failed, every other rank has left, or `source`, the rank that
        would put the key, has left.
        """
        if key in self._values:
            return self._values[key]
        if self._client is None:
            raise PeerError(f"No other rank exists that could provide {key!r}.")
        try:
            return self._client.call(Get(key, source))
        except PeerError:
            self.note_loss(Loss(source))
            raise

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Calls back once, on a background thread, when a rank died or the coordinator is lost.

        A failure from before this call is delivered too.
        """
        once = threading.Lock()

        def handle(event: GroupFailed) -> None:
            if once.acquire(blocking=False):
                callback(event.text)

        if self._client:
            self._client.subscribe(GroupFailed, handle)

    def note_loss(self, loss: Loss) -> None:
        """The first is reported when this rank ends, so that the launcher blames the right one."""
        self.loss = self.loss or loss

    def on_leave(self, callback: Callable[[int, Goodbye | None], None]) -> None:
        """Calls back for ranks that leave or have left, if that limits what others can finish."""
        if self._client:
            self._client.subscribe(RankLeft, lambda event: callback(event.rank, event.goodbye))

    def close(self, goodbye: Goodbye | None = None) -> None:
        """Leaves. Harmless when repeated or in a forked child. Never finalises MPI."""
        if self._client and self._pid == os.getpid() and self in _open_jobs:
            _open_jobs.remove(self)
            self._tell(Leave(exits.error_in_flight(self.loss), False, self.loss, goodbye))
            self._client.close()
            rendezvous.release_rank()

    def _tell(self, farewell: Leave) -> None:
        if self._client:
            with contextlib.suppress(PeerError, futures.TimeoutError):
                self._client.request(farewell).result(_FAREWELL_SECONDS)


def join_job(comm: Any = None) -> JoinedJob:
    """Blocks until every rank has called it. Each call gets a fresh key space.

    `comm` is a list of world ranks or an mpi4py communicator; those ranks alone call, and become
    the whole job, numbered from 0 in that order.
    """
    backend = environment.read_backend()
    launcher = rendezvous.find_launcher()
    by_mpi = _started_by_mpi(launcher, "mpi" if mpi.is_communicator(comm) else backend)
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
        return JoinedJob(0, [socket.gethostname()], backend=backend, mpi_comm=mpi_comm())
    # An alltoall connects every pair of ranks, and so does PyTorch before 2.8 for each Gloo group.
    network.allow_connections(8 * len(ranks))
    timeouts = Timeouts.from_environment()
    client, hosts, seen_at = _meet(launcher, ranks, mpi_comm, timeouts)
    rank, address = ranks.index(launcher.rank), network.LOOPBACK
    if len(set(hosts)) > 1:
        address = os.environ.get(environment.OWN_ADDRESS) or seen_at
        log("INFO", f"Rank {rank} has the address {address}.")
    return JoinedJob(
        rank,
        hosts,
        backend=backend,
        mpi_comm=mpi_comm(),
        address=address,
        client=client,
        timeouts=timeouts,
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
    launcher: Launcher, ranks: list[int], mpi_comm: Callable[[], Any], timeouts: Timeouts
) -> tuple[CoordinatorClient, list[str], str]:
    """Also returns every rank's host, and the address at which the coordinator sees this one."""
    host, machine = _identify_host(launcher)
    meeting = rendezvous.Meeting(launcher, ranks, machine, timeouts)
    join = Join(tuple(ranks), launcher.rank, host, os.getpid(), __version__, timeouts, machine)
    with contextlib.ExitStack() as stack:
        with rendezvous.warning_of_delay(meeting):
            endpoint = stack.enter_context(rendezvous.find_coordinator(meeting, mpi_comm))
        client = CoordinatorClient(endpoint)
        try:
            welcome = client.request(join)
            # MPI starts only now, so that the coordinator can name a rank that it waits for.
            mpi_comm()
            return client, welcome.result().hosts, welcome.result().address
        except BaseException:
            client.close()
            raise


def _identify_host(launcher: Launcher) -> tuple[str, str]:
    """This host's name, and a text that is equal on exactly the ranks that share the host."""
    name = socket.gethostname()
    if launcher.kind == "horovodrun":
        return os.environ.get("HOROVOD_HOSTNAME", name), ""
    stack = network.stack_id()
    # srun and mpirun share a node's GPUs among its tasks, even if each is in its own container.
    return name, stack if stack and launcher.kind in ("srun", "mpirun") else f"{name} {stack}"


def _started_by_mpi(launcher: Launcher | None, backend: str) -> bool:
    wanted = backend == "mpi"
    if launcher is None:
        return wanted or any(name in os.environ for name in environment.MPI_RANK_VARIABLES)
    if environment.is_slurm_task(launcher):
        # A site's MpiDefault offers MPI to every step, even to a shell or a notebook.
        if wanted or not environment.is_mpi_offered():
            return wanted
        if launcher.size == 1:
            return mpi.loaded_module() is not None
        return backend != "gloo" or mpi.can_start(launcher)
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
    try:
        if isinstance(comm, str | bytes):
            raise TypeError
        given = [] if comm is None else [operator.index(each) for each in comm]
    except TypeError:
        problem = f"init(comm=...) takes a list of ranks or an mpi4py communicator, not {comm!r}."
        raise ValueError(problem) from None
    ranks = given or list(range(size))
    if len(set(ranks)) < len(ranks) or not all(0 <= each < size for each in ranks):
        raise ValueError(f"init(comm={ranks}) needs distinct ranks from 0 to {size - 1}.")
    if rank not in ranks:
        raise ValueError(f"Rank {rank} called init(comm={ranks}), which only those ranks may do.")
    return ranks


def _install_exit_hooks(by_mpi: bool) -> None:
    """A clean exit is a goodbye; an uncaught exception is a death that names its cause."""
    if _first_join.acquire(blocking=False):
        exits.on_failure(_report_end, at_once=by_mpi)
        atexit.register(_close_jobs)


def _report_end(error: BaseException) -> None:
    """Tells the other ranks why this one is ending."""
    exits.flush_streams()
    for job in _open_jobs:
        job._tell(Leave(exits.describe(error, job.loss), True, job.loss))
    mpi.abort_at_exit(exits.exit_code(error))


def _close_jobs() -> None:
    for job in list(_open_jobs):
        job.close()
    if mpi.aborting.is_set() and environment.STARTED_BY_MPI in os.environ:
        exits.flush_streams()
        os._exit(1)  # under horovodrun this ends the job, without the noise that MPI_Abort makes
