"""The meeting point of a job: it forms groups of ranks, keeps their keys and sees them die.

Each `init()` opens one connection and joins one group; a group has its own keys. A connection
that closes without a goodbye is a death. Connections that never join (host agents, `run()`)
share the keys of the job as a whole.
"""

import functools
import queue
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from hvdp._version import __version__
from hvdp.control import messages
from hvdp.control.coordinator.monitor import Finding, Monitor
from hvdp.control.environment import MAIN_GUARD_ADVICE
from hvdp.control.net import network, wire
from hvdp.control.net.codec import Message, Query
from hvdp.control.process.probe import Probes
from hvdp.log import name_ranks, printable
from hvdp.threads import start_thread

EventKind = Literal[
    Finding,
    "died",
    "unreachable",  # its connection timed out
    "raised",
    "raised-after-peer",  # another rank's end caused the exception
    "left",
    "left-early",  # its exit made another rank fail
    "left-early-but-caught",  # the same, but that rank's script may yet recover
    "stranded",  # others wait for it in init(), and it has ended
    "bug",  # in the coordinator itself
]


class RankEvent(NamedTuple):
    kind: EventKind
    rank: int  # as the launcher numbers them
    text: str
    detail: str = ""  # for an exception: `text` without the rank's name


class Terminal(Protocol):
    """Where the ranks' debuggers get their input."""

    def serve(self, channel: wire.SignedChannel, prompt: Message) -> None: ...

    def is_in_use(self) -> bool: ...


class Peer:
    """One connection. It sends from its own thread, so a frozen rank holds up nobody else."""

    def __init__(self, channel: wire.SignedChannel, group: "_RankGroup") -> None:
        self.channel, self.group = channel, group
        self.join = messages.Join((), -1, "", 0, "")
        self.place = -1  # its `hvd.rank()`, whereas `join.rank` is the launcher's number for it
        self.is_open = True
        self.is_victim = False  # its init(), or a collective, failed because another rank ended
        self.error = ""  # what it had just raised when it said goodbye
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.send: Callable[[Message], None] = self._outbox.put
        start_thread(self._drain)

    @property
    def is_member(self) -> bool:
        return self.group.members.get(self.place) is self

    @property
    def name(self) -> str:
        return f"rank {self.join.rank} on {self.join.host}"

    def close(self) -> None:
        self.is_open = False
        self._outbox.put(None)
        self.channel.close()

    def _drain(self) -> None:
        while message := self._outbox.get():
            self.channel.post(message)


