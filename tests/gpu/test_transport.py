"""The transports' table and NCCL's failures, through the real bindings and the stand-in."""

import contextlib
import functools
import os
import re
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest

from hvdp.adapter import capabilities
from hvdp.core import calls, devices, ops, runtime
from hvdp.core.collectives import Allreduce
from hvdp.errors import HorovodInternalError, MismatchError, PeerError
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.join import join
from hvdp.transport import nccl_communicator
from hvdp.transport.base import SoloTransport
from hvdp.transport.reduction import Reduction
from hvdp.transport.staged import StagedTransport
from tests.core import table
from tests.core.rounds import Trainer
from tests.core.test_timeline import rows
from tests.gpu import ranks, stand_in, streams
from tests.gpu.ranks import get, put, torch_gpu

pytestmark = pytest.mark.xdist_group("gpu")

THROUGH_THE_HOST = "shared memory, through the host"


def start_sum(values, name=None, comm=None):
    comm, array = comm or runtime.communicator(), put(torch_gpu(), np.asarray(values))
    return calls.start(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", name)


def summed(*arguments):
    return get(calls.wait(start_sum(*arguments))[0]).tolist()


def until(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.quick
@pytest.mark.parametrize("check", ranks.DEVICE_CHECKS, ids=lambda check: check.__name__)
def test_table(gpus, check):
    def run():
        with ranks.table_on(torch_gpu()):
            check(runtime.communicator())
        return ranks.transport_name()

    assert gpus(3, run) == ["NCCL"] * 3


def test_table_on_the_drivers_memory_and_stream(gpus):
    def run():
        with ranks.table_on(ranks.driver_gpu()):
            for check in ranks.QUICK_CHECKS:
                check(runtime.communicator())
        return ranks.transport_name()

    assert gpus(3, run) == ["NCCL"] * 3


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
        specs = [TensorSpec("float64", (3, 2), name, None, "gpu") for name in "ab"]
        row = Sparse(np.array([[comm.rank]]), np.full((1, 2), comm.rank + 1.0))
        dense = put(gpu, np.full((3, 2), 10.0)) if comm.rank == 0 else None
        gradients = [row, row if dense is None else dense]
        results = Trainer(None, specs, op=ops.Sum).step(gradients, device=gpu)
        gathered, mixed = results[0], results[1]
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
    'on rank 2 nccl4py 0.3.1 does not fit this hvdp (pip install "nccl4py==0.7.*")': lambda: (
        mock.patch("importlib.metadata.version", lambda _: f"0.{[7, 7, 3][runtime.rank()]}.1")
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


def test_ranks_share_a_gpu_through_nccl_if_each_claims_a_host_of_its_own(pretending):
    def run():
        gpu = torch_gpu()
        with mock.patch.object(gpu, "uuid", streams.uuid.hex()):
            return summed([1.0]), ranks.transport_name(), gpu.uuid

    results = pretending(3, run, one_card=True)
    assert results == [([3], "NCCL", results[0][2])] * 3


@pytest.mark.parametrize(
    ("version", "asked", "blocking"),
    [(22105, "0", True), (22602, "0", True), (22703, "0", False), (22703, "1", True)],
)
def test_one_thread_uses_two_communicators_in_every_version(pretending, version, asked, blocking):
    def run():
        engine, gpu = runtime.engine(), torch_gpu()
        pair = engine.communicators.get(engine.add_set([0, 1]))
        with (
            mock.patch.object(stand_in, "version", version),
            mock.patch.dict("os.environ", HVDP_NCCL_BLOCKING=asked),
        ):
            for comm in filter(None, [engine.communicators[0], pair] * 2):
                array = put(gpu, np.ones(1))
                calls.run(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", None)
                assert get(array) == [comm.size]
        return {each.blocking for each in stand_in.communicators.values()}

    assert pretending(3, run) == [{blocking}] * 3


def test_adasum_warns_once_of_the_rate_in_horovods_scripts(pretending, capsys):
    def run(on_gpu):
        comm = runtime.communicator()
        with ranks.table_on(torch_gpu()) if on_gpu else contextlib.nullcontext():
            for _ in range(2):
                table.run(comm, table.Allreduce(comm, [np.ones(3)], op=ops.Adasum))

    for on_gpu in (False, True):
        pretending(3, run, on_gpu)
        assert capsys.readouterr().out.count("learning rate by hvd.local_size()") == on_gpu


@pytest.mark.parametrize("is_same_stream", [True, False])
def test_inputs_are_let_go_once_their_own_stream_waits_for_the_results(pretending, is_same_stream):
    def run():
        summed([1.0])
        gpu, comm = torch_gpu(), runtime.communicator()
        source, out = put(gpu, np.ones(2)), put(gpu, np.zeros(2))
        memory = weakref.ref(source.owner)
        other = streams.default if is_same_stream else streams.Stream()
        with streams.paused():
            request = Allreduce(comm, [source], [out], ops.Sum)
            calls.run(comm, request, "sum", None)
            with mock.patch.object(streams.thread, "stream", other):
                request.stream.wait()
            del request, source
            is_kept = memory() is not None
        until(lambda: memory() is None)
        return is_kept, get(out).tolist()

    assert pretending(3, run) == [(not is_same_stream, [3, 3])] * 3


def test_lent_inputs_are_let_go_once_the_host_has_waited(pretending):
    def run():
        gpu, comm = ranks.driver_gpu(), runtime.communicator()
        for _ in range(3):
            source, out = put(gpu, np.ones(2)), put(gpu, np.zeros(2))
            memory = weakref.ref(source.owner)
            calls.run(comm, Allreduce(comm, [source], [out], ops.Sum), "sum", None)
            del source
            devices.synchronize(comm.gpu, [comm])
            assert memory() is None

    pretending(3, run)


def test_a_graph_is_captured_while_a_collective_is_still_queued(pretending):
    def run():
        summed([1.0])
        comm, result = runtime.communicator(), put(torch_gpu(), np.ones(1))
        with streams.paused():
            calls.run(comm, Allreduce(comm, [result], [result], ops.Sum), "sum", None)
            with streams.capturing():
                before = streams.counts["event queries"]
                until(lambda: comm.failure or streams.counts["event queries"] > before + 1)
        calls.barrier()
        return get(result).tolist()

    assert pretending(3, run) == [[3]] * 3


@pytest.mark.gpu
def test_a_real_graph_is_captured_while_a_collective_is_still_queued(real):
    def run():
        import torch

        summed([1.0])
        with torch.cuda.device(torch_gpu().where):
            ones, graph = torch.zeros(2, device="cuda").add_(1), torch.cuda.CUDAGraph()
            comm, array = runtime.communicator(), put(torch_gpu(), np.ones(1))
            torch.cuda._sleep(1_000_000_000)  # half a second or more
            calls.run(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", None)
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()  # `torch.cuda.graph` would first wait for the GPU
                ones.add_(1)
                time.sleep(0.1)
                graph.capture_end()
            graph.replay()
            assert ones.tolist() == [2, 2]
        calls.barrier()
        return get(array).tolist()

    if real.func is ranks.on_pretend_gpus:
        pytest.skip("a rehearsal has no NVIDIA GPU to capture a graph on")
    assert real(3, run) == [[3]] * 3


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


def test_a_rank_that_leaves_early_tells_the_others_before_it_waits_for_nccl(gpus):
    def run():
        summed([1.0])
        calls.barrier()
        if runtime.rank() != 1:
            with pytest.raises(PeerError, match="Rank 1 has exited"):
                summed([1.0])
        with mock.patch.object(nccl_communicator, "notice", side_effect=AssertionError):
            runtime.shutdown()

    gpus(3, run)


def test_a_goodbye_that_comes_during_a_collective_releases_nccl_after_it(pretending):
    def run():
        summed([1.0])
        comm, array = runtime.communicator(), put(torch_gpu(), np.ones(1))
        request = Allreduce(comm, [array], [array], ops.Sum)
        launch = request.run
        if comm.rank != 1:
            request.run = lambda *args: (launch(*args), until(lambda: comm._last_cycle))[0]
        calls.run(comm, request, "sum", None)
        if comm.rank == 1:
            runtime.shutdown()
        until(lambda: not stand_in.communicators)
        return get(array).tolist()

    assert pretending(3, run) == [[3]] * 3


def test_a_call_that_fails_is_raised_before_the_peers_have_aborted(pretending):
    def run():
        summed([1.0])
        calls.barrier()
        comm, array = runtime.communicator(), put(torch_gpu(), np.ones(1))
        broken = mock.patch.object(stand_in, "ncclGroupEnd", return_value=stand_in.REMOTE_ERROR)
        with (
            broken if comm.rank == 1 else contextlib.nullcontext(),
            mock.patch.object(nccl_communicator, "GRACE_SECONDS", 0.2),
            pytest.raises(HorovodInternalError, match=r"NCCL failed on pretend:0.*network error"),
        ):
            calls.run(comm, Allreduce(comm, [array], [array]), "sum", None)
            devices.synchronize(comm.gpu, [comm])

    pretending(3, run)


def test_shutdown_returns_although_a_peer_never_releases_nccl(pretending, tmp_path):
    def run():
        summed([1.0])
        rank, (communicator,) = runtime.rank(), stand_in.communicators.values()
        destroy, went_on = communicator.ncclCommDestroy, tmp_path / "went on"
        if rank == 1:
            communicator.ncclCommDestroy = lambda: until(went_on.exists) or destroy()
        calls.barrier()
        if rank == 0:
            with mock.patch.multiple(
                nccl_communicator, GRACE_SECONDS=0.1, notice=mock.DEFAULT
            ) as m:
                runtime.shutdown()
            went_on.touch()
            until(lambda: not stand_in.communicators)
            return m["notice"].call_args.args[0]

    assert "NCCL has not released pretend:0" in pretending(3, run)[0]


def test_work_that_keeps_finishing_is_not_aborted_at_shutdown(pretending):
    """The clock is the test's own: each collective takes 6 of the 10 seconds of grace."""

    def run():
        summed([1.0])
        comm, gpu, now = runtime.communicator(), torch_gpu(), [time.monotonic()]
        watched = comm.transport.children["gpu"]
        arrays = [put(gpu, np.ones(1)) for _ in range(4)]

        def take_time(left):
            until(lambda: watched.lost or (comm.failure and len(watched._queued) == left))
            polls = streams.counts["ncclCommGetAsyncError"]
            until(lambda: watched.lost or streams.counts["ncclCommGetAsyncError"] > polls)
            now[0] += 6

        with mock.patch.object(nccl_communicator, "monotonic", lambda: now[0]):
            for at, array in enumerate(arrays):
                streams.streams[gpu.stream].put(functools.partial(take_time, len(arrays) - at))
                calls.run(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", None)
            runtime.shutdown()
        return watched.lost, [get(array).item() for array in arrays]

    assert pretending(3, run) == [(None, [3] * 4)] * 3


@pytest.mark.parametrize("claim", [torch_gpu, ranks.driver_gpu])
def test_work_that_stays_on_the_gpu_is_reported_and_then_ended(pretending, claim, tmp_path):
    def run():
        gpu, comm = claim(), runtime.communicator()

        def reduce():
            array = put(gpu, np.ones(1))
            calls.run(comm, Allreduce(comm, [array], [array], ops.Sum), "sum", None)
            devices.synchronize(comm.gpu, [comm])

        with mock.patch.dict(os.environ, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="100"):
            reduce()
        calls.barrier()
        queued = comm.transport.children["gpu"]._queued
        until(lambda: not queued)  # or the first call would count as progress
        (communicator,), late = stand_in.communicators.values(), [0]

        def stuck(steps):
            until(lambda: queued)  # the time counts from then
            late[0] += 31
            until(lambda: notice.called)
            (tmp_path / f"{comm.rank} has reported").touch()
            until(lambda: len(os.listdir(tmp_path)) == 3)
            late[0] += 70
            until(lambda: communicator.aborted)

        communicator._run, notice = stuck, mock.Mock()
        clock = {"monotonic": lambda: time.monotonic() + late[0], "notice": notice}
        with (
            mock.patch.multiple(nccl_communicator, GRACE_SECONDS=0.2, **clock),
            pytest.raises(PeerError, match="has not finished in 100 s"),
        ):
            reduce()
        return [call.args[0] for call in notice.call_args_list]

    for (text,) in pretending(3, run):
        assert re.search(r"has been on \w+:0 \(Stand-in\) for 30 s", text)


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


@pytest.mark.parametrize(("no_nccl", "route"), [("0", "NCCL"), ("1", "SHARED_MEMORY")])
def test_a_timeline_names_nccl_only_where_it_was_used(pretending, tmp_path, no_nccl, route):
    path = tmp_path / "timeline.json"

    def run():
        runtime.shutdown()
        with mock.patch.dict(os.environ, HOROVOD_TIMELINE=str(path), HVDP_NO_NCCL=no_nccl):
            runtime.init()
            comm, gpu = runtime.communicator(), ranks.driver_gpu()
            for name in ("Sum", "Adasum"):
                array = put(gpu, np.ones(5, "float32"))
                request = Allreduce(comm, [array], [array], getattr(ops, name))
                calls.run(comm, request, "allreduce", name)
            calls.barrier()

    pretending(3, run, torch=False)
    _, found = rows(path)
    assert f"{route}_ALLREDUCE" in [event.get("name") for event in found["allreduce.Sum"]]
    assert "SHARED_MEMORY_ADASUM" in [event.get("name") for event in found["allreduce.Adasum"]]
