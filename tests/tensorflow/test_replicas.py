"""Loops with a tape keep one model on all ranks, or get an error."""

import copy
import gc
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdp.tensorflow as hvd
from hvdp.gradients import replicas
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, my_batches, ranks
from tests.adapters.trainers import keras_model

pytestmark = pytest.mark.xdist_group("adapters")
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


def stepper(model, optimizer, **options):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        tape = hvd.PartialDistributedGradientTape(tape, **options)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


def always_comparing():
    return mock.patch.object(replicas, "monotonic", lambda: float("inf"))


@both_ways
@ranks
def test_a_broadcast_after_the_first_step_is_in_time_unless_the_root_has_resumed(wrap):
    def train(resumed_at):
        model, optimizer = keras_model(support.weights(hvd.rank())), keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)
        optimizer.iterations.assign(0 if hvd.rank() else resumed_at)
        step = wrap(stepper(model, optimizer))
        for number, batch in enumerate(my_batches(3)):
            step(*batch)
            if number == 0:
                hvd.broadcast_variables([*model.weights, *optimizer.variables], 0)
        assert_identical(model.weights)

    train(0)
    with pytest.raises(tf.errors.OpError, match="optimizers do not start from the same step"):
        train(1)


@ranks
def test_updates_in_the_same_graph_never_disturb_the_comparison():
    model, optimizer = keras_model(support.weights()), keras.optimizers.AdamW(0.01, 0.5)
    optimizer.build(model.trainable_weights)
    step = stepper(model, optimizer)

    @tf.function
    def steps(x, y):
        for _ in tf.range(20):
            step(x, y)
            step(y[:, :1] * x, y)

    with always_comparing():
        steps(*my_batches(1)[0])
    assert_identical(model.weights)


@both_ways
@ranks
def test_a_second_model_whose_tape_is_not_wrapped_is_found(wrap):
    first, second = tf.Variable(1.0), tf.Variable(1.0, name="critic")
    for variable in (first, second):
        hvd.broadcast_variables([variable], 0)

    @wrap
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = first * second * (hvd.rank() + 1)
        first.assign_sub(0.1 * hvd.DistributedGradientTape(tape).gradient(loss, first))
        second.assign_sub(0.1 * tape.gradient(loss, second))

    with always_comparing(), pytest.raises(tf.errors.OpError, match="critic' differs"):
        for _ in range(4):
            step()


@both_ways
@ranks
def test_join_leaves_one_model_and_one_optimizer_but_for_what_is_local(wrap):
    own, norm = keras.layers.Dense(2), keras.layers.BatchNormalization(momentum=0.5)
    model, optimizer = keras.Sequential([keras.Input((4,)), norm, own]), keras.optimizers.Adam()
    step = wrap(stepper(model, optimizer, local_layers=own))
    for batch in my_batches(4)[: 2 + hvd.rank()]:
        step(*batch)
    local = [*own.weights, *optimizer.variables[-4:]]
    before = [each.numpy() for each in local]
    hvd.join()
    assert_identical([*norm.weights, *optimizer.variables[:-4]])
    all_close(local, before, 0)
    rows = (x[4 * max(n - 1, 0) :] for n, (x, _) in enumerate(support.joined_batches(4)))
    support.close(
        norm.moving_mean, np.dot([1 / 16, 1 / 8, 1 / 4, 1 / 2], [x.mean(0) for x in rows])
    )


@both_ways
@pytest.mark.parametrize("deed", ["nothing", "an element", "the rate", "a checkpoint"])
@ranks
def test_the_last_update_is_compared_but_not_what_follows(wrap, deed, tmp_path):
    def main():
        weight, is_odd = tf.Variable(tf.zeros(9000), name="table"), hvd.rank() == 2
        bias, saved = tf.Variable(0.0), tf.train.Checkpoint(weight=weight)
        path = saved.write(str(tmp_path / str(hvd.rank())))

        @wrap
        def step(rate):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.reduce_sum(weight + bias) * hvd.rank()
            weight.assign(weight - rate * tape.gradient(loss, [bias, weight])[1])

        for is_last in (False, False, False, True):
            if is_last and is_odd and deed == "an element":
                weight.scatter_nd_add([[4321]], [1.0])
            step(tf.constant(1.0 + (is_last and is_odd and deed == "the rate")))
        if is_odd and deed != "the rate":
            saved.read(path)

    with mock.patch.object(replicas, "monotonic", lambda: 0):
        main()
    gc.collect()
    error = support.error_at_exit()
    assert "'1.table' differs" in error if deed in ("an element", "the rate") else not error


@both_ways
@ranks
def test_a_rank_that_joins_before_its_first_step_is_caught_up(wrap):
    def train(is_broadcast):
        layers = [keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
        keras.utils.set_random_seed(0)
        model, optimizer = keras.Sequential(layers), keras.optimizers.Adamax()
        if is_broadcast:
            hvd.broadcast_variables(model.trainable_weights, 0)
        step = wrap(stepper(model, optimizer))
        for batch in my_batches(2)[: hvd.rank()]:
            step(*batch)
        hvd.join()
        assert_identical([*model.weights, *optimizer.variables])
        assert optimizer.iterations.numpy() == 2

    train(is_broadcast=True)
    with pytest.raises(tf.errors.OpError, match="to rank 0, which took no step"):
        train(is_broadcast=False)


def v1_loop(rates, nudge_at=None, by_tape=False):
    """Returns the values of all global variables after a `join()`. The last one is local."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        weight, own = tf.Variable(tf.zeros(3), name="weight"), tf.Variable(0.0, name="own")
        rate = v1.placeholder(tf.float32, [])
        optimizer = v1.train.MomentumOptimizer(rate, 0.5)
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(weight) + own
        if by_tape:
            step = optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        else:
            optimizer = hvd.DistributedOptimizer(optimizer, scale_local_gradients=False)
            optimizer.register_local_var(own)
            step = optimizer.minimize(loss)
        session.run(v1.global_variables_initializer())
        for number, value in enumerate(rates):
            if number == nudge_at and hvd.rank() == 1:
                session.run(weight.assign_add([0, 1, 0]))
            session.run(step, {rate: value})
        session.run(hvd.join())
        return session.run(v1.global_variables())


@ranks
def test_a_v1_graph_is_compared_in_every_step():
    with pytest.raises(tf.errors.OpError, match=r"'0\.weight' differs"):
        v1_loop([1] * 5, nudge_at=4, by_tape=True)
    with pytest.raises(tf.errors.OpError, match=r"'0\.weight' differs"):
        v1_loop([1] * 5, nudge_at=3)
    v1_loop([1, 1, 1, 1 + hvd.rank()])
    assert "'0.weight' differs" in support.error_at_exit()


@ranks
def test_join_in_a_v1_graph_leaves_one_model_but_for_what_is_local():
    weight, own, momentum, own_momentum = v1_loop([1] * hvd.rank())
    all_close([weight, momentum], [-2.5, 1.5])
    all_close([own, own_momentum], [(0, 0), (-1, 1), (-2.5, 1.5)][hvd.rank()])


@ranks
def test_a_variable_that_is_watched_can_be_copied_and_exported(tmp_path):
    module, path = tf.Module(), str(tmp_path / str(hvd.rank()))
    module.weight = weight = tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = weight * hvd.rank()
    weight.assign_add(tape.gradient(loss, weight))
    tf.saved_model.save(module, path)
    copies = [tf.saved_model.load(path).weight, copy.deepcopy(weight)]
    for each in copies:
        each.assign_add(1.0)
    all_close([weight, *copies], [2, 3, 3])
