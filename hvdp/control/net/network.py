"""Listening for the members of a job, and finding an address that works by trying it."""

import collections
import contextlib
import ipaddress
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from hvdp.control.net import codec, wire
from hvdp.environ import parse_list
from hvdp.threads import in_background, start_thread

try:
    import resource
except ImportError:
    raise ImportError("hvdp needs Linux or macOS. On Windows, run it inside WSL.") from None

LOOPBACK = "127.0.0.1"
_MAX_STRANGERS = 256
_HEAD_START_SECONDS = 0.3
_ATTEMPTS = 3


def allow_connections(count: int) -> None:
    """Raises this process's limit on open files, often 1024, as far as it is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 2 * _MAX_STRANGERS
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def stack_id() -> str:
    """Equal for the processes that share a kernel and its loopback; empty without /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


class HostNames:
    """Gives each machine one name, and no two machines the same."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._uses: collections.Counter[str] = collections.Counter()

    def of(self, machine: str, own_name: str) -> str:
        if machine and machine not in self._names:
            self._uses[own_name] += 1
            uses = self._uses[own_name]
            self._names[machine] = own_name if uses == 1 else f"{own_name}#{uses}"
        return self._names.get(machine, own_name)


class Interface(codec.Message):
    name: str
    subnet: str


def _subnet(address: str, netmask: str | None) -> str:
    bits = f"/{int(ipaddress.ip_address(netmask)).bit_count()}" if netmask else ""
    return str(ipaddress.ip_network(address.partition("%")[0] + bits, strict=False))


def interface_addresses() -> dict[str, Interface]:
    """Maps each address of this host to its interface, IPv4 first. Link-local IPv6 is left out."""
    import psutil

    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    interfaces = psutil.net_if_addrs()
    return {
        entry.address: Interface(name, _subnet(entry.address, entry.netmask))
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in interfaces.items()
        for entry in entries
        if entry.family == family and name not in down and not entry.address.startswith("fe80:")
    }


def interface_names() -> list[str]:
    return parse_list(os.environ.get("HOROVOD_GLOO_IFACE", ""))


def candidate_addresses(interfaces: Sequence[str] = ()) -> dict[str, Interface]:
    """The addresses at which other hosts may reach this one, on the named interfaces if any."""
    known = interface_addresses()
    if not interfaces:
        return {address: known[address] for address in known if not is_loopback(address)}
    chosen = {at: known[at] for name in interfaces for at in known if known[at].name == name}
    if not chosen:
        raise ValueError(
            f"no interface named {' or '.join(interfaces)} is up with an address; "
            f"there are: {', '.join(dict.fromkeys(entry.name for entry in known.values()))}"
        )
    return chosen


def offered_addresses() -> list[str]:
    """Where the ranks of another launcher are to reach this host, and so which network they use."""
    if names := interface_names():
        return list(candidate_addresses(names))
    known = candidate_addresses()
    # This one may have been left at "lo", or at another cluster's name, so it may match nothing.
    names = parse_list(os.environ.get("GLOO_SOCKET_IFNAME", ""))
    if preferred := [at for name in names for at in known if known[at].name == name]:
        return preferred
    masters = set()
    with contextlib.suppress(KeyError, OSError, UnicodeError):
        found = socket.getaddrinfo(os.environ["MASTER_ADDR"].strip("[]"), None)
        masters = {entry[4][0] for entry in found}
    return sorted(known, key=lambda address: address not in masters)


@dataclass(frozen=True)
class Endpoint:
    """Where a listener may be reached, best address first."""

    addresses: tuple[str, ...]
    port: int
    secret: bytes = field(repr=False)

    def connect(self, timeout: float = 20.0) -> wire.SignedChannel:
        """Tries the addresses side by side, each with a short head start over the next."""
        attempts: dict[Future[wire.SignedChannel], str] = {}
        running: set[Future[wire.SignedChannel]] = set()
        untried = list(self.addresses)
        while untried or running:
            if untried:
                attempt = in_background("hvdp-connect", self._connect_to, untried[0], timeout)
                attempts[attempt] = untried.pop(0)
                running.add(attempt)
            done, running = wait(running, _HEAD_START_SECONDS if untried else None, FIRST_COMPLETED)
            if winner := next((each for each in done if not each.exception()), None):
                for other in attempts.keys() - {winner}:
                    other.add_done_callback(lambda x: None if x.exception() else x.result().close())
                return winner.result()
        errors = {address: attempt.exception() for attempt, address in attempts.items()}
        tried = ", ".join(f"{a} ({getattr(e, 'strerror', None) or e})" for a, e in errors.items())
        raise wire.LinkError(f"tried port {self.port} at {tried or 'no address'}")

    def _connect_to(self, address: str, timeout: float) -> wire.SignedChannel:
        # A crowded listener drops handshakes, and so does one whose client was kept waiting.
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(wire.LinkError, ConnectionResetError, BrokenPipeError):
                return wire.connect(address, self.port, self.secret, timeout)
            time.sleep(0.1)
        return wire.connect(address, self.port, self.secret, timeout)


class Listener:
    """Calls `serve` on a thread of its own for each connection that proves the secret.

    The accepting thread and those threads share the sets of sockets, under the lock.
    """

    def __init__(
        self,
        secret: bytes,
        serve: Callable[[wire.SignedChannel], None],
        *,
        outside: bool,
        port: int = 0,
    ) -> None:
        dual = outside and socket.has_dualstack_ipv6()
        self._socket = socket.create_server(
            ("" if outside else LOOPBACK, port),
            family=socket.AF_INET6 if dual else socket.AF_INET,
            dualstack_ipv6=dual,
            backlog=socket.SOMAXCONN,
        )
        self.port: int = self._socket.getsockname()[1]
        self._secret, self._serve = secret, serve
        self._strangers: dict[socket.socket, None] = {}
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet([self._socket])
        self._lock = threading.Lock()
        start_thread(self._accept)

    def close(self) -> None:
        """Also ends the connections that it has accepted."""
        with self._lock:
            for sock in self._open:
                wire.hang_up(sock)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                sock, _ = self._socket.accept()
            except OSError:
                time.sleep(0.05)  # out of descriptors, or closed
                continue
            with self._lock:
                self._open.add(sock)
                self._strangers[sock] = None
                # Dropping the oldest, not the newest, keeps idle strangers from locking ranks out.
                if len(self._strangers) > _MAX_STRANGERS:
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    wire.hang_up(oldest)
            start_thread(self._greet, sock)

    def _greet(self, sock: socket.socket) -> None:
        with sock:
            try:
                channel = wire.handshake_as_server(sock, self._secret)
            except OSError:
                return
            finally:
                with self._lock:
                    self._strangers.pop(sock, None)
            self._serve(channel)
