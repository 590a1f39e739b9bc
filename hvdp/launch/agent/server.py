"""The launcher's process on one host. It starts that host's ranks, and ends them if left alone.

It talks to the driver over its standard input and output, which ssh carries to other hosts, so
the secret and the environment appear on no command line.
"""

import contextlib
import functools
import os
import queue
import re
import shutil
import signal
import socket
import sys
from pathlib import Path

from hvdp._version import __version__
from hvdp.control.environment import STARTED_WITHOUT_MPI
from hvdp.control.net import network, wire
from hvdp.control.net.codec import Message
from hvdp.control.process import cgroups, signals
from hvdp.launch import messages
from hvdp.launch.agent.processes import Processes, fork_from_keeper
from hvdp.launch.errors import LaunchError
from hvdp.launch.messages import GREETING, KILL_SECONDS
from hvdp.launch.mpi_proxy import Identity, ProxyServer
from hvdp.threads import start_thread

_GUARD = str(Path(__file__).parents[1] / "guard")
# The launcher's values of these stand, since mpirun's daemons have those of a bare ssh login.
_NOT_FROM_MPIRUN = ("PATH", "LD_LIBRARY_PATH", "PWD", "SHLVL", "_")


class Agent:
    """The main thread owns all state. Other threads put messages in its inbox."""

    def __init__(self, channel: wire.Channel, job: messages.SetUp) -> None:
        self._channel, self._job = channel, job
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._processes = Processes(self._report)
        inherited = {name: os.environ[name] for name in os.environ.keys() - job.unset}
        self._env = {**inherited, **job.env}
        self._proxies: ProxyServer | None = None
        self._awaited: dict[int, messages.Start] = {}
        self._listener: network.Listener | None = None
        self._port_holder = socket.socket()
        self._stopping = False

    def run(self, keeper: int) -> None:
        """The pipe `keeper` closes if the process that `fork_from_keeper` left is killed."""
        self._inbox.put(self._job)
        start_thread(self._watch_keeper, keeper)
        start_thread(self._receive, self._channel)
        while True:
            try:
                self._handle(self._inbox.get())
            except LaunchError as error:
                self._channel.post(messages.HostFailed(str(error)))
            except (OSError, ValueError) as error:
                self._channel.post(messages.HostFailed(f"host {self._job.host}: {error}"))
            except Exception:
                self._processes.end_all(sweep=True)
                raise

    def _receive(self, channel: wire.Channel) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._inbox.put(channel.receive())
        self._inbox.put(messages.Quit(sweep=True))

    def _watch_keeper(self, pipe: int) -> None:
        os.read(pipe, 1)
        self._channel.post(messages.HostLost("the agent ended (it was killed)"))
        self._inbox.put(messages.Quit(sweep=True))

    def _report(self, event: Message) -> None:
        self._channel.post(event)
        if self._proxies and isinstance(event, messages.Exited):
            self._proxies.release(event)

    def _handle(self, message: Message) -> None:
        match message:
            case messages.SetUp():
                self._channel.post(self._set_up(message))
            case messages.Reach(host, endpoint):
                with contextlib.closing(self._reach(f"host {host}", endpoint)) as channel:
                    self._channel.post(messages.Reached(host, channel.remote_address))
            case messages.Start(rank):
                if self._listener:
                    self._listener.close()
                if self._proxies:
                    self._awaited[rank] = message
                else:
                    self._start(message, Identity(rank, {}, [], []))
            case Identity(rank) if self._proxies and not self._stopping:
                self._start(self._awaited.pop(rank), message)
                if not self._awaited:
                    self._proxies.close()
            case messages.Signal(name, only):
                self._processes.send_signal(signal.Signals[name], only)
            case messages.StopRanks(name, joined):
                self._stopping = True
                self._processes.stop(signal.Signals[name], joined)
            case messages.Stopped():
                self._channel.post(messages.Stopped(self._processes.stopped()))
            case messages.Quit(sweep):
                if self._proxies:
                    self._proxies.close()
                # A host that shuts down sends SIGTERM to everything, and so also cuts the ssh link.
                grace = self._job.grace if signal.SIGTERM in signal.sigpending() else KILL_SECONDS
                self._processes.end_all(sweep=sweep, grace=grace)
                os._exit(0)  # a relay may be stuck on a link that was cut

    def _set_up(self, job: messages.SetUp) -> messages.Machine:
        """Takes the job's folder, environment and command, and checks that it could run here."""
        with contextlib.suppress(OSError):
            os.chdir(job.cwd)
        self._env["PWD"] = os.getcwd()
        _check_command(job.command, self._env)
        if STARTED_WITHOUT_MPI in job.env or job.proxy_folder:
            paths = [_GUARD, self._env.get("PYTHONPATH")]
            self._env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if job.proxy_folder:
            self._proxies = ProxyServer(job.proxy_folder, self._inbox.put, self._channel.post)
        addresses = {} if job.interfaces is None else network.candidate_addresses(job.interfaces)
        if job.listen:
            self._listener = network.Listener(job.launcher.secret, lambda _: None, outside=True)
        start_thread(self._receive, launcher := self._reach("the launcher", job.launcher))
        cores, rdma = cgroups.usable_cores(), any(Path("/sys/class/infiniband").glob("*"))
        ports = self._listener.port if self._listener else 0, self._reserve_port()
        return messages.Machine(launcher.remote_address, cores, rdma, addresses, *ports)

    def _reach(self, target: str, endpoint: network.Endpoint) -> wire.SignedChannel:
        try:
            return endpoint.connect(self._job.timeout)
        except OSError as error:
            raise LaunchError(
                f"host {self._job.host} cannot reach {target}: {error}. Open the firewall between "
                "them, or choose the network with --network-interface"
            ) from None

    def _reserve_port(self) -> int:
        """Linux gives a bound port to no connection, but lets a rank that names it listen there."""
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("", 0))
        port: int = self._port_holder.getsockname()[1]
        if sys.platform != "linux":
            self._port_holder.close()
        return port

    def _start(self, start: messages.Start, identity: Identity) -> None:
        from_mpirun = {
            name: value
            for name, value in identity.env.items()
            if name not in self._env
            or (name not in _NOT_FROM_MPIRUN and value != os.environ.get(name))
        }
        env, command = (
            {**start.defaults, **self._env, **from_mpirun, **start.env},
            self._job.command,
        )
        try:
            self._processes.start(command, env, start.stdin, identity)
        except OSError as error:
            raise OSError(f"cannot run {command[0]}: {error.strerror}") from None
        finally:
            for descriptor in identity.descriptors:
                os.close(descriptor)


