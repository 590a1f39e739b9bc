"""Whether cost grows faster than the job: ten times the tensors, and ten times the bytes.

The backward pass is as cheap as one can be, so what is added to it is the whole cost of hvdp.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

import hvdp.torch as hvd
from benchmarks import timing

CASES = {"tensors": ((400, 1024), (4000, 1024)), "bytes": ((10, 2_500_000), (100, 2_500_000))}


def variant(tensors: int, elements: int, distributed: bool) -> Callable[[], None]:
    params = [torch.nn.Parameter(torch.zeros(elements)) for _ in range(tensors)]
    ones = [torch.ones(1).expand(elements)] * tensors
    optimizer = torch.optim.SGD(params)
    optimizer = hvd.DistributedOptimizer(optimizer) if distributed else optimizer

    def step() -> None:
        # Gradients stay allocated, since the time of page faults would drown the rest.
        optimizer.zero_grad(set_to_none=False)
        torch.autograd.backward(params, ones)
        optimizer.step()

    return step


def measure(what: str, turns: int) -> dict[str, object]:
    cases = CASES[what]
    variants = {
        f"{n} {d}": variant(*case, d) for n, case in enumerate(cases) for d in (False, True)
    }
    seconds = timing.take_turns(variants, turns, warmup=2).seconds
    small, large = (float(np.median(seconds[f"{n} True"] - seconds[f"{n} False"])) for n in (0, 1))
    labels = [
        f"{tensors} tensors, {tensors * elements * 4 / 1e6:.0f} MB" for tensors, elements in cases
    ]
    return {
        "small": labels[0],
        "small ms": small * 1e3,
        "large": labels[1],
        "large ms": large * 1e3,
        "large / small": large / small,
    }


def main() -> None:
    args = timing.parser(__doc__).parse_args()
    timing.become_ranks("benchmarks.growth")
    hvd.init()
    timing.report([measure("tensors", 40), measure("bytes", 9)], args.json)


if __name__ == "__main__":
    main()
