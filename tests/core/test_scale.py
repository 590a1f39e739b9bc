"""What a job costs as it grows, and negotiation over the tree between hosts."""

import collections
import functools
import gc
import math
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.core import calls, ops
from hvdp.core.collectives import Allreduce, Alltoall, Broadcast, Gather
from hvdp.core.engine import Engine
from hvdp.core.negotiation import merge
from hvdp.errors import MismatchError, PeerError
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.join import join
from hvdp.transport.base import SoloTransport, Transport
from hvdp.transport.tree import levels_between
from tests.core import table
from tests.core.rounds import Trainer
from tests.harness import ThreadJob, on_threads

SIZES, PER_HOST = (16, 64, 256, 1024), 8


def trainer_on(engine):
    return Trainer(engine, [TensorSpec("float64", (10,), "weight")])


class Costs(NamedTuple):
    """Of one rank. The first three are those of one steady bucket."""

    hops: int
    longest: int
    lines: int
    requests: int
    sockets: int


class Neighbours(SoloTransport):
    """Stands for shared memory with ranks that say what this one says."""

    def __init__(self, rank, size, segment):
        Transport.__init__(self, rank, size)
        self.brings = b""

    def exchange(self, message):
        self.brings = message or self.brings
        return [self.brings] * self.size

    def reducescatter(self, source, out, counts, reduction):
        out[...] = source[: len(out)]


def simulated(rank, size, patch):
    """Runs one real rank of a job, among peers that exist only as copies of what it sends."""
    from hvdp.transport.gloo import GlooTransport

    hops, lengths, seen = [], [], collections.Counter()

    def connect(self, address, timeout):
        peers = 0 if self.connects_on_use else self.size - 1
        seen.update(sockets=1 + peers, requests=1 + peers)  # it listens, and publishes where

    def gather(self, source, out):
        hops.append(self.size - 1)  # Gloo's all-gather is a ring
        lengths.append(int(source[:8].view("<i8")[0]) - len(self.signer.signature(b"")))
        out[...] = np.tile(source, self.size)

    def trace(frame, event, _):
        seen["lines"] += event == "line"
        return trace if "/hvdp/" in frame.f_code.co_filename else None

    job = ThreadJob(
        rank, [f"h{r // PER_HOST}" for r in range(size)], (threading.Condition(), {}, {}, {})
    )
    job.put = lambda *_: seen.update(["requests"])
    job.get = lambda key, _: seen.update(["requests"]) or (b"" if key[-1].isdigit() else b"\0")
    patch.setattr(GlooTransport, "_connect", connect)
    patch.setattr(GlooTransport, "_gather_equal", gather)
    # A copy carries this rank's signature, and not that of the peer which it stands for.
    patch.setattr("hvdp.transport.signing.hmac.compare_digest", lambda *_: True)
    patch.setattr(GlooTransport, "_run", lambda *_: None)
    patch.setattr(GlooTransport, "_allreduce", lambda *_: None)
    with closing(Engine(job)) as engine:
        trainer = trainer_on(engine)
        gc.collect()  # or the finalizers of other tests' objects would count as lines
        for step in range(3):
            hops.clear(), lengths.clear()
            sys.settrace(trace if step == 2 else None)
            try:
                trainer.step([np.ones(10)], 3)
            finally:
                sys.settrace(None)
            assert trainer.outcome.transfer.total == 3 * (1 if rank % PER_HOST else size)
    longest = max(lengths, default=0)
    return Costs(sum(hops), longest, seen["lines"], seen["requests"], seen["sockets"])


