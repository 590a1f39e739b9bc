"""The two halves of a sharded update on a GPU: scatter the gradients, then gather the weights.

They take the place of the classes in `gradients.scatter`, which read host memory. The order of
the streams stands in for every wait, so the host never waits for the GPU here.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdp.adapter import DeviceArray, Flat, Transport
from hvdp.gradients.reducer import BucketLayout, GradientReducer
from hvdp.gradients.scatter import Piece, ShareLayout
from hvdp.torch.device import TorchDevice, copy_all
from hvdp.torch.flat_buffer import FlatBuffer, Segment, packed_as, travels_as
from hvdp.torch.spread_state import Share

_STAGING_BYTES = 64 << 20
_ALIGNMENT = 16  # elements; NCCL and the copies are quicker on aligned memory


class _Part(NamedTuple):
    """This rank's part of one segment."""

    counts: list[int]
    """Every rank's elements."""
    share: Flat


class DeviceShareLayout:
    """Who owns what in one bucket, and this rank's share of its gradients."""

    def __init__(self, gpu: TorchDevice, bucket: BucketLayout, pieces: Sequence[Piece]) -> None:
        self.gpu, self.bucket = gpu, bucket
        layout = ShareLayout(bucket.specs, pieces)
        self.digest, self.owners = layout.digest, layout.pieces
        self.shares: dict[int, Tensor] = {}
        """The last scatter's flat results by position; the same object while they stay put."""
        self.parts: list[_Part] = []
        self._positions: list[int] | None = None

    def follow(self, sent: FlatBuffer, rank: int, size: int) -> None:
        """Make room for this rank's share of `sent`."""
        if sent.positions == self._positions:
            return
        self._positions, self.shares, self.parts = sent.positions, {}, []
        for segment in sent.segments:
            counts, mine = [0] * size, {}
            for owner, at, start, stop in segment.pieces:
                counts[owner] += stop - start
                if owner == rank:
                    mine[at] = stop - start
            share = self.gpu.empty((counts[rank],), segment.dtype)
            if mine:
                self.shares.update(zip(mine, share.owner.split(list(mine.values())), strict=True))
            self.parts.append(_Part(counts, share))


class DeviceScatterBucket:
    """Reduces one bucket into its layout's `shares`. It copies the gradients when it is made."""

    def __init__(
        self,
        reducer: GradientReducer,
        layout: DeviceShareLayout,
        used: int,
        grads: Sequence[Tensor | None],
    ) -> None:
        self.layout, self.digest, self.used = layout, layout.digest, used
        self.wanted = 0
        """Once it has run, a bit for each gradient that some rank has used."""
        self._reduction, self._wire = reducer.reduction, reducer.hook.wire_dtype
        wire = packed_as(reducer)
        self._packed = FlatBuffer.packed(layout.gpu, layout.bucket, grads, wire, layout.owners)

    def give_up(self) -> None:
        """It has its gradients already, so no rank is left waiting."""

    def run(
        self, transport: Transport, wanted: int, weight: float, is_awaited: Callable[[], bool]
    ) -> int:
        """Returns the bytes."""
        self.wanted, layout, sent = wanted, self.layout, self._packed
        if wanted != self.used:
            positions = [at for at in range(wanted.bit_length()) if wanted >> at & 1]
            sent = sent.rearranged(layout.bucket, positions)
        layout.follow(sent, transport.rank, transport.size)
        for segment, part in zip(sent.segments, layout.parts, strict=True):
            self._scatter(transport, segment, part, weight)
        return sum(each.array.size * each.dtype.itemsize for each in sent.segments)

    def _scatter(self, transport: Transport, segment: Segment, part: _Part, weight: float) -> None:
        gpu, reduction = self.layout.gpu, self._reduction
        source: Flat = segment.array
        wire = travels_as(segment.dtype, self._wire)
        if wire == segment.dtype:
            reduction = reduction._replace(postscale=reduction.postscale * weight)
            transport.reducescatter(source, part.share, part.counts, reduction)
            return
        if source.dtype != wire:
            source.scale(weight)  # first, since sums could overflow 16 bits
            source = gpu.empty(source.shape, wire)
            source[...] = segment.array
        narrow: Flat = gpu.empty(part.share.shape, wire)
        transport.reducescatter(source, narrow, part.counts, reduction)
        part.share[...] = narrow

    def shares(self) -> list[DeviceArray]:
        """The memory that the side stream has written, and that the caller's is to use."""
        return [part.share for part in self.layout.parts]

    def release(self) -> None:
        """The caller's stream is now ordered after the scatter."""
        self._packed.put_back(self.layout.bucket)


