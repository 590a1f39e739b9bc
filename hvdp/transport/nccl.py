"""Collectives on device arrays through NCCL. Calls return once they are on the side stream."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from hvdp.transport.base import Flat, Flats, pack, split, unpack
from hvdp.transport.device import DeviceArray
from hvdp.transport.nccl_communicator import Call, NcclComm, bindings
from hvdp.transport.reduction import DType, Reduction, accumulator, is_integral

_INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
_NATIVE = (*_INTEGERS, "float16", "bfloat16", "float32", "float64")
_PAIRS = {"complex64": "float32", "complex128": "float64"}  # these are summed as pairs of floats
_OPS = {"sum": "Sum", "product": "Prod", "min": "Min", "max": "Max", "average": "Avg"}
_UNSCALED = (1.0, 1)
_name = cache(attrgetter("name"))  # NumPy works a dtype's name out anew each time


class _Plan(NamedTuple):
    """How NCCL does one reduction. `before` and `after` are each a factor and a divisor."""

    wire: DType
    combine: str
    before: tuple[float, int] = _UNSCALED
    after: tuple[float, int] = _UNSCALED


@cache
def _type(name: str) -> object:
    return bindings().DataType[name.title()]


@cache
def _op(combine: str) -> object:
    return bindings().RedOp[_OPS[combine]]


class NcclTransport(NcclComm):
    pack_below = 1 << 20
    pack_bytes = 64 << 20

    def _broadcast_calls(self, source: DeviceArray, out: DeviceArray, root: int) -> list[Call]:
        call = ("broadcast", source.pointer, out.pointer, out.nbytes, _type("uint8"), root)
        return [call] if out.size else []

    def broadcast(self, array: Flat, root: int) -> None:
        self._launch(self._broadcast_calls(array, array, root))

    def allgather(self, source: Flat, out: Flat, counts: Sequence[int]) -> None:
        calls: list[Call] = []
        if len(set(counts)) == 1 and out.size:
            calls.append(("all_gather", source.pointer, out.pointer, source.nbytes, _type("uint8")))
        else:
            for root, part in enumerate(split(out, counts)):
                calls += self._broadcast_calls(source if root == self.rank else part, part, root)
        self._launch(calls)

    def alltoall(self, source: Flat, out: Flat, counts: Sequence[Sequence[int]]) -> None:
        sent = split(source, counts[self.rank])
        received = split(out, [row[self.rank] for row in counts])
        received[self.rank][...] = sent[self.rank]
        self._launch(
            [
                (name, part.pointer, part.nbytes, _type("uint8"), peer)
                for peer in range(self.size)
                for name, part in (("send", sent[peer]), ("recv", received[peer]))
                if part.size and peer != self.rank
            ]
        )

    def _plan(self, dtype: DType, reduction: Reduction) -> _Plan | None:
        """None if NCCL cannot do it."""
        combine, prescale, postscale, divisor = reduction
        wire, name, is_scaled = dtype, _name(dtype), prescale != 1.0 or postscale != divisor
        if "complex" in name or combine not in _OPS:
            if name not in _PAIRS or combine != "sum":
                return None
        elif name not in _NATIVE or (is_scaled and is_integral(dtype)):
            wire = accumulator(dtype)
        is_plain = combine == "sum" and math.isclose(prescale * postscale, 1)
        scales_on_host = not (self.device.computes or is_integral(wire))
        if scales_on_host and is_plain and divisor in (1, self.size):
            return _Plan(wire, "average" if divisor == self.size else "sum")
        if name == "float16" and prescale == 1.0:
            # The sum could overflow where the average does not. A prescale is the user's own cure.
            return _Plan(wire, combine, (prescale, divisor), (postscale, 1))
        return _Plan(wire, combine, (prescale, 1), (postscale, divisor))

    def _call(self, name: str, source: DeviceArray, out: DeviceArray, plan: _Plan) -> Call:
        """One of NCCL's reductions, whose count is that of `out`."""
        dtype = _name(plan.wire)
        count = 2 * len(out) if dtype in _PAIRS else len(out)
        wire = _type(_PAIRS.get(dtype, dtype))
        return name, source.pointer, out.pointer, count, wire, _op(plan.combine)

    def allreduce(
        self, sources: Flats, outs: Flats, reduction: Reduction, ordered: bool = False
    ) -> None:
        """NCCL chooses the order of a sum by the size of the call, whatever `ordered` says."""
        calls, launched = [], []
        for group in self._groups(sources):
            parts, targets = [sources[index] for index in group], [outs[index] for index in group]
            plan = self._plan(parts[0].dtype, reduction)
            if plan is None:
                super().allreduce(parts, targets, reduction)
                continue
            source, total = parts[0], targets[0]
            if len(parts) > 1 or plan.wire != source.dtype:
                source = total = self.fusion_buffer(parts, plan.wire)
                pack(parts, total)
            elif plan.before != _UNSCALED:
                total[...] = source
                source = total
            source.scale(*plan.before)
            calls.append(self._call("all_reduce", source, total, plan))
            launched.append((total, plan, targets))
        self._launch(calls)
        for total, plan, targets in launched:
            total.scale(*plan.after)
            if total is not targets[0]:
                unpack(total, targets)

    def reducescatter(
        self, source: Flat, out: Flat, counts: Sequence[int], reduction: Reduction
    ) -> None:
        plan = self._plan(source.dtype, reduction)
        if plan is None:
            super().reducescatter(source, out, counts, reduction)
            return
        total = out if plan.wire == out.dtype else self.device.empty(out.shape, plan.wire)
        if plan.wire != source.dtype or plan.before != _UNSCALED:
            original, source = source, self.device.empty(source.shape, plan.wire)
            source[...] = original
            source.scale(*plan.before)
        calls = []
        if len(set(counts)) == 1 and out.size:
            calls.append(self._call("reduce_scatter", source, total, plan))
        else:
            for root, part in enumerate(split(source, counts)):
                target = total if root == self.rank else part  # only the root's is written
                if part.size:
                    calls.append((*self._call("reduce", part, target, plan), root))
        self._launch(calls)
        total.scale(*plan.after)
        out[...] = total
