"""The method that every benchmark uses.

Timing on a shared machine drifts, so all variants live in one job and run in shuffled turns, each
after a barrier. A turn takes as long as its slowest rank, and a comparison is the median of the
ratios within turns.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdp.core import calls, runtime

# The variants share one heap. By default, whichever happens to free its top pays for page faults.
_KEPT_HEAP = f"MALLOC_MMAP_THRESHOLD_={32 << 20}", f"MALLOC_TRIM_THRESHOLD_={1 << 30}"
RANK_SETTINGS = ("env", "OMP_NUM_THREADS=1", *_KEPT_HEAP)


class Timings:
    def __init__(self, seconds: dict[str, np.ndarray]) -> None:
        self.seconds = seconds

    def median(self, name: str) -> float:
        return float(np.median(self.seconds[name]))

    def ratio(self, name: str, baseline: str) -> float:
        return float(np.median(self.seconds[name] / self.seconds[baseline]))


def take_turns(
    variants: Mapping[str, Callable[[], Any]],
    turns: int,
    warmup: int = 3,
    repeats: int = 1,
    lead_in: bool = False,
) -> Timings:
    """Time each variant `turns` times, as the mean of `repeats` calls. All ranks call.

    With `lead_in` an untimed call comes first, so that work that it defers counts in the next.
    """
    shuffler = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for turn in range(-warmup, turns):
        for name in shuffler.sample(list(variants), len(variants)):
            calls.barrier()
            if lead_in:
                variants[name]()
            started = time.perf_counter()
            for _ in range(repeats):
                variants[name]()
            if turn >= 0:
                seconds[name].append((time.perf_counter() - started) / repeats)
    ranks = calls.allgather_object(seconds)
    return Timings({name: np.max([rank[name] for rank in ranks], axis=0) for name in variants})


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--json", type=Path, help="also write the figures to this file")
    return result


def is_rank() -> bool:
    return any(name in os.environ for name in ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"))


def ranks_command(
    module: str, ranks: int, flags: Sequence[str] = (), settings: Sequence[str] = RANK_SETTINGS
) -> list[str]:
    launcher = [sys.executable, "-m", "hvdp", "run", "-np", str(ranks), *flags]
    return [*launcher, *settings, sys.executable, "-m", module]


def become_ranks(module: str, ranks: int = 2) -> None:
    """Outside a launcher, run `module` on `ranks` ranks of one thread each, and exit."""
    if not is_rank():
        sys.exit(subprocess.call([*ranks_command(module, ranks), *sys.argv[1:]]))


def become_hosts(module: str, rate: str, hosts: int = 2, flags: Sequence[str] = ()) -> None:
    """Outside a launcher, run `module` on network namespaces joined at `rate`, and exit."""
    if not is_rank():
        from tests.hosts.cluster import Cluster

        with Cluster(hosts, rate=rate) as cluster:
            rank = [*RANK_SETTINGS, sys.executable, "-m", module, *sys.argv[1:]]
            command = cluster.horovodrun_command([1] * hosts, *flags, *rank, cwd=os.getcwd())
            sys.exit(subprocess.call(command))


def report(rows: Sequence[Mapping[str, Any]], path: Path | None) -> None:
    """Print `rows` on rank 0, and write them to `path`."""
    if runtime.is_initialized() and runtime.rank():
        return
    for row in rows:
        cells = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
        print("  ".join(cells), flush=True)
    if path is not None:
        path.write_text(json.dumps(rows, indent=1) + "\n")
