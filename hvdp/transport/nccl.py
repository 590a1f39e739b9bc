"""Collectives on device arrays through NCCL. Calls return once they are on the side stream."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvdp.errors import PeerError
from hvdp.transport.base import Transport
from hvdp.transport.device import Device, DeviceArray, DType, Event, pieces
from hvdp.transport.nccl_communicator import Call, NcclComm, bindings
from hvdp.transport.reduction import Reduction, accumulator, is_integral
from hvdp.transport.staged import Flat, StagedTransport

_NATIVE = ("Int8", "Uint8", "Int32", "Uint32", "Int64", "Uint64")
_NATIVE_FLOATS = ("Float16", "Bfloat16", "Float32", "Float64")
_OPS = {"sum": "Sum", "product": "Prod", "min": "Min", "max": "Max", "average": "Avg"}
_PAIRS = {np.dtype(np.complex64): np.dtype(np.float32), np.dtype(np.complex128): np.dtype(float)}


class NcclTransport(StagedTransport):
    pack_below = 1 << 20
    pack_bytes = 64 << 20

    def __init__(
        self, host: Transport, device: Device, on_error: Callable[[BaseException], None]
    ) -> None:
        super().__init__(host, device)
        self.name = "NCCL"
        nccl = bindings()
        self._types = {
            np.dtype(name.lower()): nccl.DataType[name] for name in _NATIVE + _NATIVE_FLOATS
        }
        self._byte = nccl.DataType.Uint8
        self._ops = {combine: nccl.RedOp[name] for combine, name in _OPS.items()}
        self._comm = NcclComm(device, host._still_waiting, on_error)
        self.last_launch = -math.inf
        """When NCCL was last given work, by `time.perf_counter`."""

    def open(self) -> None:
        """All ranks call, inside `device.side()`."""
        unique_id = self.host.exchange(b"" if self.rank else self._comm.new_id())[0]
        self._comm.open(unique_id, self.rank, self.size)

    def finish(self, keep: Any) -> Event:
        return self._comm.finish(keep)

    def check(self) -> None:
        if self._comm.lost is not None:
            raise PeerError(self._comm.lost)

    def abort(self, reason: str) -> None:
        self._comm.stop(reason)

    def close(self) -> None:
        self._comm.close()
        super().close()

    def _launch(self, calls: Sequence[Call]) -> None:
        if calls:
            self.last_launch = time.perf_counter()
        self._comm.launch(calls)

    def _spread(self, source: DeviceArray, out: DeviceArray, root: int) -> list[Call]:
        call = ("broadcast", source.pointer, out.pointer, out.nbytes, self._byte, root)
        return [call] if out.size else []

    def broadcast(self, array: Flat, root: int) -> None:
        self._launch(self._spread(array, array, root))

    def allgather(self, source: Flat, out: Flat, counts: Sequence[int]) -> None:
        calls: list[Call] = []
        if len(set(counts)) == 1 and out.size:
            calls.append(("all_gather", source.pointer, out.pointer, source.nbytes, self._byte))
        else:
            for root, part in enumerate(pieces(out, counts)):
                calls += self._spread(source if root == self.rank else part, part, root)
        self._launch(calls)

    def alltoall(self, source: Flat, out: Flat, counts: Sequence[Sequence[int]]) -> None:
        sent = pieces(source, counts[self.rank])
        received = pieces(out, [row[self.rank] for row in counts])
        received[self.rank][...] = sent[self.rank]
        self._launch(
            [
                (name, part.pointer, part.nbytes, self._byte, peer)
                for peer in range(self.size)
                for name, part in (("send", sent[peer]), ("recv", received[peer]))
                if part.size and peer != self.rank
            ]
        )

    def _wire(self, dtype: DType, reduction: Reduction) -> DType | None:
        """The dtype in which NCCL reduces `dtype`, or None if it cannot."""
        if "complex" in dtype.name:
            return dtype if dtype in _PAIRS and reduction.combine == "sum" else None
        scaled = reduction.prescale != 1.0 or reduction.postscale != reduction.divisor
        if dtype in self._types and not (scaled and is_integral(dtype)):
            return dtype
        return accumulator(dtype)

    def _plan(self, wire: DType, reduction: Reduction) -> Reduction:
        """Leaves an average of floats to NCCL where the device could only divide on the host."""
        plain = reduction.combine == "sum" and math.isclose(
            reduction.prescale * reduction.postscale, 1
        )
        if self.device.computes or is_integral(wire) or not plain:
            return reduction
        return {1: Reduction(), self.size: Reduction("average")}.get(reduction.divisor, reduction)

    def _reduction(
        self, name: str, source: DeviceArray, out: DeviceArray, count: int, reduction: Reduction
    ) -> Call:
        dtype = _PAIRS.get(source.dtype, source.dtype)
        count *= source.itemsize // dtype.itemsize
        return (
            name,
            source.pointer,
            out.pointer,
            count,
            self._types[dtype],
            self._ops[reduction.combine],
        )

    def _scale_before(self, array: DeviceArray, reduction: Reduction) -> None:
        self._scale(
            array,
            reduction.prescale,
            reduction.divisor if _divides_first(array.dtype, reduction) else 1,
        )

    def _scale_after(self, array: DeviceArray, reduction: Reduction) -> None:
        self._scale(
            array,
            reduction.postscale,
            1 if _divides_first(array.dtype, reduction) else reduction.divisor,
        )

    def allreduce(
        self,
        sources: Sequence[Flat],
        outs: Sequence[Flat],
        reduction: Reduction,
        ordered: bool = False,
    ) -> None:
        """NCCL chooses the order of a sum by the size of the call, whatever `ordered` says."""
        calls, totals = [], []
        for run in self.packs(sources):
            parts, targets = [sources[index] for index in run], [outs[index] for index in run]
            wire = self._wire(parts[0].dtype, reduction)
            if wire is None:
                super().allreduce(parts, targets, reduction)
                continue
            source, total, plan = parts[0], targets[0], self._plan(wire, reduction)
            if len(run) > 1 or wire != source.dtype:
                source = total = self.device.empty((sum(map(len, parts)),), wire)
                self.device.pack(parts, total)
            elif plan.prescale != 1.0 or _divides_first(wire, plan):
                total[...] = source
                source = total
            self._scale_before(source, plan)
            calls.append(self._reduction("all_reduce", source, total, len(total), plan))
            totals.append((total, targets, plan))
        self._launch(calls)
        for total, targets, plan in totals:
            self._scale_after(total, plan)
            if total is not targets[0]:
                self.device.unpack(total, targets)

    def reducescatter(
        self, source: Flat, out: Flat, counts: Sequence[int], reduction: Reduction
    ) -> None:
        wire = self._wire(source.dtype, reduction)
        if wire is None:
            super().reducescatter(source, out, counts, reduction)
            return
        reduction = self._plan(wire, reduction)
        total = out if wire == out.dtype else self.device.empty(out.shape, wire)
        if wire != source.dtype or reduction.prescale != 1.0 or _divides_first(wire, reduction):
            original, source = source, self.device.empty(source.shape, wire)
            source[...] = original
            self._scale_before(source, reduction)
        calls = []
        if len(set(counts)) == 1 and out.size:
            calls.append(self._reduction("reduce_scatter", source, total, len(total), reduction))
        else:
            for root, part in enumerate(pieces(source, counts)):
                target = total if root == self.rank else part  # only the root's is written
                if part.size:
                    calls.append(
                        (*self._reduction("reduce", part, target, len(part), reduction), root)
                    )
        self._launch(calls)
        self._scale_after(total, reduction)
        out[...] = total


def _divides_first(dtype: DType, reduction: Reduction) -> bool:
    """A float16 sum would overflow where its average does not. A prescale is the user's cure."""
    return dtype == np.float16 and reduction.divisor > 1 and reduction.prescale == 1.0
