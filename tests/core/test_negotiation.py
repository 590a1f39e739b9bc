"""Random programs on ranks that are threads."""

import random
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.core import calls, ops
from hvdp.core.collectives import Allgather, Allreduce, Broadcast
from hvdp.core.settings import Settings
from hvdp.errors import HorovodInternalError, PeerError
from hvdp.gradients.buckets import TensorSpec, plan_buckets
from tests.core.rounds import Trainer
from tests.core.table import data, same
from tests.harness import on_threads

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def start_and_judge(comm, kind, count, seed):
    """A started request and its right answer."""
    arrays = [data(rank, count, "float32", seed) for rank in comm.ranks]
    mine = arrays[comm.rank]
    request, expected = {
        "sum": lambda: (Allreduce(comm, [mine], op=ops.Sum), sum(arrays)),
        "gather": lambda: (Allgather([mine]), np.concatenate(arrays)),
        "broadcast": lambda: (Broadcast(comm, [mine], None, comm.ranks[-1]), arrays[-1]),
    }[kind]()
    return calls.start(comm, request, "x", str(seed)), expected


@seeded
@given(
    size=st.integers(1, 5),
    threads=st.integers(1, 3),
    capacity=st.sampled_from([0, 3, 1024]),
    seed=st.integers(0, 2**32),
    program=st.lists(
        st.tuples(
            st.sampled_from(["sum", "gather", "broadcast"]),
            st.sampled_from([0, 5, 20_000]),
            st.integers(0, 2),
        ),
        max_size=20,
    ),
)
def test_any_order_from_any_thread_in_any_set(size, threads, capacity, seed, program):
    def rank_main(engine):
        subsets = [ranks for ranks in ([0, 1], range(1, size)) if size > 2]
        sets = [0, *map(engine.add_set, subsets)]
        shuffler = random.Random(seed + engine.job.rank)
        failures = []

        def work(share):
            try:
                started = []
                for number, (kind, count, which) in share:
                    if comm := engine.communicators.get(sets[which % len(sets)]):
                        started.append(start_and_judge(comm, kind, count, number))
                    time.sleep(shuffler.choice([0, 0, 0.001]))
                for request, expected in reversed(started):
                    same(calls.wait(request)[0], expected)
            except BaseException as error:
                failures.append(error)

        for _ in range(2):  # the second time from the cache
            mine = shuffler.sample(list(enumerate(program)), len(program))
            workers = [
                threading.Thread(target=work, args=(mine[n::threads],)) for n in range(threads)
            ]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        assert not failures
        engine.join()
        assert not any(
            comm.snapshot().pending or comm._negotiator.table
            for comm in engine.communicators.values()
        )

    on_threads(size, rank_main, Settings(cache_capacity=capacity))


@seeded
@given(epochs=st.lists(st.lists(st.integers(0, 4), min_size=4, max_size=4), min_size=1, max_size=3))
def test_joins_after_any_numbers_of_batches(epochs):
    def rank_main(engine):
        comm, lasts = engine.communicators[0], []
        for batches in epochs:
            for batch in range(batches[comm.rank]):
                ones = np.ones(1 + 9000 * (batch % 2))
                (out,) = calls.run(comm, Allreduce(comm, [ones]), "allreduce", None)
                same(out, ones * sum(count > batch for count in batches) / 4)
            lasts.append(engine.join())
            assert batches[lasts[-1]] == max(batches)
        return tuple(lasts)

    assert len(set(on_threads(4, rank_main))) == 1


@seeded
@given(
    sizes=st.lists(st.integers(0, 50), max_size=30),
    limit=st.integers(0, 300),
    groups=st.none() | st.integers(1, 5),
    shuffler=st.randoms(),
)
def test_buckets_hold_each_slot_once_and_keep_to_their_size(sizes, limit, groups, shuffler):
    specs = [TensorSpec("float32", (size,), str(index)) for index, size in enumerate(sizes)]
    order = shuffler.sample(range(len(specs)), shuffler.randint(0, len(specs)))
    buckets = plan_buckets(specs, order, limit, groups)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(specs)))
    if groups is None:
        assert [index for bucket in buckets for index in bucket][: len(order)] == order
        for bucket in buckets[:-1]:
            assert len(bucket) == 1 or sum(specs[index].nbytes for index in bucket) <= limit


