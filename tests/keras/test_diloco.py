import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.core import runtime
from hvdp.keras.backend import keras
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, ranks
from tests.adapters.trainers import keras_model
from tests.diloco_rule import STREAMING, on_the_small_problem

pytestmark = pytest.mark.xdist_group("adapters")


def compiled(seed=0, **settings):
    model = keras_model(support.weights(seed))
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    return model, hvd.DiLoCo(model, **STREAMING, **settings)


def fit(model, first, last, **options):
    x, y = map(np.concatenate, zip(*support.my_batches(7)[first:last], strict=True))
    model.fit(x, y, 4, shuffle=False, verbose=0, **options)


@ranks
def test_fit_follows_the_published_rule_and_saves_no_local_model(pool, tmp_path):
    (model, _), path = compiled(seed=hvd.rank()), tmp_path / f"{hvd.rank()}.weights.h5"

    class Saving(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 5:
                self.model.save_weights(str(path))

    fit(model, 0, 7, callbacks=[Saving()])
    all_close(model.get_weights(), on_the_small_problem(7))
    assert_identical(model.get_weights())
    model.load_weights(str(path))
    all_close(model.get_weights(), on_the_small_problem(7, stop=6))


@pytest.mark.parametrize("pool", ["torch", "jax"])
@ranks
def test_an_elastic_state_goes_back_to_each_ranks_place_in_the_round(pool):
    (model, diloco), batches = compiled(), support.my_batches(7)
    state = hvd.elastic.KerasState(model, diloco=diloco)
    for number, batch in enumerate(batches):
        model.train_on_batch(*batch)
        if number == 3:
            state.commit()
    state.restore()
    state.sync()
    fit(model, 4, 7)
    all_close(model.get_weights(), on_the_small_problem(7))


@pytest.mark.parametrize("pool", ["tensorflow", "jax"])
@ranks
def test_fit_takes_dealt_batches_and_a_rank_with_no_sample_borrows_one(pool):
    (model, _), (other, _) = compiled(), compiled()
    x, y = support.joined_batches(1)[0]
    size = len(x) - 1  # so the second batch has one sample
    first = hvd.batches((x, y), size)[0]
    model.fit(hvd.batches((x, y), size), verbose=0)
    other.train_on_batch(*first)
    other.fit(x[size:], y[size:], verbose=0)
    all_close(model.get_weights(), other.get_weights())


@ranks
def test_dense_within_host():
    runtime.engine().job.hosts = ["a", "a", "b"]
    model, _ = compiled(dense_within_host=True)
    fit(model, 0, 7)
    all_close(model.get_weights(), on_the_small_problem(7, hosts=[[0, 1], [0, 1], [2]]))


@ranks(pool="torch")
def test_statistics_and_what_is_refused():
    model = keras.Sequential([keras.Input([4]), keras.layers.BatchNormalization(momentum=0.5)])
    with pytest.raises(ValueError, match="compile it first"):
        hvd.DiLoCo(model)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    with pytest.raises(ValueError, match="plain optimizer"):
        hvd.DiLoCo(model)
    model.compile(keras.optimizers.SGD(use_ema=True), "mse")
    with pytest.raises(ValueError, match="use_ema"):
        hvd.DiLoCo(model)
    model.compile(keras.optimizers.SGD(), "mse")
    hvd.DiLoCo(model)
    x = np.full((2, 4), hvd.rank(), np.float32)
    with pytest.raises(ValueError, match="broadcasts by itself"):
        model.fit(x, x, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    model.fit(x, x, verbose=0)
    assert_identical(model.get_weights())
    support.close(model.get_weights()[2], 0.25)


@ranks(pool="torch")
def test_an_unfrozen_layer_gets_no_other_layers_momentum():
    first, second = keras.layers.Dense(4), keras.layers.Dense(4)
    model, x = keras.Sequential([keras.Input([4]), first, second]), np.ones((2, 4), np.float32)
    first.trainable = False
    model.compile(keras.optimizers.SGD(0.1), "mse")
    hvd.DiLoCo(model)
    model.fit(x, x, verbose=0)
    before, first.trainable = first.get_weights(), True
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(x, x, verbose=0)
    all_close(first.get_weights(), before)
