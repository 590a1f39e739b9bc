"""A step on 4 ranks of which one is three times slower, and the cost of a prepared loader.

The layers sleep for a time in proportion to their samples, so two cores can play four devices.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hvdp.torch as hvd
from benchmarks import models, timing

RANKS, BATCH, LAYERS = 4, 80, 4
SECONDS_PER_SAMPLE = 0.002
IDEAL = [24, 24, 24, 8]


class Layer(nn.Linear):
    """It spends a third of its time in the forward pass, and the rest in the backward pass."""

    def __init__(self, slowness: int) -> None:
        super().__init__(64, 64)
        self.seconds = slowness * SECONDS_PER_SAMPLE / LAYERS / 3

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        seconds, out = self.seconds * len(x), super().forward(x)
        time.sleep(seconds)
        out.register_hook(lambda _: time.sleep(2 * seconds))
        return out


def variant(kind: str, slowness: int, steps: int) -> Callable[[], None]:
    """One epoch."""
    torch.manual_seed(0)
    model: Any = nn.Sequential(*(Layer(slowness) for _ in range(LAYERS)))
    optimizer: Any = torch.optim.SGD(model.parameters(), 1e-3)
    data = TensorDataset(torch.randn(BATCH * steps, 64))
    if kind in ("prepared", "balanced"):
        loader = DataLoader(data, BATCH, shuffle=True)
        model, optimizer, loader = hvd.prepare(model, optimizer, loader, balance=kind == "balanced")
    elif kind == "ideal":
        mine = IDEAL[hvd.rank()]
        loader = DataLoader(data, mine, sampler=range(mine * steps))
    else:
        loader = DataLoader(data, BATCH // RANKS, sampler=DistributedSampler(data))
    if kind == "DDP":
        model = DistributedDataParallel(model)
    elif kind in ("ideal", "by hand"):
        hvd.broadcast_parameters(model, 0)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def epoch() -> None:
        for (x,) in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    return epoch


def one_slow_rank(turns: int, steps: int = 12) -> dict[str, object]:
    slowness = 3 if hvd.rank() == RANKS - 1 else 1
    kinds = ["DDP", "ideal", "balanced"]
    times = timing.take_turns(
        {kind: variant(kind, slowness, steps) for kind in kinds}, turns, warmup=1
    )
    return {
        "DDP, ms": times.median("DDP") / steps * 1e3,
        "ideal split, ms": times.median("ideal") / steps * 1e3,
        "`balance=True`, ms": times.median("balanced") / steps * 1e3,
        "over DDP": times.ratio("balanced", "DDP"),
        "over the ideal": times.ratio("balanced", "ideal"),
    }


def equal_ranks(turns: int, steps: int = 40) -> dict[str, object]:
    kinds = ["by hand", "prepared", "balanced"]
    times = timing.take_turns({kind: variant(kind, 1, steps) for kind in kinds}, turns, warmup=1)
    return {
        "`DistributedSampler`, ms": times.median("by hand") / steps * 1e3,
        "`prepare` adds, %": 100 * (times.ratio("prepared", "by hand") - 1),
        "with `balance=True`, %": 100 * (times.ratio("balanced", "by hand") - 1),
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--turns", type=int, default=4, help="equal ranks get six times as many")
    args = parser.parse_args()
    timing.become_ranks("benchmarks.balance", RANKS)
    hvd.init()
    models.start_torch_distributed()
    timing.report([one_slow_rank(args.turns), equal_ranks(6 * args.turns)], args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
