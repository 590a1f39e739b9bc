"""The values that `compression=` takes, and the reducer behind each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hvdp.compression.pairs import FP16Compressor, NoneCompressor
from hvdp.compression.reducers import CastReducer, PairReducer
from hvdp.core.arrays import Array
from hvdp.core.reducer import Reducer


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor


def make_reducer(
    compression: Any, to_tensor: Callable[[Array], Any], to_array: Callable[[Any], Array]
) -> Reducer:
    """A reducer for one optimizer. The conversions serve a user's own pair of functions."""
    kind = compression if isinstance(compression, type) else type(compression)
    if compression is None or kind is NoneCompressor:
        return Reducer()
    if kind is FP16Compressor:
        return CastReducer("float16")
    if hasattr(compression, "compress") and hasattr(compression, "decompress"):
        return PairReducer(compression, to_tensor, to_array)
    raise ValueError(
        f"compression={compression!r} is neither a member of hvd.Compression nor an object with "
        "compress() and decompress()."
    )
