"""How long training pauses for a commit that goes to a folder, against one that stays in memory.

A commit's cost is all the time by which it delays the steps that follow, until its file is on
disk. The steps sleep, as a host does that waits for an accelerator, and need the GIL in between.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import hvdp.torch as hvd
from benchmarks import timing

STEP_SECONDS = 0.01
LAYER_BYTES = 16 << 20


def delay(until: Callable[[], bool]) -> tuple[float, int]:
    """Steps until the condition holds. Returns the seconds beyond their sleep, and their number."""
    started, steps = time.perf_counter(), 0
    while not until():
        time.sleep(STEP_SECONDS)
        steps += 1
    return time.perf_counter() - started - steps * STEP_SECONDS, steps


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def measure(gigabytes: float, turns: int, folder: Path) -> dict[str, float]:
    layers = round(gigabytes * 1e9 / LAYER_BYTES)
    model = torch.nn.ParameterList(torch.ones(LAYER_BYTES // 4) for _ in range(layers))
    in_memory, on_disk = hvd.elastic.TorchState(model), hvd.elastic.TorchState(model)
    on_disk.commit_to(folder, keep=1)
    rows = []
    for number in range(1, turns + 2):
        copy = seconds_of(in_memory.commit)
        call = seconds_of(on_disk.commit)
        later, steps = delay((folder / f"commit-{number:09}.hvdp").exists)
        rows.append((copy, call, call + later, later + steps * STEP_SECONDS))
        time.sleep(1)  # the commit before it is being deleted
    names = ("copy s", "commit() s", "whole pause s", "write s")
    return dict(zip(names, map(statistics.median, zip(*rows[1:], strict=True)), strict=True))


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    hvd.init()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        timing.report([measure(args.gigabytes, args.turns, Path(folder))], args.json)


if __name__ == "__main__":
    main()
