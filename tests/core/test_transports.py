import threading
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

from hvdp.core import calls, ops, runtime
from hvdp.core.collectives import Allreduce, Broadcast
from hvdp.errors import HorovodInternalError, PeerError
from hvdp.transport.gloo import GlooTransport
from hvdp.transport.reduction import Reduction
from hvdp.transport.signing import Signer
from tests.core import table
from tests.harness import ThreadJob, on_ranks, on_threads

JOBS = {
    "shm-2": (2, (), "shared memory"),
    "shm-3": (3, (), "shared memory"),
    "shm-4": (4, (), "shared memory"),
    "openmpi-2": (2, ("--mpi",), "MPI"),
    "openmpi-3": (3, ("--mpi",), "MPI"),
    "mpich-2": (2, ("--mpi",), "MPI"),
    "mpich-4": (4, ("--mpi",), "MPI"),
    "gloo-2": (2, ("--gloo",), "Gloo"),
    "gloo-3": (3, ("--gloo",), "Gloo"),
    "two-hosts-3": (3, ("-H", "localhost:2,127.0.0.1:1"), "shared memory + Gloo"),
}
QUICK, VERSIONED = pytest.mark.quick, pytest.mark.versioned
MARKS = {"shm-3": QUICK, "openmpi-2": QUICK, "mpich-2": QUICK, "two-hosts-3": VERSIONED}


@pytest.fixture(
    scope="module", params=[pytest.param(job, marks=MARKS.get(job, ())) for job in JOBS]
)
def job(request):
    size, flags, transport = JOBS[request.param]
    python = request.getfixturevalue("mpich_python") if "mpich" in request.param else None

    def run(function):
        return on_ranks(size, lambda: function(runtime.communicator()), flags=flags, python=python)

    run.transport, run.name = transport, request.param
    return run


def test_the_job_uses_its_transport(job):
    def describe(comm):
        vendor = ""
        if runtime.mpi_enabled():
            from mpi4py import MPI

            vendor = MPI.get_vendor()[0].replace(" ", "").lower()
        return comm.transport.name, vendor

    vendor = job.name.split("-")[0] if job.transport == "MPI" else ""
    assert set(job(describe)) == {(job.transport, vendor)}


@pytest.mark.parametrize("check", table.CHECKS, ids=lambda check: check.__name__)
def test_table(job, check):
    job(check)


class Opened:
    def __reduce__(self):
        return pytest.fail, ("An object without the job's signature was unpickled.",)


def test_objects_without_the_jobs_signature_are_not_unpickled(job):
    def with_a_stranger(comm):
        is_stranger, ours = comm.rank == 1, comm.transport.signer
        refused = partial(pytest.raises, HorovodInternalError, match="lacks this job's signature")
        if is_stranger:
            ours.dumps = Signer(b"another job's secret").dumps
        with nullcontext() if is_stranger else refused():
            calls.broadcast_object(Opened(), 1)
        with refused():
            calls.allgather_object(Opened() if is_stranger else None)
        vars(ours).pop("dumps", None)
        assert calls.allgather_object(comm.rank) == comm.ranks

    job(with_a_stranger)


def test_a_process_without_the_secret_cannot_take_a_ranks_place_on_the_network(monkeypatch):
    def secret_of(job):
        return b"guessed" if job.rank == 2 else b"known"

    monkeypatch.setattr(ThreadJob, "secret", property(secret_of))
    with pytest.raises(HorovodInternalError, match="lacks this job's signature"):
        on_threads(3, lambda engine: None, hosts=["a", "b", "c"])


def test_a_signature_holds_for_one_text_sender_and_scope():
    signed = b"text" + (signer := Signer(b"secret", "set/1")).signature(b"text", 2)
    assert signer.checked(signed, 2) == b"text"
    for check in (
        lambda: signer.checked(b"n" + signed[1:], 2),
        lambda: signer.checked(signed, 3),
        lambda: signer.checked(b"", 2),
        lambda: Signer(b"secret", "set/2").checked(signed, 2),
    ):
        with pytest.raises(HorovodInternalError, match="lacks this job's signature"):
            check()


