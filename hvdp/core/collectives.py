"""The collectives, as requests on contiguous arrays. Each takes a group of one or more arrays.

A group lies wholly on the host or wholly on the rank's GPU. In the second case the request must be
made under the stream that produced it, and `request.stream.wait()` comes before any use of a
result. The argument `device` names where host arrays came from, which ranks must agree on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from hvdp.core import adasum, devices, ops
from hvdp.core.arrays import GPU, Array, aligned_empty, dtype_name, flat
from hvdp.core.request import KINDS, Context, Key, Request, Signature, label
from hvdp.errors import HorovodInternalError, MismatchError
from hvdp.transport.base import Transport, even_counts
from hvdp.transport.device import DeviceArray, on_host
from hvdp.transport.reduction import (
    DType,
    Reduction,
    dtype_named,
    fold,
    identity,
    is_integral,
    scale,
)
from hvdp.transport.staged import StagedTransport, StreamOrder

_INLINE_BYTES = 32 << 10
"""Up to this many bytes from all ranks together travel inside the negotiation messages."""


Arrays = Sequence[Any]
"""Host arrays or `DeviceArray`s, which have the part of NumPy's interface that is used here."""

_dtype_and_shape = attrgetter("dtype", "shape")


def _layout(arrays: Arrays) -> tuple[Any, ...]:
    return tuple([(dtype_name(array.dtype), array.shape) for array in arrays])


def _row_layout(arrays: Arrays) -> tuple[Any, ...]:
    """A layout in which the first dimension is free."""
    return tuple(
        (dtype_name(array.dtype), ("any", *array.shape[1:]) if array.ndim else ())
        for array in arrays
    )


def _require_rows(request: Request, arrays: Arrays) -> None:
    if any(array.ndim == 0 for array in arrays):
        raise MismatchError(
            f"{label(request.key)!r} got a 0-d tensor, but {request.kind} works along the first "
            "dimension. Reshape it to (1,)."
        )


def _row_size(array: Array) -> int:
    return math.prod(array.shape[1:])


def _empty_like(array: Any, rows: int | None = None) -> Any:
    """An array on the same device, with the same shape or with so many of its rows."""
    empty = array.device.empty if isinstance(array, DeviceArray) else aligned_empty
    return empty(array.shape if rows is None else (rows, *array.shape[1:]), array.dtype)


def _place(arrays: Arrays, device: str) -> tuple[StreamOrder | None, str]:
    """A request's `stream`, and the device in its signature."""
    if arrays and isinstance(arrays[0], DeviceArray):
        return StreamOrder(arrays[0].device), GPU
    return (StreamOrder(None) if device == GPU else None), device


def gather_rows(transport: Transport, array: Array, rows: Sequence[int]) -> Array:
    """Join the ranks' arrays, which have `rows` rows each."""
    out = _empty_like(array, sum(rows))
    transport.allgather(flat(array), flat(out), [count * _row_size(array) for count in rows])
    return out


@lru_cache(maxsize=1024)
def _plan_allreduce(
    tensors: tuple[tuple[DType, tuple[int, ...]], ...],
    op: int,
    size: int,
    prescale: float,
    postscale: float,
    device: str,
) -> tuple[Signature, Reduction, float, int]:
    """The signature, the reduction, a factor for this rank's own values, and the bytes.

    A loop repeats its calls, and the negotiator is quicker with a signature that it has seen.
    """
    reduction, own_factor = ops.reduction(op, size, prescale, postscale), 1.0
    layout = tuple((dtype_name(dtype), shape) for dtype, shape in tensors)
    if op == ops.Adasum:
        if any(is_integral(dtype) for dtype, _ in tensors):
            raise ValueError("op=Adasum needs floating tensors; convert them first.")
    elif reduction.combine != "sum":
        if reduction.combine != "product" and any(dtype.kind == "c" for dtype, _ in tensors):
            raise ValueError("Complex numbers have no order; reduce their abs() instead.")
        # Each rank scales its own values, so that a joined rank's neutral one stays so.
        own_factor, reduction = prescale, reduction._replace(prescale=1.0)
    signature = (Allreduce.kind, layout, ops.OP_NAMES[op], prescale, postscale, device)
    nbytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in tensors)
    return signature, reduction, own_factor, nbytes


