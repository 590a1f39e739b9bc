"""Tells from a few numbers whether all ranks hold the same gradient, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hvdp.core.arrays import Array, flat
from hvdp.gradients.buckets import Sparse

Fingerprint = tuple[tuple[float, ...], ...]

_WIDTH = 1024
_SMALL = 1 << 14  # below this many values, the number of NumPy calls is what costs time
_TOLERANCE = 1e-4  # a GPU may round the norm that clips a gradient differently on each rank


@cache
def _weights() -> Array:
    return np.random.RandomState(0).standard_normal((2, _SMALL)).astype(np.float32)


def _project(array: Array) -> list[float]:
    """Two weighted sums that depend on where each value lies, and their natural size."""
    values = flat(array)
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float32)
    whole = len(values) // _WIDTH * _WIDTH
    with np.errstate(all="ignore"):
        # Squares of very small or very large values leave float32's range, and need the long way.
        if len(values) < _SMALL and 1e-30 < (square := float(values @ values)) < 1e30:
            return [*(_weights()[:, : len(values)] @ values).tolist(), math.sqrt(square)]
        rows = np.einsum("ij,j", values[:whole].reshape(-1, _WIDTH), _weights()[0, :_WIDTH])
        terms = np.concatenate([rows, values[whole:]]).astype(np.float64)
        phases = np.arange(1, len(terms) + 1) ** 1.5
        sums = [terms @ np.cos(phases), terms @ np.sin(phases), np.sqrt(terms @ terms)]
    return [float(each) for each in sums]


def fingerprint(gradient: Array | Sparse | None) -> Fingerprint:
    if gradient is None:
        return ()
    arrays = gradient if isinstance(gradient, Sparse) else [gradient]
    return tuple(tuple(_project(array)) for array in arrays)


def _close(first: Sequence[float], second: Sequence[float]) -> bool:
    if not math.isfinite(first[-1]):
        return not math.isfinite(second[-1])
    return all(abs(a - b) <= _TOLERANCE * first[-1] for a, b in zip(first, second, strict=True))


def match(fingerprints: Sequence[Any]) -> bool:
    """Whether the ranks' fingerprints are of one gradient. False stands for one that is not."""
    first = fingerprints[0]
    return first is not False and all(
        each is not False and len(each) == len(first) and all(map(_close, first, each))
        for each in fingerprints
    )
