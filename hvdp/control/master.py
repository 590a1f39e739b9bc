"""Meeting at MASTER_ADDR and MASTER_PORT, with or without PyTorch.

Rank 0 listens there only until all ranks have joined, and tells each where the coordinator is.
The port is then free again, for a script that starts torch.distributed as well.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

from hvdp.control import codec, network, wire
from hvdp.control.coordinator import MAIN_GUARD_ADVICE
from hvdp.control.coordinator_process import start_coordinator
from hvdp.control.environment import Launcher, read_master
from hvdp.errors import HorovodInternalError

_HOLDER = "HVDP_RANK_HOLDER"
_ATTEMPT_SECONDS = 5.0
# The ranks share no secret yet, so this only tells hvdp from another program on the port.
_KEY = b"hvdp env://"


class _Announcement(codec.Message):
    world: int
    meeting: str
    endpoint: network.Endpoint


def is_on_loopback() -> bool:
    """Whether the variables say that all ranks are on this host."""
    address, _ = read_master()
    # On Kubernetes, rank 0 alone may be given localhost, and the others the name of its pod.
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return (address == "localhost" or network.is_loopback(address)) and not in_pod


@contextlib.contextmanager
def announce(launcher: Launcher, meeting: str, size: int) -> Iterator[network.Endpoint]:
    """On rank 0: starts the coordinator, and gives its endpoint to whoever asks in the block."""
    _, port = read_master()
    outside = not is_on_loopback()
    answer = _Announcement(launcher.size, meeting, start_coordinator(size, outside=outside))
    try:
        listener = network.Listener(
            _KEY, lambda asker: asker.post(answer), outside=outside, port=port
        )
    except OSError as error:
        raise HorovodInternalError(
            f"Rank 0 cannot listen on MASTER_PORT={port}: {os.strerror(error.errno or 0)}. Give "
            "the job a free port, and RANK=0 to one process only."
        ) from None
    with contextlib.closing(listener):
        yield answer.endpoint


def ask(launcher: Launcher, meeting: str) -> network.Endpoint:
    """On the other ranks. Raises OSError for as long as rank 0 is not there."""
    address, port = read_master()
    address = network.LOOPBACK if is_on_loopback() else address
    with contextlib.closing(wire.connect(address, port, _KEY, _ATTEMPT_SECONDS)) as master:
        answer = master.receive()
    if not isinstance(answer, _Announcement):
        raise wire.LinkError("it runs another version of hvdp")
    if answer.world != launcher.size:
        raise ValueError(
            f"WORLD_SIZE is {launcher.size} on rank {launcher.rank}, but {answer.world} on "
            "rank 0. Give all ranks the same, and each job a MASTER_PORT of its own."
        )
    if answer.meeting != meeting:
        raise ConnectionError("it is in another call of init()")
    return answer.endpoint


def hold_rank(launcher: Launcher) -> None:
    """A child inherits its parent's variables, and would wait for a meeting that is over."""
    place = f"{launcher.rank}/{launcher.size}@{os.environ['MASTER_PORT']}"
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
