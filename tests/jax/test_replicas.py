"""Ranks whose weights differ fail, and the error names the weight and the remedy."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import hvdp.jax as hvd
from hvdp.gradients import replicas
from tests.jax.support import same, three_ranks, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")
with_and_without_params = pytest.mark.parametrize("shown", [True, False], ids=["params", "none"])


def model(value=0.0):
    return {"bias": jnp.zeros(3), "kernel": jnp.full((300, 100), value, jnp.float32)}


def trainer(params, shown=True, wrap=jax.jit, **options):
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0), **options)
    state = optimizer.init(params)

    @wrap
    def step(params):
        gradients = jax.tree.map(jnp.ones_like, params)
        updates, _ = optimizer.update(gradients, state, params if shown else None)
        return optax.apply_updates(params, updates)

    def train(params, steps):
        for _ in range(steps):
            params = jax.block_until_ready(step(params))
        return params

    return train


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@with_and_without_params
@three_ranks
def test_ranks_that_never_agreed_in_one_element(members, shown, wrap):
    params = model()
    params["kernel"] = params["kernel"].at[200, 50].set(hvd.rank() == 2)
    with pytest.raises(Exception, match=r"kernel.* differs between ranks 0-1 and rank 2. Broadc"):
        trainer(params, shown, wrap, process_set=members)(params, 2)


@pytest.mark.parametrize("after", [0, 1])
@with_and_without_params
@two_ranks
def test_a_broadcast_after_init_or_after_the_first_step_is_in_time(shown, after):
    train = trainer(model(hvd.rank()), shown)
    params = hvd.broadcast_parameters(train(model(hvd.rank()), after))
    same(train(params, 3)["kernel"], -3 - after)


@two_ranks
def test_weights_that_one_rank_has_replaced_fail_the_next_step():
    train = trainer(model())
    params = train(model(), 4)
    with pytest.raises(Exception, match=r"diverged: .*bias.*kernel.* rank 0 and rank 1"):
        train(params if hvd.rank() else model(), 1)


@two_ranks
def test_one_bit_is_found_when_the_turn_of_whole_tensors_comes():
    train = trainer(model())
    params = train(model(), 3)
    if hvd.rank():
        params["kernel"] = params["kernel"].at[-1, -1].set(jnp.nextafter(-3.0, -4.0))
    with (
        mock.patch.object(replicas, "monotonic", itertools.count(10**12, 10**6).__next__),
        pytest.raises(Exception, match=r"diverged: .*kernel.* differs between rank 0 and rank 1"),
    ):
        train(params, 1)


@with_and_without_params
@two_ranks
def test_the_first_step_after_an_uneven_join_needs_the_last_ranks_weights(shown):
    train = trainer(model(), shown)
    params = train(model(), 2 + 2 * hvd.rank())
    last = hvd.join()
    with pytest.raises(Exception, match=r"differs? between .* sat out steps .* root_rank=last"):
        train(params, 1)
    same(train(hvd.broadcast_parameters(params, last), 2)["kernel"], -6)
