"""The two halves of an all-reduce, for a sharded update: scatter gradients, then gather weights.

Each rank owns some elements of each tensor. `ScatterGradients` gives it their reduced gradients,
and only reads the local ones, so a scatter that turns out to be of no use is simply dropped.
`GatherWeights` sends the owners' updated elements to all. The buckets here work on host memory,
by address; an adapter brings its own for a GPU.
"""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from concurrent.futures import CancelledError, Future
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple, Protocol

import numpy as np

from hvdp.core.arrays import Array
from hvdp.core.request import ByRank, Metadata, Request
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.reducer import GradientReducer, count_to_send, summed_count
from hvdp.transport.base import (
    FIRST_ADDRESS,
    FusionBuffer,
    Transport,
    fusion_groups,
    split,
    view_at,
)
from hvdp.transport.device import Device
from hvdp.transport.reduction import DType, Reduction, cast, scale
from hvdp.transport.staged import StreamOrder

_LOOK_SECONDS = 0.05

Located = tuple[Sequence[int], Sequence[object]]
"""Each tensor's address, or 0 if there is none, and an object that keeps its memory alive."""


class Piece(NamedTuple):
    """The elements from `start` to `stop` of the bucket's tensor at position `at`."""

    owner: int
    at: int
    start: int
    stop: int


class _Message:
    """Pieces of one dtype that travel in one collective, ordered by owner."""

    def __init__(self, pieces: list[Piece], dtype: DType, rank: int, size: int) -> None:
        self.pieces, self.dtype = sorted(pieces), dtype
        self.counts = [0] * size
        for piece in pieces:
            self.counts[piece.owner] += piece.stop - piece.start
        self.length = sum(self.counts)
        self.mine = [piece for piece in self.pieces if piece.owner == rank]
        self.theirs = [piece for piece in self.pieces if piece.owner != rank]
        self.is_one_tensor = len({piece.at for piece in pieces}) == 1
        self._share: Array | None = None

    @property
    def share(self) -> Array:
        """Where this rank's reduced pieces lie, end to end."""
        if self._share is None:
            self._share = np.empty(sum(p.stop - p.start for p in self.mine), self.dtype)
        return self._share

    def tensor(self, located: Located) -> Array:
        """The memory of a message that `is_one_tensor`."""
        at = self.pieces[0].at
        return view_at(located[0][at], located[1][at], self.dtype, self.length)

    def ranges(self, pieces: list[Piece], located: Located) -> tuple[list[int], list[int]]:
        """Where these pieces begin in `MEMORY`, and their bytes."""
        addresses, itemsize = located[0], self.dtype.itemsize
        starts = [addresses[at] + start * itemsize - FIRST_ADDRESS for _, at, start, _ in pieces]
        return starts, [(stop - start) * itemsize for _, _, start, stop in pieces]

    def pack(self, pieces: list[Piece], located: Located, out: Array) -> None:
        starts, sizes = self.ranges(pieces, located)
        FusionBuffer(out, split(out.view(np.uint8).data, sizes)).pack_at(starts, sizes)


class ShareLayout:
    """Who owns what in one bucket. It is equal on all ranks, and serves one request at a time."""

    def __init__(self, specs: Sequence[TensorSpec], pieces: Sequence[Piece]) -> None:
        self.specs = specs
        self.digest = zlib.crc32(repr([*specs, *pieces]).encode())
        self.pieces: dict[int, list[Piece]] = {at: [] for at in range(len(specs))}
        """By position."""
        for piece in pieces:
            self.pieces[piece.at].append(piece)
        self._mask: int | None = None
        self._messages: list[_Message] = []
        self._shares: dict[int, Array] | None = None

    def messages(self, mask: int, transport: Transport) -> list[_Message]:
        """For the tensors with a bit in `mask`. Large ones travel alone, from where they lie."""
        if mask != self._mask:
            items = [(s.dtype, s.nbytes * (mask >> at & 1)) for at, s in enumerate(self.specs)]
            self._messages = [
                _Message(
                    [piece for at in group for piece in self.pieces[at]],
                    self.specs[group[0]].numpy_dtype,
                    transport.rank,
                    transport.size,
                )
                for group in fusion_groups(items, transport.pack_below, transport.pack_bytes)
            ]
            self._mask, self._shares = mask, None
        return self._messages

    @property
    def shares(self) -> dict[int, Array]:
        """This rank's part of the last scatter by position; the same object while they stay put."""
        if self._shares is None:
            self._shares = {}
            for message in self._messages:
                parts = split(message.share, [p.stop - p.start for p in message.mine])
                self._shares.update(zip((p.at for p in message.mine), parts, strict=True))
        return self._shares


