"""Decides which requests are ready, and which must give way because no rank can move.

In each cycle every rank sends one message up a tree, on which equal messages merge into one, and
their counts add up. So when the ranks agree, a cycle is a reduction of fixed size, and only what
sets some ranks apart travels with a mask of them. All ranks then apply the same merged messages
to the same table, so they reach the same responses in the same order, with no hub.
"""

from __future__ import annotations

import marshal
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple

from hvdp.control.stalls import Waited
from hvdp.core import mismatch
from hvdp.core.request import KINDS, Context, Key, Metadata, Request, Signature, label, members
from hvdp.log import name_ranks
from hvdp.transport.base import Transport
from hvdp.transport.tree import Level

JOIN: Key = ("join", -1)
LEAVING: Key = ("shutdown", -1)
SERVED = "collect"
"""The kind of request that is ready as soon as one rank has submitted it."""
_MARSHAL_VERSION = 2  # the newest without back-references, which only cost time here
_SHORTCUT = struct.Struct("<cqq")  # the mark, the request's description and its number
_MARK = b"\0"  # less than the first byte of anything that marshal writes
_LONG_SECONDS = 0.1
_STABLE_SECONDS = 0.5

Status = tuple[int, bool, bool] | None
"""The process set that a rank is blocked in, whether its last message told of the same wait, and
that wait's `is_cancelled_first`. It has nothing of the rank's own, so equal messages can merge."""

Merged = dict[bytes, tuple[int, list[int]]]
"""For each distinct message, the mask of the ranks that sent it and the sums of their counts."""


def merge(levels: Sequence[Level], size: int, message: bytes, counts: list[int]) -> Merged:
    """What all `size` ranks have sent, in the same order on each of them."""
    packet = _pack({message: (0, counts)})
    for level in levels:
        packets = level.transport.exchange(packet)
        if min(packets).startswith(_MARK):  # a rank has tried the shortcut, and now comes this way
            packets = level.transport.exchange(packet)
        if level.hands_down and level.transport.rank:
            break
        merged = _unpack(packets, level.spans)
        if len(level.spans) == size:  # the tree has no other level
            return merged
        packet = _pack(merged)
    for level in reversed(levels):
        if level.hands_down:
            packet = level.transport.exchange(b"" if level.transport.rank else packet)[0]
    return _unpack([packet], [(1 << size) - 1])


def _pack(merged: Merged) -> bytes:
    """A lone message needs no mask, since its receiver knows whom the sender speaks for."""
    parts = []
    for message, (ranks, counts) in merged.items():
        if len(merged) == 1:
            return marshal.dumps((message, counts), _MARSHAL_VERSION)
        first = (ranks & -ranks).bit_length() - 1
        parts.append((message, counts, first, ranks >> first))
    return marshal.dumps(parts, _MARSHAL_VERSION)


def _unpack(packets: Sequence[bytes], spans: Sequence[int]) -> Merged:
    merged: Merged = {}
    for packet, span in zip(packets, spans, strict=True):
        parts = marshal.loads(packet)
        if type(parts) is tuple:
            parts = [(*parts, 0, span)]
        for message, counts, first, ranks in parts:
            ranks <<= first
            if message in merged:
                others, sums = merged[message]
                ranks |= others
                if sums:
                    counts = list(map(sum, zip_longest(sums, counts, fillvalue=0)))
            merged[message] = ranks, counts
    return merged


class Response(NamedTuple):
    key: Key
    signature: Signature
    metadata: Metadata
    error: str | None


@dataclass(slots=True)
class Outcome:
    responses: list[Response]
    cancelled: dict[Key, list[int]]
    """This rank's cancellations that came before a match, each with the ranks that were absent."""
    news: bool
    """Whether any rank announced or cancelled anything."""
    blocked: list[Status]
    """The statuses that occur."""
    traces: list[tuple[Any, int]]
    """Each with the mask of its senders."""


class _Arrivals:
    """Who has announced a request that is not ready yet, and what they said."""

    __slots__ = ("groups", "ranks", "signatures", "total")

    def __init__(self) -> None:
        self.ranks = self.total = 0
        self.groups: list[tuple[Any, int]] = []
        self.signatures: list[Signature] = []
        """One for each group."""

    def add(self, ranks: int, signature: Signature, metadata: Any, count: int) -> None:
        self.ranks |= ranks
        self.total += count
        self.groups.append((metadata, ranks))
        self.signatures.append(signature)

    def without(self, ranks: int, count: int) -> _Arrivals:
        rest, total = _Arrivals(), self.total - count
        for signature, (metadata, group) in zip(self.signatures, self.groups, strict=True):
            if group & ~ranks:
                rest.add(group & ~ranks, signature, metadata, total - rest.total)
        return rest


