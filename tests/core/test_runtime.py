"""init(), the basics and process sets, on real ranks."""

import os
import sys

import numpy as np
import pytest

from hvdp.adapter import basics as hvd
from hvdp.core import calls, runtime
from hvdp.core.collectives import Allreduce
from hvdp.gradients.join import join
from tests.harness import horovodrun, on_ranks, run_command

pytestmark = pytest.mark.xdist_group("torch")


def total(process_set=hvd.global_process_set, value=None):
    comm = runtime.communicator(process_set)
    request = Allreduce(comm, [np.array(hvd.rank() if value is None else value)], op=hvd.Sum)
    return calls.run(comm, request, "allreduce", None)[0].item()


def test_without_a_launcher_it_is_rank_0_of_1():
    probes = (hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size)
    for _ in range(2):
        hvd.shutdown()
        assert not hvd.is_initialized()
        for probe in (*probes, hvd.mpi_threads_supported):
            with pytest.raises(ValueError, match=r"init\(\)"):
                probe()
        with pytest.raises(hvd.HorovodInternalError):
            calls.barrier()
        hvd.init()
        hvd.init()
        assert [probe() for probe in probes] == [0, 1] * 3
        assert hvd.is_initialized() and hvd.is_homogeneous()
        assert (total(value=5), join(), calls.allgather_object("a")) == (5, 0, ["a"])
    hvd.shutdown()


def test_the_core_loads_no_framework_and_starts_no_mpi():
    script = (
        "import sys, horovod, horovod.common.util as util, hvdp.adapter.basics as hvd;"
        "hvd.init(); assert util.mpi_built() and util.gloo_built() and not util.ddl_built();"
        "import hvdp.compression; heavy = {'torch', 'tensorflow', 'jax', 'keras', 'mpi4py.MPI'};"
        "print(list(heavy & set(sys.modules)))"
    )
    result = run_command([sys.executable, "-c", script])
    assert result.stdout == "[]\n", result.stderr


@pytest.mark.versioned
def test_ml_dtypes_is_imported_only_once_a_rank_meets_such_a_dtype():
    """Rank 1 has joined, so it meets bfloat16 only as a name in rank 0's request."""
    script = """
import sys, numpy as np, hvdp.compression, hvdp.diagnostics.check
from hvdp.core import calls, runtime
from hvdp.core.collectives import Allreduce
from hvdp.gradients.join import join
runtime.init()
comm = runtime.communicator()
calls.run(comm, Allreduce(comm, [np.ones(50_000, "float16")]), "allreduce", "half")
assert "ml_dtypes" not in sys.modules
if comm.rank == 0:
    ones, _ = hvdp.compression.Compression.bf16.compress(np.ones(50_000))
    (mean,) = calls.run(comm, Allreduce(comm, [ones]), "allreduce", "brain")
    assert mean.dtype.name == "bfloat16" and (mean == 0.5).all()
join()
assert "ml_dtypes" in sys.modules
"""
    result = run_command(horovodrun("-np", 2, sys.executable, "-c", script))
    assert result.returncode == 0, result.stderr


def test_ranks_on_unequal_hosts():
    def run():
        place = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
        return *place, hvd.is_homogeneous(), hvd.mpi_enabled(), hvd.gloo_enabled()

    assert on_ranks(3, run, flags=("-H", "localhost:2,127.0.0.1:1")) == [
        (*place, False, False, True) for place in ((0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2))
    ]


