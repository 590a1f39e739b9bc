"""How `init()`, a step and the job's end grow with the number of NumPy processes on one host.

The first `init()` waits for every process to start, so the one that is timed is the second. With
more ranks than cores they take turns, so a cost that is linear is constant for each rank.
"""

from __future__ import annotations

import json
import subprocess
import time

import numpy as np

from benchmarks import timing
from hvdp.core import calls, runtime
from hvdp.core.collectives import Allreduce


def rank_main() -> None:
    runtime.init()
    calls.barrier()
    started = time.time()
    runtime.restart()
    calls.barrier()
    joined, comm, seconds = time.time(), runtime.communicator(), []
    for _ in range(5):
        values, before = np.full(1 << 16, comm.rank, np.float32), time.time()
        (mean,) = calls.run(comm, Allreduce(comm, [values]), "allreduce", "values")
        seconds.append(time.time() - before)
        assert (mean == (comm.size - 1) / 2).all()
    if comm.rank == 0:
        print(json.dumps([joined - started, float(np.median(seconds)), time.time()]))


def measure(ranks: int) -> dict[str, object]:
    command = timing.ranks_command("benchmarks.startup", ranks)
    output = subprocess.check_output(command, text=True).splitlines()[-1]
    init, allreduce, last_line = json.loads(output.partition("<stdout>:")[2])
    return {
        "ranks": ranks,
        "init s": init,
        "init ms / rank": init / ranks * 1e3,
        "256 KiB all-reduce ms": allreduce * 1e3,
        "exit s": time.time() - last_line,
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32, 128])
    args = parser.parse_args()
    timing.report([measure(ranks) for ranks in args.ranks], args.json)


if __name__ == "__main__":
    rank_main() if timing.is_rank() else main()
