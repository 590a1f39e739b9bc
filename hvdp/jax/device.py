"""Calls the core on arrays that stay on the GPU, at once or from a traced function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import DeviceArray, DriverDevice, contiguous, dlpack, gpu_count
from hvdp.adapter.packs import Pack
from hvdp.gradients.functional import require_shape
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
    inputs = jax.block_until_ready(jax.device_put(list(inputs), place))
    values = function(*_arrays_on(gpu, inputs))
    # Nothing else holds these yet, so they may be written to. JAX might share a scalar zero.
    outs = jax.block_until_ready([jnp.zeros(value.shape or 1, value.dtype) for value in values])
    shaped = zip(_arrays_on(gpu, outs), values, strict=True)
    dlpack.copy_out(values, [out.reshape(value.shape) for out, value in shaped])
    dlpack.await_results()
    return [out.reshape(value.shape) for out, value in zip(outs, values, strict=True)]


def call_traced(
    function: Function, inputs: Sequence[jax.Array], shapes: Sequence[Any]
) -> list[jax.Array]:
    def callback(context: Any, outs: Sequence[Any], token: Any, *buffers: Any) -> None:
        gpu = dlpack.gpu_of(token.__dlpack__())
        if gpu is None:  # compiled for the CPU after all
            values = function(*map(contiguous, buffers))
            for value, out in zip(values, outs[1:], strict=True):
                np.asarray(out)[...] = value
            return
        # XLA has only queued the kernels that write the buffers, and reuses them in stream order.
        gpu.order(context.stream, gpu.stream)
        try:
            dlpack.copy_out(function(*_arrays_on(gpu, buffers)), _arrays_on(gpu, outs[1:]))
        finally:
            gpu.order(gpu.stream, context.stream)

    # A buffer callback has no place in the order of effects, so it goes between two that have.
    # JAX waits for its stream before each of those, so looking for aborted work costs no more.
    token = io_callback(lambda: np.int32(0), _TOKEN, ordered=True)
    token, *results = buffer_callback(callback, [_TOKEN, *shapes])(token, *inputs)
    io_callback(lambda _: dlpack.await_results(), None, token, ordered=True)
    return list(results)


@partial(jax.jit, static_argnums=0)
def concatenate(pack: Pack, gradients: Sequence[jax.Array]) -> jax.Array:
    """The tensor of a pack, from its gradients. Compiled, so that an eager call is one launch."""
    for spec, gradient in zip(pack.specs, gradients, strict=True):
        require_shape(spec, gradient.shape)
    return jnp.concatenate([gradient.ravel() for gradient in gradients]).astype(pack.wire_dtype)


@partial(jax.jit, static_argnums=0)
def split(pack: Pack, flat: jax.Array) -> dict[int, jax.Array]:
    """The gradients in a pack's tensor, by position."""
    parts = jnp.split(flat.astype(pack.dtype), np.cumsum(pack.sizes)[:-1])
    shaped = (part.reshape(spec.shape) for part, spec in zip(parts, pack.specs, strict=True))
    return dict(zip(pack.positions, shaped, strict=True))
