"""A training step through each interface, beside the framework's own data parallelism.

    python -m benchmarks.interfaces [--interfaces jax keras-jax] [--models small] [--hosts 1]

Both are given over the same step with no communication. "Large" is 14 blocks of Dense 768 and a
norm at batch 96, "small" is 70 blocks of width 48 at batch 24, and "conv" is 8 blocks of a 3x3
convolution with 96 channels and a norm on four 12x12 images. All use Adam. Two hosts are network
namespaces joined at 1 Gbit/s, which needs root; there only the large model runs, without Keras.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil

from benchmarks import timing
from hvdp.core import calls, runtime

Step = Callable[[], object]
ALONE, HVDP, PEER = "alone", "hvdp", "peer"
CORES = sorted(os.sched_getaffinity(0))


class Model(NamedTuple):
    blocks: int
    width: int
    batch: int
    image: tuple[int, ...] = ()

    def data(self) -> np.ndarray:
        shape = (self.batch, *self.image, self.width)
        return np.random.default_rng(runtime.rank()).normal(size=shape).astype("f")


MODELS = {
    "large": Model(14, 768, 96),
    "small": Model(70, 48, 24),
    "conv": Model(8, 96, 4, (12, 12)),
}


def spare_addresses() -> list[str]:
    host = runtime.engine().job.address
    with socket.create_server((host, 0)) as spare:
        return calls.allgather_object(f"{host}:{spare.getsockname()[1]}")


@cache
def start_jax() -> None:
    import jax

    first = spare_addresses()[0]
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        first, runtime.size(), runtime.rank(), coordinator_bind_address=first
    )


def jitted(step: Callable[[Any, Any], Any], state: Any, batch: Any, variant: str) -> Step:
    """The peer has the state on all processes' devices and the batch split between them."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    def place(tree: Any, *axes: str) -> Any:
        if variant != PEER:
            return jax.tree.map(jax.numpy.array, tree)
        sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec(*axes))
        local = jax.tree.map(np.asarray, tree)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), local)

    state, batch, compiled = place(state), place(batch, "data"), jax.jit(step, donate_argnums=0)

    def run() -> None:
        nonlocal state
        state = compiled(state, batch)
        first = state
        while isinstance(first, list | tuple):
            first = first[0]
        first.block_until_ready()

    return run


def jax_step(model: Model, variant: str) -> Step:
    import jax
    import optax

    import hvdp.jax as hvd

    def linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
        if not model.image:
            return x @ kernel
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        x = batch
        for kernel, bias, scale, shift in params:
            x = jax.nn.standardize(jax.nn.relu(linear(x, kernel) + bias)) * scale + shift
        return ((x - batch) ** 2).mean()

    def step(carry: Any, batch: jax.Array) -> tuple[Any, Any]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    width, zeros = model.width, np.zeros(model.width, "f")
    shape = (model.blocks, *[3] * len(model.image), width, width)
    kernels = np.random.default_rng(0).normal(0, width**-0.5, shape).astype("f")
    params, optimizer = [(k, zeros, zeros + 1, zeros) for k in kernels], optax.adam(1e-4)
    optimizer = hvd.DistributedOptimizer(optimizer) if variant == HVDP else optimizer
    return jitted(step, (params, optimizer.init(params)), model.data(), variant)


