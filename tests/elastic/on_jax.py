"""A worker with a compiled step that donates its arguments, and with error feedback."""

from functools import partial

import horovod.jax as hvd
import jax
import jax.numpy as jnp
import optax

from tests.elastic import faults

hvd.init()
faults.note("started")
GRADIENT = jnp.linspace(1.0, 2.0, 4096).reshape(64, 64)


def make_step(compression):
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1, momentum=0.5), compression=compression)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, inner, key):
        updates, inner = optimizer.update({"w": GRADIENT}, inner, params)
        return optax.apply_updates(params, updates), inner, jax.random.split(key)[0]

    params = {"w": jnp.zeros((64, 64)) + hvd.rank()}
    parts = {"params": params, "inner": optimizer.init(params), "key": jax.random.key(hvd.rank())}
    return step, hvd.elastic.JaxState(**parts, compression=compression, step=0)


@hvd.elastic.run
def train(state, step):
    faults.resumed(state.step)
    while state.step < 8:
        faults.reach(state.step)
        faults.phase("compute")
        state.params, state.inner, state.key = step(state.params, state.inner, state.key)
        state.step += 1
        if state.step % 2 == 0:
            state.commit()
    return [state.params["w"].ravel().tolist(), jax.random.key_data(state.key).tolist()]


# All ranks have the same gradient, so the second run, in which none dies, is the judge.
results = [train(*reversed(make_step(hvd.Compression.topk(0.25)))) for _ in range(2)]
faults.note("done", results=results)
