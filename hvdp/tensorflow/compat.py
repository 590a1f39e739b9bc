"""Every private name and unspecified behaviour of TensorFlow that hvdp relies on.

One that is missing raises an `ImportError`: at import, or else at the first use of its feature.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.frameworks import PrivateNames

_private = PrivateNames("TensorFlow", tf.__version__, tested="2.22")

eager_mode = _private.get("tensorflow.python.eager.context:eager_mode", "callbacks in graphs")
is_under_xla = _private.get(
    "tensorflow.python.ops.control_flow_util:GraphOrParentsInXlaContext",
    "refusing collectives under XLA",
)

_FORWARD = "forward-mode derivatives"
stop_recording = _private.get("tensorflow.python.eager.record:stop_recording", _FORWARD)
record_operation = _private.get("tensorflow.python.eager.record:record_operation", _FORWARD)

WRITERS = ["assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub", "scatter_update"]
WRITERS += ["scatter_nd_add", "scatter_nd_sub", "scatter_nd_update", "_restore_from_tensors"]
"""The methods of a variable that write to it. `tf.train.Checkpoint` uses the last."""

if "_tape" not in getattr(tf.GradientTape(), "__dict__", ()):
    raise _private.missing("a GradientTape whose state is its __dict__", "wrapping tapes")


def share_state(tape: tf.GradientTape, source: tf.GradientTape) -> None:
    """Make `tape` a view of `source`, so that entering or watching with either counts for both."""
    tape.__dict__ = vars(source)


def outer_graph(graph: tf.Graph) -> tf.Graph:
    """The graph in which a function's graph is being built."""
    return _private.attribute(graph, "outer_graph", "naming collectives in nested functions")


def run_independently(ops: Iterable[tf.Operation]) -> bool:
    """Take stateful ops out of a `tf.function`'s program order. False in a graph that has none."""
    feature, graph = "ranks that trace in different orders", tf.compat.v1.get_default_graph()
    order = _private.attribute(graph, "experimental_acd_manager", feature)
    if order is not None:
        for op in ops:
            _private.attribute(order, "run_independently", feature)(op)
    return order is not None


def exclusive(tensor: tf.Tensor) -> tf.Tensor:
    """A host tensor in memory that nothing else sees: its own if possible, or else a copy."""
    _require_copying_snapshot()
    return tf.raw_ops.Snapshot(input=tensor)


@cache
def _require_copying_snapshot() -> None:
    with eager_mode(), tf.device("CPU:0"):
        held = tf.constant(np.zeros(2, np.float32))
        if np.shares_memory(np.asarray(held), np.asarray(tf.raw_ops.Snapshot(input=held))):
            raise _private.missing("a Snapshot op that copies", "reducing gradients in place")


def inside_keras_variable(value: object) -> Any:
    """What a variable of Keras 3 wraps, and otherwise None. Its public `value` may be a cast."""
    # In early versions, `keras.Variable` is only a subclass of the class that layers use.
    if isinstance(value, getattr(sys.modules.get("keras.src.backend"), "Variable", ())):
        keras = PrivateNames("Keras", sys.modules["keras"].__version__, tested="3.16")
        return keras.attribute(value, "_value", "using its variables with TensorFlow")
    return None
