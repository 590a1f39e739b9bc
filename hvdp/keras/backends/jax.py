"""What the Keras adapter needs from a backend, on JAX."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from hvdp.adapter.stores import store_for
from hvdp.gradients.functional import ReducerOptions
from hvdp.gradients.replicas import Replica
from hvdp.jax import collectives, compat, device, gradients
from hvdp.jax.bridge import is_inexact, is_traced
from hvdp.jax.operations import Jax
from hvdp.jax.weights import Weights
from hvdp.keras.backends import KerasVariables
from hvdp.keras.replica import VariableReplica


class _Jax(KerasVariables, Jax):
    pass


class _Replica(Weights, VariableReplica):
    """While `fit` runs, the variables are empty, so their values are compared inside each step."""

    progress, summary = Replica.progress, Replica.summary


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
    order = compat.order_of(given)
    store = store_for(
        FRAMEWORK, options, given, variables, on_gpu=on_gpu, narrow=narrow, order=order
    )
    _Replica.of(store, variables)
    reduced, due = gradients.reduce_gradients(store, given, **settings)
    return reduced, due if is_traced([due]) else bool(due)


def after_update(options: ReducerOptions, values: Iterable[tuple[Any, Any]]) -> None:
    replica = options.latest and options.latest.reducer.replicas.replica
    assert isinstance(replica, _Replica)
    known = {id(variable): value for variable, value in values}
    own, rates = (
        {name: known[id(v)] if known else v.value for name, v in each} for each in replica.trained()
    )
    # Outside the step's state, a weight would be compiled in as a constant.
    frozen = {n: known[id(v)] for n, v in replica.others(related=True).items() if id(v) in known}
    replica.compare_after_step({n: v for n, v in (own | frozen).items() if is_inexact(v)}, rates)