class Negotiator:
    def __init__(self, ranks: Sequence[int], rank: int, cache_capacity: int) -> None:
        """`ranks` are the members' global ranks, and `rank` is an index into them."""
        self._ranks = ranks
        self._me, self._everyone = 1 << rank, (1 << len(ranks)) - 1
        self._capacity = cache_capacity
        self._numbers: dict[tuple[str, Signature], int] = {}
        self._latest: dict[str, tuple[Signature, Any]] = {}
        self._described: list[tuple[str, Signature]] = []
        self.table: dict[Key, _Arrivals] = {}

    def compose(
        self, new: Sequence[Request], cancelled: Sequence[Request], blocked: Status, trace: Any
    ) -> tuple[bytes, list[int]]:
        """The message, and a count for each request in it, unless all are 0.

        A request is described in full the first time, and afterwards by a number.
        """
        entries, counts, keys = [], [], []
        for request in new:
            name, sequence = request.key
            signature, what = self._latest.get(name, ((), None))
            if signature is not request.signature:  # hashing a bucket's signature is slow
                description = (name, request.signature)
                what = self._numbers.get(description, description)
                if what is not description:
                    self._latest[name] = (request.signature, what)
            entries.append((what, sequence, request.metadata))
            counts.append(request.count)
        for request in cancelled:
            keys.append(request.key)
            counts.append(request.count)
        message: Any = (entries, keys, blocked, trace)
        return marshal.dumps(message, _MARSHAL_VERSION), counts if any(counts) else []

    def shortcut(self, transport: Transport, request: Request) -> list[Any] | None:
        """The ranks' metadata, if all are here with this request alone, as in a blocking call.

        That spares the table, which takes longer than a small collective. If any rank is not, the
        exchange counts for nothing, and a cycle must follow. The tree must have one level.
        """
        name, sequence = request.key
        signature, number = self._latest.get(name, ((), None))
        if signature is not request.signature:
            number = self._numbers.get((name, request.signature))
        if number is None:
            return None
        head, metadata = _SHORTCUT.pack(_MARK, number, sequence), []
        for packet in transport.exchange(head + marshal.dumps(request.metadata, _MARSHAL_VERSION)):
            if not packet.startswith(head):
                return None
            metadata.append(marshal.loads(packet[_SHORTCUT.size :]))
        return metadata

    def apply(self, merged: Merged) -> Outcome:
        table, described = self.table, self._described
        changed: dict[Key, None] = {}
        blocked, traces = [], []
        cancellers: dict[Key, int] = {}
        for message, (ranks, sums) in merged.items():
            entries, cancellations, status, trace = marshal.loads(message)
            blocked.append(status)
            traces.append((trace, ranks))
            counts = iter(sums)
            for what, sequence, metadata in entries:
                name, signature = described[what] if type(what) is int else self._learn(what)
                key = (name, sequence)
                if key not in table:
                    table[key] = _Arrivals()
                table[key].add(ranks, signature, metadata, next(counts, 0))
                changed[key] = None
            for key in cancellations:
                count = next(counts, 0)
                if key in table and (present := table[key].ranks & ranks):
                    table[key] = table[key].without(present, count)
                    cancellers[key] = cancellers.get(key, 0) | present
                changed[key] = None
        cancelled = self._mine_among(cancellers) if cancellers else {}
        if len(described) > self._capacity:
            described.clear()
            self._numbers.clear()
            self._latest.clear()
        return Outcome(self._responses(changed), cancelled, bool(changed), blocked, traces)

    def _global(self, mask: int) -> list[int]:
        return [self._ranks[at] for at in members(mask)]

    def _mine_among(self, cancellers: dict[Key, int]) -> dict[Key, list[int]]:
        return {
            key: self._global(self._everyone & ~(ranks | self.table[key].ranks))
            for key, ranks in cancellers.items()
            if ranks & self._me
        }

    def _learn(self, description: tuple[str, Signature]) -> tuple[str, Signature]:
        number = self._numbers.setdefault(description, len(self._described))
        if number == len(self._described):
            self._described.append(description)
        return self._described[number]

    def _responses(self, changed: Iterable[Key]) -> list[Response]:
        table, responses = self.table, []
        joined = table[JOIN].ranks if JOIN in table else 0
        # Numbered calls run in their order, though one rank may announce two and another the last.
        for key in list(table) if joined else sorted(changed, key=itemgetter(1)):
            arrivals = table.get(key)
            if arrivals is None or not arrivals.ranks:
                table.pop(key, None)
            elif (arrivals.ranks | joined == self._everyone and key != JOIN) or (
                arrivals.signatures[0][0] == SERVED
            ):
                responses.append(self._judge(key, table.pop(key)))
        if joined == self._everyone:
            last = self._ranks[table.pop(JOIN).groups[-1][1].bit_length() - 1]
            responses.append(Response(JOIN, ("join",), Metadata([(last, 1)], 1), None))
        return responses

    def _judge(self, key: Key, arrivals: _Arrivals) -> Response:
        signatures, error = arrivals.signatures, None
        first = signatures[0]
        if signatures.count(first) < len(signatures):
            pairs = zip(signatures, arrivals.groups, strict=True)
            by_rank = {rank: each for each, (_, ranks) in pairs for rank in self._global(ranks)}
            error = mismatch.describe(key, by_rank)
        elif arrivals.ranks != self._everyone and not KINDS[first[0]].joinable:
            absent = self._global(self._everyone & ~arrivals.ranks)
            error = (
                f"{label(key)!r} cannot run, because {name_ranks(absent)} called join(), which "
                "stands in for reductions only. Call it before join(), or after, on all ranks."
            )
        metadata = Metadata(arrivals.groups, len(self._ranks), arrivals.total)
        return Response(key, first, metadata, error)


