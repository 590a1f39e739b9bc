"""What the Keras adapter needs from a backend, on JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from hvdp.gradients.functional import ReducerOptions
from hvdp.jax import collectives, device, gradients
from hvdp.jax.bridge import hook_for, is_traced
from hvdp.keras.backends.common import is_variable, key_of, store_for

__all__ = ["collective", "hook_for", "is_variable", "key_of", "reduce_gradients", "uncompiled"]


def uncompiled(function: Any) -> Any:
    return function  # JAX compiles around its callbacks


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    return getattr(collectives, kind)(keras.ops.convert_to_tensor(value), **arguments)


def reduce_gradients(
    options: ReducerOptions, local: Sequence[Any], variables: Sequence[Any], **settings: Any
) -> tuple[list[Any], Any]:
    given = [None if g is None else keras.ops.convert_to_tensor(g, sparse=False) for g in local]
    store = store_for(options, given, variables, device.available(), "due" not in settings)
    weights = [variable.value for variable in variables]
    reduced, due = gradients.reduce_gradients(store, given, weights, **settings)
    return reduced, due if is_traced([due]) else bool(due)