class _Trip(NamedTuple):
    """One allgather, in which every rank has a part of the same length."""

    mine: Flat
    whole: Flat
    counts: list[int]
    sent: tuple[list[Tensor], list[Tensor]]
    """The outs and the sources of the copy before it."""
    received: tuple[list[Tensor], list[Tensor]]


class DeviceGather:
    """Overwrites the elements that other ranks own. All views are made once, for many steps.

    The weights take turns in one staging buffer, since a copy of them all would cost the memory
    that sharding saves.
    """

    def __init__(self, gpu: TorchDevice, shares: Sequence[Share], rank: int, size: int) -> None:
        """The parameters of `shares` have no gaps in their memory."""
        owned: dict[torch.dtype, list[list[Tensor]]] = {}
        for share in shares:
            param = share.param
            flat = param.detach().as_strided((param.numel(),), (1,))
            by_owner = owned.setdefault(param.dtype, [[] for _ in range(size)])
            by_owner[share.owner].append(flat[share.span or slice(None)].detach())
        described = [(each.owner, each.span, each.param.dtype, each.param.shape) for each in shares]
        self.signature = zlib.crc32(repr(described).encode())
        self._gpu, self._rank = gpu, rank
        self._trips: list[_Trip] = []
        lengths = {dtype: _part_length(by_owner, dtype) for dtype, by_owner in owned.items()}
        nbytes = size * max((n * dtype.itemsize for dtype, n in lengths.items()), default=0)
        with torch.inference_mode(False):
            staging = torch.empty(nbytes, dtype=torch.uint8, device=gpu.where)
            for dtype, by_owner in owned.items():
                self._plan(staging.view(dtype), by_owner, lengths[dtype])

    def _plan(self, staging: Tensor, by_owner: list[list[Tensor]], length: int) -> None:
        size, rank = len(by_owner), self._rank
        runs = [_cut(flats, length) for flats in by_owner]
        for number in range(max(map(len, runs))):
            parts = [run[number] if number < len(run) else [] for run in runs]
            count = _aligned(max(sum(map(len, flats)) for flats in parts))
            whole = self._gpu.array(staging[: count * size])
            mine = whole[rank * count : (rank + 1) * count]
            trip = _Trip(mine, whole, [count] * size, ([], []), ([], []))
            for owner, flats in enumerate(parts):
                start = owner * count
                for flat in flats:
                    place, start = staging[start : start + len(flat)], start + len(flat)
                    outs, sources = trip.sent if owner == rank else trip.received
                    outs.append(place if owner == rank else flat)
                    sources.append(flat if owner == rank else place)
            self._trips.append(trip)

    def run(self, transport: Transport) -> int:
        """Returns the bytes."""
        with torch.inference_mode():
            for trip in self._trips:
                copy_all(*trip.sent)
                transport.allgather(trip.mine, trip.whole, trip.counts)
                copy_all(*trip.received)
        return sum(trip.whole.nbytes for trip in self._trips)


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _part_length(by_owner: list[list[Tensor]], dtype: torch.dtype) -> int:
    """The most elements that one rank sends in one trip."""
    longest = max(sum(map(len, flats)) for flats in by_owner)
    return _aligned(max(min(longest, _STAGING_BYTES // len(by_owner) // dtype.itemsize), 1))


def _cut(flats: Sequence[Tensor], length: int) -> list[list[Tensor]]:
    """The same elements, in runs of `length`."""
    runs: list[list[Tensor]] = []
    room = 0
    for flat in flats:
        while len(flat):
            if not room:
                runs.append([])
                room = length
            runs[-1].append(flat[:room])
            flat, room = flat[room:], max(room - len(flat), 0)
    return runs
