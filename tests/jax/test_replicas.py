"""Ranks whose weights differ fail, and the error names the weight and the remedy."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvdp.jax as hvd
from hvdp.jax.leaves import fold
from tests.adapters import support
from tests.harness import horovodrun, run_command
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


@pytest.mark.parametrize("name", ["bias", "kernel"])
@two_ranks
def test_one_bit_is_found_in_the_last_step(name):
    train = trainer(model())
    params = train(model(), 5)
    if hvd.rank():
        params[name] = params[name].at[..., -1].set(jnp.nextafter(-5.0, -6.0))
    with pytest.raises(Exception, match=rf"diverged: .*{name}.* differs between rank 0 and rank 1"):
        train(params, 1)


@with_and_without_params
@two_ranks
def test_a_rate_that_differs_in_the_last_update_is_found(shown):
    rank, params = hvd.rank(), model()
    optimizer = hvd.DistributedOptimizer(optax.sgd(lambda count: 1 + rank * (count == 2)))
    update, state = jax.jit(optimizer.update), optimizer.init(params)
    for _ in range(2):
        _, state = update(model(1), state, params if shown else None)
    with pytest.raises(Exception, match=r"diverged: .*kernel.* differs between rank 0 and rank 1"):
        jax.block_until_ready(update(model(1), state, params if shown else None))


@pytest.mark.parametrize("is_mended", [False, True])
@two_ranks
def test_a_job_of_one_step_is_compared_as_it_ends(is_mended):
    train = trainer(model(hvd.rank()))
    params = train(model(hvd.rank()), 1)
    if is_mended:
        hvd.broadcast_parameters(params)
    assert ("'kernel']\" differs" in support.error_at_exit()) != is_mended


def test_a_fold_depends_on_every_bit_and_on_its_place():
    words = np.zeros((3, 300), np.float32)
    changed = [words.copy() for _ in range(5)]
    changed[1][2, -1], changed[2][0, 0], changed[3].flat[256] = 1e-45, -0.0, -0.0
    changed[4].flat[[0, 256]] = -0.0
    assert len({np.asarray(fold(each)).tobytes() for each in changed}) == 5


def test_a_job_fails_although_it_never_reads_the_results_of_the_failed_step():
    script = """if True:
        import jax, optax, hvdp.jax as hvd
        hvd.init()
        optimizer, x = hvd.DistributedOptimizer(optax.sgd(1.0)), jax.numpy.ones((400, 400))
        step = jax.jit(lambda x: optimizer.update(x @ x, optimizer.init(x), x)[0])
        for _ in range(2):
            step(x)
        # A step whose input is ready may run at once, and then raises by itself.
        late = jax.jit(lambda x: x + 0 * jax.numpy.linalg.inv(jax.numpy.eye(1500) + x[0, 0])[0, 0])
        step(late(x + hvd.rank()))
        print("the end")
    """
    run = run_command(horovodrun("-np", 2, sys.executable, "-c", script))
    assert run.returncode == 1 and "the end" in run.stdout
    assert "step of this rank failed. MismatchError: The replicas have diverged" in run.stderr


@with_and_without_params
@two_ranks
def test_the_first_step_after_an_uneven_join_needs_the_last_ranks_weights(shown):
    train = trainer(model(), shown)
    params = train(model(), 2 + 2 * hvd.rank())
    last = hvd.join()
    with pytest.raises(Exception, match=r"differs? between .* sat out steps .* root_rank=last"):
        train(params, 1)
    same(train(hvd.broadcast_parameters(params, last), 2)["kernel"], -6)