def test_a_rank_that_leaves_fails_the_others_but_not_its_last_collective(job):
    def leave_early(comm):
        (out,) = table.run(comm, Allreduce(comm, [np.ones(500_000)], op=ops.Sum))
        assert (out == comm.size).all()
        if comm.rank != 1:
            for _ in range(2):
                with pytest.raises(PeerError, match=r"Rank \d has exited.*join\(\)"):
                    table.run(comm, Allreduce(comm, [np.ones(3)]))

    job(leave_early)


LARGE = 1 << 20
DIRECT = {
    "allgather": lambda link, a: link.allgather(a[:LARGE], a, [LARGE] * 3),
    "alltoall": lambda link, a: link.alltoall(a, a.copy(), [[LARGE] * 3] * 3),
    "reducescatter": lambda link, a: link.reducescatter(a, a[:LARGE], [LARGE] * 3, Reduction()),
}


@pytest.mark.parametrize("kind", DIRECT)
@pytest.mark.parametrize("end", ["timeout", "abort", "abort on a sender"])
def test_a_large_transfer_on_gloo_can_be_given_up_while_a_peer_is_frozen(kind, end):
    given_up = threading.Event()

    def time_out():
        raise TimeoutError("too slow")

    def rank_main(engine):
        link = GlooTransport(engine.job.rank, 3, engine.job, "direct")
        if link.rank == 0:
            if end != "abort on a sender":
                link.call_when_slow(time_out if end == "timeout" else lambda: None)
            if end != "timeout":
                threading.Timer(0.2, link.abort, ["too slow"]).start()
            with pytest.raises(TimeoutError if end == "timeout" else PeerError, match="too slow"):
                DIRECT[kind](link, np.zeros(3 * LARGE, "f"))
            given_up.set()
        assert given_up.wait(30)
        link.close()

    on_threads(3, rank_main)


def test_open_mpi_on_four_hosts_negotiates_in_pairs_and_adds_floats_itself():
    def check():
        comm, sums = runtime.communicator(), []
        real = comm.transport._sum
        comm.transport._sum = lambda array: sums.append(array.dtype.name) or real(array)
        for dtype in ("float32", "float16", "int32", "float64"):
            arrays = table.everyone(comm, 1_200_000 if "float" in dtype else 9000, dtype)
            (out,) = table.run(comm, Allreduce(comm, [arrays[comm.rank]], op=ops.Sum))
            table.same(out, sum(arrays))
        assert sums == ["float32", "float64"]
        table.replicas_are_equal_bit_for_bit(comm)
        table.joined_ranks_are_neutral(comm)
        return [level.transport.size for level in comm._levels]

    hosts = ",".join(f"127.0.0.{number}:1" for number in range(1, 5))
    assert on_ranks(4, check, flags=("--mpi", "-H", hosts)) == [[2, 2]] * 4


@pytest.mark.parametrize("flags", [(), ("--mpi",)], ids=["shm", "openmpi"])
def test_a_tensor_of_over_two_gibibytes(flags):
    def reduce_and_broadcast():
        comm = runtime.communicator()
        data = np.full((2 << 30) + 12, comm.rank + 1, np.uint8)
        data[-1] = 7
        table.run(comm, Broadcast(comm, [data], [data], 1))
        assert data[:-1].min() == data[:-1].max() == 2 and data[-1] == 7
        floats = data.view(np.float32)
        floats[:], floats[-1] = comm.rank + 1, 10 * comm.rank
        table.run(comm, Allreduce(comm, [floats], [floats], ops.Sum))
        return floats[:-1].min(), floats[:-1].max(), floats[-1]

    assert on_ranks(2, reduce_and_broadcast, flags=flags) == [(3, 3, 10)] * 2
