"""Test accuracy on Fashion-MNIST with each compressor, and with ever larger batches.

Every run trains an MLP 784-256-128-10 on real ranks. Finished runs are kept in the results file
and are not repeated, so the work can be done in pieces. Needs Debian's dataset-fashion-mnist, or
the four original files in a folder.
"""

from __future__ import annotations

import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

import hvdp.torch as hvd
from benchmarks import timing

RESULTS = Path(__file__).parent / "results" / "convergence.json"
BASE_BATCH = 128
COMPRESSORS = {
    "dense": hvd.Compression.none,
    "fp16": hvd.Compression.fp16,
    "bf16": hvd.Compression.bf16,
    "int8": hvd.Compression.int8(),
    "onebit": hvd.Compression.onebit(),
    "topk": hvd.Compression.topk(0.01),
    "powersgd": hvd.Compression.powersgd(rank=2),
}

Data = tuple[torch.Tensor, torch.Tensor]


class Run(NamedTuple):
    study: str
    optimizer: str
    compression: str
    batch: int
    epochs: int
    seed: int
    ranks: int


def compression_runs(seed: int) -> Iterator[Run]:
    for optimizer in ("SGD", "Adam"):
        for name in COMPRESSORS:
            yield Run("compression", optimizer, name, 256, 8, seed, hvd.size())


def batch_runs(seed: int) -> Iterator[Run]:
    yield Run("batch", "SGD", "dense", BASE_BATCH, 20, seed, hvd.size())
    for batch in (4096, 8192, 16384, 32768):
        for optimizer in ("LARS", "LAMB", "SGD linear", "SGD sqrt"):
            yield Run("batch", optimizer, "dense", batch, 20, seed, hvd.size())


STUDIES = {"compression": compression_runs, "batch": batch_runs}


def load(folder: Path, part: str) -> Data:
    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    images = read("images-idx3", 16).view(-1, 784).float()
    return images.div_(255).sub_(0.286).div_(0.353), read("labels-idx1", 8).long()


def recipe(run: Run, model: nn.Module, steps: int) -> tuple[Any, Any]:
    """The optimizer and its schedule. Rates are those for a batch of 128, or of 256 to compress."""
    params = model.parameters()
    optimizer: torch.optim.Optimizer
    if run.optimizer == "LARS":
        optimizer = hvd.LARS(params, 0.07, weight_decay=2e-4, trust_coefficient=0.08)
    elif run.optimizer == "LAMB":
        optimizer = hvd.LAMB(params, 0.005, betas=(0.9, 0.95))
    elif run.optimizer == "Adam":
        optimizer = torch.optim.Adam(params, 0.001, fused=True)
    else:
        optimizer = torch.optim.SGD(params, 0.05, momentum=0.9, fused=True)
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), compression=COMPRESSORS[run.compression]
    )
    if run.study == "compression" or run.batch == BASE_BATCH:
        return optimizer, CosineAnnealingLR(optimizer, steps)
    rule, rising = "linear" if run.optimizer == "SGD linear" else "sqrt", steps * 3 // 20
    warmup = hvd.ScaledWarmup(optimizer, rising, run.batch / BASE_BATCH, rule)
    decay = LinearLR(optimizer, 1, 0, steps - rising)
    return optimizer, SequentialLR(optimizer, [warmup, decay], [rising])


def train(run: Run, training: Data, test: Data) -> float:
    """The test accuracy at the end, in percent."""
    torch.manual_seed(run.seed)
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*layers)
    images, labels = training
    order = torch.cat([torch.randperm(len(labels)) for _ in range(run.epochs)])
    steps = len(order) // run.batch
    optimizer, schedule = recipe(run, model, steps)
    for batch in order[: steps * run.batch].view(steps, -1):
        mine = hvd.shard(batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.index_select(0, mine)), labels[mine]).backward()
        optimizer.step()
        schedule.step()
        if not model[-1].bias.isfinite().all():
            break  # diverged, on all ranks alike
    images, labels = hvd.shard(test)
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).double().mean()
    return round(100 * hvd.average_metrics(accuracy, weight=len(labels)), 2)


def main() -> None:
    parser = timing.parser(__doc__)
    parser.set_defaults(json=RESULTS)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", help="only these optimizers, compressors or batches")
    parser.add_argument("--seconds", type=float, help="start no run after this long")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    if not (args.data / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"{args.data} has no Fashion-MNIST. Install it, or name a folder with --data.")
    timing.become_ranks("benchmarks.convergence", args.ranks)
    hvd.init()
    torch.set_flush_denormal(True)  # the momentum of a dead unit decays into them, and is slow
    started = time.monotonic()
    training, test = load(args.data, "train"), load(args.data, "t10k")
    rows = hvd.broadcast_object(json.loads(args.json.read_text()) if args.json.exists() else [])
    done = {Run(*(row[field] for field in Run._fields)) for row in rows}
    for run in (run for seed in args.seeds for name in args.studies for run in STUDIES[name](seed)):
        if run in done or (args.only and not set(args.only) & set(map(str, run[1:4]))):
            continue
        if hvd.broadcast_object(args.seconds and time.monotonic() - started > args.seconds):
            break
        rows.append({**run._asdict(), "accuracy": train(run, training, test)})
        timing.report(rows[-1:], None)
        if hvd.rank() == 0:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    main()
