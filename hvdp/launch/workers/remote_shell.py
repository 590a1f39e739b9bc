"""The command that reaches another host: ssh, or what stands in for it."""

import os
import shlex
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hvdp.launch.errors import LaunchError
from hvdp.launch.plan import LaunchPlan

_OPEN_MPI_SHELL = "OMPI_MCA_plm_rsh_agent"
_ACCEPT_NEW = ["-o", "StrictHostKeyChecking=accept-new"]
_ASK_SECONDS = 5.0


@dataclass(frozen=True)
class RemoteShell:
    words: list[str]
    """Followed by a host and a shell command, they run that there with this standard input."""
    is_ssh: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)
    """What ssh's configuration says for the host."""

    def server_answers(self) -> bool:
        """Whether the host's ssh port is open. Behind a proxy there is no telling, so it is not."""
        if "hostname" not in self.settings or {"proxyjump", "proxycommand"} & set(self.settings):
            return False
        try:
            place = self.settings["hostname"], int(self.settings["port"])
            socket.create_connection(place, _ASK_SECONDS).close()
        except (OSError, UnicodeError):
            return False
        return True


def for_host(plan: LaunchPlan, host: str) -> RemoteShell:
    words, operators = shlex.split(os.environ.get("HVDP_SSH", "")), os.environ.get(_OPEN_MPI_SHELL)
    if not words and operators and os.path.basename(operators) == "kubexec.sh":
        return RemoteShell(_kubexec_with_input(operators))
    words = words or ["ssh"]
    is_ssh = any("ssh" in os.path.basename(word) for word in words)  # as in `sshpass -e ssh`
    if plan.ssh_port:
        words += ["-p", str(plan.ssh_port)]
    if plan.ssh_identity_file:
        words += ["-i", plan.ssh_identity_file]
    if not is_ssh:
        return RemoteShell(words)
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
    return RemoteShell(words, True, settings)


def _ask(ssh: list[str], host: str) -> dict[str, str]:
    """`ssh -G` prints the settings that it would use, and connects to nothing."""
    try:
        answer = subprocess.run(
            [*ssh, "-G", host, "true"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ASK_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(line.partition(" ")[::2] for line in answer.stdout.splitlines())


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
