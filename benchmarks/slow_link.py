"""Validation loss against time on 2 hosts at 50 Mbit/s, for DiLoCo and its peers.

A tiny transformer learns the characters of Python's standard library. `--search` tries equally
many settings of each method on a link with no limit, and records them. The timed run takes the
best of each. The hosts are network namespaces, so this needs root, iproute2 and openssh-server.
"""

from __future__ import annotations

import copy
import json
import math
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing
from hvdp.diagnostics.cost_model import CostModel

SEARCH = Path(__file__).parent / "results" / "slow-link-search.json"
MEGABITS = 50
WIDTH, CONTEXT, SEQUENCES = 64, 64, 8
STEPS, MORE_STEPS = 500, 750
"""Of dense DDP, and of the others, which may need more to reach its loss."""
LOOK_EVERY, AFTER_LOOK, WARMUP, TOLERANCE = 50, 10, 30, 1.02
LOOKS = range(LOOK_EVERY, MORE_STEPS + 1, LOOK_EVERY)

DENSE = "DDP"
TRIALS: dict[str, list[dict[str, Any]]] = {
    DENSE: [{"lr": lr} for lr in (0.002, 0.004, 0.006, 0.008, 0.012, 0.016, 0.024, 0.032)],
    "DDP PowerSGD": [{"rank": rank} for rank in (1, 2, 3, 4, 6, 8, 12, 16)],
    "post-local SGD": [
        *({"period": period, "warmup": 0} for period in (5, 10, 25, 50, 100, 200)),
        *({"period": period, "warmup": 25} for period in (25, 100)),
    ],
    "hvdp codec": [
        *({"compression": "powersgd", "rank": rank} for rank in (1, 2, 4, 8, 16)),
        *({"compression": name} for name in ("onebit", "topk", "int8")),
    ],
    "hvdp DiLoCo": [
        {"sync_every": every, "outer_lr": lr, "outer_momentum": momentum}
        | {"fragments": 2, "delay": 4, "alpha": 0.5, "compression": "int8"}
        for every in (50, 100)
        for lr, momentum in ((0.7, 0.9), (0.7, 0.5), (1.0, 0.2), (1.0, 0.0))
    ],
}
"""The others take the learning rate that was best for dense DDP."""


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each character from those before it."""
        x = self.tokens(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def read_text() -> tuple[Tensor, Tensor]:
    """Sequences for training, and 128 from every tenth module for validation."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))

    def sequences(chosen: Sequence[Path]) -> Tensor:
        text = bytearray(b"".join(file.read_bytes() for file in chosen))
        return (torch.frombuffer(text, dtype=torch.uint8) % 128).unfold(0, CONTEXT + 1, CONTEXT)

    held = sequences(files[::10])
    return sequences([f for f in files if f not in files[::10]]), held[:: len(held) // 128][:128]


class Run:
    """One method's training, from the same weights and on the same batches as any other's."""

    def __init__(self, method: str, text: Tensor, lr: float, **settings: Any) -> None:
        torch.manual_seed(0)
        self.model = LanguageModel()
        self._text, self._order = text, torch.Generator().manual_seed(hvd.rank())
        self._forward: nn.Module = self.model
        self._averager = None
        self._seconds: list[float] = []
        self._states: list[list[dict[str, Any]]] = []
        self.optimizer: Any = torch.optim.AdamW(self.model.parameters(), lr, (0.9, 0.95))
        self._schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1 / WARMUP, 1, WARMUP)
        self._parts: list[Any] = [self.model]
        if method == "hvdp DiLoCo":
            self._parts.append(self.optimizer)
            codec = getattr(hvd.Compression, settings.pop("compression"))
            hvd.DiLoCo(self.optimizer, compression=codec(), **settings)
        elif method == "hvdp codec":
            codec = getattr(hvd.Compression, settings.pop("compression"))
            named = self.model.named_parameters()
            hvd.DistributedOptimizer(self.optimizer, named, codec(**settings))
        elif method != "alone":
            self._forward = self._under_ddp(method, **settings)

    def _under_ddp(self, method: str, rank: int = 0, period: int = 0, warmup: int = 0) -> nn.Module:
        if method == "post-local SGD":
            # It counts from 0, and would average after the first step.
            self._averager = PeriodicModelAverager(period, warmup + period - 1)
            if not warmup:
                return self.model  # DDP would only copy the gradients about
        model = DistributedDataParallel(self.model)
        if method == "DDP PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, rank, 2, min_compression_rate=1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif method == "post-local SGD":
            local = post_localSGD_hook.PostLocalSGDState(None, None, warmup, False)
            model.register_comm_hook(local, post_localSGD_hook.post_localSGD_hook)
        return model

    def step(self) -> None:
        batch = self._text[torch.randint(len(self._text), (SEQUENCES,), generator=self._order)]
        self.optimizer.zero_grad()
        self._forward(batch.long()).backward()
        self.optimizer.step()
        self._schedule.step()
        if self._averager:
            self._averager.average_parameters(self.model.parameters())

    def train(self, steps: int) -> None:
        """Every `LOOK_EVERY` steps it notes the seconds so far, and keeps the state."""
        for _ in range(steps):
            began = time.perf_counter()
            self.step()
            self._seconds.append(time.perf_counter() - began)
            if len(self._seconds) % LOOK_EVERY == 0:
                self._states.append([copy.deepcopy(part.state_dict()) for part in self._parts])

    def curve(self, held: Tensor) -> tuple[list[float], list[float]]:
        """At each look, the seconds so far and the loss of a run that ended there."""
        seconds = np.cumsum(self._seconds)[LOOK_EVERY - 1 :: LOOK_EVERY]
        losses = torch.empty(len(self._states))
        for at, saved in enumerate(self._states):
            for part, state in zip(self._parts, saved, strict=True):
                part.load_state_dict(state)
            self.finish()
            with torch.no_grad():
                losses[at] = self.model(held[hvd.rank() :: hvd.size()].long())
        slowest = hvd.allreduce(torch.tensor(seconds), op=hvd.Max)
        return slowest.tolist(), [round(loss, 4) for loss in hvd.allreduce(losses).tolist()]

    def finish(self) -> None:
        if self.optimizer in self._parts:
            self.optimizer.synchronize()
        elif self._averager:
            average_parameters(self.model.parameters(), dist.group.WORLD)


