"""Host lists, host files, and which rank goes where."""

import ipaddress
import os
import re
import shutil
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hvdp.control.environment import place_ranks
from hvdp.control.net import network
from hvdp.launch.errors import UsageError
from hvdp.launch.files import BAD_BYTE, NOT_UNICODE, read_text

MAX_RANKS = 16384
MAX_RANKS_PER_HOST = 1024

# No leading "-": ssh would take the name for an option.
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]{0,252}", re.ASCII)
_SLOT_KEYS = ("slots", "slot", "count", "cpu")
_LIMIT_KEYS = ("max_slots", "max-slots", "slots_max", "slots-max")
_SPELLINGS = "write `name slots=N`, `name:N` or just `name`"


@dataclass
class HostInfo:
    hostname: str
    slots: int


@dataclass
class SlotInfo:
    hostname: str
    rank: int
    local_rank: int
    cross_rank: int
    size: int
    local_size: int
    cross_size: int


def parse_hosts(hosts_string: str) -> list[HostInfo]:
    """Reads `a:2,b:2`. An IPv6 address goes in brackets."""
    hosts = []
    for entry in filter(None, map(str.strip, hosts_string.split(","))):
        try:
            name, slots = _split_entry(entry)
            if slots is None:
                raise ValueError("the slot count is missing")
        except ValueError as error:
            raise UsageError(f"host {_shown(entry)}: {error}; write name:slots") from None
        hosts.append(HostInfo(name, slots))
    if not hosts:
        raise UsageError("the host list is empty; write name:slots,name:slots")
    return hosts


def read_hostfile(path: str) -> list[HostInfo]:
    """Reads Open MPI's and MPICH's spellings. A bare name is one slot; repeats add up."""
    hosts = []
    for number, line in enumerate(read_text(path, "host file").split("\n"), 1):
        text = line.partition("#")[0].strip()
        if BAD_BYTE in text:
            raise UsageError(f"{path}:{number}: {NOT_UNICODE}")
        try:
            if text:
                hosts.append(_parse_line(text))
        except ValueError as error:
            raise UsageError(f"{path}:{number}: {error} in {_shown(text)}; {_SPELLINGS}") from None
    if not hosts:
        raise UsageError(f"the host file {path} names no host")
    return hosts


def parse_discovered(line: str) -> tuple[str, int | None]:
    """A line from a discovery script: `name`, or a host file's line. Raises ValueError."""
    if BAD_BYTE in line:
        raise ValueError("this line is not Unicode text; print it as UTF-8")
    if len(line.split()) == 1:
        return _split_entry(line)
    host = _parse_line(line)
    return host.hostname, host.slots


def _parse_line(text: str) -> HostInfo:
    # Runs of spaces are shortened first, since a pattern would search each in quadratic time.
    text = re.sub(" ?= ?", "=", " ".join(text.split()))
    entry, *words = re.sub(r" ?: ?(?=\d+( |$))", ":", text).split()
    name, slots = _split_entry(entry)
    limit = None
    for word in words:
        key, _, value = word.lower().partition("=")
        if key in _LIMIT_KEYS:
            limit = _count(value)
        elif key not in _SLOT_KEYS:
            raise ValueError(f"unexpected {_shown(word)}")
        elif slots is not None:
            raise ValueError("two slot counts")
        else:
            slots = _count(value)
    if slots is not None and limit is not None and slots > limit:
        raise ValueError("slots exceeds max_slots")
    return HostInfo(name, next(count for count in (slots, limit, 1) if count is not None))


