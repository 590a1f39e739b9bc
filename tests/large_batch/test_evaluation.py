"""Sharding and weighted metrics, without a framework."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp.adapter.evaluation import _shard, average_metrics
from hvdp.core import runtime
from tests.adapters.support import ranks
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("adapters")


class Indexed:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert 0 <= index < self.count
        return index


KINDS = [int, np.int64, range, np.arange, Indexed, lambda n: [*range(n)], lambda n: iter(range(n))]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(KINDS), st.integers(0, 40), st.integers(1, 9))
def test_shards_are_disjoint_complete_and_even(kind, count, size):
    shards = [list(_shard(kind(count), rank, size)) for rank in range(size)]
    assert sorted(sample for shard in shards for sample in shard) == list(range(count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    equal = [list(_shard(kind(count), rank, size, equal=True)) for rank in range(size)]
    assert equal == [shard[: count // size] for shard in shards]


def test_a_stream_is_sharded_on_every_pass_and_suits_a_data_loader():
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(7))

    loader = DataLoader(_shard(Stream(), 1, 2), 2)
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == [[[1, 3], [5]]] * 2
    assert [batch.tolist() for batch in DataLoader(_shard(Stream(), 0, 2, True), 9)] == [[0, 2, 4]]


def test_columns_stay_aligned():
    x = np.arange(10).reshape(5, 2)
    np.testing.assert_equal(_shard((x, list("abcde")), 1, 2), ([[2, 3], [6, 7]], ["b", "d"]))
    np.testing.assert_equal(_shard({"x": x}, 2, 3), {"x": [[4, 5]]})
    np.testing.assert_equal(_shard((x, list("abcde")), 0, 3, True), ([[0, 1]], ["a"]))


@pytest.mark.parametrize("data", [-1, 2.5, None, "a.txt", {1, 2}, ("a", "b"), ([1], [1, 2])])
def test_what_cannot_be_sharded(data):
    with pytest.raises(ValueError, match="shard takes"):
        _shard(data, 0, 2)


def test_metrics_are_averaged_by_weight():
    def run():
        rank = runtime.rank()
        metrics = [
            {"loss": 1.0, "recall": np.array([0, 1]), "extra": 7},
            {"recall": [1, 1], "loss": np.float32(5)},
            {"loss": math.nan, "unseen": 1},
        ]
        means = average_metrics(metrics[rank], [3, 1, 0][rank])
        with pytest.raises(ValueError, match="on rank 1, the metric 'loss' must be a number"):
            average_metrics({"loss": [0, None, 0][rank]})
        with pytest.raises(ValueError, match="on rank 2, the weight"):
            average_metrics(1.0, 1 - rank)
        with pytest.raises(ValueError, match=r"'recall'.*shape \(2,\)"):
            average_metrics({"recall": [0] * (rank + 1)})
        return means, average_metrics(rank)

    expected = {"loss": 2.0, "recall": [0.25, 1], "extra": 7.0, "unseen": math.nan}
    np.testing.assert_equal(on_ranks(3, run), [(expected, 1.0)] * 3)


@ranks
def test_tensorflows_data_sets_and_tensors():
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    for data in (tf.data.Dataset.range(11), tf.range(11)):
        mine = tf.cast(list(hvd.shard(data)), tf.float32)
        assert hvd.average_metrics(tf.reduce_mean(mine**2), tf.size(mine)) == pytest.approx(35)
    known = tf.data.Dataset.range(11)
    for data in (known, known.filter(lambda each: each >= 0), tf.range(11)):
        assert list(map(int, hvd.shard(data, equal=True))) == list(range(hvd.rank(), 9, 3))
