"""`fit` on `hvd.batches`, and an epoch that is resumed, against one process."""

import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.keras import variables
from hvdp.keras.backend import keras
from tests.adapters import support
from tests.adapters.support import all_close, close, ranks
from tests.adapters.trainers import keras_model

pytestmark = pytest.mark.xdist_group("adapters")

ROWS = np.random.default_rng(3).normal(size=(16, 6)).astype("float32")
X, Y = ROWS[:, :4], ROWS[:, 4:]


def compiled(**options):
    model = keras_model(support.weights())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9)), "mse", **options)
    return model


def loss_of(model, rows):
    w1, b1, w2, b2 = model.get_weights()
    return np.mean((np.tanh(X[rows] @ w1 + b1) @ w2 + b2 - Y[rows]) ** 2)


def alone(epochs, is_shuffled=True):
    """In batches of 5, so that the last has one sample."""
    generators = [np.random.default_rng([7, epoch]) for epoch in range(epochs)]
    orders = [each.permutation(16) if is_shuffled else np.arange(16) for each in generators]
    parts = [part for order in orders for part in np.split(order, [5, 10, 15])]
    return support.one_process(len(parts), batches=[(X[part], Y[part]) for part in parts])


@ranks
def test_fit_gives_the_weights_of_one_process(pool):
    model, data = compiled(), hvd.batches((X, Y), 5, shuffle=True, seed=7)
    averaging = [hvd.callbacks.MetricAverageCallback()]
    model.fit(data, epochs=2, verbose=0)
    logs = model.fit(data, validation_data=hvd.batches((X, Y), 5), verbose=0, callbacks=averaging)
    all_close(model.get_weights(), alone(3))
    close(logs.history["val_loss"], [loss_of(model, slice(None))])
    assert np.isfinite(logs.history["loss"]).all()


@ranks
def test_synchronized_statistics_with_uneven_parts_and_an_empty_one(pool):
    def trained(norm, wrap, *data, **options):
        layers = [
            keras.layers.Dense(5),
            norm,
            keras.layers.Activation("tanh"),
            keras.layers.Dense(2),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers])
        layers[0].set_weights(support.weights()[:2])
        layers[3].set_weights(support.weights()[2:])
        model.compile(wrap(keras.optimizers.SGD(0.1)), "mse")
        model.fit(*data, verbose=0, **options)
        return model.get_weights()

    dealt = trained(hvd.SyncBatchNormalization(), hvd.DistributedOptimizer, hvd.batches((X, Y), 5))
    if hvd.rank() == 0:  # tracing takes most of the time, so one rank is the judge for all
        norm = keras.layers.BatchNormalization()
        all_close(dealt, trained(norm, lambda plain: plain, X, Y, 5, shuffle=False), 1e-4)
    support.assert_identical(dealt)


@pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])
@ranks
def test_fit_takes_the_batches_of_tf_data(pool):
    import tensorflow as tf

    model, data = compiled(), hvd.batches(tf.data.Dataset.from_tensor_slices((X, Y)), 5)
    model.fit(data, epochs=2, verbose=0, shuffle=False)
    all_close(model.get_weights(), alone(2, is_shuffled=False))


def elastic_callbacks(state):
    kinds = ("CommitStateCallback", "UpdateBatchStateCallback", "UpdateEpochStateCallback")
    return [getattr(hvd.elastic, kind)(state) for kind in kinds]


def interrupt_and_resume(state, make_data, **options):
    def interrupt(batch, logs):
        if (state.epoch, batch) == (1, 2):
            raise InterruptedError

    def fit(*more):
        callbacks, epochs = [*elastic_callbacks(state), *more], 3 - state.epoch
        return state.model.fit(
            *make_data(), epochs=epochs, verbose=0, callbacks=callbacks, **options
        )

    with pytest.raises(InterruptedError):
        fit(keras.callbacks.LambdaCallback(on_batch_begin=interrupt))
    state.restore()
    return fit().history


@ranks
def test_a_resumed_epoch_reads_the_batches_that_it_had_left(pool):
    model = compiled(steps_per_execution=1 if pool == "torch" else 2)
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    start = [each.copy() for each in variables.read(model.optimizer.variables)]
    interrupt_and_resume(state, lambda: [hvd.batches((X, Y), 5, shuffle=True, seed=7)])
    all_close(model.get_weights(), alone(3))

    # These are arrays for fit() to shuffle. Each rank trains on 11 of them, in its own order.
    model.set_weights(support.weights())
    variables.write(model.optimizer.variables, start)
    state.epoch = 0
    history = interrupt_and_resume(state, lambda: [X.astype(float), Y, 3], validation_split=0.3)
    parts = []
    for epoch in range(3):
        orders = [np.random.default_rng([r, epoch]).permutation(11) for r in range(hvd.size())]
        parts += [part.ravel() for part in np.split(np.array(orders), [3, 6, 9], 1)]
    expected = support.one_process(0, batches=[(X[part], Y[part]) for part in parts])
    all_close(model.get_weights(), expected)
    close(history["val_loss"][-1], loss_of(model, slice(11, None)))


@ranks
def test_data_whose_order_would_not_come_again_is_refused_before_training():
    import tensorflow as tf

    model, pairs = compiled(), tf.data.Dataset.from_tensor_slices((X, Y))
    callbacks = elastic_callbacks(hvd.elastic.KerasState(model))
    shuffled = pairs.shuffle(16, seed=1).batch(4).prefetch(1)
    for data in ([shuffled], [hvd.batches(pairs, 4, shuffle=True)], [tf.constant(X), Y]):
        with pytest.raises(ValueError, match=r"shuffled anew.*steps_per_epoch"):
            model.fit(*data, callbacks=callbacks)
    model.fit(shuffled.repeat(), steps_per_epoch=2, verbose=0, callbacks=callbacks)
    model.fit(pairs.batch(4), verbose=0, callbacks=callbacks)
    assert model.optimizer.iterations.numpy() == 6


@pytest.mark.parametrize(("pool", "kind"), [("tf-keras", "arrays"), ("jax", "tf.data")])
@ranks
def test_a_bounded_evaluation_with_fewer_samples_in_a_batch_than_ranks(pool, kind):
    import tensorflow as tf

    model, data = compiled(), (X[:7], Y[:7])
    data = data if kind == "arrays" else tf.data.Dataset.from_tensor_slices(data)
    options = {"verbose": 0, "callbacks": [hvd.callbacks.MetricAverageCallback()]}
    close(model.evaluate(hvd.batches(data, 1), steps=3, **options), loss_of(model, slice(3)))
    validation = {"validation_data": hvd.batches(data, 3), "validation_steps": 3}
    history = model.fit(X[:3], Y[:3], epochs=2, **validation, **options).history
    close(history["val_loss"][-1], loss_of(model, slice(7)))
