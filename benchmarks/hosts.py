"""A step between hosts, beside DDP at several bucket sizes and beside `hvdp plan`'s prediction.

The hosts are network namespaces, so this needs root, iproute2 and openssh-server.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing
from hvdp.core import runtime
from hvdp.diagnostics.check import Trials
from hvdp.diagnostics.cost_model import CostModel

MODELS = {"transformer": partial(models.transformer, sequences=4), "sleeping": models.sleeping}
OPTIONS = {
    "none": {},
    "fp16": {"compression": hvd.Compression.fp16},
    "shard_optimizer": {"shard_optimizer": True},
    "shard_gradients": {"shard_gradients": True},
    "compiled": {},
}


def variant(name: str, option: str | None = None, ddp_mb: int | None = None) -> Callable[[], None]:
    model, batch = models.build(MODELS[name])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    # Inside DDP, since Dynamo compiles nothing of a DDP around a model of torch's own classes.
    if option == "compiled":
        backend = "inductor" if ddp_mb is not None else hvd.compile_backend()
        model = torch.compile(model, backend=backend)  # type: ignore[assignment]
    if ddp_mb is not None:
        model = DistributedDataParallel(model, bucket_cap_mb=ddp_mb)
        if option == "fp16":
            model.register_comm_hook(None, fp16_compress_hook)
    elif option is not None:
        optimizer = hvd.DistributedOptimizer(optimizer, **OPTIONS[option])
    return models.stepper(model, optimizer, batch)


def bytes_sent(step: Callable[[], None]) -> float:
    """By all hosts in one step, with headers and whatever TCP had to repeat."""
    for _ in range(2):  # the second begins only when no weights are on their way any more
        hvd.barrier()
    before = psutil.net_io_counters().bytes_sent
    step()
    for _ in range(2):
        hvd.barrier()
    return sum(hvd.allgather_object(psutil.net_io_counters().bytes_sent - before))


def measure(args: argparse.Namespace) -> list[dict[str, object]]:
    link = Trials(runtime.communicator()).measure(16 << 20)  # as `hvdp check` does
    variants = {"alone": variant(args.model)}
    peers: dict[str, list[str]] = {}
    for option in args.options:
        variants[option] = variant(args.model, option)
        hook = option if option in ("fp16", "compiled") else "none"
        peers[option] = [f"{hook} {mb}" for mb in args.ddp]
        for name, mb in zip(peers[option], args.ddp, strict=True):
            variants[name] = variants.get(name) or variant(args.model, hook, mb)
    times = timing.take_turns(variants, args.turns, 1, args.repeats, lead_in=True)
    model = CostModel(
        sum(param.numel() for param in MODELS[args.model]().model.parameters()),
        times.median("alone"),
        link["bandwidth_bytes_per_second"],
        link["latency_seconds"],
        link["processor_seconds_per_byte"],
        bucket_sizes=[runtime.engine().bucket_bytes(on_gpu=False)],
    )
    if args.verbose and hvd.rank() == 0:
        print(model, {name: round(times.ratio(name, "alone"), 3) for name in variants})
    rows, sent = [], {}
    for option in args.options:
        row: dict[str, object] = {
            "hosts": hvd.size(),
            "link": args.rate,
            "transport": "MPI" if args.mpi else "Gloo",
            "option": option,
            "alone ms": model.step_seconds * 1e3,
            "hvdp": times.ratio(option, "alone"),
            "predicted": model.step(option.replace("compiled", "none"), hvd.size())
            / model.step_seconds,
        }
        if peers[option]:
            best = min(peers[option], key=lambda name: times.ratio(name, "alone"))
            sent |= {
                name: bytes_sent(variants[name]) for name in (option, best) if name not in sent
            }
            row |= {
                "DDP": times.ratio(best, "alone"),
                "hvdp / DDP": times.ratio(option, best),
                "bytes / DDP's": sent[option] / sent[best],
            }
        rows.append(row)
    return rows


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--rate", default="1gbit", help="in tc's units")
    parser.add_argument("--model", choices=MODELS, default="transformer")
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=list(OPTIONS)[:-1])
    parser.add_argument("--ddp", type=int, nargs="*", default=[1, 4, 25], help="bucket sizes in MB")
    parser.add_argument("--mpi", action="store_true", help="run hvdp, but not DDP, over MPI")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=2, help="timed steps in a turn")
    parser.add_argument("--verbose", action="store_true", help="print the link and every variant")
    args = parser.parse_args()
    timing.become_hosts("benchmarks.hosts", args.rate, args.hosts, ["--mpi"] * args.mpi)
    hvd.init()
    models.start_torch_distributed()
    timing.report(measure(args), args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
