"""Horovod's kind of compressor: a pair of functions on a framework's tensors."""

from __future__ import annotations

import sys
from typing import Any

from hvdp.core.arrays import dtype_named


class Compressor:
    """What `compress` returns is summed over the ranks and then handed to `decompress`."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """The tensor to send, and a context for `decompress`."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


def _cast(tensor: Any, dtype: Any) -> Any:
    """`dtype` is the framework's own, or a name."""
    torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return tensor.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    if tensorflow is not None and tensorflow.is_tensor(tensor):
        return tensorflow.cast(tensor, dtype)
    return tensor.astype(dtype_named(dtype) if isinstance(dtype, str) else dtype)


def _narrowed(tensor: Any, dtype: str) -> tuple[Any, Any]:
    floating = "float" in str(tensor.dtype)
    return (_cast(tensor, dtype) if floating else tensor), tensor.dtype


class FP16Compressor(Compressor):
    """Sends floating tensors as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return _narrowed(tensor, "float16")

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor if tensor.dtype == ctx else _cast(tensor, ctx)


class BF16Compressor(FP16Compressor):
    """Sends floating tensors as bfloat16, which has the range of float32 and 8 bits' precision."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return _narrowed(tensor, "bfloat16")
