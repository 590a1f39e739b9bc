"""Under `--mpi`, mpirun starts proxies, and each hands its MPI identity to its host's agent.

The agent starts the real rank with that identity. So output, failure reports and clean-up are
the same with every MPI library and with none, and the job's secret never passes through mpirun.
"""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Callable

from hvdp.control.environment import MPI_VARIABLES
from hvdp.control.net import wire
from hvdp.control.net.codec import Message
from hvdp.control.process import signals
from hvdp.launch.messages import Exited, ProxyLost
from hvdp.threads import start_thread

_PMI_SOCKET = "PMI_FD"  # MPICH's ranks reach mpirun through an inherited descriptor


class Identity(Message):
    rank: int
    env: dict[str, str]
    cpus: list[int]
    descriptors: list[int]


class ProxyServer:
    """The agent's side: a Unix socket in a folder that only this user can enter.

    Each proxy has a thread, which makes the callbacks. Whoever pops its entry in `_proxies` first,
    that thread or `release`, decides whether the proxy or its rank ended first.
    """

    def __init__(
        self, folder: str, arrived: Callable[[Identity], None], lost: Callable[[ProxyLost], None]
    ) -> None:
        os.mkdir(folder, 0o700)
        self._folder, self._arrived, self._lost = folder, arrived, lost
        self._proxies: dict[int, wire.Channel] = {}
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(os.path.join(folder, "socket"))
        self._socket.listen(socket.SOMAXCONN)
        start_thread(self._accept)

    def release(self, event: Exited) -> None:
        """Lets the proxy of a rank that has succeeded exit.

        That of a failed rank stays until the agent ends. Otherwise mpirun would take MPI away
        from the other ranks, which may still be saving their work.
        """
        if (channel := self._proxies.pop(event.rank, None)) and not event.code:
            channel.post(event)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        while True:
            start_thread(self._serve, self._socket.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            descriptors = socket.recv_fds(sock, 1, 1)[1]
            channel = wire.Channel(sock.recv, sock.sendall)
            identity = channel.receive()
            assert isinstance(identity, Identity)
            env = identity.env | ({_PMI_SOCKET: str(descriptors[0])} if descriptors else {})
            self._proxies[identity.rank] = channel
            self._arrived(Identity(identity.rank, env, identity.cpus, descriptors))
            sock.recv(1)
            if self._proxies.pop(identity.rank, None):
                self._lost(ProxyLost())


def main() -> None:
    """The proxy. Its arguments are the start of the servers' paths and each host's slots."""
    signals.block()
    prefix, slots = sys.argv[1], list(map(int, sys.argv[2:]))
    rank = next(int(os.environ[name]) for name, _ in MPI_VARIABLES if name in os.environ)
    host = next(index for index in range(len(slots)) if rank < sum(slots[: index + 1]))
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    descriptors = [int(os.environ[_PMI_SOCKET])] if _PMI_SOCKET in os.environ else []
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.connect(f"{prefix}{host}/socket")
        except OSError:
            sys.exit(
                f"mpirun put rank {rank} on {socket.gethostname()}, where it is not expected. "
                "Leave the placing of ranks to -H or --hostfile."
            )
        socket.send_fds(sock, [b"."], descriptors)
        channel = wire.Channel(sock.recv, sock.sendall)
        try:
            channel.send(Identity(rank, dict(os.environ), cpus, descriptors))
            channel.receive()
        except OSError:
            sys.exit(1)
