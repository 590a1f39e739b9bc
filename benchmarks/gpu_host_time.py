"""The processor time that hvdp's PyTorch path for GPUs adds to a step, with no GPU.

One process is rank 0 of 8, whose peers say whatever it says. Host tensors pass for a GPU's, and
kernel launches, NCCL's calls, streams and events do nothing. All of hvdp's own code runs, on its
usual threads. The figure is the process's CPU time for a step, less that of the same step without
hvdp, so other work on the machine changes it little.

The model has 40 large tensors and 160 small ones in 5 buckets. Every size is that of a 120 MiB
model divided by `SCALE`, so that touching memory costs nothing.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import hvdp.torch as hvd
from benchmarks import timing
from hvdp.core import devices, engine, runtime
from hvdp.torch import compat, device
from hvdp.torch.sharding import shares
from hvdp.transport import nccl_communicator
from hvdp.transport.base import SoloTransport
from hvdp.transport.tree import Level

RANKS, SCALE, STEPS = 8, 768, 128
SIZES = [(3 << 18) // SCALE, 2, 2, 2, 2] * 40
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fp16": {"compression": hvd.Compression.fp16},
    "shard_optimizer": {"shard_optimizer": True},
    "shard_gradients": {"shard_gradients": True},
}


def nothing(*_: object, **__: object) -> None:
    pass


class Echo(SoloTransport):
    def __init__(self) -> None:
        super().__init__()
        self.size = RANKS

    def exchange(self, message: bytes) -> list[bytes]:
        return [message] * RANKS


class Stream:
    cuda_stream = 0
    __init__ = wait_event = synchronize = nothing

    def record_event(self) -> Stream:
        return self

    def query(self) -> bool:
        return True


@contextmanager
def stubs() -> Iterator[None]:
    echo, stream, nccl = Echo(), Stream(), nccl_communicator.bindings()
    job = mock.NonCallableMock(
        rank=0, size=RANKS, local_rank=0, local_size=1, hosts=["host"] * RANKS
    )
    job.put_first = lambda key, value: value
    tree = echo, [Level(echo, [1 << rank for rank in range(RANKS)])]
    calls = "all_reduce all_gather broadcast reduce reduce_scatter"
    calls += " group_start group_end check_status"
    replaced: list[tuple[object, dict[str, object]]] = [
        (runtime, {"join_job": lambda _: job}),
        (engine, {"connect_with_tree": lambda *_: tree}),
        (devices, {"_obstacle": lambda *_: ("", True)}),
        (device, {"GPU_TYPE": "cpu"}),
        (compat.foreach, {"copy_": nothing}),
        (torch.Tensor, {"is_cpu": False, "record_stream": nothing, "mul_": nothing}),
        (torch.optim.SGD, {"step": nothing}),
        (shares, {"_SPLIT_FROM_ELEMENTS": shares._SPLIT_FROM_ELEMENTS // SCALE}),
        (shares, {"_TENSOR_COST_ELEMENTS": shares._TENSOR_COST_ELEMENTS // SCALE}),
        (nccl, dict.fromkeys([*calls.split(), "comm_finalize", "comm_destroy"], nothing)),
        (nccl, {"get_unique_id": bytes, "comm_init_rank_config": lambda *_: 1}),
        (nccl, {"get_version": lambda: 22809}),
        (nccl_communicator, {"ignore_captures": nothing, "has_passed": lambda _: True}),
        (nccl, {"comm_get_async_error": lambda _: nccl.Result.Success}),
        (torch.cpu, {"Stream": Stream, "current_stream": lambda _: stream}),
        (torch.cpu, {"device": nullcontext, "stream": nullcontext}),
        (torch.cpu, {"is_current_stream_capturing": bool}),
        (torch.cpu, {"get_device_properties": lambda _: SimpleNamespace(name="stub", uuid="0")}),
    ]
    with ExitStack() as stack:
        for target, values in replaced:
            stack.enter_context(mock.patch.multiple(target, create=True, **values))  # type: ignore[call-overload]
        threshold = str((25 << 20) // SCALE)
        stack.enter_context(mock.patch.dict("os.environ", HOROVOD_FUSION_THRESHOLD=threshold))
        hvd.init()
        stack.callback(hvd.shutdown)
        yield


class NewGradients(torch.autograd.Function):
    """As cheap as a backward pass can be, so that its own time adds little noise."""

    @staticmethod
    def forward(context: Any, *params: torch.Tensor) -> torch.Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty, SIZES))


def variant(options: dict[str, Any] | None) -> Callable[[], None]:
    params = [torch.nn.Parameter(torch.zeros(size)) for size in SIZES]
    loss = NewGradients.apply(*params)
    optimizer = torch.optim.SGD(params)
    if options is not None:
        optimizer = hvd.DistributedOptimizer(optimizer, **options)

    def step() -> None:
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()

    return step


def milliseconds(step: Callable[[], None]) -> float:
    began = time.process_time()
    for _ in range(STEPS):
        step()
    return (time.process_time() - began) / STEPS * 1e3


def main() -> None:
    parser = timing.parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--turns", type=int, default=5)
    args, shuffler = parser.parse_args(), random.Random(0)
    torch.set_num_threads(1)
    with stubs():
        steps = {name: variant(VARIANTS.get(name)) for name in ("alone", *args.variants)}
        turns = [
            {name: milliseconds(steps[name]) for name in shuffler.sample(list(steps), len(steps))}
            for _ in range(args.turns + 1)
        ][1:]
    rows = [
        {"variant": name, "added ms": statistics.median(t[name] - t["alone"] for t in turns)}
        for name in args.variants
    ]
    timing.report(rows, args.json)


if __name__ == "__main__":
    main()
