"""A training step through each interface, over the same step with no communication.

    python -m benchmarks.interfaces [--interfaces jax keras-jax] [--models small]

"Large" is 14 blocks of Dense 768 and a norm at batch 96, and "small" is 70 blocks of width 48 at
batch 24, both with Adam. Keras has one backend in a process, so each interface is a job of its own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing

Step = Callable[[], object]


class Model(NamedTuple):
    blocks: int
    width: int
    batch: int

    def data(self, rank: int) -> np.ndarray:
        return np.random.default_rng(rank).normal(size=(self.batch, self.width)).astype("f")


MODELS = {"large": Model(14, 768, 96), "small": Model(70, 48, 24)}


def jax_step(model: Model, communicates: bool) -> Step:
    import jax
    import optax

    import hvdp.jax as hvd

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        x = batch
        for kernel, bias, scale, shift in params:
            x = jax.nn.standardize(jax.nn.relu(x @ kernel + bias)) * scale + shift
        return ((x - batch) ** 2).mean()

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    hvd.init()
    width, zeros = model.width, np.zeros(model.width, "f")
    kernels = np.random.default_rng(0).normal(0, width**-0.5, (model.blocks, width, width))
    params = jax.tree.map(jax.numpy.array, [(k, zeros, zeros + 1, zeros) for k in kernels])
    optimizer = hvd.DistributedOptimizer(optax.adam(1e-4)) if communicates else optax.adam(1e-4)
    carry, batch = [params, optimizer.init(params)], jax.numpy.asarray(model.data(hvd.rank()))
    compiled = jax.jit(step, donate_argnums=(0, 1))

    def run() -> None:
        carry[:] = compiled(*carry, batch)
        carry[0][0][0].block_until_ready()

    return run


def keras_network(model: Model) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input((model.width,))]
    for _ in range(model.blocks):
        layers += [keras.layers.Dense(model.width, "relu"), keras.layers.LayerNormalization()]
    return keras.Sequential(layers)


def keras_step(model: Model, communicates: bool) -> Step:
    """What `fit` calls for each batch, without its callbacks, which would flatter the ratio."""
    import keras

    import hvdp.keras as hvd

    hvd.init()
    network, optimizer = keras_network(model), keras.optimizers.Adam(1e-4)
    network.compile(hvd.DistributedOptimizer(optimizer) if communicates else optimizer, "mse")
    batch = (keras.ops.convert_to_tensor(model.data(hvd.rank())),) * 2
    network.train_on_batch(*batch)
    if keras.backend.backend() != "jax":
        return lambda: float(network.train_function([(*batch, None)])["loss"])
    groups = "trainable", "non_trainable", "optimizer", "metrics"
    owners = network, network, network.optimizer, network
    state = tuple(
        [each.value for each in getattr(owner, f"{group}_variables", network.optimizer.variables)]
        for owner, group in zip(owners, groups, strict=True)
    )

    def run() -> None:
        nonlocal state
        _, state = network.train_function(state, iter([(*batch, None)]))
        state[0][0].block_until_ready()

    return run


def tape_step(model: Model, communicates: bool) -> Step:
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    hvd.init()
    network, optimizer = keras_network(model), tf.keras.optimizers.Adam(1e-4)
    optimizer.build(network.trainable_variables)

    @tf.function(autograph=False)
    def step(batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((network(batch) - batch) ** 2)
        tape = hvd.DistributedGradientTape(tape) if communicates else tape
        optimizer.apply(tape.gradient(loss, network.trainable_variables))
        return loss

    batch = tf.constant(model.data(hvd.rank()))
    return lambda: step(batch)


INTERFACES: dict[str, tuple[str, Callable[[Model, bool], Step]]] = {
    "jax": ("jax", jax_step),
    "keras-jax": ("jax", keras_step),
    "keras-tensorflow": ("tensorflow", keras_step),
    "tape": ("tensorflow", tape_step),
    "keras-torch": ("torch", keras_step),
}


def measure(interface: str, name: str, seconds: float) -> dict[str, object]:
    from hvdp.core import calls

    build = INTERFACES[interface][1]
    steps = {"alone": build(MODELS[name], False), "hvdp": build(MODELS[name], True)}
    slowest = timing.take_turns(steps, turns=2, warmup=2).median("hvdp")
    repeats = max(1, round(0.05 / slowest))
    turns = max(5, round(seconds / (2 * repeats * slowest)))
    used = dict.fromkeys(steps, 0.0)

    def counted(variant: str) -> Step:
        def step() -> None:
            began = time.process_time()
            steps[variant]()
            used[variant] += time.process_time() - began

        return step

    timings = timing.take_turns({variant: counted(variant) for variant in steps}, turns, 0, repeats)
    everyone = calls.allgather_object(used)
    alone, hvdp = (sum(rank[variant] for rank in everyone) for variant in steps)
    return {
        "interface": interface,
        "model": name,
        "alone_ms": 1e3 * timings.median("alone"),
        "ratio": timings.ratio("hvdp", "alone"),
        "processor_ratio": hvdp / alone,
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=5, help="to time each model for")
    args = parser.parse_args()
    if timing.is_rank():
        # XLA and TensorFlow size their pools of threads by the cores that they may use.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ.get("HOROVOD_RANK", 0)) % len(cores)]})
        rows = [measure(args.interfaces[0], name, args.seconds) for name in args.models]
        timing.report(rows, args.json)
        return
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for interface in args.interfaces:
            path = Path(folder, f"{interface}.json")
            options = ["--interfaces", interface, "--seconds", str(args.seconds), "--json", path]
            command = timing.ranks_command("benchmarks.interfaces", 2)
            environment = {**os.environ, "KERAS_BACKEND": INTERFACES[interface][0]}
            if code := subprocess.call(
                [*command, *options, "--models", *args.models], env=environment
            ):
                sys.exit(code)
            rows += json.loads(path.read_text())
    if args.json is not None:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
