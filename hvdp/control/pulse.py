"""A rank's sign of life, which also says what it waits for and brings back the monitor's word."""

import contextlib
import ipaddress
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from hvdp.control import lookout, network, stacks, wire
from hvdp.control.limits import Limits
from hvdp.control.link import Link
from hvdp.errors import PeerError
from hvdp.log import notice

_FIRST_BEAT_SECONDS = 2.0
_RETRANSMISSIONS = 3
_PULSES_PER_LINK_CHECK = 4


class Pulse:
    """Beats until the link closes."""

    def __init__(self, link: Link, limits: Limits, address: str) -> None:
        self.sample: Callable[[], wire.Message | None] = lambda: None
        """What this rank has been waiting for since the last call, if anything."""
        self._link = link
        self._limits = limits
        self._address = address
        self._thread = threading.get_ident()
        self._dump_file = lookout.allow_stack_dumps()
        # A little longer than the coordinator, which knows better whose link it was.
        link.give_up_after(1.25 * limits.silence)
        self._known = threading.Event()
        network.start_thread(self._beat)
        # Once the script runs it may hold the GIL, and the first beat says how to look at it then.
        self._known.wait(_FIRST_BEAT_SECONDS)

    def _beat(self) -> None:
        dump = self._dump_file and {
            "file": self._dump_file,
            "receiver": threading.get_native_id(),
            "thread": self._thread,
        }
        news: wire.Message = {"about": {"address": self._address, "dump": dump}}
        with contextlib.suppress(PeerError):
            for count in itertools.count():
                picture = self.sample()
                remote = self._address != network.LOOPBACK
                if picture and remote and count % _PULSES_PER_LINK_CHECK == 0:
                    news["unanswered"] = unanswered_addresses()
                reply = self._link.submit("pulse", picture=picture, **news).result()[0]
                with contextlib.suppress(OSError, ValueError):  # a closed stderr, or no fork
                    self._obey(reply)
                self._known.set()
                self._link.ended.wait(self._limits.pulse)
                news = {"stack": self._stack()} if reply.get("stack") else {}
        self._known.set()

    def _obey(self, reply: wire.Message) -> None:
        for text in reply.get("warnings", ()):
            notice(text)
        if host := reply.get("lookout"):
            lookout.start_lookout(self._link.endpoint, host)

    def _stack(self) -> list[str]:
        return stacks.describe(stacks.current_stacks().get(self._thread, []))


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
