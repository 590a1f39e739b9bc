"""What the tests of TensorFlow, Keras and JAX share: their ranks, and one small problem."""

import functools
import importlib
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hvdp.core import calls, runtime
from hvdp.errors import MismatchError
from hvdp.gradients.replicas import compare_last_steps
from hvdp.gradients.transfer import Transfer
from tests.harness import on_ranks

# With one inter-op thread, a callback that blocked it would deadlock these tests.
_COMMON = {
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "HOROVOD_DYNAMIC_PROCESS_SETS": "1",
    "KERAS_BACKEND": "tensorflow",
    "TF_USE_LEGACY_KERAS": "0",
}
_JAX = {**_COMMON, "KERAS_BACKEND": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
POOLS = {
    "tensorflow": (3, _COMMON),
    "torch": (2, {**_COMMON, "KERAS_BACKEND": "torch"}),
    "jax": (2, _JAX),
    "tf-keras": (2, {**_COMMON, "TF_USE_LEGACY_KERAS": "1"}),
}
"""The number of ranks and their environment, by the kind of Keras that they would load."""
_ALL_POOLS = {**POOLS, "jax on 4": (4, _JAX)}

# A fit() on TensorFlow's three ranks costs as much as on the other pools together. So what does not
# depend on Keras's backend runs on the cheapest one, and on tf-keras, which brings TensorFlow.
both_packages = pytest.mark.parametrize("pool", ["torch", "tf-keras"])
each_framework = pytest.mark.parametrize("pool", ["torch", "jax", "tf-keras"])


def on_pool(pool, function, *args):
    size, env = _ALL_POOLS[pool]
    return on_ranks(size, function, *args, env=env)


def _run_body(module, name, kwargs):
    # Imported anew on the rank, where `keras` may be another package than it is here.
    getattr(importlib.import_module(module), name).__wrapped__(**kwargs)


def ranks(function=None, pool="tensorflow"):
    """Run a test's body on every rank of a pool. A fixture named `pool` overrides the choice."""
    if function is None:
        return functools.partial(ranks, pool=pool)

    @functools.wraps(function)
    def test(**kwargs):
        on_pool(kwargs.get("pool", pool), _run_body, function.__module__, function.__name__, kwargs)

    return test


def restart_with(**variables):
    """Join the job anew, with these settings."""
    with mock.patch.dict(os.environ, variables):
        runtime.restart()


def error_at_exit():
    """What some rank would say of the last step if all left now, or nothing."""
    try:
        compare_last_steps()
    except MismatchError as error:
        return max(calls.allgather_object(str(error)))
    return max(calls.allgather_object(""))


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, tolerance, tolerance)


def all_close(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected, strict=True):
        close(one, np.asarray(other, np.float64), tolerance)


def assert_identical(arrays):
    """All ranks hold the same bits."""
    assert len(set(calls.allgather_object(b"".join(np.asarray(a).tobytes() for a in arrays)))) == 1


def weights(seed=0):
    """Of a 4-5-2 network with tanh between."""
    random = np.random.default_rng(seed)
    return [random.normal(0, 0.5, s).astype(np.float32) for s in [(4, 5), (5,), (5, 2), (2,)]]


def joined_batches(steps, rows=4):
    data = np.random.default_rng(1).normal(size=(steps, rows * runtime.size(), 6))
    return [(batch[:, :4].astype(np.float32), batch[:, 4:].astype(np.float32)) for batch in data]


def my_batches(steps, rows=4):
    mine = slice(runtime.rank() * rows, (runtime.rank() + 1) * rows)
    return [(x[mine], y[mine]) for x, y in joined_batches(steps, rows)]


def gradients(parameters, x, y):
    """Of the mean squared error, by hand."""
    w1, b1, w2, b2 = parameters
    hidden = np.tanh(x @ w1 + b1)
    outer = 2 * (hidden @ w2 + b2 - y) / y.size
    inner = outer @ w2.T * (1 - hidden**2)
    return [x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]


def one_process(steps, factor=1.0, passes=1, clip=None, rate=0.1, momentum=0.9, batches=None):
    """Momentum SGD on the joined batches, with gradients summed over `passes` of them."""
    parameters = [array.astype(np.float64) for array in weights()]
    velocities = [np.zeros_like(array) for array in parameters]
    batches = batches or joined_batches(steps)
    for start in range(0, len(batches) - passes + 1, passes):
        each = [gradients(parameters, *batch) for batch in batches[start : start + passes]]
        total = [factor * sum(parts) for parts in zip(*each, strict=True)]
        if clip:
            norm = np.sqrt(sum((part**2).sum() for part in total))
            total = [part * min(1, clip / norm) for part in total]
        velocities = [momentum * v + g for v, g in zip(velocities, total, strict=True)]
        parameters = [p - rate * v for p, v in zip(parameters, velocities, strict=True)]
    return parameters


@contextmanager
def sent_buckets(overlapping=False):
    """Collects the buckets that this rank has sent. They may leave early, as on a network."""
    sent, send = [], Transfer.send

    def record(transfer, transport, flats):
        nbytes = send(transfer, transport, flats)
        specs = [spec for each in flats for spec in each.layout.specs]
        sent.append(
            SimpleNamespace(specs=specs, flats=flats, plan=transfer.plan, hook=transfer._hook)
        )
        return nbytes

    link = runtime.communicator().transport
    with (
        mock.patch.object(Transfer, "send", record),
        mock.patch.object(link, "overlaps", overlapping or link.overlaps),
    ):
        yield sent
