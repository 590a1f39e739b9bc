"""Moves the gradients of one round over a transport, once the ranks have agreed on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdp.core import ops
from hvdp.core.arrays import GPU, dtype_name, flat
from hvdp.core.collectives import gather_rows
from hvdp.core.request import ByRank, Metadata
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.hook import WIDE, CommHook, GradBucket
from hvdp.gradients.plan import FlatLayout, Plan
from hvdp.gradients.protocol import Report, Verdict
from hvdp.transport.base import Flat, Flats, Transport, split
from hvdp.transport.reduction import cast, scale
from hvdp.transport.staged import StagedTransport

_COUNT_UNIT = 2**128  # counts travel as integers, whose sum is the same in any order


class Packed(NamedTuple):
    """One flat array of a bucket. The source may be the out; if it is not, it is only read."""

    layout: FlatLayout
    source: Flat
    out: Flat
    counts: Sequence[int] = ()
    """In a scatter the source is ordered by owner, with so many elements for each rank, and the
    out takes this rank's."""


def count_to_send(count: float | None) -> int:
    """A request's `count`, from a number of samples or tokens."""
    return int(count * _COUNT_UNIT) if count else 0


class Transfer:
    """Nothing changes it once it is made, so several threads may use it at once."""

    def __init__(
        self, plan: Plan, hook: CommHook, reports: ByRank[Report], verdict: Verdict, sent: Metadata
    ) -> None:
        """`sent` is the metadata that the reports came in."""
        self.plan, self._hook, self._used = plan, hook, verdict.used
        size, predivide = len(sent), plan.gradient_predivide_factor
        self._reduction = ops.reduction(getattr(ops, plan.op), size, 1 / predivide, predivide)
        self._metadata = Metadata([(each.hook, ranks) for each, ranks in reports.groups], size)
        self.total = (sent.total / _COUNT_UNIT or 1) if reports.distinct[0].has_count else None
        """The sum of the ranks' counts, if they gave any."""
        self.divisor = 1 if plan.op == "Sum" else self.total or len(reports)
        """Ranks in `join()` do not count, so that the others' steps keep their size."""
        self._weight = 1.0 if plan.op == "Sum" else size / self.divisor
        self._weighted = self._reduction._replace(postscale=predivide * self._weight)
        self.factors: Sequence[float | None] = [None] * size
        """By rank in the set, its batch's size over the mean size, if the sizes differ."""
        if len(sizes := {each.batch_size for each in reports.distinct}) > 1 and None not in sizes:
            mean = sum(each.batch_size or 0 for each in reports.values()) / len(reports)
            groups = [((each.batch_size or 0) / mean, ranks) for each, ranks in reports.groups]
            self.factors = Metadata(groups, size)

    def send(self, transport: Transport, bucket: Sequence[Packed]) -> int:
        """Reduce the arrays of one bucket, and return their bytes."""
        wanted = [each for each in bucket if each.layout.mask & self._used]
        if (factor := self.factors[transport.rank]) is not None:
            wanted = [p._replace(source=_scaled(p.source, p.out, factor)) for p in wanted]
        for each in wanted:
            if each.counts:
                self._scatter(_link(transport, each.layout.whole), each)
            elif self._hook.is_elementwise:
                spec = each.layout.whole._replace(dtype=dtype_name(each.source.dtype))
                self._reduce(transport, [spec], [each.source], [each.out])
        for device in () if self._hook.is_elementwise else ("cpu", GPU):
            parts = [
                (spec, source, source if each.out is each.source else out)
                for each in wanted
                if each.layout.whole.device == device
                for sizes in [[spec.size for spec in each.layout.specs]]
                for index, spec, source, out in zip(
                    *each.layout[:2], split(each.source, sizes), split(each.out, sizes), strict=True
                )
                if self._used >> index & 1
            ]
            if parts:
                self._reduce(transport, *zip(*parts, strict=True))
        return sum(each.layout.whole.nbytes for each in wanted)

    def _reduce(
        self, transport: Transport, specs: Sequence[TensorSpec], sources: Flats, outs: Flats
    ) -> None:
        hook, transport = self._hook, _link(transport, specs[0])
        if type(hook) is CommHook:
            transport.allreduce(sources, outs, self._weighted)
            return
        if self._weight != 1:
            # Sums could overflow 16 bits, and residuals must keep one scale from step to step.
            sources = [_scaled(*pair, self._weight) for pair in zip(sources, outs, strict=True)]
        hook.run(GradBucket(transport, specs, sources, outs, self._reduction, self._metadata))

    def _scatter(self, transport: Transport, packed: Packed) -> None:
        _, source, out, counts = packed
        wire = self._hook.wire_dtype
        if wire is None or out.dtype.name not in WIDE:
            transport.ring_reducescatter(source, out, counts, self._weighted)
            return
        if source.dtype != wire:
            _scaled(source, source, self._weight)  # first, since sums could overflow 16 bits
            source = transport.scratch("narrow pieces", len(source), wire)
            cast(packed.source, source)
        share = transport.scratch("narrow share", len(out), wire)
        reduction = self._reduction if source is not packed.source else self._weighted
        transport.reducescatter(source, share, counts, reduction)
        cast(share, out)

    def gather(
        self, host: Transport, index: int, dims: int, mine: Sparse | None, rows: Sequence[int]
    ) -> Sparse:
        """A sparse gradient, of which each rank has so many `rows`. It travels on the host."""
        spec = self.plan.tensors[index]
        shape = spec.shape if spec.axes is None else np.take(spec.shape, np.argsort(spec.axes))
        nothing = Sparse(np.empty((0, dims), np.int64), np.empty((0, *shape[dims:]), spec.dtype))
        if mine is not None and (factor := self.factors[host.rank]) is not None:
            mine = mine._replace(values=(mine.values * factor).astype(mine.values.dtype))
        indices, values = (gather_rows(host, array, rows) for array in mine or nothing)
        scale(flat(values), self._weight, self._reduction.divisor)
        return Sparse(indices, values)


def _link(transport: Transport, spec: TensorSpec) -> Transport:
    """A model may have some weights on the host beside those on its GPU."""
    is_on_host = isinstance(transport, StagedTransport) and spec.device != GPU
    return transport.host if is_on_host else transport  # type: ignore[attr-defined]


def _scaled(source: Flat, out: Flat, factor: float) -> Flat:
    if out is not source:
        out[...] = source
    if isinstance(out, np.ndarray):
        scale(out, factor)
    else:
        out.scale(factor)
    return out
