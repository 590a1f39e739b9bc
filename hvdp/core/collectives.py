"""The collectives, as requests on contiguous arrays. Each takes a group of one or more arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdp.core import adasum, ops
from hvdp.core.arrays import GPU, Array, aligned_empty, dtype_name, flat
from hvdp.core.request import Key, Request, Signature, label
from hvdp.errors import HorovodInternalError, MismatchError
from hvdp.transport.base import Transport, as_bytes, even_counts, split
from hvdp.transport.reduction import fold, identity, is_integral, scale

if TYPE_CHECKING:
    from hvdp.core.lane import Lane

_INLINE_BYTES = 32 << 10
"""Up to this many bytes from all ranks together travel inside the negotiation messages."""


def _layout(arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple([(dtype_name(array.dtype), array.shape) for array in arrays])


def _row_layout(arrays: Sequence[Array]) -> tuple[Any, ...]:
    """A layout in which the first dimension is free."""
    return tuple(
        (dtype_name(array.dtype), ("any", *array.shape[1:]) if array.ndim else ())
        for array in arrays
    )


def _require_rows(request: Request, arrays: Sequence[Array]) -> None:
    if any(array.ndim == 0 for array in arrays):
        raise MismatchError(
            f"{label(request.key)!r} got a 0-d tensor, but {request.kind} works along the first "
            "dimension. Reshape it to (1,)."
        )


def _row_size(array: Array) -> int:
    return math.prod(array.shape[1:])


def _empty_like(array: Any, rows: int) -> Array:
    """An array with `rows` such rows, on the same device."""
    empty = aligned_empty if isinstance(array, np.ndarray) else array.device.empty
    return empty((rows, *array.shape[1:]), array.dtype)


def gather_rows(transport: Transport, array: Array, rows: Sequence[int]) -> Array:
    """Join the ranks' arrays, which have `rows` rows each."""
    out = _empty_like(array, sum(rows))
    transport.allgather(flat(array), flat(out), [count * _row_size(array) for count in rows])
    return out


class Allreduce(Request):
    """Yields the list of outputs. An output may be its input."""

    kind = "allreduce"
    fields = ("tensors", "op", "prescale_factor", "postscale_factor", "device")
    joinable = True

    def __init__(
        self,
        lane: Lane,
        arrays: Sequence[Array],
        outs: Sequence[Array] | None = None,
        op: int = ops.Average,
        prescale: float = 1.0,
        postscale: float = 1.0,
        device: str = "cpu",
    ) -> None:
        prescale, postscale = float(prescale), float(postscale)
        how = ops.reduction(op, lane.size, prescale, postscale)
        layout = _layout(arrays)
        self.signature = (self.kind, layout, ops.OP_NAMES[op], prescale, postscale, device)
        if outs is None:
            outs = [aligned_empty(array.shape, array.dtype) for array in arrays]
        if op == ops.Adasum:
            if any(is_integral(array.dtype) for array in arrays):
                raise ValueError("op=Adasum needs floating tensors; convert them first.")
        elif how.combine != "sum":
            if how.combine != "product" and any(array.dtype.kind == "c" for array in arrays):
                raise ValueError("Complex numbers have no order; reduce their abs() instead.")
            if prescale != 1.0:
                # Scaled here, so that the neutral value from a joined rank is not.
                arrays = self._prescaled(arrays, prescale)
                how = how._replace(prescale=1.0)
        self._arrays, self._outs, self._how = arrays, outs, how
        nbytes = sum([array.nbytes for array in arrays])
        if nbytes * lane.size <= _INLINE_BYTES and op != ops.Adasum and device != GPU:
            self.note = tuple([array.tobytes() for array in arrays])
        elif nbytes < lane.engine.settings.bucket_bytes:
            self.fusion = how

    def _prescaled(self, arrays: Sequence[Array], factor: float) -> Sequence[Array]:
        copies = [array.copy() for array in arrays]
        for copy in copies:
            scale(flat(copy), factor)
        return copies

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        if self.note is None:
            self._reduce(transport, [self], ordered=False)
        else:
            for index, out in enumerate(self._outs):
                parts = [np.frombuffer(note[index], out.dtype) for note in notes if note]
                fold(parts, flat(out), self._how)
        return self._outs

    @classmethod
    def run_fused(cls, transport: Transport, requests: Sequence[Allreduce]) -> list[Any]:
        # Timing decides what is fused, and must not decide how sums are rounded.
        cls._reduce(transport, requests, ordered=True)
        return [request._outs for request in requests]

    @staticmethod
    def _reduce(transport: Transport, requests: Sequence[Allreduce], ordered: bool) -> None:
        sources = [flat(array) for request in requests for array in request._arrays]
        outs = [flat(out) for request in requests for out in request._outs]
        how = requests[0]._how
        if how.combine == "adasum":
            adasum.allreduce(transport, sources, outs, how)
        else:
            transport.allreduce(sources, outs, how, ordered)

    @classmethod
    def stand_in(cls, lane: Lane, key: Key, signature: Signature) -> Request:
        _, layout, op_name, prescale, postscale, device = signature
        if device == GPU:
            from hvdp.core.device_requests import DeviceAllreduce  # which imports this module

            return DeviceAllreduce.stand_in(lane, key, signature)
        op = getattr(ops, op_name)
        arrays = [np.zeros(shape, dtype) for dtype, shape in layout]
        request = cls(lane, arrays, arrays, op, prescale, postscale, device)
        for array in request._arrays:
            array[...] = identity(request._how.combine, array.dtype)
        return request


