"""The launcher's connection to one host's agent, directly or through ssh."""

import collections
import contextlib
import os
import shlex
import socket
import subprocess
from collections.abc import Callable, Sequence

from hvdp._version import __version__
from hvdp.control import wire
from hvdp.control.environment import python_command
from hvdp.control.network import start_thread
from hvdp.launch import agent
from hvdp.launch.errors import LaunchError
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
    """Passes the agent's messages to `deliver`, on a thread; the last has the op "lost"."""

    def __init__(
        self,
        host: str,
        plan: LaunchPlan,
        deliver: Callable[["AgentConnection", wire.Message, bytes], None],
        *,
        local: bool,
        share: Sequence[int] = (),
    ) -> None:
        self.host = host
        self.local = local
        self._deliver = deliver
        self._complaints: collections.deque[str] = collections.deque(maxlen=3)
        if local:
            command = python_command(agent.__name__)
        else:
            command = [*ssh_command(plan), host, _remote_command()]
        self._socket, theirs = socket.socketpair()
        try:
            # A session of its own, so that Ctrl-C reaches only the launcher, which then decides.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                pass_fds=share,
                start_new_session=True,
            )
        except OSError as error:
            self._socket.close()
            raise LaunchError(f"host {host}: cannot run {command[0]}: {error.strerror}") from None
        finally:
            theirs.close()
        self._stream = self._socket.makefile("rb")
        self._channel = wire.Channel(self._stream.read, self._socket.sendall)
        self._stderr_reader = start_thread(self._read_complaints)
        self._reader = start_thread(self._read)

    def send(self, op: str, **fields: object) -> None:
        self._channel.post({"op": op, **fields})

    def hang_up(self) -> None:
        """The agent then ends its ranks and itself."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, timeout: float) -> None:
        self.hang_up()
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
        greeted = False
        with self._stream, contextlib.suppress(OSError):
            # A login script may print before the agent does.
            for line in self._stream:
                if greeted := line.startswith(agent.GREETING):
                    self._greeted(line.removeprefix(agent.GREETING).decode(errors="replace"))
                    break
            while greeted:
                self._deliver(self, *self._channel.receive())
        self._stderr_reader.join(1.0)
        self._deliver(self, {"op": "lost", "text": self._explain_loss(greeted)}, b"")

    def _greeted(self, line: str) -> None:
        version, _, python = line.strip().partition(" ")
        if version == __version__:
            self._deliver(self, {"op": "reply"}, b"")
        else:
            text = (
                f"it has hvdp {version} (in {python}), but this host has {__version__}. "
                "Install the same version on every host"
            )
            self._deliver(self, {"op": "error", "text": text}, b"")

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
