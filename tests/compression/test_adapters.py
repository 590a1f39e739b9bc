"""Error feedback and its checkpoints in TensorFlow, Keras and JAX, against a model in NumPy."""

import importlib
import pickle

import numpy as np
import pytest

from hvdp.compression import Compression
from hvdp.compression.checkpoints import compression_state, load_compression_state
from hvdp.core import runtime
from tests.adapters import support, trainers

pytestmark = pytest.mark.xdist_group("adapters")


def modelled(steps, residuals):
    """The trainers' momentum SGD on each rank's largest fifth. `residuals` change in place."""
    parameters = [array.astype(np.float64) for array in support.weights()]
    velocities = [0] * len(parameters)
    for x, y in support.joined_batches(steps):
        velocities = [0.9 * velocity for velocity in velocities]
        for rank, owed in enumerate(residuals):
            rows = slice(4 * rank, 4 * rank + 4)
            for at, gradient in enumerate(support.gradients(parameters, x[rows], y[rows])):
                owed[at] += gradient
                sizes = np.abs(owed[at])
                least = np.sort(sizes, axis=None)[-sizes.size // 5] if sizes.ndim > 1 else 0
                velocities[at] = velocities[at] + owed[at] * (sizes >= least) / len(residuals)
                owed[at] *= sizes < least
        parameters = [p - 0.1 * v for p, v in zip(parameters, velocities, strict=True)]
    return parameters


@pytest.mark.quick
@pytest.mark.parametrize(
    ("pool", "train", "adapter"),
    [
        ("tensorflow", trainers.tensorflow_eager, "tensorflow"),
        ("tensorflow", trainers.tensorflow_function, "tensorflow"),
        ("tensorflow", trainers.keras_fit, "tensorflow.keras"),
        ("jax", trainers.jax_jit, "jax"),
        ("jax", trainers.keras_fit, "keras"),
    ],
)
@support.ranks
def test_residuals_are_fed_back_saved_and_restored(pool, train, adapter):
    hvd, state = importlib.import_module(f"hvdp.{adapter}"), None
    residuals = [[np.zeros(w.shape) for w in support.weights()] for _ in range(runtime.size())]
    for _ in range(2):
        codec = hvd.Compression.topk(0.2, min_elements=10)
        if state is not None:
            hvd.load_compression_state(codec, pickle.loads(pickle.dumps(state)))
        with support.sent_buckets() as kept_alive:
            result = train(support.my_batches(3), compression=codec)
        state = hvd.compression_state(codec)
        assert kept_alive and (state is None) == (runtime.rank() > 0)
        support.all_close(result, modelled(3, residuals))
        support.assert_identical(result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compression_state(Compression.topk), "the very object"),
        (lambda: compression_state("optimizer"), "the very object"),
        (lambda: load_compression_state(Compression.topk(), None), "result of compression_state"),
        (lambda: load_compression_state(Compression.topk(), {"users": []}), "format None"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
