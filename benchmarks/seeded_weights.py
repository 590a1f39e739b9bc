"""Shows that a change leaves training the same bit for bit.

It trains a small seeded model on 3 ranks with each adapter, host transport and compression, and
keeps a digest of each run's weights. It uses public names only, so it also runs against an older
hvdp. Digests depend on the processor and on the frameworks' versions, so record and compare on one
machine:

    PYTHONPATH=/path/to/older/hvdp python benchmarks/seeded_weights.py --record weights.json
    python benchmarks/seeded_weights.py --compare weights.json
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RANKS = 3  # with two, every order of summation gives the same bits
STEPS = 4
WIDTHS = (96, 200, 64, 72, 10)  # the first layer is too large to be packed, and the others are not
BUCKET_BYTES = 80_000  # gives several buckets, each of several tensors
COMPRESSIONS = ("none", "fp16", "bf16", "onebit", "topk", "powersgd")


def _start() -> list[np.ndarray]:
    """Each layer's matrix and bias in turn."""
    random = np.random.default_rng(0)
    shapes = [shape for pair in itertools.pairwise(WIDTHS) for shape in (pair, pair[1:])]
    return [random.standard_normal(shape, np.float32) / 8 for shape in shapes]


def _batches(rank: int) -> Iterator[list[np.ndarray]]:
    random = np.random.default_rng(1 + rank)
    for _ in range(STEPS):
        yield [random.standard_normal((8, width), np.float32) for width in (WIDTHS[0], WIDTHS[-1])]


def _squared_errors(weights: Sequence[Any], x: Any, y: Any, tanh: Callable[[Any], Any]) -> Any:
    for matrix, bias in zip(weights[::2], weights[1::2], strict=True):
        x = tanh(x @ matrix + bias)
    return (x - y) ** 2


def _torch(hvd: Any, compression: Any, op: str = "Average", **options: Any) -> list[Any]:
    import torch

    weights = [torch.tensor(array, requires_grad=True) for array in _start()]
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(weights, 0.1, 0.9),
        [(f"w{index}", weight) for index, weight in enumerate(weights)],
        compression=compression,
        op=getattr(hvd, op),
        **options,
    )
    for batch in _batches(hvd.rank()):
        optimizer.zero_grad()
        _squared_errors(weights, *map(torch.tensor, batch), torch.tanh).mean().backward()
        optimizer.step()
    return [weight.detach() for weight in weights]


def _tape(hvd: Any, compression: Any, traced: bool) -> list[Any]:
    import tensorflow as tf

    weights = [tf.Variable(array, name=f"w{index}") for index, array in enumerate(_start())]

    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(_squared_errors(weights, x, y, tf.tanh))
        tape = hvd.DistributedGradientTape(tape, compression=compression)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)

    run = tf.function(step, autograph=False) if traced else step
    for batch in _batches(hvd.rank()):
        run(*map(tf.constant, batch))
    return weights


def _keras(hvd: Any, compression: Any) -> list[Any]:
    import keras

    layers = [keras.layers.Dense(width, "tanh", name=f"d{width}") for width in WIDTHS[1:]]
    model = keras.Sequential([keras.Input(WIDTHS[:1]), *layers], name="model")
    model.set_weights(_start())
    optimizer = keras.optimizers.SGD(0.1, 0.9)
    model.compile(hvd.DistributedOptimizer(optimizer, compression=compression), "mse")
    for batch in _batches(hvd.rank()):
        model.train_on_batch(*batch)
    return model.get_weights()


def _jax(hvd: Any, compression: Any) -> list[Any]:
    import jax
    import optax

    weights = list(map(jax.numpy.asarray, _start()))
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1, 0.9), compression=compression)
    state = optimizer.init(weights)
    gradient = jax.grad(lambda *inputs: _squared_errors(*inputs, jax.numpy.tanh).mean())

    @jax.jit
    def step(weights: Any, state: Any, x: Any, y: Any) -> Any:
        updates, state = optimizer.update(gradient(weights, x, y), state, weights)
        return optax.apply_updates(weights, updates), state

    for batch in _batches(hvd.rank()):
        weights, state = step(weights, state, *batch)
    return weights


