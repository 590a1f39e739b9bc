"""`fit` on `hvd.batches`, and an epoch that is resumed, against one process."""

import numpy as np
import pytest

import hvdp.keras as hvd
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
    close(logs.history["val_loss"], [model.evaluate(X, Y, verbose=0)])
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
    norm = keras.layers.BatchNormalization()
    all_close(dealt, trained(norm, hvd.DistributedOptimizer, X, Y, 5, shuffle=False), 1e-4)


@pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])
@ranks
def test_fit_takes_the_batches_of_tf_data(pool):
    import tensorflow as tf

    model, data = compiled(), hvd.batches(tf.data.Dataset.from_tensor_slices((X, Y)), 5)
    model.fit(data, epochs=2, verbose=0, shuffle=False)
    all_close(model.get_weights(), alone(2, is_shuffled=False))


@ranks
def test_a_resumed_epoch_reads_the_batches_that_it_had_left(pool):
    model = compiled(steps_per_execution=1 if pool == "torch" else 2)
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)

    def interrupt(batch, logs):
        if (state.epoch, batch) == (1, 2):
            raise InterruptedError

    def fit(*more):
        kinds = ("CommitStateCallback", "UpdateBatchStateCallback", "UpdateEpochStateCallback")
        callbacks = [*(getattr(hvd.elastic, kind)(state) for kind in kinds), *more]
        data = hvd.batches((X, Y), 5, shuffle=True, seed=7)
        model.fit(data, epochs=3 - state.epoch, verbose=0, callbacks=callbacks)

    with pytest.raises(InterruptedError):
        fit(keras.callbacks.LambdaCallback(on_batch_begin=interrupt))
    state.restore()
    fit()
    all_close(model.get_weights(), alone(3))