class Allgather(Request):
    """Yields the list of outputs. Afterwards `rows[i][r]` is rank r's share of output i."""

    kind = "allgather"
    fields = ("tensors", "device")

    def __init__(self, arrays: Sequence[Array], device: str = "cpu") -> None:
        self.signature = (self.kind, _row_layout(arrays), device)
        self.note = tuple(len(array) if array.ndim else 0 for array in arrays)
        self.rows: list[tuple[int, ...]] = []
        self._arrays = arrays

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        _require_rows(self, self._arrays)
        self.rows = list(zip(*notes, strict=True))
        if self.lane.engine.tracer:
            pairs = zip(self._arrays, self.rows, strict=True)
            self.nbytes = sum(sum(rows) * _row_size(a) * a.dtype.itemsize for a, rows in pairs)
        return [
            gather_rows(transport, array, rows)
            for array, rows in zip(self._arrays, self.rows, strict=True)
        ]


class Broadcast(Request):
    """Yields the list of outputs. An output may be its input. `root` is a global rank."""

    kind = "broadcast"
    fields = ("tensors", "root rank", "device")

    def __init__(
        self,
        lane: Lane,
        arrays: Sequence[Array],
        outs: Sequence[Array] | None,
        root: int,
        device: str = "cpu",
        names: Sequence[str] | None = None,
    ) -> None:
        self._root = root_index(lane, root)
        layout = _layout(arrays)
        if names is not None:
            layout = tuple((*tensor, name) for tensor, name in zip(layout, names, strict=True))
        self.signature = (self.kind, layout, int(root), device)
        if outs is None:
            outs = [aligned_empty(array.shape, array.dtype) for array in arrays]
        self._arrays, self._outs = arrays, outs

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        is_root = transport.rank == self._root
        if is_root:
            for array, out in zip(self._arrays, self._outs, strict=True):
                if out is not array:
                    out[...] = array
        data = [as_bytes(flat(out)) for out in self._outs]
        for run in transport.packs(data):
            parts = [data[index] for index in run]
            if len(parts) == 1:
                transport.broadcast(parts[0], self._root)
                continue
            pack = np.concatenate(parts)
            transport.broadcast(pack, self._root)
            if not is_root:
                for part, piece in zip(parts, split(pack, list(map(len, parts))), strict=True):
                    part[...] = piece
        return self._outs


def root_index(lane: Lane, root: int) -> int:
    if root not in lane.ranks:
        raise ValueError(f"root_rank={root!r} is not one of the process set's ranks {lane.ranks}.")
    return lane.ranks.index(root)


class Alltoall(Request):
    """Yields `[output, received_splits]`."""

    kind = "alltoall"
    fields = ("tensors", "device")

    def __init__(self, lane: Lane, array: Array, splits: Any = None, device: str = "cpu") -> None:
        self.signature = (self.kind, _row_layout([array]), device)
        self.note = self._rows_to_send(len(array), splits, lane.size) if array.ndim else ()
        self._array = array

    @staticmethod
    def _rows_to_send(rows: int, splits: Any, size: int) -> tuple[int, ...]:
        if splits is None:
            if rows % size:
                raise ValueError(
                    f"alltoall cannot divide {rows} rows evenly among {size} ranks. Pass `splits`."
                )
            return (rows // size,) * size
        splits = np.asarray(splits)
        if splits.shape != (size,) or splits.dtype.kind not in "iu":
            raise ValueError(
                f"`splits` must hold {size} integers, one for each rank, but has shape "
                f"{splits.shape} and dtype {splits.dtype}."
            )
        if splits.min() < 0 or splits.sum() > rows:
            raise ValueError(
                f"`splits` must not be negative or add up to more than the tensor's {rows} rows, "
                f"but is {splits.tolist()}."
            )
        return tuple(splits.tolist())

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        array = self._array
        _require_rows(self, [array])
        received = [note[transport.rank] for note in notes]
        out = _empty_like(array, sum(received))
        counts = [[rows * _row_size(array) for rows in note] for note in notes]
        transport.alltoall(flat(array), flat(out), counts)
        return [out, np.array(received, np.int32)]


class Reducescatter(Request):
    """Yields the list of this rank's parts."""

    kind = "reducescatter"
    fields = Allreduce.fields

    def __init__(
        self,
        lane: Lane,
        arrays: Sequence[Array],
        op: int = ops.Average,
        prescale: float = 1.0,
        postscale: float = 1.0,
        device: str = "cpu",
    ) -> None:
        if op not in (ops.Average, ops.Sum):
            raise HorovodInternalError(
                f"reducescatter takes op=Average or op=Sum, not {ops.OP_NAMES.get(op, op)}. "
                "Use allreduce and take a slice."
            )
        prescale, postscale = float(prescale), float(postscale)
        self.signature = (self.kind, _layout(arrays), ops.OP_NAMES[op], prescale, postscale, device)
        self._arrays, self._how = arrays, ops.reduction(op, lane.size, prescale, postscale)

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        _require_rows(self, self._arrays)
        outs = []
        for array in self._arrays:
            rows = even_counts(len(array), transport.size)
            out = _empty_like(array, rows[transport.rank])
            counts = [count * _row_size(array) for count in rows]
            transport.reducescatter(flat(array), flat(out), counts, self._how)
            outs.append(out)
        return outs


class Gather(Request):
    """Yields every rank's small plain value, and None for a joined rank. Also the barrier."""

    kind = "gather"
    joinable = True
    signature = ("gather",)

    def __init__(self, value: Any = None) -> None:
        self.note = value

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        return notes

    @classmethod
    def stand_in(cls, lane: Lane, key: Key, signature: Signature) -> Request:
        return cls()


class Join(Request):
    """Yields the rank that joined last. The negotiator treats it specially."""

    kind = "join"
    signature = ("join",)

    def __init__(self, on_complete: Callable[[], None]) -> None:
        self._on_complete = on_complete

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        self._on_complete()
        return notes[0]
