"""What MPI and Gloo share: they move bytes, and the collectives on arrays are built on that."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from hvdp.transport.base import ScatteringTransport, Transport, as_bytes, even_counts, pack, split
from hvdp.transport.reduction import (
    Array,
    Reduction,
    accumulator,
    cast,
    converted,
    is_integral,
    scale,
)

_ROOM = 504  # most negotiation messages fit, and then take a single collective
_HEAD = struct.Struct(f"<q{_ROOM}s")
CALL_BYTES = 16 << 20  # bounds the scratch buffers, and keeps counts within 32 bits


class NetworkTransport(ScatteringTransport):
    overlaps = True
    pack_below = 4 << 20
    pack_bytes = 8 << 20
    sum_bytes = 0
    """The most that `_sum` takes in one call, or 0 if it should not be used."""
    _local: Transport | None = None
    _leaders: Transport | None = None

    def sum_by_host(self, local: Transport, leaders: Transport | None) -> None:
        """Have a host's sum cross the network once, where hosts have several ranks.

        `local` spans this host, and `leaders`, on a host's first rank, all such ranks.
        """
        self.name, self._local, self._leaders = f"shared memory + {self.name}", local, leaders
        for name, level in (("local", local), ("leaders", leaders)):
            if level is not None:
                self.adopt(name, level)
                level.call_when_slow(self.still_waiting)

    def set_spinning(self, spin_wait: bool) -> None:
        super().set_spinning(spin_wait)
        for level in filter(None, (self._local, self._leaders)):
            level.set_spinning(spin_wait)

    @abstractmethod
    def _gather_equal(self, source: Array, out: Array) -> None:
        """Allgather of equally many bytes from each rank. Peers may take any time to arrive."""

    @abstractmethod
    def _broadcast(self, data: Array, root: int) -> None:
        """Broadcast of bytes."""

    @abstractmethod
    def _alltoall(self, source: Array, sent: list[int], out: Array, received: list[int]) -> None:
        """Alltoall of bytes."""

    def _sum(self, array: Array) -> None:
        """The library's own all-reduce of float32 or float64, in place."""
        raise NotImplementedError

    def exchange(self, message: bytes) -> list[bytes]:
        """Signed, so that a stranger who has taken a rank's connection fails the first cycle."""
        signed = message + self.signer.signature(message, self.rank)
        heads = np.empty(self.size * _HEAD.size, np.uint8)
        self._gather_equal(np.frombuffer(bytearray(_HEAD.pack(len(signed), signed)), "B"), heads)
        lengths, parts = zip(*_HEAD.iter_unpack(heads.data), strict=True)
        if max(lengths) > _ROOM:
            parts = tuple(self._exchange_long(signed, lengths))
        check, me, peers = self.signer.checked, self.rank, range(self.size)
        return [message if at == me else bytes(check(parts[at][: lengths[at]], at)) for at in peers]

    def broadcast(self, array: Array, root: int) -> None:
        data = as_bytes(array)
        for start in range(0, len(data), CALL_BYTES):
            self._broadcast(data[start : start + CALL_BYTES], root)

    def _step(self, array: Array) -> int:
        return max(1, CALL_BYTES // self.size // array.itemsize)

    def allgather(self, source: Array, out: Array, counts: Sequence[int]) -> None:
        parts, step = split(out, counts), self._step(out)
        if 0 < min(counts) == max(counts) <= step and not np.may_share_memory(source, out):
            self._gather_equal(as_bytes(source), as_bytes(out))
            return
        for start in range(0, max(counts), step):
            width = min(step, max(counts) - start)
            padded = self.scratch("send", width, out.dtype)
            piece = source[start : start + width]
            padded[: len(piece)] = piece
            as_bytes(padded[len(piece) :])[...] = 0
            gathered = self.scratch("receive", width * self.size, out.dtype)
            self._gather_equal(as_bytes(padded), as_bytes(gathered))
            for peer, part in enumerate(parts):
                target = part[start : start + width]
                target[...] = gathered[peer * width : peer * width + len(target)]

    def _scatter(self, source: Array, pieces: list[Array], counts: list[int]) -> list[Array]:
        dtype, packed = source.dtype, source
        if (length := sum(map(len, pieces))) < len(source):
            packed = self.scratch("send", length, dtype)
            pack(pieces, packed)
        received = self.scratch("receive", sum(counts), dtype)
        self._alltoall(
            as_bytes(packed),
            [piece.nbytes for piece in pieces],
            as_bytes(received),
            [count * dtype.itemsize for count in counts],
        )
        return split(received, counts)

    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        if self._local is not None:
            return self._allreduce_by_host(self._local, source, out, reduction, ordered)
        is_plain = reduction.combine == "sum" and source.dtype.name in ("float32", "float64")
        # Two terms add up the same in any order.
        by_library = self.sum_bytes and is_plain and not (ordered and self.size > 2)
        step = self.sum_bytes // source.itemsize if by_library else self._step(source) * self.size
        for start in range(0, len(source), step):
            piece, target = source[start : start + step], out[start : start + step]
            if by_library:
                if out is not source:
                    target[...] = piece
                scale(target, reduction.prescale)
                self._sum(target)
                scale(target, reduction.postscale, reduction.divisor)
            else:
                counts = even_counts(len(piece), self.size)
                mine = self.scratch("part", counts[self.rank], out.dtype)
                self.reducescatter(piece, mine, counts, reduction)
                self.allgather(mine, target, counts)

    def _allreduce_by_host(
        self, local: Transport, source: Array, out: Array, reduction: Reduction, ordered: bool
    ) -> None:
        wide = accumulator(source.dtype)
        inside = Reduction(reduction.combine, reduction.prescale)
        between = reduction._replace(prescale=1.0)
        if wide != source.dtype and not is_integral(wide) and reduction.combine == "sum":
            inside, between = reduction, Reduction()  # a host's unscaled sum could overflow a half
        step = CALL_BYTES // source.itemsize
        for start in range(0, len(source), step):
            piece, target = source[start : start + step], out[start : start + step]
            if is_integral(wide):
                piece = converted(piece, wide)
            total = self.scratch("total", len(piece), piece.dtype)
            counts = [len(piece)] + [0] * (local.size - 1)
            local.reducescatter(piece, total[: counts[local.rank]], counts, inside)
            if self._leaders is not None:
                self._leaders.allreduce([total], [total], between, ordered)
                cast(total, target)
            local.broadcast(target, 0)
