"""An AdamW step on 2 ranks, over the same step with no communication, beside DDP and ZeRO."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing

VARIANTS = ["hvdp", "DDP", "hvdp sharded", "hvdp scattered", "DDP ZeRO"]
LOOPS = ["plain", "clipping", "fused"]


def variant(kind: str, make: Callable[[], models.Workload], loop: str) -> Callable[[], None]:
    model, batch = models.build(make)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-5, fused=loop == "fused" or None
    )
    if kind.startswith("hvdp"):
        optimizer = hvd.DistributedOptimizer(
            optimizer,
            shard_optimizer=kind == "hvdp sharded",
            shard_gradients=kind == "hvdp scattered",
        )
    elif kind.startswith("DDP"):
        model = DistributedDataParallel(model)
        if kind == "DDP ZeRO":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-5)
    return models.stepper(model, optimizer, batch, clips=loop == "clipping")


def measure(name: str, kinds: list[str], turns: int, loop: str) -> dict[str, object]:
    variants = {kind: variant(kind, models.MODELS[name], loop) for kind in ["alone", *kinds]}
    # As in a real loop, a step finds the caches and the free memory that its like has left.
    times = timing.take_turns(variants, turns, warmup=1, lead_in=True)
    ratios = {kind: times.ratio(kind, "alone") for kind in kinds}
    name += "" if loop == "plain" else f", {loop}"
    return {"model": name, "alone ms": times.median("alone") * 1e3, **ratios}


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=LOOPS[:1])
    parser.add_argument("--turns", type=int, default=40)
    args = parser.parse_args()
    timing.become_ranks("benchmarks.training_step")
    hvd.init()
    models.start_torch_distributed()
    cases = [(name, loop) for name in args.models for loop in args.loops]
    timing.report([measure(n, args.variants, args.turns, loop) for n, loop in cases], args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
