"""Decides which requests are ready. It does no I/O.

In each cycle every rank sends one message and receives them all. All ranks then apply the same
messages to the same table, so they reach the same responses in the same order, with no hub.
"""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hvdp.core import mismatch
from hvdp.core.request import KINDS, Key, Request, Signature, label, name_ranks

JOIN: Key = ("join", -1)
_MARSHAL_VERSION = 2  # the newest without back-references, which only cost time here


class Response(NamedTuple):
    key: Key
    signature: Signature
    metadata: list[Any]
    error: str | None


@dataclass(slots=True)
class Outcome:
    responses: list[Response]
    cancelled: dict[Key, list[int]]
    """This rank's cancellations that came before a match, each with the ranks that were absent."""
    news: bool
    """Whether any rank announced or cancelled anything."""
    blocked: list[Any]
    traces: list[Any]


class Negotiator:
    def __init__(self, ranks: Sequence[int], rank: int, cache_capacity: int) -> None:
        """`ranks` are the members' global ranks, and `rank` is an index into them."""
        self._ranks = ranks
        self._rank = rank
        self._capacity = cache_capacity
        self._numbers: dict[tuple[str, Signature], int] = {}
        self._latest: dict[str, tuple[Signature, Any]] = {}
        self._described: list[tuple[str, Signature]] = []
        self.table: dict[Key, dict[int, tuple[Signature, Any]]] = {}
        """Who has announced each request that is not ready yet."""

    def compose(
        self, new: Iterable[Request], cancelled: Sequence[Key], blocked: Any, trace: Any
    ) -> bytes:
        """A request is described in full the first time, and afterwards by a number."""
        entries = []
        for request in new:
            name, sequence = request.key
            signature, what = self._latest.get(name, ((), None))
            if signature is not request.signature:  # hashing a bucket's signature is slow
                description = (name, request.signature)
                what = self._numbers.get(description, description)
                if what is not description:
                    self._latest[name] = (request.signature, what)
            entries.append((what, sequence, request.metadata))
        message: Any = (entries, cancelled, blocked, trace)
        return marshal.dumps(message, _MARSHAL_VERSION)

    def apply(self, messages: Sequence[bytes]) -> Outcome:
        table, described = self.table, self._described
        changed: dict[Key, None] = {}
        blocked, traces = [], []
        cancellers: dict[Key, list[int]] = {}
        for rank, message in enumerate(messages):
            entries, cancellations, status, trace = marshal.loads(message)
            blocked.append(status)
            traces.append(trace)
            for what, sequence, entry in entries:
                name, signature = described[what] if type(what) is int else self._learn(what)
                key = (name, sequence)
                table.setdefault(key, {})[rank] = (signature, entry)
                changed[key] = None
            for key in cancellations:
                if table.get(key, {}).pop(rank, None):
                    cancellers.setdefault(key, []).append(rank)
                changed[key] = None
        cancelled = self._mine_among(cancellers) if cancellers else cancellers
        if len(described) > self._capacity:
            described.clear()
            self._numbers.clear()
            self._latest.clear()
        return Outcome(self._responses(changed), cancelled, bool(changed), blocked, traces)

    def _mine_among(self, cancellers: dict[Key, list[int]]) -> dict[Key, list[int]]:
        return {
            key: [
                each for at, each in enumerate(self._ranks) if at not in {*ranks, *self.table[key]}
            ]
            for key, ranks in cancellers.items()
            if self._rank in ranks
        }

    def _learn(self, description: tuple[str, Signature]) -> tuple[str, Signature]:
        number = self._numbers.setdefault(description, len(self._described))
        if number == len(self._described):
            self._described.append(description)
        return self._described[number]

    def _responses(self, changed: Iterable[Key]) -> list[Response]:
        table, size = self.table, len(self._ranks)
        joined = table.get(JOIN)
        responses = []
        for key in list(table) if joined else changed:
            senders = table.get(key)
            if not senders:
                table.pop(key, None)
            elif key != JOIN and len(senders.keys() | joined if joined else senders) == size:
                responses.append(self._judge(key, table.pop(key)))
        if joined and len(joined) == size:
            last = self._ranks[next(reversed(table.pop(JOIN)))]
            responses.append(Response(JOIN, ("join",), [last], None))
        return responses

    def _judge(self, key: Key, senders: dict[int, tuple[Signature, Any]]) -> Response:
        metadata: list[Any] = [None] * len(self._ranks)
        first: Signature = ()
        agreed = True
        for rank, (signature, entry) in senders.items():
            metadata[rank] = entry
            if not first:
                first = signature
            elif signature is not first and signature != first:
                agreed = False
        error = None
        if not agreed:
            by_rank = {self._ranks[rank]: sent[0] for rank, sent in senders.items()}
            error = mismatch.describe(key, by_rank)
        elif len(senders) < len(metadata) and not KINDS[first[0]].joinable:
            absent = [rank for index, rank in enumerate(self._ranks) if index not in senders]
            error = (
                f"{label(key)!r} cannot run, because {name_ranks(absent)} called join(), which "
                "stands in for reductions only. Call it before join(), or after, on all ranks."
            )
        return Response(key, first, metadata, error)
