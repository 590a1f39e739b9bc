"""`hvdp report` tells waiting for data from computing, in scripts that know nothing of that."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hvdp.cli import main
from hvdp.core import runtime
from hvdp.core.sampler import Sampler
from hvdp.core.timeline import DATA
from hvdp.diagnostics.analysis import Analysis
from hvdp.diagnostics.json_files import read_json
from hvdp.diagnostics.trace import parse_groups
from tests.adapters import support, trainers

pytestmark = pytest.mark.xdist_group("adapters")

STEPS, SECONDS = 10, 0.06


def work():
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        pass


def sleep():
    time.sleep(SECONDS)


def sleep_long():
    """A worker loads beside the step, so it must be slower than any step on a busy machine."""
    time.sleep(4 * SECONDS)


def batch():
    return np.ones((2, 4), "float32"), np.ones((2, 2), "float32")


def torch_loader(delay, workers=0):
    from torch.utils.data import DataLoader, Dataset

    class Samples(Dataset):
        def __getitem__(self, _):
            delay()
            return batch()

    return DataLoader(
        Samples(), None, sampler=range(STEPS), num_workers=workers, timeout=60 * workers
    )


def generator(delay):
    for _ in range(STEPS):
        delay()
        yield batch()


def get_batch(delay):
    delay()
    return batch()


def mystery(_):
    time.sleep(SECONDS)  # the unknown line
    return batch()


def train(batches, in_forward=lambda: None):
    """A generator of losses, which must not be taken for a loader."""
    import torch

    import hvdp.torch as hvd

    model = torch.nn.Linear(4, 2)
    model.register_forward_hook(lambda *_: in_forward())
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    hvd.broadcast_parameters(model, 0)
    for x, y in batches:
        optimizer.zero_grad()
        loss = (model(torch.as_tensor(x)) - torch.as_tensor(y)).sum()
        loss.backward()
        optimizer.step()
        yield loss


def from_a_pool():
    with ThreadPoolExecutor(1) as pool:
        list(train(pool.submit(get_batch, sleep).result() for _ in range(STEPS)))


def keras_fit():
    import hvdp.keras as hvd
    from hvdp.keras.backend import keras

    model = trainers.keras_model(support.weights())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    model.fit(
        (each for _ in range(3) for each in generator(sleep)),
        steps_per_epoch=STEPS,
        shuffle=False,
        verbose=0,
    )


def tf_data():
    import tensorflow as tf

    shapes = tuple(map(tf.TensorSpec.from_tensor, map(tf.constant, batch())))
    data = tf.data.Dataset.from_generator(lambda: generator(sleep), output_signature=shapes)
    trainers.tensorflow_function(data)


LOOPS = {
    "workers": ("torch", lambda: list(train(torch_loader(sleep_long, workers=1)))),
    "in the process": ("torch", lambda: list(train(torch_loader(work)))),
    "function": ("torch", lambda: list(train(get_batch(work) for _ in range(STEPS)))),
    "pool of threads": ("torch", from_a_pool),
    "keras": ("torch", keras_fit),
    "generator": ("jax", lambda: trainers.jax_jit(generator(sleep))),
    "tf.data": ("tensorflow", tf_data),
    "one rank": ("torch", lambda: list(train(torch_loader([int, sleep][runtime.rank()])))),
    "model": ("torch", lambda: list(train(torch_loader(int), work))),
    "unknown": ("torch", lambda: list(train(map(mystery, range(STEPS))))),
}


def record(name, path):
    support.restart_with(HOROVOD_TIMELINE=path)
    LOOPS[name][1]()
    runtime.shutdown()
    for thread in threading.enumerate():
        if thread.name == "hvdp-sampler":
            thread.join()


@pytest.fixture
def report(tmp_path, capsys):
    def report(name):
        path = tmp_path / "timeline.json"
        support.on_pool(LOOPS[name][0], record, name, str(path))
        assert main(["report", str(path)]) == 0
        return Analysis(parse_groups(read_json(path), path)[0]), capsys.readouterr().out

    return report


@pytest.mark.parametrize("name", list(LOOPS)[:7])
def test_a_slow_loader_on_all_ranks(report, name):
    analysis, text = report(name)
    assert max(rank.data for rank in analysis.ranks) > SECONDS / 4, text
    assert re.search(r"Speed up the data loading.* mostly at \S+\.py:\d+", text), text


def test_a_slow_loader_on_one_rank(report):
    analysis, text = report("one rank")
    assert analysis.ranks[0].data < SECONDS / 2 < analysis.ranks[1].data
    assert "Speed up the data loading of rank 1 on " in text


def test_loading_is_recorded_while_it_still_goes_on():
    spans, me = [], threading.get_ident()

    def load_batch():
        deadline = time.monotonic() + 30
        while [kind for kind, *_ in spans].count(DATA) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return [kind for kind, *_ in spans].count(DATA)

    sampler = Sampler(lambda: me, lambda *span: spans.append(span))
    with ThreadPoolExecutor(1) as pool:  # its stack has none of pytest's generators
        me = pool.submit(threading.get_ident).result()
        recorded = pool.submit(load_batch).result()
    sampler.stop()
    assert recorded >= 2


def test_a_slow_model_is_compute(report):
    analysis, text = report("model")
    assert all(rank.data < SECONDS / 2 < rank.compute for rank in analysis.ranks), text
    assert "Speed up the data" not in text


def test_what_cannot_be_told_is_named_by_its_line(report):
    analysis, text = report("unknown")
    lines = Path(__file__).read_text().splitlines()
    place = f"{__file__}:{[line.endswith('# the unknown line') for line in lines].index(True) + 1}"
    assert all(rank.data < SECONDS / 2 for rank in analysis.ranks), text
    assert f"is at {place}. hvdp cannot tell" in text
