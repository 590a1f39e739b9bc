"""Batch normalisation with the statistics of all ranks' batches."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from hvdp.adapter import ProcessSet, Sum, global_process_set
from hvdp.jax.operations import reduction

Axis = int | Sequence[int]


def _feature_axes(x: jax.Array, axis: Axis) -> list[int]:
    return sorted(range(x.ndim)[each] for each in ([axis] if isinstance(axis, int) else axis))


def feature_shape(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    return tuple(x.shape[each] for each in _feature_axes(x, axis))


def _other_axes(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    return tuple(each for each in range(x.ndim) if each not in _feature_axes(x, axis))


def batch_moments(
    x: jax.Array,
    axis: Axis = -1,
    *,
    mask: jax.Array | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of each feature over the joined batches, in at least float32.

    All members call. `axis` holds the features. Batches may be uneven or empty, and only the
    positions where `mask` is true count.
    """
    x = jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))
    others = _other_axes(x, axis)
    counted = jnp.broadcast_to(jnp.asarray(True if mask is None else mask, bool), x.shape)
    x = jnp.where(counted, x, 0)
    add_up = reduction("batch_norm", process_set, Sum)
    total, count = add_up(x.sum(others), counted.sum(others, dtype=x.real.dtype))
    count = jnp.maximum(jax.lax.stop_gradient(count), 1)
    mean = total / count
    # A second pass, since the mean square less the squared mean cancels for a large mean.
    centred = jnp.where(counted, x - jnp.expand_dims(mean, others), 0)
    (squares,) = add_up((centred * centred.conj()).real.sum(others))
    return mean, squares / count


def normalise(
    x: jax.Array,
    moments: tuple[jax.Array, jax.Array],
    scale: jax.Array | None,
    bias: jax.Array | None,
    axis: Axis,
    epsilon: float,
    dtype: jax.typing.DTypeLike | None = None,
) -> jax.Array:
    """By default the result has the dtype that `x`, `scale` and `bias` promote to."""
    others = _other_axes(x, axis)
    mean, variance = (jnp.expand_dims(each, others) for each in moments)
    y = (x - mean) * jax.lax.rsqrt(variance + epsilon)
    if scale is not None:
        y *= jnp.expand_dims(scale, others)
    if bias is not None:
        y += jnp.expand_dims(bias, others)
    given = (each for each in (x, scale, bias) if each is not None)
    return y.astype(jnp.result_type(*given, 1.0) if dtype is None else dtype)


def sync_batch_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    mask: jax.Array | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """`x` normalised by `batch_moments`, and those moments, for running averages.

    All members call, and later run the backward pass.
    """
    moments = batch_moments(x, axis, mask=mask, process_set=process_set)
    return normalise(x, moments, scale, bias, axis, epsilon), moments