@cache
def start_tensorflow() -> Any:
    import tensorflow as tf

    task = {"type": "worker", "index": runtime.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": spare_addresses()}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def keras_network(model: Model, is_wrapped: bool) -> Any:
    import keras

    import hvdp.keras as hvd

    keras.utils.set_random_seed(0)
    layers = [keras.Input((*model.image, model.width))]
    for _ in range(model.blocks):
        if model.image:
            layers.append(keras.layers.Conv2D(model.width, 3, padding="same", activation="relu"))
        else:
            layers.append(keras.layers.Dense(model.width, "relu"))
        layers.append(keras.layers.LayerNormalization())
    network, optimizer = keras.Sequential(layers), keras.optimizers.Adam(1e-4)
    network.compile(hvd.DistributedOptimizer(optimizer) if is_wrapped else optimizer, "mse")
    optimizer.build(network.trainable_variables)
    return network


def keras_jax_step(model: Model, variant: str) -> Step:
    """The step of `fit`, without its callbacks, which would flatter the ratio."""
    network, batch = keras_network(model, variant == HVDP), (model.data(), model.data(), None)
    network.jit_compile = False  # `jitted` does that, as Keras would
    network.make_train_function()
    groups = network.trainable_variables, network.non_trainable_variables
    groups += network.optimizer.variables, network.metrics_variables
    state = tuple([each.value for each in group] for group in groups)
    return jitted(lambda s, b: network.train_function(s, iter([b]))[1], state, batch, variant)


def tensorflow_step(model: Model, variant: str, has_tape: bool = False) -> Step:
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    strategy, batch = start_tensorflow(), tf.constant(model.data())
    with strategy.scope() if variant == PEER else nullcontext():
        network = keras_network(model, variant == HVDP and not has_tape)

    def step(batch: tf.Tensor) -> object:
        if not has_tape:
            return network.train_step((batch, batch))["loss"]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((network(batch) - batch) ** 2)
        tape = hvd.DistributedGradientTape(tape) if variant == HVDP else tape
        network.optimizer.apply(tape.gradient(loss, network.trainable_variables))
        return loss

    if variant != PEER and not has_tape:
        network.make_train_function()
        return lambda: network.train_function([(batch, batch, None)])
    mirrored = lambda batch: strategy.run(step, (batch,))  # noqa: E731
    traced = tf.function(mirrored if variant == PEER else step, autograph=False)
    return lambda: traced(batch)


@cache
def start_torch() -> None:
    from benchmarks.models import start_torch_distributed

    start_torch_distributed()


def keras_torch_step(model: Model, variant: str) -> Step:
    import torch

    network, batch = keras_network(model, variant == HVDP), torch.from_numpy(model.data())
    # Keras wraps a model in DDP by itself if it finds a process group.
    with mock.patch.object(torch.distributed, "is_initialized", lambda: variant == PEER):
        network.make_train_function()
    return lambda: float(network.train_function([(batch, batch, None)])["loss"])


INTERFACES: dict[str, tuple[str, Callable[[Model, str], Step]]] = {
    "jax": ("jax", jax_step),
    "keras-jax": ("jax", keras_jax_step),
    "tape": ("tensorflow", lambda model, variant: tensorflow_step(model, variant, has_tape=True)),
    "keras-tensorflow": ("tensorflow", tensorflow_step),
    "keras-torch": ("torch", keras_torch_step),
}
PEERS: dict[str, tuple[str, Callable[[], object]]] = {
    "jax": ("jax.distributed", start_jax),
    "tensorflow": ("MultiWorkerMirroredStrategy", start_tensorflow),
    "torch": ("DDP", start_torch),
}


def measure(interface: str, name: str, args: Namespace) -> dict[str, object]:
    backend, build = INTERFACES[interface]
    peer, start = PEERS[backend]
    start()
    steps = {variant: build(MODELS[name], variant) for variant in (ALONE, HVDP, PEER)}
    # The pools of threads exist by now. The peer's network threads would starve on a rank's core.
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, CORES)
    # The peer may be many times slower, so it has fewer turns than the figure that has a target.
    trial = timing.take_turns(steps, turns=1, warmup=2)
    ratios = {}
    for variant, share in ((PEER, 0.3), (HVDP, 0.7)):
        pair = trial.median(ALONE) + trial.median(variant)
        repeats = max(1, round(0.04 / pair))
        turns = max(4, round(share * args.seconds / (repeats * pair)))
        timings = timing.take_turns({k: steps[k] for k in (ALONE, variant)}, turns, 0, repeats)
        ratios[variant] = timings.ratio(variant, ALONE)
    row = {"interface": interface, "model": name, "hosts": args.hosts[0]}
    figures = {"alone_ms": 1e3 * timings.median(ALONE), "ratio": ratios[HVDP]}
    return {**row, **figures, "its own": ratios[PEER], "which is": peer}


def run_job(interfaces: list[str], hosts: int, args: Namespace) -> list[dict[str, object]]:
    """Keras has one backend in a process, so each backend is a job of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path, backend = Path(folder, "rows.json"), INTERFACES[interfaces[0]][0]
        rank = [*timing.RANK_SETTINGS, f"KERAS_BACKEND={backend}", "TF_CPP_MIN_LOG_LEVEL=2"]
        rank += [sys.executable, "-m", "benchmarks.interfaces", "--interfaces", *interfaces]
        rank += ["--hosts", str(hosts), "--seconds", str(args.seconds), "--json", str(path)]
        rank += ["--models", *(args.models if hosts == 1 else args.models[:1])]
        if hosts == 1:
            subprocess.run([sys.executable, "-m", "hvdp", "run", "-np", "2", *rank], check=True)
        else:
            from tests.hosts.cluster import Cluster

            with Cluster(hosts, rate="1gbit") as cluster:
                command = cluster.horovodrun_command([1] * hosts, *rank, cwd=os.getcwd())
                subprocess.run(command, check=True)
        return json.loads(path.read_text())


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--hosts", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.5, help="to time each model for")
    args = parser.parse_args()
    if timing.is_rank():
        if os.environ["KERAS_BACKEND"] == "tensorflow":  # it sizes its pools by the cores it has
            os.sched_setaffinity(0, {CORES[int(os.environ["HOROVOD_RANK"]) % len(CORES)]})
        runtime.init()
        rows = [measure(each, name, args) for each in args.interfaces for name in args.models]
        timing.report(rows, args.json)
        return
    rows = []
    for hosts in args.hosts:
        chosen = [each for each in args.interfaces if hosts == 1 or not each.startswith("keras")]
        for backend in PEERS:
            if interfaces := [each for each in chosen if INTERFACES[each][0] == backend]:
                rows += run_job(interfaces, hosts, args)
    if args.json is not None:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
