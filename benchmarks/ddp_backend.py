"""The step of DDP and FSDP2 on hvdp's backend and on Gloo, over the step with no communication.

On one host, DDP is also timed in a group of one rank, which shows the cost of its own copies.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing

TURNS = {"wide": 4, "deep": 40, "transformer": 8, "distilgpt2": 4}


def variant(name: str, kind: str, group: dist.ProcessGroup | None) -> Callable[[], None]:
    model, batch = models.build(models.MODELS[name])
    if group is not None and kind == "DDP":
        model = DistributedDataParallel(model, process_group=group)
    elif group is not None:
        mesh = DeviceMesh.from_group(group, "cpu")
        for part in (*(layer for layer in model.children() if list(layer.parameters())), model):
            fully_shard(part, mesh=mesh)
    return models.stepper(model, torch.optim.AdamW(model.parameters(), lr=1e-5), batch)


def measure(
    name: str, kind: str, groups: dict[str, dist.ProcessGroup], turns: int
) -> dict[str, object]:
    variants = {key: variant(name, kind, each) for key, each in {"alone": None, **groups}.items()}
    # DDP rearranges its buckets after the first step, and hvdp moves them during the next two.
    times = timing.take_turns(variants, turns, warmup=3 if kind == "DDP" else 1)
    return {
        "model": f"{kind}, {name}",
        "alone ms": times.median("alone") * 1e3,
        **{key: times.ratio(key, "alone") for key in groups},
        "hvdp / Gloo": times.ratio("hvdp", "Gloo"),
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=TURNS, default=list(TURNS)[:3])
    parser.add_argument("--kinds", nargs="+", choices=("DDP", "FSDP2"), default=["DDP", "FSDP2"])
    parser.add_argument("--turns", type=int, help="by default, what suits each model")
    parser.add_argument("--rate", help="run on two hosts joined at this rate, in tc's units")
    args = parser.parse_args()
    if args.rate:
        timing.become_hosts("benchmarks.ddp_backend", args.rate)
    timing.become_ranks("benchmarks.ddp_backend")
    hvd.init_process_group("hvdp")
    groups = {"hvdp": dist.new_group(), "Gloo": dist.new_group(backend="gloo")}
    if not args.rate and args.kinds == ["DDP"]:
        groups["group of one"] = dist.new_subgroups(1, backend="gloo")[0]
    rows = [
        measure(name, kind, groups, args.turns or TURNS[name])
        for kind in args.kinds
        for name in args.models
    ]
    timing.report(rows, args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
