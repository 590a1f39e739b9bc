"""What Keras has no public way to tell: who owns a variable, and who is calling a callback."""

from __future__ import annotations

import gc
import inspect
import sys
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

from hvdp.gradients.functional import VariableKey
from hvdp.keras.flavour import is_keras_3, keras, package_of

Layer: TypeAlias = keras.layers.Layer


def is_layer(value: object) -> bool:
    package = package_of(value)
    return package is not None and isinstance(value, package.layers.Layer)


def layers_of(model: Layer) -> list[Layer]:
    """The model and all the layers within it, in the same order on all ranks."""
    return list(model._flatten_layers())


def own_weights(layer: Layer) -> list[Any]:
    """Without those of the layers within it."""
    if is_keras_3(package_of(layer)):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def is_vocabulary(weight: object) -> bool:
    """Whether it is the stand-in for a lookup table that tf-keras lists among the weights."""
    return type(weight).__name__ == "VocabWeightHandler"


def instances(*bases: type) -> list[Any]:
    """All objects of these classes. It takes some 50 ms, so it is not for every step."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if any(b in kind.__mro__ for b in bases)}
    return [each for each in objects if type(each) in kinds]


def owners(variables: Iterable[Any]) -> list[Layer]:
    """The layers that have these variables as their own, in that order. Each is sought once."""
    packages = [module for name in ("keras", "tf_keras") if (module := sys.modules.get(name))]
    # A plain tf.Variable can be a weight in tf-keras only.
    keys = {
        id(v): VariableKey.of(v) for v in variables if package_of(v) or "tf_keras" in sys.modules
    }
    if unknown := {key: tag for key, tag in keys.items() if tag.owner is None}:
        for layer in instances(*(package.layers.Layer for package in packages)):
            for weight in own_weights(layer) if hasattr(layer, "built") else ():
                if id(weight) in unknown:
                    unknown[id(weight)].owner = weakref.ref(layer)
        for tag in unknown.values():
            tag.owner = tag.owner or (lambda: None)
    found = (tag.owner() for tag in keys.values() if tag.owner)
    return list({id(layer): layer for layer in found if layer is not None}.values())


def retrace(model: Layer) -> None:
    """Drop the model's compiled steps, in which whatever is no variable is a constant."""
    if getattr(model, "train_function", None) is not None:
        model.make_train_function(force=True)  # fit() may be under way, and makes it only once
    if hasattr(model, "test_function"):
        model.test_function = model.predict_function = None


def running(method: str, callback: object) -> dict[str, Any] | None:
    """The local variables of the model's `fit` or `evaluate` that is calling `callback`, if any."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method:
            listed = getattr(frame.f_locals.get("callbacks"), "callbacks", ())
            if any(each is callback for each in listed):
                return frame.f_locals
        frame = frame.f_back
    return None
