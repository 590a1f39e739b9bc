"""The values that `compression=` takes, and the hook behind each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hvdp.compression.codec import Codec
from hvdp.compression.feedback import CodecHook
from hvdp.compression.hooks import CastHook, PairHook
from hvdp.compression.int8 import Int8, Int8Hook
from hvdp.compression.onebit import OneBit
from hvdp.compression.pairs import BF16Compressor, FP16Compressor, NoneCompressor
from hvdp.compression.powersgd import PowerSGD
from hvdp.compression.topk import TopK
from hvdp.core import runtime
from hvdp.core.arrays import Array
from hvdp.gradients.hook import CommHook
from hvdp.log import notice


class Compression:
    """The values of `compression=`. Call the last four. Those after `int8` are `Codec`s."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8
    onebit = OneBit
    topk = TopK
    powersgd = PowerSGD


def warn_if_slow(compression: Any, adaptive: bool) -> None:
    """`adaptive` optimizers divide by a running size of the gradients, as Adam does."""
    sparse = compression is TopK or isinstance(compression, TopK)
    if sparse and adaptive and not (runtime.is_initialized() and runtime.rank()):
        notice(
            "Compression.topk converges more slowly with Adam and its relatives, which take its "
            "rare, large entries for noise. Compression.powersgd and Compression.onebit lose less."
        )


def make_hook(
    compression: Any, to_tensor: Callable[[Array], Any], to_array: Callable[[Any], Array]
) -> CommHook:
    """A hook for one optimizer. The conversions serve a user's own pair of functions."""
    kind = compression if isinstance(compression, type) else type(compression)
    if compression is None or kind is NoneCompressor:
        return CommHook()
    if kind is FP16Compressor:
        return CastHook("float16")
    if kind is BF16Compressor:
        return CastHook("bfloat16")
    if kind is Int8:
        return Int8Hook()
    if issubclass(kind, Codec):
        return CodecHook(compression() if compression is kind else compression)
    if hasattr(compression, "compress") and hasattr(compression, "decompress"):
        return PairHook(compression, to_tensor, to_array)
    raise ValueError(
        f"compression={compression!r} is not a member of hvd.Compression, a "
        "hvdp.compression.Codec, or an object with compress() and decompress()."
    )


def succeeding(old: CommHook, new: CommHook) -> CommHook:
    """`new`, with the residuals of `old`, a hook with the same description that it replaces.

    A loop may well make its compressor anew for every step, along with its tape.
    """
    if isinstance(old, CodecHook) and isinstance(new, CodecHook):
        new.take_over(old)
    return new
