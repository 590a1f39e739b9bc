"""Imported only on ranks, whose environment chooses the kind of Keras."""

import sys

import numpy as np

from hvdp.keras.backend import is_keras_3, keras
from hvdp.keras.large_batch import LAMB, LARS, ScaledWarmup
from tests.large_batch import oracles

ops = keras.ops if is_keras_3(keras) else sys.modules["tensorflow"]
Variable = keras.Variable if is_keras_3(keras) else ops.Variable


def train(optimizer):
    variables = {name: Variable(value, name=name) for name, value in oracles.weights().items()}
    for step in range(oracles.STEPS):
        gradients = map(ops.convert_to_tensor, oracles.gradients(step).values())
        optimizer.apply_gradients(list(zip(gradients, variables.values(), strict=True)))
    return {name: variable.numpy() for name, variable in variables.items()}


def fit_save_and_resume(kind, folder):
    """The weights after one more epoch, in the model and in its loaded copy."""
    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(9, 4), keras.layers.Flatten(), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    schedule = ScaledWarmup(keras.optimizers.schedules.CosineDecay(0.02, 9), 3, 4, "sqrt")
    model.compile(kind(schedule, weight_decay=0.01), "mse")
    x = np.arange(16).reshape(8, 2) % 9
    options = {"batch_size": 4, "verbose": 0, "shuffle": False}
    losses = model.fit(x, x[:, :1] / 9, epochs=2, **options).history["loss"]
    assert losses[1] < losses[0]
    model.save(folder / "model.keras")
    both = model, keras.models.load_model(folder / "model.keras")
    for each in both:
        each.fit(x, x[:, :1] / 9, **options)
    return [each.get_weights() for each in both]


def results(folder):
    rising = ScaledWarmup(oracles.rate(0), oracles.STEPS - 1, oracles.STEPS)
    excluding = LARS(0.3, weight_decay=0.1, trust_coefficient=0.02)
    excluding.exclude_from_weight_decay(var_names=["kernel"])
    halving = ScaledWarmup(keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5), 3, 4)
    return {
        "lars": train(LARS(rising, trust_coefficient=0.02)),
        "lamb": train(LAMB(rising, weight_decay=0.1)),
        "lars with decay": train(excluding),
        "rates": [float(halving(step)) for step in range(6)],
        "resumed": [fit_save_and_resume(kind, folder) for kind in (LARS, LAMB)],
    }
