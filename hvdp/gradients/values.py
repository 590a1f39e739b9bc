"""Checks, digests and scales one gradient, whether it is dense, sparse or absent."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hvdp.core.arrays import Array, aligned_empty, flat
from hvdp.gradients import digest
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.buffers import Gradient
from hvdp.transport.device import DeviceArray
from hvdp.transport.reduction import scale


def require_size(spec: TensorSpec, gradient: Gradient) -> None:
    if isinstance(gradient, Sparse):
        rows = (len(gradient.indices), *spec.shape[1:])
        require_shape(spec._replace(shape=rows), gradient.values.shape)
    elif gradient is not None and gradient.shape != spec.shape:
        require_shape(spec, gradient.shape)


def require_shape(spec: TensorSpec, shape: Sequence[int]) -> None:
    """Another shape will do if it has as many elements."""
    if math.prod(shape) != spec.size:
        raise ValueError(
            f"The gradient of variable {spec.name!r} has shape {tuple(shape)}, but should have "
            f"{spec.shape}. Pair each gradient with its own variable, and broadcast it to that "
            "shape."
        )


def digests_of(gradient: Gradient) -> tuple[int, ...]:
    arrays = () if gradient is None else gradient if isinstance(gradient, Sparse) else [gradient]
    return tuple(digest.of_array(np.asarray(array)) for array in arrays)


def aligned_copy(array: Array | DeviceArray) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def divided(gradient: Gradient, divisor: float) -> Gradient:
    if gradient is None:
        return None
    values = aligned_copy(gradient.values if isinstance(gradient, Sparse) else gradient)
    if isinstance(divisor, int):
        scale(flat(values), 1.0, divisor)
    else:
        scale(flat(values), 1 / divisor)
    return gradient._replace(values=values) if isinstance(gradient, Sparse) else values
