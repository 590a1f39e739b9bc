"""Every collective of TensorFlow's or JAX's adapter on 2 ranks, beside the framework's own.

Keras's collectives are those of its backend's adapter, and `features` times PyTorch's.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import timing
from benchmarks.interfaces import start_jax, start_tensorflow
from hvdp.core import runtime

Variants = dict[str, Callable[[], object]]
"""Has "eager", "compiled" and, if the framework has this collective for the CPU, "own"."""
SIZES = {"1 KiB": 1 << 10, "64 MiB": 64 << 20}
NAMES = ("allreduce", "broadcast", "allgather", "alltoall", "reducescatter")


def data(name: str, nbytes: int) -> np.ndarray:
    """`nbytes` is the size of the larger of the input and the result."""
    count = nbytes // 4 // (runtime.size() if name == "allgather" else 1)
    return np.ones(count, np.float32).reshape(runtime.size(), -1)


def ours(hvd: object, name: str) -> Callable[[object], object]:
    return partial(getattr(hvd, name), **({"root_rank": 0} if name == "broadcast" else {}))


def tensorflow_cases(nbytes: int) -> Iterator[tuple[str, Variants]]:
    """TensorFlow's own are the ops behind MultiWorkerMirroredStrategy."""
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    start_tensorflow()
    ops = tf.raw_ops

    def broadcast(input: tf.Tensor, **keys: int) -> tf.Tensor:
        if hvd.rank() == 0:
            return ops.CollectiveBcastSendV2(input=input, **keys)
        return ops.CollectiveBcastRecvV2(shape=tf.shape(input), T=input.dtype, **keys)

    own = {
        "allreduce": partial(
            ops.CollectiveReduceV2, ordering_token=[], merge_op="Add", final_op="Div"
        ),
        "broadcast": broadcast,
        "allgather": partial(ops.CollectiveGatherV2, ordering_token=[]),
        "alltoall": partial(ops.CollectiveAllToAllV2, ordering_token=[]),
    }
    for number, name in enumerate(NAMES):
        x, function = tf.constant(data(name, nbytes)), ours(hvd, name)
        variants = {"eager": function, "compiled": tf.function(function, autograph=False)}
        if name in own:
            keys = {"group_size": hvd.size(), "group_key": 99, "instance_key": nbytes + number}
            theirs = partial(own[name], **keys)
            variants["own"] = tf.function(lambda x, op=theirs: op(input=x), autograph=False)
        yield name, {kind: partial(each, x) for kind, each in variants.items()}


def jax_cases(nbytes: int) -> Iterator[tuple[str, Variants]]:
    """JAX's own run on Gloo. It has no broadcast, and its helper for one adds up zeros."""
    import jax
    from jax import lax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import hvdp.jax as hvd

    start_jax()
    mesh, split = Mesh(np.array(jax.devices()), "ranks"), PartitionSpec("ranks")
    own = {
        "allreduce": lambda x: lax.pmean(x, "ranks"),
        "broadcast": lambda x: lax.psum(x * (lax.axis_index("ranks") == 0), "ranks"),
        "allgather": lambda x: lax.all_gather(x, "ranks", tiled=True),
        "alltoall": lambda x: lax.all_to_all(x, "ranks", 0, 0, tiled=True),
        "reducescatter": lambda x: lax.psum_scatter(x, "ranks", tiled=True),
    }

    def awaited(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> Callable[[], object]:
        return lambda: function(x).block_until_ready()

    for name in NAMES:
        array, function = data(name, nbytes), ours(hvd, name)
        x = jax.numpy.array(array)
        spread = jax.make_array_from_process_local_data(NamedSharding(mesh, split), array)
        mapped = jax.shard_map(
            own[name], mesh=mesh, in_specs=split, out_specs=split, check_vma=False
        )
        variants = {"eager": awaited(function, x), "compiled": awaited(jax.jit(function), x)}
        if nbytes <= 1 << 20:  # at 64 MiB, JAX's own did not finish within a minute
            variants["own"] = awaited(jax.jit(mapped), spread)
        yield name, variants


FRAMEWORKS = {"TensorFlow": tensorflow_cases, "JAX": jax_cases}


def measure(variants: Variants, seconds: float) -> dict[str, object]:
    times = timing.take_turns(variants, 1, warmup=1)
    turn = sum(map(times.median, variants))
    if turn < 3 * seconds:  # on a busy machine, one call of Gloo's can take many seconds
        repeats = min(max(int(0.02 / turn), 1), 20)
        times = timing.take_turns(variants, max(int(seconds / turn / repeats), 3), 0, repeats)
    has_own = "own" in variants
    return {
        "eager ms": times.median("eager") * 1e3,
        "compiled ms": times.median("compiled") * 1e3,
        "its own ms": times.median("own") * 1e3 if has_own else "none",
        "compiled / own": times.ratio("compiled", "own") if has_own else "",
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("--seconds", type=float, default=1, help="for each row")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    timing.become_ranks("benchmarks.collectives")
    runtime.init()
    rows = [
        {"adapter": args.framework, "work": f"{name}, {size}", **measure(variants, args.seconds)}
        for size, nbytes in SIZES.items()
        for name, variants in FRAMEWORKS[args.framework](nbytes)
    ]
    timing.report(rows, args.json)


if __name__ == "__main__":
    main()
