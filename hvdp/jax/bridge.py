"""The one place where JAX's arrays cross to the core, at once or from a traced function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from hvdp.compression.catalogue import make_reducer
from hvdp.core import lending
from hvdp.core.arrays import Array, contiguous
from hvdp.core.reducer import Reducer
from hvdp.jax import device

Shape: TypeAlias = jax.ShapeDtypeStruct


def is_traced(values: Sequence[Any]) -> bool:
    """Under `jit` even an operation on constants is traced, and a collective must be too."""
    return any(isinstance(value, jax.core.Tracer) for value in (*values, jnp.logical_not(True)))


def shape_of(array: jax.Array) -> Shape:
    return Shape(array.shape, array.dtype)


def settle() -> None:
    """Wait for compiled functions that are still running, so that calls keep their order."""
    jax.effects_barrier()


def host_call(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[jax.Array],
    shapes: Callable[[], Sequence[Shape]],
    on_gpu: bool | None = None,
) -> list[jax.Array]:
    """`function` on the inputs' arrays, in program order. `shapes` is asked only when tracing.

    The arrays are `DeviceArray`s if `on_gpu`, which by default follows from their dtypes.
    """
    if on_gpu is None:
        on_gpu = device.available() and lending.lendable(each.dtype.name for each in inputs)

    def callback(*arrays: Any) -> list[Array]:
        return list(map(contiguous, function(*map(contiguous, arrays))))

    if is_traced(inputs):
        if on_gpu:
            return device.call_traced(function, inputs, shapes())
        return list(io_callback(callback, list(shapes()), *inputs, ordered=True))
    settle()
    return device.call_now(function, inputs) if on_gpu else list(jax.device_put(callback(*inputs)))


def reducer_for(compression: Any) -> Reducer:
    """A user's compressor gets NumPy arrays, since JAX may deadlock if a callback calls it."""
    return make_reducer(compression, np.asarray, contiguous)
