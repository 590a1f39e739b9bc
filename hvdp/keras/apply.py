"""The hooks on the optimizers of Keras 3, on any backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import keras

from hvdp.adapter import Max
from hvdp.gradients.functional import ReducerOptions
from hvdp.keras import hooks
from hvdp.keras.backend import backend
from hvdp.keras.compat import Optimizer, built_for, call_counter, innermost


def _each(function: Callable[[Any], Any], gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]


def _reduce_ordinary(
    options: ReducerOptions,
    optimizer: Optimizer,
    gradients: Sequence[Any],
    variables: Sequence[Any],
) -> tuple[list[Any], Any]:
    ops, reduce = keras.ops, backend(keras).reduce_gradients
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scale = ops.convert_to_tensor(optimizer.dynamic_scale) if scaled else None
    steps = innermost(optimizer).gradient_accumulation_steps
    gradients, count = hooks.counted(optimizer, gradients)
    if not steps:
        settings = {"loss_scale": scale} if scaled else {}
        return reduce(options, gradients, variables, **settings, **count)
    # Under its own accumulation, Keras is given zeros until the update, and then the reduced sum.
    # If it were given local gradients, one rank alone might find an overflow and skip the step.
    position = ops.mod(call_counter(optimizer), steps)
    due = ops.equal(position, steps - 1)
    gradients = _each(lambda g: ops.convert_to_tensor(g, sparse=False), gradients)
    if scaled:  # the scale may change before the sum is complete
        gradients = _each(lambda g: g / ops.cast(scale, g.dtype), gradients)
    totals, _ = reduce(
        options, gradients, variables, due=due, first=ops.equal(position, 0), **count
    )
    if scaled:
        totals = _each(lambda g: g * ops.cast(scale, g.dtype), totals)
    if "count" in count:  # the result is a mean already, and Keras will divide it
        totals = _each(lambda g: g * steps, totals)
    return _each(lambda g: ops.where(due, g, ops.zeros_like(g)), totals), True


def _reduce(
    options: ReducerOptions,
    optimizer: Optimizer,
    gradients: Sequence[Any],
    variables: Sequence[Any],
) -> tuple[list[Any], Any]:
    results = list(gradients)
    if len(results) != len(variables):
        raise ValueError(f"Got {len(results)} gradients for {len(variables)} variables.")
    ordinary, process_set = [], options.process_set
    for at, variable in enumerate(variables):
        if not getattr(variable, "overwrite_with_gradient", False):
            ordinary.append(at)
        elif results[at] is not None and process_set.included():
            # In float8 training these are a layer's new largest magnitudes and scales.
            results[at] = backend(keras).collective(
                "allreduce", results[at], op=Max, name=f"float8.{at}", process_set=process_set
            )
    reduced, due = _reduce_ordinary(
        options, optimizer, [results[at] for at in ordinary], [variables[at] for at in ordinary]
    )
    for at, gradient in zip(ordinary, reduced, strict=True):
        results[at] = gradient
    return results, due


def _apply(
    options: ReducerOptions,
    optimizer: Optimizer,
    original: Any,
    grads: Any,
    trainable_variables: Any = None,
) -> None:
    if not len(grads) or (trainable_variables is None and not optimizer.built):
        original(grads, trainable_variables)  # which does nothing, or says what is missing
        return
    variables = list(built_for(optimizer) if trainable_variables is None else trainable_variables)
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True
    reduced, due = _reduce(options, optimizer, grads, variables)

    def update() -> None:
        original(reduced, variables)

    def wait() -> None:
        call_counter(optimizer).assign_add(1)

    hooks.update_if_due(options, due, keras.ops.cond, update, wait)
    backend(keras).after_update(options, ())


def _stateless_apply(
    options: ReducerOptions,
    optimizer: Optimizer,
    original: Any,
    optimizer_variables: Any,
    grads: Any,
    trainable_variables: Any,
) -> Any:
    own = optimizer.variables
    if not optimizer.built or len(own) != len(optimizer_variables):
        return original(optimizer_variables, grads, trainable_variables)  # which says what is wrong
    weights = zip(built_for(optimizer), trainable_variables, strict=False)
    with keras.StatelessScope([*zip(own, optimizer_variables, strict=True), *weights]):
        reduced, due = _reduce(options, optimizer, grads, built_for(optimizer))

    def update() -> Any:
        return tuple(map(list, original(optimizer_variables, reduced, trainable_variables)))

    def wait() -> Any:
        counter, pairs = call_counter(optimizer), zip(own, optimizer_variables, strict=True)
        advanced = [value + 1 if variable is counter else value for variable, value in pairs]
        return list(trainable_variables), advanced

    results = hooks.update_if_due(options, due, keras.ops.cond, update, wait)
    values = zip([*built_for(optimizer), *own], chain(*results), strict=True)
    backend(keras).after_update(options, [*values, *hooks.frozen_of(optimizer)])
    return results


def install(optimizer: Optimizer, options: ReducerOptions) -> None:
    if options.passes > 1 and optimizer.gradient_accumulation_steps:
        raise ValueError(
            "Both backward_passes_per_step and the optimizer's gradient_accumulation_steps "
            "are set. Use one of them."
        )
    scaler = keras.optimizers.LossScaleOptimizer
    methods = {"apply": _apply, "stateless_apply": _stateless_apply, "apply_gradients": None}
    hooks.hook_instance(optimizer, options, **methods)
    hooks.hook_class(scaler, **methods)
    # JAX would not take a subclass of list for a list, and only scripts for TensorFlow need one.
    if keras.backend.backend() == "tensorflow":
        hooks.make_variables_callable(keras.optimizers.Optimizer)
        hooks.make_variables_callable(scaler)
