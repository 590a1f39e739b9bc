"""One small problem, and what optax makes of it."""

from functools import cache

import numpy as np

SHAPES = {"dense": (5, 7), "bias": (7,), "kernel": (2, 3, 2, 2), "zero": (3, 3), "idle": (2, 4)}
STEPS = 6


def weights():
    generator = np.random.default_rng(0)
    values = {name: generator.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    return {**values, "zero": 0 * values["zero"]}


def gradients(step):
    generator = np.random.default_rng(step + 1)
    values = {name: generator.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    return {**values, "idle": (step > 1) * values["idle"]}


def rate(step):
    return 0.1 * (1 + step) / STEPS


def _train(transform):
    import optax

    params = weights()
    state = transform.init(params)
    for step in range(STEPS):
        updates, state = transform.update(gradients(step), state, params)
        params = optax.apply_updates(params, updates)
    return {name: np.asarray(value) for name, value in params.items()}


def _mask(exempt):
    return {name: len(shape) > 1 or not exempt for name, shape in SHAPES.items()}


@cache
def optax_lars(exempt=True):
    """Under the schedule `rate`, without decay, where optax follows the paper."""
    import optax

    return _train(optax.lars(rate, trust_coefficient=0.02, trust_ratio_mask=_mask(exempt)))


@cache
def optax_lamb(exempt=True):
    """Under the schedule `rate`, with a decay of 0.1."""
    import optax

    kinds = {True: optax.lamb(rate, weight_decay=0.1), False: optax.adam(rate, eps=1e-6)}
    return _train(optax.multi_transform(kinds, _mask(exempt)))


def assert_same(actual, expected):
    for name in SHAPES:
        np.testing.assert_allclose(actual[name], expected[name], rtol=2e-5, atol=2e-5, err_msg=name)
