"""Batch normalisation whose statistics cover the batches of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdp.core.ops import Sum
from hvdp.tensorflow.collectives import allreduce

__all__ = ["SyncBatchNormalization"]

_Base: Any = tf.keras.layers.BatchNormalization
_IS_KERAS_3 = hasattr(tf.keras, "ops")


@tf.keras.utils.register_keras_serializable("hvdp")
class SyncBatchNormalization(_Base):
    """Like `BatchNormalization` on the joined batches, which may differ in size.

    In training, every rank must run the forward and the backward pass. Inference is local.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError("SyncBatchNormalization cannot be fused; pass fused=False.")
        if not _IS_KERAS_3:
            kwargs["fused"] = False
        super().__init__(**{**kwargs, "name": kwargs.get("name") or "sync_batch_normalization"})
        self.supports_jit = False

    def _moments(self, inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(inputs, *args, **kwargs)
        # Keras 3 passes (mask), and tf-keras (axes, keep_dims, mask=...).
        mask = kwargs.get("mask", args[0] if _IS_KERAS_3 and args else None)
        rows = tf.size(inputs) if mask is None else tf.math.count_nonzero(mask)
        count = tf.cast(rows, tf.float64)
        # In float64 the sum of squares survives a mean that is far from zero.
        first = tf.cast(mean, tf.float64)
        second = tf.cast(variance, tf.float64) + first * first
        moments = tf.stack([tf.ones_like(first), first, second])
        moments = tf.where(count > 0, count * moments, tf.zeros_like(moments))
        total, first, second = tf.unstack(allreduce(moments, op=Sum, name="moments"), 3)
        first = tf.math.divide_no_nan(first, total)
        spread = tf.maximum(tf.math.divide_no_nan(second, total) - first * first, 0)
        return tf.cast(first, mean.dtype), tf.cast(spread, variance.dtype)