TRAINERS: dict[str, tuple[str, Callable[[Any, Any], list[Any]]]] = {
    "torch": ("torch", _torch),
    "torch-sharded": ("torch", partial(_torch, shard_optimizer=True)),
    "torch-adasum": ("torch", partial(_torch, op="Adasum")),
    "tape-eager": ("tensorflow", partial(_tape, traced=False)),
    "tape-traced": ("tensorflow", partial(_tape, traced=True)),
    "keras": ("keras", _keras),
    "jax": ("jax", _jax),
}
"""The adapter that each needs, and the function that returns its final weights."""


class Job(NamedTuple):
    """One start of the ranks, which many runs share, since importing takes longer than training."""

    flags: tuple[str, ...]
    trainers: tuple[str, ...] = tuple(TRAINERS)
    keras_backend: str = "tensorflow"


JOBS = {
    "shm": Job(()),
    "gloo": Job(("--gloo",)),
    "mpi": Job(("--mpi",)),
    "two-hosts": Job(("-H", "localhost:2,127.0.0.1:1"), ("torch", "torch-sharded")),
    "gloo-keras-on-torch": Job(("--gloo",), ("keras",), "torch"),
    "gloo-keras-on-jax": Job(("--gloo",), ("keras",), "jax"),
}


def _train(run: str) -> str:
    """A digest of all ranks' weights, or the text with which hvdp refuses the combination."""
    _, trainer, name = run.split("/")
    adapter, train = TRAINERS[trainer]
    hvd = importlib.import_module(f"hvdp.{adapter}")
    hvd.init()
    compression = getattr(hvd.Compression, name)
    try:
        weights = train(hvd, compression() if name in COMPRESSIONS[3:] else compression)
    except ValueError as error:
        return f"refused: {error}"
    data = b"".join(np.asarray(weight).tobytes() for weight in weights)
    return hashlib.sha256(b"".join(hvd.allgather_object(data))).hexdigest()[:16]


def _rank_main(runs: Sequence[str]) -> None:
    digests = {run: _train(run) for run in runs}
    if os.environ["HOROVOD_RANK"] == "0":
        print(f"Trained with {Path(sys.modules['hvdp'].__file__).parent}", flush=True)
        Path("digests.json").write_text(json.dumps(digests))


def _launch(job: Job, runs: Sequence[str]) -> dict[str, str]:
    environment = {
        **os.environ,
        "HOROVOD_FUSION_THRESHOLD": str(BUCKET_BYTES),
        "KERAS_BACKEND": job.keras_backend,
        "OMP_NUM_THREADS": "1",
    }
    launcher = [sys.executable, "-m", "hvdp", "run", "-np", str(RANKS), *job.flags]
    rank = [sys.executable, str(Path(__file__).resolve()), "--train", *runs]
    # In an empty folder, so that `-m hvdp` cannot prefer a checkout to PYTHONPATH.
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*launcher, *rank], cwd=folder, env=environment, check=True)
        return json.loads(Path(folder, "digests.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--record", type=Path, metavar="FILE", help="write the digests")
    mode.add_argument("--compare", type=Path, metavar="FILE", help="fail if a digest differs")
    mode.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--only", default="", metavar="REGEX", help="such as gloo/torch.*/fp16")
    options = parser.parse_args()
    if options.train:
        _rank_main(options.train)
        return 0
    recorded = json.loads(options.compare.read_text()) if options.compare else {}
    digests: dict[str, str] = {}
    for name, job in JOBS.items():
        runs = map("/".join, itertools.product([name], job.trainers, COMPRESSIONS))
        if chosen := [run for run in runs if re.search(options.only, run)]:
            print(f"Training {len(chosen)} runs of the job {name}", flush=True)
            digests.update(_launch(job, chosen))
    if not digests:
        parser.error(f"no run matches {options.only!r}")
    if options.record:
        options.record.write_text(json.dumps(digests, indent=1) + "\n")
        print(f"Recorded {len(digests)} runs in {options.record}.")
        return 0
    different = [run for run, digest in digests.items() if recorded.get(run) != digest]
    for run in different:
        print(f"{run}: {digests[run]}, but {recorded.get(run, 'nothing')} was recorded")
    print(f"{len(digests) - len(different)} of {len(digests)} runs are as recorded.")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
