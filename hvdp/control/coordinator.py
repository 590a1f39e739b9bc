"""The meeting point of a job: it forms groups of ranks, keeps their keys and sees them die.

Each `init()` opens one connection and joins one group; a group has its own keys. A connection
that closes without a goodbye is a death. Connections that never join (host agents, `run()`)
share the keys of the job as a whole.
"""

import queue
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hvdp._version import __version__
from hvdp.control import network, wire

LATE_SECONDS = 30.0


@dataclass(frozen=True)
class Event:
    """What the coordinator tells its owner.

    kind: "died", "raised" (uncaught exception), "raised-after-peer" (one caused by another
    rank's end), "left", "late" (a warning), "stranded" (ranks wait in init() for one that ended).
    """

    kind: str
    rank: int
    text: str


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    shown = ", ".join(map(str, ordered[:12]))
    more = f" and {len(ordered) - 12} more" if len(ordered) > 12 else ""
    return f"rank{'s' if len(ordered) > 1 else ''} {shown}{more}"


class _Peer:
    """One connection. It sends from its own thread, so a frozen rank holds up nobody else."""

    def __init__(self, channel: wire.SignedChannel, group: "_Group") -> None:
        self.channel = channel
        self.group = group
        self.rank = -1  # as its launcher numbers it; -1 unless it is a member of a group
        self.host = ""
        self.pid = 0
        self.join_request = 0
        self._outbox: queue.SimpleQueue[tuple[wire.Message, bytes] | None] = queue.SimpleQueue()
        network.start_thread(self._drain)

    def send(self, message: wire.Message, body: bytes = b"") -> None:
        self._outbox.put((message, body))

    def close(self) -> None:
        self._outbox.put(None)
        self.channel.close()

    def _drain(self) -> None:
        while item := self._outbox.get():
            self.channel.post(*item)


