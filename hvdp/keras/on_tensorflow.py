"""What the Keras adapter needs from a backend, on TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

import hvdp.tensorflow as collectives
from hvdp.tensorflow.bridge import hook_for
from hvdp.tensorflow.bridge import unconverted as uncompiled
from hvdp.tensorflow.gradients import reduce_gradients
from hvdp.tensorflow.variables import is_variable, key_of

__all__ = ["collective", "hook_for", "is_variable", "key_of", "reduce_gradients", "uncompiled"]


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    function = getattr(collectives, kind)
    if tf.executing_eagerly() or tf.inside_function() or tf.is_tensor(value):
        return function(value, **arguments)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(function(value, **arguments))
