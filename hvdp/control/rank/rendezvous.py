"""How a rank learns where the coordinator is, by the means of whichever launcher started it."""

import collections
import contextlib
import datetime
import hashlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hvdp.control import environment, mpi
from hvdp.control.environment import MAIN_GUARD_ADVICE, Launcher
from hvdp.control.net import codec, wire
from hvdp.control.net.network import LOOPBACK, Endpoint, Listener, is_loopback
from hvdp.control.process import signals
from hvdp.control.rank import admission
from hvdp.control.rank.admission import Invitation, start_coordinator
from hvdp.control.timeouts import Timeouts
from hvdp.errors import HorovodInternalError, PeerError
from hvdp.log import announce
from hvdp.threads import start_thread

_HOLDER = "HVDP_RANK_HOLDER"
# These differ between a rank's own job and another job that the rank starts.
_JOB_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PMI_FD")
_ATTEMPT_SECONDS = 5.0
_POLL_SECONDS = 0.02
# This key is no secret. It only shows that the program on MASTER_PORT is hvdp.
_KEY = b"hvdp env://"
_TIMER = """import select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    sys.exit(sys.argv[2])"""
_meetings: collections.Counter[str] = collections.Counter()
_torch_stores: list[Any] = []  # rank 0 may be the store's server, which must outlive init()
_LENT = "torch.distributed"
_lent: list[tuple[Launcher, Any]] = []


class _Announcement(codec.Message):
    world: int
    meeting: str
    invitation: Invitation


class Meeting(NamedTuple):
    """One call of `init()`."""

    launcher: Launcher
    ranks: list[int]
    host: str
    timeouts: Timeouts

    @property
    def is_first(self) -> bool:
        return self.launcher.rank == self.ranks[0]


def find_coordinator(
    meeting: Meeting, mpi_comm: Callable[[], Any]
) -> AbstractContextManager[Endpoint]:
    """The first rank starts one where needed. Leave the block once all have joined."""
    kind = meeting.launcher.kind
    if kind == "horovodrun":
        return contextlib.nullcontext(environment.read_endpoint())
    _hold_rank(meeting.launcher)
    if kind == _LENT:
        return _through_lent_store(meeting)
    if (comm := mpi_comm()) is not None:
        return contextlib.nullcontext(_through_mpi(comm, meeting.host))
    if kind == "torchrun" or (kind == environment.ENV_LAUNCHER and _torch_has_port(meeting)):
        return _through_torch_store(meeting)
    return _through_master(meeting) if kind == environment.ENV_LAUNCHER else _through_file(meeting)


