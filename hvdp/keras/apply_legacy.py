"""The hooks on the optimizers of tf-keras, those of `optimizers.legacy` included."""

from __future__ import annotations

from functools import partial
from typing import Any

import tensorflow as tf
import tf_keras

from hvdp.gradients.functional import ReducerOptions
from hvdp.keras import compat, hooks
from hvdp.keras.backend import backend


def _reduce_early(options: ReducerOptions, optimizer: compat.Optimizer, pairs: Any) -> list[Any]:
    """Scripts may clip what `compute_gradients` returns, so it is reduced there, as in a tape."""
    pairs = list(pairs)
    if options.passes > 1 or options.weight_by_batch_size or not pairs:
        return pairs
    gradients, variables = zip(*pairs, strict=True)
    sums, weight = hooks.counted(optimizer, gradients)
    reduced, _ = backend(tf_keras).reduce_gradients(options, sums, variables, False, **weight)
    backend(tf_keras).mark_reduced(options, reduced)
    return list(zip(reduced, variables, strict=True))


def _giving_pairs(
    options: ReducerOptions, optimizer: Any, original: Any, *args: Any, **kwargs: Any
) -> Any:
    return _reduce_early(options, optimizer, original(*args, **kwargs))


def _get_gradients(
    options: ReducerOptions, optimizer: Any, original: Any, loss: Any, params: Any
) -> Any:
    pairs = zip(original(loss, params), tf.nest.flatten(params), strict=True)
    return [gradient for gradient, _ in _reduce_early(options, optimizer, pairs)]


def _apply_gradients(
    options: ReducerOptions,
    optimizer: Any,
    original: Any,
    grads_and_vars: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    pairs, due = list(grads_and_vars), True
    opted_out = kwargs.get("skip_gradients_aggregation") or not kwargs.get(
        "experimental_aggregate_gradients", True
    )
    if pairs and (options.passes > 1 or options.weight_by_batch_size or not opted_out):
        gradients, variables = zip(*pairs, strict=True)
        sums, count = hooks.counted(optimizer, gradients)
        reduced, due = backend(tf_keras).reduce_gradients(options, sums, variables, **count)
        pairs = list(zip(reduced, variables, strict=True))
    if options.passes == 1 or not pairs:
        return original(pairs, *args, **kwargs)
    with tf.init_scope():  # a conditional may not create variables
        compat.build(optimizer, variables)
    count = compat.innermost(optimizer).iterations

    def count_after(step: Any) -> tf.Tensor:
        with tf.control_dependencies([] if step is None else [step]):
            return count.read_value()

    update, wait = partial(original, pairs, *args, **kwargs), partial(count.assign_add, 1)
    return hooks.update_if_due(
        options, due, tf.cond, lambda: count_after(update()), lambda: count_after(wait())
    )


def install(optimizer: compat.Optimizer, options: ReducerOptions) -> None:
    early = dict.fromkeys(compat.methods_giving_pairs(optimizer), _giving_pairs)
    for scaler in compat.loss_scaler_classes():
        hooks.hook_class(scaler, apply_gradients=_apply_gradients)
    hooks.hook_instance(
        optimizer, options, apply_gradients=_apply_gradients, get_gradients=_get_gradients, **early
    )
    hooks.make_variables_callable(tf_keras.optimizers.legacy.Optimizer)
