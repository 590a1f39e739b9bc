"""`fit` on uneven batches equals one process on the joined ones."""

import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.gradients.join import join
from hvdp.keras.backend import keras
from tests.adapters import counts, support
from tests.adapters.support import all_close, assert_identical, ranks
from tests.adapters.trainers import keras_model

pytestmark = pytest.mark.xdist_group("adapters")

ROWS = [[2, 7, 3]] * 3 + [[2, 1, 3]]  # as fit() cuts them: only a last batch may be smaller


def fitted(optimizer, compiling=(), steps=4, **options):
    model = keras_model(support.weights())
    optimizer = hvd.DistributedOptimizer(optimizer, **{"weight_by_batch_size": True, **options})
    model.compile(optimizer, **{"loss": "mse", **dict(compiling)})
    x, y = map(np.concatenate, zip(*counts.my_batches(ROWS)[:steps], strict=True))
    model.fit(x, y, ROWS[0][hvd.rank()], shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize(  # test_batches.py has single passes on every backend
    ("pool", "passes"), [("torch", 1), *((pool, 2) for pool in support.POOLS)]
)
@ranks
def test_it_needs_no_option(pool, passes):
    optimizer = keras.optimizers.SGD(0.1, 0.9)
    result = fitted(optimizer, weight_by_batch_size=False, backward_passes_per_step=passes)
    by_pass = [[counts.batch(n, rank, ROWS) for rank in range(hvd.size())] for n in range(4)]
    joined = [tuple(map(np.concatenate, zip(*each, strict=True))) for each in by_pass]
    all_close(result, support.one_process(4, passes=passes, batches=joined))
    assert_identical(result)


@support.each_framework
@ranks
def test_accumulation_with_clipping_and_loss_scaling(pool):
    optimizer = keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5)
    result = fitted(keras.mixed_precision.LossScaleOptimizer(optimizer), backward_passes_per_step=2)
    all_close(result, counts.one_process(2, rows=ROWS, clip=0.5))
    assert_identical(result)


@pytest.mark.parametrize("pool", ["tensorflow", "torch", "jax"])
@ranks
def test_the_accumulation_of_keras_with_compression(pool):
    optimizer = keras.optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2)
    compiling = {"jit_compile": pool != "torch"}
    result = fitted(optimizer, compiling, compression=hvd.Compression.int8())
    all_close(result, counts.one_process(2, rows=ROWS), 5e-3)
    assert_identical(result)


@pytest.mark.parametrize("pool", ["torch", "tf-keras"])
@ranks
def test_single_passes_with_join_and_what_is_refused(pool):
    result = fitted(keras.optimizers.SGD(0.1, 0.9), steps=4 if hvd.rank() else 2)
    join()
    if hvd.rank():
        all_close(result, counts.one_process(rows=ROWS, present=lambda n, rank: rank or n < 2))
    with pytest.raises(ValueError, match="use op=Average"):
        fitted(keras.optimizers.SGD(), op=hvd.Sum)
    with pytest.raises(ValueError, match="a mean over the batch"):
        fitted(keras.optimizers.SGD(), {"loss": keras.losses.MeanSquaredError(reduction="sum")})
    bias = keras_model(support.weights()).trainable_weights[-1]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), weight_by_batch_size=True)
    pairs = [(hvd.broadcast(np.float32([3, 6]), 0), bias)]
    with pytest.raises(ValueError, match="pass count="):
        optimizer.apply_gradients(pairs)
    optimizer.apply_gradients(pairs, count=hvd.rank() + 1)
    support.close(bias.numpy(), support.weights()[-1] - [2, 4])
