"""The meeting point of a job: it forms groups of ranks, keeps their keys and sees them die.

Each `init()` opens one connection and joins one group; a group has its own keys. A connection
that closes without a goodbye is a death. Connections that never join (host agents, `run()`)
share the keys of the job as a whole.
"""

import queue
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from hvdp._version import __version__
from hvdp.control import network, wire
from hvdp.control.limits import WARNING_SECONDS, Limits
from hvdp.control.monitor import Monitor
from hvdp.control.stalls import name_ranks as name_ranks

LATE_SECONDS = WARNING_SECONDS


@dataclass(frozen=True)
class Event:
    """What the coordinator tells its owner.

    kind: "died", "raised" (uncaught exception), "raised-after-peer" (one caused by another
    rank's end), "left", "late" (a warning), "stranded" (ranks wait in init() for one that ended),
    "left-early" (its goodbye made another rank fail), "stuck" (a deadlock, or the stall limit),
    "cut" (its host cannot be reached), "frozen" (it is stopped; only with `retire_frozen`).
    """

    kind: str
    rank: int
    text: str


class _Peer:
    """One connection. It sends from its own thread, so a frozen rank holds up nobody else."""

    def __init__(self, channel: wire.SignedChannel, group: "_Group") -> None:
        self.channel = channel
        self.group = group
        self.rank = -1  # as its launcher numbers it; -1 unless it is a member of a group
        self.host = ""
        self.pid = 0
        self.join_request = 0
        self.limits = Limits()
        self.is_lookout = False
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
    first_death: Event | None = None
    left: dict[int, str] = field(default_factory=dict)  # the hosts of those that said goodbye
    errors: dict[int, str] = field(default_factory=dict)  # what some of those had just raised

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
        late_seconds: float | None = None,
        retire_frozen: bool = False,
    ) -> None:
        self._report = report
        self._late_seconds = late_seconds
        self._lock = threading.Condition()
        self._shared = _Group(())
        self._forming: dict[tuple[int, ...], _Group] = {}
        self._peers: set[_Peer] = set()
        self._ended: dict[int, str] = {}
        self._dead: dict[int, _Peer] = {}
        self._monitor = Monitor(self._lock, self._conclude, retire_frozen)
        self._handlers = {
            "pulse": self._monitor.on_pulse,
            "lookout": self._monitor.on_lookout,
            "looked": self._monitor.on_looked,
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
            return self._lock.wait_for(lambda: all(p.is_lookout for p in self._peers), timeout)

    def ran_out_of_memory(self, rank: int, timeout: float) -> bool:
        """Whether the host of a rank that died has seen an out-of-memory kill."""
        answers: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        with self._lock:
            asked = self._monitor.look(self._dead[rank], answers.put, dead=True)
        try:
            return asked and answers.get(timeout=timeout)["out_of_memory"]
        except queue.Empty:
            return False

    def close(self) -> None:
        self._monitor.close()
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
                if peer.is_lookout and not cut:
                    self._monitor.lookout_ended(peer)
                if peer.rank >= 0:
                    self._dead[peer.rank] = peer
                    text = f"rank {peer.rank} on {peer.host} {how}."
                    if not peer.group.failure:
                        peer.group.first_death = Event("left-early", peer.rank, text)
                    self._fail(peer, "died", text)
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
        peer.limits = Limits(**message.get("limits", {}))
        group.members[peer.rank] = peer
        if len(group.members) == len(ranks):
            self._stop_forming(group)
            _welcome(group)
            self._monitor.admit([group.members[rank] for rank in ranks])
        elif not self._refuse_if_stranded(group) and group.timer is None and peer.limits.check:
            self._warn_later(group, self._late_seconds or peer.limits.warning or 1.0)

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
            if message["after_peer"] and peer.group.left and not peer.group.failure:
                self._report(_left_early(peer, message))
            elif message["after_peer"] and peer.group.first_death:
                self._report(peer.group.first_death)  # it may have had exit code 0
            self._fail(peer, kind, f"rank {peer.rank} on {peer.host} {message['text']}")
        peer.send({"id": message["id"]})

    def _conclude(self, kind: str, peers: Sequence[_Peer], text: str) -> None:
        """Acts on what the monitor found."""
        if kind in ("cut", "frozen"):
            for peer in peers:
                self._fail(peer, kind, text)
            return
        self._report(Event(kind, peers[0].rank, text))
        if kind == "stuck":
            peers[0].group.fail(text)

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
            if (during := message.get("during")) and not during["after_peer"]:
                group.errors[rank] = during["text"]
            elif during and group.left and not group.failure:
                # The script may yet recover, so this explains a failure but causes none.
                self._report(replace(_left_early(peer, during), kind="explained"))
            del group.members[rank]
            peer.rank, group.left[rank] = -1, peer.host
            self._report(Event("left", rank, f"rank {rank} on {peer.host} left the job."))
            for member in group.members.values():
                member.send({"event": "leave", "rank": group.ranks.index(rank)})
            group.review_waiters()
        peer.send({"id": message["id"]})


def _left_early(victim: _Peer, message: wire.Message) -> Event:
    """Blames the rank that the victim's error names, or else the first that left."""
    group = victim.group
    named = {int(number) for number in re.findall(r"\b[Rr]ank (\d+) ", message["text"])}
    rank = min(group.left, key=lambda rank: group.ranks.index(rank) not in named)
    if rank in group.errors:
        return Event("left-early", rank, f"rank {rank} on {group.left[rank]} {group.errors[rank]}")
    what = re.search(r"('[^'\n]*') cannot finish", message["text"])
    text = (
        f"rank {rank} on {group.left[rank]} exited early, or called shutdown(), while rank "
        f"{victim.rank} still needed it{f' for {what[1]}' if what else ''}"
        f"{' at ' + message['where'] if message['where'] else ''}. If it ran out of data, call "
        "hvd.join() on every rank after the last batch."
    )
    return Event("left-early", rank, text)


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
