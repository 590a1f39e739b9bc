"""Over Gloo, buckets take turns on two threads, while other collectives go on."""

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
from hvdp.gradients.functional import ReducerOptions, VariableKey
from hvdp.gradients.hook import CommHook
from hvdp.gradients.join import join
from hvdp.transport.connect import connect
from tests.core.rounds import Trainer
from tests.harness import ThreadJob, on_ranks, on_threads

BUCKETS, LENGTH = 5, 3001


@pytest.fixture(autouse=True)
def over_gloo(monkeypatch):
    monkeypatch.setattr(ThreadJob, "backend", "gloo")


SPECS = [TensorSpec("float32", (LENGTH,), str(n)) for n in range(BUCKETS)][::-1]


class Watched(CommHook):
    is_elementwise = True

    def __init__(self, before):
        self._before = before

    def reduce(self, bucket):
        self._before(int(bucket.specs[0].name))
        super().reduce(bucket)


def gradients(rank):
    return [np.full(LENGTH, 12 * (rank + int(spec.name)), "f") for spec in SPECS]


def trainer_on(engine, hook=None):
    """After one step, from which the ranks have their buckets. Bucket n has the spec named n."""
    trainer = Trainer(engine, SPECS, BUCKETS, hook=hook)
    trainer.step(gradients(0))
    return trainer


def firsts(results):
    return [results[index][0] for index in sorted(results, reverse=True)]


@pytest.mark.parametrize("joined", [0, 1])
def test_a_bucket_begins_while_the_one_before_is_under_way(joined):
    def rank_main(engine):
        began = [threading.Event() for _ in range(BUCKETS)]

        def hold_until_the_next_begins(number):
            began[number].set()
            assert began[min(number + 1, BUCKETS - 1)].wait(30)

        trainer = trainer_on(engine, Watched(hold_until_the_next_begins))
        if joined and trainer.comm.rank:
            return join(engine)
        began = [threading.Event() for _ in range(BUCKETS)]
        opened = trainer.open(gradients(trainer.comm.rank), early=True)
        for number in range(BUCKETS):
            opened.release(number)
            assert began[number].wait(30)
        assert firsts(trainer.finish()) == [12 * n + 6 * (not joined) for n in range(BUCKETS)]
        return join(engine)

    on_threads(2, rank_main)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_and_timing_with_other_collectives_failures_and_joins(seed):
    size, joins = 2 + seed % 3, seed % 2

    def rank_main(engine):
        trainer = trainer_on(engine, CastHook("float16") if seed > 2 else None)
        comm, chance = trainer.comm, random.Random(seed * 10 + trainer.comm.rank)
        for step in range(4 + joins * comm.rank):
            active = [rank for rank in range(size) if step < 4 + joins * rank]
            opened = trainer.open(gradients(comm.rank), early=chance.random() < 0.7)
            for number in chance.sample(range(BUCKETS + 1), BUCKETS + 1):
                time.sleep(chance.choice([0, 0, 0.001, 0.01]))
                if number == BUCKETS:
                    other = calls.start(comm, Allreduce(comm, [np.ones(LENGTH)]), "allreduce", "x")
                elif opened.is_running and chance.random() < 0.8:
                    opened.release(number)
            if chance.random() < 0.3:
                opened.abandon()
            while (results := trainer.finish()) is None:
                trainer.open(gradients(comm.rank))
            expected = [12 * (np.mean(active) + number) for number in range(BUCKETS)]
            np.testing.assert_allclose(firsts(results), expected, 2e-3 if seed > 2 else 1e-6)
            np.testing.assert_allclose(calls.wait(other)[0], len(active) / size)
        return join(engine) if joins else size - 1

    assert on_threads(size, rank_main) == [size - 1] * size
    assert not [thread for thread in threading.enumerate() if "sender-" in thread.name]


def test_a_mismatch_leaves_the_job_usable():
    def rank_main(engine):
        trainer = trainer_on(engine)
        trainer.reducer.steps = rank = trainer.comm.rank
        trainer.open(gradients(rank), early=True).release(0)
        with pytest.raises(MismatchError, match="step counts have parted"):
            trainer.finish()
        trainer.reducer.steps = 0
        return firsts(trainer.step(gradients(rank)))[0]

    assert on_threads(2, rank_main) == [6, 6]


def test_an_error_on_one_ranks_sender_reaches_every_rank():
    def rank_main(engine):
        def fail(number):
            if (engine.job.rank, number) == (1, 1):
                raise MemoryError("no room")

        with pytest.raises(PeerError, match=r"Rank 1 was interrupted .* MemoryError\('no room'\)"):
            trainer_on(engine, Watched(fail))

    on_threads(3, rank_main)


def test_a_rank_that_cannot_connect_its_senders_does_not_hold_up_the_others(monkeypatch):
    def connect_or_fail(job, ranks, key):
        if job.rank == 1 and "sender-" in key:
            raise OSError("Too many open files")
        return connect(job, ranks, key)

    def rank_main(engine):
        with pytest.raises((OSError, PeerError), match="Too many open files"):
            trainer_on(engine)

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