def test_a_few_biases_travel_with_the_next_weight():
    specs = [TensorSpec("float32", (size,), "") for size in (1, 1, 100, 1, 100, 10, 100)]
    assert plan_buckets(specs, range(7), 200, least_bytes=12) == [[0, 1, 2], [3, 4], [5], [6]]


@pytest.mark.quick
@pytest.mark.parametrize("size", [2, 8, 64])
def test_steady_negotiation_is_one_small_exchange_for_all_buckets_whatever_the_size(size):
    def rank_main(engine):
        trainer = Trainer(engine, [TensorSpec("float32", (10,), f"{n}.weight") for n in range(400)])
        comm, sent = trainer.comm, []
        real = comm.transport.exchange
        comm.transport.exchange = lambda message: sent.append(len(message)) or real(message)
        for _ in range(3):
            sent.clear()
            results = trainer.step([np.full(10, comm.rank, "f")] * 400)
            same(results[399], np.full(10, (size - 1) / 2, "f"))
        return len(trainer.reducer.plan.buckets), len(sent), max(sent)

    for buckets, exchanges, longest in on_threads(size, rank_main, Settings(bucket_bytes=8000)):
        assert (buckets, exchanges) == (2, 1) and longest < 100


def test_a_repeated_blocking_call_skips_the_table_unless_a_rank_comes_another_way():
    def rank_main(engine):
        comm, applied, skipped = engine.communicators[0], [], []
        real = comm._negotiator.apply
        comm._negotiator.apply = lambda merged: applied.append(1) or real(merged)
        for way in ("first", "blocking", "background", "other shape", "blocking", "joined"):
            mine = way if comm.rank == 1 else "blocking"
            if mine == "joined":
                break
            applied.clear()
            request = Allreduce(comm, [np.full(2 + (mine == "other shape"), comm.rank)], op=ops.Sum)
            calls.start(comm, request, "allreduce", None, wake=mine == "background")
            while mine == "background" and not request.done:
                time.sleep(0.001)
            comm.block(request)
            skipped.append(not applied)
            if way == "other shape":
                assert "rank 1 sent (3,)" in str(request.error)
            else:
                same(request.result[0], np.full(2, 2 if way == "joined" else 3))
        engine.join()
        return skipped[:5]

    assert on_threads(3, rank_main) == [[False, True, False, False, True]] * 3


def test_requests_that_are_ready_together_are_fused():
    def rank_main(engine):
        comm, reductions = engine.communicators[0], []
        real = comm.transport._allreduce
        comm.transport._allreduce = lambda *args: reductions.append(1) or real(*args)
        requests = [Allreduce(comm, [np.ones(5000, "f")]) for _ in range(20)]
        for request in requests:
            calls.start(comm, request, "allreduce", None, wake=False)
        assert all((calls.wait(request)[0] == 1).all() for request in requests)
        return len(reductions)

    assert on_threads(2, rank_main) == [1, 1]


def test_an_interrupted_rank_fails_its_peers_instead_of_hanging_them():
    def interrupt(*_):
        raise KeyboardInterrupt

    def rank_main(engine):
        comm = engine.communicators[0]
        if comm.rank == 1:
            comm.transport._allreduce = interrupt
        with pytest.raises(KeyboardInterrupt if comm.rank == 1 else PeerError):
            calls.run(comm, Allreduce(comm, [np.ones(50_000)]), "allreduce", None)
        with pytest.raises(HorovodInternalError, match="Rank 1 was interrupted"):
            engine.join()

    on_threads(3, rank_main)


def test_a_rank_that_left_because_of_another_passes_the_cause_on():
    def rank_main(engine):
        if engine.job.rank == 0:
            return engine.fail("Rank 1 was interrupted.")
        with pytest.raises(PeerError, match="Rank 1 was interrupted"):
            engine.gather("anything", 1)

    on_threads(3, rank_main)
