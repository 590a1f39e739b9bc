"""Saves, restores and sends the variables of a Keras model and of its optimizer."""

from __future__ import annotations

import importlib
from typing import Any

from hvdp.compression.codec import Codec
from hvdp.elastic.handlers import (
    CompressionHandler,
    CopyingHandler,
    StateHandler,
    holds_sums,
    require_shapes,
)
from hvdp.keras import compat, layer_state, variables
from hvdp.keras.backend import is_keras_3, package_of
from hvdp.keras.hooks import batches_per_update, options_of


class _VariablesHandler(CopyingHandler):
    def shared(self) -> list[Any]:
        raise NotImplementedError

    def read(self) -> Any:
        return [array.copy() for array in variables.read(self.shared(), package_of(self.value))]

    def write(self, content: Any) -> None:
        shared = self.shared()
        require_shapes(type(self.value).__name__, content, shared)
        # A backend may adopt an array, and later write to it.
        variables.write(shared, [array.copy() for array in content], package_of(self.value))


class _ModelHandler(_VariablesHandler):
    """Its content is the weights, and then a list of the layers' other state if they have any.

    Each rank keeps the state of its own random generators.
    """

    def shared(self) -> list[Any]:
        return list(filter(variables.is_fixed, self.value.weights))

    def _generators(self) -> list[Any]:
        weights = set(map(id, self.value.weights))
        is_new = is_keras_3(package_of(self.value))
        others = self.value.non_trainable_variables if is_new else []
        return [variable for variable in others if id(variable) not in weights]

    def read(self) -> Any:
        compat.fetch_from_fit(self.value)
        states = layer_state.read(compat.layers_of(self.value))
        return super().read() + ([states] if states else [])

    def write(self, content: Any) -> None:
        states = content[-1] if content and isinstance(content[-1], list) else None
        super().write(content if states is None else content[:-1])
        if layer_state.write(compat.layers_of(self.value), states):
            compat.retrace(self.value)

    def save(self) -> None:
        super().save()
        generators = self._generators()
        seeds = variables.read(generators, package_of(self.value))
        self._seeds = generators, [seed.copy() for seed in seeds]

    def restore(self) -> None:
        super().restore()
        generators, seeds = self._seeds
        variables.write(generators, [seed.copy() for seed in seeds], package_of(self.value))
        if compat.trains_on_jax(self.value):
            self.value.reset_metrics()  # the step that failed has taken their values with it


class _OptimizerHandler(_VariablesHandler):
    def shared(self) -> list[Any]:
        return variables.of_optimizer(self.value)

    def is_accumulating(self) -> bool:
        return is_accumulating(self.value)


def is_accumulating(optimizer: compat.Optimizer) -> bool:
    """Whether hvdp holds gradients of this rank's for the optimizer's next update."""
    options, keras = options_of(optimizer), package_of(optimizer)
    if options is None or batches_per_update(optimizer) == 1:
        return False
    if keras.backend.backend() == "jax":
        importlib.import_module("jax").effects_barrier()  # the last step may only be dispatched
    return any(map(holds_sums, options.stores.values()))


def handlers_for(model: Any, optimizer: Any) -> dict[str, StateHandler]:
    if package_of(model) is None or not hasattr(model, "weights"):
        raise ValueError(f"Expected a Keras model, but got a {type(model).__name__}.")
    if not model.built:
        raise ValueError(
            "The model has no weights yet. Call model.build(input_shape), or run it on one "
            "batch, before making the state."
        )
    handlers: dict[str, StateHandler] = {"model": _ModelHandler(model)}
    compiled = getattr(model, "optimizer", None)
    # compile() may have put a loss scaler around the optimizer that was given.
    if optimizer is None or optimizer is compat.innermost(compiled):
        optimizer = compiled
    if optimizer is None:
        return handlers
    # On a new rank its variables must exist, in order to receive the other ranks' values.
    compat.build(optimizer, model.trainable_weights)
    handlers["optimizer"] = _OptimizerHandler(optimizer)
    options = options_of(optimizer)
    if options and isinstance(codec := getattr(options.make_hook(), "codec", None), Codec):
        handlers["_compression"] = CompressionHandler(codec)
    return handlers