@pytest.mark.parametrize("flags", [(), ("--mpi",)], ids=["shm", "mpi"])
def test_init_after_shutdown_with_a_list_of_ranks_and_without_leaks(flags):
    def run():
        me = hvd.rank()
        hvd.shutdown()
        if me != 1:
            hvd.init([0, 2])
            assert (hvd.rank(), hvd.size(), total(value=me)) == (me // 2, 2, 2)
            hvd.shutdown()
        held = []
        for _ in range(12):
            hvd.init()
            assert total() == 3
            hvd.shutdown()
            held.append(len(os.listdir("/proc/self/fd")))
        assert min(held[-3:]) <= held[2]

    on_ranks(3, run, flags=flags)


def test_static_process_sets():
    def run():
        even, odd = hvd.ProcessSet({2, 0}), hvd.ProcessSet([1])
        assert (even.size(), even.rank(), even.process_set_id) == (None, None, None)
        assert hvd.global_process_set.included() is None
        hvd.init(process_sets=[even, odd])
        assert str(even) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
        assert hvd.global_process_set.ranks == [0, 1, 2] and even.size() == 2
        mine, other = (even, odd) if even.included() else (odd, even)
        for call in (other.rank, lambda: total(other)):
            with pytest.raises(ValueError, match="is not in"):
                call()
        with pytest.raises(ValueError, match="dynamic"):
            hvd.add_process_set([0, 1])
        for _ in range(hvd.rank() % 2):
            total(mine)
        result = mine.rank(), total(mine), total()
        hvd.shutdown()
        assert even.process_set_id is None
        for bad in ([[0], [0]], [[0, 1, 2]], [[0, 0]], [[3]], [[]], [[result[0]]]):
            with pytest.raises(ValueError, match="process set"):
                hvd.init(process_sets=list(map(hvd.ProcessSet, bad)))
            assert not hvd.is_initialized()
        return result

    assert on_ranks(3, run, init=False) == [(0, 2, 3), (0, 1, 3), (1, 2, 3)]


def test_dynamic_process_sets():
    def run():
        hvd.init(process_sets="Dynamic")
        first, second = hvd.add_process_set([0, 1]), hvd.add_process_set(hvd.ProcessSet([1, 2]))
        with pytest.raises(ValueError, match="exists already"):
            hvd.add_process_set([1, 0])
        assert hvd.remove_process_set(first) and first.process_set_id is None
        assert not hvd.remove_process_set(first)
        assert not hvd.remove_process_set(hvd.global_process_set)
        third = hvd.add_process_set([0, 2])
        assert (second.process_set_id, third.process_set_id) == (2, 1)
        return [total(each) for each in (second, third) if each.included()]

    assert on_ranks(3, run, init=False) == [[2], [3], [3, 2]]


def test_communicators_as_the_world_and_as_process_sets():
    def run():
        from mpi4py import MPI

        me = MPI.COMM_WORLD.rank
        piece = MPI.COMM_WORLD.Split(me % 2, me)
        half = hvd.ProcessSet(piece)
        with pytest.raises(NotImplementedError):
            hvd.init(process_sets=[half])
        hvd.init(MPI.COMM_WORLD, [half])
        assert hvd.mpi_enabled() and hvd.mpi_threads_supported() and not hvd.gloo_enabled()
        result = half.ranks, total(half), MPI.COMM_WORLD.allreduce(me)
        hvd.shutdown()
        hvd.init(piece)
        return *result, hvd.rank(), total(value=me)

    assert on_ranks(3, run, flags=("--mpi",), init=False) == [
        ([0, 2], 2, 3, 0, 2),
        ([1], 1, 3, 0, 1),
        ([0, 2], 2, 3, 1, 2),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"comm": "all"}, "list of ranks"), ({"process_sets": "static"}, "dynamic")],
)
def test_bad_arguments_to_init(arguments, words):
    with pytest.raises(ValueError, match=words):
        hvd.init(**arguments)


def test_bad_or_unequal_settings_are_named(monkeypatch):
    def run():
        from unittest import mock

        rank = os.environ["HOROVOD_RANK"]
        with (
            mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD=rank),
            pytest.raises(ValueError, match=r"THRESHOLD must be the same.*rank 1 sent 1"),
        ):
            hvd.init()

    on_ranks(3, run, init=False)
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "64MB")
    with pytest.raises(ValueError, match="HOROVOD_FUSION_THRESHOLD='64MB' is not a number"):
        hvd.init()
