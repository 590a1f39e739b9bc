"""The transports' table and NCCL's failures, through the real bindings and the stand-in."""

import os
import threading
import time
from unittest import mock

import numpy as np
import pytest

from hvdp.adapter import capabilities
from hvdp.core import calls, devices, ops, runtime
from hvdp.core.collectives import Allreduce
from hvdp.errors import HorovodInternalError, MismatchError, PeerError
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.buffers import ArrayBuffers
from hvdp.gradients.join import join
from hvdp.gradients.reducer import Bucket, GradientReducer
from hvdp.transport import nccl_communicator
from hvdp.transport.base import SoloTransport
from hvdp.transport.nccl import NcclTransport
from hvdp.transport.reduction import Reduction
from hvdp.transport.staged import StagedTransport
from tests.core import table
from tests.gpu import ranks, stand_in, streams
from tests.gpu.ranks import get, put, torch_gpu

THROUGH_THE_HOST = "shared memory, through the host"


def start_sum(values, name=None, comm=None):
    comm, array = comm or runtime.communicator(), put(torch_gpu(), np.asarray(values))
    return calls.start(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", name)


def summed(*arguments):
    return get(calls.wait(start_sum(*arguments))[0]).tolist()


def until(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.parametrize("check", ranks.DEVICE_CHECKS, ids=lambda check: check.__name__)
def test_table(gpus, check):
    def run():
        with ranks.table_on(torch_gpu()):
            check(runtime.communicator())
        return ranks.transport_name()

    assert gpus(3, run) == ["NCCL" if gpus.count >= 3 else THROUGH_THE_HOST] * 3


def test_table_on_the_drivers_memory_and_stream(gpus):
    def run():
        with ranks.table_on(ranks.driver_gpu()):
            for check in ranks.QUICK_CHECKS:
                check(runtime.communicator())
        return ranks.transport_name()

    assert gpus(3, run) == ["NCCL" if gpus.count >= 3 else THROUGH_THE_HOST] * 3


def test_the_drivers_memory_is_reused_and_its_lack_explained(pretending):
    def run():
        gpu, dtype = ranks.driver_gpu(), np.dtype("float32")
        first, second = gpu.empty((1000,), dtype), gpu.empty((1000,), dtype)
        address, piece = first.pointer, first[10:20]
        del first
        assert gpu.empty((1000,), dtype).pointer not in (address, second.pointer)
        del piece
        assert gpu.empty((1001,), dtype).pointer == address
        with pytest.raises(HorovodInternalError, match=r"out of memory.*ALLOW_GROWTH"):
            gpu.empty((1 << 30,), dtype)

    pretending(3, run)


def test_nccl_itself_serves_a_communicator_of_one(gpus):
    """All of NCCL that a machine with a single GPU can try."""

    def run():
        gpu, errors, values = torch_gpu(), [], np.arange(6, dtype="float32")
        source, outs = put(gpu, values), [put(gpu, -values) for _ in range(3)]
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        transport = NcclTransport(SoloTransport(), gpu, errors.append)
        with gpu.side():
            transport.open()
            transport.allreduce([source], outs[:1], Reduction(postscale=2.0))
            transport.reducescatter(source, outs[1], [6], Reduction(prescale=3.0))
            transport.allgather(source, outs[2], [6])
            transport.broadcast(source, 0)
            transport.finish(None)
        for out, factor in zip(outs, (2, 3, 1), strict=True):
            table.same(get(out), values * factor)
        transport.close()
        transport.check()
        return errors

    assert gpus(3, run) == [[]] * 3


def test_a_single_rank_keeps_its_arrays_on_the_gpu(pretending):
    def run():
        gpu, values = torch_gpu(), np.arange(6, dtype="float32")
        source, outs = put(gpu, values), [put(gpu, -values) for _ in range(4)]
        transport = StagedTransport(SoloTransport(), gpu)
        with gpu.side(), mock.patch.object(gpu, "download", side_effect=AssertionError):
            transport.allreduce([source], outs[:1], Reduction(prescale=8.0, divisor=4))
            transport.reducescatter(source, outs[1], [6], Reduction(postscale=3.0))
            transport.allgather(source, outs[2], [6])
            transport.alltoall(source, outs[3], [[6]])
            transport.broadcast_all(outs, 0)
        for out, factor in zip(outs, (2, 3, 1, 1), strict=True):
            table.same(get(out), values * factor)

    pretending(3, run)


def test_reductions_equal_the_hosts_for_random_dtypes_ops_and_scales(gpus):
    dtypes = [*table.DTYPES, "uint32", "uint64", "float8_e5m2"]

    def run():
        comm, rng = runtime.communicator(), np.random.default_rng(5)
        for seed in range(40):
            kinds = [np.dtype(dtypes[at]) for at in rng.integers(len(dtypes), size=3)]
            op = int(rng.choice([ops.Sum, ops.Average, ops.Product, ops.Min, ops.Max]))
            if op in (ops.Min, ops.Max):
                kinds = [kind for kind in kinds if kind.kind != "c"] or [np.dtype("int8")]
            how = (op, *rng.choice([1.0, 1.0, 0.5, 2.0], 2))
            arrays = [table.data(comm.rank, rng.integers(9), kind, seed) for kind in kinds]
            expected = table.run(comm, Allreduce(comm, arrays, None, *how))
            with ranks.table_on(torch_gpu()):
                actual = table.run(comm, table.Allreduce(comm, arrays, None, *how))
            for ours, hosts in zip(actual, expected, strict=True):
                tolerance = 1e-2 if hosts.itemsize == 2 and hosts.dtype.kind not in "iu" else 1e-6
                assert ours.dtype == hosts.dtype
                np.testing.assert_allclose(ours.astype(complex), hosts.astype(complex), tolerance)

    gpus(3, run)


def test_adasum_and_sparse_gradients_give_the_hosts_results(gpus):
    def run():
        comm, gpu = runtime.communicator(), torch_gpu()
        mine = np.random.default_rng(comm.rank).standard_normal(50)
        expected = table.run(comm, Allreduce(comm, [mine], op=ops.Adasum))[0]
        with ranks.table_on(gpu):
            table.same(table.run(comm, table.Allreduce(comm, [mine], op=ops.Adasum))[0], expected)
        reducer = GradientReducer("tables", op=ops.Sum)
        reducer.set_specs(
            [TensorSpec("float64", (3, 2), name, None, "gpu") for name in "ab"], [0, 1]
        )
        reducer.bind()
        row = Sparse(np.array([[comm.rank]]), np.full((1, 2), comm.rank + 1.0))
        dense = put(gpu, np.full((3, 2), 10.0)) if comm.rank == 0 else None
        (layout,) = reducer.buckets
        buffers = ArrayBuffers(layout.specs, [row, row if dense is None else dense], gpu)
        bucket = Bucket(reducer, layout, buffers)
        reducer.start(comm, bucket)
        gathered, mixed = calls.wait(bucket)
        return gathered.indices.tolist(), gathered.values[:, 0].tolist(), get(mixed)[:, 0].tolist()

    assert gpus(3, run) == [([[0], [1], [2]], [1, 2, 3], [10, 12, 13])] * 3


def test_overlapping_sets_reach_all_gpus_in_one_order(gpus):
    def run():
        engine = runtime.engine()
        sets = [0, *(engine.add_set(members) for members in ([0, 1], [1, 2], [0, 2], [1]))]
        communicators = [
            engine.communicators[set_id] for set_id in sets if set_id in engine.communicators
        ]
        work = [(comm, number) for comm in communicators for number in range(8)]
        order = np.random.default_rng(engine.job.rank).permutation(len(work))
        started = [(n, start_sum([n], str(n), comm)) for comm, n in map(work.__getitem__, order)]
        results = [calls.wait(request)[0] for _, request in started]
        for (number, request), result in zip(started, results, strict=True):
            assert get(result) == [number * request.comm.size]

    gpus(3, run)


def _share_a_gpu():
    streams.uuid = bytes(16) if runtime.rank() else streams.uuid
    return mock.patch.dict(os.environ)


OBSTACLES = {
    "ranks 1-2 share one GPU": _share_a_gpu,
    "on rank 1 HVDP_NO_NCCL is set": lambda: mock.patch.dict(
        os.environ, HVDP_NO_NCCL=str(int(runtime.rank() == 1))
    ),
    "on ranks 0-2 nccl4py is not installed": lambda: mock.patch.dict(
        "sys.modules", {"nccl.bindings.nccl": None}
    ),
    "on ranks 0-2 NCCL 2.12.1 is too old": lambda: mock.patch.object(stand_in, "version", 21201),
    "versions differ (2.27.7 on ranks 0-1; 2.28.0 on rank 2)": lambda: mock.patch.object(
        stand_in, "version", 22800 if runtime.rank() == 2 else 22707
    ),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_without_nccl_all_ranks_go_through_the_host_and_one_says_why(pretending, cause, capsys):
    checks = ranks.QUICK_CHECKS if "share" in cause else [table.subsets_run_beside_the_world]

    def run():
        with OBSTACLES[cause]():
            gpu = torch_gpu()
            with mock.patch.object(gpu, "uuid", streams.uuid.hex()), ranks.table_on(gpu):
                for check in checks:
                    check(runtime.communicator())
        return ranks.transport_name()

    assert pretending(3, run) == [THROUGH_THE_HOST] * 3
    output = capsys.readouterr().out
    assert output.count(cause) == 1, output


def test_a_rank_that_joins_before_it_has_a_gpu_is_served_through_the_host(pretending, capsys):
    def run():
        results = [summed([1.0, 2.0]), summed([3.0])] if runtime.rank() else []
        join()
        return results, summed([1]), ranks.transport_name()

    later = ([3], "NCCL")
    assert pretending(3, run) == [([], *later), *[([[2, 4], [6]], *later)] * 2]
    assert capsys.readouterr().out.count("rank 0 joined before using a GPU") == 1


def test_a_host_tensor_does_not_match_a_gpu_tensor(pretending):
    def run():
        comm = runtime.communicator()
        with pytest.raises(MismatchError, match=r"device .*rank 0 sent cpu; ranks 1-2 sent gpu"):
            if comm.rank:
                summed([1.0], "x")
            else:
                calls.run(comm, Allreduce(comm, [np.ones(1)], op=ops.Sum), "sum", "x")
        return summed([1.0], "x")

    assert pretending(3, run) == [[3]] * 3


def test_an_asynchronous_error_aborts_every_communicator_and_is_raised(pretending):
    def run():
        summed([1.0])
        (communicator,) = stand_in.communicators.values()
        released = threading.Event()
        streams.streams[torch_gpu().stream].put(released.wait)
        with mock.patch.object(nccl_communicator, "GRACE_SECONDS", 0.2):
            comm, array = runtime.communicator(), torch_gpu().empty((2,), np.dtype("float32"))
            calls.run(comm, Allreduce(comm, [array], [array]), "sum", None)
            calls.barrier()
            if comm.rank == 1:
                communicator.error = stand_in.REMOTE_ERROR
            released.set()
            with pytest.raises(PeerError, match=r"NCCL failed on pretend:0.*network error"):
                devices.synchronize(comm.gpu, [comm])
        until(lambda: comm.failure)
        with pytest.raises(PeerError, match="Rank 1 was interrupted"):
            calls.barrier()
        return communicator.aborted

    assert pretending(3, run) == [True] * 3


def test_a_failure_to_connect_names_the_remedies(pretending):
    def run():
        torch_gpu()
        streams.uuid = bytes(16)  # which only NCCL gets to see
        with pytest.raises(HorovodInternalError, match=r"InvalidUsage.*NCCL_DEBUG.*HVDP_NO_NCCL"):
            comm, array = runtime.communicator(), put(torch_gpu(), np.ones(1))
            calls.run(comm, Allreduce(comm, [array], [array]), "sum", None)

    pretending(3, run)


def test_a_rank_that_leaves_first_finishes_its_queued_work(pretending):
    def run():
        comm = runtime.communicator()
        (result,) = calls.wait(start_sum([comm.rank]))
        if comm.rank == 1:
            runtime.shutdown()
        else:
            until(lambda: comm.failure)
            devices.synchronize(comm.gpu, [comm])
            runtime.shutdown()
        return get(result).tolist(), streams.counts["ncclCommAbort"]

    assert pretending(3, run) == [([3], 0)] * 3


def test_work_that_stays_on_the_gpu_is_reported(pretending):
    def run():
        summed([1.0])
        gpu, comm, reported = torch_gpu(), runtime.communicator(), threading.Event()
        notice = mock.Mock(side_effect=lambda _: reported.set())
        with mock.patch.multiple(nccl_communicator, _STALL_SECONDS=0.05, notice=notice):
            array = put(gpu, np.ones(1))
            streams.streams[gpu.stream].put(reported.wait)
            calls.run(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", None)
            assert get(array) == [3]
        return [call.args[0] for call in notice.call_args_list]

    for (text,) in pretending(3, run):
        assert "has been on pretend:0" in text


def test_on_one_host_nccl_is_kept_to_the_loopback_interface(pretending):
    def run():
        with mock.patch.dict(os.environ):
            os.environ.pop("NCCL_SOCKET_IFNAME", None)
            summed([1])
            return os.environ["NCCL_SOCKET_IFNAME"]

    assert pretending(3, run) == ["lo"] * 3


def test_nccl_built_gives_the_version_or_zero(pretending):
    assert pretending(3, capabilities.nccl_built) == [22707] * 3
    with mock.patch.dict("sys.modules", {"nccl.bindings.nccl": None}):
        assert capabilities.nccl_built() == 0
