"""All ranks end `fit` with one model, or get an error."""

import re
from unittest import mock

import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.gradients import replicas
from hvdp.gradients.join import join
from hvdp.keras import variables
from hvdp.keras.backend import keras
from tests.adapters import support
from tests.adapters.support import assert_identical, close, my_batches, ranks
from tests.adapters.trainers import fit, keras_model

pytestmark = pytest.mark.xdist_group("adapters")


def compiled(model=None, optimizer=None):
    model = model or keras_model(support.weights())
    model.compile(hvd.DistributedOptimizer(optimizer or keras.optimizers.Adam(0.01)), "mse")
    return model


def nudge(variable):
    if hvd.rank() == 1:
        variables.write([variable], [variables.read([variable])[0] + 0.5])


@ranks
def test_running_statistics_are_the_same_on_all_ranks(pool):
    layer = keras.layers.BatchNormalization(momentum=0.5)
    model = compiled(keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(2)]))
    fit(model, my_batches(3), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_identical(model.get_weights())
    means = [x.mean(0) for x, _ in support.joined_batches(3)]
    close(layer.get_weights()[2], np.dot([1 / 8, 1 / 4, 1 / 2], means))


@pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])
@ranks
def test_sparse_gradients_of_uneven_batches_are_weighted(pool):
    def train(model, ranks):
        ids = np.array([[(rank + n) % 4] for rank in ranks for n in range(2 * rank + 1)])
        model.set_weights([np.ones((4, 2), "f")])
        model.train_on_batch(ids, np.float32(ids[..., None] * [1, 2]))
        return model.get_weights()[0]

    mine, one = (keras.Sequential([keras.Input((1,)), keras.layers.Embedding(4, 2)]) for _ in "ab")
    one.compile(keras.optimizers.SGD(0.5), "mse")
    compiled(mine, keras.optimizers.SGD(0.5))
    close(train(mine, [hvd.rank()]), train(one, range(hvd.size())))


@pytest.mark.parametrize(
    ("pool", "steps"),
    [*((pool, 0) for pool in support.POOLS), ("jax", 2), ("tf-keras", 2), ("torch", 2)],
)
@ranks
def test_join_leaves_one_model_and_one_optimizer(pool, steps):
    model = compiled()
    if batches := my_batches(4)[: 4 if hvd.rank() else steps]:
        fit(model, batches)
    join()
    assert_identical(variables.read([*model.weights, *variables.of_optimizer(model.optimizer)]))
    assert int(model.optimizer.iterations.numpy()) == 4


@ranks
def test_a_frozen_weight_that_differs_is_found_unless_it_is_local(pool):
    def train(is_local):
        model = keras_model(support.weights())
        model.layers[0].trainable = False
        nudge(bias := compiled(model).layers[0].bias)
        if is_local:
            model.optimizer.register_local_var(bias)
        for batch in my_batches(2):
            model.train_on_batch(*batch)

    train(is_local=True)
    with pytest.raises(Exception, match=r"1\.bias' differs between .*rank 1"):
        train(is_local=False)


@ranks
def test_a_rate_that_differs_in_the_last_step_is_found(pool):
    model, batch = compiled(), my_batches(1)[0]
    for _ in range(3):
        model.train_on_batch(*batch)
    nudge(model.optimizer.learning_rate)
    with pytest.raises(Exception, match="differ in the option 'learning_rate'"):
        model.train_on_batch(*batch)


@ranks
def test_the_last_step_of_fit_is_compared_but_not_what_follows(pool):
    def error(moment):
        model = compiled()
        callback = keras.callbacks.LambdaCallback(**{moment: lambda *_: nudge(model.weights[-1])})
        fit(model, my_batches(3), callbacks=[callback])
        return support.error_at_exit()

    assert not error("on_train_end")
    assert re.search(r"'3\.bias' differs .* after the last step", error("on_epoch_end"))


@pytest.mark.parametrize("pool", ["tensorflow", "torch", "tf-keras"])
@ranks
def test_the_last_batch_outside_fit_is_compared_but_not_what_follows(pool):
    def error(is_late):
        model, batch = compiled(), my_batches(1)[0]
        for number in range(4):
            if number == 3 and not is_late:
                nudge(model.weights[2])
            model.train_on_batch(*batch)
        if is_late:
            nudge(model.weights[-1])
        return support.error_at_exit()

    assert not error(is_late=True)
    with mock.patch.object(replicas, "monotonic", lambda: 0):
        assert re.search(r"'2\.kernel' differs .* after the last step", error(is_late=False))


@pytest.mark.parametrize("pool", ["torch"])
@ranks
def test_running_statistics_of_a_torch_module_are_the_same_on_all_ranks(pool):
    import torch

    norm = torch.nn.BatchNorm1d(4, momentum=0.5)
    layers = [keras.Input((4,)), keras.layers.TorchModuleWrapper(norm), keras.layers.Dense(2)]
    model = compiled(keras.Sequential(layers))
    norm.reset_running_stats()
    fit(model, my_batches(3), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_identical(norm.buffers())
    means = [x.mean(0) for x, _ in support.joined_batches(3)]
    close(norm.running_mean, np.dot([1 / 8, 1 / 4, 1 / 2], means))
