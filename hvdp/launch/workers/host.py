"""One host as the driver sees it: an agent, which runs directly or behind ssh."""

import collections
import contextlib
import os
import re
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO

from hvdp._version import __version__
from hvdp.control.environment import python_command
from hvdp.control.net import network, wire
from hvdp.control.net.codec import Message
from hvdp.control.process import signals
from hvdp.launch import output
from hvdp.launch.errors import LaunchError
from hvdp.launch.hosts.lists import is_local
from hvdp.launch.messages import GREETING, HostFailed, HostLost, Machine, SetUp
from hvdp.launch.plan import LaunchPlan
from hvdp.threads import start_thread

_OPEN_MPI_SHELL = "OMPI_MCA_plm_rsh_agent"
_ACCEPT_NEW = ["-o", "StrictHostKeyChecking=accept-new"]
_ASK_SECONDS = 5.0
_AGENT = python_command("hvdp.launch.agent")
_SSH_FAILED = 255  # any other exit code is that of the remote command
_REFUSALS = 3
_REFUSED = re.compile("Permission denied|Host key verification|Too many authentication")
# What Python itself may need in order to start; the rest of the environment follows privately.
_BOOT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_BOOT_SCRIPT = 'p=$1; shift; [ -x "$p" ] || p=python3; exec "$p" "$@"'


def remote_shell(plan: LaunchPlan, host: str) -> tuple[list[str], bool]:
    """The words to put before a host and a shell command, and whether they are ssh's."""
    words, operators = shlex.split(os.environ.get("HVDP_SSH", "")), os.environ.get(_OPEN_MPI_SHELL)
    if not words and operators and os.path.basename(operators) == "kubexec.sh":
        return _kubexec_with_input(operators), False
    words = words or ["ssh"]
    is_ssh = any("ssh" in os.path.basename(word) for word in words)  # as in `sshpass -e ssh`
    if plan.ssh_port:
        words += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file:
        words += ["-i", plan.ssh_identity_file]
    if not is_ssh:
        return words, False
    settings = _ask(words, host)
    # A site's own choice stands, and OpenSSH before 7.6 does not know this value.
    if not settings or (
        settings.get("stricthostkeychecking") == "ask" and _ask([*words, *_ACCEPT_NEW], host)
    ):
        words += _ACCEPT_NEW
    # ssh keeps the first value that it sees for an option, so the user's own come first.
    for option in (
        "BatchMode=yes",
        f"ConnectTimeout={max(round(plan.start_timeout), 1)}",
        "ServerAliveInterval=5",
        "ServerAliveCountMax=6",
        "RequestTTY=no",
        "LogLevel=ERROR",
    ):
        words += ["-o", option]
    return words, True


