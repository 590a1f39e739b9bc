from contextlib import suppress

import jax
import jax.numpy as jnp
import pytest

import hvdp.jax as hvd
from tests.elastic.support import forgetting_signals
from tests.jax.support import two_ranks

pytestmark = pytest.mark.xdist_group("adapters")


@two_ranks
def test_frozen_weights_are_written_once_and_each_rank_keeps_its_key(tmp_path):
    step = jax.jit(lambda params: {**params, "head": params["head"] + 1}, donate_argnums=0)

    @hvd.elastic.run
    def train(state, is_first):
        state.key = jax.random.key(hvd.rank()) if is_first else state.key
        for _ in range(3):
            state.params = step(state.params)
            state.commit()
            state._writer.finish()

    def launch(is_first):
        params = {"base": jnp.full(100_000, is_first, jnp.bfloat16), "head": jnp.zeros(2000)}
        state = hvd.elastic.JaxState(params=params, key=jax.random.key(9))
        with forgetting_signals():
            state.commit_to(tmp_path)
            train(state, is_first)
        large = {path.name for path in tmp_path.iterdir() if path.stat().st_size > 100_000}
        hvd.barrier()
        return state, large

    (_, first), (state, second) = launch(True), launch(False)
    assert len(first) == 1 and first == second
    assert state.key == jax.random.key(hvd.rank())
    assert (state.params["base"] == 1).all() and (state.params["head"] == 6).all()


@two_ranks
@pytest.mark.parametrize(("every", "fails"), [(1, False), (100, False), (100, True)])
def test_each_rank_resumes_with_its_own_leaves_of_a_large_pytree(tmp_path, every, fails):
    @hvd.elastic.run
    def train(state, is_first):
        if is_first:
            mine = {"carry": jnp.full(2000, hvd.rank() + 1.0), "key": jax.random.key(hvd.rank())}
            state.all, state.order = state.all | mine, state.order + hvd.rank()
            state.commit()
            if fails:  # so the ranks exchange nothing after the commit, as after a death
                raise KeyError

    for is_first in (True, False):
        tree = {"weights": jnp.full(2000, is_first + 0.5), "carry": jnp.zeros(2000)}
        state = hvd.elastic.JaxState(all=tree | {"key": jax.random.key(9)}, order=jnp.arange(5000))
        with forgetting_signals(), suppress(KeyError):
            state.commit_to(tmp_path, every)
            train(state, is_first)
        hvd.barrier()
    assert (state.all["weights"] == 1.5).all() and (state.all["carry"] == hvd.rank() + 1).all()
    assert state.all["key"] == jax.random.key(hvd.rank())
    assert state.order[0] == hvd.rank()
