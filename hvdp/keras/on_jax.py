"""What the Keras adapter needs from a backend, on JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from hvdp.core.pipeline import Distribution
from hvdp.jax import collectives, device, gradients
from hvdp.jax.bridge import is_traced, reducer_for
from hvdp.keras.variables import is_variable, pipeline_for, tag_of

__all__ = ["collective", "is_variable", "reduce_gradients", "reducer_for", "tag_of", "uncompiled"]


def uncompiled(function: Any) -> Any:
    return function  # JAX compiles around its callbacks


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    return getattr(collectives, kind)(keras.ops.convert_to_tensor(value), **arguments)


def reduce_gradients(
    how: Distribution, local: Sequence[Any], variables: Sequence[Any], **settings: Any
) -> tuple[list[Any], Any]:
    given = [None if g is None else keras.ops.convert_to_tensor(g, sparse=False) for g in local]
    pipeline = pipeline_for(how, given, variables, device.available(), "due" not in settings)
    weights = [variable.value for variable in variables]
    reduced, due = gradients.reduce_gradients(pipeline, given, weights, **settings)
    return reduced, due if is_traced([due]) else bool(due)
