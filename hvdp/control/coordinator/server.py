"""The meeting point of a job: it forms groups of ranks, keeps their keys and sees them die.

Each `init()` opens one connection and joins one group; a group has its own keys. A connection
that closes without a goodbye is a death. Connections that never join (host agents, `run()`)
share the keys of the job as a whole.
"""

import functools
import queue
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from hvdp._version import __version__
from hvdp.control import messages
from hvdp.control.coordinator.events import EventKind, RankEvent
from hvdp.control.coordinator.monitor import Monitor
from hvdp.control.environment import MAIN_GUARD_ADVICE
from hvdp.control.net import network, wire
from hvdp.control.net.codec import Message, Query
from hvdp.control.process.probe import Probes
from hvdp.control.timeouts import Timeouts
from hvdp.log import name_ranks, printable
from hvdp.threads import start_thread


class Terminal(Protocol):
    """Where the ranks' debuggers get their input."""

    def serve(self, channel: wire.SignedChannel, prompt: Message) -> None: ...

    def is_in_use(self) -> bool: ...


class Peer:
    """One connection. It sends from its own thread, so a frozen rank holds up nobody else."""

    def __init__(self, channel: wire.SignedChannel) -> None:
        self.channel = channel
        self.is_open = True
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.send: Callable[[Message], None] = self._outbox.put
        start_thread(self._drain)

    def close(self) -> None:
        self.is_open = False
        self._outbox.put(None)
        self.channel.close()

    def _drain(self) -> None:
        while message := self._outbox.get():
            self.channel.post(message)


