"""Batch normalisation whose statistics cover the batches of all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from hvdp.adapter import ProcessSet, Sum, global_process_set
from hvdp.keras import compat
from hvdp.keras.backend import backend, is_keras_3, keras, package_of
from hvdp.keras.compat import Layer

__all__ = ["SyncBatchNormalization"]

_Base: Any = keras.layers.BatchNormalization
_NAME = "sync_batch_norm"
batch_sizes: list[Any] = []
"""That of the training step under way, if the rank's gradients will be weighted by it."""


def _weighted(ops: Any, total: Callable[[Any], Any], value: Any) -> Any:
    """A sum over the ranks, whose gradient keeps the weight of the rank that it comes from.

    A rank with no samples computes on a row of zeros, and adds nothing.
    """
    if not batch_sizes:
        return total(value)
    fixed, size = ops.stop_gradient, ops.cast(batch_sizes[-1], value.dtype)
    is_there = ops.cast(size > 0, value.dtype)
    sums = total((fixed(value) + (value - fixed(value)) / (size + 1 - is_there)) * is_there)
    return fixed(sums) + (sums - fixed(sums)) * size


def _in_one_pass(
    layer: Layer, inputs: Any, mask: Any, axes: Sequence[int], mean: Any, variance: Any
) -> tuple[Any, Any]:
    """On TensorFlow. In float64 the sum of squares survives a mean that is far from zero."""
    import tensorflow as tf

    framework = backend(package_of(layer))
    if mask is None:
        count = tf.cast(tf.size(inputs, tf.int64) // tf.size(mean, tf.int64), tf.float64)
    else:
        counted = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        count = tf.reshape(tf.math.count_nonzero(counted, axes, dtype=tf.float64), [-1])
    first, spread = (tf.reshape(tf.cast(each, tf.float64), [-1]) for each in (mean, variance))
    moments = tf.stack([tf.ones_like(first), first, spread + first * first])
    moments = tf.where(count > 0, count * moments, tf.zeros_like(moments))
    # The layer's name would not do, since it depends on what else a rank has built. Each graph
    # numbers the calls of one name in order, and the depth keeps nested graphs apart.
    name = _NAME if tf.executing_eagerly() else f"{_NAME}@{len(framework.graphs())}"
    options = {"ignore_name_scope": True, "process_set": layer._hvdp_process_set}
    summed = partial(framework.collective, "allreduce", op=Sum, name=name, **options)
    sums = _weighted(tf, summed, moments)
    total, first, second = tf.unstack(sums, 3)
    first = tf.math.divide_no_nan(first, total)
    spread = tf.maximum(tf.math.divide_no_nan(second, total) - first * first, 0)
    first, spread = (tf.reshape(each, tf.shape(mean)) for each in (first, spread))
    return tf.cast(first, mean.dtype), tf.cast(spread, variance.dtype)


def _in_two_passes(
    layer: Layer, inputs: Any, mask: Any, axes: Sequence[int], mean: Any, variance: Any
) -> tuple[Any, Any]:
    """On the other backends, which may have no float64, the squares are taken about the mean."""
    ops, shape = keras.ops, mean.shape

    def summed(value: Any) -> Any:
        options = {"op": Sum, "name": _NAME, "process_set": layer._hvdp_process_set}
        return _weighted(ops, partial(backend().collective, "allreduce", **options), value)

    mean, variance = ops.reshape(mean, [-1]), ops.reshape(variance, [-1])
    if mask is None:
        count = ops.ones_like(mean) * (ops.size(inputs) // len(mean))
    else:
        counted = ops.broadcast_to(ops.expand_dims(ops.cast(mask, "bool"), -1), inputs.shape)
        count = ops.sum(ops.cast(counted, mean.dtype), axes)
    mean, variance = (ops.where(count > 0, each, 0) for each in (mean, variance))
    sums = summed(ops.stack([count, count * mean]))
    total = ops.maximum(sums[0], 1)
    joint = sums[1] / total
    spread = summed(count * (variance + (mean - joint) ** 2)) / total
    return ops.reshape(joint, shape), ops.reshape(spread, shape)


def _joint_moments(layer: Layer, *arguments: Any) -> tuple[Any, Any]:
    """The mean and the variance of the joined batches, from those of this rank's batch."""
    package = package_of(layer)
    join = _in_one_pass if package.backend.backend() == "tensorflow" else _in_two_passes
    return backend(package).uncompiled(join)(layer, *arguments)


@keras.utils.register_keras_serializable("hvdp")
class SyncBatchNormalization(_Base):
    """Like `BatchNormalization` on the joined batches, which may differ in size.

    In training, every rank must run the forward and the backward pass. Inference is local.
    """

    _hvdp_process_set = global_process_set

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError("SyncBatchNormalization cannot be fused; pass fused=False.")
        compat.own_moments(_Base)  # without which the layer would stay local
        kwargs.pop("synchronized", None)  # which asks for tf.distribute's replicas
        super().__init__(**kwargs, **({} if is_keras_3(keras) else {"fused": False}))
        self.supports_jit = keras.backend.backend() != "tensorflow"


compat.extend_moments(SyncBatchNormalization, _Base, _joint_moments)


def spans_ranks(layer: Layer) -> bool:
    return hasattr(layer, "_hvdp_process_set")


def _awaits_synchronizing(layer: Layer) -> bool:
    return compat.asks_for_synchronization(layer) and not spans_ranks(layer)


def was_synchronized(layer: Layer) -> bool:
    """Whether `synchronize` has changed it."""
    return "_hvdp_process_set" in vars(layer)


def synchronize(layers: Iterable[Layer], process_set: ProcessSet = global_process_set) -> bool:
    """Make `BatchNormalization(synchronized=True)` span the ranks. Returns whether any is new.

    Keras means the replicas of `tf.distribute` by that flag, and so would leave the layer local.
    """
    new = list(filter(_awaits_synchronizing, layers))
    for layer in new:
        compat.extend_moments(layer, type(layer), _joint_moments)
        vars(layer).update(_hvdp_process_set=process_set, supports_jit=False)
    return bool(new)


def refuse_unsynchronized(variables: Iterable[Any]) -> None:
    """Raise if one of these belongs to a layer that `synchronize` has not reached in time."""
    for layer in compat.owners(v for v in variables if "gamma" in v.name or "beta" in v.name):
        if _awaits_synchronizing(layer):
            raise ValueError(
                f"Layer {layer.name!r} has synchronized=True, but has normalised by this rank's "
                "batch alone. Use hvd.SyncBatchNormalization in its place, or build the model and "
                "call hvd.broadcast_variables(model, 0) before the first step."
            )
