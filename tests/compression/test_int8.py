"""`Compression.int8()` against the exact mean, and against a short model in float64."""

import ml_dtypes  # noqa: F401  # gives NumPy its bfloat16
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from hvdp.compression import Compression
from hvdp.transport.reduction import Reduction
from tests.compression.support import SHAPES, OnTorch, gradients, on_reducers
from tests.compression.test_codecs import LAYERS, traffic

pytestmark = pytest.mark.xdist_group("torch")

INT8 = Compression.int8()
host_and_torch = pytest.mark.parametrize("through", [lambda t: t, OnTorch], ids=["host", "torch"])


def largest_of_block(array):
    values = np.abs(array, dtype=np.float64).ravel()
    blocks = np.pad(values, (0, -len(values) % 256)).reshape(-1, 256)
    return np.repeat(blocks.max(1, initial=0), 256)[: len(values)].reshape(array.shape)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(2, 5),
    st.lists(st.sampled_from([0, 1, 255, 256, 257, 1000, 70_000, 200_001]), min_size=1, max_size=5),
    st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16"]),
)
def test_each_value_is_within_two_roundings_and_equal_on_all_ranks(size, lengths, dtype):
    def values(rank):
        drawn = gradients(0, rank, {str(at): (length,) for at, length in enumerate(lengths)})
        return {name: (each * 10.0 ** -int(name)).astype(dtype) for name, each in drawn.items()}

    first, *others = on_reducers(size, INT8, lambda rank: rank.reduce(values(rank.rank)))
    everyone = [values(rank) for rank in range(size)]
    for name, out in first.items():
        assert all(other[name].tobytes() == out.tobytes() for other in others)
        given = np.array([each[name] for each in everyone], np.float64)
        step = np.mean(list(map(largest_of_block, given)), axis=0) / 127
        bound = step * (1.6 if "16" in dtype else 1.01) + 1e-7 * (dtype == "float16")
        assert (np.abs(out.astype(np.float64) - given.mean(0)) <= bound).all()


@host_and_torch
@pytest.mark.parametrize("size", [3, 4])
def test_against_a_model(size, through):
    def rounded(array):
        step = largest_of_block(array) / 127
        return np.round(array / step) * step

    shapes, reduction = {"w": (size, 512)}, Reduction(prescale=0.5, postscale=6)
    outs = on_reducers(
        size, INT8, lambda r: r.reduce(gradients(0, r.rank, shapes), reduction), through
    )
    given = [gradients(0, rank, shapes)["w"] for rank in range(size)]
    own = np.eye(size, dtype=bool)[:, :, None]
    total = sum(np.where(own[rank], each, rounded(each)) for rank, each in enumerate(given))
    assert_allclose(outs[0]["w"], 3 * rounded(total), atol=1e-5)


@host_and_torch
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_on_one_rank_reaches_all_and_leaves_no_trace(bad, through):
    def run(rank):
        before, spoiled = rank.step(0), gradients(0, rank.rank)
        if rank.rank == 1:  # in a share of its own, and in both the others
            for name in SHAPES:
                spoiled[name].flat[-1] = bad
        return before, rank.reduce(spoiled), rank.step(0), rank.hook.state_dict()

    for before, spoiled, after, state in on_reducers(3, INT8, run, through):
        assert not any(np.isfinite(each.flat[-1]) for each in spoiled.values())
        assert_equal(after, before)
        assert state == {}


def test_zeros_extremes_and_complex_values():
    values = {
        "zeros": np.zeros(300, np.float32),
        "tiny": np.full(300, 1e-42, np.float32),
        "small": np.full(300, 1e-30, np.float32),
        "huge": np.full(300, -1e37, np.float32),
        "complex": np.full(300, 1 + 1e-4j, np.complex64),
    }
    out = on_reducers(4, INT8, lambda rank: rank.reduce(values))[0]
    for name, expected in values.items():
        assert_allclose(out[name], expected, rtol=1e-6, atol=1e-38)
    assert_array_equal(out["zeros"], 0)


@pytest.mark.parametrize("size", [2, 7])
def test_it_sends_nearly_four_times_less(size):
    dense = traffic(size, Compression.none, LAYERS)[0]
    assert dense / traffic(size, Compression.int8, LAYERS)[0] > 3.9


def test_a_single_collective_names_the_remedy():
    with pytest.raises(ValueError, match=r"use Compression.fp16"):
        INT8.compress(np.ones(3))
