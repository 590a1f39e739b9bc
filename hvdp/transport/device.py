"""A GPU as a framework provides it (memory, a side stream, events, kernels), and arrays on it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from hvdp.transport.reduction import Array, DType, scale


class Event(Protocol):
    cuda_event: int
    """Its `CUevent`."""

    def synchronize(self) -> None:
        """Block the calling thread until the work before the event is done."""


class DeviceArray:
    """Contiguous device memory, with the part of NumPy's interface that the collectives use."""

    __slots__ = ("device", "dtype", "nbytes", "ndim", "owner", "pointer", "shape", "size")

    def __init__(
        self, device: Device, owner: Any, pointer: int, shape: tuple[int, ...], dtype: DType
    ) -> None:
        """`owner` is the framework's object that keeps the memory alive."""
        self.device, self.owner, self.pointer = device, owner, pointer
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.dtype, self.nbytes = dtype, self.size * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """A copy on the host, as the side stream will leave it."""
        with self.device.side():
            return np.asarray(to_host(self), dtype)

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        return DeviceArray(self.device, self.owner, self.pointer, shape, self.dtype)

    def ravel(self) -> DeviceArray:
        return self if self.ndim == 1 else self.reshape((self.size,))

    def view(self, dtype: Any) -> DeviceArray:
        """The same bytes as a flat array of `dtype`."""
        dtype = np.dtype(dtype)
        shape = (self.nbytes // dtype.itemsize,)
        return DeviceArray(self.device, self.owner, self.pointer, shape, dtype)

    def __getitem__(self, span: slice) -> DeviceArray:
        """Consecutive elements of a flat array."""
        start, stop, _ = span.indices(self.size)
        pointer = self.pointer + start * self.dtype.itemsize
        return DeviceArray(self.device, self.owner, pointer, (max(stop - start, 0),), self.dtype)

    def __setitem__(self, everything: Any, value: Any) -> None:
        """`array[...] = value` copies and casts any array, or fills with a number."""
        if not self.size:
            return
        if isinstance(value, DeviceArray):
            if (value.pointer, value.dtype) != (self.pointer, self.dtype):
                self.device.copy(value.ravel(), self.ravel())
        elif isinstance(value, np.ndarray):
            self.device.upload(np.ascontiguousarray(value, self.dtype).ravel(), self.ravel())
        elif value == 0:
            self.device.zero(self.view("uint8"))
        else:  # only a joined rank's Min, Max and Product
            self.device.upload(np.full(self.size, value, self.dtype), self.ravel())

    def scale(self, factor: float, divisor: int = 1) -> None:
        """Multiply a flat array by `factor / divisor` in place."""
        if factor != divisor and self.size:
            self.device.scale(self, factor, divisor)


class Device(ABC):
    """One GPU. Kernels take flat arrays that are not empty, and run inside `side()`."""

    name: str
    uuid: str
    stream: int
    """The side stream's `cudaStream_t`."""
    speaks_nccl = True
    computes = True
    """Whether it has `copy_parts`, and scales and casts without going through the host."""
    xp: Any = None
    """The framework's module, if `tensor` and `array` give access to its arithmetic."""

    @abstractmethod
    def side(self) -> AbstractContextManager[Any]:
        """Make this GPU and its side stream current on the calling thread."""

    def current_stream(self) -> int | None:
        """The thread's current `cudaStream_t`, if the framework tells."""
        return None

    @abstractmethod
    def record(self) -> Event:
        """An event after all that has been put on the thread's current stream."""

    @abstractmethod
    def wait(self, event: Event, arrays: Sequence[DeviceArray] = ()) -> None:
        """Order the current stream after `event`, and let it use `arrays` from the side stream."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """Memory that may be dropped as soon as its last use is on the side stream."""

    @abstractmethod
    def download(self, array: DeviceArray, out: Array) -> None:
        """Copy to the host, and return when that is done."""

    @abstractmethod
    def upload(self, source: Array, array: DeviceArray) -> None:
        """Copy from the host. `source` is free again when this returns."""

    @abstractmethod
    def copy(self, source: DeviceArray, out: DeviceArray) -> None:
        """Copy, casting if need be."""

    @abstractmethod
    def zero(self, data: DeviceArray) -> None:
        """Clear these bytes."""

    def copy_parts(self, parts: Sequence[DeviceArray], whole: DeviceArray, packs: bool) -> None:
        """Copy `parts`, which have one dtype, end to end into `whole`, or else back out of it."""
        raise NotImplementedError

    def scale(self, array: DeviceArray, factor: float, divisor: int = 1) -> None:
        """As `reduction.scale`. Here it goes through the host."""
        with on_host([array], [array]) as (_, (copy,)):
            scale(copy, factor, divisor)

    def tensor(self, array: DeviceArray) -> Any:
        """A writable tensor of `xp` on the array's memory."""
        raise NotImplementedError

    def array(self, tensor: Any) -> DeviceArray:
        """An array on the memory of one of the framework's contiguous tensors."""
        raise NotImplementedError


def to_host(array: DeviceArray) -> Array:
    out = np.empty(array.shape, array.dtype)
    if array.size:
        array.device.download(array.ravel(), out.ravel())
    return out


@contextmanager
def on_host(
    sources: Sequence[DeviceArray], outs: Sequence[DeviceArray]
) -> Iterator[tuple[list[Array], list[Array]]]:
    """Host copies of `sources`, and host arrays that are copied to `outs` afterwards."""
    copies = [to_host(source) for source in sources]
    same = {id(source): copy for source, copy in zip(sources, copies, strict=True)}
    results = [same[id(out)] if id(out) in same else np.empty(out.shape, out.dtype) for out in outs]
    yield copies, results
    for result, out in zip(results, outs, strict=True):
        if out.size:
            out.device.upload(result.ravel(), out.ravel())
