"""Several hosts with several ranks each: a host's sum crosses the network once."""

from __future__ import annotations

from collections.abc import Sequence

from hvdp.transport.base import Transport
from hvdp.transport.network import CALL_BYTES
from hvdp.transport.reduction import Array, Reduction, accumulator, cast, converted, is_integral


class HierarchicalTransport(Transport):
    """`everyone` spans the group, `local` this host, and `leaders` each host's first rank."""

    def __init__(self, everyone: Transport, local: Transport, leaders: Transport | None) -> None:
        super().__init__(everyone.rank, everyone.size)
        self.name = f"shared memory + {everyone.name}"
        self.pack_below, self.pack_bytes = everyone.pack_below, everyone.pack_bytes
        self.overlaps = everyone.overlaps
        self._everyone, self._local, self._leaders = everyone, local, leaders
        self._levels = [everyone, local] + ([leaders] if leaders else [])
        self.children.update((f"level {n}", level) for n, level in enumerate(self._levels))
        for level in self._levels:
            level.call_when_slow(self.still_waiting)

    def set_spinning(self, spin_wait: bool) -> None:
        for level in self._levels:
            level.set_spinning(spin_wait)

    def exchange(self, message: bytes) -> list[bytes]:
        return self._everyone.exchange(message)

    def broadcast(self, array: Array, root: int) -> None:
        self._everyone.broadcast(array, root)

    def allgather(self, source: Array, out: Array, counts: Sequence[int]) -> None:
        self._everyone.allgather(source, out, counts)

    def alltoall(self, source: Array, out: Array, counts: Sequence[Sequence[int]]) -> None:
        self._everyone.alltoall(source, out, counts)

    def reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        self._everyone.reducescatter(source, out, counts, reduction)

    def ring_reducescatter(
        self, source: Array, out: Array, counts: Sequence[int], reduction: Reduction
    ) -> None:
        """A ring enters and leaves each host once, however many ranks that has."""
        self._everyone.ring_reducescatter(source, out, counts, reduction)

    def ring_allgather(self, array: Array, counts: Sequence[int]) -> None:
        self._everyone.ring_allgather(array, counts)

    def _allreduce(self, source: Array, out: Array, reduction: Reduction, ordered: bool) -> None:
        wide = accumulator(source.dtype)
        inside = Reduction(reduction.combine, reduction.prescale)
        between = reduction._replace(prescale=1.0)
        if wide != source.dtype and not is_integral(wide) and reduction.combine == "sum":
            inside, between = reduction, Reduction()  # a host's unscaled sum could overflow a half
        local, step = self._local, CALL_BYTES // source.itemsize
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