class Allreduce(Request):
    """Yields the list of outputs. An output may be its input."""

    kind = "allreduce"
    fields = ("tensors", "op", "prescale_factor", "postscale_factor", "device")
    joinable = True

    def __init__(
        self,
        comm: Context,
        arrays: Arrays,
        outs: Arrays | None = None,
        op: int = ops.Average,
        prescale: float = 1.0,
        postscale: float = 1.0,
        device: str = "cpu",
    ) -> None:
        if device == GPU or (arrays and type(arrays[0]) is DeviceArray):
            self.stream, device = _place(arrays, device)
        self.signature, self._reduction, self._own_factor, nbytes = _plan_allreduce(
            tuple(map(_dtype_and_shape, arrays)),
            op,
            comm.size,
            float(prescale),
            float(postscale),
            device,
        )
        self._arrays, self._outs = arrays, list(map(_empty_like, arrays)) if outs is None else outs
        if self.stream is not None:
            return  # it is never fused, since timing would decide how NCCL rounds the sums
        if self._own_factor != 1.0:
            arrays = self._arrays = [array.copy() for array in arrays]
            for array in arrays:
                scale(flat(array), self._own_factor)
        if nbytes * comm.size <= _INLINE_BYTES and op != ops.Adasum:
            self.metadata, self.fits_in_negotiation_message = (
                tuple(map(np.ndarray.tobytes, arrays)),
                True,
            )
        elif nbytes < comm.settings.bucket_bytes:
            self.fusion = self._reduction

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        if self.stream is not None and self._own_factor != 1.0:
            for array, out in zip(self._arrays, self._outs, strict=True):
                out[...] = array
                if out.size:
                    out.device.scale(flat(out), self._own_factor)
            self._arrays = self._outs
        if self.metadata is None:
            self._reduce(transport, [self], ordered=False)
        else:
            for index, out in enumerate(self._outs):
                parts = [np.frombuffer(sent[index], out.dtype) for sent in metadata if sent]
                fold(parts, out.ravel(), self._reduction)
        return self._outs

    @classmethod
    def run_fused(cls, transport: Transport, requests: Sequence[Allreduce]) -> list[Any]:
        # Timing decides what is fused, and must not decide how sums are rounded.
        cls._reduce(transport, requests, ordered=True)
        return [request._outs for request in requests]

    @staticmethod
    def _reduce(transport: Transport, requests: Sequence[Allreduce], ordered: bool) -> None:
        sources: Arrays = [flat(array) for request in requests for array in request._arrays]
        outs: Arrays = [flat(out) for request in requests for out in request._outs]
        reduction = requests[0]._reduction
        if reduction.combine != "adasum":
            transport.allreduce(sources, outs, reduction, ordered)
        elif isinstance(transport, StagedTransport):
            devices.note_adasum(requests[0].comm)
            with on_host(sources, outs) as copies:
                adasum.allreduce(transport.host, *copies, reduction)
        else:
            adasum.allreduce(transport, sources, outs, reduction)

    @classmethod
    def shadow(cls, comm: Context, key: Key, signature: Signature) -> Request:
        _, layout, op_name, prescale, postscale, device = signature
        gpu = comm.gpu.device if device == GPU else None
        op = getattr(ops, op_name)
        combine = ops.reduction(op, comm.size).combine
        empty = aligned_empty if gpu is None else gpu.empty
        with nullcontext() if gpu is None else gpu.side():
            arrays = [empty(shape, dtype_named(dtype)) for dtype, shape in layout]
            for array in arrays:
                array[...] = identity(combine, array.dtype)
        prescale = prescale if combine in ("sum", "adasum") else 1.0
        return cls(comm, arrays, arrays, op, prescale, postscale, device)


