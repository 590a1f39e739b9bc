"""Reads TensorFlow's variables for the check of the replicas, even while a graph is running."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from hvdp.adapter import Array, global_process_set
from hvdp.gradients.functional import FunctionalStore
from hvdp.gradients.replicas import Replica
from hvdp.keras.replica import VariableReplica, declared_local
from hvdp.tensorflow import bridge, compat
from hvdp.tensorflow.collectives import assign_from_root
from hvdp.tensorflow.variables import is_variable, native


def values_of(variables: Iterable[Any]) -> list[tf.Tensor]:
    """Without any cast for mixed precision, and unseen by tapes."""
    read = tf.raw_ops.ReadVariableOp
    return [read(resource=each.handle, dtype=each.dtype) for each in map(native, variables)]


class TensorFlowReplica(VariableReplica):
    def can_read(self, variable: Any) -> bool:
        """Not if it is of another backend of Keras, or of a v1 graph."""
        return is_variable(variable) and hasattr(getattr(native(variable), "handle", 0), "numpy")

    def read(self, variable: Any) -> Array:
        with compat.eager_mode():
            return bridge.to_array(*values_of([variable]))

    def broadcast(self, given: Sequence[Any], root_rank: int) -> None:
        with compat.eager_mode():
            assign_from_root(list(map(native, given)), root_rank, "catch_up", global_process_set)

    def read_in_graph(self) -> list[Any]:
        """What a pass in this graph may compare. It captures no model that the graph leaves out."""
        used = {id(handle) for graph in bridge.graphs() for handle in graph.external_captures}
        others = [*self.others(related=True).values(), *self.others(related=False).values()]
        return [*self.always_read(), *(each for each in others if id(native(each).handle) in used)]


class SessionReplica(Replica):
    """Only a session can read the variables of a v1 graph, so there the graph makes the digests."""

    def __init__(self, store: FunctionalStore) -> None:
        local = {*store.options.local, *declared_local}
        self._names = {
            at: store.specs[at].name for at, k in enumerate(store.keys) if k not in local
        }
        self._digests: dict[str, int] = {}

    def fingerprints(self, variables: Sequence[tf.Variable], is_due: tf.Tensor) -> tf.Tensor:
        def compute() -> tf.Tensor:
            rows = [tf.reshape(variables[at].read_value(), [1, -1]) for at in self._names]
            return tf.bitcast(tf.concat(list(map(tf.fingerprint, rows)), 0), tf.int64)

        nothing = tf.zeros([0], tf.int64)
        return tf.cond(is_due, compute, lambda: nothing) if self._names else nothing

    def take(self, fingerprints: Array) -> None:
        self._digests = dict(zip(self._names.values(), fingerprints.tolist(), strict=False))

    def digests(self) -> dict[str, int]:
        return self._digests

    summary = digests
