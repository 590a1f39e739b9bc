"""What the tests of JAX share."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np

import hvdp.jax as hvd
from tests.adapters import support

two_ranks = support.ranks(pool="jax")


def three_ranks(body):
    """Runs `body(members, ...)` on three ranks of the pool of four, to start no further pool."""

    @functools.wraps(body)
    def on_members(**arguments):
        members = hvd.add_process_set([0, 1, 2])
        if members.included():
            body(members, **arguments)
        hvd.barrier()

    signature = inspect.signature(body)
    on_members.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
    return support.ranks(on_members, pool="jax on 4")


def same(actual, expected, tolerance=1e-5):
    support.all_close(jax.tree.leaves(actual), jax.tree.leaves(expected), tolerance)


def rows(size, step=0):
    """A batch for each rank, each with another mean."""
    values = np.random.default_rng(step).normal(size=(size, 4, 3)) + np.arange(size)[:, None, None]
    return jnp.asarray(values, jnp.float32)


def start():
    return jnp.linspace(-0.5, 0.7, 6).reshape(3, 2)


def loss(weight, batch):
    return jnp.mean((jnp.tanh(batch @ weight) - batch[..., :2] / 3) ** 2)