class Allgather(Request):
    """Yields the list of outputs. Afterwards `rows[i][r]` is rank r's share of output i."""

    kind = "allgather"
    fields = ("tensors", "device")

    def __init__(self, arrays: Arrays, device: str = "cpu") -> None:
        self.stream, device = _place(arrays, device)
        self.signature = (self.kind, _row_layout(arrays), device)
        self.metadata = tuple(len(array) if array.ndim else 0 for array in arrays)
        self.rows: list[tuple[int, ...]] = []
        self._arrays = arrays

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        _require_rows(self, self._arrays)
        self.rows = list(zip(*metadata, strict=True))
        if self.comm.observer:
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
    made = 0
    """How many this process has made."""

    def __init__(
        self,
        comm: Context,
        arrays: Arrays,
        outs: Arrays | None,
        root: int,
        device: str = "cpu",
        names: Sequence[str] | None = None,
    ) -> None:
        self.stream, device = _place(arrays, device)
        self._root = root_index(comm, root)
        Broadcast.made += 1
        layout = _layout(arrays)
        if names is not None:
            layout = tuple((*tensor, name) for tensor, name in zip(layout, names, strict=True))
        self.signature = (self.kind, layout, int(root), device)
        if outs is None:
            outs = list(map(_empty_like, arrays))
        self._arrays, self._outs = arrays, outs

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        is_root = transport.rank == self._root
        if is_root:
            for array, out in zip(self._arrays, self._outs, strict=True):
                if out is not array:
                    out[...] = array
        transport.broadcast_all([flat(out) for out in self._outs], self._root)
        return self._outs


def root_index(comm: Context, root: int) -> int:
    if root not in comm.ranks:
        raise ValueError(f"root_rank={root!r} is not one of the process set's ranks {comm.ranks}.")
    return comm.ranks.index(root)


class Alltoall(Request):
    """Yields `[output, received_splits]`. The splits are always on the host."""

    kind = "alltoall"
    fields = ("tensors", "device")

    def __init__(self, comm: Context, array: Any, splits: Any = None, device: str = "cpu") -> None:
        self.stream, device = _place([array], device)
        self.signature = (self.kind, _row_layout([array]), device)
        self.metadata = self._rows_to_send(len(array), splits, comm.size) if array.ndim else ()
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

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        array = self._array
        _require_rows(self, [array])
        received = [splits[transport.rank] for splits in metadata]
        out = _empty_like(array, sum(received))
        counts = [[rows * _row_size(array) for rows in splits] for splits in metadata]
        transport.alltoall(flat(array), flat(out), counts)
        return [out, np.array(received, np.int32)]


class Reducescatter(Request):
    """Yields the list of this rank's parts."""

    kind = "reducescatter"
    fields = Allreduce.fields

    def __init__(
        self,
        comm: Context,
        arrays: Arrays,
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
        self.stream, device = _place(arrays, device)
        prescale, postscale = float(prescale), float(postscale)
        self.signature = (self.kind, _layout(arrays), ops.OP_NAMES[op], prescale, postscale, device)
        self._arrays, self._reduction = arrays, ops.reduction(op, comm.size, prescale, postscale)

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        _require_rows(self, self._arrays)
        outs = []
        for array in self._arrays:
            rows = even_counts(len(array), transport.size)
            out = _empty_like(array, rows[transport.rank])
            counts = [count * _row_size(array) for count in rows]
            transport.reducescatter(flat(array), flat(out), counts, self._reduction)
            outs.append(out)
        return outs


class Gather(Request):
    """Yields every rank's small plain value, and None for a joined rank. Also the barrier."""

    kind, shown_as = "gather", "barrier"
    joinable = fits_in_negotiation_message = True
    signature = ("gather",)

    def __init__(self, value: Any = None) -> None:
        self.metadata = value

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        return list(metadata)

    @classmethod
    def shadow(cls, comm: Context, key: Key, signature: Signature) -> Request:
        return cls()


Shadow = Callable[[Context, Key, Signature], Request]


class Join(Request):
    """Yields the rank that joined last. The negotiator treats it specially."""

    kind = "join"
    signature = ("join",)

    def __init__(self, shadows: Mapping[str, Shadow]) -> None:
        """`shadows` serves the kinds of request whose shadow needs more than their signature."""
        self._shadows = shadows

    def shadow_for(self, key: Key, signature: Signature) -> Request:
        kind = signature[0]
        return self._shadows.get(kind, KINDS[kind].shadow)(self.comm, key, signature)

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        return metadata[0]
