"""Helpers that make the ranks' variables and objects agree. All members call each."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.adapter import ProcessSet, calls, global_process_set, name_ranks, runtime
from hvdp.errors import MismatchError
from hvdp.gradients import replicas
from hvdp.keras import compat, layer_state, replica
from hvdp.keras import functions as keras_functions
from hvdp.keras.sync_batch_norm import synchronize
from hvdp.tensorflow.bridge import blocking_call, to_array, translated, unconverted
from hvdp.tensorflow.collectives import assign_from_root
from hvdp.tensorflow.compat import eager_mode
from hvdp.tensorflow.variables import is_variable, native

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "check_replicas",
]

_OWN_STATE = re.compile(r"StateVar|seed_generator_state|moving_(mean|variance)")
"""Names of the variables in a module that follow each rank's own data or random numbers."""


def _contents(given: Any) -> tuple[list[Any], list[compat.Layer]]:
    """The variables, and the layers that they or the models among them bring along."""
    variables, layers = [], []
    for each in given:
        if compat.is_layer(each):
            variables += layer_state.shared_weights(each)
            layers += compat.layers_of(each)
        else:
            variables.append(each)
    layers += compat.owners(v for v in variables if is_variable(v) or compat.is_vocabulary(v))
    variables = [each for each in variables if not compat.is_vocabulary(each)]
    return variables, list({id(layer): layer for layer in layers}.values())


def _is_traced(variables: Sequence[tf.Variable]) -> bool:
    """Whether any `tf.function` has been traced with one of the trainable variables."""
    gc.collect()  # so that a function which the script has dropped does not count
    weights = {id(variable) for variable in variables if variable.trainable}
    functions = compat.instances(tf.types.experimental.ConcreteFunction)
    return any(id(variable) in weights for each in functions for variable in each.variables)


def _too_late(where: str) -> MismatchError:
    return MismatchError(
        f"{where}, and a tf.function keeps what a layer derives or looks up as it was when traced. "
        "Build the model, and call hvd.broadcast_variables(model, root_rank) eagerly before the "
        "first traced step."
    )


def _broadcast_layers(
    layers: Sequence[compat.Layer], variables: Sequence[tf.Variable], root: int, members: ProcessSet
) -> None:
    synchronize(layers, members)
    if not layer_state.has_state(layers):
        return
    changed = layer_state.broadcast(layers, root, members)
    stale = changed[0] if changed and _is_traced(variables) else None
    everyone = calls.allgather_object(stale, "keras.traced", members)
    by_rank = zip(runtime.communicator(members).ranks, everyone, strict=True)
    if ranks := [rank for rank, name in by_rank if name]:
        name = next(filter(None, everyone))
        raise _too_late(f"The broadcast has changed layer {name!r} on {name_ranks(ranks)}")


def _require_equal_layers(layers: Sequence[compat.Layer], members: ProcessSet) -> list[Any]:
    with eager_mode():
        if names := layer_state.differing(layers, members):
            raise _too_late(f"Layer {names[0]!r} differs between the ranks")
    return [np.int32(0)]


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite the variables with the root's. In a v1 graph, returns the op that does it.

    What their layers derive from them follows. A Keras model or layer, alone or in the list,
    stands for its weights and all other state of its layers, such as vocabularies.
    """
    variables = [variables] if compat.is_layer(variables) else list(variables)
    given, layers = _contents(variables)
    natives = list(map(native, given))
    replica.show(variables, process_set)
    if tf.executing_eagerly():  # a layer's weights of open shape go with its other state
        natives = [v for v in natives if v.shape.is_fully_defined() or not compat.owners([v])]
    values = assign_from_root(natives, root_rank, None, process_set)
    if tf.executing_eagerly():
        translated(_broadcast_layers, layers, natives, root_rank, process_set)
    elif not tf.inside_function():
        return tf.group(values)
    elif layer_state.has_state(layers):
        check = partial(_require_equal_layers, layers, process_set)
        with tf.control_dependencies(values):  # an error must not cut the broadcast short
            blocking_call(check, [], [tf.int32], ordered=True)
    return None


@unconverted
def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raise, naming variables and ranks, unless they are equal on all members, bit for bit.

    Takes a Keras model, a module or a list of variables. What layers derive or look up counts too,
    but neither a model's random generators nor the statistics of its plain batch normalisation.
    """
    if not tf.executing_eagerly():
        raise RuntimeError("check_replicas runs eagerly only. Call it outside the traced step.")
    if compat.is_layer(model):
        return keras_functions.check_replicas(model, process_set)
    if isinstance(model, tf.Module):
        model = [v for v in model.variables if v.trainable or not _OWN_STATE.search(v.name)]
    variables, layers = _contents(tf.nest.flatten(getattr(model, "trainable_variables", model)))
    arrays = (
        (getattr(each, "path", each.name), to_array(native(each).read_value()))
        for each in variables
    )
    return replicas.compare(chain(arrays, layer_state.named_digests(layers)), process_set)


def broadcast_global_variables(root_rank: int) -> Any:
    """An op that broadcasts all global variables of the default v1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "There are no global variables when running eagerly. "
            "Use hvd.broadcast_variables(model.variables, root_rank)."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts all global variables once a session has been created."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


@unconverted
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's `obj`. It runs at once and adds nothing to a graph, so it needs no `session`."""
    return translated(calls.broadcast_object, obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    return partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


@unconverted
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every member's `obj`, in rank order."""
    return list(translated(calls.allgather_object, obj, name, process_set))