@dataclass(eq=False)
class _RankGroup:
    """The ranks of one `init()`, which have the launcher's numbers here."""

    ranks: tuple[int, ...]
    members: dict[Peer, messages.JoinGroup] = field(default_factory=dict)
    by_rank: dict[int, messages.JoinGroup] = field(default_factory=dict)  # the same members
    values: dict[str, bytes] = field(default_factory=dict)
    waiting: dict[str, list[tuple[Peer, messages.Get]]] = field(default_factory=dict)
    monitor: Monitor | None = None
    failure: str | None = None
    first_death: RankEvent | None = None
    left: dict[int, str] = field(default_factory=dict)  # the hosts of those that said goodbye
    errors: dict[int, str] = field(default_factory=dict)  # what some of those had just raised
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
        elif request.source is not None and self.ranks[request.source] in self.left:
            peer.send(request.refuse(f"rank {request.source} has left the job."))
        elif len(self.ranks) > 1 and len(self.members) <= 1:
            peer.send(request.refuse("every other rank has left the job."))
        else:
            self.waiting.setdefault(request.key, []).append((peer, request))

    def announce(self, event: Message | None) -> None:
        """Tells all members, and refuses those that wait for a key that cannot come any more."""
        waiting, self.waiting = self.waiting, {}
        if event:
            for member in self.members:
                member.send(event)
        for waiters in waiting.values():
            for peer, request in waiters:
                self.get(peer, request)

    def remove_leaver(self, peer: Peer, leave: messages.Leave) -> None:
        """Removes a rank that has said goodbye.

        A communicator can finish only as many cycles as every member that left had finished. The
        others are told only if this rank lowers that limit, which keeps the messages linear in N.
        """
        join, goodbye = self.members[peer], leave.goodbye
        self.remove(peer)
        self.left[join.rank] = join.host
        if leave.error and not leave.error.after_peer:
            self.errors[join.rank] = leave.error.text
        cycles = goodbye.cycles if goodbye else {}
        fewer = {key: n for key, n in cycles.items() if n < self.cycles.get(key, n + 1)}
        self.cycles.update(fewer)
        is_news = fewer or not cycles
        self.announce(messages.RankLeft(self.ranks.index(join.rank), goodbye) if is_news else None)

    def remove(self, peer: Peer) -> None:
        rank = self.members.pop(peer).rank
        del self.by_rank[rank]
        if self.monitor:
            self.monitor.forget([self.ranks.index(rank)])

    def fail(self, text: str) -> None:
        if self.failure is None:
            self.failure = printable(text, lines=True)  # the ranks print it in their tracebacks
            self.announce(messages.GroupFailed(self.failure))
            if self.monitor:
                self.monitor.forget(range(len(self.ranks)))

    def blame_leaver(self, victim: int, leave: messages.Leave, kind: EventKind) -> RankEvent:
        """Blames the rank that the victim lost, or else the first that left."""
        loss, where = leave.loss or messages.Loss(), leave.error.where if leave.error else ""
        rank = min(self.left, key=lambda rank: self.ranks.index(rank) != loss.peer)
        what_it_did = self.errors.get(rank) or (
            f"exited early, or called shutdown(), while rank {victim} still needed it"
            f"{loss.collective and f' for {loss.collective!r}'}"
            f"{where and f' at {where}'}. If it ran out of data, call hvd.join() on "
            "every rank after the last batch."
        )
        return RankEvent(kind, rank, f"rank {rank} on {self.left[rank]} {what_it_did}")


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
    ) -> None:
        self._report, self._elastic = report, elastic
        self._lock = threading.Condition()
        self._shared = _RankGroup(())
        self._forming: dict[tuple[int, ...], _RankGroup] = {}
        self._groups: dict[Peer, _RankGroup] = {}  # of every open connection
        self._live: weakref.WeakSet[_RankGroup] = weakref.WeakSet()
        self._ended: dict[int, str] = {}
        self._dead: dict[int, messages.JoinGroup] = {}
        self._victims: set[int] = set()
        self._pids: dict[int, int] = {}
        self._probes = Probes()
        self._names = network.HostNames()
        self.terminal: Terminal | None = None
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

    def put(self, key: str, value: bytes) -> None:
        with self._lock:
            self._shared.put(key, value)

    def peek(self, key: str) -> bytes | None:
        return self._shared.values.get(key)

    def _is_debugged(self) -> bool:
        return self.terminal is not None and self.terminal.is_in_use()

    def is_forming(self) -> bool:
        return bool(self._forming)

    def is_victim(self, rank: int) -> bool:
        """Whether its latest `init()`, or a collective, failed because another rank ended."""
        return rank in self._victims

    def pids_of(self, ranks: Iterable[int]) -> list[int]:
        """The processes that have called `init()` as these ranks."""
        return [self._pids[rank] for rank in ranks if rank in self._pids]

    def rank_ended(self, rank: int, text: str) -> None:
        """The launcher saw this rank's process end, so nobody may wait for it in init()."""
        with self._lock:
            self._ended[rank] = text
            for group in list(self._forming.values()):
                self._refuse_if_stranded(group)
            # An elastic job also gives up ranks whose connection is open, as on a lost host.
            for peer, group in self._groups.items() if self._elastic else ():
                if peer in group.members and group.members[peer].rank == rank:
                    self._fail(peer, "died", text)

    def abort(self, text: str) -> None:
        """Fails every present group, for a cause that only the owner has seen."""
        with self._lock:
            for group in set(self._groups.values()) - {self._shared}:
                self._fail_group(group, text)

    def wait_until_all_disconnect(self, timeout: float) -> bool:
        """Whether every connection closed in time."""
        with self._lock:
            return self._lock.wait_for(lambda: not self._groups, timeout)

    def ran_out_of_memory(self, rank: int, timeout: float) -> bool:
        """Whether the host of a rank that died has seen an out-of-memory kill."""
        return self._probes.ran_out_of_memory(self._dead[rank].host, timeout)

    def close(self) -> None:
        with self._lock:
            for listener in self._listeners.values():
                listener.close()

    def _serve(self, channel: wire.SignedChannel) -> None:
        peer = Peer(channel)
        with self._lock:
            self._groups[peer] = self._shared
        try:
            while not isinstance(
                message := channel.receive(), messages.ProbeReady | messages.Prompt
            ):
                with self._lock:
                    self._handle_safely(peer, message)
            self._disconnect(peer)
            if isinstance(message, messages.ProbeReady):
                self._probes.serve(message.host, channel)
            elif self.terminal:
                self.terminal.serve(channel, message)
        except OSError as error:
            self._disconnect(peer, timed_out=not isinstance(error, ConnectionError))
        finally:
            peer.close()

    def _disconnect(self, peer: Peer, timed_out: bool = False) -> None:
        with self._lock:
            group = self._groups[peer]
            if join := group.members.get(peer):
                self._dead[join.rank] = join
                how = "cannot be reached any more" if timed_out else "died"
                text = f"rank {join.rank} on {join.host} {how}."
                if not group.failure:
                    group.first_death = RankEvent("left-early", join.rank, text)
                self._fail(peer, "unreachable" if timed_out else "died", text)
            del self._groups[peer]
            self._lock.notify_all()

    def _handle_safely(self, peer: Peer, message: Message) -> None:
        try:
            self._handle(peer, self._groups[peer], message)
        except Exception:
            text = f"hvdp's coordinator failed, which is a bug in hvdp:\n{traceback.format_exc()}"
            group = self._groups[peer]
            self._report(RankEvent("bug", -1, text))
            if isinstance(message, Query):
                peer.send(message.refuse(text))
            if group is not self._shared:
                self._fail_group(group, text)

    def _handle(self, peer: Peer, group: _RankGroup, message: Message) -> None:
        join = group.members.get(peer)
        match message:
            case messages.Put(key, value):
                group.put(key, value)
                peer.send(message.reply(None))
            case messages.PutFirst(key, value):
                peer.send(message.reply(group.values.setdefault(key, value)))
            case messages.Get():
                group.get(peer, message)
            case messages.Heartbeat() if join and group.monitor:
                answer = group.monitor.record_heartbeat(group.ranks.index(join.rank), message)
                peer.send(message.reply(answer))
            case messages.Heartbeat():
                peer.send(message.reply(messages.HeartbeatReply()))
            case messages.JoinGroup():
                host = self._names.of(message.machine, message.host)
                self._join(peer, replace(message, host=host))
            case messages.Leave():
                if join:
                    self._leave(peer, group, join, message)
                peer.send(message.reply(None))
            case messages.Ready() | messages.Progress() if self._elastic:
                self._elastic(peer, message)
            case _:
                raise TypeError(f"unexpected message {type(message).__name__}")

    def _join(self, peer: Peer, join: messages.JoinGroup) -> None:
        if refusal := self._refusal(join):
            peer.send(join.refuse(refusal))
            return
        group = self._groups[peer] = self._forming.setdefault(join.ranks, _RankGroup(join.ranks))
        group.members[peer] = group.by_rank[join.rank] = join
        self._live.add(group)
        self._victims.discard(join.rank)
        self._pids[join.rank] = join.pid
        self._probes.locate(join.host, peer.channel)
        if len(group.members) == len(group.ranks):
            self._start(group)
        elif not self._refuse_if_stranded(group) and len(group.members) == 1:
            start_thread(self._warn_of_late_ranks, group, join.timeouts)

    def _refusal(self, join: messages.JoinGroup) -> str | None:
        if join.version != __version__:
            return (
                f"rank {join.rank} on {join.host} runs hvdp {join.version}, but the job was "
                f"started with {__version__}. Install the same version on every host."
            )
        for group in self._live:
            other = group.by_rank.get(join.rank)
            if other and group.ranks == join.ranks and not group.failure:
                return (
                    f"rank {join.rank} is already taken by process {other.pid} on {other.host}. "
                    f"{MAIN_GUARD_ADVICE}"
                )
        return None

    def _start(self, group: _RankGroup) -> None:
        del self._forming[group.ranks]
        self._lock.notify_all()
        by_rank = {join.rank: peer for peer, join in group.members.items()}
        peers = [by_rank[rank] for rank in group.ranks]
        joins = [group.members[peer] for peer in peers]
        hosts = [join.host for join in joins]
        remote = [p for p in peers if p.channel.remote_address != p.channel.local_address]
        here = remote[0].channel.local_address if remote else network.LOOPBACK
        for peer, join in zip(peers, joins, strict=True):
            address = peer.channel.remote_address
            address = here if address == peer.channel.local_address else address
            peer.send(join.reply(messages.Welcome(hosts, address.removeprefix("::ffff:"))))
        on_finding = functools.partial(self._act_on_finding, group, peers)
        elastic, is_debugged = bool(self._elastic), self._is_debugged
        group.monitor = Monitor(joins, self._lock, self._probes, on_finding, elastic, is_debugged)

    def _refuse_if_stranded(self, group: _RankGroup) -> bool:
        gone = [rank for rank in group.ranks if rank in self._ended] if self._ended else []
        if gone:
            waiting = name_ranks(join.rank for join in group.members.values())
            text = (
                f"{self._ended[gone[0]]} while {waiting} waited for it in hvd.init(). Every rank "
                "must call init()."
            )
            self._report(RankEvent("stranded", gone[0], text))
            self._fail_group(group, text)
        return bool(gone)

    def _warn_of_late_ranks(self, group: _RankGroup, timeouts: Timeouts) -> None:
        waited, seconds = 0.0, timeouts.warning or 1.0
        with self._lock:
            while timeouts.check and not self._lock.wait_for(
                lambda: self._forming.get(group.ranks) is not group, seconds - waited
            ):
                if self._is_debugged():
                    continue
                late = set(group.ranks) - {join.rank for join in group.members.values()}
                text = f"{name_ranks(late)} not in hvd.init() after {seconds:g} s; still waiting."
                self._report(RankEvent("late", min(late), text))
                waited, seconds = seconds, 2 * seconds

    def _leave(
        self, peer: Peer, group: _RankGroup, join: messages.JoinGroup, leave: messages.Leave
    ) -> None:
        error, name = leave.error, f"rank {join.rank} on {join.host}"
        after_peer = error is not None and error.after_peer
        if after_peer or leave.loss:
            self._victims.add(join.rank)
        if after_peer and group.left and not group.failure:
            kind: EventKind = "left-early" if leave.fatal else "left-early-but-caught"
            self._report(group.blame_leaver(join.rank, leave, kind))
        elif after_peer and leave.fatal and group.first_death:
            self._report(group.first_death)  # it may have had exit code 0
        if error and leave.fatal:
            kind = "raised-after-peer" if after_peer else "raised"
            self._fail(peer, kind, f"{name} {error.text}", error.text)
        else:
            self._report(RankEvent("left", join.rank, f"{name} left the job."))
            group.remove_leaver(peer, leave)

    def _act_on_finding(
        self, group: _RankGroup, peers: list[Peer], kind: EventKind, ranks: list[int], text: str
    ) -> None:
        """Acts on what a monitor found. It numbers ranks by their place in the group."""
        if kind in ("cut", "frozen"):
            for rank in ranks:
                if kind == "cut":  # it may still hear the coordinator, and is told nothing else
                    peers[rank].send(messages.GroupFailed(text))
                self._fail(peers[rank], kind, text)
            return
        self._report(RankEvent(kind, group.ranks[ranks[0]], text))
        if kind == "stuck":
            group.fail(text)

    def _fail(self, peer: Peer, kind: EventKind, text: str, detail: str = "") -> None:
        group = self._groups[peer]
        self._report(RankEvent(kind, group.members[peer].rank, text, detail))
        group.remove(peer)
        self._fail_group(group, text)

    def _fail_group(self, group: _RankGroup, text: str) -> None:
        if self._forming.get(group.ranks) is group:
            del self._forming[group.ranks]
            self._lock.notify_all()
            self._victims.update(join.rank for join in group.members.values())
            while group.members:
                peer, join = group.members.popitem()
                peer.send(join.refuse(text))
        group.fail(text)
