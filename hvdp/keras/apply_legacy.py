"""The hooks on the optimizers of tf-keras, those of `optimizers.legacy` included."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tf_keras

from hvdp.gradients.functional import ReducerOptions
from hvdp.keras import hooks
from hvdp.tensorflow.bridge import unconverted
from hvdp.tensorflow.gradients import mark_reduced, reduce_gradients


def _reduce_early(options: ReducerOptions, pairs: Any) -> list[Any]:
    """Scripts may clip what `compute_gradients` returns, so that is reduced, as by a tape."""
    pairs = list(pairs)
    if options.passes > 1 or not pairs:
        return pairs
    gradients, variables = zip(*pairs, strict=True)
    reduced, _ = reduce_gradients(options, gradients, variables, final=False)
    mark_reduced(options, reduced)
    return list(zip(reduced, variables, strict=True))


def _giving_pairs(options: ReducerOptions, _: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    return _reduce_early(options, original(*args, **kwargs))


def _get_gradients(options: ReducerOptions, _: Any, original: Any, loss: Any, params: Any) -> Any:
    pairs = zip(original(loss, params), tf.nest.flatten(params), strict=True)
    return [gradient for gradient, _ in _reduce_early(options, pairs)]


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
    if pairs and (options.passes > 1 or not opted_out):
        gradients, variables = zip(*pairs, strict=True)
        reduced, due = reduce_gradients(options, gradients, variables)
        pairs = list(zip(reduced, variables, strict=True))
    with hooks.applying(options):
        if options.passes == 1 or not pairs:
            return original(pairs, *args, **kwargs)
        inner = hooks.innermost(optimizer)
        with tf.init_scope():  # a conditional may not create variables
            if isinstance(inner, tf_keras.optimizers.legacy.Optimizer):
                inner._create_all_weights(list(variables))
            else:
                optimizer.build(variables)
        return tf.cond(
            tf.convert_to_tensor(due),
            lambda: _after(original(pairs, *args, **kwargs), inner.iterations),
            lambda: _after(inner.iterations.assign_add(1), inner.iterations),
        )


def _after(step: Any, iterations: tf.Variable) -> tf.Tensor:
    with tf.control_dependencies([] if step is None else [step]):
        return iterations.read_value()


def install(optimizer: Any, options: ReducerOptions) -> None:
    from tf_keras.src.mixed_precision import loss_scale_optimizer as scalers

    outermost: dict[str, hooks.Hook] = {"apply_gradients": _apply_gradients}
    early = ("compute_gradients", "_compute_gradients", "aggregate_gradients")
    methods = {**outermost, **dict.fromkeys(early, _giving_pairs), "get_gradients": _get_gradients}
    hooks.hook_instance(optimizer, methods, unconverted)
    hooks.hook_class(scalers.LossScaleOptimizer, outermost, unconverted)
    hooks.hook_class(scalers.LossScaleOptimizerV3, outermost, unconverted)
    hooks.make_variables_callable(tf_keras.optimizers.legacy.Optimizer)
