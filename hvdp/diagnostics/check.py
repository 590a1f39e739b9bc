"""`hvdp check`: shows what a job would run on, verifies every collective, and times the links."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import platform
import statistics
import sys
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import numpy as np

from hvdp._version import __version__
from hvdp.core import calls, devices, ops, runtime
from hvdp.core.arrays import GPU, Array, dtype_named
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.communicator import Communicator
from hvdp.core.engine import Engine
from hvdp.core.request import Request
from hvdp.core.settings import has_spare_core
from hvdp.log import name_ranks
from hvdp.transport.base import Flat
from hvdp.transport.cuda import driver_device, gpu_count
from hvdp.transport.device import Device
from hvdp.transport.nccl_communicator import version_or_problem, version_text

LINK_FIGURES = ("latency_seconds", "bandwidth_bytes_per_second", "processor_seconds_per_byte")
_DTYPES = ("float32", "float16", "bfloat16", "int64")
_ROWS = (5, 40_001)  # inside a negotiation message, and by the transport's own collectives
_CONTRIBUTORS = 8  # to each element, so that even bfloat16 holds sums and products exactly
_ENOUGH_SECONDS = 0.25
_FIRST_BYTES = 1 << 20
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
FORMAT_VERSION = 1
_PACKAGES = ("numpy", "torch", "tensorflow", "tensorflow-cpu", "keras", "jax", "mpi4py", "nccl4py")


class Trials:
    """On the host, or on `device`. All ranks make the same calls."""

    def __init__(self, comm: Communicator, device: Device | None = None) -> None:
        self.comm, self._device = comm, device

    def transport(self) -> str:
        host = self.comm.transport
        return (host if self._device is None else host.children[GPU]).name

    def _put(self, array: Array) -> Flat:
        if self._device is None:
            return array.copy()
        with self._device.side():
            copy = self._device.empty(array.shape, array.dtype)
            copy[...] = array
        return copy

    def _run(self, request: Request, name: str | None = None) -> Flat:
        """The request's first output, once the device has really computed it."""
        output = calls.run(self.comm, request, "check", name)[0]
        if self._device is not None:
            devices.synchronize(self.comm.gpu, [self.comm])
        return output

    def _cases(self, rows: int, dtype: str) -> Iterator[tuple[str, Request, Array]]:
        """Each collective's name, its request, and what NumPy makes of all ranks' values."""
        comm = self.comm
        me, size = comm.rank, comm.size

        def values(rank: int, count: int = rows) -> Array:
            index = np.arange(count)
            drawn = (index * 7 + index // 5 + rank) % 3 + 1
            return np.where((index + rank) % size < _CONTRIBUTORS, drawn, 0)

        def put(array: Array) -> list[Any]:
            return [self._put(array.astype(dtype_named(dtype)))]

        everyone = [values(rank) for rank in range(size)]
        mine, total = everyone[me], np.sum(everyone, axis=0)
        yield "allreduce (Sum)", Allreduce(comm, put(mine), None, ops.Sum), total
        ones_and_twos = [each % 2 + 1 for each in everyone]
        for op, judge in ((ops.Min, np.min), (ops.Max, np.max), (ops.Product, np.prod)):
            request = Allreduce(comm, put(ones_and_twos[me]), None, op)
            yield f"allreduce ({ops.OP_NAMES[op]})", request, judge(ones_and_twos, axis=0)
        if dtype in ("float32", "int64"):
            yield "allreduce (Average)", Allreduce(comm, put(mine * size)), total
        yield "broadcast", Broadcast(comm, put(mine), None, size - 1), everyone[-1]
        parts = [values(rank, rows // size + rank) for rank in range(size)]
        yield "allgather", Allgather(put(parts[me])), np.concatenate(parts)
        shares = np.array_split(total, size)
        received = np.concatenate([np.array_split(each, size)[me] for each in everyone])
        yield "alltoall", Alltoall(comm, put(mine)[0], list(map(len, shares))), received
        yield "reducescatter", Reducescatter(comm, put(mine), ops.Sum), shares[me]

    def verify(self) -> list[str]:
        """The collectives that gave this rank a wrong result."""
        wrong = []
        for dtype, rows in product(_DTYPES, _ROWS):
            for name, request, expected in self._cases(rows, dtype):
                result = np.asarray(self._run(request), float)
                if result.shape != expected.shape or not np.allclose(result, expected):
                    wrong.append(f"{name} of {rows} {dtype} values")
        return wrong

    def _seconds(self, nbytes: int, repeats: int) -> float:
        """The slowest rank's median time for an allreduce."""
        array = self._put(np.zeros(nbytes // 4, np.float32))
        times = []
        for _ in range(repeats + 1):
            start = perf_counter()
            self._run(Allreduce(self.comm, [array], [array], ops.Sum), "timing")
            times.append(perf_counter() - start)
        return float(max(self.comm.gather("check.time", statistics.median(times[1:])).values()))

    def _processor_seconds(self, nbytes: int) -> float:
        """What an allreduce takes from training, on the rank that loses most."""
        if self._device is not None:
            return 0.0
        engine, start = runtime.engine(), process_time()
        self._seconds(nbytes, 1)
        used = (process_time() - start) / 2  # with the warm-up call
        # Containers count as separate hosts, but share their kernel's cores.
        kernel = _BOOT_ID.read_text() if _BOOT_ID.exists() else engine.job.hosts[engine.job.rank]
        neighbours = engine.gather("check.kernel", kernel).count(kernel)
        return float(max(engine.gather("check.used", 0 if has_spare_core(neighbours) else used)))

    def measure(self, most_bytes: int) -> dict[str, Any]:
        size = self.comm.size
        if size == 1:
            return dict.fromkeys((*LINK_FIGURES, "tensor_bytes"))
        latency = self._seconds(4, 50)
        nbytes = min(_FIRST_BYTES, most_bytes)
        while (seconds := self._seconds(nbytes, 5)) < _ENOUGH_SECONDS and nbytes < most_bytes:
            nbytes = min(nbytes * 4, most_bytes)
        sent = 2 * (size - 1) / size * nbytes
        return {
            "latency_seconds": latency,
            "bandwidth_bytes_per_second": sent / seconds,
            "processor_seconds_per_byte": self._processor_seconds(nbytes) / sent,
            "tensor_bytes": nbytes,
        }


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


def _alike(values: Iterable[Iterable[str]]) -> dict[str, str]:
    """For each value, the ranks that have it among theirs."""
    ranks: dict[str, list[int]] = {}
    for rank, its in enumerate(values):
        for value in its:
            ranks.setdefault(value, []).append(rank)
    return {value: name_ranks(members) for value, members in ranks.items()}


def _describe(ranks: list[dict[str, Any]]) -> list[str]:
    hosts, devices = (_alike([rank[key]] for rank in ranks) for key in ("host", "device"))
    versions = _alike([", ".join(map(" ".join, rank["versions"].items()))] for rank in ranks)
    lines = ["Hosts", *(f"  {host}: {who}" for host, who in hosts.items())]
    lines += ["Versions", *(f"  {who}: {text}" for text, who in versions.items())]
    if len(versions) > 1:
        lines.append("  These differ; install the same everywhere.")
    return [*lines, "Devices", *(f"  {who}: {text}" for text, who in devices.items())]


def _try(trials: Trials, most_bytes: int) -> dict[str, Any]:
    failures = _alike(runtime.engine().gather("check.wrong", tuple(trials.verify())))
    wrong = [f"{case} on {who}" for case, who in failures.items()]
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
    finally:
        runtime.shutdown()
    return 0 if report["ok"] and not unsaved else 1
