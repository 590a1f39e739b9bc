"""One rank's step raises, and the job goes on."""

import time

import jax
import jax.numpy as jnp
import optax
import pytest

import hvdp.jax as hvd
from tests.jax.support import loss, rows, same, start, three_ranks

pytestmark = pytest.mark.xdist_group("adapters")


def _raise_if(flag):
    if flag:
        time.sleep(0.05)
        raise MemoryError("no room")
    return flag


@jax.custom_vjp
def fragile(weight, flag):
    return weight


fragile.defvjp(
    lambda weight, flag: (weight, flag),
    lambda flag, gradient: (gradient + jax.pure_callback(_raise_if, flag, flag), None),
)


@jax.jit
def late(value):
    """Keeps the next call waiting, so that JAX runs it in the background."""
    return value + 0 * jnp.linalg.inv(jnp.eye(400) + value)[0, 0]


@pytest.mark.parametrize("then", ["retry", "skip"])
@pytest.mark.parametrize("way", ["eager", "jit", "in the background"])
@three_ranks
def test_a_backward_pass_raises_on_one_rank(members, way, then):
    inner = optax.sgd(0.1, 0.9)
    optimizer = hvd.DistributedOptimizer(inner, process_set=members)

    def apply(optimizer, weight, state, gradient):
        update, state = optimizer.update(gradient, state, weight)
        return weight + update, state

    def step(weight, state, batch, flag):
        gradient = jax.grad(lambda w: loss(fragile(w, flag), batch))(weight)
        return apply(optimizer, weight, state, gradient)

    step = step if way == "eager" else jax.jit(step)
    found = expected = start(), inner.init(start())
    for number in range(3):
        batches, fails = rows(3, number), number == 1 and hvd.rank() == 1
        if fails:
            flag = late(1.0) if way == "in the background" else jnp.float32(1)
            with pytest.raises(Exception, match="no room"):
                jax.block_until_ready(step(*found, batches[1], jnp.float32(flag)))
        if fails and then == "skip":
            found = apply(optimizer, *found, jnp.zeros_like(start()))
        else:
            found = step(*found, batches[hvd.rank()], jnp.float32(0))
        kept = batches[::2] if number == 1 and then == "skip" else batches
        expected = apply(inner, *expected, jax.grad(loss)(expected[0], kept) * len(kept) / 3)
    same(found, expected)
