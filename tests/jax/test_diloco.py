import jax
import jax.numpy as jnp
import optax
import pytest

import hvdp.jax as hvd
from hvdp.core import runtime
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical
from tests.diloco_rule import STREAMING, on_the_small_problem
from tests.jax.support import two_ranks

pytestmark = pytest.mark.xdist_group("adapters")


def loss(parameters, x, y):
    w1, b1, w2, b2 = parameters
    return jnp.mean((jnp.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)


def begin(**settings):
    optimizer = hvd.DiLoCo(optax.sgd(0.1, 0.9), **STREAMING, **settings)

    def train_step(params, opt_state, x, y):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, x, y), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = list(map(jnp.array, support.weights()))
    return optimizer, jax.jit(train_step, donate_argnums=(0, 1)), params, optimizer.init(params)


@pytest.mark.parametrize("hosts", [None, [[0, 1], [0, 1], [2, 3], [2, 3]]])
@support.ranks(pool="jax on 4")
def test_it_follows_the_published_rule(hosts):
    if hosts:
        runtime.engine().job.hosts = ["a", "a", "b", "b"]
    optimizer, train_step, params, opt_state = begin(dense_within_host=bool(hosts))
    for batch in support.my_batches(7):
        params, opt_state = optimizer.step(train_step, params, opt_state, *batch)
    params = optimizer.synchronize(params)
    all_close(params, on_the_small_problem(7, hosts))
    assert_identical(params)


@two_ranks
def test_an_elastic_state_goes_back_to_each_ranks_place_in_the_round():
    optimizer, train_step, params, opt_state = begin()
    state = hvd.elastic.JaxState(params=params, opt_state=opt_state, optimizer=optimizer, step=0)

    def train():
        for x, y in support.my_batches(7)[state.step :]:
            state.params, state.opt_state = optimizer.step(
                train_step, state.params, state.opt_state, x, y
            )
            state.step += 1
            if state.step == 4:
                state.commit()

    train()
    state.restore()
    state.sync()
    train()
    all_close(optimizer.synchronize(state.params), on_the_small_problem(7))


@two_ranks
def test_statistics_take_the_mean_and_a_bare_step_is_refused():
    optimizer, train_step, params, opt_state = begin()
    with pytest.raises(ValueError, match="would train alone"):
        train_step(params, opt_state, *support.my_batches(1)[0])

    def moved(variables, opt_state):
        return jax.tree.map(lambda leaf: leaf + hvd.rank(), variables), opt_state, "loss"

    variables = {"params": jnp.zeros(2), "batch_stats": jnp.zeros(2)}
    variables, _, more = optimizer.step(moved, variables, ())
    variables = optimizer.synchronize(variables)
    all_close([variables["params"], variables["batch_stats"]], [0.5 * 0.7 * 1.9, 0.5])
    assert more == "loss"