class ScatterBucket:
    """Reduces one bucket into its layout's `shares`. Its gradients may come after it is queued."""

    def __init__(self, reducer: GradientReducer, layout: ShareLayout, used: int) -> None:
        """`used` has a bit for each gradient that this rank has, or expects to have."""
        self.layout, self.digest, self.used = layout, layout.digest, used
        self.wanted = 0
        """Once it has run, a bit for each gradient that some rank has used."""
        self._reduction, self._wire = reducer.reduction, reducer.hook.wire_dtype
        self._located: Future[Located] = Future()

    def feed(self, located: Located) -> bool:
        """False if it is too late, and zeros were sent instead."""
        is_in_time = self._located.set_running_or_notify_cancel()
        if is_in_time:
            self._located.set_result(located)
        return is_in_time

    def give_up(self) -> None:
        """Send zeros, unless it has been fed. The other ranks are then not left waiting."""
        self._located.cancel()

    def run(
        self, transport: Transport, wanted: int, weight: float, is_awaited: Callable[[], bool]
    ) -> int:
        """Returns the bytes."""
        self.wanted = wanted
        located = self._with_zeros(self._await_gradients(is_awaited))
        messages = self.layout.messages(wanted, transport)
        for message in messages:
            self._scatter(transport, message, located, weight)
        return sum(message.length * message.dtype.itemsize for message in messages)

    def _await_gradients(self, is_awaited: Callable[[], bool]) -> Located:
        while True:
            try:
                return self._located.result(_LOOK_SECONDS)
            except CancelledError:
                return [0] * len(self.layout.specs), [None] * len(self.layout.specs)
            except futures.TimeoutError:
                # A collective inside the backward pass may be waiting for this thread to be free.
                if is_awaited():
                    self.give_up()

    def _with_zeros(self, located: Located) -> Located:
        """A gradient that only other ranks have counts as zeros here."""
        addresses, owners = list(located[0]), list(located[1])
        for at, spec in enumerate(() if all(addresses) else self.layout.specs):
            if self.wanted >> at & 1 and not addresses[at]:
                zeros = owners[at] = np.zeros(spec.size, spec.numpy_dtype)
                addresses[at] = zeros.ctypes.data
        return addresses, owners

    def _scatter(
        self, transport: Transport, message: _Message, located: Located, weight: float
    ) -> None:
        reduction: Reduction = self._reduction
        wire = self._wire if message.dtype.name in ("float32", "float64") else None
        if message.is_one_tensor and (wire is None or weight == 1):
            source = message.tensor(located)
        else:
            source = transport.scratch("pieces", message.length, message.dtype)
            message.pack(message.pieces, located, source)
        if wire is None:
            reduction = reduction._replace(postscale=reduction.postscale * weight)
            transport.ring_reducescatter(source, message.share, message.counts, reduction)
            return
        scale(source, weight)  # first, since sums could overflow 16 bits
        narrow = transport.scratch("narrow pieces", message.length, wire)
        share = transport.scratch("narrow share", len(message.share), wire)
        cast(source, narrow)
        transport.reducescatter(narrow, share, message.counts, reduction)
        cast(share, message.share)


class Scattering(Protocol):
    """What `ScatterGradients` needs of a bucket."""

    used: int

    @property
    def digest(self) -> int: ...

    def run(
        self, transport: Transport, wanted: int, weight: float, is_awaited: Callable[[], bool]
    ) -> int: ...


class Gathering(Protocol):
    """What `GatherWeights` needs of a bucket."""

    @property
    def signature(self) -> Hashable: ...

    def run(self, transport: Transport) -> int: ...


