"""The coordinator as a process of its own, for jobs that another launcher started.

Rank 0 starts it. It is a separate process so that it can still tell the others when rank 0 dies.
"""

from __future__ import annotations

import os
import queue
import subprocess
import sys
import time
from typing import TYPE_CHECKING

from hvdp.control.coordinator.events import Blame, RankEvent
from hvdp.control.environment import python_command
from hvdp.control.net import codec, network
from hvdp.control.process import signals
from hvdp.control.process.oom import OUT_OF_MEMORY
from hvdp.errors import HorovodInternalError
from hvdp.log import announce
from hvdp.threads import start_thread

if TYPE_CHECKING:
    from hvdp.control.coordinator.server import CoordinatorServer

_ENDS = ("raised", "raised-after-peer", "died", "unreachable", "left", "cut")
_LAST_WORDS_SECONDS = 0.5


def start_coordinator(size: int, *, outside: bool, secret: bytes = b"") -> network.Endpoint:
    """Starts a coordinator that ends once `size` ranks have come and gone, or rank 0 gave up."""
    addresses = network.offered_addresses() if outside else []
    process = signals.start_helper(
        [*python_command(__name__), str(size), *addresses],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert process.stdin is not None and process.stdout is not None
    with process.stdin:
        process.stdin.write(secret)
    with process.stdout:
        lines = process.stdout.read().splitlines()
    start_thread(process.wait)
    if not lines:
        raise HorovodInternalError("The job's coordinator did not start; its error is above.")
    return codec.loads(network.Endpoint, lines[-1])


def _explain(coordinator: CoordinatorServer, cause: RankEvent) -> None:
    """Names the first cause, after the tracebacks of the ranks that it brought down."""
    text, deadline = cause.text, time.monotonic() + _LAST_WORDS_SECONDS
    if cause.kind == "died" and coordinator.ran_out_of_memory(cause.rank, _LAST_WORDS_SECONDS):
        text = f"{text.removesuffix('.')}; {OUT_OF_MEMORY}."
    elif cause.kind == "died":
        text += " It raised no exception; the launcher's own message gives the signal or exit code."
    coordinator.wait_until_all_disconnect(max(deadline - time.monotonic(), 0))
    announce(f"the job failed: {text}")


def main() -> None:
    # Every rank loads this file, but only this process needs the server.
    from hvdp.control.coordinator.server import CoordinatorServer

    size, addresses = int(sys.argv[1]), sys.argv[2:]
    parent = os.getppid()
    network.allow_connections(size)
    events: queue.SimpleQueue[RankEvent] = queue.SimpleQueue()
    coordinator = CoordinatorServer(events.put, secret=sys.stdin.buffer.read())
    endpoint = coordinator.endpoint(addresses or [network.LOOPBACK], outside=bool(addresses))
    print(codec.dumps(endpoint).decode(), flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gone: set[int] = set()
    explained = False
    while len(gone) < size:
        try:
            event = events.get(timeout=1.0)
        except queue.Empty:
            if (gone or os.getppid() != parent) and coordinator.wait_until_all_disconnect(0):
                break
            continue
        if event.kind == "late":
            announce(event.text)
        elif event.blame not in (None, Blame.AFTER_PEER) and not explained:
            explained = True
            _explain(coordinator, event)
        if event.kind in _ENDS:
            gone.add(event.rank)
            coordinator.rank_ended(event.rank, f"rank {event.rank} ended")
    coordinator.wait_until_all_disconnect(1.0)
