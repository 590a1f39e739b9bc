"""Under `--mpi`, mpirun starts stand-ins, and each hands its MPI identity to its host's agent.

The agent starts the real rank with that identity. So output, failure reports and clean-up are
the same with every MPI library and with none, and the job's secret never passes through mpirun.
"""

import contextlib
import json
import os
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

from hvdp.control import wire
from hvdp.control.environment import MPI_VARIABLES
from hvdp.control.network import start_thread

_PMI_SOCKET = "PMI_FD"  # MPICH's ranks reach mpirun through an inherited descriptor


@dataclass
class Identity:
    rank: int
    env: dict[str, str]
    cpus: list[int]
    descriptors: list[int]


class IdentityDesk:
    """The agent's side: a Unix socket in a folder that only this user can enter."""

    def __init__(
        self, folder: str, arrived: Callable[[Identity], None], lost: Callable[[int], None]
    ) -> None:
        os.mkdir(folder, 0o700)
        self._folder = folder
        self._arrived = arrived
        self._lost = lost
        self._stand_ins: dict[int, wire.Channel] = {}
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(os.path.join(folder, "desk"))
        self._socket.listen(socket.SOMAXCONN)
        start_thread(self._accept)

    def release(self, rank: int, code: int) -> None:
        """Lets the stand-in of a rank that has ended exit as the rank did."""
        if channel := self._stand_ins.pop(rank, None):
            channel.post({"code": code if code >= 0 else 128 - code})

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        while True:
            start_thread(self._serve, self._socket.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            descriptors = socket.recv_fds(sock, 1, 1)[1]
            channel = wire.Channel(sock.recv, sock.sendall)
            message, _ = channel.receive()
            rank, env = message["rank"], message["env"]
            if descriptors:
                env[_PMI_SOCKET] = str(descriptors[0])
            self._stand_ins[rank] = channel
            self._arrived(Identity(rank, env, message["cpus"], descriptors))
            sock.recv(1)
            if self._stand_ins.pop(rank, None):
                self._lost(rank)


def main() -> None:
    """The stand-in. Its arguments are the start of the desks' paths and each host's slots."""
    prefix, slots = sys.argv[1], json.loads(sys.argv[2])
    rank = next(int(os.environ[name]) for name, _ in MPI_VARIABLES if name in os.environ)
    host = next(index for index in range(len(slots)) if rank < sum(slots[: index + 1]))
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    descriptors = [int(os.environ[_PMI_SOCKET])] if _PMI_SOCKET in os.environ else []
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.connect(f"{prefix}{host}/desk")
        except OSError:
            sys.exit(
                f"mpirun put rank {rank} on {socket.gethostname()}, where it is not expected. "
                "Leave the placing of ranks to -H or --hostfile."
            )
        socket.send_fds(sock, [b"."], descriptors)
        channel = wire.Channel(sock.recv, sock.sendall)
        try:
            channel.send({"rank": rank, "env": dict(os.environ), "cpus": cpus})
            sys.exit(channel.receive()[0]["code"])
        except OSError:
            sys.exit(1)
