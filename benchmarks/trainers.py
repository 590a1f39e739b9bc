"""Lightning, the transformers Trainer and a plain loop on 2 ranks, each beside its own DDP.

A trainer owns the process group, so each variant is a job of its own, and they run in turns. Each
reports the median time of its steps, and the time from the launcher's start to its first step.
"""

from __future__ import annotations

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from typing import TYPE_CHECKING

from benchmarks import timing

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

STEPS = 60
KINDS = ("alone", "hvdp", "DDP")


def with_lightning(kind: str, model: nn.Module, optimizer: Optimizer, batch: Tensor) -> None:
    import lightning
    from torch.utils.data import DataLoader

    from hvdp.lightning import HorovodStrategy

    class Task(lightning.LightningModule):
        def training_step(self, x: Tensor) -> Tensor:
            return self.model(x).square().mean()

        def configure_optimizers(self) -> Optimizer:
            return optimizer

    (task := Task()).model = model
    strategy = HorovodStrategy() if kind == "hvdp" else {"alone": "auto", "DDP": "ddp"}[kind]
    devices = 1 if kind == "alone" else 2
    trainer = lightning.Trainer(strategy=strategy, devices=devices, max_epochs=1, barebones=True)
    trainer.fit(task, DataLoader([batch] * STEPS * devices, batch_size=None))  # type: ignore[arg-type]


def with_trainer(kind: str, model: nn.Module, optimizer: Optimizer, batch: Tensor) -> None:
    import torch
    import transformers

    import hvdp.torch as hvd
    from hvdp.torch.trainer import Trainer

    class Task(torch.nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor]:
            return (model(x).square().mean(),)

    if kind == "hvdp":
        hvd.init_process_group()
    (task := Task()).model = model
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(batch),
            max_steps=STEPS,
            use_cpu=True,
            ddp_find_unused_parameters=False,
            **quiet,
        )
        data = [{"x": row} for row in batch] * 2 * STEPS
        chosen = Trainer if kind == "hvdp" else transformers.Trainer
        chosen(task, arguments, train_dataset=data, optimizers=(optimizer, None)).train()


def with_loop(kind: str, model: nn.Module, optimizer: Optimizer, batch: Tensor) -> None:
    import torch

    if kind == "hvdp":
        import hvdp.torch as hvd

        model, optimizer = hvd.prepare(model, optimizer)
    elif kind == "DDP":
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


INTERFACES = {"plain loop": with_loop, "Lightning": with_lightning, "Trainer": with_trainer}


def run_rank(interface: str, kind: str) -> None:
    import torch

    if kind == "alone":
        for name in [name for name in os.environ if name.endswith(("RANK", "WORLD_SIZE"))]:
            del os.environ[name]
        os.environ.pop("TORCHELASTIC_RUN_ID")
    layers = (torch.nn.TransformerEncoderLayer(192, 6, 768, 0.0, batch_first=True) for _ in "1234")
    model, ends = torch.nn.Sequential(*layers), list[float]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    optimizer.register_step_post_hook(lambda *_: ends.append(time.time()))
    INTERFACES[interface](kind, model, optimizer, torch.randn(2, 64, 192))
    step = statistics.median(b - a for a, b in pairwise(ends[5:]))
    os.write(1, f"timed {ends[0]} {step}\n".encode())  # in one piece, since the ranks share a pipe


def run_job(interface: str, kind: str) -> tuple[float, float]:
    """The seconds to the first step, and those of a step, on the slower rank."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher = ["-m", "hvdp", "run", "-np", "2", sys.executable] if kind == "hvdp" else torchrun
    command = [sys.executable, *launcher, "-m", "benchmarks.trainers", "--rank", interface, kind]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HVDP_WARN_IF_LONELY": "0"}
    began, output = time.time(), subprocess.check_output(command, env=os.environ | variables)
    ranks = [line.split()[:2] for line in output.decode().split("timed ")[1:]]
    return max(float(first) for first, _ in ranks) - began, max(float(step) for _, step in ranks)


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--rank", nargs=2, help="the interface and the kind, inside a job")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    args, rows = parser.parse_args(), []
    if args.rank:
        return run_rank(*args.rank)
    for interface in args.interfaces:
        jobs = {kind: run_job(interface, kind) for kind in random.sample(KINDS, len(KINDS))}
        alone = jobs["alone"][1]
        ratios = {kind: jobs[kind][1] / alone for kind in KINDS[1:]}
        starts = {f"{kind}'s first step s": jobs[kind][0] for kind in KINDS[1:]}
        rows.append({"interface": interface, "alone ms": alone * 1e3, **ratios, **starts})
    timing.report(rows, args.json)


if __name__ == "__main__":
    main()