def _check_command(command: list[str], env: dict[str, str]) -> None:
    program = command[0]
    if shutil.which(program, path=env.get("PATH")) is None:
        if os.path.isfile(program):
            how = f"python {program}" if program.endswith(".py") else os.path.abspath(program)
            raise ValueError(f"{program} is not an executable on the PATH; try `{how}`")
        hint = " (give the command as separate words, without quotes)" if " " in program else ""
        raise ValueError(f"command not found: {program}{hint}")
    if re.fullmatch(r"python[\d.]*", os.path.basename(program)):
        script = next((word for word in command[1:] if word not in ("-u", "-O", "-B")), "")
        if script.endswith(".py") and not script.startswith("-") and not os.path.exists(script):
            raise ValueError(f"the script {script} does not exist (in {os.getcwd()})")


def main() -> None:
    signals.block()
    keeper = fork_from_keeper()
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the messages

    def write(data: bytes) -> None:
        output.write(data)
        output.flush()

    write(b"\n" + GREETING + f"{__version__} {sys.executable}\n".encode(errors="replace"))
    channel = wire.Channel(functools.partial(os.read, 0), write)
    with contextlib.suppress(wire.LinkError):  # the launcher has another version, or has ended
        if isinstance(job := channel.receive(), messages.SetUp):
            Agent(channel, job).run(keeper)