@functools.cache
def costs(size):
    """Of the first rank, of another host's first rank, and of a rank that is neither."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hvdp.transport.connect.SharedMemoryTransport", Neighbours)
        patch.setattr("hvdp.transport.connect.Segment", lambda *_: mock.Mock())
        return [simulated(rank, size, patch) for rank in (0, size - PER_HOST, size - 1)]


@pytest.mark.parametrize("size", SIZES)
def test_a_steady_bucket_takes_one_hop_and_equal_work_for_each_doubling_of_the_hosts(size):
    doublings = math.log2(size // PER_HOST)
    assert [each.hops for each in costs(size)] == [doublings, doublings, 0]
    for found, least, next_size in zip(costs(size), costs(16), costs(64), strict=True):
        assert found.longest <= least.longest + 2 < 128  # the sum of the counts has more digits
        per_hop = (next_size.lines - least.lines) / 2
        assert found.lines == least.lines + per_hop * (doublings - 1) and per_hop < least.lines / 10


@pytest.mark.parametrize("size", SIZES)
def test_start_up_takes_a_linear_number_of_requests_and_few_sockets(size):
    (first, leader, other), hosts = costs(size), size // PER_HOST
    assert (
        first.requests + (hosts - 1) * leader.requests + (size - hosts) * other.requests < 14 * size
    )
    assert other.sockets == 1 and first.sockets <= 9 + 2 * math.log2(hosts)


def open_sockets():
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.readlink(f"/proc/self/fd/{name}").startswith("socket:")
    return count


def test_a_large_gloo_group_opens_only_the_connections_that_it_uses():
    size, before = 16, open_sockets()
    barrier = threading.Barrier(size)

    def rank_main(engine):
        comm = engine.communicators[0]
        table.run(comm, Broadcast(comm, [np.ones(10)], None, 0))
        assert (table.run(comm, Allreduce(comm, [np.ones(9000)], op=ops.Sum))[0] == size).all()
        ranks = np.full((size, 20_000), comm.rank, "f")  # enough to go around by send and recv
        comm.transport.allgather(ranks[comm.rank], ranks.ravel(), [20_000] * size)
        assert (np.arange(size) == ranks.T).all()
        barrier.wait()
        sockets = 0 if comm.rank else open_sockets() - before
        barrier.wait()
        return sockets

    # Each rank listens, and has a ring and a broadcast's tree; half of them have 8 hosts' mesh
    # and three pairs too. A mesh of all would take 16 more for each rank.
    assert (
        0 < on_threads(size, rank_main, hosts=[f"h{r // 2}" for r in range(size)])[0] <= 12 * size
    )


class Link(SoloTransport):
    """An all-gather between threads."""

    def __init__(self, rank, boxes):
        self.rank, self.size, self._boxes = rank, len(boxes), boxes

    def exchange(self, message):
        for box in self._boxes:
            box[self.rank].put(message)
        return [sent.get(timeout=60) for sent in self._boxes[self.rank]]


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([b"a", b"b", b"c"]), st.integers(0, 3)), min_size=2, max_size=14
    )
)
def test_any_number_of_hosts_learn_who_sent_what_in_one_order(sent):

    size, boxes = len(sent), {}

    def link(me, *hosts):
        new = [[queue.SimpleQueue() for _ in hosts] for _ in hosts]
        return Link(hosts.index(me), boxes.setdefault(hosts, new))

    def host_main(me):
        pair, spans = functools.partial(link, me), [1 << host for host in range(size)]
        levels = levels_between(pair(*range(size)), spans, pair)
        assert sum(level.transport.size - 1 + level.hands_down for level in levels) <= (
            math.log2(size) + 2
        )
        message, count = sent[me]
        merged = merge(levels, size, message, [count] if count else [])
        return [(message, ranks, sum(sums)) for message, (ranks, sums) in merged.items()]

    ranks, sums = collections.Counter(), collections.Counter()
    for host, (message, count) in enumerate(sent):
        ranks[message] += 1 << host
        sums[message] += count
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(host_main, range(size))
    assert sorted(first) == sorted((message, ranks[message], sums[message]) for message in ranks)
    assert all(each == first for each in others)


# Hosts of unequal sizes whose ranks are not neighbours; enough for Gloo to connect on first use.
UNEVEN = list("abcdeaabec")


@pytest.mark.parametrize("hosts", [UNEVEN, list("abcde")], ids=["hierarchical", "flat"])
def test_collectives_and_their_errors_hold_over_a_tree(hosts):
    def rank_main(engine):
        comm, size = engine.communicators[0], len(hosts)
        values = [bytes([rank % 4]) * 300 * (rank % 4) for rank in range(size)]
        assert engine.gather("long", values[comm.rank]) == values
        (out, _) = table.run(comm, Alltoall(comm, np.arange(size) + size * comm.rank))
        assert out.tolist() == list(range(comm.rank, size * size, size))
        table.disagreements_fail_one_collective_on_all_ranks(comm)
        table.joined_ranks_are_neutral(comm)
        subset = engine.communicators.get(engine.add_set(range(1, size)))
        assert not subset or subset.gather("x", comm.rank) == {r: r for r in range(1, size)}

    on_threads(len(hosts), rank_main, hosts=hosts)


def test_counts_add_up_exactly_whoever_is_late_or_takes_a_bucket_back_or_has_joined():
    size = len(UNEVEN)
    counts = [0.1 * rank for rank in range(size)]

    def rank_main(engine):
        trainer, ones = trainer_on(engine), [np.ones(10)]
        comm, delays = trainer.comm, random.Random(trainer.comm.rank)
        if comm.rank in (2, 5):
            early = trainer.open([99 * ones[0]], 1000 + comm.rank).opening
        calls.run(comm, Gather(), "barrier", None)
        if comm.rank in (2, 5):
            comm.cancel(early)
            comm.wait(early)
            assert early.cancelled and {0, 1, 9} < set(early.absent)
        calls.run(comm, Gather(), "barrier", None)
        for _ in range(4):
            # Ranks that are not there yet take part in cycles all the same, for this request.
            other = calls.start(comm, Gather(), "other", None) if comm.rank % 3 else None
            time.sleep(delays.uniform(0, 0.02))
            trainer.open(ones, counts[comm.rank])
            calls.wait(other or calls.start(comm, Gather(), "other", None))
            trainer.finish()
            assert trainer.outcome.transfer.total == math.fsum(counts)
        with pytest.raises(MismatchError, match="none from rank 7"):
            trainer.step(ones, None if comm.rank == 7 else 3)
        if comm.rank != 4:
            assert np.allclose(trainer.step(ones, 2)[0], 0.5)
        join(engine)

    on_threads(size, rank_main, hosts=UNEVEN)


@pytest.mark.parametrize("leaver", [3, 4, 6], ids=["alone on its host", "folded in", "no leader"])
def test_a_rank_that_leaves_a_tree_fails_the_others_but_not_its_last_collective(leaver):
    def rank_main(engine):
        comm = engine.communicators[0]
        (out,) = table.run(comm, Allreduce(comm, [np.ones(3)], op=ops.Sum))
        assert (out == comm.size).all()
        if comm.rank != leaver:
            with pytest.raises(PeerError, match=f"Rank {leaver} has exited"):
                table.run(comm, Allreduce(comm, [np.ones(3)]))

    on_threads(len(UNEVEN), rank_main, hosts=UNEVEN)
