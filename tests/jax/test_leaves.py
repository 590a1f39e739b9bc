"""Unusual leaves, and state outside the weights."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import sparse

import hvdp.jax as hvd
from hvdp.jax.bridge import is_inexact
from tests.jax.support import rows, same, start, three_ranks, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")


@pytest.mark.parametrize("passes", [1, 2])
@three_ranks
def test_tied_integer_key_and_missing_leaves(members, passes):
    weight = start()
    params = {"a": weight, "b": weight, "ids": jnp.arange(2), "key": jax.random.key(0), "no": None}

    def objective(params, batch):
        return jnp.mean(jnp.tanh(batch @ (params["a"] + params["b"]))[..., params["ids"]])

    def train(optimizer, batch):
        gradient, state = jax.grad(objective, allow_int=True)(params, batch), optimizer.init(params)
        gradient["b"] = gradient["a"]
        for _ in range(passes):
            update, state = optimizer.update(gradient, state, params)
        return update["a"], update["b"]

    inner = optax.masked(optax.adam(0.1, eps=1.0), lambda tree: jax.tree.map(is_inexact, tree))
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    optimizer = hvd.DistributedOptimizer(inner, op=hvd.Sum, process_set=members, **options)
    expected = jax.grad(objective, allow_int=True)(params, rows(3))["a"] * 3
    expected = -0.1 * expected / (abs(expected) + 1)
    same(jax.jit(train, static_argnums=0)(optimizer, rows(3)[hvd.rank()]), [expected] * 2)
    same(train(optimizer, rows(3)[hvd.rank()]), [expected] * 2)


@two_ranks
def test_keys_and_float0_in_collectives():
    keys, nothing = jax.random.split(jax.random.key(0)), np.zeros(2, jax.dtypes.float0)
    assert (jax.jit(hvd.allgather)(keys[hvd.rank()][None]) == keys).all()
    assert hvd.broadcast(keys[hvd.rank()], 1) == keys[1]
    assert hvd.allreduce([nothing, 1.0], op=hvd.Sum)[0] is nothing
    with pytest.raises(TypeError, match=r"PRNG keys at \['key'\]"):
        hvd.allreduce({"key": keys})


def one_entry(row, value):
    return sparse.BCOO((jnp.array([value], "float32"), jnp.array([[row, 0]])), shape=(3, 2))


@pytest.mark.parametrize("passes", [1, 2])
@three_ranks
def test_sparse_gradients_of_a_dense_weight(members, passes):
    inner = optax.stateless(lambda g, _: g.todense() if isinstance(g, sparse.BCOO) else g)
    optimizer = hvd.DistributedOptimizer(
        inner, backward_passes_per_step=passes, process_set=members
    )
    gradient, state = one_entry(hvd.rank(), 3.0), optimizer.init(start())
    gradient = gradient.todense() if hvd.rank() == 2 else gradient
    for _ in range(passes):
        update, state = jax.jit(optimizer.update)(gradient, state, start())
    same(update, np.array([[passes, 0]] * 3))


@three_ranks
def test_sparse_matrices_keep_their_indices_or_are_refused(members):
    options = {"op": hvd.Sum, "process_set": members}
    optimizer, mine = hvd.DistributedOptimizer(optax.identity(), **options), one_entry(1, 2.0)
    for result in (hvd.allreduce(mine, **options), optimizer.update(mine, (), mine)[0]):
        same(result.todense(), one_entry(1, 6.0).todense())
    odd = {"table": one_entry(hvd.rank() // 2, 1.0)}
    for call in (lambda: hvd.allreduce(odd, **options), lambda: optimizer.update(odd, ())):
        with pytest.raises(hvd.HorovodInternalError, match=r"\['table'\].*rank 2.*todense"):
            call()
    with pytest.raises(TypeError, match="todense"):
        hvd.allgather(mine, process_set=members)


@two_ranks
def test_a_gradient_that_one_rank_lacks_is_named():
    gradients = {"a": start(), "b": None if hvd.rank() else start()}
    with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
        hvd.DistributedOptimizer(optax.identity()).update(gradients, ())


@three_ranks
def test_leaves_that_are_no_arrays_are_sent_and_compared(members):
    def leaves(number):
        return {
            "words": np.array(["a", "b" * number]),
            "hashes": np.array([1 << 40]) + number,
            "huge": (1 << 70) + number,
            "phase": f"phase {number}",
            "seen": {"a", number},
            "config": SimpleNamespace(sizes=[1, number]),
        }

    mine = {**leaves(1 + hvd.rank() // 2), "activation": jnp.tanh}
    with pytest.raises(hvd.HorovodInternalError, match="differ in 6 of") as caught:
        hvd.check_replicas(mine, members)
    assert all(name in str(caught.value) for name in leaves(0))
    step = jnp.int32(0) if hvd.rank() < 2 else 7  # as when one rank has read a checkpoint
    found = hvd.broadcast_parameters({**mine, "step": step}, 2, members)
    hvd.check_replicas(found, members)
    assert (found["step"], found["hashes"].tolist()) == (7, [(1 << 40) + 2])
    assert (found["words"].tolist(), found["phase"]) == (["a", "bb"], "phase 2")


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.second = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm.mean[...] += seed


@two_ranks
def test_an_nnx_model_keeps_its_ties_and_its_own_random_streams():
    model = Model(hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match="mean"):
        hvd.check_replicas(model)
    copy, epoch = hvd.broadcast_parameters((model, hvd.rank()), 1)
    nnx.update(model, hvd.broadcast_parameters(nnx.state(model), 1))
    for each in (copy, model):
        hvd.check_replicas(each)
        assert each.second.kernel is each.first.kernel and epoch == each.norm.mean[0] == 1
        assert each.dropout.rngs.key[...] == Model(hvd.rank()).dropout.rngs.key[...]


@two_ranks
def test_an_elastic_state_keeps_variables_tied():
    state = hvd.elastic.JaxState(model=Model(hvd.rank()))
    for act in (state.sync, state.commit, state.restore):
        act()
        assert state.model.second.kernel is state.model.first.kernel
    same(state.model.first.kernel, Model(0).first.kernel)


@two_ranks
def test_a_commit_inside_an_accumulation_is_refused():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), backward_passes_per_step=2)
    params = jnp.ones(2)
    state = hvd.elastic.JaxState(inner=optimizer.init(params))
    _, state.inner = optimizer.update(params, state.inner, params)
    with pytest.raises(ValueError, match="gradients are being accumulated"):
        state.commit()
    _, state.inner = optimizer.update(params, state.inner, params)
    state.commit()
    hvd.allgather_object(None)
