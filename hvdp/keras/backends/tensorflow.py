"""What the Keras adapter needs from a backend, on TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdp.tensorflow import collectives
from hvdp.tensorflow.bridge import graphs
from hvdp.tensorflow.bridge import unconverted as uncompiled
from hvdp.tensorflow.functions import broadcast_global_variables
from hvdp.tensorflow.gradients import mark_reduced, reduce_gradients
from hvdp.tensorflow.operations import FRAMEWORK

__all__ = ["FRAMEWORK", "after_update", "collective", "reduce_gradients", "uncompiled"]
__all__ += ["broadcast_global_variables", "graphs", "mark_reduced"]  # only TensorFlow needs these


def after_update(options: object, values: object) -> None:
    """`TensorFlowReplica` watches the variables themselves, since that also serves tapes."""


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    function = getattr(collectives, kind)
    if tf.executing_eagerly() or tf.inside_function() or tf.is_tensor(value):
        return function(value, **arguments)
    # Scripts for a v1 graph expect a plain value back, as when they average a final score.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(function(value, **arguments))
