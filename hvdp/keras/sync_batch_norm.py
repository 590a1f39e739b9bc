"""Batch normalisation whose statistics cover the batches of all ranks."""

from __future__ import annotations

import math
import sys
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


def _combine(
    layer: Layer, inputs: Any, mask: Any, axes: Sequence[int], mean: Any, variance: Any
) -> tuple[Any, Any]:
    """The mean and the variance of the joined batches, from those of this rank's batch."""
    package = package_of(layer)
    options = {"op": Sum, "name": _NAME, "process_set": layer._hvdp_process_set}
    if on_tensorflow := package.backend.backend() == "tensorflow":
        ops = sys.modules["tensorflow"]
        add_up, dtype, options["ignore_name_scope"] = ops.reduce_sum, "float64", True
        # The layer's name would not do, since it depends on what else a rank has built. Each graph
        # numbers the calls of one name in order, and the depth keeps nested graphs apart.
        if not ops.executing_eagerly():
            options["name"] = f"{_NAME}@{len(backend(package).graphs())}"
    else:
        ops, add_up, dtype = keras.ops, keras.ops.sum, mean.dtype
    summed = partial(_weighted, ops, partial(backend(package).collective, "allreduce", **options))

    own, spread = (ops.reshape(ops.cast(each, dtype), [-1]) for each in (mean, variance))
    if mask is None:
        count = math.prod(ops.cast(ops.shape(inputs)[axis], dtype) for axis in axes)
    else:
        counted = ops.broadcast_to(ops.cast(mask, "bool")[..., None], ops.shape(inputs))
        count = ops.reshape(add_up(ops.cast(counted, dtype), axes), [-1])
    count = count * ops.ones_like(own)
    own, spread = (ops.where(count > 0, each, ops.zeros_like(each)) for each in (own, spread))
    # In float64 the sum of squares survives a mean that is far from zero. The other backends may
    # lack that type, so there the squares are taken about the joint mean, in a second collective.
    squares = [count * (spread + own**2)] if on_tensorflow else []
    sums = summed(ops.stack([count, count * own, *squares]))
    total = ops.maximum(sums[0], 1)
    joint = sums[1] / total
    if on_tensorflow:
        spread = ops.maximum(sums[2] / total - joint**2, 0)
    else:
        spread = summed(count * (spread + (own - joint) ** 2)) / total
    joint, spread = (ops.reshape(each, ops.shape(mean)) for each in (joint, spread))
    return ops.cast(joint, mean.dtype), ops.cast(spread, variance.dtype)


def _joint_moments(layer: Layer, *arguments: Any) -> tuple[Any, Any]:
    return backend(package_of(layer)).uncompiled(_combine)(layer, *arguments)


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
