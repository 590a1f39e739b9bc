"""Runs functions, and the transports' table, on ranks that have GPUs, pretended or real."""

import contextlib
import types
from unittest import mock

import numpy as np

from hvdp.core import calls, runtime
from hvdp.core.arrays import GPU
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.transport.cuda import driver_device, gpu_count
from hvdp.transport.device import DeviceArray
from tests.core import table
from tests.gpu import cards, stand_in, streams
from tests.harness import on_ranks


def on_pretend_gpus(folder, size, function, *args, torch=True, one_card=False):
    def pretend():
        cards.pretend(torch, one_card)
        streams.counts.clear()
        runtime.init(process_sets="dynamic")
        result = function(*args)
        runtime.shutdown()
        assert not streams.faults, "\n".join(streams.faults)
        assert not stand_in.communicators, "a communicator was left open"
        return result

    # These ranks serve further tests, and so must outlive an abort.
    env = {cards.STAND_IN: str(folder), "HVDP_SURVIVE_NCCL_ABORT": "1"}
    return on_ranks(size, pretend, env=env, init=False)


def on_real_gpus(size, function, *args, torch=True):
    def run():
        cards.share_if_too_few(size)
        runtime.init(process_sets="dynamic")
        return function(*args)

    shared = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return on_ranks(size, run, env=shared, init=False, timeout=75)


def torch_gpu():
    from hvdp.torch.device import claim_local

    gpu = claim_local(runtime.engine().gpu)
    assert gpu is not None, "these tests need PyTorch's CUDA build"
    return gpu


def driver_gpu():
    return runtime.engine().gpu.claim(driver_device(runtime.local_rank() % gpu_count()))


def transport_name(comm=None):
    return (comm or runtime.communicator()).transport.children[GPU].name


def put(device, array):
    with device.side():
        copy = device.empty(array.shape, array.dtype)
        copy[...] = array
    return copy


def get(value):
    return np.asarray(value) if isinstance(value, DeviceArray) else value


class _Mirror:
    """The table's requests and calls, on device copies of its host arrays."""

    def __init__(self, device):
        self.device = device

    def _same_shape(self, kind, comm, arrays, outs, *args, **options):
        copies = [put(self.device, array) for array in arrays]
        fresh = [put(self.device, np.ones_like(array)) for array in arrays] if not outs else None
        request = kind(comm, copies, fresh or copies, *args, **options)
        request.mirrored = list(zip(arrays, copies, strict=True))
        return request

    def Allreduce(self, comm, arrays, outs=None, *args, **options):
        kind = Allreduce
        return self._same_shape(kind, comm, arrays, outs, *args, **options)

    def Broadcast(self, comm, arrays, outs, root):
        return self._same_shape(Broadcast, comm, arrays, outs, root)

    def Allgather(self, arrays):
        return Allgather([put(self.device, array) for array in arrays])

    def Alltoall(self, comm, array, splits):
        return Alltoall(comm, put(self.device, array), splits)

    def Reducescatter(self, comm, arrays, op):
        return Reducescatter(comm, [put(self.device, a) for a in arrays], op)

    def wait(self, request):
        results = calls.wait(request)
        request.stream.wait()
        for array, copy in getattr(request, "mirrored", ()):
            array[...] = get(copy)
        return list(map(get, results))

    def run(self, *arguments):
        return self.wait(calls.start(*arguments))


@contextlib.contextmanager
def table_on(device):
    mirror = _Mirror(runtime.engine().gpu.claim(device))
    kinds = ("Allreduce", "Broadcast", "Allgather", "Alltoall", "Reducescatter")
    replaced = {kind: getattr(mirror, kind) for kind in kinds}
    replaced["calls"] = types.SimpleNamespace(start=calls.start, wait=mirror.wait, run=mirror.run)
    with mock.patch.multiple(table, **replaced):
        yield


DEVICE_CHECKS = [check for check in table.CHECKS if check is not table.long_messages]
QUICK_CHECKS = [
    check
    for check in DEVICE_CHECKS
    if check not in (table.allreduce_of_every_dtype_and_op, table.broadcast_from_each_root)
]
