"""The dealing that all adapters share, `hvd.batches`, and the check of the data's order."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdp import elastic
from hvdp.adapter import basics as hvd
from hvdp.adapter.dealing import deal
from hvdp.core import calls
from hvdp.elastic import ObjectState
from tests.adapters.support import ranks
from tests.elastic.support import forgetting_signals
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("adapters")


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 50), max_size=30),
    st.lists(st.sampled_from([1, 1, 3, 0.01]), min_size=1, max_size=6),
    st.booleans(),
)
def test_every_sample_is_dealt_once_and_no_rank_is_left_idle(costs, speeds, has_costs):
    parts = deal(len(costs), speeds, costs if has_costs else None)
    assert sorted(place for part in parts for place in part) == list(range(len(costs)))
    assert [bool(part) for part in parts] == [rank < len(costs) for rank in range(len(speeds))]


def test_parts_follow_speeds_and_costs():
    assert list(map(len, deal(40, [3, 1, 3, 3]))) == [12, 4, 12, 12]
    costs = [9, 1, 1, 1, 5, 4, 3, 3]
    assert [sum(costs[at] for at in part) for part in deal(8, [1, 1, 1], costs)] == [9, 9, 9]
    assert [sum(costs[at] for at in part) for part in deal(8, [2, 1], costs)] == [18, 9]
    with pytest.raises(ValueError, match="cost must give numbers of 0 or more"):
        deal(3, [1, 1], [1, float("nan"), 2])


def _epochs(stop=None, position=None):
    rows = np.arange(11)
    data = hvd.batches({"x": rows * 2, "more": (rows, None)}, 5, shuffle=True, seed=4)
    if position:
        data.load_state_dict(position)
    seen = []
    while data.epoch < 2:
        for batch in data:
            assert batch["x"].tolist() == (batch["more"][0] * 2).tolist()
            seen.append(np.concatenate(calls.allgather_object(batch["more"][0])).tolist())
            if len(seen) == stop:
                return seen, data.state_dict()
    return seen, None


def test_batches_are_those_of_one_process_and_resume_on_other_ranks():
    ((whole, _),) = on_ranks(1, _epochs)
    assert list(map(len, whole)) == [5, 5, 1] * 2 and whole[:3] != whole[3:]
    assert sorted(np.concatenate(whole[3:])) == list(range(11))
    first, position = on_ranks(3, _epochs, 2)[1]
    assert first + on_ranks(4, _epochs, None, position)[3][0] == whole


def test_a_state_restores_the_position_of_batches():
    def run():
        data = hvd.batches(np.arange(12), 3)
        state = ObjectState(data=data)
        for number, _ in enumerate(data):
            if number == 1:
                state.commit()
        state.restore()
        return state.data is data, [batch.tolist() for batch in data]

    assert on_ranks(3, run)[1] == (True, [[7], [10]])


@pytest.mark.parametrize(("passes", "ahead"), [(1, 0), (2, 0), (1, 1), (1, 3), (2, 1)])
def test_a_commit_refuses_batches_that_were_read_ahead(passes, ahead, tmp_path):
    def run():
        from tests.adapters.numpy_adapter import DistributedOptimizer

        def train(state):
            for _ in range(2):  # an epoch has an odd number of batches, so an update spans two
                early, late = itertools.tee(state.data)
                list(itertools.islice(early, ahead))
                for _ in late:
                    next(early, None)
                    optimizer.step({"w": np.zeros(1)}, {"w": np.ones(1)})
                    if next(taken) % passes == 0:
                        state.commit()

        optimizer = DistributedOptimizer(lambda *_: None, backward_passes_per_step=passes)
        state, taken = ObjectState(data=hvd.batches(np.arange(27), 3)), itertools.count(1)
        with forgetting_signals():
            state.commit_to(tmp_path)
            return _is_refused_somewhere(lambda: elastic.run(train)(state), "were read ahead")

    assert on_ranks(3, run) == [ahead > 0] * 3


def _is_refused_somewhere(call, words="differs between rank"):
    try:
        call()
        error = ""
    except ValueError as raised:
        error = str(raised)
    return any(words in each for each in calls.allgather_object(error))


def test_data_in_another_order_on_one_rank_is_refused():
    def run():
        rows = np.random.default_rng(hvd.rank() == 2).permutation(20)
        noise = np.random.default_rng(hvd.rank()).random(20)
        if hvd.rank() == 1:
            hvd.shard([3, 1, 2])  # which involves no other rank
        new_rank = hvd.batches(np.arange(9), 4, shuffle=True)
        new_rank.epoch = 0 if hvd.rank() == 2 else 5
        cases = [
            lambda: hvd.shard(rows),
            lambda: hvd.shard([f"part-{row}" for row in rows]),
            lambda: hvd.shard((np.zeros(20), rows)),
            lambda: list(hvd.shard(iter(rows))),
            lambda: hvd.batches(rows, 4),
            lambda: hvd.batches(np.arange(9), 4, shuffle=True, seed=hvd.rank()),
            lambda: list(new_rank),
            lambda: list(hvd.shard(zip(noise, range(20), strict=True))),  # augmented, but in order
        ]
        return list(map(_is_refused_somewhere, cases))

    assert on_ranks(3, run) == [[True] * 7 + [False]] * 3


@pytest.mark.parametrize("data", [[[1, 2], [3, 4]], (np.ones(2), np.ones(3)), 7, iter([])])
def test_what_cannot_be_batched(data):
    with pytest.raises(ValueError, match="tuple or dict of arrays"):
        hvd.batches(data, 2)


@ranks
def test_tf_data():
    import tensorflow as tf

    pairs = tf.data.Dataset.from_tensor_slices((tf.range(11), {"y": tf.range(11) * 2}))
    dealt, alone = hvd.batches(pairs, 5, shuffle=True, seed=2), pairs.shuffle(11, 2).batch(5)
    assert len(dealt) == 3
    for _ in range(2):
        for (x, more), (wanted, _) in zip(dealt, alone, strict=True):
            assert (more["y"] == 2 * x).numpy().all()
            assert sorted(np.concatenate(calls.allgather_object(x.numpy()))) == sorted(wanted)
    assert hvd.batches(tf.range(6), 3)[1].numpy().tolist() == [3 + hvd.rank()]
    tf.random.set_seed(None)
    unordered = pairs.map(lambda *both: both, 2, deterministic=False)
    for data in (pairs.shuffle(4).take(9), unordered):
        for divide in (hvd.shard, lambda data: hvd.batches(data, 2)):
            with pytest.raises(ValueError, match="another order on each rank"):
                divide(data)
    assert _is_refused_somewhere(lambda: hvd.shard(pairs.shuffle(4, seed=hvd.rank() + 1)))
    files = tf.data.Dataset.from_tensor_slices(["a", "b", "c"][:: 1 if hvd.rank() else -1])
    assert _is_refused_somewhere(lambda: hvd.shard(files))
