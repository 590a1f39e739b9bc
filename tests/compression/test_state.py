"""Residuals across overflows, loss scales, checkpoints and changes of the number of ranks."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from hvdp.compression import Compression
from hvdp.compression.catalogue import make_hook
from tests.compression.support import CODECS, SHAPES, OnTorch, gradients, on_reducers

pytestmark = [
    pytest.mark.xdist_group("torch"),
    pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS),
]


def steps(first, last):
    return lambda rank: [rank.step(number) for number in range(first, last)]


def saved_after_two_steps(size, codec):
    def run(rank):
        steps(0, 2)(rank)
        return pickle.loads(pickle.dumps(rank.hook.state_dict()))

    return on_reducers(size, codec, run)


def consolidated(states):
    return {**states[0], "ranks": {r: state["ranks"][r] for r, state in enumerate(states)}}


def resumed(codec, states, then=None, **options):
    """Rank r loads `states[r]`, unless that is None."""

    def run(rank):
        if states[rank.rank] is not None:
            rank.hook.load_state_dict(states[rank.rank])
        return (then or steps(2, 4))(rank)

    return on_reducers(len(states), codec, run, **options)


@pytest.mark.parametrize("told", ["commit", "discard", "nothing"])
@pytest.mark.parametrize("where, bad", [("matrix", np.inf), ("kernel", np.nan), ("bias", -np.inf)])
def test_an_overflow_on_one_rank_reaches_all_and_leaves_no_trace(codec, where, bad, told):
    def in_buckets(rank, values):
        return {name: rank.reduce({name: value})[name] for name, value in values.items()}

    def run(rank, overflow):
        outs = []
        for step in range(3):
            if overflow and step == 1:
                values = gradients(9, rank.rank)
                values[where].flat[5] = bad if rank.rank == 1 else 0
                assert not np.isfinite(in_buckets(rank, values)[where]).all()
                getattr(rank.hook, told, lambda: None)()
            outs.append(in_buckets(rank, gradients(step, rank.rank)))
            rank.hook.commit()
        return outs

    assert_equal(*(on_reducers(3, codec, lambda r, o=o: run(r, o)) for o in (True, False)))


def test_residuals_follow_the_loss_scale(codec):
    def run(rank):
        outs = []
        for step, scale in enumerate([1024.0, 1024.0, 64.0, 4096.0]):
            rank.hook.use_loss_scale(lambda scale=scale: scale)
            values = {name: scale * value for name, value in gradients(step, rank.rank).items()}
            outs.append({name: out / scale for name, out in rank.reduce(values).items()})
            rank.hook.commit()
        return outs

    assert_equal(on_reducers(2, codec, run), on_reducers(2, codec, steps(0, 4)))


@pytest.mark.parametrize("loaded", ["own", "whole on all", "whole on one"])
@pytest.mark.quick
def test_exact_resume(codec, loaded):
    states = saved_after_two_steps(3, codec)
    whole = consolidated(states)
    states = {"own": states, "whole on all": [whole] * 3, "whole on one": [None, whole, None]}
    assert_equal(resumed(codec, states[loaded])[0], on_reducers(3, codec, steps(0, 4))[0][2:])


def test_a_checkpoint_from_the_host_reaches_tensors_on_other_ranks(codec):
    states = [consolidated(saved_after_two_steps(2, codec)), None]
    actual, expected = resumed(codec, states, through=OnTorch), resumed(codec, states)
    assert_allclose(actual[1][0]["matrix"], expected[1][0]["matrix"], atol=1e-4)


def test_a_saved_state_is_a_point_to_roll_back_to(codec):
    def run(rank):
        steps(0, 2)(rank)
        state = rank.hook.state_dict()
        first = steps(2, 4)(rank)
        rank.reduce(gradients(7, rank.rank))
        rank.hook.load_state_dict(state)
        return first, steps(2, 4)(rank)

    assert_equal(*on_reducers(2, codec, run)[0])


@pytest.mark.parametrize("holders", [(0, 0, 0), (0, None, None), (0, 2)])
def test_an_incomplete_set_of_residuals_is_dropped(codec, holders):
    states = saved_after_two_steps(3, codec)
    states = [None if holder is None else states[holder] for holder in holders]
    assert_equal(resumed(codec, states), on_reducers(len(holders), codec, steps(2, 4)))


@pytest.mark.parametrize("size, whole", [(2, True), (4, True), (4, False)])
def test_the_update_that_is_owed_carries_over_to_other_ranks(codec, size, whole):
    def drain(rank):
        out = rank.reduce({name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()})
        rank.hook.commit()
        return out["matrix"] + rank.residuals()["matrix"]

    states = saved_after_two_steps(3, codec)
    owed = np.mean([s["ranks"][r]["matrix"]["residual"] for r, s in enumerate(states)], axis=0)
    states = [consolidated(states)] * size if whole else [*states, None]
    assert owed.any()
    assert_allclose(np.mean(resumed(codec, states, drain), axis=0), owed, atol=1e-5)


def test_ranks_follow_the_one_whose_warm_up_is_over(codec):
    warm = type(codec)(warmup_steps=2)
    states = [saved_after_two_steps(2, warm)[0], None]
    assert_equal(resumed(warm, states), on_reducers(2, type(codec)(), steps(2, 4)))


def test_a_tensor_that_changed_shape_starts_afresh(codec):
    def grown(rank):
        return rank.step(2, {"matrix": (80, 90)})

    states = saved_after_two_steps(2, codec)
    assert_equal(resumed(codec, states, grown), on_reducers(2, codec, grown))


def test_foreign_states(codec, capfd):
    states = saved_after_two_steps(2, Compression.topk(0.5))
    assert_equal(resumed(codec, states), on_reducers(2, codec, steps(2, 4)))
    assert "trained with TopK(density=0.5" in capfd.readouterr().err
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        make_hook(codec, None, None).load_state_dict({**states[0], "version": 2})
