"""Host arrays as the adapters hand them over and take them back."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from hvdp.transport.base import FIRST_ADDRESS, MEMORY, aligned_empty, view_at
from hvdp.transport.reduction import Array, dtype_named

__all__ = [
    "FIRST_ADDRESS",
    "GPU",
    "MEMORY",
    "Array",
    "aligned_empty",
    "contiguous",
    "dtype_name",
    "dtype_named",
    "flat",
    "view_at",
]

GPU = "gpu"
"""What signatures and specs give as the device of `DeviceArray`s."""


def contiguous(value: Any) -> Array:
    """`value` as a C-contiguous array; unlike NumPy's function, this keeps 0-d arrays 0-d."""
    return np.asarray(value, order="C")


def flat(array: Array) -> Array:
    """A one-dimensional view of a contiguous array."""
    return array.ravel()


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "OSUTMm" or dtype.fields or not dtype.isnative:
        raise ValueError(
            f"A collective needs numbers or booleans, not dtype {dtype}. "
            "For other values use broadcast_object or allgather_object."
        )
    return dtype.name
