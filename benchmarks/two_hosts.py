"""A step between two hosts, beside DDP at several bucket sizes and beside `hvdp plan`'s prediction.

The hosts are network namespaces, so this needs root, iproute2 and openssh-server.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing
from hvdp.core import runtime
from hvdp.diagnostics.cost_model import CostModel
from hvdp.diagnostics.trials import Trials

COMPRESSION = {"none": hvd.Compression.none, "fp16": hvd.Compression.fp16}


def workload() -> models.Workload:
    return models.build(lambda: models.transformer(sequences=4))


def variant(compression: str | None = None, ddp_mb: int | None = None) -> Callable[[], None]:
    model, batch = workload()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if ddp_mb is not None:
        model = DistributedDataParallel(model, bucket_cap_mb=ddp_mb)
        if compression == "fp16":
            model.register_comm_hook(None, fp16_compress_hook)
    elif compression is not None:
        optimizer = hvd.DistributedOptimizer(optimizer, None, COMPRESSION[compression])
    return models.stepper(model, optimizer, batch)


def measure(rate: str, ddp_sizes: list[int], turns: int) -> list[dict[str, object]]:
    link = Trials(runtime.communicator()).measure(16 << 20)  # as `hvdp check` does
    variants = {"alone": variant()}
    for name in COMPRESSION:
        variants[name] = variant(name)
        variants |= {f"{name} {mb}": variant(name, mb) for mb in ddp_sizes}
    times = timing.take_turns(variants, turns, warmup=2 if ddp_sizes else 1)
    model = CostModel(
        sum(param.numel() for param in workload().model.parameters()),
        times.median("alone"),
        link["bandwidth_bytes_per_second"],
        link["latency_seconds"],
        link["processor_seconds_per_byte"],
        bucket_sizes=[runtime.engine().bucket_bytes],
    )
    rows = []
    for name in COMPRESSION:
        ratio = times.ratio(name, "alone")
        row = {"link": rate, "compression": name, "alone ms": model.step_seconds * 1e3}
        row |= {"hvdp": ratio, "predicted": model.step(name, 2) / model.step_seconds}
        rows.append(
            row | {f"DDP {mb} MB": times.ratio(f"{name} {mb}", "alone") for mb in ddp_sizes}
        )
    return rows


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--rate", default="1gbit", help="in tc's units")
    parser.add_argument("--ddp", type=int, nargs="*", default=[1, 4, 25], help="bucket sizes in MB")
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    timing.become_hosts("benchmarks.two_hosts", args.rate)
    hvd.init()
    models.start_torch_distributed()
    timing.report(measure(args.rate, args.ddp, args.turns), args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
