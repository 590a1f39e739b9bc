"""What else a job costs: idle processor time, memory, and ranks that outnumber cores."""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from benchmarks import models, timing


def _job_seconds() -> float:
    """Processor time of the launcher and everything under it."""
    launcher = next(
        p for p in psutil.Process().parents() if p.cmdline()[1:4] == ["-m", "hvdp", "run"]
    )
    threads = (
        Path(f"/proc/{p.pid}/task").glob("*/schedstat")
        for p in [launcher, *launcher.children(True)]
    )
    return sum(int(path.read_text().split()[0]) for paths in threads for path in paths) / 1e9


def idle(seconds: float = 10) -> dict[str, object]:
    hvd.synchronize(hvd.allreduce_async(torch.ones(1)))
    time.sleep(1)
    before = _job_seconds() if hvd.rank() == 0 else 0
    time.sleep(seconds if hvd.rank() == 0 else seconds + 1)
    used = _job_seconds() - before if hvd.rank() == 0 else 0
    return {"idle job, % of a core": used / seconds * 100}


def _resident() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss / 1e6


def _peak() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def extra_memory() -> dict[str, object]:
    """The peak of the same model and optimizer, before and after wrapping."""
    model, batch = models.build(models.wide)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    peaks = []
    for _ in range(2):
        step = models.stepper(model, optimizer, batch)
        for _ in range(4):
            step()
        peaks.append(_peak())
        if len(peaks) == 1:
            hvd.broadcast_parameters(model, 0)  # the ranks have stepped on their own batches
            optimizer = hvd.DistributedOptimizer(optimizer)
    gradients = sum(param.nbytes for param in model.parameters()) / 1e6
    return {"gradients MB": gradients, "extra peak MB": peaks[1] - peaks[0]}


def memory_growth(steps: int = 10_000) -> dict[str, object]:
    model, batch = models.build(lambda: models.deep(blocks=1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1e-5))
    step, marks = models.stepper(model, optimizer, batch), []
    for count in (1000, steps):
        for _ in range(count):
            step()
            hvd.allreduce(batch[0, 0])
        marks.append(_resident())
    return {f"growth over {steps} steps MB": marks[1] - marks[0]}


def oversubscribed() -> dict[str, object]:
    """With twice the ranks on the same cores, twice the time is what the work alone would take."""
    models.start_torch_distributed()
    tensor = torch.zeros(256)
    variants = {"hvdp": lambda: hvd.allreduce_(tensor), "Gloo": lambda: dist.all_reduce(tensor)}
    small = timing.take_turns(variants, 10, repeats=20)
    steps = {}
    for kind in ("alone", "hvdp"):
        model, batch = models.build(models.deep)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        optimizer = hvd.DistributedOptimizer(optimizer) if kind == "hvdp" else optimizer
        steps[kind] = models.stepper(model, optimizer, batch)
    times = timing.take_turns(steps, 20)
    dist.destroy_process_group()
    return {
        "ranks": hvd.size(),
        "cores": len(os.sched_getaffinity(0)),
        "1 KiB ms": small.median("hvdp") * 1e3,
        "1 KiB / Gloo": small.ratio("hvdp", "Gloo"),
        "deep step / alone": times.ratio("hvdp", "alone"),
    }


def main() -> None:
    args = timing.parser(__doc__).parse_args()
    if timing.is_rank():
        hvd.init()
        parts = (extra_memory, memory_growth, idle) if hvd.size() == 2 else (oversubscribed,)
        timing.report([{k: v for part in parts for k, v in part().items()}], args.json)
        return
    # A fixed threshold gives large tensors back to the system, so that peaks are comparable.
    peaks = "env", "OMP_NUM_THREADS=1", "MALLOC_MMAP_THRESHOLD_=1048576"
    rows = []
    with tempfile.NamedTemporaryFile("r") as file:
        for ranks, settings in ((2, peaks), (4, timing.RANK_SETTINGS)):
            command = timing.ranks_command("benchmarks.resources", ranks, settings=settings)
            subprocess.run([*command, "--json", file.name], check=True, stdout=subprocess.DEVNULL)
            rows += json.loads(Path(file.name).read_text())
    timing.report(rows, args.json)


if __name__ == "__main__":
    main()