@dataclass(eq=False)
class _RankGroup:
    """The ranks of one `init()`, by their places. `ranks` has the launcher's numbers for them."""

    ranks: tuple[int, ...]
    members: dict[int, Peer] = field(default_factory=dict)
    left: dict[int, Peer] = field(default_factory=dict)  # those that said goodbye
    values: dict[str, bytes] = field(default_factory=dict)
    waiting: dict[str, list[tuple[Peer, messages.Get]]] = field(default_factory=dict)
    monitor: Monitor | None = None
    failure: str | None = None
    first_death: RankEvent | None = None
    cycles: dict[str, int] = field(default_factory=dict)  # the least of any goodbye, by its key

    def put(self, key: str, value: bytes) -> None:
        self.values[key] = value
        for peer, request in self.waiting.pop(key, []):
            peer.send(request.reply(value))

    def get(self, peer: Peer, request: messages.Get) -> None:
        if request.key in self.values:
            peer.send(request.reply(self.values[request.key]))
        elif self.failure:
            peer.send(request.refuse(self.failure))
        elif request.source in self.left:
            peer.send(request.refuse(f"rank {request.source} has left the job."))
        elif len(self.ranks) > 1 and len(self.members) <= 1:
            peer.send(request.refuse("every other rank has left the job."))
        else:
            self.waiting.setdefault(request.key, []).append((peer, request))

    def announce(self, event: Message | None) -> None:
        """Tells all members, and refuses those that wait for a key that cannot come any more."""
        waiting, self.waiting = self.waiting, {}
        if event:
            for member in self.members.values():
                member.send(event)
        for waiters in waiting.values():
            for peer, request in waiters:
                self.get(peer, request)

    def remove_leaver(self, peer: Peer, goodbye: messages.Goodbye | None) -> None:
        """Removes a rank that has said goodbye.

        A communicator can finish only as many cycles as every member that left had finished. The
        others are told only if this rank lowers that limit, which keeps the messages linear in N.
        """
        self.left[peer.place] = self.members.pop(peer.place)
        if self.monitor:
            self.monitor.forget([peer.place])
        cycles = goodbye.cycles if goodbye else {}
        fewer = {key: n for key, n in cycles.items() if n < self.cycles.get(key, n + 1)}
        self.cycles.update(fewer)
        self.announce(messages.RankLeft(peer.place, goodbye) if fewer or not cycles else None)

    def blame_leaver(self, victim: int, leave: messages.Leave, kind: EventKind) -> RankEvent:
        """Blames the rank that the victim lost, or else the first that left."""
        loss, where = leave.loss or messages.Loss(), leave.error.where if leave.error else ""
        leaver = min(self.left.values(), key=lambda peer: peer.place != loss.peer)
        what_it_did = leaver.error or (
            f"exited early, or called shutdown(), while rank {victim} still needed it"
            f"{loss.collective and f' for {loss.collective!r}'}"
            f"{where and f' at {where}'}. If it ran out of data, call hvd.join() on "
            "every rank after the last batch."
        )
        return RankEvent(kind, leaver.join.rank, f"{leaver.name} {what_it_did}")


