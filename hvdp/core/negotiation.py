"""Decides which requests are ready.

In each cycle every rank sends one message up a tree, on which equal messages merge into one, and
their counts add up. So when the ranks agree, a cycle is a reduction of fixed size, and only what
sets some ranks apart travels with a mask of them. All ranks then apply the same merged messages
to the same table, so they reach the same responses in the same order, with no hub.
"""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from hvdp.core import mismatch
from hvdp.core.request import KINDS, Key, Metadata, Request, Signature, label, members, name_ranks
from hvdp.transport.tree import Level

JOIN: Key = ("join", -1)
_MARSHAL_VERSION = 2  # the newest without back-references, which only cost time here

Merged = dict[bytes, tuple[int, Sequence[int]]]
"""For each distinct message, the mask of the ranks that sent it and the sums of their counts."""


def merge(levels: Sequence[Level], size: int, message: bytes, counts: Sequence[int]) -> Merged:
    """What all `size` ranks have sent, in the same order on each of them."""
    packet = _pack({message: (0, counts)})
    for level in levels:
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
        for message, counts, first, ranks in parts if type(parts) is list else [(*parts, 0, span)]:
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
    blocked: list[Any]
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
        self, new: Sequence[Request], cancelled: Sequence[Request], blocked: Any, trace: Any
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
        for key in list(table) if joined else changed:
            arrivals = table.get(key)
            if arrivals is None or not arrivals.ranks:
                table.pop(key, None)
            elif arrivals.ranks | joined == self._everyone and key != JOIN:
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
