"""The three ways of running TensorFlow code. The function gets a variable for each value."""

import pytest
import tensorflow as tf


def eager(function, *values):
    results = function(*map(tf.Variable, values))
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), results)


def traced(function, *values):
    return eager(tf.function(function), *values)


def session(function, *values):
    with tf.Graph().as_default(), tf.compat.v1.Session() as running:
        fetches = function(*map(tf.Variable, values))
        running.run(tf.compat.v1.global_variables_initializer())
        return running.run(fetches)


every_mode = pytest.mark.parametrize("run", [eager, traced, session])
in_graphs = pytest.mark.parametrize("run", [traced, session])
