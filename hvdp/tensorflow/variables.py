"""TensorFlow's variables, and those of Keras 3 that wrap them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from hvdp.gradients.functional import VariableKey
from hvdp.tensorflow.compat import inside_keras_variable


def unwrapped(value: Any) -> Any:
    """The `tf.Variable` inside a Keras variable; anything else as it is."""
    inner = None if isinstance(value, tf.Variable) else inside_keras_variable(value)
    return inner if isinstance(inner, tf.Variable) else value


def is_variable(value: Any) -> bool:
    return isinstance(unwrapped(value), tf.Variable)


def native(variable: Any) -> tf.Variable:
    if not is_variable(variable):
        raise ValueError(f"Expected a variable, but got a {type(variable).__name__}.")
    return unwrapped(variable)


def key_of(variable: Any) -> VariableKey:
    return VariableKey.of(native(variable))
