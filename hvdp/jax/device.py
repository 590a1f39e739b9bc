"""Calls the core on XLA's own buffers, on the CPU or on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import Array, DeviceArray, DriverDevice, contiguous, dlpack, gpu_count
from hvdp.adapter.packs import Pack
from hvdp.jax.compat import buffer_callback, io_callback

PLATFORM = "gpu"
TOKEN = jax.ShapeDtypeStruct((), np.int32)

View = Callable[[Sequence[Any]], list[Any]]
"""Turns JAX's arrays or XLA's buffers into the core's arrays, without a copy."""
Function = Callable[[Sequence[Any], View], Sequence[Any]]


def available() -> bool:
    """Whether to use the GPU path. It ignores where an array lies, so that all ranks agree."""
    return jax.default_backend() == PLATFORM and gpu_count() > 0


def on_host(arrays: Sequence[Any]) -> list[Array]:
    return list(map(contiguous, arrays))


def _arrays_on(gpu: DriverDevice, arrays: Sequence[Any]) -> list[DeviceArray]:
    return dlpack.from_dlpack(gpu, [(a.__dlpack__(), a.shape, a.dtype) for a in arrays])


def call_now(function: Function, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    sample = jnp.zeros(1)
    (place,) = sample.devices()
    gpu = dlpack.gpu_of(sample.__dlpack__())
    if gpu is None:  # the default device is a CPU
        return list(jax.device_put(on_host(function(inputs, on_host))))
    inputs = jax.block_until_ready(jax.device_put(list(inputs), place))
    values = function(inputs, partial(_arrays_on, gpu))
    # Nothing else holds these yet, so they may be written to. JAX might share a scalar zero.
    outs = jax.block_until_ready([jnp.zeros(value.shape or 1, value.dtype) for value in values])
    shaped = zip(_arrays_on(gpu, outs), values, strict=True)
    dlpack.copy_out(values, [out.reshape(value.shape) for out, value in shaped])
    dlpack.await_results()
    return [out.reshape(value.shape) for out, value in zip(outs, values, strict=True)]


def _awaited(token: Array) -> Array:
    dlpack.await_results()
    return token


def call_traced(
    function: Function,
    inputs: Sequence[jax.Array],
    shapes: Sequence[jax.ShapeDtypeStruct],
    on_gpu: bool,
    in_place: int,
) -> list[jax.Array]:
    """The last input and result are tokens. The first `in_place` results replace their inputs."""

    def callback(context: Any, outs: Sequence[Any], *buffers: Any) -> None:
        gpu = dlpack.gpu_of(buffers[-1].__dlpack__()) if on_gpu else None
        if gpu is None:
            targets = list(map(np.asarray, outs[:-1]))
            values = function([*targets[:in_place], *buffers[in_place:-1]], on_host)
            for value, target in zip(values, targets, strict=True):
                if value is not target:
                    dlpack.require_compiled_shape(value, target)
                    target[...] = value
            return
        # XLA has only queued the kernels that write the buffers, and reuses them in stream order.
        gpu.order(context.stream, gpu.stream)
        try:
            view = partial(_arrays_on, gpu)
            dlpack.copy_out(function(buffers[:-1], view), view(outs[:-1]))
        finally:
            gpu.order(gpu.stream, context.stream)

    aliases = {at: at for at in range(in_place)}
    call = buffer_callback(callback, shapes, has_side_effect=True, input_output_aliases=aliases)
    *results, token = call(*inputs)
    if on_gpu:  # JAX waits for its stream before this, so looking for aborted work costs no more
        token = io_callback(_awaited, TOKEN, token)
    return [*results, token]


@partial(jax.jit, static_argnums=0)
def concatenate(pack: Pack, gradients: Sequence[jax.Array]) -> jax.Array:
    """The tensor of a pack, from its gradients. Compiled, so that an eager call is one launch."""
    return jnp.concatenate([gradient.ravel() for gradient in gradients]).astype(pack.wire_dtype)


@partial(jax.jit, static_argnums=0)
def split(pack: Pack, flat: jax.Array) -> dict[int, jax.Array]:
    """The gradients in a pack's tensor, by position."""
    parts = jnp.split(flat.astype(pack.dtype), np.cumsum(pack.sizes)[:-1])
    shaped = (part.reshape(spec.shape) for part, spec in zip(parts, pack.specs, strict=True))
    return dict(zip(pack.positions, shaped, strict=True))
