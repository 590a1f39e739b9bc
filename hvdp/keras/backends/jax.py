"""What the Keras adapter needs from a backend, on JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from hvdp.adapter.stores import store_for
from hvdp.gradients.functional import ReducerOptions
from hvdp.jax import collectives, device, gradients
from hvdp.jax.bridge import is_traced
from hvdp.jax.operations import Jax
from hvdp.keras.backends import KerasVariables
from hvdp.keras.replica import VariableReplica


class _Jax(KerasVariables, Jax):
    pass


FRAMEWORK = _Jax()


def uncompiled(function: Any) -> Any:
    return function  # JAX compiles around its callbacks


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    return getattr(collectives, kind)(keras.ops.convert_to_tensor(value), **arguments)


def reduce_gradients(
    options: ReducerOptions, local: Sequence[Any], variables: Sequence[Any], **settings: Any
) -> tuple[list[Any], Any]:
    given = [None if g is None else keras.ops.convert_to_tensor(g, sparse=False) for g in local]
    on_gpu, narrow = device.available(), not {"due", "count"} & settings.keys()
    store = store_for(FRAMEWORK, options, given, variables, on_gpu=on_gpu, narrow=narrow)
    weights = {
        spec.name: variable.value
        for spec, key, variable in zip(store.specs, store.keys, variables, strict=True)
        if key not in options.local
    }
    reduced, due = gradients.reduce_gradients(store, given, weights, **settings)
    VariableReplica.of(store, variables, compares=False)
    return reduced, due if is_traced([due]) else bool(due)