def reached(places: Sequence[float], losses: Sequence[float], target: float) -> float:
    """The step or time at which the loss first falls to the target, between two looks."""
    for (left, above), (right, below) in pairwise(zip(places, losses, strict=True)):
        if below <= target < above:
            return left + (right - left) * (above - target) / (above - below)
    return math.inf


def best(found: dict[str, Any], method: str) -> dict[str, Any]:
    """The trial that would reach the target first, if a step took its computing plus its bytes."""
    dense = min(found[DENSE], key=lambda trial: trial["losses"][-1])

    def cost(trial: dict[str, Any]) -> tuple[float, float]:
        steps = reached(LOOKS, trial["losses"], TOLERANCE * dense["losses"][-1])
        step = found["step seconds"] + trial["bytes a step"] * 8 / (MEGABITS * 1e6)
        return steps * step, trial["losses"][-1]

    return dense if method == DENSE else min(found[method], key=cost)


def search(methods: Sequence[str], text: Tensor, held: Tensor) -> None:
    found = json.loads(SEARCH.read_text()) if SEARCH.exists() else {}
    if DENSE in methods:
        alone, began = Run("alone", text, 0.004), time.thread_time()
        for _ in range(100):
            alone.step()
        found = {"step seconds": hvd.broadcast_object((time.thread_time() - began) / 100)}
    for method in methods:
        found[method] = []
        for trial in TRIALS[method]:
            settings = trial if method == DENSE else best(found, DENSE)["settings"] | trial
            steps = STEPS if method == DENSE else MORE_STEPS
            run = Run(method, text, **settings)
            hvd.barrier()
            before = psutil.net_io_counters().bytes_sent
            run.train(steps)
            sent = max(hvd.allgather_object(psutil.net_io_counters().bytes_sent - before))
            _, losses = run.curve(held)
            found[method].append(
                {"settings": settings, "bytes a step": sent // steps, "losses": losses}
            )
            timing.report([{"method": method, **found[method][-1]}], None)
        if hvd.rank() == 0:
            SEARCH.write_text(json.dumps(found, indent=1) + "\n")


def measure(text: Tensor, held: Tensor) -> list[dict[str, object]]:
    found = json.loads(SEARCH.read_text())
    runs = {method: Run(method, text, **best(found, method)["settings"]) for method in TRIALS}
    # Dense DDP's steps are the link's time, however the machine drifts, so it takes no turns.
    runs[DENSE].train(STEPS)
    others = {method: run for method, run in runs.items() if method != DENSE}
    # A turn ends a few steps after a look, so that no fragment travels during another's turn.
    for steps, turns in (AFTER_LOOK, 1), (LOOK_EVERY, MORE_STEPS // LOOK_EVERY):
        timing.take_turns({m: partial(run.train, steps) for m, run in others.items()}, turns, 0)
    curves = {method: run.curve(held) for method, run in runs.items()}
    alone, rows = Run("alone", text, **best(found, DENSE)["settings"]), list[dict[str, object]]()
    for method, run in runs.items():
        settings, (seconds, losses) = best(found, method)["settings"], curves[method]
        period = settings.get("period", settings.get("sync_every", 1))
        pair = {method: run.step, "alone": alone.step}
        timing.take_turns(pair, turns=1, warmup=0, repeats=AFTER_LOOK)
        times = timing.take_turns(pair, turns=50, warmup=0, repeats=period)
        run.finish()
        rows.append(
            {
                "method": method,
                "alone ms": times.median("alone") * 1e3,
                "step / alone": times.ratio(method, "alone"),
                "seconds": seconds,
                "losses": losses,
            }
        )
    return rows


def _settings(trial: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in trial["settings"].items() if key != "lr")


def tables(runs: Sequence[Sequence[dict[str, Any]]]) -> dict[str, list[dict[str, Any]]]:
    """The first needs only the search. The second has a value for each timed run."""
    found, at = json.loads(SEARCH.read_text()), STEPS // LOOK_EVERY - 1
    dense = best(found, DENSE)["losses"][at]
    losses, times = [], []
    for number, method in enumerate(TRIALS):
        trial = best(found, method)
        steps = reached(LOOKS[: len(trial["losses"])], trial["losses"], TOLERANCE * dense)
        losses.append(
            {
                "Method": method,
                "Best settings": _settings(trial),
                f"Loss at step {STEPS}": f"{trial['losses'][at]:.3f}",
                "Over DDP": f"{trial['losses'][at] / dense - 1:+.1%}",
                "Steps to the target": f"{steps:.0f}",
            }
        )
        rows = [(run[number], run[0]) for run in runs]
        seconds = [reached(r["seconds"], r["losses"], TOLERANCE * d["losses"][at]) for r, d in rows]
        times.append(
            {
                "Method": method,
                "Step / alone": [row["step / alone"] for row, _ in rows],
                "`hvdp plan`": [_predicted(method, trial, row["alone ms"]) for row, _ in rows]
                if method in (DENSE, "hvdp DiLoCo")
                else "",
                "Seconds to the target": seconds,
                "runs": len(runs),
            }
        )
    return {"losses": losses, "times": times} if runs else {"losses": losses}


def _predicted(method: str, trial: dict[str, Any], alone_ms: float) -> float:
    size = sum(param.numel() for param in LanguageModel().parameters())
    model, settings = CostModel(size, alone_ms / 1e3, MEGABITS * 1e6 / 8), trial["settings"]
    if method == DENSE:
        return model.step("none", 2) / model.step_seconds
    hidden = settings["fragments"] * settings["delay"]
    step = model.diloco_step(settings["compression"], 2, settings["sync_every"], hidden)
    return step / model.step_seconds


def plot(runs: Sequence[Sequence[dict[str, Any]]], path: Path) -> None:
    """With no timed run, only the loss against the steps."""
    import matplotlib.pyplot as plt

    found = json.loads(SEARCH.read_text())
    figure, (panels,) = plt.subplots(
        1, 1 + bool(runs), figsize=(9, 3.4), layout="constrained", sharey=True, squeeze=False
    )
    for number, method in enumerate(TRIALS):
        losses = best(found, method)["losses"]
        panels[-1].plot(LOOKS[: len(losses)], losses, label=method)
        if runs:
            seconds = np.median([run[number]["seconds"] for run in runs], axis=0)
            panels[0].plot(seconds, runs[0][number]["losses"])
    for axes in panels:
        axes.axhline(TOLERANCE * best(found, DENSE)["losses"][-1], color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(xlabel=f"seconds at {MEGABITS} Mbit/s", ylabel="validation loss")
    panels[-1].set(xlabel="steps")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def become_hosts(is_limited: bool) -> None:
    from tests.hosts.cluster import Cluster

    with Cluster(2) as cluster:
        for host in cluster.hosts if is_limited else ():
            # The cluster's own limit lets 256 kB through at once, which is half of this model.
            limit = f"root tbf rate {MEGABITS}mbit burst 16kb latency 100ms".split()
            host.run("/sbin/tc", "qdisc", "add", "dev", host.interface, *limit, check=True)
        rank = [*timing.RANK_SETTINGS, sys.executable, "-m", "benchmarks.slow_link"]
        command = cluster.horovodrun_command([1, 1], *rank, *sys.argv[1:], cwd=os.getcwd())
        sys.exit(subprocess.call(command))


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--search", nargs="*", choices=TRIALS, help="these methods, or all")
    args = parser.parse_args()
    if not timing.is_rank():
        become_hosts(is_limited=args.search is None)
    hvd.init()
    models.start_torch_distributed()
    if args.search is None:
        timing.report(measure(*read_text()), args.json)
    else:
        search(args.search or list(TRIALS), *read_text())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
