"""A GPU for frameworks that lend their memory but not their kernels: TensorFlow and JAX.

Everything comes from the CUDA driver, which has copies but no arithmetic. The side stream is the
only current one, so the adapter must order it against the framework's.
"""

from __future__ import annotations

import ctypes
import math
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from hvdp.errors import HorovodInternalError
from hvdp.transport.device import Device, DeviceArray, DType, Event, to_host
from hvdp.transport.reduction import Array, converted

DLPACK_GPU = 2  # kDLCUDA

_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, c_void_p),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuStreamCreate": (c_void_p, c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
}
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
_ERROR_NOT_READY = 600
_STREAM_CAPTURE_MODE_RELAXED = 2
_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("dtype", c_uint),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


def gpu_address(capsule: Any) -> int | None:
    """Where the tensor in a DLPack capsule begins, or None if it is not on an NVIDIA GPU."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return tensor.data + tensor.byte_offset if tensor.device_type == DLPACK_GPU else None


@cache
def _driver() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    for name, arguments in _PROTOTYPES.items():
        getattr(library, name).argtypes = arguments
    return library


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_driver(), name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise HorovodInternalError(f"CUDA's {name} failed: {(text.value or b'?').decode()}.")


def _get(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function whose first argument receives the answer."""
    answer = kind()
    _call(name, byref(answer), *arguments)
    return answer.value


def gpu_count() -> int:
    """How many NVIDIA GPUs this process may use."""
    try:
        _call("cuInit", 0)
        return int(_get(c_int, "cuDeviceGetCount"))
    except (OSError, AttributeError, HorovodInternalError):
        return 0


def ignore_captures() -> None:
    """Let this thread query events while another captures a CUDA graph, which that would break."""
    _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_STREAM_CAPTURE_MODE_RELAXED)))


def ordinal_of(address: int) -> int:
    """The driver's number for the GPU that has this memory. A framework may have its own."""
    return int(_get(c_int, "cuPointerGetAttribute", _POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))


def has_passed(event: Event) -> bool:
    """Unlike PyTorch's own query, this does not hold the GIL while the driver is busy."""
    status = _driver().cuEventQuery(event.cuda_event)
    if status != _ERROR_NOT_READY:
        _check("cuEventQuery", status)
    return not status


class _Event:
    def __init__(self, gpu: Device, handle: int) -> None:
        self.gpu, self.cuda_event = gpu, handle

    def synchronize(self) -> None:
        with self.gpu.side():
            _call("cuEventSynchronize", self.cuda_event)


class _Block:
    """Owns an allocation."""


class DriverDevice(Device):
    computes = False

    def __init__(self, ordinal: int) -> None:
        _call("cuInit", 0)
        self.ordinal = ordinal
        handle = _get(c_int, "cuDeviceGet", ordinal)
        name = _get(ctypes.c_char * 256, "cuDeviceGetName", 256, handle)
        self.name = f"cuda:{ordinal} ({name.decode()})"
        identifier = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid_v2", identifier, handle)
        self.uuid = str(uuid.UUID(bytes=identifier.raw))
        self._context = _get(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self._spare: dict[int, list[int]] = {}
        self._spare_events: list[int] = []
        with self.side():
            self.stream = _get(c_void_p, "cuStreamCreate", _STREAM_NON_BLOCKING)

    @contextmanager
    def side(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _get(c_void_p, "cuCtxPopCurrent_v2")

    def record(self) -> Event:
        return self._record_on(self.stream)

    def _record_on(self, stream: int) -> _Event:
        with self.side():
            try:
                handle = self._spare_events.pop()
            except IndexError:
                handle = _get(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING)
            _call("cuEventRecord", handle, stream)
        # Recording an event again does not change what a stream already waits for.
        event = _Event(self, handle)
        weakref.finalize(event, self._spare_events.append, handle)
        return event

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what the stream `first` has been given so far."""
        event = self._record_on(first)
        with self.side():
            _call("cuStreamWaitEvent", then, event.cuda_event, 0)

    def wait(self, event: Event, arrays: Sequence[DeviceArray] = ()) -> None:
        pass

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """Memory is reused and never freed, since freeing waits for the whole GPU."""
        nbytes = max(math.prod(shape) * dtype.itemsize, 256)
        step = 1 << nbytes.bit_length() - 3
        nbytes = -(-nbytes // step) * step
        spare = self._spare.setdefault(nbytes, [])
        try:
            address = spare.pop()
        except IndexError:
            address = self._allocate(nbytes)
        block = _Block()
        weakref.finalize(block, spare.append, address)
        return DeviceArray(self, block, address, shape, dtype)

    def _allocate(self, nbytes: int) -> int:
        try:
            with self.side():
                return int(_get(c_uint64, "cuMemAlloc_v2", nbytes))
        except HorovodInternalError as error:
            raise HorovodInternalError(
                f"{error} hvdp needs room on {self.name} for one copy of the gradients, beside "
                "the framework's pool. Set TF_FORCE_GPU_ALLOW_GROWTH=true for TensorFlow, or a "
                "lower XLA_PYTHON_CLIENT_MEM_FRACTION for JAX."
            ) from None

    def download(self, array: DeviceArray, out: Array) -> None:
        _call("cuMemcpyAsync", out.ctypes.data, array.pointer, array.nbytes, self.stream)
        _call("cuStreamSynchronize", self.stream)

    def upload(self, source: Array, array: DeviceArray) -> None:
        _call("cuMemcpyAsync", array.pointer, source.ctypes.data, array.nbytes, self.stream)
        _call("cuStreamSynchronize", self.stream)

    def copy(self, source: DeviceArray, out: DeviceArray) -> None:
        if source.dtype == out.dtype:
            _call("cuMemcpyAsync", out.pointer, source.pointer, source.nbytes, self.stream)
        else:
            self.upload(converted(to_host(source), out.dtype), out)

    def zero(self, data: DeviceArray) -> None:
        _call("cuMemsetD8Async", data.pointer, 0, data.nbytes, self.stream)


driver_device = cache(DriverDevice)
