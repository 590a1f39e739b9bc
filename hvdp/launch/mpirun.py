"""Finding the mpirun that belongs to mpi4py's library, and speaking its dialect."""

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from hvdp import memfd
from hvdp.control.environment import python_command
from hvdp.control.mpi import why_missing
from hvdp.control.net import network
from hvdp.control.process import signals
from hvdp.launch import output
from hvdp.launch.errors import LaunchError, describe_exit
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.root_cause import Blame
from hvdp.launch.workers import variables
from hvdp.launch.workers.host import Host, remote_shell
from hvdp.launch.workers.pool import WorkerPool
from hvdp.threads import start_thread

_DEFAULTS = {
    "--bind-to": "none",
    "--map-by": "slot",
    "--allow-run-as-root": "",
    "--oversubscribe": "",
}
_NAMES = ("mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra")


class Mpirun:
    """Unless it is Open MPI's, it is Hydra: that of MPICH, Intel MPI or MVAPICH."""

    def __init__(self, path: str, open_mpi: bool) -> None:
        self.path, self.open_mpi = path, open_mpi
        self.proxy_prefix = f"/tmp/hvdp-{os.urandom(8).hex()}-"

    def start(self, plan: LaunchPlan, pool: WorkerPool) -> None:
        """Has it start a proxy for each rank. The pool hears how that goes, and ends it."""
        words, extra, hosts = [self.path, "-n", str(plan.size)], plan.mpi_args, pool.hosts.values()
        if not all(host.local for host in hosts):
            folder = pool.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdp-"))
            words += self._spreading_arguments(plan, list(hosts), folder)
        if self.open_mpi:
            # Job files often repeat the defaults, with one dash; Open MPI 5 refuses either.
            extra = [f"-{word}" if f"-{word}" in _DEFAULTS else word for word in extra]
            given = {word.partition("=")[0] for word in extra}
            for flag, value in _DEFAULTS.items():
                words += [] if flag in given else [flag, *value.split()]
        slots = [str(host.slots) for host in plan.hosts]
        words += [*extra, *python_command("hvdp.launch.mpi_proxy"), self.proxy_prefix, *slots]
        if plan.verbose:
            output.say(f"running {shlex.join(words)}")
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        process = signals.start_helper(words, env=variables.for_mpirun(plan), **pipes)
        pool.cleanup.callback(lambda: _stop(process, patient=pool.ended_cleanly))
        start_thread(_watch, process, pool, plan.size)

    def _spreading_arguments(self, plan: LaunchPlan, hosts: list[Host], folder: str) -> list[str]:
        """Makes it use the launcher's hosts, ssh options and the addresses that were found."""
        remote = next(host for host in hosts if not host.local)
        command, is_ssh = remote_shell(plan, remote.name)
        # To what is called ssh, both kinds of mpirun give options of ssh's.
        shell = Path(folder, "ssh" if is_ssh else "rsh")
        shell.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        shell.chmod(0o700)
        slots = [f"{host.hostname}:{host.slots}" for host in plan.hosts]
        if not self.open_mpi:
            # Intel MPI ignores the counts in -hosts, and fills each host by its cores.
            machines, here = Path(folder, "machines"), remote.machine.launcher
            machines.write_text("".join(f"{line}\n" for line in slots))
            launcher = ["-launcher", shell.name, "-launcher-exec", str(shell)]
            return ["-machinefile", str(machines), *launcher, "-localhost", here]
        # mpirun itself runs here, which may be on another subnet than any of the hosts.
        own = network.interface_addresses()
        launchers = [own.get(host.machine.launcher) for host in hosts if not host.local]
        interfaces = filter(None, [*launchers, *(host.interface for host in hosts)])
        networks = {interface.subnet for interface in interfaces}
        return [
            *("--host", ",".join(slots)),
            *("--mca", "plm_rsh_agent", str(shell)),
            *("--mca", "plm_rsh_no_tree_spawn", "1"),
            # Open MPI 5 often crashes when given a list here. Without one, its daemons try all.
            *(("--mca", "oob_tcp_if_include", *networks) if len(networks) == 1 else ()),
        ]


