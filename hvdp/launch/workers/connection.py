"""The driver's connection to one host's agent, directly or through ssh."""

import collections
import contextlib
import functools
import os
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures

from hvdp._version import __version__
from hvdp.control.client import Client
from hvdp.control.environment import python_command
from hvdp.control.net import wire
from hvdp.control.net.codec import Message, Query, T
from hvdp.control.process import signals
from hvdp.errors import PeerError
from hvdp.launch import agent, output
from hvdp.launch.agent.server import GREETING
from hvdp.launch.errors import LaunchError, NoAnswer
from hvdp.launch.messages import HostFailed
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.workers import remote_shell
from hvdp.threads import start_thread

_SSH_FAILED = 255  # any other exit code is that of the remote command
_REFUSALS = 3
# What Python itself may need in order to start; the rest of the environment follows privately.
_BOOT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_BOOT_SCRIPT = 'p=$1; shift; [ -x "$p" ] || p=python3; exec "$p" "$@"'


class Unreachable(LaunchError):
    """ssh did not get as far as running a command on the host."""


def _remote_command() -> str:
    settings = [f"{name}={os.environ[name]}" for name in _BOOT_VARIABLES if name in os.environ]
    boot = ["/bin/sh", "-c", _BOOT_SCRIPT, "sh", *python_command(agent.__name__)]
    return shlex.join(["exec", "env", *settings, *boot])


class AgentConnection:
    """Any thread may send. One thread tries ssh again, and then passes on the agent's events.

    Once the agent has started, the last of those is a `HostFailed`.
    """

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
        self._unreachable = False
        self._closing = threading.Event()
        self._lock = threading.Lock()  # so that no ssh starts once it is closing
        self._shell = remote_shell.RemoteShell([]) if local else remote_shell.for_host(plan, host)
        if local:
            self._command = python_command(agent.__name__)
        else:
            self._command = [*self._shell.words, host, _remote_command()]
        self._start(share)
        self._client = Client(
            wire.Channel(lambda size: self._stream.read(size), lambda b: self._socket.sendall(b))
        )
        self.post, self.request = self._client.post, self._client.request
        self._reader = start_thread(self._read)

    def _start(self, share: Sequence[int] = ()) -> None:
        command, host = self._command, self.host
        self._stderr_lines: collections.deque[str] = collections.deque(maxlen=3)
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
        self._stderr_reader = start_thread(self._read_stderr_lines)

    def call(self, request: Query[T], explain: Callable[[str], str] | None = None) -> T:
        """Waits for the agent to start, and then for its answer. `explain` words a refusal."""
        try:
            if self._greeted.wait(self._seconds + 2):
                return self.request(request).result(self._seconds + 2)
        except PeerError as error:
            if explain and not self._client.ended.is_set():
                raise LaunchError(explain(str(error))) from None
            kind = Unreachable if self._unreachable else LaunchError
            raise kind(f"host {self.host}: {error}") from None
        except futures.TimeoutError:
            pass
        raise NoAnswer(self.host, self._seconds)

    def close(self, timeout: float) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closing.set()
            self._socket.shutdown(socket.SHUT_WR)  # the agent then ends its ranks and itself
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(1.0)
        self._socket.close()

    def _read_stderr_lines(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                if text := line.decode(errors="replace").strip():
                    self._stderr_lines.append(text[:300])

    def _read(self) -> None:
        words = self._await_greeting().removeprefix(GREETING).decode(errors="replace")
        version, _, python = words.strip().partition(" ")
        with self._stream:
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
        if version == __version__:
            self._deliver(HostFailed(text, lost=True))

    def _await_greeting(self) -> bytes:
        """Empty if none comes. A new host's name, or its sshd, may be late, so ssh is repeated.

        An sshd that is up may drop a connection when it is busy, but mostly has refused the key.
        """
        deadline, pause, refusals, has_said = time.monotonic() + self._seconds, 0.25, 0, False
        while True:
            with contextlib.suppress(OSError):
                for line in self._stream:  # a login script may print before the agent does
                    if line.startswith(GREETING):
                        return line
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0)
            self._unreachable = self._shell.is_ssh and self._process.returncode == _SSH_FAILED
            if not self._unreachable or (left := deadline - time.monotonic()) <= 0:
                return b""
            self._stderr_reader.join(1.0)
            refusals += self._shell.server_answers()
            if refusals == _REFUSALS:
                return b""
            if not (refusals or has_said):
                has_said, said = True, " ".join(self._stderr_lines)
                output.say(f"host {self.host}: ssh failed ({said}); trying for {left:.0f} s more")
            self._closing.wait(min(pause := min(2 * pause, 8.0), left))
            with self._lock:
                if self._closing.is_set():
                    return b""
                self._stream.close()
                self._socket.close()
                self._start()

    def _explain_loss(self, greeted: bool) -> str:
        said = self._stderr_lines[-1] if self._stderr_lines else "it gave no reason"
        if greeted:
            return f"the {'agent' if self.local else 'ssh link'} ended ({said})"
        if "No module named" in said or "python3" in said:
            return (
                f"hvdp is not installed there ({said}). Install it at the same path on every host"
            )
        if self.local:
            return f"the agent did not start ({said})"
        return (
            f"ssh failed ({' '.join(self._stderr_lines) or said}). "
            f"Check that `ssh {self.host} true` works without a prompt; see also -p and -i"
        )
