"""The coordinator as a process of its own, for jobs that another launcher started.

Rank 0 starts it. It is a separate process so that it can still tell the others when rank 0 dies.
"""

import os
import queue
import sys
import time

from hvdp.control.coordinator.server import CoordinatorServer, RankEvent
from hvdp.control.messages import Coordinate
from hvdp.control.net import codec, network
from hvdp.control.process.cgroups import OUT_OF_MEMORY
from hvdp.log import announce

_ENDS = ("raised", "raised-after-peer", "died", "unreachable", "left", "cut")
_LAST_WORDS_SECONDS = 0.5


def _explain(coordinator: CoordinatorServer, cause: RankEvent) -> None:
    """Names the first cause, after the tracebacks of the ranks that it brought down."""
    text, deadline = cause.text, time.monotonic() + _LAST_WORDS_SECONDS
    host = cause.kind == "died" and coordinator.latest[cause.rank].join.host
    if host and coordinator.probes.ran_out_of_memory(host, _LAST_WORDS_SECONDS):
        text = f"{text.removesuffix('.')}; {OUT_OF_MEMORY}."
    elif host:
        text += " It raised no exception; the launcher's own message gives the signal or exit code."
    coordinator.wait_until_all_disconnect(max(deadline - time.monotonic(), 0))
    announce(f"the job failed: {text}")


def main() -> None:
    """Ends once all ranks have come and gone, or rank 0 gave up."""
    job, parent = codec.loads(Coordinate, sys.stdin.buffer.read()), os.getppid()
    network.allow_connections(job.size)
    events: queue.SimpleQueue[RankEvent] = queue.SimpleQueue()
    coordinator = CoordinatorServer(events.put, secret=job.secret)
    port = coordinator.endpoint(outside=job.outside).port
    print(port, flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gone: set[int] = set()
    explained = False
    while len(gone) < job.size:
        try:
            event = events.get(timeout=1.0)
        except queue.Empty:
            if (gone or os.getppid() != parent) and coordinator.wait_until_all_disconnect(0):
                break
            continue
        if event.kind == "late" and job.if_late and coordinator.forming:
            coordinator.abort(f"{event.text.partition(';')[0]}. {job.if_late}")
            break
        if event.kind == "late":
            announce(event.text)
        elif event.kind not in ("left", "raised-after-peer") and not explained:
            explained = True
            _explain(coordinator, event)
        if event.kind in _ENDS:
            gone.add(event.rank)
            coordinator.rank_ended(event.rank, f"rank {event.rank} ended")
    coordinator.wait_until_all_disconnect(1.0)
