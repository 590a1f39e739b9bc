"""What `hvdp check` tries on a device: every collective, against NumPy, and then the clock."""

import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import numpy as np

from hvdp.core import calls, devices, ops, runtime
from hvdp.core.arrays import GPU, Array, dtype_named
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.communicator import Communicator
from hvdp.core.request import Request
from hvdp.core.settings import has_spare_core
from hvdp.transport.base import Flat
from hvdp.transport.device import Device

LINK_FIGURES = ("latency_seconds", "bandwidth_bytes_per_second", "processor_seconds_per_byte")
_DTYPES = ("float32", "float16", "bfloat16", "int64")
_ROWS = (5, 40_001)  # inside a negotiation message, and by the transport's own collectives
_CONTRIBUTORS = 8  # to each element, so that even bfloat16 holds sums and products exactly
_ENOUGH_SECONDS = 0.25
_FIRST_BYTES = 1 << 20
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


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