def _ask(ssh: list[str], host: str) -> dict[str, str]:
    """`ssh -G` prints the settings that it would use, and connects to nothing."""
    try:
        answer = subprocess.check_output(
            [*ssh, "-G", host, "true"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_ASK_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(line.partition(" ")[::2] for line in os.fsdecode(answer).splitlines())


def _kubexec_with_input(path: str) -> list[str]:
    """Kubeflow's script knows where kubectl is and which container to enter, but passes no input.

    The agent takes its orders from there.
    """
    try:
        script = Path(path).read_text()
    except OSError as error:
        raise LaunchError(f"{_OPEN_MPI_SHELL} is {path}: {error.strerror}") from None
    script = script.replace("kubectl exec", "kubectl exec -i").replace("set -x\n", "")
    return ["/bin/sh", "-c", script, path]


class Host:
    """Its thread starts the agent, and passes on its events. The driver's thread does the rest.

    The first event is a `Machine` if all goes well, and the last a `HostFailed` or `HostLost`.
    """

    def __init__(
        self,
        name: str,
        plan: LaunchPlan,
        describe_job: Callable[["Host"], SetUp],
        deliver: Callable[["Host", Message], None],
        stdin: int | None,
    ) -> None:
        """An agent on this machine inherits the descriptor `stdin`."""
        self.name, self.local, self.is_ready = name, False, False
        self.machine = Machine("", 0, False, {}, 0, 0)
        self.coordinator = network.Endpoint((), 0, b"")  # as this host reaches it
        self.address = ""  # at which others reach it; if empty, the one that the coordinator sees
        self.workers: set[int] = set()
        self.post: Callable[[Message], None] = lambda message: None
        self._plan, self._shared = plan, [] if stdin is None else [stdin]
        self._said: collections.deque[str] = collections.deque(maxlen=3)  # on its stderr
        self._process: subprocess.Popen[bytes] | None = None
        self._closing = threading.Event()
        self._lock = threading.Lock()  # so that no agent starts once it is closing
        self._thread = start_thread(self._run, describe_job, deliver)

    def set_ready(self, machine: Machine) -> None:
        self.machine, self.is_ready = machine, True
        self.coordinator = replace(self.coordinator, addresses=(machine.launcher,))
        self.address = next(iter(machine.addresses), "" if self._plan.elastic else network.LOOPBACK)

    @property
    def interface(self) -> network.Interface | None:
        return self.machine.addresses.get(self.address)

    def close(self, timeout: float) -> None:
        with self._lock:
            self._closing.set()
        if self._process:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)  # the agent then ends its ranks and itself
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            self._process.kill()
            self._process.wait()
            self._thread.join(1.0)
            self._socket.close()

    def _run(
        self, describe_job: Callable[["Host"], SetUp], deliver: Callable[["Host", Message], None]
    ) -> None:
        self.local = is_local(self.name)  # which may wait for a name server
        try:
            self._connect()
            with self._stream:
                channel = wire.Channel(self._stream.read, self._socket.sendall)
                job = describe_job(self)
                self.post, self.coordinator = channel.post, job.launcher
                self._socket.settimeout(self._plan.start_timeout + 2)
                channel.send(job)
                while True:
                    event = channel.receive()
                    self._socket.settimeout(None)
                    deliver(self, event)
        except (TimeoutError, subprocess.TimeoutExpired):
            text = (
                f"host {self.name}: no answer in {self._plan.start_timeout:g} s. Check ssh and the "
                "host's load, or raise --start-timeout"
            )
            deliver(self, HostFailed(text, unreached=True))
        except ConnectionError:
            what = "agent" if self.local else "ssh link"
            deliver(self, HostLost(f"the {what} ended ({self._last_words()[-1]})"))
        except (LaunchError, OSError, ValueError) as error:
            deliver(self, HostFailed(f"host {self.name}: {error}", isinstance(error, _Unreached)))

    def _connect(self) -> None:
        """A new host's name, or its sshd, may be late, so ssh is repeated."""
        command, is_ssh = _AGENT, False
        if not self.local:
            shell, is_ssh = remote_shell(self._plan, self.name)
            kept = [f"{name}={os.environ[name]}" for name in _BOOT_VARIABLES if name in os.environ]
            boot = ["exec", "env", *kept, "/bin/sh", "-c", _BOOT_SCRIPT, "sh", *_AGENT]
            command = [*shell, self.name, shlex.join(boot)]
        deadline, pause, refusals = time.monotonic() + self._plan.start_timeout, 0.5, 0
        while (code := self._start(command, deadline)) is not None:
            said = " ".join(self._last_words())
            if not (is_ssh and code == _SSH_FAILED):
                raise LaunchError(self._explain(said))
            refusals += bool(_REFUSED.search(said))
            if refusals == _REFUSALS or (left := deadline - time.monotonic()) <= 0:
                raise _Unreached(self._explain(said))
            if pause < 1 and not refusals:
                output.say(f"host {self.name}: ssh failed ({said}); trying for {left:.0f} s more")
            self._closing.wait(min(pause, left))
            pause = min(2 * pause, 8.0)

    def _start(self, command: list[str], deadline: float) -> int | None:
        """Returns None once the agent has greeted, and else the command's exit code."""
        with self._lock:
            if self._closing.is_set():
                raise LaunchError("the job has ended")
            self._socket, theirs = socket.socketpair()
            pipes = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
            try:
                with theirs:
                    self._process = signals.start_helper(command, pass_fds=self._shared, **pipes)
            except OSError as error:
                raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
        self._listener = start_thread(self._listen, self._process.stderr)
        self._socket.settimeout(max(deadline - time.monotonic(), 0) + 2)
        self._stream = self._socket.makefile("rb")
        # A login script may print before the agent does.
        for line in (line for line in self._stream if line.startswith(GREETING)):
            version, _, python = line[len(GREETING) :].decode(errors="replace").partition(" ")
            if version == __version__:
                return None
            raise LaunchError(
                f"it has hvdp {version} (in {python.strip()}), but this host has {__version__}. "
                "Install the same version on every host"
            )
        with self._socket, self._stream:
            return self._process.wait(self._plan.start_timeout)

    def _listen(self, stderr: IO[bytes]) -> None:
        self._said.clear()
        with stderr:
            lines = (line.decode(errors="replace").strip()[:300] for line in stderr)
            self._said.extend(filter(None, lines))

    def _last_words(self) -> list[str]:
        self._listener.join(1.0)
        return list(self._said) or ["it gave no reason"]

    def _explain(self, said: str) -> str:
        if "No module named" in (last := self._last_words()[-1]) or "python3" in last:
            return (
                f"hvdp is not installed there ({last}). Install it at the same path on every host"
            )
        if self.local:
            return f"the agent did not start ({last})"
        return (
            f"ssh failed ({said}). Check that `ssh {self.name} true` works without a prompt; see "
            "also -p and -i"
        )


class _Unreached(LaunchError):
    """ssh did not get as far as running a command on the host."""
