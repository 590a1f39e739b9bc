"""A rank's heartbeat, which also says what it waits for and brings back the monitor's warnings."""

import contextlib
import ipaddress
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from hvdp.control.client import CoordinatorClient
from hvdp.control.messages import Heartbeat, StackDump
from hvdp.control.net import network
from hvdp.control.process import exits, probe, stacks
from hvdp.control.stalls import RankSnapshot, Waited
from hvdp.control.timeouts import Timeouts
from hvdp.errors import PeerError
from hvdp.log import notice
from hvdp.threads import start_thread

_FIRST_BEAT_SECONDS = 2.0
_RETRANSMISSIONS = 3
_BEATS_PER_LINK_CHECK = 4


def start_heartbeat(
    client: CoordinatorClient,
    timeouts: Timeouts,
    address: str,
    sample: Callable[[], tuple[RankSnapshot | None, Waited | None]],
) -> None:
    """Beats on a thread until the client closes. The calling thread is the one that trains."""
    thread, dump_file = threading.get_ident(), probe.allow_stack_dumps()
    known = threading.Event()

    def beat() -> None:
        dump = StackDump(*dump_file, threading.get_native_id(), thread) if dump_file else None
        stack = None
        with contextlib.suppress(PeerError):
            for count in itertools.count():
                (snapshot, waited), unanswered = sample(), None
                if snapshot and address != network.LOOPBACK and count % _BEATS_PER_LINK_CHECK == 0:
                    unanswered = unanswered_addresses()
                threads = tuple(exits.threads_holding_up_exit())
                news = Heartbeat(address, dump, snapshot, unanswered, stack, threads, waited)
                reply = client.call(news)
                with contextlib.suppress(OSError, ValueError):  # a closed stderr, or no fork
                    for text in reply.warnings:
                        notice(text)
                    if reply.start_probe_on:
                        probe.start_probe(client.endpoint, reply.start_probe_on)
                known.set()
                client.ended.wait(timeouts.heartbeat)
                stack = None
                if reply.wants_stack:
                    stack = stacks.describe(stacks.current_stacks().get(thread, []))
        known.set()

    # A little longer than the coordinator, which knows better whose link it was.
    client.channel.give_up_after(1.25 * timeouts.silence)
    start_thread(beat)
    # Once the script runs it may hold the GIL, and the first beat says how to look at it then.
    known.wait(_FIRST_BEAT_SECONDS)


def unanswered_addresses() -> list[str]:
    """Where this process keeps resending data that nobody acknowledges. Empty except on Linux."""
    failing = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/self/net", table).read_text().splitlines()[1:]):
                if int(row[6], 16) >= _RETRANSMISSIONS:
                    failing[f"socket:[{row[9]}]"] = _read_address(row[2])
    found = set()
    for descriptor in os.listdir("/proc/self/fd") if failing else ():
        with contextlib.suppress(OSError, KeyError):
            found.add(failing[os.readlink(f"/proc/self/fd/{descriptor}")])
    return sorted(found)


def _read_address(field: str) -> str:
    digits = field.partition(":")[0]
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return str(getattr(address, "ipv4_mapped", None) or address)
