"""`hvdp check`: shows what a job would run on, verifies every collective, and times the links."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any

from hvdp._version import __version__
from hvdp.core import runtime
from hvdp.core.engine import Engine
from hvdp.diagnostics.trials import LINK_FIGURES, Trials
from hvdp.errors import HorovodInternalError
from hvdp.log import name_ranks
from hvdp.transport.cuda import driver_device, gpu_count
from hvdp.transport.nccl_communicator import version_or_problem, version_text

FORMAT_VERSION = 1
_PACKAGES = ("numpy", "torch", "tensorflow", "tensorflow-cpu", "keras", "jax", "mpi4py", "nccl4py")


def _claim_gpu(engine: Engine, way: str) -> str:
    """Returns this rank's GPU, or why it has none, in words."""
    if way == "none":
        return "GPUs not checked"
    count = gpu_count()
    if not count:
        return "no NVIDIA GPU"
    if way == "torch" and importlib.util.find_spec("torch"):
        device = importlib.import_module("hvdp.torch.device").claim_local(engine.gpu)
        if device is not None:
            return f"{device.name} through PyTorch"
    device = engine.gpu.claim(driver_device(engine.job.local_rank % count))
    return f"{device.name} through the CUDA driver"


def _versions(engine: Engine) -> dict[str, str]:
    versions = {"hvdp": __version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    if engine.job.mpi_comm is not None:
        vendor, numbers = sys.modules["mpi4py.MPI"].get_vendor()
        versions[vendor] = ".".join(map(str, numbers))
    if engine.gpu.device and isinstance(code := version_or_problem(), int):
        versions["NCCL"] = version_text(code)
    return versions


def _alike(values: list[Any]) -> dict[Any, list[int]]:
    """The ranks that have each value."""
    ranks: dict[Any, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return ranks


def _describe(ranks: list[dict[str, Any]]) -> list[str]:
    lines = ["Hosts"]
    for host, members in _alike([rank["host"] for rank in ranks]).items():
        lines.append(f"  {host}: {name_ranks(members)}")
    lines.append("Versions")
    listed = [", ".join(map(" ".join, rank["versions"].items())) for rank in ranks]
    lines += [f"  {name_ranks(members)}: {text}" for text, members in _alike(listed).items()]
    if len(set(listed)) > 1:
        lines.append("  These differ; install the same everywhere.")
    lines.append("Devices")
    for text, members in _alike([rank["device"] for rank in ranks]).items():
        lines.append(f"  {name_ranks(members)}: {text}")
    return lines


def _try(trials: Trials, most_bytes: int) -> dict[str, Any]:
    failures: dict[str, list[int]] = {}
    for rank, wrong in enumerate(runtime.engine().gather("check.wrong", tuple(trials.verify()))):
        for case in wrong:
            failures.setdefault(case, []).append(rank)
    wrong = [f"{case} on {name_ranks(ranks)}" for case, ranks in failures.items()]
    return {"transport": trials.transport(), "wrong": wrong, **trials.measure(most_bytes)}


def _summarise(result: dict[str, Any]) -> list[str]:
    lines = [f"  transport    {result['transport']}"]
    lines += [f"  WRONG        {case}" for case in result["wrong"]] or ["  collectives  correct"]
    if result["latency_seconds"] is None:
        return [*lines, "  One rank has no link to time. Try `horovodrun -np 2 hvdp check`."]
    return [
        *lines,
        f"  latency      {result['latency_seconds'] * 1e6:,.0f} us",
        f"  bandwidth    {result['bandwidth_bytes_per_second'] / 1e6:,.0f} MB/s from each rank, "
        f"in an allreduce of {result['tensor_bytes'] >> 20} MiB",
    ]


def _check(engine: Engine, options: argparse.Namespace) -> dict[str, Any]:
    def show(*lines: str) -> None:
        # Each part is printed at once, so that if a link hangs, it is the last thing named.
        if engine.job.rank == 0:
            print(*lines, sep="\n", flush=True)

    job, comm = engine.job, engine.communicators[0]
    text = _claim_gpu(engine, options.gpus)
    device = engine.gpu.device
    mine = {
        "host": job.hosts[job.rank],
        "device": text,
        "versions": _versions(engine),
        "gpu": device.uuid if device else None,
    }
    ranks = [json.loads(each) for each in engine.gather("check.ranks", json.dumps(mine))]
    show(*_describe(ranks), "Host tensors")
    results = {"cpu": _try(Trials(comm), options.megabytes << 20)}
    show(*_summarise(results["cpu"]))
    problems = []
    without = [rank for rank, each in enumerate(ranks) if each["gpu"] is None]
    if device is not None and not without:
        show("GPU tensors")
        results["gpu"] = _try(Trials(comm, device), options.megabytes << 20)
        show(*_summarise(results["gpu"]))
    elif len(without) < len(ranks):
        problems.append(f"Only some ranks can use a GPU; {name_ranks(without)} cannot.")
    if any(result["wrong"] for result in results.values()):
        problems.append("Some collectives gave wrong results. Do not train on this setup.")
    show(*problems or ["All checks passed."])
    training = results.get("gpu", results["cpu"])
    return {
        "format": "hvdp check",
        "version": FORMAT_VERSION,
        "ok": not problems,
        **{name: training[name] for name in LINK_FIGURES},
        "ranks": ranks,
        "devices": results,
    }


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hvdp check",
        description="Show what a job would run on, verify every collective and time the links. "
        "Start it as you would a training script: horovodrun -np 4 -H a:2,b:2 hvdp check",
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="rank 0 saves the report here")
    parser.add_argument(
        "--gpus",
        choices=("torch", "driver", "none"),
        default="torch",
        help="use them as PyTorch does (the default, if its CUDA build is installed), through "
        "the CUDA driver as TensorFlow and JAX do, or not at all",
    )
    parser.add_argument(
        "--megabytes", type=int, default=64, metavar="N", help="the largest tensor to time (64)"
    )
    options = parser.parse_args(argv)
    if options.megabytes < 1:
        parser.error(f"--megabytes must be 1 or more, not {options.megabytes}")
    try:
        runtime.init()
        engine = runtime.engine()
        report = _check(engine, options)
        unsaved = None
        if options.json is not None and engine.job.rank == 0:
            try:
                options.json.write_text(json.dumps(report, indent=2) + "\n")
            except OSError as error:
                unsaved = f"hvdp check: cannot write {options.json}: {error.strerror}"
                print(unsaved, file=sys.stderr, flush=True)
        # A rank that failed first would have the launcher end rank 0 in mid-report.
        unsaved = engine.gather("check.done", unsaved)[0]
    except (HorovodInternalError, ValueError) as error:
        print(f"hvdp check: {error}", file=sys.stderr)
        return 1
    finally:
        runtime.shutdown()
    return 0 if report["ok"] and not unsaved else 1
