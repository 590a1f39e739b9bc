"""Weights that differ between ranks are found, on request and by themselves, in every adapter."""

from unittest import mock

import numpy as np
import pytest

from hvdp.core import calls, runtime
from hvdp.core.collectives import Broadcast
from hvdp.errors import MismatchError
from tests.adapters import numpy_adapter, support, trainers
from tests.adapters.support import my_batches, ranks, weights

pytestmark = pytest.mark.xdist_group("adapters")

DIFFERENT = "The ranks are training different models"


def keep_own_values(request, transport, notes):
    for array, out in zip(request._arrays, request._outs, strict=True):
        out[...] = array
    return request._outs


@pytest.mark.parametrize(
    ("pool", "train"),
    [
        ("torch", trainers.numpy),
        ("torch", trainers.pytorch),
        ("tensorflow", trainers.tensorflow_eager),
        ("tensorflow", trainers.tensorflow_function),
        ("tensorflow", trainers.tensorflow_v1),
        ("jax", trainers.jax_jit),
        *((pool, trainers.keras_fit) for pool in support.POOLS),
    ],
)
@ranks
def test_an_error_if_and_only_if_the_broadcast_is_missing(pool, train):
    support.assert_identical(train(my_batches(5)))
    with (
        mock.patch.object(Broadcast, "run", keep_own_values),
        mock.patch.object(calls, "broadcast_object", lambda value, *_, **__: value),
        pytest.raises(Exception, match=f"{DIFFERENT}.* differs? between rank 0 and rank"),
    ):
        train(my_batches(5))


def train_pytorch(steps, after_first_step):
    import torch

    import hvdp.torch as hvd

    torch.manual_seed(hvd.rank())
    model = torch.nn.Linear(3, 2)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.1), model.named_parameters()
    )
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.rand(4, 3)).sum().backward()
        optimizer.step()
        if step == 0 and after_first_step:
            hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.join()
    return [each.detach() for each in model.parameters()]


@ranks(pool="torch")
def test_a_broadcast_after_the_first_batch_is_in_time():
    support.assert_identical(train_pytorch(4, True))


@ranks(pool="torch")
def test_the_check_survives_a_rank_that_has_joined():
    support.assert_identical(train_pytorch(4 if runtime.rank() else 1, False))


@ranks(pool="tensorflow")
def test_the_keras_callback_may_broadcast_after_several_steps():
    import keras

    import hvdp.keras as hvd

    model = keras.Sequential([keras.layers.Dense(2)])  # unbuilt, so nothing is sent beforehand
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", steps_per_execution=4)
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    trainers.fit(model, my_batches(8), callbacks=callbacks)
    hvd.check_replicas(model)


def numpy_dict(arrays):
    return numpy_adapter, {f"w{at}": array for at, array in enumerate(arrays)}, "'w2'"


def pytorch_model(arrays):
    import torch

    import hvdp.torch as hvd

    model = torch.nn.ParameterList(map(torch.tensor, arrays))
    model.register_buffer("mean", torch.tensor(hvd.rank()))
    return hvd, model, "'2'"


def tensorflow_variables(arrays):
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    return hvd, [tf.Variable(array, name=f"w{at}") for at, array in enumerate(arrays)], "'w2:0'"


def keras_model(arrays):
    import hvdp.keras as hvd

    return hvd, trainers.keras_model(arrays), "/kernel"


def jax_pytree(arrays):
    import jax.numpy as jnp

    import hvdp.jax as hvd

    return hvd, {"layers": list(map(jnp.asarray, arrays))}, "['layers'][2]"


@pytest.mark.parametrize(
    ("pool", "build"),
    [
        ("torch", numpy_dict),
        ("torch", pytorch_model),
        ("tensorflow", tensorflow_variables),
        ("jax", jax_pytree),
        *((pool, keras_model) for pool in support.POOLS),
    ],
)
@ranks
def test_check_replicas_names_the_weight_and_rank_of_one_bit(pool, build):
    arrays, last = weights(), runtime.size() - 1
    hvd, model, _ = build(arrays)
    hvd.check_replicas(model)
    if runtime.rank() == last:
        arrays[2][-1, -1] = np.nextafter(arrays[2][-1, -1], np.float32(9))
    _, model, name = build(arrays)
    with pytest.raises(MismatchError, match="differ in 1 of 4 weights") as caught:
        hvd.check_replicas(model)
    line = str(caught.value).splitlines()[1]
    assert name in line and line.endswith(f" and rank {last}")