def _watch(process: subprocess.Popen[bytes], pool: WorkerPool, size: int) -> None:
    def on_line(line: bytes) -> None:
        # Once a rank is known to be the cause, mpirun's account of its proxies would only mislead.
        if (cause := pool.failures.root_cause()) is None or cause.rank is None:
            output.relay(line.decode(errors="replace"))

    def on_exit(code: int) -> None:
        if code or len(pool.started) < size:
            pool.failures.add(
                Blame.INDIRECT, f"mpirun {describe_exit(code)}; see its message above"
            )

    assert process.stdout is not None
    with process.stdout as lines:
        for line in lines:
            pool.post(on_line, line)
    pool.post(on_exit, process.wait())


def _stop(process: subprocess.Popen[bytes], *, patient: bool) -> None:
    """mpirun ends by itself when its proxies do, but takes its time after a failure."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10.0 if patient else 0.0)
    for number in (signal.SIGHUP, signal.SIGKILL):  # it was started with SIGTERM blocked
        if process.poll() is None:
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5.0)


def choose(plan: LaunchPlan) -> Mpirun | None:
    """The mpirun to go through, or None to start the ranks directly."""
    has_gloo = importlib.util.find_spec("torch") is not None
    if plan.backend == "mpi":
        return find_mpirun()
    if plan.backend == "gloo" and len(plan.hosts) > 1 and not has_gloo:
        raise LaunchError("Gloo comes with PyTorch, which is missing: `pip install torch`")
    one_host = len(plan.hosts) == 1
    if has_gloo or (one_host and (plan.size == 1 or plan.backend == "gloo" or not memfd.problem())):
        return None
    try:
        return find_mpirun()
    except LaunchError:
        if one_host:
            return None  # the command may need no transport, and init() says what to install
        raise LaunchError(
            "a job on several hosts needs Gloo or MPI, and neither is here. On every host, "
            "install the extra hvdp[torch] for Gloo, or hvdp[openmpi], or hvdp[mpi] to use your "
            "cluster's own library"
        ) from None


def find_mpirun() -> Mpirun:
    """Raises LaunchError, saying what to install, if there is no library or no mpirun for it."""
    probe = subprocess.run(python_command(__name__), capture_output=True, text=True)
    if probe.returncode:
        raise LaunchError(f"MPI is needed, but {why_missing()}")
    vendor, library = json.loads(probe.stdout.splitlines()[-1])
    open_mpi = vendor == "Open MPI"
    beside = [str(folder / "bin") for folder in Path(library).parents[1:3]] if library else []
    places = (*beside, None, os.path.dirname(sys.executable))
    for path in filter(None, (shutil.which(name, path=at) for at in places for name in _NAMES)):
        answer = subprocess.run([path, "--version"], capture_output=True, text=True)
        text = (answer.stdout + answer.stderr).lower()
        is_open_mpi = any(word in text for word in ("open mpi", "open-mpi", "openrte"))
        if answer.returncode == 0 and is_open_mpi == open_mpi:
            return Mpirun(path, open_mpi)
    raise LaunchError(
        f"mpi4py loads {vendor} ({library}), but no mpirun of {vendor} is beside it or on the PATH"
    )


def main() -> None:
    """Prints which library mpi4py loads. A process of its own, since loading cannot be undone."""
    import mpi4py
    import psutil

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    try:
        mapped = psutil.Process().memory_maps()
    except (AttributeError, OSError, psutil.Error):  # on macOS, or with no /proc
        mapped = []
    names = ("libmpi.", "libmpich.")
    paths = [entry.path for entry in mapped if os.path.basename(entry.path).startswith(names)]
    print(json.dumps([MPI.get_vendor()[0], paths[0] if paths else None]))
