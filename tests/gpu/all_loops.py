"""The catalogue of training loops and the generated ones on GPUs, against one process on the CPU.

The tests run a selection. `python -m tests.gpu.all_loops` runs them all: on this machine's GPUs,
or on pretend ones if it has none.
"""

import argparse
import dataclasses
import functools
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.transport.cuda import gpu_count
from tests.backend.support import in_group
from tests.gpu import ranks, stand_in
from tests.gpu.test_torch import place
from tests.sharding.support import REFUSED
from tests.torch import catalogue, generator, loops
from tests.torch.test_counts import accumulating

SHARDINGS = {"": {}, "shard_optimizer": {"shard_optimizer": True}}
SHARDINGS["shard_gradients"] = {"shard_gradients": True}


class WithBackend(loops.World):
    """The loop's own collectives go through torch.distributed, beside the optimizer's."""

    def average(self, value):
        mean = value.detach().clone()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        return mean

    def loss(self, model, step):
        loss = super().loss(model, step)
        dist.all_reduce(loss.detach().clone())  # as for a log
        return loss


def use_buckets(nbytes):
    engine = runtime.engine()
    engine.settings = dataclasses.replace(engine.settings, gpu_bucket_bytes=nbytes)


def check(gpus, size, loop, tolerance=1e-10, bucket_bytes=200, backend=False, **options):
    """`loop(world)` gives on the GPUs what it gives in one process, and the same on each."""

    def run():
        use_buckets(bucket_bytes)
        world = (WithBackend if backend else loops.World)(size, hvd.rank(), place())
        world.options = options
        return loops._values(loop(world))

    first, *others = gpus(size, in_group(run) if backend else run)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    expected = loops._values(loop(loops.World(size)))
    torch.testing.assert_close(first, expected, rtol=tolerance, atol=tolerance)


def check_listed(gpus, size, name, op, sharding="", **options):
    function, refusal = getattr(catalogue, name), REFUSED.get(name) if sharding else None
    if name == "kept_gradients_are_not_overwritten" and sharding == "shard_optimizer":
        refusal = None

    def loop(world):
        if not refusal:
            return function(world, op)
        if world.distributed:
            with pytest.raises((ValueError, RuntimeError), match=refusal):
                torch.stack([each.sum() for each in function(world, op)])
        return []

    check(gpus, size, loop, **SHARDINGS[sharding], **options)


def check_counted(gpus, size, how, sharding="", fp16=False):
    loop = accumulating(how, compression=hvd.Compression.fp16 if fp16 else hvd.Compression.none)
    check(gpus, size, loop, 5e-3 if fp16 else 1e-10, **SHARDINGS[sharding])


def check_seed(gpus, size, seed, scattered=False):
    histories = gpus(size, generator.on_one_rank, seed, scattered, place)
    generator.judge_histories(generator.make_plan(seed, size, scattered, True), histories)


def cases(seeds):
    """The name of each, its function and that one's arguments after the GPUs and the size."""
    for function in catalogue.LOOPS:
        name = function.__name__
        yield f"{name} Average", check_listed, (name, hvd.Average), {}
        yield f"{name} Sum", check_listed, (name, hvd.Sum), {}
        yield f"{name} one-bucket", check_listed, (name, hvd.Average), {"bucket_bytes": 1 << 20}
        yield f"{name} backend", check_listed, (name, hvd.Average), {"backend": True}
        yield f"{name} shard_optimizer", check_listed, (name, hvd.Average, "shard_optimizer"), {}
        yield f"{name} shard_gradients", check_listed, (name, hvd.Average, "shard_gradients"), {}
        yield f"{name} shard_gradients Sum", check_listed, (name, hvd.Sum, "shard_gradients"), {}
    for how in ("none", "declared", "no_sync", "undeclared"):
        for sharding in SHARDINGS:
            yield f"add_count {how} {sharding}", check_counted, (how, sharding), {}
            yield f"add_count {how} {sharding} fp16", check_counted, (how, sharding, True), {}
    for seed in seeds:
        yield f"seed {seed} plain", check_seed, (seed,), {}
        yield f"seed {seed} shard_gradients", check_seed, (seed, True), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 39), metavar=("FIRST", "LAST"))
    parser.add_argument("words", nargs="*", help="run only the cases that have one in their name")
    args = parser.parse_args()
    chosen = [
        case
        for case in cases(range(args.seeds[0], args.seeds[1] + 1))
        if not args.words or any(word in case[0] for word in args.words)
    ]
    with tempfile.TemporaryDirectory() as folder:
        gpus, failed = ranks.on_real_gpus, 0
        if not gpu_count():
            stand_in.build(Path(folder))
            gpus = functools.partial(ranks.on_pretend_gpus, folder)
        for name, function, arguments, options in chosen:
            try:
                function(gpus, args.ranks, *arguments, **options)
            except Exception as error:
                failed += 1
                print(f"FAILED {name}\n{error}", flush=True)
    where = "real" if gpu_count() else "pretend"
    print(
        f"{len(chosen) - failed} passed, {failed} failed, with {args.ranks} ranks on {where} GPUs"
    )
    sys.exit(bool(failed) or not chosen)


if __name__ == "__main__":
    from tests.gpu import all_loops  # under this name the ranks can import it

    all_loops.main()
