"""Error feedback owes exactly the unsent part of the gradients that a script has applied."""

import contextlib
import functools
import io

import numpy as np
import pytest
import tensorflow as tf

import hvdp.tensorflow as hvd
from tests.adapters.support import assert_identical, close, ranks

pytestmark = pytest.mark.xdist_group("adapters")

SHAPE = (90, 100)

# Each step lists its gradients in order: "A" is applied, "L" only logged, and "I" overflows.
LOOPS = {
    "logging now and then": ["LA", "A", "A", "A", "AL", "A", "A", "LLA", "A", "A", "L"],
    "logging always": ["LA"] * 4,
    "accumulating always": ["AAA"] * 3,
    "accumulating now and then": ["A", "A", "AA", "A", "A", "LAA", "A", "A", "A" * 11, "A", "A"],
    "skipping": ["A", "A", "L", "A", "A", "A", "I", "A"],
}


@functools.cache
def data(number, rank):
    """Has a part that stays from step to step, as real gradients do."""
    steady, noise = (np.random.default_rng(seed).normal(size=SHAPE) for seed in (0, [number, rank]))
    return (steady + noise).astype(np.float32)


def owed(codec):
    (user,) = hvd.compression_state(codec, to=None)["users"]
    parts = [entry["residual"] for part in user["ranks"].values() for entry in part.values()]
    return sum(parts) / hvd.size()


def train(loop, codec, optimizer, wrap):
    """Checks the books after each step, and returns which gradients travelled coded."""
    weight, coded = tf.Variable(data(0, 0)), []
    number, true, received = 0, np.zeros(SHAPE), np.zeros(SHAPE)

    @wrap
    def gradient(x):
        with hvd.DistributedGradientTape(tf.GradientTape(), compression=codec) as tape:
            loss = tf.reduce_sum(weight * x)
        return tape.gradient(loss, weight)

    for step in loop:
        total = 0
        for kind in step:
            number += 1
            factor = np.inf if kind == "I" and hvd.rank() == 1 else 1
            result = gradient(tf.constant(data(number, hvd.rank()) * factor))
            mean = np.mean([data(number, rank) for rank in range(hvd.size())], 0)
            coded.append(not np.allclose(result, mean, atol=1e-5))
            if kind == "A":
                total, true = total + result, true + mean
        if "A" in step:
            optimizer.apply([total], [weight])
            received += total.numpy()
        close(received + owed(codec), true, 1e-4)
    assert_identical([weight])
    return coded


@pytest.mark.parametrize("case", ["eager, topk and SGD", "traced, onebit and Adam"])
@ranks
def test_only_applied_gradients_are_owed(case):
    kinds = tf.keras.optimizers
    for name, loop in LOOPS.items():
        if "eager" in case:
            parts = hvd.Compression.topk(0.05), kinds.SGD(0.1, 0.9, weight_decay=0.1), lambda f: f
        else:
            parts = hvd.Compression.onebit(), kinds.Adam(), tf.function(autograph=False)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            coded = train(loop, *parts)
        is_always = "always" in name
        assert said.getvalue().count("uncompressed") == (is_always and hvd.rank() == 0)
        assert coded[0] and coded[-1] != is_always, name


@ranks
def test_steps_inside_one_graph_are_told_apart():
    results = []
    for wrap in (lambda function: function, tf.function):
        weight, codec = tf.Variable(data(0, 0)), hvd.Compression.topk()

        def steps(batches, weight=weight, codec=codec):
            for x in tf.unstack(batches):
                with hvd.DistributedGradientTape(tf.GradientTape(), compression=codec) as tape:
                    loss = tf.reduce_sum(weight * x)
                weight.assign_sub(tape.gradient(loss, weight))

        wrap(steps)(tf.constant([data(number, hvd.rank()) for number in range(3)]))
        assert np.mean(weight.numpy() != data(0, 0)) < 0.1
        results.append(weight.numpy())
    np.testing.assert_array_equal(*results)
