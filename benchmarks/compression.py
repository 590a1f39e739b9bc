"""Bytes and step time of each compressor between two hosts on a slow link, beside DDP.

The hosts are network namespaces, so this needs root, iproute2 and openssh-server. Bytes are what
a host's interface sends in a step, headers and acknowledgements included.
"""

from __future__ import annotations

from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing
from benchmarks.convergence import COMPRESSORS

VARIANTS = [*COMPRESSORS, "DDP", "DDP fp16", "DDP PowerSGD"]


def variant(kind: str) -> Callable[[], None]:
    model, batch = models.build(lambda: models.transformer(sequences=4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if kind in COMPRESSORS:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), COMPRESSORS[kind])
    elif kind == "DDP PowerSGD":
        # One bucket, so that the hook's chained collectives cannot interleave.
        model = DistributedDataParallel(model, bucket_cap_mb=1000)
        state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif kind != "alone":
        model = DistributedDataParallel(model, bucket_cap_mb=4)
        if kind == "DDP fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return models.stepper(model, optimizer, batch)


def bytes_per_step(step: Callable[[], None], steps: int = 2) -> float:
    def sent() -> int:
        hvd.barrier()
        counters = psutil.net_io_counters(pernic=True)
        return sum(each.bytes_sent for name, each in counters.items() if name != "lo")

    before = sent()
    for _ in range(steps):
        step()
    return max(hvd.allgather_object(sent() - before)) / steps


def measure(kinds: list[str], turns: int, link: str) -> list[dict[str, object]]:
    variants = {kind: variant(kind) for kind in ["alone", *kinds]}
    times = timing.take_turns(variants, turns)
    rows: list[dict[str, object]] = []
    for kind in kinds:
        row = {"link": link, "variant": kind, "alone ms": times.median("alone") * 1e3}
        rows.append({**row, "step / alone": times.ratio(kind, "alone")})
        if hvd.cross_size() > 1:
            rows[-1]["MB sent"] = bytes_per_step(variants[kind]) / 1e6
    return rows


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--rate", default="1gbit", help='in tc\'s units, or "local" for one host')
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--turns", type=int, default=20)
    args = parser.parse_args()
    if args.rate != "local":
        timing.become_hosts("benchmarks.compression", args.rate)
    timing.become_ranks("benchmarks.compression")
    hvd.init()
    models.start_torch_distributed()
    timing.report(measure(args.variants, args.turns, args.rate), args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
