"""Over Gloo, buckets take turns on two threads while the next are negotiated."""

import itertools
import random
import threading
import time
from unittest import mock

import numpy as np
import pytest

from hvdp.compression.hooks import CastHook
from hvdp.core import calls, runtime
from hvdp.core.collectives import Allreduce
from hvdp.errors import MismatchError, PeerError
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.buffers import ArrayBuffers
from hvdp.gradients.functional import ReducerOptions, VariableKey
from hvdp.gradients.hook import CommHook
from hvdp.gradients.join import join
from hvdp.gradients.reducer import Bucket, GradientReducer
from hvdp.transport.connect import connect
from tests.harness import ThreadJob, on_ranks, on_threads

BUCKETS, LENGTH = 5, 3001


@pytest.fixture(autouse=True)
def over_gloo(monkeypatch):
    monkeypatch.setattr(ThreadJob, "backend", "gloo")


class Watched(CommHook):
    reentrant = True

    def __init__(self, before):
        self._before = before

    def reduce(self, transport, specs, *arguments):
        self._before(BUCKETS - 1 - int(specs[0].name))
        super().reduce(transport, specs, *arguments)


def reducer_on(engine, hook=None):
    reducer = GradientReducer("model", hook=hook)
    reducer.set_specs(
        [TensorSpec("float32", (LENGTH,), str(n)) for n in range(BUCKETS)], groups=BUCKETS
    )
    return reducer, reducer.bind(engine)


def start(reducer, comm, number):
    layout, values = reducer.buckets[number], np.full(LENGTH, 6 * (comm.rank + number), "f")
    bucket = Bucket(reducer, layout, ArrayBuffers(layout.specs, [values]))
    reducer.start(comm, bucket)
    return bucket


@pytest.mark.parametrize("joined", [0, 1])
def test_a_bucket_is_negotiated_and_begun_while_the_one_before_is_under_way(joined):
    def rank_main(engine):
        began = [threading.Event() for _ in range(BUCKETS)]

        def hold_until_the_next_begins(number):
            began[number].set()
            assert began[min(number + 1, BUCKETS - 1)].wait(30)

        reducer, comm = reducer_on(engine, Watched(hold_until_the_next_begins))
        if joined and comm.rank:
            return join(engine)
        buckets = []
        for number in range(BUCKETS):
            buckets.append(start(reducer, comm, number))
            assert began[number].wait(30)
        results = [calls.wait(bucket)[0][-1] for bucket in buckets]
        assert results == ([0, 3, 6, 9, 12] if joined else [3, 9, 15, 21, 27])
        return join(engine)

    on_threads(2, rank_main)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_and_timing_with_other_collectives_joins_and_early_leavers(seed):
    size, joins = 2 + seed % 3, seed % 2

    def rank_main(engine):
        reducer, comm = reducer_on(engine, CastHook("float16") if seed > 2 else None)
        chance = random.Random(seed * 10 + comm.rank)
        for step in range(4 + joins * comm.rank):
            active = [rank for rank in range(size) if step < 4 + joins * rank]
            order, requests = chance.sample(range(BUCKETS + 1), BUCKETS + 1), {}
            for number in order:
                time.sleep(chance.choice([0, 0, 0.001, 0.01]))
                if number < BUCKETS:
                    requests[number] = start(reducer, comm, number)
                else:
                    other = calls.start(comm, Allreduce(comm, [np.ones(LENGTH)]), "allreduce", "x")
            for number, bucket in requests.items():
                expected = sum(6 * (rank + number) for rank in active) / size
                assert (calls.wait(bucket)[0] == expected).all()
            np.testing.assert_allclose(calls.wait(other)[0], len(active) / size)
            reducer.commit()
        return join(engine) if joins else size - 1

    assert on_threads(size, rank_main) == [size - 1] * size
    assert not [thread for thread in threading.enumerate() if "pool-" in thread.name]


def test_a_mismatch_in_the_pool_leaves_the_job_usable():
    def rank_main(engine):
        reducer, comm = reducer_on(engine)
        reducer.steps = comm.rank
        with pytest.raises(MismatchError, match="step counts have parted"):
            calls.wait(start(reducer, comm, 0))
        reducer.steps = 0
        return calls.wait(start(reducer, comm, 0))[0][0]

    assert on_threads(2, rank_main) == [3, 3]


def test_an_error_on_one_ranks_pool_reaches_every_rank():
    def rank_main(engine):
        def fail(number):
            if (engine.job.rank, number) == (1, 1):
                raise MemoryError("no room")

        reducer, comm = reducer_on(engine, Watched(fail))
        with pytest.raises(PeerError, match=r"Rank 1 was interrupted .* MemoryError\('no room'\)"):
            for bucket in [start(reducer, comm, number) for number in range(BUCKETS)]:
                calls.wait(bucket)

    on_threads(3, rank_main)


def test_a_rank_that_cannot_connect_its_pool_does_not_hold_up_the_others(monkeypatch):
    def connect_or_fail(job, ranks, key):
        if job.rank == 1 and "pool-" in key:
            raise OSError("Too many open files")
        return connect(job, ranks, key)

    def rank_main(engine):
        reducer, comm = reducer_on(engine)
        with pytest.raises((OSError, PeerError), match="Too many open files"):
            calls.wait(start(reducer, comm, 0))

    monkeypatch.setattr("hvdp.core.engine.connect", connect_or_fail)
    on_threads(3, rank_main, timeout=20)


def test_a_pass_that_is_interrupted_while_it_waits_leaves_nothing_to_the_next():
    def run():
        options = ReducerOptions("interrupted", CommHook)
        store = options.store([TensorSpec("float32", (2,), "w")], [VariableKey()])
        comm = runtime.communicator()
        with mock.patch.object(comm, "block", wraps=comm.block) as block:
            block.side_effect = itertools.chain([TimeoutError], itertools.repeat(mock.DEFAULT))
            with pytest.raises(TimeoutError):
                store.run([np.full(2, 1, "f")])
        calls.barrier()
        return store.run([np.full(2, 7, "f")])[0][0].tolist()

    assert on_ranks(2, run) == [[7, 7]] * 2
