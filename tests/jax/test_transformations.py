"""Collectives under JAX's transformations, and optimizers that evaluate the loss."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import hvdp.jax as hvd
from hvdp.core import calls
from hvdp.jax.leaves import is_key
from tests.jax.support import loss, rows, same, start, three_ranks, two_ranks

pytestmark = pytest.mark.xdist_group("adapters")


@three_ranks
def test_a_collective_under_checkpoint_in_scan_runs_once_each_way(members):
    average = partial(hvd.allreduce, process_set=members)

    def gradient(average, batch):
        @jax.checkpoint
        def layer(x, weight):
            return jnp.tanh((x - average(x.mean(0))) @ weight), None

        weights = jnp.stack([jnp.eye(3) + 0.1, jnp.eye(3) - 0.2])
        return average(jax.grad(lambda w: jnp.mean(jax.lax.scan(layer, batch, w)[0] ** 3))(weights))

    with mock.patch.object(calls, "run", wraps=calls.run) as run:
        found = jax.jit(partial(gradient, average))(rows(3)[hvd.rank()]).block_until_ready()
    same(found, gradient(lambda x: x, rows(3).reshape(-1, 3)))
    kinds = [call.args[2] for call in run.call_args_list]
    assert kinds == ["allreduce"] * 2 + ["allreduce.grad"] * 2 + ["allreduce"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@three_ranks
def test_vmap_and_jvp_give_what_separate_calls_give(members, wrap):
    def everything(x):
        return [
            hvd.allreduce([x, jnp.ones(2)], op=hvd.Sum, process_set=members)[0],
            hvd.allgather(x, process_set=members),
            hvd.broadcast(x, 1, process_set=members),
            hvd.alltoall(x, process_set=members),
            hvd.reducescatter(x, process_set=members),
        ]

    x = rows(3)[hvd.rank()]
    each = [everything(row) for row in x]
    same(wrap(jax.vmap(everything))(x), jax.tree.map(lambda *parts: np.stack(parts), *each))
    same(wrap(partial(jax.jvp, everything))((x[0],), (x[1],)), each[:2])


@two_ranks
def test_what_has_no_elementwise_or_forward_rule():
    x, adasum = rows(2)[hvd.rank()], partial(hvd.allreduce, op=hvd.Adasum)
    same(jax.vmap(adasum)(x), np.stack([adasum(row) for row in x]))
    with pytest.raises(ValueError, match="op=Max has no derivative"):
        jax.jvp(partial(hvd.allreduce, op=hvd.Max), (x,), (x,))
    with pytest.raises(ValueError, match="op=Min has no derivative"):
        jax.grad(lambda x: hvd.allreduce(x, op=hvd.Min).sum())(x)
    found = jax.grad(lambda x: jnp.sum(x * jax.lax.stop_gradient(hvd.allreduce(x, op=hvd.Max))))(x)
    same(found, rows(2).max(0))
    with pytest.raises(ValueError, match="first axis"):
        jax.vmap(hvd.allgather)(x[0])


@two_ranks
def test_second_derivatives_and_derivatives_through_the_update():
    def hessian(average, batch):
        def centred(weight):
            return loss(weight, batch - average(jnp.tanh(batch @ weight).mean()))

        return average(jax.hessian(centred)(start()))

    def meta_gradient(optimizer, average, batch):
        def after_a_step(weight):
            update, _ = optimizer.update(jax.grad(loss)(weight, batch), optimizer.init(weight))
            return loss(weight + update, batch * 2)

        return average(jax.grad(after_a_step)(start()))

    def both(wrap, average, batch):
        return hessian(average, batch), meta_gradient(wrap(optax.sgd(0.5)), average, batch)

    found = jax.jit(partial(both, hvd.DistributedOptimizer, hvd.allreduce))(rows(2)[hvd.rank()])
    same(found, jax.jit(partial(both, lambda x: x, lambda x: x))(rows(2)))


@two_ranks
def test_collectives_keep_their_order_with_a_scripts_callbacks():
    def step(x):
        io_callback(lambda: seen.append(run.call_count), None, ordered=True)
        y = hvd.allreduce(x)
        io_callback(lambda: seen.append(run.call_count), None, ordered=True)
        return y

    seen = []
    with mock.patch.object(calls, "run", wraps=calls.run) as run:
        jax.jit(step)(1.0)
        jax.effects_barrier()
    assert seen == [0, 1]


def sam():
    climb = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    return optax.contrib.sam(optax.sgd(0.2), climb, opaque_mode=True)


def backtracking():
    search = optax.scale_by_backtracking_linesearch(5, store_grad=True)
    return optax.chain(optax.sgd(2.0), search)


MAKERS = {
    "obj_fn": lambda: optax.contrib.sophia(0.05, update_interval=1, gamma=10.0),
    "grad_fn": sam,
    "value": lambda: optax.polyak_sgd(10.0),
    "value_fn": backtracking,
}


def train(argument, optimizer, batches, objective, by_hand=lambda tree: tree):
    @jax.jit
    def step(weight, state, batch):
        def local(weight):
            return objective(weight, batch)

        if argument == "value_fn":
            value, grad = optax.value_and_grad_from_state(local)(weight, state=state)
        else:
            value, grad = jax.value_and_grad(local)(weight)
        extra = {
            "obj_fn": lambda: {"obj_fn": lambda w: by_hand(local(w))},
            "grad_fn": lambda: {"grad_fn": lambda w, _: by_hand(jax.grad(local)(w))},
            "value": lambda: {"value": by_hand(value)},
            "value_fn": lambda: {
                "value": value,
                "grad": grad,
                "value_fn": lambda w: by_hand(local(w)),
            },
        }[argument]()
        update, state = optimizer.update(grad, state, weight, **extra)
        return weight + update, state

    carry = start(), optimizer.init(start())
    carry = jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), carry)
    for batch in batches:
        carry = step(*carry, batch)
    return carry[0]


@pytest.mark.parametrize("argument", MAKERS)
@three_ranks
def test_optimizers_that_evaluate_the_loss(members, argument):
    batches = [rows(3, 0 if argument == "value_fn" else step) for step in range(3)]
    mine = [batch[hvd.rank()] for batch in batches]
    found = []
    for by_hand in (lambda tree: tree, partial(hvd.allreduce, process_set=members)):
        optimizer = hvd.DistributedOptimizer(MAKERS[argument](), process_set=members)
        found.append(train(argument, optimizer, mine, loss, by_hand))
    hvd.check_replicas(found, members)
    if hvd.rank() == 0:
        same(found, [train(argument, MAKERS[argument](), batches, loss)] * 2, 1e-4)
    optimizer = hvd.DistributedOptimizer(MAKERS[argument](), op=hvd.Sum, process_set=members)
    with pytest.raises(ValueError, match=r"under op=Sum.* Use op=Average"):
        train(argument, optimizer, mine, loss)


@two_ranks
def test_a_losss_own_arguments_are_left_alone():
    def update(updates, state, params, *, value_fn, grad_fn, loss_fn):
        return (value_fn(params, loss_fn=loss_fn), grad_fn(params)), state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    extra = {"value_fn": lambda w, loss_fn: loss_fn(w) ** 2, "grad_fn": lambda w: w * 5}
    optimizer, one = hvd.DistributedOptimizer(inner), jnp.ones(())
    found, _ = optimizer.update(one, (), one, loss_fn=lambda w: w + hvd.rank(), **extra)
    same(found, [(1 + 4) / 2, 5])
