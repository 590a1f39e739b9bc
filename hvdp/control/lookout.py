"""Looks at a silent rank from outside, since a held GIL silences it just as SIGSTOP does.

The coordinator looks at the ranks of its own machine. On every other host one rank starts this
module as a process, which answers the coordinator until that ends.
"""

import contextlib
import faulthandler
import functools
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from hvdp import memfd
from hvdp.control import network, stacks, wire
from hvdp.control.environment import python_command
from hvdp.control.memory import OomKills

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3
_DUMP_SECONDS = 1.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@functools.cache
def allow_stack_dumps() -> tuple[int, str] | None:
    """In a rank: has a signal write all stacks to a file. Returns its descriptor and name."""
    if not hasattr(signal, "SIGRTMAX") or signal.getsignal(_STACK_SIGNAL) != signal.SIG_DFL:
        return None
    name = f"hvdp-stacks-{secrets.token_hex(8)}"
    try:
        descriptor = memfd.create(name)
    except OSError:
        return None
    faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=True)
    return descriptor, name


class Lookout:
    def __init__(self) -> None:
        self._oom_kills = OomKills()

    def look(self, question: wire.Message) -> wire.Message:
        """`state` is psutil's name for the process's state, or "gone"."""
        import psutil

        if question.get("dead"):
            return {"state": "gone", "out_of_memory": self._oom_kills.explain_a_death()}
        try:
            state = psutil.Process(question["pid"]).status()
        except psutil.Error:
            return {"state": "gone"}
        answer: wire.Message = {"state": state}
        if question.get("dump") and state in ("running", "sleeping"):
            with contextlib.suppress(OSError):
                answer["stack"] = _read_stack(question["pid"], **question["dump"])
        return answer


def _read_stack(pid: int, file: tuple[int, str], receiver: int, thread: int) -> list[str]:
    path = Path(memfd.path(pid, file[0]))
    # In another container the same number would be some other process.
    if file[1] not in os.readlink(path) or not Path(f"/proc/{pid}/task/{receiver}").exists():
        return []
    with path.open(errors="replace") as dump:
        dump.seek(0, os.SEEK_END)
        # Linux hands it to that thread, so no system call of the user's is interrupted.
        os.kill(receiver, _STACK_SIGNAL)
        text, deadline = "", time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = dump.read()
            if text and not more:
                break
            text += more
    block = text.partition(f"0x{thread:016x}")[2].partition("\n\n")[0]
    found = [stacks.Place(name, int(line), call) for name, line, call in _FRAME.findall(block)]
    return stacks.describe(found[::-1])


def start_lookout(endpoint: network.Endpoint, host: str) -> None:
    process = subprocess.Popen(
        python_command(__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    network.start_thread(process.communicate, json.dumps([endpoint.to_message(), host]).encode())


def main() -> None:
    endpoint, host = json.load(sys.stdin)
    lookout = Lookout()
    with contextlib.suppress(OSError):
        channel = network.Endpoint.from_message(endpoint).connect()
        channel.give_up_after(30.0)
        channel.send({"op": "lookout", "host": host})
        while True:
            question, _ = channel.receive()
            channel.send({"op": "looked", "id": question["id"], **lookout.look(question)})