@dataclass
class _Group:
    ranks: tuple[int, ...]
    members: dict[int, _Peer] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)
    waiting: dict[str, list[tuple[_Peer, wire.Message]]] = field(default_factory=dict)
    failure: str | None = None
    timer: threading.Timer | None = None

    def put(self, key: str, value: bytes) -> None:
        self.values[key] = value
        for peer, request in self.waiting.pop(key, []):
            peer.send({"id": request["id"]}, value)

    def get(self, peer: _Peer, request: wire.Message) -> None:
        key = request["key"]
        if key in self.values:
            peer.send({"id": request["id"]}, self.values[key])
        elif reason := self._hopeless(request["source"]):
            peer.send({"id": request["id"], "error": reason})
        else:
            self.waiting.setdefault(key, []).append((peer, request))

    def review_waiters(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for waiters in waiting.values():
            for peer, request in waiters:
                self.get(peer, request)

    def fail(self, text: str) -> None:
        if self.failure is None:
            self.failure = text
            self.review_waiters()
            for member in self.members.values():
                member.send({"event": "failure", "text": text})

    def _hopeless(self, source: int | None) -> str | None:
        """Why nobody will put the key, if that is so."""
        if self.failure:
            return self.failure
        if source is not None and self.ranks[source] not in self.members:
            return f"rank {source} has left the job."
        if len(self.ranks) > 1 and len(self.members) <= 1:
            return "every other rank has left the job."
        return None


class Coordinator:
    """`report` is called with the lock held, from any thread, and must not block."""

    def __init__(
        self,
        report: Callable[[Event], None] = lambda event: None,
        *,
        outside: bool = False,
        late_seconds: float = LATE_SECONDS,
    ) -> None:
        self._report = report
        self._late_seconds = late_seconds
        self._lock = threading.Condition()
        self._shared = _Group(())
        self._forming: dict[tuple[int, ...], _Group] = {}
        self._peers: set[_Peer] = set()
        self._ended: dict[int, str] = {}
        self._handlers = {
            "join": self._join,
            "put": self._put,
            "get": self._get,
            "raised": self._raised,
            "goodbye": self._goodbye,
        }
        self._secret = wire.make_secret()
        self._listener = network.Listener(self._secret, self._serve, outside=outside)

    def endpoint(self, addresses: Iterable[str] = (network.LOOPBACK,)) -> network.Endpoint:
        return network.Endpoint(tuple(addresses), self._listener.port, self._secret)

    def put(self, key: str, value: bytes) -> None:
        with self._lock:
            self._shared.put(key, value)

    def peek(self, key: str) -> bytes | None:
        with self._lock:
            return self._shared.values.get(key)

    def rank_ended(self, rank: int, text: str) -> None:
        """The launcher saw this rank's process end, so nobody may wait for it in init()."""
        with self._lock:
            self._ended[rank] = text
            for group in list(self._forming.values()):
                self._refuse_if_stranded(group)

    def abort(self, text: str) -> None:
        """Fails every present group, for a cause that only the owner has seen."""
        with self._lock:
            for group in list(self._forming.values()):
                self._refuse_joiners(group, text)
            for peer in self._peers:
                if peer.rank >= 0:
                    peer.group.fail(text)

    def wait_until_deserted(self, timeout: float) -> bool:
        """Whether every connection closed in time."""
        with self._lock:
            return self._lock.wait_for(lambda: not self._peers, timeout)

    def close(self) -> None:
        self._listener.close()
        with self._lock:
            for group in self._forming.values():
                if group.timer:
                    group.timer.cancel()
            for peer in self._peers:
                peer.close()

    def _serve(self, channel: wire.SignedChannel) -> None:
        peer = _Peer(channel, self._shared)
        with self._lock:
            self._peers.add(peer)
        try:
            while True:
                message, body = channel.receive()
                with self._lock:
                    self._handlers[message["op"]](peer, message, body)
        except (OSError, LookupError, TypeError, ValueError) as error:
            cut = isinstance(error, OSError) and not isinstance(error, ConnectionError)
            how = "cannot be reached any more" if cut else "died"
            with self._lock:
                self._peers.discard(peer)
                self._lock.notify_all()
                if peer.rank >= 0:
                    self._fail(peer, "died", f"rank {peer.rank} on {peer.host} {how}.")
        finally:
            peer.close()

    def _put(self, peer: _Peer, message: wire.Message, body: bytes) -> None:
        peer.group.put(message["key"], body)
        peer.send({"id": message["id"]})

    def _get(self, peer: _Peer, message: wire.Message, body: bytes) -> None:
        peer.group.get(peer, message)

    def _join(self, peer: _Peer, message: wire.Message, body: bytes) -> None:
        ranks = tuple(message["ranks"])
        if refusal := self._refusal(message, ranks):
            peer.send({"id": message["id"], "error": refusal})
            return
        group = self._forming.setdefault(ranks, _Group(ranks))
        peer.rank, peer.host, peer.pid = message["rank"], message["host"], message["pid"]
        peer.group, peer.join_request = group, message["id"]
        group.members[peer.rank] = peer
        if len(group.members) == len(ranks):
            self._stop_forming(group)
            _welcome(group)
        elif not self._refuse_if_stranded(group) and group.timer is None:
            self._warn_later(group, self._late_seconds)

    def _refusal(self, message: wire.Message, ranks: tuple[int, ...]) -> str | None:
        rank, host = message["rank"], message["host"]
        if message["version"] != __version__:
            return (
                f"rank {rank} on {host} runs hvdp {message['version']}, but the job was started "
                f"with {__version__}. Install the same version on every host."
            )
        for other in self._peers:
            if other.rank == rank and other.group.ranks == ranks and not other.group.failure:
                return (
                    f"rank {rank} is already taken by process {other.pid} on {other.host}. If a "
                    "child process (a DataLoader worker, say) imports your script again, move "
                    "hvd.init() under `if __name__ == '__main__':`."
                )
        return None

    def _stop_forming(self, group: _Group) -> None:
        del self._forming[group.ranks]
        if group.timer:
            group.timer.cancel()

    def _refuse_joiners(self, group: _Group, reason: str) -> None:
        self._stop_forming(group)
        for peer in group.members.values():
            peer.send({"id": peer.join_request, "error": reason})
            peer.rank = -1

    def _refuse_if_stranded(self, group: _Group) -> bool:
        gone = [rank for rank in group.ranks if rank in self._ended]
        if gone:
            text = (
                f"{self._ended[gone[0]]} while {name_ranks(group.members)} waited for it in "
                "hvd.init(). Every rank must call init()."
            )
            self._report(Event("stranded", gone[0], text))
            self._refuse_joiners(group, text)
        return bool(gone)

    def _warn_later(self, group: _Group, seconds: float, waited: float = 0.0) -> None:
        def warn() -> None:
            with self._lock:
                if self._forming.get(group.ranks) is group:
                    late = set(group.ranks) - set(group.members)
                    text = f"{name_ranks(late)} not in hvd.init() after {seconds:g} s"
                    self._report(Event("late", min(late), f"{text}; still waiting."))
                    self._warn_later(group, 2 * seconds, seconds)

        group.timer = threading.Timer(seconds - waited, warn)
        group.timer.daemon = True
        group.timer.start()

    def _raised(self, peer: _Peer, message: wire.Message, body: bytes) -> None:
        if peer.rank >= 0:
            kind = "raised-after-peer" if message["after_peer"] else "raised"
            self._fail(peer, kind, f"rank {peer.rank} on {peer.host} raised {message['text']}")
        peer.send({"id": message["id"]})

    def _fail(self, peer: _Peer, kind: str, text: str) -> None:
        group, rank = peer.group, peer.rank
        self._report(Event(kind, rank, text))
        del group.members[rank]
        peer.rank = -1
        if self._forming.get(group.ranks) is group:
            self._refuse_joiners(group, text)
        else:
            group.fail(text)

    def _goodbye(self, peer: _Peer, message: wire.Message, body: bytes) -> None:
        group, rank = peer.group, peer.rank
        if rank >= 0:
            del group.members[rank]
            peer.rank = -1
            self._report(Event("left", rank, f"rank {rank} on {peer.host} left the job."))
            for member in group.members.values():
                member.send({"event": "leave", "rank": group.ranks.index(rank)})
            group.review_waiters()
        peer.send({"id": message["id"]})


def _welcome(group: _Group) -> None:
    """Tells each member the hosts, and the address at which its own host was seen."""
    members = [group.members[rank] for rank in group.ranks]
    hosts = [member.host for member in members]
    remote = [
        member.channel
        for member in members
        if member.channel.remote_address != member.channel.local_address
    ]
    here = remote[0].local_address if remote else network.LOOPBACK
    for member in members:
        address = member.channel.remote_address if member.channel in remote else here
        address = address.removeprefix("::ffff:")
        member.send({"id": member.join_request, "hosts": hosts, "address": address})
