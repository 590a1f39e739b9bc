"""The arithmetic of a reduction on host arrays, the same for every transport."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "product": np.multiply,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}
_FLOAT32 = np.dtype(np.float32)
_INT64 = np.dtype(np.int64)
_FULL_FLOATS = frozenset(map(np.dtype, (np.float32, np.float64, np.complex64, np.complex128)))
_KERNEL_ABOVE = 1024  # elements; below it the call into a framework costs more than it saves


class Reduction(NamedTuple):
    """`postscale / divisor * combine(prescale * x)` over the ranks' `x`."""

    combine: str = "sum"
    prescale: float = 1.0
    postscale: float = 1.0
    divisor: int = 1


@cache
def dtype_named(name: str) -> DType:
    """`np.dtype(name)`, also for bfloat16 and the 8-bit floats. Raises TypeError as that does."""
    if name not in np.sctypeDict:
        # It teaches NumPy those names, but can take a second to import, so only on demand.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def _numpy_cast(source: Array, out: Array) -> None:
    np.copyto(out, source, casting="unsafe")


_float_cast: Callable[[Array, Array], None] = _numpy_cast


def register_cast_kernel(kernel: Callable[[Array, Array], None]) -> None:
    """Use a framework's `kernel(source, out)` between float types; NumPy's is many times slower."""
    global _float_cast
    _float_cast = kernel


def is_integral(dtype: DType) -> bool:
    return dtype.kind in "iub"


def is_full_float(dtype: DType) -> bool:
    """Whether sums can be kept in `dtype` itself without avoidable rounding or overflow."""
    return dtype in _FULL_FLOATS


def cast(source: Any, out: Any) -> None:
    """Copy into a contiguous array of the same shape and any dtype, on the host or on a GPU."""
    if source.dtype == out.dtype or not isinstance(out, np.ndarray):
        out[...] = source
    elif is_integral(source.dtype) or is_integral(out.dtype):
        _numpy_cast(source, out)
    elif source.size > _KERNEL_ABOVE and source.flags.c_contiguous:
        _float_cast(source, out)
    else:
        _numpy_cast(source, out)


def converted(source: Array, dtype: DType) -> Array:
    out = np.empty(source.shape, dtype)
    cast(source, out)
    return out


def accumulator(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are combined."""
    if dtype in _FULL_FLOATS:
        return dtype
    if is_integral(dtype):
        return dtype if dtype.itemsize == 8 else _INT64
    return _FLOAT32


def scale(array: Array, factor: float, divisor: int = 1) -> None:
    """Multiply by `factor / divisor` in place. Integers are truncated toward zero."""
    if factor == divisor:
        return
    if array.dtype in _FULL_FLOATS:
        if factor == 1.0 and divisor & (divisor - 1):
            np.divide(array, divisor, out=array)  # 1/3 is inexact, and equal values must survive
        else:
            np.multiply(array, factor / divisor, out=array)
    elif not is_integral(array.dtype):
        wide = converted(array, _FLOAT32)
        scale(wide, factor, divisor)
        cast(wide, array)
    else:
        wide = array.astype(accumulator(array.dtype))
        if float(factor).is_integer() and (factor >= 0 or wide.dtype == _INT64):
            wide *= int(factor)  # a double would lose bits above 2**53
            wide = (wide - np.fmod(wide, divisor)) // divisor
        else:
            wide = np.trunc(wide * factor / divisor).astype(wide.dtype)
        _numpy_cast(wide, array)


def fold(parts: Sequence[Array], out: Array, reduction: Reduction) -> None:
    """Reduce `parts` into `out`, always in the order given. Only the first two may be `out`."""
    combine = _COMBINE[reduction.combine]
    if out.dtype in _FULL_FLOATS and reduction.prescale == 1.0 and len(parts) > 1:
        combine(parts[0], parts[1], out=out)
        for part in parts[2:]:
            combine(out, part, out=out)
        scale(out, reduction.postscale, reduction.divisor)
        return
    wide = accumulator(out.dtype)
    total = converted(parts[0], wide)
    scale(total, reduction.prescale)
    for part in parts[1:]:
        term = converted(part, wide)
        scale(term, reduction.prescale)
        combine(total, term, out=total)
    scale(total, reduction.postscale, reduction.divisor)
    cast(total, out)


def identity(combine: str, dtype: DType) -> Any:
    """The value that leaves a reduction unchanged."""
    if combine not in ("min", "max"):
        return int(combine == "product")
    if dtype.kind == "b":
        return combine == "min"
    if is_integral(dtype):
        return np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min
    return math.inf if combine == "min" else -math.inf
