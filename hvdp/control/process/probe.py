"""Inspects a silent rank from outside, since a held GIL silences it just as SIGSTOP does.

The coordinator inspects the ranks of its own machine. On every other host one rank starts this
module as a process, which answers the coordinator until that ends.
"""

import contextlib
import faulthandler
import functools
import os
import re
import signal
import subprocess
import sys
import time
from concurrent import futures
from pathlib import Path

from hvdp import memfd
from hvdp.control.client import Client
from hvdp.control.environment import python_command
from hvdp.control.messages import Inspect, ProbeReady, ProcessState, StackDump
from hvdp.control.net import codec, network, wire
from hvdp.control.process import signals, stacks
from hvdp.control.process.cgroups import OomKills
from hvdp.errors import PeerError
from hvdp.threads import in_background, start_thread

RUNNING = ("running", "sleeping")
STOPPED = ("stopped", "tracing-stop")
_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3
_DUMP_SECONDS = 1.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@functools.cache
def allow_stack_dumps() -> tuple[int, str] | None:
    """In a rank: has a signal write all stacks to a file. Returns its descriptor and name."""
    if not hasattr(signal, "SIGRTMAX") or signal.getsignal(_STACK_SIGNAL) != signal.SIG_DFL:
        return None
    name = f"hvdp-stacks-{os.urandom(8).hex()}"
    try:
        descriptor = memfd.create(name)
    except OSError:
        return None
    faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=True)
    return descriptor, name


def inspect(question: Inspect, oom_kills: OomKills) -> ProcessState:
    import psutil

    if question.pid is None:
        return ProcessState("gone", out_of_memory=oom_kills.explain_a_death())
    state = "gone"
    with contextlib.suppress(psutil.Error, OSError):
        state = psutil.Process(question.pid).status()
        if question.dump and state in RUNNING:
            return ProcessState(state, _read_stack(question.pid, question.dump))
    return ProcessState(state, [] if question.dump else None)


class Probes:
    """The coordinator's probe on each host. Any thread may call; each change is one assignment."""

    def __init__(self) -> None:
        self._oom_kills = OomKills()
        self._local_hosts: set[str] = set()
        self._remote: dict[str, Client | None] = {}  # None while it is starting

    def locate(self, host: str, channel: wire.SignedChannel) -> None:
        """Learns from a rank's connection whether its host is this machine."""
        if channel.is_local or network.is_loopback(channel.remote_address):
            self._local_hosts.add(host)

    def is_remote(self, host: str) -> bool:
        return host not in self._local_hosts

    def needs_probe(self, host: str) -> bool:
        """True only once for a remote host, so the caller must then have its probe started."""
        if lacking := self.is_remote(host) and host not in self._remote:
            self._remote[host] = None
        return lacking

    def serve(self, host: str, channel: wire.SignedChannel) -> None:
        client = self._remote[host] = Client(channel)
        # After a timeout the questions stay open, since that is how a cut link is recognised.
        if isinstance(client.receive(lambda event: None), ConnectionError):
            del self._remote[host]
            client.end("the probe ended")

    def inspect(self, host: str, question: Inspect) -> futures.Future[ProcessState] | None:
        if not self.is_remote(host):
            return in_background("hvdp-probe", inspect, question, self._oom_kills)
        client = self._remote.get(host)
        return client.request(question) if client else None

    def ran_out_of_memory(self, host: str, timeout: float) -> bool:
        answer = self.inspect(host, Inspect(None))
        with contextlib.suppress(futures.TimeoutError, PeerError):
            return answer is not None and answer.result(timeout).out_of_memory
        return False


def _read_stack(pid: int, how: StackDump) -> list[str]:
    path = Path(memfd.path(pid, how.descriptor))
    # In another container the same number would be some other process.
    if how.name not in os.readlink(path) or not Path(f"/proc/{pid}/task/{how.receiver}").exists():
        return []
    with path.open(errors="replace") as dump:
        dump.seek(0, os.SEEK_END)
        # Linux hands it to that thread, so no system call of the user's is interrupted.
        os.kill(how.receiver, _STACK_SIGNAL)
        text, deadline = "", time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = dump.read()
            if text and not more:
                break
            text += more
    block = text.partition(f"0x{how.thread:016x}")[2].partition("\n\n")[0]
    found = [stacks.StackEntry(name, int(line), call) for name, line, call in _FRAME.findall(block)]
    return stacks.describe(found[::-1])


def start_probe(endpoint: network.Endpoint, host: str) -> None:
    command = [*python_command(__name__), host]
    quiet = subprocess.DEVNULL
    process = signals.start_helper(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    start_thread(process.communicate, codec.dumps(endpoint))


def main() -> None:
    oom_kills = OomKills()
    with contextlib.suppress(OSError):
        channel = codec.loads(network.Endpoint, sys.stdin.buffer.read()).connect()
        channel.give_up_after(30.0)
        channel.send(ProbeReady(sys.argv[1]))
        while isinstance(question := channel.receive(), Inspect):
            channel.send(question.reply(inspect(question, oom_kills)))
