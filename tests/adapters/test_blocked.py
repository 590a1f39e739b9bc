"""A rank that waits inside a compiled step counts as blocked, so that its deadlock is found."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest

from hvdp.core import runtime
from hvdp.core.wait_reporter import WaitReporter
from tests.adapters.support import ranks
from tests.launch.support import wait_until

pytestmark = pytest.mark.xdist_group("adapters")


def pytorch():
    import torch

    import hvdp.torch as hvd

    loader = iter(torch.utils.data.DataLoader([1.0] * 9, num_workers=1))
    return float(hvd.allreduce(next(loader)))


def tensorflow():
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    return float(tf.function(hvd.allreduce)(tf.constant(1.0)))


def jax():
    import jax

    import hvdp.jax as hvd

    return float(jax.jit(hvd.allreduce)(np.ones(1 << 16, np.float32)).block_until_ready()[0])


@pytest.mark.parametrize(
    ("pool", "step"), [("torch", pytorch), ("tensorflow", tensorflow), ("jax", jax)]
)
@ranks
def test_the_frameworks_threads_do_not_count(pool, step):
    engine, seen = runtime.engine(), Future()
    sample = WaitReporter(engine.communicators, engine.waits)

    def blocked():
        snapshot = sample()
        return snapshot and snapshot.blocked and not snapshot.others and snapshot

    def watch():
        try:
            seen.set_result(wait_until(blocked))
        except AssertionError:
            seen.set_exception(AssertionError(sample()))
        engine.job.put("seen", b"")

    if runtime.rank():
        engine.job.get("seen")
        assert step() == 1
    else:
        threading.Thread(target=watch, daemon=True).start()
        assert step() == 1
        (wait,) = seen.result().waits
        assert wait.where.startswith(f"{__file__}:")
