"""What each rank runs in a stage of ci/gpu. Lines that begin with RESULT go into the table.

In a rehearsal hvdp has the pretend GPU. PyTorch's NCCL and DDP cannot use that, and have Gloo and
the CPU instead.
"""

import faulthandler
import importlib.metadata
import os
import platform
import runpy
import shutil
import statistics
import subprocess
import sys
import time
from datetime import timedelta

from hvdp import __version__
from hvdp.control.environment import detect_launcher
from hvdp.transport.cuda import driver_device, gpu_count
from hvdp.transport.nccl_communicator import version_or_problem, version_text
from tests.gpu import cards

IS_REHEARSAL = cards.STAND_IN in os.environ
_NOT_ON_THE_STAND_IN = ("backend", "fast", "lightning")


def result(text):
    if detect_launcher() is None or detect_launcher().rank == 0:
        print(f"RESULT: {text}", flush=True)


def gpu():
    import torch

    if IS_REHEARSAL:
        return torch.device("pretend", 0) if hasattr(torch, "pretend") else torch.device("cpu")
    torch.cuda.set_device(detect_launcher().rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def start_torch_distributed(store):
    """Returns the device on which it works."""
    import torch.distributed as dist

    launcher, where = detect_launcher(), "cpu" if IS_REHEARSAL else gpu()
    dist.init_process_group(
        "gloo" if IS_REHEARSAL else "nccl",
        store=dist.FileStore(store, launcher.size),
        rank=launcher.rank,
        world_size=launcher.size,
        timeout=timedelta(seconds=60),
    )
    return where


def machine():
    import torch

    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], check=False)
    print(platform.platform(), sys.version, f"{os.cpu_count()} cores", sep="\n")
    for name, value in sorted(os.environ.items()):
        if name.startswith(("NCCL_", "CUDA_")):
            print(f"{name}={value}")
    found = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    print(", ".join(sorted(found, key=str.lower)))
    nccl = version_or_problem()
    result(
        f"{gpu_count()} x {driver_device(0).name.partition(' ')[2][1:-1]}, hvdp {__version__}, "
        f"PyTorch {torch.__version__}, NCCL {version_text(nccl) if isinstance(nccl, int) else '?'}"
    )
    if isinstance(nccl, str):
        result(nccl)
    if not (IS_REHEARSAL or torch.cuda.is_available()):
        result("this PyTorch cannot use the GPU; install a CUDA build that fits the driver")
        return 1
    return int(isinstance(nccl, str))


def control(scratch):
    """No collective of hvdp's: if this fails, the machine or the sharing of its GPU is at fault."""
    import torch
    import torch.distributed as dist

    where = start_torch_distributed(f"{scratch}/control")
    values = torch.full((1 << 20,), 1.0 + dist.get_rank(), device=where)
    dist.all_reduce(values)
    assert values.eq(3).all()
    sharing = ", on one card" if "NCCL_HOSTID" in os.environ else ""
    result(f"torch.distributed's {dist.get_backend()} sums correctly{sharing}")
    dist.destroy_process_group()


def check(way):
    from hvdp.diagnostics import check

    return check.main(["--gpus", way, "--megabytes", "1" if IS_REHEARSAL else "16"])


def digits(scratch):
    sys.argv = ["examples/pytorch_digits.py", "--epochs", "5", "--checkpoint", f"{scratch}/digits"]
    sys.argv += ["--device", "pretend"] if IS_REHEARSAL else []
    runpy.run_path(sys.argv[0], run_name="__main__")


def step(scratch):
    """Ranks that share a card take turns on it, so only the host's time then says much."""
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    import hvdp.torch as hvd
    from benchmarks import models, timing

    def variant(kind, make):
        model, batch = models.build(make)
        where = peers_place if kind == "DDP" else gpu()
        model, batch = model.to(where), batch.to(where)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)  # so that no difference grows
        if kind == "hvdp":
            optimizer = hvd.DistributedOptimizer(optimizer)
        elif kind == "DDP":
            model = DistributedDataParallel(model)
        train, on_host[kind], trained[kind] = models.stepper(model, optimizer, batch), [], model

        def timed():
            start = time.perf_counter()
            train()
            on_host[kind].append(time.perf_counter() - start)
            batch.sum().item()  # which waits for the step's kernels

        return timed

    hvd.init()
    peers_place = start_torch_distributed(f"{scratch}/step")
    workloads = {name: models.MODELS[name] for name in ("deep", "transformer", "wide")}
    for name, make in ({"tiny": lambda: models.deep(1, 8)} if IS_REHEARSAL else workloads).items():
        on_host, trained = {}, {}
        times = timing.take_turns(
            {kind: variant(kind, make) for kind in ("alone", "hvdp", "DDP")}, 12
        )
        figures = (
            f"{kind} {times.median(kind) * 1e3:.1f} ({statistics.median(seconds) * 1e3:.1f})"
            for kind, seconds in on_host.items()
        )
        result(f"{name}, ms (on the host): {', '.join(figures)}")
        ours, theirs = (
            torch.cat([param.grad.cpu().flatten() for param in trained[kind].parameters()])
            for kind in ("hvdp", "DDP")
        )
        assert (ours - theirs).norm() < 1e-4 * theirs.norm(), f"{name}: the gradients differ"
    dist.destroy_process_group()


def main(name, *arguments):
    # Shortly before the stage is ended, every thread shows where it hangs.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(os.environ["HVDP_TEST_SECONDS"]) - 6, 1))
    if IS_REHEARSAL:
        cards.pretend(
            torch=arguments != ("driver",) and name not in _NOT_ON_THE_STAND_IN, one_card=True
        )
    elif launcher := detect_launcher():
        cards.share_if_too_few(launcher.size)
    function = globals().get(name) or getattr(importlib.import_module("ci.prove_training"), name)
    return function(*arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
