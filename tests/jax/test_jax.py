"""On four ranks, so that the ranks' values 1 to 4 average 2.5 and add up to 10."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hvdp.jax as hvd
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, close
from tests.adapters.trainers import jax_loss

pytestmark = pytest.mark.xdist_group("adapters")

ranks = support.ranks(pool="jax on 4")
two_ranks = support.ranks(pool="jax")  # for tests whose time goes into compiling
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def mine(shape=(), dtype=jnp.float32):
    return jnp.full(shape, hvd.rank() + 1, dtype)


@both_ways
@ranks
def test_collectives_over_pytrees(wrap):
    rank = hvd.rank()

    def everything(tree):
        return [
            hvd.allreduce(tree, op=hvd.Sum),
            hvd.broadcast(tree, 2),
            hvd.allgather(tree),
            hvd.reducescatter(tree, postscale_factor=2),
            hvd.alltoall(tree),
        ]

    tree = {"a": mine([4], jnp.bfloat16), "b": (mine([4, 300_000], jnp.int32), None)}
    expected = [[10] * 4, [3] * 4, np.repeat([1, 2, 3, 4], 4), [5], [1, 2, 3, 4]]
    for result, values in zip(wrap(everything)(tree), expected, strict=True):
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        assert (result["a"].dtype, result["b"][0].dtype) == (jnp.bfloat16, jnp.int32)
        assert result["a"].tolist() == np.asarray(result["b"][0])[:, -1].tolist() == list(values)
    constant = wrap(lambda: hvd.allreduce(rank / 3, compression=hvd.Compression.fp16))
    close(constant(), 0.5, 1e-3)
    assert hvd.allreduce({}) == {}


@pytest.mark.quick
@ranks
def test_a_collective_on_constants_runs_in_every_call():
    function = jax.jit(lambda: hvd.allreduce(1.0, op=hvd.Sum, name="constant"))
    for value in (1.0, 5.0):
        total = function() if hvd.rank() else hvd.allreduce(value, op=hvd.Sum, name="constant")
        assert total == 3 + value


@pytest.mark.quick
@both_ways
@ranks
def test_gradients(wrap):
    rank = hvd.rank()

    def gradient(function, x, upstream):
        return jax.grad(lambda x: jnp.sum(function(x) * upstream))(x)

    def scaled(value, **how):
        return [
            gradient(lambda x: hvd.allgather(x, **how), jnp.ones(2), jnp.arange(8.0) * value),
            gradient(lambda x: hvd.broadcast(x, 1, **how), jnp.ones(2), value),
            gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, **how), jnp.ones(5), value),
        ]

    def gradients(value):
        two = jnp.ones(2) * value
        return [
            gradient(lambda x: hvd.allreduce([x, jnp.arange(2)], op=hvd.Sum)[0], two, value),
            gradient(hvd.alltoall, jnp.ones(4), value),
            gradient(lambda x: gradient(lambda y: hvd.allreduce(y) ** 3, x, 1), two, 1),
            *scaled(value),
            *scaled(value, horovod_gradient=True),
        ]

    true = [[20 * rank, 20 * rank + 10], 10 * (rank == 1), [1, 1, 2, 3, 4]]
    horovods = map(np.multiply, true, [1 / 4, 1 / 4, 4])
    all_close(wrap(gradients)(mine()), [10, [1, 2, 3, 4], 15, *true, *horovods])


@ranks
def test_uneven_rows_work_outside_jit_and_are_explained_inside():
    rank = hvd.rank()
    assert hvd.allgather(mine([rank])).tolist() == [2, 3, 3, 4, 4, 4]
    found = jax.grad(lambda x: hvd.allgather(x) @ jnp.arange(6.0))(mine([rank]))
    assert found.tolist() == [[], [0], [4, 8], [12, 16, 20]][rank]
    out, received = hvd.alltoall(mine([4]), [0, 1, 2, 0])
    assert received.tolist() == [[0, 1, 2, 0][rank]] * 4 and len(out) == sum(received)
    found = jax.grad(lambda x: jnp.sum(hvd.alltoall(x, [0, 1, 2, 0])[0] * mine()))(mine([4]))
    assert found.tolist() == [2, 3, 3, 0]
    with pytest.raises(ValueError, match="splits"):
        jax.jit(lambda x: hvd.alltoall(x, [1, 1, 1, 1]))(mine([4]))
    with pytest.raises(Exception, match="Pad the arrays"):
        jax.jit(hvd.allgather)(mine([rank + 1])).block_until_ready()
    with pytest.raises(hvd.HorovodInternalError, match="rank 3"):
        hvd.allreduce(mine([rank // 3]))
    close(jax.jit(hvd.allreduce)(mine()), 2.5)


@two_ranks
def test_broadcast_parameters_takes_any_state():
    rank = hvd.rank()
    weight = jnp.full(2, 1.0) if rank else np.full(2, 7, np.float32)  # as from a checkpoint
    state = {"w": weight, "key": jax.random.key(rank), "step": 10 + rank, "name": str(rank)}
    state = hvd.broadcast_parameters(state, 0)
    assert state.pop("w").tolist() == [7, 7] and state.pop("key") == jax.random.key(0)
    assert state == {"step": 10, "name": "0"} and type(state["step"]) is int


def train(optimizer, batches, wrap=jax.jit):
    def step(parameters, state, x, y):
        value, grad = jax.value_and_grad(jax_loss)(parameters, x, y)
        extra = {"value": value, "grad": grad, "value_fn": lambda p: jax_loss(p, x, y)}
        updates, state = optimizer.update(grad, state, parameters, **extra)
        return optax.apply_updates(parameters, updates), state

    parameters, step = list(map(jnp.asarray, support.weights())), wrap(step)
    # With the weak types of a new state, the second step would be compiled again.
    state = jax.tree.map(np.asarray, optimizer.init(parameters))
    for x, y in batches:
        parameters, state = step(parameters, state, x, y)
    return parameters


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.chain(optax.adamw(0.05), optax.contrib.reduce_on_plateau(0.5, patience=1)),
        lambda: optax.lbfgs(),
        lambda: optax.chain(optax.sgd(3.0), optax.scale_by_backtracking_linesearch(8)),
    ],
    ids=["plateau", "lbfgs", "backtracking"],
)
@two_ranks
def test_transformations_that_look_at_the_loss(make):
    result = train(hvd.DistributedOptimizer(make()), support.my_batches(4))
    assert_identical(result)
    if hvd.rank() == 0:
        all_close(result, train(make(), support.joined_batches(4)), 1e-3)


@two_ranks
def test_a_line_search_refuses_lossy_compression():
    optimizer = hvd.DistributedOptimizer(optax.lbfgs(), compression=hvd.Compression.onebit())
    with pytest.raises(ValueError, match="line search"):
        train(optimizer, support.my_batches(1))


@two_ranks
def test_averaged_accumulation_without_jit():
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1, 0.9), **options)
    result = train(optimizer, support.my_batches(5), lambda step: step)
    all_close(result, support.one_process(5, 0.5, passes=2))
    with pytest.raises(ValueError, match="optax transformation"):
        hvd.DistributedOptimizer(optax.sgd)


@pytest.mark.quick
@ranks
def test_join_waits_for_steps_that_are_still_running():
    step = jax.jit(lambda x: hvd.allreduce(jnp.linalg.inv(jnp.eye(200) * x)[0, 0], op=hvd.Sum))
    results = [step(mine()) for _ in range(3 if hvd.rank() else 2)]
    assert hvd.join() != 0
    all_close(results, [25 / 12, 25 / 12, 13 / 12][: len(results)])
