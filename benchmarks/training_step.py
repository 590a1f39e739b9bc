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


def variant(kind: str, make: Callable[[], models.Workload]) -> Callable[[], None]:
    model, batch = models.build(make)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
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
    return models.stepper(model, optimizer, batch)


def measure(name: str, kinds: list[str], turns: int) -> dict[str, object]:
    variants = {kind: variant(kind, models.MODELS[name]) for kind in ["alone", *kinds]}
    times = timing.take_turns(variants, turns)
    ratios = {kind: times.ratio(kind, "alone") for kind in kinds}
    return {"model": name, "alone ms": times.median("alone") * 1e3, **ratios}


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--turns", type=int, default=40)
    args = parser.parse_args()
    timing.become_ranks("benchmarks.training_step")
    hvd.init()
    models.start_torch_distributed()
    timing.report([measure(name, args.variants, args.turns) for name in args.models], args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