class CoordinatorServer:
    """Each connection and each group's monitor has a thread, and one lock guards all state.

    The callbacks run on those threads with the lock held, so they must not block. `elastic` gets
    the requests of an elastic job's workers. In such a job a frozen rank counts as failed.
    """

    def __init__(
        self,
        report: Callable[[RankEvent], None],
        elastic: Callable[[Peer, messages.Ready | messages.Progress], None] | None = None,
        secret: bytes = b"",
        terminal: Terminal | None = None,
    ) -> None:
        self.probes = Probes()
        self.shared = _RankGroup(())
        """Its `values` are the keys of the job as a whole."""
        self.latest: dict[int, Peer] = {}
        """For each of the launcher's ranks, the connection of its last `init()`."""
        self.forming: dict[tuple[int, ...], _RankGroup] = {}
        self._report, self._elastic, self._terminal = report, elastic, terminal
        self._is_debugged = terminal.is_in_use if terminal else lambda: False
        self._lock = threading.Condition()
        self._peers: set[Peer] = set()
        self._ended: dict[int, str] = {}
        self._names = network.HostNames()
        self._secret = secret or wire.make_secret()
        self._listeners: dict[bool, network.Listener] = {}

    def endpoint(
        self, addresses: Iterable[str] = (network.LOOPBACK,), *, outside: bool = False
    ) -> network.Endpoint:
        """Only `outside` opens a port beyond loopback, which a job on one machine never needs."""
        with self._lock:
            if outside not in self._listeners:
                listener = network.Listener(self._secret, self._serve, outside=outside)
                self._listeners[outside] = listener
            return network.Endpoint(tuple(addresses), self._listeners[outside].port, self._secret)

    def rank_ended(self, rank: int, text: str) -> None:
        """The launcher saw this rank's process end, so nobody may wait for it in init()."""
        with self._lock:
            self._ended[rank] = text
            for group in list(self.forming.values()):
                self._refuse_if_stranded(group)
            # An elastic job also gives up ranks whose connection is open, as on a lost host.
            if self._elastic and (peer := self.latest.get(rank)) and peer.is_member:
                self._fail(peer, "died", text)

    def abort(self, text: str) -> None:
        """Fails every present group, for a cause that only the owner has seen."""
        with self._lock:
            for group in {peer.group for peer in self.latest.values()}:
                self._fail_group(group, text)

    def wait_until_all_disconnect(self, timeout: float) -> bool:
        """Whether every connection closed in time."""
        with self._lock:
            return self._lock.wait_for(lambda: not self._peers, timeout)

    def close(self) -> None:
        with self._lock:
            for listener in self._listeners.values():
                listener.close()

    def _serve(self, channel: wire.SignedChannel) -> None:
        peer, takes_over = Peer(channel, self.shared), (messages.ProbeReady, messages.Prompt)
        with self._lock:
            self._peers.add(peer)
        try:
            while not isinstance(message := channel.receive(), takes_over):
                with self._lock:
                    self._handle_safely(peer, message)
            self._disconnect(peer)
            if isinstance(message, messages.ProbeReady):
                self.probes.serve(message.host, channel)
            elif self._terminal:
                self._terminal.serve(channel, message)
        except OSError as error:
            self._disconnect(peer, timed_out=not isinstance(error, ConnectionError))
        finally:
            peer.close()

    def _disconnect(self, peer: Peer, timed_out: bool = False) -> None:
        with self._lock:
            if peer.is_member:
                text = f"{peer.name} {'cannot be reached any more' if timed_out else 'died'}."
                if not peer.group.failure:
                    peer.group.first_death = RankEvent("left-early", peer.join.rank, text)
                self._fail(peer, "unreachable" if timed_out else "died", text)
            self._peers.discard(peer)
            self._lock.notify_all()

    def _handle_safely(self, peer: Peer, message: Message) -> None:
        try:
            self._handle(peer, peer.group, message)
        except Exception:
            text = f"hvdp's coordinator failed, which is a bug in hvdp:\n{traceback.format_exc()}"
            self._report(RankEvent("bug", -1, text))
            if isinstance(message, Query):
                peer.send(message.refuse(text))
            self.abort(text)

    def _handle(self, peer: Peer, group: _RankGroup, message: Message) -> None:
        match message:
            case messages.Put(key, value, only_if_first=True):
                peer.send(message.reply(group.values.setdefault(key, value)))
            case messages.Put(key, value):
                group.put(key, value)
                peer.send(message.reply(b""))
            case messages.Get():
                group.get(peer, message)
            case messages.Heartbeat() if group.monitor:
                peer.send(message.reply(group.monitor.record_heartbeat(peer.place, message)))
            case messages.Join():
                self._join(
                    peer, replace(message, host=self._names.of(message.machine, message.host))
                )
            case messages.Leave():
                if peer.is_member:
                    self._leave(peer, group, message)
                peer.send(message.reply(None))
            case messages.Ready() | messages.Progress() if self._elastic:
                self._elastic(peer, message)
            case _:
                raise TypeError(f"unexpected message {type(message).__name__}")

    def _join(self, peer: Peer, join: messages.Join) -> None:
        if refusal := self._refusal(join):
            return peer.send(join.refuse(refusal))
        group = peer.group = self.forming.setdefault(join.ranks, _RankGroup(join.ranks))
        peer.join, peer.place = join, join.ranks.index(join.rank)
        group.members[peer.place] = self.latest[join.rank] = peer
        self.probes.locate(join.host, peer.channel)
        if len(group.members) == len(group.ranks):
            self._start(group)
        elif (
            not self._refuse_if_stranded(group) and len(group.members) == 1 and join.timeouts.check
        ):
            start_thread(self._warn_of_late_ranks, group, join.timeouts.warning or 1.0)

    def _refusal(self, join: messages.Join) -> str | None:
        if join.version != __version__:
            return (
                f"rank {join.rank} on {join.host} runs hvdp {join.version}, but the job was "
                f"started with {__version__}. Install the same version on every host."
            )
        other = self.latest.get(join.rank)
        if other and other.is_member and other.join.ranks == join.ranks and not other.group.failure:
            return (
                f"rank {join.rank} is already taken by process {other.join.pid} on "
                f"{other.join.host}. {MAIN_GUARD_ADVICE}"
            )
        return None

    def _start(self, group: _RankGroup) -> None:
        del self.forming[group.ranks]
        self._lock.notify_all()
        peers = [peer for _, peer in sorted(group.members.items())]
        joins, hosts = [peer.join for peer in peers], [peer.join.host for peer in peers]
        remote = (peer.channel.local_address for peer in peers if not peer.channel.is_local)
        here = next(remote, network.LOOPBACK)
        for peer in peers:
            address = here if peer.channel.is_local else peer.channel.remote_address
            peer.send(peer.join.reply(messages.Welcome(hosts, address.removeprefix("::ffff:"))))
        on_finding, elastic = functools.partial(self._act_on_finding, group), bool(self._elastic)
        group.monitor = Monitor(
            joins, self._lock, self.probes, on_finding, elastic, self._is_debugged
        )

    def _refuse_if_stranded(self, group: _RankGroup) -> bool:
        gone = [rank for rank in group.ranks if rank in self._ended] if self._ended else []
        if gone:
            waiting = name_ranks(peer.join.rank for peer in group.members.values())
            text = (
                f"{self._ended[gone[0]]} while {waiting} waited for it in hvd.init(). Every rank "
                "must call init()."
            )
            self._report(RankEvent("stranded", gone[0], text))
            self._fail_group(group, text)
        return bool(gone)

    def _warn_of_late_ranks(self, group: _RankGroup, seconds: float) -> None:
        def is_over() -> bool:
            return self.forming.get(group.ranks) is not group

        waited = 0.0
        with self._lock:
            while not self._lock.wait_for(is_over, seconds - waited):
                if self._is_debugged():
                    continue
                late = [rank for at, rank in enumerate(group.ranks) if at not in group.members]
                text = f"{name_ranks(late)} not in hvd.init() after {seconds:g} s; still waiting."
                self._report(RankEvent("late", min(late), text))
                waited, seconds = seconds, 2 * seconds

    def _leave(self, peer: Peer, group: _RankGroup, leave: messages.Leave) -> None:
        error = leave.error
        after_peer = error is not None and error.after_peer
        peer.is_victim = after_peer or leave.loss is not None
        if after_peer and group.left and not group.failure:
            kind: EventKind = "left-early" if leave.fatal else "left-early-but-caught"
            self._report(group.blame_leaver(peer.join.rank, leave, kind))
        elif after_peer and leave.fatal and group.first_death:
            self._report(group.first_death)  # it may have had exit code 0
        if error and leave.fatal:
            kind = "raised-after-peer" if after_peer else "raised"
            self._fail(peer, kind, f"{peer.name} {error.text}", error.text)
        else:
            peer.error = error.text if error and not after_peer else ""
            self._report(RankEvent("left", peer.join.rank, f"{peer.name} left the job."))
            group.remove_leaver(peer, leave.goodbye)

    def _act_on_finding(
        self, group: _RankGroup, kind: Finding, places: list[int], text: str
    ) -> None:
        if kind in ("cut", "frozen"):
            for peer in [group.members[place] for place in places]:
                if kind == "cut":  # it may still hear the coordinator, and is told nothing else
                    peer.send(messages.GroupFailed(text))
                self._fail(peer, kind, text)
            return
        self._report(RankEvent(kind, group.ranks[places[0]], text))
        if kind == "stuck":
            self._fail_group(group, text)

    def _fail(self, peer: Peer, kind: EventKind, text: str, detail: str = "") -> None:
        self._report(RankEvent(kind, peer.join.rank, text, detail))
        del peer.group.members[peer.place]
        self._fail_group(peer.group, text)

    def _fail_group(self, group: _RankGroup, text: str) -> None:
        if group.failure:
            return
        group.failure = printable(text, lines=True)  # the ranks print it in their tracebacks
        if group.monitor:
            group.announce(messages.GroupFailed(group.failure))
            group.monitor.forget(range(len(group.ranks)))
            return
        del self.forming[group.ranks]
        self._lock.notify_all()
        while group.members:
            _, peer = group.members.popitem()
            peer.is_victim = True
            peer.send(peer.join.refuse(group.failure))
