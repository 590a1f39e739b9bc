"""Saves, restores and sends the variables of a Keras model and of its optimizer."""

from __future__ import annotations

from typing import Any

from hvdp.compression.codec import Codec
from hvdp.elastic.handlers import CompressionHandler, CopyingHandler, StateHandler, require_shapes
from hvdp.keras import layer_state, variables
from hvdp.keras.compat import layers_of, retrace
from hvdp.keras.flavour import is_keras_3, package_of
from hvdp.keras.hooks import distribution_of, innermost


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
        if hasattr(self.value, "jax_state_sync"):
            self.value.jax_state_sync()  # during fit(), the variables are empty
        states = layer_state.read(layers_of(self.value))
        return super().read() + ([states] if states else [])

    def write(self, content: Any) -> None:
        states = content[-1] if content and isinstance(content[-1], list) else None
        super().write(content if states is None else content[:-1])
        if layer_state.write(layers_of(self.value), states):
            retrace(self.value)

    def save(self) -> None:
        super().save()
        generators = self._generators()
        seeds = variables.read(generators, package_of(self.value))
        self._seeds = generators, [seed.copy() for seed in seeds]

    def restore(self) -> None:
        super().restore()
        generators, seeds = self._seeds
        variables.write(generators, [seed.copy() for seed in seeds], package_of(self.value))
        if hasattr(self.value, "jax_state_sync"):
            self.value.reset_metrics()  # the step that failed has taken their values with it


def optimizer_variables(optimizer: Any) -> list[Any]:
    found = getattr(optimizer, "variables", [])
    found = list(found() if callable(found) else found)
    if optimizer is not None and not is_keras_3(package_of(optimizer)):
        # tf-keras does not count the learning rate or the loss scale among them.
        inner, scale = innermost(optimizer), getattr(optimizer, "_loss_scale", None)
        more = [inner.learning_rate]  # which makes a legacy optimizer create its `_hyper`
        hyper = sorted(vars(inner).get("_hyper", {}).items())
        more += [value for name, value in hyper if name != "learning_rate"]
        more += [getattr(scale, name, None) for name in ("current_loss_scale", "counter")]
        found += filter(variables.is_variable, more)
    return found


class _OptimizerHandler(_VariablesHandler):
    def shared(self) -> list[Any]:
        return optimizer_variables(self.value)


def _build(optimizer: Any, model: Any) -> None:
    """Its variables must exist on a rank that is new, in order to receive the others' values."""
    inner = innermost(optimizer)
    if hasattr(inner, "_create_all_weights"):
        inner._create_all_weights(model.trainable_weights)
    elif not (getattr(optimizer, "built", False) or getattr(inner, "_built", False)):
        optimizer.build(model.trainable_weights)


def handlers_for(model: Any, optimizer: Any) -> dict[str, StateHandler]:
    if package_of(model) is None or not hasattr(model, "weights"):
        raise ValueError(f"Expected a Keras model, but got a {type(model).__name__}.")
    if not model.built:
        raise ValueError(
            "The model has no weights yet. Call model.build(input_shape), or run it on one "
            "batch, before making the state."
        )
    handlers: dict[str, StateHandler] = {"model": _ModelHandler(model)}
    optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
    if optimizer is None:
        return handlers
    # compile() may have put a loss scaler around it.
    compiled = getattr(model, "optimizer", None)
    optimizer = compiled if innermost(compiled) is optimizer else optimizer
    _build(optimizer, model)
    handlers["optimizer"] = _OptimizerHandler(optimizer)
    options = distribution_of(optimizer)
    if options and isinstance(codec := getattr(options.make_hook(), "codec", None), Codec):
        handlers["_compression"] = CompressionHandler(codec)
    return handlers