class ScatterGradients(Request):
    """Scatters its buckets in order, for one negotiation. Several need a thread of the pool."""

    kind = "scatter"
    fields = ("sharding", "op", "gradient_predivide_factor", "compression")
    total: float | None = None
    """What the sum was divided by, if the ranks gave counts."""

    def __init__(
        self, reducer: GradientReducer, buckets: Sequence[Scattering], gpu: Device | None = None
    ) -> None:
        options = (reducer.op, reducer.predivide, reducer.hook.description)
        self.signature = (self.kind, tuple(each.digest for each in buckets), *options)
        self.metadata = (tuple(bucket.used for bucket in buckets), reducer.count is not None)
        self.count = count_to_send(reducer.count)
        self.stream = StreamOrder(gpu) if gpu else None
        self.deferred = reducer.defers_buckets and not gpu
        assert reducer.comm is not None
        self._buckets, self._waits = buckets, reducer.comm.waits

    def _is_awaited(self) -> bool:
        return bool(self._waits.by_thread) or self.comm.failure is not None

    def can_overlap(self, metadata: Metadata) -> bool:
        return self.stream is None

    def run(self, transport: Transport, metadata: Metadata) -> None:
        if any(has_count for (_, has_count), _ in metadata.groups):
            silent = ByRank(metadata.groups, self.comm.ranks).where(lambda sent: not sent[1])
            self.total = summed_count(metadata, silent, self.key)
        weight = transport.size / self.total if self.total else 1.0
        masks = zip(*(used for (used, _), _ in metadata.groups), strict=True)
        self.nbytes = sum(
            bucket.run(transport, reduce(or_, used), weight, self._is_awaited)
            for bucket, used in zip(self._buckets, masks, strict=True)
        )


class GatherBucket:
    """Overwrites the elements that other ranks own, in the tensors with a bit in `mask`."""

    def __init__(self, layout: ShareLayout, located: Located, mask: int) -> None:
        self.signature = (layout.digest, mask)
        self.arrived = threading.Event()
        self._layout, self._located, self._mask = layout, located, mask

    def run(self, transport: Transport) -> int:
        """Returns the bytes."""
        messages = self._layout.messages(self._mask, transport)
        for message in messages:
            self._gather(transport, message)
        self.arrived.set()
        return sum(message.length * message.dtype.itemsize for message in messages)

    def _gather(self, transport: Transport, message: _Message) -> None:
        counts, rank, size = message.counts, transport.rank, transport.size
        if message.is_one_tensor:
            whole = message.tensor(self._located)
        else:
            whole = transport.scratch("pieces", message.length, message.dtype)
        parts = split(whole, counts)
        if not message.is_one_tensor:
            message.pack(message.mine, self._located, parts[rank])
        # A ring passes its longest part along N - 1 links, and a tree all of them along log N.
        if (size - 1) * max(counts) <= math.ceil(math.log2(size)) * message.length:
            transport.ring_allgather(whole, counts)
        else:
            for owner, part in enumerate(parts):
                transport.broadcast(part, owner)
        if not message.is_one_tensor:
            starts, sizes = message.ranges(message.theirs, self._located)
            data, end = whole.view(np.uint8).data, [0, *accumulate(p.nbytes for p in parts)]
            before = sum(piece.owner < rank for piece in message.theirs)
            places = split(data, sizes[:before]) + split(data[end[rank + 1] :], sizes[before:])
            FusionBuffer(whole, places).unpack_at(starts, sizes)


class GatherWeights(Request):
    """Gathers its buckets one after another, so that the first layers get the whole link first."""

    kind = "weights"
    fields = ("sharding and the updated weights",)
    has_begun = False

    def __init__(self, buckets: Sequence[Gathering], gpu: Device | None = None) -> None:
        self.stream = StreamOrder(gpu) if gpu else None
        self.signature = (self.kind, tuple(bucket.signature for bucket in buckets))
        self._buckets = buckets

    def can_overlap(self, metadata: Metadata) -> bool:
        return self.stream is None

    def run(self, transport: Transport, metadata: Metadata) -> None:
        self.has_begun = True
        self.nbytes = sum(bucket.run(transport) for bucket in self._buckets)
