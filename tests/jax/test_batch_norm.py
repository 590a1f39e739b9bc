"""Synchronised batch normalisation, against Flax's own on the joined batches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import hvdp.jax as hvd
import hvdp.jax.linen
import hvdp.jax.nnx
from tests.jax.support import rows, same, start, three_ranks, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")

JOINED = np.random.default_rng(0).normal(2, 3, size=(7, 3)).astype("float32")


def my_share():
    return np.split(JOINED, [5, 5])[hvd.rank()]  # 5 rows, none and 2


@three_ranks
def test_moments_with_a_mask_and_a_large_mean(members):
    x = 1e3 + rows(3).reshape(3, 2, 3, 2)
    mask = jnp.arange(12).reshape(3, 2, 1, 2) % 5 > 0
    mine = jnp.where(mask, x, jnp.nan)[hvd.rank()]
    y, moments = hvd.sync_batch_norm(mine, axis=1, mask=mask[hvd.rank()], process_set=members)
    mean, variance = x.mean((0, 1, 3), where=mask), x.var((0, 1, 3), where=mask)
    same(moments, (mean, variance), 1e-4)
    same(y, (mine - mean[:, None]) / jnp.sqrt(variance[:, None]), 1e-3)
    half, moments = hvd.sync_batch_norm(mine.astype("bfloat16"), process_set=members)
    assert (half.dtype, moments[0].dtype) == (jnp.bfloat16, jnp.float32)


@three_ranks
def test_two_linen_layers_on_uneven_batches(members):
    def train(layer, optimizer, batch):
        layers = [
            linen.Dense(3),
            layer(False, momentum=0.5),
            jnp.tanh,
            layer(False, use_bias=False),
        ]
        model = linen.Sequential(layers)
        variables = model.init(jax.random.key(0), JOINED)

        @jax.checkpoint
        def objective(params):
            y, stats = model.apply({**variables, "params": params}, batch, mutable="batch_stats")
            return jnp.sum(jnp.sin(y) * batch) / len(JOINED), stats

        gradient, stats = jax.grad(objective, has_aux=True)(variables["params"])
        return optimizer.update(gradient, ())[0], stats

    layer = partial(hvdp.jax.linen.SyncBatchNorm, process_set=members, name=None)
    optimizer = hvd.DistributedOptimizer(optax.identity(), op=hvd.Sum, process_set=members)
    found = jax.jit(partial(train, layer, optimizer))(my_share())
    same(found, jax.jit(partial(train, linen.BatchNorm, optax.identity()))(JOINED), 1e-4)


@three_ranks
def test_two_nnx_layers_on_uneven_batches(members):
    def train(layer, transformation, batch):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(layer(3, rngs=rngs), jnp.tanh, layer(3, momentum=0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: jnp.sum(jnp.sin(m(batch)) * batch))(model))

        for _ in range(2):
            step(model, optimizer)
        model.eval()
        return nnx.state(model), model(JOINED)

    layer, inner = partial(hvdp.jax.nnx.SyncBatchNorm, process_set=members), optax.sgd(0.01, 0.9)
    optimizer = hvd.DistributedOptimizer(inner, op=hvd.Sum, process_set=members)
    same(train(layer, optimizer, my_share()), train(nnx.BatchNorm, inner, JOINED), 1e-4)


@two_ranks
def test_averages_over_a_local_axis_are_refused():
    model = {"norm": nnx.BatchNorm(3, axis_name="batch", rngs=nnx.Rngs(0))}
    for call in (hvd.broadcast_parameters, hvd.check_replicas):
        with pytest.raises(ValueError, match=r"\['norm'\].*'batch'.*SyncBatchNorm"):
            call(model)
    optimizer = hvd.DistributedOptimizer(optax.identity())
    with pytest.raises(ValueError, match=r"'batch'.*hvd.allreduce"):
        jax.vmap(lambda g: optimizer.update(jax.lax.pmean(g, "batch"), ()), axis_name="batch")(
            start()
        )
    with pytest.raises(ValueError, match="no axis_name"):
        hvdp.jax.linen.SyncBatchNorm(False, axis_name="batch").init(jax.random.key(0), JOINED)
