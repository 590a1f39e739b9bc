"""DDP's AdamW step on hvdp's backend and on Gloo, over the same step with no communication."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing


def variant(
    make: Callable[[], models.Workload], group: dist.ProcessGroup | None
) -> Callable[[], None]:
    model, batch = models.build(make)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if group is not None:
        model = DistributedDataParallel(model, process_group=group)
    return models.stepper(model, optimizer, batch)


def measure(name: str, gloo: dist.ProcessGroup, turns: int) -> dict[str, object]:
    groups = {"alone": None, "DDP on hvdp": dist.group.WORLD, "DDP on Gloo": gloo}
    variants = {kind: variant(models.MODELS[name], group) for kind, group in groups.items()}
    times = timing.take_turns(variants, turns)
    return {
        "model": name,
        "alone ms": times.median("alone") * 1e3,
        "DDP on hvdp": times.ratio("DDP on hvdp", "alone"),
        "DDP on Gloo": times.ratio("DDP on Gloo", "alone"),
        "hvdp over Gloo": times.ratio("DDP on hvdp", "DDP on Gloo"),
    }


def main() -> None:
    turns = {"wide": 8, "deep": 150, "transformer": 15, "distilgpt2": 8}
    parser = timing.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(turns)[:3])
    parser.add_argument("--turns", type=int, help="by default, what suits each model")
    args = parser.parse_args()
    timing.become_ranks("benchmarks.ddp_backend")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    hvd.init_process_group()
    gloo = dist.new_group(backend="gloo")
    rows = [measure(name, gloo, args.turns or turns[name]) for name in args.models]
    timing.report(rows, args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
