"""Helpers that make the ranks' variables and objects agree. All members call each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from hvdp.core import calls, replicas
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.tensorflow.bridge import to_array, translated, unconverted
from hvdp.tensorflow.collectives import assign_from_root
from hvdp.tensorflow.variables import native

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "check_replicas",
]


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite the variables with the root's. In a v1 graph, returns the op that does it."""
    values = assign_from_root(list(map(native, variables)), root_rank, None, process_set)
    return None if tf.executing_eagerly() or tf.inside_function() else tf.group(values)


@unconverted
def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raise, naming variables and ranks, unless they are equal on all members, bit for bit.

    Takes a model or module, whose trainable variables count, or a list of variables.
    """
    if not tf.executing_eagerly():
        raise RuntimeError("check_replicas runs eagerly only. Call it outside the traced step.")
    variables = getattr(model, "trainable_variables", model)
    arrays = (
        (getattr(each, "path", each.name), to_array(native(each).read_value()))
        for each in tf.nest.flatten(variables)
    )
    replicas.compare(arrays, process_set)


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
