"""The driver's connection to one host's agent, directly or through ssh."""

import collections
import contextlib
import functools
import os
import shlex
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent import futures

from hvdp._version import __version__
from hvdp.control import signals, wire
from hvdp.control.client import Client
from hvdp.control.codec import Message, Request, T
from hvdp.control.environment import python_command
from hvdp.control.network import start_thread
from hvdp.errors import PeerError
from hvdp.launch import agent
from hvdp.launch.errors import LaunchError, NoAnswer
from hvdp.launch.messages import HostFailed
from hvdp.launch.plan import LaunchPlan

OPEN_MPI_SHELL = "OMPI_MCA_plm_rsh_agent"
_KUBEFLOW_SHELL = "/etc/mpi/kubexec.sh"
# What Python itself may need in order to start; the rest of the environment follows privately.
_BOOT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_BOOT_SCRIPT = 'p=$1; shift; [ -x "$p" ] || p=python3; exec "$p" "$@"'


def ssh_command(plan: LaunchPlan) -> list[str]:
    """The words that, followed by a host and a shell command, run that command there."""
    if custom := os.environ.get("HVDP_SSH"):
        words = shlex.split(custom)
    elif os.environ.get(OPEN_MPI_SHELL) == _KUBEFLOW_SHELL:
        return [_KUBEFLOW_SHELL]
    else:
        words = ["ssh"]
    # ssh keeps the first value that it sees for an option, so the user's own come first.
    for option in (
        "BatchMode=yes",
        "StrictHostKeyChecking=accept-new",
        f"ConnectTimeout={max(round(plan.start_timeout), 1)}",
        "ServerAliveInterval=5",
        "ServerAliveCountMax=6",
        "RequestTTY=no",
        "LogLevel=ERROR",
    ):
        words += ["-o", option]
    if plan.ssh_port:
        words += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file:
        words += ["-i", plan.ssh_identity_file]
    return words


def _remote_command() -> str:
    settings = [f"{name}={os.environ[name]}" for name in _BOOT_VARIABLES if name in os.environ]
    boot = ["/bin/sh", "-c", _BOOT_SCRIPT, "sh", *python_command(agent.__name__)]
    return shlex.join(["exec", "env", *settings, *boot])


class AgentConnection:
    """Any thread may send. One thread passes on the agent's events; the last is a `HostFailed`."""

    def __init__(
        self,
        host: str,
        plan: LaunchPlan,
        deliver: Callable[["AgentConnection", Message], None],
        *,
        local: bool,
        share: Sequence[int] = (),
    ) -> None:
        self.host, self.local = host, local
        self._seconds = plan.start_timeout
        self._deliver = functools.partial(deliver, self)
        self._greeted = threading.Event()
        self._complaints: collections.deque[str] = collections.deque(maxlen=3)
        if local:
            command = python_command(agent.__name__)
        else:
            command = [*ssh_command(plan), host, _remote_command()]
        self._socket, theirs = socket.socketpair()
        try:
            self._process = signals.start_helper(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                pass_fds=share,
            )
        except OSError as error:
            self._socket.close()
            raise LaunchError(f"host {host}: cannot run {command[0]}: {error.strerror}") from None
        finally:
            theirs.close()
        self._stream = self._socket.makefile("rb")
        self._client = Client(wire.Channel(self._stream.read, self._socket.sendall))
        self.post, self.request = self._client.post, self._client.request
        self._stderr_reader = start_thread(self._read_complaints)
        self._reader = start_thread(self._read)

    def call(self, request: Request[T], explain: Callable[[str], str] | None = None) -> T:
        """Waits for the agent to start, and then for its answer. `explain` words a refusal."""
        try:
            if self._greeted.wait(self._seconds + 2):
                return self.request(request).result(self._seconds + 2)
        except PeerError as error:
            if explain and not self._client.ended.is_set():
                raise LaunchError(explain(str(error))) from None
            raise LaunchError(f"host {self.host}: {error}") from None
        except futures.TimeoutError:
            pass
        raise NoAnswer(self.host, self._seconds)

    def close(self, timeout: float) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)  # the agent then ends its ranks and itself
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(1.0)
        self._socket.close()

    def _read_complaints(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    self._complaints.append(text[:300])

    def _read(self) -> None:
        version = python = ""
        with self._stream, contextlib.suppress(OSError):
            # A login script may print before the agent does.
            greeting = next((line for line in self._stream if line.startswith(agent.GREETING)), b"")
            words = greeting.removeprefix(agent.GREETING).decode(errors="replace")
            version, _, python = words.strip().partition(" ")
            if version == __version__:
                self._greeted.set()
                self._client.receive(self._deliver)
        if version in ("", __version__):
            self._stderr_reader.join(1.0)
            text = self._explain_loss(greeted=bool(version))
        else:
            text = (
                f"it has hvdp {version} (in {python}), but this host has {__version__}. "
                "Install the same version on every host"
            )
        self._client.end(text)
        self._greeted.set()  # so that `call` learns why
        self._deliver(HostFailed(text, lost=True))

    def _explain_loss(self, greeted: bool) -> str:
        said = self._complaints[-1] if self._complaints else "it gave no reason"
        if greeted:
            return f"the {'agent' if self.local else 'ssh link'} ended ({said})"
        if "No module named" in said or "python3" in said:
            return (
                f"hvdp is not installed there ({said}). Install it at the same path on every host"
            )
        if self.local:
            return f"the agent did not start ({said})"
        return (
            f"ssh failed ({' '.join(self._complaints) or said}). "
            f"Check that `ssh {self.host} true` works without a prompt; see also -p and -i"
        )
