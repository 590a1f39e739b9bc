"""The backend on GPU tensors. Gloo on host tensors is the judge."""

import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from hvdp.torch import compat
from tests.backend import calls
from tests.backend.support import Net, in_group, sgd
from tests.backend.test_collectives import compare
from tests.compression.support import CODECS
from tests.gpu import ranks, streams
from tests.gpu.conftest import gpus, pretending, real  # noqa: F401
from tests.gpu.test_torch import HOST_TRAFFIC, late, place

pytestmark = pytest.mark.xdist_group("gpu")


@in_group
def every_collective():
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    for call in calls.ON_TENSORS:
        # Older versions of Gloo lack this one. Another test compares the host's result with Gloo's.
        judge = world if call is calls.all_to_all else gloo
        for how in ("blocking", "work", "future"):
            compare(call, world, judge, how=how, strided=how == "work", device=place())
    compare(calls.BITWISE[2], world, gloo, dtype=torch.int32, device=place())
    pairs = [dist.new_group([0, 2], backend=name) for name in ("hvdp", "gloo")]
    if hvd.rank() != 1:
        compare(calls.reduce_scatter_single, *pairs, device=place())

    tensor = late(torch.full((300_000,), 1.0 + hvd.rank()))
    before = streams.counts[HOST_TRAFFIC]
    dist.all_reduce(tensor)
    staged = streams.counts[HOST_TRAFFIC] - before
    assert (tensor.cpu() == 6).all()
    return ranks.transport_name(), staged


@in_group
def compressed():
    """DDP's own code cannot run on the pretend GPU, so its buckets are handed over by hand."""
    for compression in (hvd.Compression.bf16, *CODECS.values()):
        results = []
        for where in (place(), torch.device("cpu")):
            net = Net().to(where)
            model = mock.Mock(DDP, module=net, process_group=dist.group.WORLD)
            model.configure_mock(_orig_mod=model, parameters_to_ignore=(), static_graph=False)
            model.find_unused_parameters = False
            hook = hvd.register_comm_hook(model, sgd(net.parameters()), compression)
            params = list(net.parameters())
            torch.manual_seed(hvd.rank())
            buffer = torch.randn(sum(param.numel() for param in params)).to(where)
            bucket = SimpleNamespace(
                buffer=lambda: buffer,  # noqa: B023
                parameters=params.copy,
                index=int,
                is_last=lambda: True,
            )
            with mock.patch.object(compat, "current_task", int):
                results.append(hook.reduce(bucket).wait().cpu())
        torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@in_group
def habits_from_nccl():
    def fresh():
        return late(torch.full((6,), 1.0 + hvd.rank()))

    def wait_for_the_device():
        for stream in list(streams.streams.values()):
            stream.synchronize()
        if place().type == "cuda":
            torch.cuda.synchronize(place())

    for _ in range(2):  # the first call connects
        time.sleep(0.1 * hvd.rank())
        work = dist.all_reduce(tensor := fresh(), async_op=True)
        wait_for_the_device()
        assert work.is_completed() and (tensor.cpu() == 6).all()

    # A call sees the result of an earlier one that nobody has waited for.
    dist.all_reduce(tensor := fresh(), async_op=True)
    dist.reduce_scatter(part := fresh()[:2], list(tensor.chunk(3)), async_op=True).wait()
    assert (part.cpu() == 18).all()

    work, behind = dist.all_reduce(tensor, async_op=True), fresh()
    last = ranks.torch_gpu().record()
    dist.barrier()
    assert last.query() and work.is_completed() and behind.cpu()[0] == 1 + hvd.rank()

    # Calls on the host keep no order with those on the GPU.
    on_host = torch.ones(1)
    starts = [partial(dist.all_reduce, each, async_op=True) for each in (on_host, tensor)]
    works = [start() for start in starts[:: 1 if hvd.rank() else -1]]
    assert all(work.wait() for work in works)
    assert on_host == 3 and (tensor.cpu() == 54).all()

    with pytest.raises(MismatchError, match="shape"):  # since nobody may ever wait for it
        dist.all_reduce(fresh()[hvd.rank() :], async_op=True)
    with pytest.raises(ValueError, match="torch's own NCCL"):
        dist.isend(tensor, (hvd.rank() + 1) % 3)


def test_no_habit_from_nccl_reads_unreduced_values(gpus):  # noqa: F811
    gpus(3, habits_from_nccl)


@in_group
def polling():
    dist.all_reduce(tensor := late(torch.ones(2)))
    tensor.cpu()
    with streams.paused():
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=20))
    assert work.wait(timedelta(seconds=30)) and work.is_completed()
    assert (tensor.cpu() == 9).all()


def test_polling_and_a_waits_timeout_cover_the_gpu_without_blocking(pretending):  # noqa: F811
    pretending(3, polling)


def test_the_comm_hook_takes_buckets_on_the_gpu(gpus):  # noqa: F811
    gpus(3, compressed)


def test_every_collective_stays_on_the_gpu(gpus):  # noqa: F811
    for name, staged in gpus(3, every_collective):
        assert (name, staged) == ("NCCL", 0)
