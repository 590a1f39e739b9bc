"""Calls the core on arrays that stay on the GPU, at once or from a traced function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import DeviceArray, DriverDevice, contiguous, dlpack, gpu_count
from hvdp.jax.compat import buffer_callback, io_callback

PLATFORM = "gpu"
_TOKEN = jax.ShapeDtypeStruct((), np.int32)

Function = Callable[..., Sequence[Any]]


def available() -> bool:
    """Whether to use the GPU path. It ignores where an array lies, so that all ranks agree."""
    return buffer_callback is not None and jax.default_backend() == PLATFORM and gpu_count() > 0


def _arrays_on(gpu: DriverDevice, arrays: Sequence[Any]) -> list[DeviceArray]:
    return dlpack.from_dlpack(gpu, [(a.__dlpack__(), a.shape, a.dtype) for a in arrays])


def call_now(function: Function, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    sample = jnp.zeros(1)
    (place,) = sample.devices()
    gpu = dlpack.gpu_of(sample.__dlpack__())
    if gpu is None:  # the default device is a CPU
        return list(jax.device_put(list(map(contiguous, function(*map(contiguous, inputs))))))
    values = function(*_arrays_on(gpu, jax.block_until_ready(jax.device_put(list(inputs), place))))
    # Nothing else holds these yet, so they may be written to. JAX might share a scalar zero.
    outs = jax.block_until_ready([jnp.zeros(value.shape or 1, value.dtype) for value in values])
    shaped = zip(_arrays_on(gpu, outs), values, strict=True)
    dlpack.copy_out(values, [out.reshape(value.shape) for out, value in shaped])
    return [out.reshape(value.shape) for out, value in zip(outs, values, strict=True)]


def call_traced(
    function: Function, inputs: Sequence[jax.Array], shapes: Sequence[Any]
) -> list[jax.Array]:
    def callback(_: Any, outs: Sequence[Any], token: Any, *buffers: Any) -> None:
        gpu = dlpack.gpu_of(token.__dlpack__())
        if gpu is None:  # compiled for the CPU after all
            values = function(*map(contiguous, buffers))
            for value, out in zip(values, outs[1:], strict=True):
                np.asarray(out)[...] = value
        else:
            dlpack.copy_out(function(*_arrays_on(gpu, buffers)), _arrays_on(gpu, outs[1:]))

    # A buffer callback has no place in the order of effects, so it goes between two that have.
    token = io_callback(lambda: np.int32(0), _TOKEN, ordered=True)
    token, *results = buffer_callback(callback, [_TOKEN, *shapes])(token, *inputs)
    io_callback(lambda _: None, None, token, ordered=True)
    return list(results)