def _split_entry(entry: str) -> tuple[str, int | None]:
    if bracketed := re.fullmatch(r"\[(.+)\](?::(.*))?", entry, re.DOTALL):
        name, count = bracketed.groups()
        if not _is_ipv6(name):
            raise ValueError("brackets hold something other than an IPv6 address")
        return name, None if count is None else _count(count)
    name, colon, count = entry.rpartition(":")
    if _is_ipv6(name) and count.isdecimal():
        raise ValueError(
            f"{entry} is ambiguous: use [{name}]:{count} for {count} slots, "
            f"or [{entry}] for an address"
        )
    if _is_ipv6(entry):
        return entry, None
    name = name.strip() if colon else entry
    if not _NAME.fullmatch(name):
        raise ValueError("a host name has only letters, digits, '_', '.' and '-'")
    return name, _count(count.strip()) if colon else None


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[\w:.%-]+", text, re.ASCII) is not None


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"the slot count {_shown(text)} is not a whole number")
    if len(text) > 20 or int(text) > MAX_RANKS:
        raise ValueError(f"the slot count is over the limit of {MAX_RANKS}")
    return int(text)


def _shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def lsf_hosts() -> list[HostInfo] | None:
    """The compute hosts of the LSF allocation that this process runs in, if any."""
    words = os.environ.get("LSB_MCPU_HOSTS", "").split()
    if "LSB_JOBID" not in os.environ or not words:
        return None
    hosts = parse_hosts(",".join(map(":".join, zip(words[::2], words[1::2], strict=False))))
    # Where jsrun is used, the first slot is that of the batch script, on a shared launch node.
    has_jsrun = "CSM_ALLOCATION_ID" in os.environ or shutil.which("jsrun")
    return hosts[1:] if has_jsrun and hosts[0].slots == 1 and len(hosts) > 1 else hosts


def spread_evenly(hosts: Sequence[HostInfo], count: int) -> list[HostInfo]:
    """Deals `count` ranks to the hosts in turn, and beyond their slots only once all are full."""
    offered = _slots_by_host(hosts)
    taken, count = dict.fromkeys(offered, 0), min(count, MAX_RANKS)
    while count > 0:
        with_room = [name for name in offered if taken[name] < offered[name]]
        for name in (with_room or list(offered))[:count]:
            taken[name], count = taken[name] + 1, count - 1
    return [HostInfo(name, slots) for name, slots in taken.items()]


def _slots_by_host(hosts: Iterable[HostInfo]) -> dict[str, int]:
    offered: dict[str, int] = {}
    for host in hosts:
        offered[host.hostname] = offered.get(host.hostname, 0) + host.slots
    return offered


def fill_hosts(hosts: Iterable[HostInfo], count: int) -> list[HostInfo]:
    """The slots that `count` ranks take: each host once, in the order first listed."""
    if not 1 <= count <= MAX_RANKS:
        raise UsageError(f"the number of processes must be from 1 to {MAX_RANKS}, not {count}")
    offered = _slots_by_host(hosts)
    if sum(offered.values()) < count:
        raise UsageError(
            f"{count} processes were asked for, but the hosts have {sum(offered.values())} slots"
        )
    taken = []
    for name, slots in offered.items():
        if (used := min(slots, count)) > MAX_RANKS_PER_HOST:
            raise UsageError(f"{name}: {used} ranks are over the limit of {MAX_RANKS_PER_HOST}")
        if used:
            taken.append(HostInfo(name, used))
            count -= used
    return taken


def get_host_assignments(
    hosts: Sequence[HostInfo], min_num_proc: int, max_num_proc: int | None = None
) -> list[SlotInfo]:
    """One entry per rank, using every slot up to `max_num_proc`."""
    count = sum(host.slots for host in hosts)
    count = max(min_num_proc, min(count, max_num_proc or count))
    names = [host.hostname for host in fill_hosts(hosts, count) for _ in range(host.slots)]
    return [SlotInfo(names[place.rank], **vars(place)) for place in place_ranks(names)]


def is_local(name: str) -> bool:
    """Whether the name is this machine, so that no ssh is needed."""
    if name in ("localhost", socket.gethostname()) or network.is_loopback(name):
        return True
    try:
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return False  # it may still be an alias in ~/.ssh/config
    own = network.interface_addresses()
    return any(address in own or network.is_loopback(address) for address in addresses)
