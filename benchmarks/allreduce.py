"""A blocking in-place all-reduce of float32 on 2 ranks, beside Gloo, mpi4py and a plain copy.

Each burst follows other work, which leaves the caches cold as a training step does.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from benchmarks import models, timing

BURSTS = "1 KiB, bursts of 5"
SIZES = {
    "1 KiB": (1 << 10, 50),
    BURSTS: (1 << 10, 5),
    "1 MiB": (1 << 20, 10),
    "64 MiB": (64 << 20, 1),
}


def in_bursts(
    variants: Mapping[str, Callable[[], object]], turns: int, repeats: int
) -> timing.Timings:
    matrix, weights, shuffler = torch.randn(384, 384), torch.zeros(2 << 20), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(turns):
        for name in shuffler.sample(list(variants), len(variants)):
            weights.add_((matrix @ matrix).mean())
            burst = timing.take_turns({name: variants[name]}, 1, warmup=0, repeats=repeats)
            seconds[name].append(burst.median(name))
    return timing.Timings({name: np.array(each) for name, each in seconds.items()})


def measure(label: str, turns: int) -> dict[str, object]:
    from mpi4py import MPI

    nbytes, repeats = SIZES[label]
    tensor, other = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4)
    array = tensor.numpy()
    variants = {
        "hvdp": lambda: hvd.allreduce_(tensor),
        "Gloo": lambda: dist.all_reduce(tensor),
        "mpi4py": lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array),
        "copy": lambda: other.copy_(tensor),
    }
    if label == BURSTS:
        times = in_bursts(variants, 3 * turns, repeats)
    else:
        times = timing.take_turns(variants, turns, repeats=repeats)
    return {
        "size": label,
        **{f"{name} ms": times.median(name) * 1e3 for name in variants},
        **{f"hvdp / {name}": times.ratio("hvdp", name) for name in list(variants)[1:]},
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--turns", type=int, default=30)
    args = parser.parse_args()
    if not timing.is_rank():
        command = timing.ranks_command("benchmarks.allreduce", 2, ["--mpi"])
        sys.exit(subprocess.call([*command, *sys.argv[1:]]))
    # MPI starts the ranks for mpi4py's sake; hvdp keeps its default transport.
    for variable in ("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"):
        os.environ.pop(variable, None)
    hvd.init()
    models.start_torch_distributed()
    timing.report([measure(label, args.turns) for label in SIZES], args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
