"""How the core reads and writes the GPU tensors of TensorFlow and JAX, through DLPack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hvdp.core import devices, runtime
from hvdp.transport import cuda
from hvdp.transport.device import DeviceArray

NARROW_FLOATS = ("float16", "bfloat16")
WIDE_FLOATS = ("float32", "float64")


def stay_on_gpu(dtypes: Iterable[str]) -> bool:
    """Whether tensors of these dtypes should travel together on the GPU.

    Floats do, along with any int64 indices. Other types are rarely large, and TensorFlow keeps
    int32 on the host even when it says otherwise.
    """
    names = set(dtypes) - {"int64"}
    return bool(names) and names <= {*NARROW_FLOATS, *WIDE_FLOATS}


def gpu_of(capsule: Any) -> cuda.DriverDevice | None:
    """Claims the GPU of a tensor that is not empty. None if that is on no NVIDIA GPU."""
    address = cuda.gpu_address(capsule)
    if address is None:
        return None
    gpu = cuda.driver_device(cuda.ordinal_of(address))
    first = runtime.engine().gpu.claim(gpu)
    if first is not gpu:
        raise ValueError(
            f"This tensor is on {gpu.name}, but the rank has been sending from {first.name}, "
            "perhaps with another framework. Show each rank one GPU, chosen by hvd.local_rank()."
        )
    return gpu


def from_dlpack(
    gpu: cuda.DriverDevice, tensors: Iterable[tuple[Any, Any, Any]]
) -> list[DeviceArray]:
    """Arrays on tensors, each given as DLPack capsule, shape and dtype. It waits for nothing."""
    arrays = []
    for capsule, shape, dtype in tensors:
        address = cuda.gpu_address(capsule)
        if address is None:
            raise ValueError(f"A tensor for {gpu.name} lies on the host. Move it to the GPU.")
        arrays.append(DeviceArray(gpu, capsule, address, tuple(shape), np.dtype(dtype)))
    return arrays


def copy_out(values: Sequence[Any], outs: Sequence[DeviceArray]) -> None:
    """Queue copies of results, which may be on the host, into arrays from `from_dlpack`."""
    if outs:
        gpu = outs[0].device
        with gpu.side():
            for value, out in zip(values, outs, strict=True):
                require_compiled_shape(value, out)
                out[...] = value


def require_compiled_shape(value: Any, out: Any) -> None:
    if value.shape != out.shape:
        raise ValueError(
            f"A result has shape {value.shape}, but its function was compiled for {out.shape}. "
            "Compile it again after the number of ranks has changed."
        )


def await_results() -> None:
    """Wait for the side stream. Raises if its work was aborted, which leaves undefined values."""
    if engine := runtime.current():
        devices.synchronize(engine.gpu, list(engine.communicators.values()))
