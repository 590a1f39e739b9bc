"""A `tf.function` training step, over the same step with no communication.

    python -m benchmarks.tensorflow_step

The model is 8 dense layers of 1024 with a batch of 128 on each rank.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable
from typing import Any

from benchmarks import timing


def start_strategy(tf: Any, hvd: Any) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        workers = hvd.allgather_object(f"127.0.0.1:{spare.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def build(tf: Any, optimizer_name: str, wrap_tape: Callable[[Any], Any]) -> Callable[[], Any]:
    tf.keras.utils.set_random_seed(0)
    layers = [tf.keras.layers.Dense(1024, "tanh") for _ in range(8)]
    model = tf.keras.Sequential([tf.keras.Input((1024,)), *layers])
    optimizer = tf.keras.optimizers.get(optimizer_name)
    optimizer.build(model.trainable_variables)

    def step() -> Any:
        x = tf.random.normal((128, 1024))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - x) ** 2)
        gradients = wrap_tape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    return step


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--optimizers", nargs="+", default=["adam", "sgd"])
    parser.add_argument("--turns", type=int, default=80)
    args = parser.parse_args()
    timing.become_ranks("benchmarks.tensorflow_step")
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    hvd.init()
    strategy, rows = start_strategy(tf, hvd), []
    for name in args.optimizers:
        with strategy.scope():
            mirrored = build(tf, name, lambda tape: tape)
        steps = {
            "alone": build(tf, name, lambda tape: tape),
            "hvdp": build(tf, name, hvd.DistributedGradientTape),
            "MultiWorkerMirroredStrategy": lambda step=mirrored: strategy.run(step),
        }
        timings = timing.take_turns({k: tf.function(step) for k, step in steps.items()}, args.turns)
        ratios = {variant: timings.ratio(variant, "alone") for variant in list(steps)[1:]}
        rows.append({"optimizer": name, "alone_ms": 1e3 * timings.median("alone"), **ratios})
    timing.report(rows, args.json)


if __name__ == "__main__":
    main()