@dataclass(slots=True)
class Wait:
    request: Request
    cancellable: Sequence[Request]
    """What to cancel if no rank can move."""
    number: int
    since: float
    is_cancelled_first: bool
    """Whether it is cancelled while the other ranks' cancellable waits go on."""


class WaitTracker:
    """Tracks what a rank's threads wait for, so that a cancellable wait can give way.

    `backward()` waits for its gradients in that way: if every other rank is itself blocked on
    something else, the requests are cancelled and `step()` makes up for them.

    One serves all communicators of a rank. It has no lock. Each thread writes only its own
    entries, each in one operation that the GIL makes atomic, and a reader that sees an old entry
    merely acts one cycle later.
    """

    def __init__(self, wake_all: Callable[[], None]) -> None:
        """`wake_all` makes every communicator take part in cycles, to say that this rank waits."""
        self.training_thread = threading.get_ident()
        """The thread whose waits count; another one may block while this one is on its way."""
        self.by_thread: dict[int, Wait] = {}
        self.submitters: set[int] = set()
        """The threads that have ever submitted a request."""
        self.native_ids: dict[int, int] = {}
        """The kernel's numbers for the threads that have had a slow wait."""
        self.seconds, self.finished = 0.0, 0
        """How long the training thread has waited in all, and how often."""
        self._wake_all = wake_all
        self._count = 0
        self._told: dict[int, int] = {}
        """For each process set, the number of the wait in this rank's last message, or 0."""
        self._changed = 0.0
        """When some rank's wait was last seen to change."""

    def submitting(self) -> None:
        # A sender submits only what another thread is waiting for, so it cannot end a deadlock.
        if not threading.current_thread().name.startswith("hvdp-sender"):
            self.submitters.add(threading.get_ident())

    def begin(
        self, request: Request, cancellable: Sequence[Request], is_cancelled_first: bool
    ) -> None:
        self._count += 1
        wait = Wait(request, cancellable, self._count, monotonic(), is_cancelled_first)
        self.by_thread[threading.get_ident()] = wait

    def end(self) -> Wait | None:
        """Returns the wait if it held up the training."""
        thread = threading.get_ident()
        wait = self.by_thread.pop(thread, None)
        if wait is None or thread != self.training_thread:
            return None
        self.seconds += monotonic() - wait.since
        self.finished += 1
        return wait

    def totals(self) -> Waited:
        return Waited(monotonic(), self.seconds, self.finished)

    def train_on_this_thread(self) -> None:
        self.training_thread = threading.get_ident()

    @contextmanager
    def as_training_thread(self) -> Iterator[None]:
        """Inside, this thread's waits count, since the training thread is waiting for it."""
        before, self.training_thread = self.training_thread, threading.get_ident()
        try:
            yield
        finally:
            self.training_thread = before

    def status(self, set_id: int) -> Status:
        """For the next message in this process set."""
        wait = self.by_thread.get(self.training_thread)
        if wait is None or wait.request.done or wait.request.comm.executing:
            self._told[set_id] = 0
            return None
        told, self._told[set_id] = self._told.get(set_id), wait.number
        return wait.request.comm.set_id, told == wait.number, wait.is_cancelled_first

    def is_long(self) -> bool:
        """Whether to take part in every set's cycles, just to say that this rank is blocked."""
        wait = self.by_thread.get(self.training_thread)
        return wait is not None and monotonic() - wait.since > _LONG_SECONDS

    def tick(self) -> None:
        """Called now and then by a thread that has been waiting for a while."""
        self.native_ids[threading.get_ident()] = threading.get_native_id()
        if (wait := self.by_thread.get(threading.get_ident())) and wait.request.on_slow:
            wait.request.on_slow(monotonic() - wait.since)
        if self.is_long():
            self._wake_all()

    def quiet_cycle(self, comm: Context, statuses: Sequence[Status], since: float) -> None:
        """Called after a cycle in which no rank had anything new, as has been so `since` then."""
        self.tick()
        stuck = all(status is not None and status[0] == comm.set_id for status in statuses)
        if not stuck and comm.set_id == 0:
            # Waits in other sets may be about to end, so they must be seen to last.
            if not all(status and status[1] for status in statuses):
                self._changed = monotonic()
            stuck = monotonic() - max(self._changed, since) > _STABLE_SECONDS
        wait = self.by_thread.get(self.training_thread)
        if not stuck or wait is None or wait.number != self._told[comm.set_id]:
            return
        if wait.is_cancelled_first or not any(status and status[2] for status in statuses):
            for request in wait.cancellable:
                request.comm.cancel(request)