@contextlib.contextmanager
def warning_of_delay(meeting: Meeting) -> Iterator[None]:
    """For launchers that make ranks wait before a coordinator exists that could name the late ones.

    The timer is a process, since MPI_Init holds the GIL.
    """
    launcher, ranks, _, timeouts = meeting
    speaks = timeouts.check and launcher.rank in (ranks[0], ranks[-1])
    if not speaks or launcher.kind not in ("mpirun", "torchrun") or mpi.loaded_module():
        yield
        return
    text = (
        f"hvdp: rank {launcher.rank} has waited {timeouts.warning:g} s for other ranks to reach "
        "hvd.init(); still waiting."
    )
    command = [sys.executable, "-I", "-S", "-c", _TIMER, str(timeouts.warning), text]
    with signals.start_helper(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def lending(store: Any, rank: int, size: int) -> Iterator[None]:
    """Inside, `init()` meets the others through a store that torch.distributed has opened.

    That store may hold MASTER_PORT, and its ranks may have been started by no launcher at all.
    """
    _lent.append((Launcher(_LENT, rank, size), store))
    try:
        yield
    finally:
        _lent.pop()


def find_launcher() -> Launcher | None:
    """A lent store outranks every launcher but horovodrun, which has a coordinator already."""
    if _lent and environment.SECRET not in os.environ:
        return _lent[-1][0]
    return environment.detect_launcher()


def _through_lent_store(meeting: Meeting) -> AbstractContextManager[Endpoint]:
    store, key, host = _lent[-1][1], _meeting_name(meeting.ranks), meeting.host
    store.set(f"{key}/host/{meeting.launcher.rank}", host)
    hosts = (store.get(f"{key}/host/{rank}") for rank in meeting.ranks)
    outside = meeting.is_first and any(each != host.encode() for each in hosts)
    return _through_store(meeting, store, key, outside)


@contextlib.contextmanager
def _through_store(meeting: Meeting, store: Any, key: str, outside: bool) -> Iterator[Endpoint]:
    """On the first rank, a thread answers the others until the block ends.

    Each draws a number that no rank has had, so the answer cannot be one from before a restart.
    torchrun's store outlives its restarts, and TORCHELASTIC_RESTART_COUNT differs between nodes.
    """
    if not meeting.is_first:
        yield admission.accept(codec.loads(Invitation, store.get(f"{key}/{store.add(key, 1)}")))
        return
    done = threading.Event()

    def answer() -> None:
        answered = 0
        while not done.wait(_POLL_SECONDS):
            while answered < store.add(key, 0):
                answered += 1
                store.set(f"{key}/{answered}", codec.dumps(invitation))

    with admission.inviting(len(meeting.ranks), outside=outside) as (endpoint, invitation):
        thread = start_thread(answer)
        try:
            yield endpoint
        finally:
            done.set()
            thread.join()


def _through_mpi(comm: Any, host: str) -> Endpoint:
    """With buffers, since mpi4py's object calls would unpickle before any secret is proved."""
    masker, place = admission.Masker(), hashlib.sha256(host.encode(errors="replace")).digest()
    mine = place + masker.public
    everyone = bytearray(len(mine) * comm.size)
    comm.Allgather(mine, everyone)
    said = [bytes(everyone[at : at + len(mine)]) for at in range(0, len(everyone), len(mine))]
    publics, text = [each[len(place) :] for each in said], bytearray()
    if comm.rank == 0:
        outside = not all(each.startswith(place) for each in said)
        endpoint = start_coordinator(comm.size, outside, wire.make_secret())
        masked = b"".join(masker.apply(endpoint.secret, public) for public in publics)
        text += codec.dumps(replace(endpoint, secret=masked))
    length = bytearray(len(text).to_bytes(4, "big"))
    comm.Bcast(length)
    text = text.ljust(int.from_bytes(length, "big"))
    comm.Bcast(text)
    endpoint = codec.loads(Endpoint, bytes(text))
    width = len(endpoint.secret) // comm.size
    masked = endpoint.secret[comm.rank * width :][:width]
    return replace(endpoint, secret=masker.apply(masked, publics[0]))


def _meeting_name(ranks: list[int], *variables: str) -> str:
    """Equal on every rank, and new for each init()."""
    parts = [ranks, [os.environ.get(name) for name in variables]]
    name = hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
    _meetings[name] += 1
    return f"hvdp-{name}-{_meetings[name]}"


def _torch_has_port(meeting: Meeting) -> bool:
    """Whether a store of torch.distributed listens at MASTER_PORT already."""
    dist = sys.modules.get("torch.distributed")
    started = dist and dist.is_available() and dist.is_initialized() and dist.get_world_size()
    return bool(_torch_stores) or started == meeting.launcher.size


def _through_torch_store(meeting: Meeting) -> AbstractContextManager[Endpoint]:
    import torch.distributed

    if not _torch_stores:
        patience = datetime.timedelta(days=7)
        _torch_stores.append(next(torch.distributed.rendezvous("env://", timeout=patience))[0])
    key = _meeting_name(meeting.ranks, "TORCHELASTIC_RUN_ID")
    return _through_store(meeting, _torch_stores[0], key, _may_be_spread(meeting.launcher))


@contextlib.contextmanager
def _through_master(meeting: Meeting) -> Iterator[Endpoint]:
    """Rank 0 listens at MASTER_PORT only until all have joined, so torch.distributed can too."""
    launcher, ranks = meeting.launcher, meeting.ranks
    address, port = _read_master()
    if 0 not in ranks:
        raise ValueError(
            f"init(comm={ranks}) leaves out rank 0, at whose MASTER_ADDR the ranks meet. Include "
            "it, use a process set, or start the job with horovodrun."
        )
    name, outside = _meeting_name(ranks), _may_be_spread(launcher)
    if launcher.rank != 0:
        yield _retry(
            lambda: _ask_master(address if outside else LOOPBACK, port, launcher, name),
            meeting,
            f"for rank 0 to call hvd.init() and listen at {address}:{port}",
            "Every rank needs the same MASTER_PORT, and rank 0's host as MASTER_ADDR.",
        )
        return

    def answer(asker: wire.SignedChannel) -> None:
        """Anyone may be asking, so nothing is read."""
        asker.post(_Announcement(launcher.size, name, invitation))

    with admission.inviting(len(ranks), outside=outside) as (endpoint, invitation):
        try:
            listener = Listener(_KEY, answer, outside=outside, port=port)
        except OSError as error:
            raise HorovodInternalError(
                f"Rank 0 cannot listen on MASTER_PORT={port}: {os.strerror(error.errno or 0)}. "
                "Give the job a free port, and RANK=0 to one process only."
            ) from None
        with contextlib.closing(listener):
            yield endpoint


def _read_master() -> tuple[str, int]:
    """Where rank 0 of a job with only the four variables is to be found."""
    port = os.environ["MASTER_PORT"]
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"MASTER_PORT={port!r} is not a port. Choose one from 1 to 65535.")
    return os.environ["MASTER_ADDR"].strip("[]"), int(port)


