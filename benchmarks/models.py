"""The PyTorch models that the benchmarks train, and the peers' set-up."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime


class Workload(NamedTuple):
    model: nn.Module
    batch: torch.Tensor


def wide() -> Workload:
    layers = nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()
    return Workload(nn.Sequential(*layers, nn.Linear(4096, 1000)), torch.randn(32, 1024))


def deep(blocks: int = 100, width: int = 64) -> Workload:
    layers: list[nn.Module] = []
    for _ in range(blocks):
        layers += [nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()]
    return Workload(nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(32, width))


def transformer(sequences: int = 2) -> Workload:
    layers = (nn.TransformerEncoderLayer(384, 6, 1536, 0.0, batch_first=True) for _ in range(6))
    return Workload(nn.Sequential(*layers), torch.randn(sequences, 64, 384))


class _Sleep(torch.autograd.Function):
    """Takes the time that a host spends waiting for an accelerator, and no processor."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.shape = weight.shape
        x = x + weight[: len(x)]
        time.sleep(0.01)
        return x

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(0.02)
        return grad, grad.mean().expand(context.shape).contiguous()


class _SleepingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1 << 18))

    def forward(self, x: torch.Tensor) -> Any:
        return _Sleep.apply(x, self.weight)


def sleeping() -> Workload:
    """24 layers of 1 MiB, with which two cores can play many hosts."""
    return Workload(nn.Sequential(*(_SleepingLayer() for _ in range(24))), torch.randn(8))


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens).logits


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    return Workload(_Logits(model), torch.randint(50_000, (2, 64)))


MODELS: dict[str, Callable[[], Workload]] = {
    "wide": wide,
    "deep": deep,
    "transformer": transformer,
    "distilgpt2": distilgpt2,
}


def build(make: Callable[[], Workload]) -> Workload:
    """The same weights on every rank, and a batch of its own."""
    torch.manual_seed(0)
    model, batch = make()
    return Workload(model, batch.roll(hvd.rank(), -1))


def stepper(
    model: nn.Module, optimizer: Any, batch: torch.Tensor, clips: bool = False
) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - 0.5).square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()

    return step


def start_torch_distributed() -> None:
    """Gloo for the peers, over the ranks of the running job."""
    address = runtime.engine().job.address
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(hvd.broadcast_object(f"{folder}/store"))
        dist.init_process_group("gloo", store=store, rank=hvd.rank(), world_size=hvd.size())
        dist.barrier()
        hvd.barrier()
