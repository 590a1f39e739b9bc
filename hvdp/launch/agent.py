"""The launcher's hand on one host. It starts that host's ranks, and ends them if left alone.

It talks to the launcher over its standard input and output, which ssh carries to other hosts,
so the secret and the environment appear on no command line.
"""

import contextlib
import functools
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from hvdp._version import __version__
from hvdp.control import network, wire
from hvdp.launch.handover import Identity, IdentityDesk
from hvdp.launch.processes import Workers, usable_cores

GREETING = b"hvdp agent "
_GUARD = str(Path(__file__).with_name("guard"))
# mpirun's daemons get these from a bare ssh login, or add to them.
_NOT_FROM_MPIRUN = ("PATH", "LD_LIBRARY_PATH", "PWD", "SHLVL", "_")


class Agent:
    """Runs the launcher's requests, one `_do_<op>` method each, on the main thread."""

    def __init__(self, channel: wire.Channel) -> None:
        self._channel = channel
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._workers = Workers(channel, self._worker_exited)
        self._command: list[str] = []
        self._env: dict[str, str] = {}
        self._desk: IdentityDesk | None = None
        self._awaited: dict[int, wire.Message] = {}
        self._listener: network.Listener | None = None

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._leave_soon())
        network.start_thread(self._receive)
        try:
            while True:
                self._tasks.get()()
        except Exception:
            self._workers.end_all(sweep=True)
            raise

    def _receive(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._tasks.put(functools.partial(self._handle, self._channel.receive()[0]))
        self._leave_soon()

    def _leave_soon(self) -> None:
        self._tasks.put(lambda: self._do_leave({"sweep": True}))

    def _handle(self, message: wire.Message) -> None:
        try:
            reply = getattr(self, f"_do_{message['op']}")(message)
        except (OSError, ValueError) as error:
            self._channel.post({"op": "error", "text": str(error)})
        else:
            if reply is not None:
                self._channel.post({"op": "reply", **reply})

    def _do_setup(self, message: wire.Message) -> wire.Message:
        """Takes the job's folder, environment and command, and checks that it could run here."""
        with contextlib.suppress(OSError):
            os.chdir(message["cwd"])
        inherited = {name: os.environ[name] for name in os.environ if name not in message["unset"]}
        self._env = {**inherited, **message["env"], "PWD": os.getcwd()}
        self._command = message["command"]
        _check_command(self._command, self._env)
        if message["guard"]:
            paths = [_GUARD, self._env.get("PYTHONPATH")]
            self._env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if desk := message["desk"]:
            self._desk = IdentityDesk(desk, self._identity_arrived, self._identity_lost)
        return {"cores": usable_cores(), "rdma": any(Path("/sys/class/infiniband").glob("*"))}

    def _do_listen(self, message: wire.Message) -> wire.Message:
        """Opens a port, so that another host can find out which address reaches this one."""
        secret = bytes.fromhex(message["secret"])
        addresses = network.candidate_addresses(message["interfaces"])
        self._listener = network.Listener(secret, lambda channel: None, outside=True)
        known = network.interface_addresses()
        return {"port": self._listener.port, "addresses": {a: known[a] for a in addresses}}

    def _do_probe(self, message: wire.Message) -> wire.Message:
        """Finds an address that works. With `hold`, losing it later ends this host's ranks."""
        try:
            channel = network.Endpoint.from_message(message["endpoint"]).connect(message["timeout"])
        except OSError as error:
            return {"failure": str(error)}
        if message["hold"]:
            network.start_thread(self._hold, channel)
        else:
            channel.close()
        return {"address": channel.remote_address}

    def _hold(self, channel: wire.SignedChannel) -> None:
        with contextlib.suppress(OSError):
            channel.receive()
        self._leave_soon()

    def _do_unlisten(self, message: wire.Message) -> None:
        if self._listener:
            self._listener.close()

    def _do_start(self, message: wire.Message) -> None:
        if self._desk:
            self._awaited[message["rank"]] = message
        else:
            self._start(message, self._env)

    def _start(
        self, message: wire.Message, env: dict[str, str], identity: Identity | None = None
    ) -> None:
        try:
            self._workers.start(
                message["rank"],
                self._command,
                {**message["defaults"], **env, **message["env"]},
                stdin=message["stdin"] or subprocess.DEVNULL,
                keep=identity.descriptors if identity else (),
                cpus=identity.cpus if identity else (),
            )
        except OSError as error:
            raise OSError(f"cannot run {self._command[0]}: {error.strerror}") from None

    def _identity_arrived(self, identity: Identity) -> None:
        request = {"op": "start_as", "identity": identity}
        self._tasks.put(functools.partial(self._handle, request))

    def _do_start_as(self, message: wire.Message) -> None:
        identity: Identity = message["identity"]
        added = {
            name: value
            for name, value in identity.env.items()
            if name not in self._env
            or (name not in _NOT_FROM_MPIRUN and value != os.environ.get(name))
        }
        try:
            self._start(self._awaited.pop(identity.rank), {**self._env, **added}, identity)
        finally:
            for descriptor in identity.descriptors:
                os.close(descriptor)
        if self._desk and not self._awaited:
            self._desk.close()

    def _identity_lost(self, rank: int) -> None:
        self._channel.post({"op": "disowned", "rank": rank})

    def _worker_exited(self, rank: int, code: int) -> None:
        if self._desk:
            self._desk.release(rank, code)

    def _do_signal(self, message: wire.Message) -> None:
        self._workers.send_signal(signal.Signals[message["name"]], message.get("rank"))

    def _do_look(self, message: wire.Message) -> None:
        self._channel.post({"op": "looked", "stopped": self._workers.stopped()})

    def _do_leave(self, message: wire.Message) -> None:
        if self._desk:
            self._desk.close()
        self._workers.end_all(sweep=message["sweep"])
        os._exit(0)  # a relay may be stuck on a link that was cut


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
    output = os.dup(1)
    os.dup2(2, 1)  # a stray print must not land among the messages

    def write(data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(output, view) :]

    write(b"\n" + GREETING + f"{__version__} {sys.executable}\n".encode(errors="replace"))
    Agent(wire.Channel(functools.partial(os.read, 0), write)).run()