def _ask_master(address: str, port: int, launcher: Launcher, meeting: str) -> Endpoint:
    """Raises OSError for as long as rank 0 is not there."""
    with contextlib.closing(wire.connect(address, port, _KEY, _ATTEMPT_SECONDS)) as master:
        answer = master.receive()
    assert isinstance(answer, _Announcement)
    if answer.world != launcher.size:
        raise ValueError(
            f"WORLD_SIZE is {launcher.size} on rank {launcher.rank}, but {answer.world} on "
            "rank 0. Give all ranks the same, and each job a MASTER_PORT of its own."
        )
    if answer.meeting != meeting:
        raise ConnectionError("it is in another call of init()")
    return admission.accept(answer.invitation)


def _may_be_spread(launcher: Launcher) -> bool:
    """False if torchrun's variables, or the four, say that all ranks are on this host."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(launcher.size):
        return False
    # On Kubernetes, rank 0 alone may be given localhost, and the others the name of its pod.
    if launcher.kind == "torchrun" or "KUBERNETES_SERVICE_HOST" in os.environ:
        return True
    address, _ = _read_master()
    return not (address == "localhost" or is_loopback(address))


def _hold_rank(launcher: Launcher) -> None:
    """A child inherits its parent's variables, and would wait for a meeting that is over."""
    place = repr([launcher.rank, launcher.size, *map(os.environ.get, _JOB_VARIABLES)])
    pid, _, held = os.environ.get(_HOLDER, "").partition(" ")
    if held == place and pid != str(os.getpid()):
        raise HorovodInternalError(
            f"Rank {launcher.rank} is already taken by process {pid} on {socket.gethostname()}. "
            f"{MAIN_GUARD_ADVICE}"
        )
    os.environ[_HOLDER] = f"{os.getpid()} {place}"


def release_rank() -> None:
    if os.environ.get(_HOLDER, "").startswith(f"{os.getpid()} "):
        del os.environ[_HOLDER]


@contextlib.contextmanager
def _through_file(meeting: Meeting) -> Iterator[Endpoint]:
    """srun without MPI offers no channel, but Slurm's nodes nearly always share a home folder."""
    folder = Path(os.environ.get("HVDP_RENDEZVOUS_DIR") or Path.home() / ".cache" / "hvdp")
    step = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")
    path = folder / _meeting_name(meeting.ranks, *step, "SLURM_RESTART_COUNT")
    if not meeting.is_first:
        yield _retry(
            lambda: _read_file(path),
            meeting,
            f"for the first rank to write {path}",
            "If the nodes do not share that folder, set HVDP_RENDEZVOUS_DIR to one they do, or "
            "install MPI and use `srun --mpi=pmix`.",
            FileNotFoundError,
        )
        return
    outside = os.environ.get("SLURM_STEP_NUM_NODES") != "1"
    endpoint = start_coordinator(len(meeting.ranks), outside, wire.make_secret())
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft = path.with_suffix(f".{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(codec.dumps(endpoint))
    draft.replace(path)
    try:
        yield endpoint
    finally:
        path.unlink(missing_ok=True)


def _read_file(path: Path) -> Endpoint:
    # Listing the folder makes an NFS client forget that the file was missing.
    if path.name not in os.listdir(path.parent):
        raise FileNotFoundError("there is no such file")
    return codec.loads(Endpoint, admission.read_private(path))


def _retry(
    attempt: Callable[[], Endpoint],
    meeting: Meeting,
    awaited: str,
    advice: str,
    not_yet: type[OSError] = OSError,
) -> Endpoint:
    """No coordinator exists yet that could warn of the delay or end it, so each rank does."""
    rank, timeouts = meeting.launcher.rank, meeting.timeouts
    start, warn_after = time.monotonic(), timeouts.warning or 1.0
    while True:
        try:
            return attempt()
        except not_yet as error:
            waited, reason = time.monotonic() - start, error.strerror or error
        text = f"rank {rank} has waited {waited:.0f} s {awaited} ({reason}). {advice}"
        if timeouts.check and 0 < timeouts.shutdown < waited:
            raise PeerError(text)
        if timeouts.check and waited > warn_after:
            warn_after *= 2
            announce(text)
        time.sleep(min(0.02 + waited / 20, 1.0))
