"""PyTorch's other features on 2 ranks, each beside the same work with DDP or Gloo.

With `--rate` the ranks are two hosts, which needs root.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.nn import functional as differentiable
from torch.nn.parallel import DistributedDataParallel

import hvdp.torch as hvd
from benchmarks import models, timing

Variants = dict[str, Callable[[], object]]
"""Has "hvdp", "peer" and perhaps "alone"."""
CODECS = {
    "fp16": lambda: hvd.Compression.fp16,
    "int8": hvd.Compression.int8,
    "onebit": partial(hvd.Compression.onebit, warmup_steps=0),
    "topk": partial(hvd.Compression.topk, warmup_steps=0),
    "powersgd": partial(hvd.Compression.powersgd, rank=2, warmup_steps=0),
}


class GlooBatchNorm(nn.BatchNorm2d):
    """torch's SyncBatchNorm refuses the CPU, so this is what a user of Gloo would write."""

    def forward(self, x: Tensor) -> Tensor:
        moments = torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))])
        mean, square = (differentiable.all_reduce(moments) / hvd.size())[..., None, None]
        scale = self.weight[:, None, None] * (square - mean.square() + self.eps).rsqrt()
        return (x - mean) * scale + self.bias[:, None, None]


def convolutional(norm: type[nn.BatchNorm2d] = nn.BatchNorm2d) -> models.Workload:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128), (128, 256), (256, 256), (256, 256)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, 1 + (inputs < outputs), 1),
            norm(outputs),
            nn.ReLU(),
        ]
    return models.Workload(nn.Sequential(*layers), torch.randn(16, 3, 64, 64))


def embeddings() -> models.Workload:
    layers = nn.Embedding(200_000, 64, sparse=True), nn.Linear(64, 512), nn.Linear(512, 64)
    return models.Workload(nn.Sequential(*layers), torch.randint(200_000, (64, 32)))


def step(kind: str, make: Callable[[], models.Workload], codec: str = "") -> Callable[[], None]:
    model, batch = models.build(make)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    if kind == "hvdp":
        compression = CODECS[codec]() if codec else hvd.Compression.none
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    elif kind == "peer":
        # With two buckets, the collectives of the PowerSGD hook overtake each other on Gloo.
        model = DistributedDataParallel(model, bucket_cap_mb=25 if codec else None)
        if codec == "fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif codec:
            state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return models.stepper(model, optimizer, batch)


def steps(make: Callable[[], models.Workload], codec: str = "") -> Variants:
    return {kind: step(kind, make, codec) for kind in ("alone", "hvdp", "peer")}


def collectives(nbytes: int) -> Iterator[tuple[str, Variants]]:
    """Gloo writes into tensors that exist already, while hvdp makes new ones."""
    whole, out = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4)
    part = torch.zeros(len(whole) // hvd.size())
    for name, ours, theirs in (
        ("allreduce", lambda: hvd.allreduce_(whole), lambda: dist.all_reduce(whole)),
        ("broadcast", lambda: hvd.broadcast_(whole, 0), lambda: dist.broadcast(whole, 0)),
        ("allgather", lambda: hvd.allgather(part), lambda: dist.all_gather_single(out, part)),
        ("alltoall", lambda: hvd.alltoall(whole), lambda: dist.all_to_all_single(out, whole)),
        (
            "reducescatter",
            lambda: hvd.reducescatter(whole),
            lambda: dist.reduce_scatter_single(part, whole),
        ),
    ):
        yield name, {"hvdp": ours, "peer": theirs}


def cases() -> Iterator[tuple[str, str, Variants]]:
    yield "convolutional model", "DDP", steps(convolutional)
    synchronised = {
        "alone": step("alone", convolutional),
        "hvdp": step("hvdp", partial(convolutional, hvd.SyncBatchNorm)),
        "peer": step("peer", partial(convolutional, GlooBatchNorm)),
    }
    yield "the same with SyncBatchNorm", "DDP, all_reduce", synchronised
    yield "sparse embeddings", "DDP", steps(embeddings)
    for codec in CODECS:
        peer = "DDP, fp16" if codec == "fp16" else "DDP, PowerSGD"
        yield f"deep model, {codec}", peer, steps(models.deep, codec)
    for name in ("deep", "wide"):
        model = models.MODELS[name]().model
        ours = partial(hvd.broadcast_parameters, model, 0)
        variants: Variants = {"hvdp": ours, "peer": partial(DistributedDataParallel, model)}
        yield f"broadcast_parameters, {name}", "making DDP", variants
    for label, nbytes in (("1 KiB", 1 << 10), ("64 MiB", 64 << 20)):
        for name, variants in collectives(nbytes):
            yield f"{name}, {label}", "Gloo", variants


def measure(name: str, peer: str, variants: Variants, seconds: float) -> dict[str, object]:
    trial = timing.take_turns(variants, 1, warmup=3 * ("alone" in variants))
    turns = min(max(int(seconds / 2 / sum(map(trial.median, variants))), 2), 40)
    times = timing.take_turns(variants, turns, warmup=0, lead_in=turns > 2)
    ours, theirs = (times.seconds[k] - times.seconds.get("alone", 0) for k in ("hvdp", "peer"))
    added = timing.Timings({"hvdp": ours, "peer": theirs})
    return {
        "work": name,
        "peer": peer,
        "hvdp adds ms": added.median("hvdp") * 1e3,
        "peer adds ms": added.median("peer") * 1e3,
        "hvdp / peer": added.median("hvdp") / added.median("peer"),
    }


def main() -> None:
    parser = timing.parser(__doc__)
    parser.add_argument("--rate", help="of the link between two hosts, in tc's units")
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    parser.add_argument("--words", nargs="+", default=[""], help="only the rows that have one")
    args = parser.parse_args()
    if args.rate:
        timing.become_hosts("benchmarks.features", args.rate)
    timing.become_ranks("benchmarks.features")
    hvd.init()
    models.start_torch_distributed()
    chosen = (case for case in cases() if any(word in case[0] for word in args.words))
    timing.report([measure(*case, args.seconds) for case in chosen], args.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
