"""One set of properties over every codec, and each against a short model in float64."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from hvdp.compression import Compression
from hvdp.compression.arrays import HOST
from hvdp.compression.catalogue import make_hook
from hvdp.gradients.buckets import TensorSpec
from hvdp.transport.reduction import Reduction
from tests.compression.support import CODECS, SHAPES, Counting, OnTorch, gradients, on_reducers

pytestmark = pytest.mark.xdist_group("torch")


def documented_codec():
    page = (Path(__file__).parents[2] / "docs" / "compression.md").read_text()
    (code,) = (b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "(Codec)" in b)
    namespace = {}
    exec(code, namespace)
    return namespace["RandomK"](0.1)


every_codec = pytest.mark.parametrize("name", CODECS)


def check_nothing_is_lost(size, codec, shapes, steps=3):
    def run(rank):
        return [rank.step(step, shapes) for step in range(steps)], rank.residuals()

    outs, residuals = zip(*on_reducers(size, codec, run), strict=True)
    for other in outs[1:]:
        assert_equal(other, outs[0])
    for name in shapes:
        given = sum(gradients(s, r, shapes)[name] for s in range(steps) for r in range(size))
        owed = sum(residual.get(name, 0) for residual in residuals)
        assert_allclose(size * sum(out[name] for out in outs[0]) + owed, given, atol=1e-4)
    return residuals[0]


@pytest.mark.quick
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", [*CODECS, "documented"])
def test_what_was_sent_and_what_is_owed_add_up_to_the_gradients(name, size):
    residuals = check_nothing_is_lost(size, CODECS.get(name) or documented_codec(), SHAPES)
    assert residuals["matrix"].any() and "bias" not in residuals


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([Compression.onebit, Compression.topk, Compression.powersgd]),
    st.integers(2, 5),
    st.lists(st.lists(st.integers(0, 41), max_size=3).map(tuple), min_size=1, max_size=4),
)
def test_nothing_is_lost_whatever_the_shapes(kind, size, shapes):
    check_nothing_is_lost(size, kind(min_elements=1), dict(zip("abcd", shapes, strict=False)))


def signs(rows):
    return np.where(rows < 0, -1, 1) * np.abs(rows).mean(1, keepdims=True)


def onebit_model(values, _):
    out = np.empty_like(values[0])
    for owner, rows in enumerate(np.split(np.arange(len(out)), len(values))):
        for value in values[:owner] + values[owner + 1 :]:
            sent = signs(value[rows])
            value[rows] -= sent
            values[owner][rows] += sent
        out[rows] = signs(values[owner][rows])
        values[owner][rows] -= out[rows]
    return out / len(values)


def topk_model(values, _):
    out = np.zeros_like(values[0])
    for value in values:
        chosen = np.abs(value) >= np.sort(np.abs(value), axis=None)[-round(0.05 * value.size)]
        out += value * chosen
        value[chosen] = 0
    return out / len(values)


def powersgd_model(values, state):
    mean = np.mean(values, axis=0)
    left = np.linalg.svd(mean @ state["right"].T, full_matrices=False)[0]
    state["right"] = left.T @ mean
    for value in values:
        value -= left @ state["right"]
    return left @ state["right"]


@pytest.mark.parametrize("size", [2, 3])
@every_codec
def test_against_a_model(name, size):
    shapes = {"w": (72, 100)}
    actual = on_reducers(size, CODECS[name], lambda r: [r.step(s, shapes)["w"] for s in range(4)])
    values = [np.zeros(shapes["w"]) for _ in range(size)]
    state = {"right": CODECS["powersgd"]._start("w", 100)}
    for step, out in enumerate(actual[0]):
        for rank, value in enumerate(values):
            value += gradients(step, rank, shapes)["w"]
        assert_allclose(out, globals()[f"{name}_model"](values, state), atol=1e-4)


@pytest.mark.parametrize("size", [2, 3])
@every_codec
def test_torch_tensors_give_what_arrays_give(name, size):
    def run(rank):
        outs = [rank.step(step) for step in range(2)]
        rank.hook.load_state_dict(rank.hook.state_dict())
        return [*outs, rank.step(2), rank.residuals()]

    on_torch = on_reducers(size, CODECS[name], run, OnTorch)[0]
    for actual, expected in zip(on_torch, on_reducers(size, CODECS[name], run)[0], strict=True):
        for key in expected:
            assert_allclose(actual[key], expected[key], atol=1e-4)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 30000), st.floats(0, 1), st.floats(0, 1), st.integers(1, 9), st.booleans())
def test_the_sampled_selection_is_exact(length, density, filled, period, ties):
    generator = np.random.default_rng(length)
    vector = generator.standard_normal(length, np.float32) * (generator.random(length) < filled)
    vector[::period] *= 10
    vector = vector.round() if ties else vector
    count = max(1, int(length * density**3))
    indices = HOST.largest(vector, count, np.empty_like(vector))
    assert len(set(indices.tolist())) == len(indices) == count
    assert_array_equal(np.sort(np.abs(vector[indices])), np.sort(np.abs(vector))[-count:])


@pytest.mark.parametrize(
    "compression, tolerance",
    [(Compression.topk(1), 1e-6), (Compression.fp16, 4e-3), (Compression.bf16, 3e-2)],
)
def test_nearly_lossless_settings_give_the_mean(compression, tolerance):
    out = on_reducers(3, compression, lambda rank: rank.step(0))[0]
    for name in SHAPES:
        assert_allclose(out[name], sum(gradients(0, r)[name] for r in range(3)) / 3, atol=tolerance)


def test_bf16_keeps_what_fp16_overflows_on():
    values = {"w": np.float32([2.0**40, 2.0**-40])}
    assert_equal(on_reducers(2, Compression.bf16, lambda rank: rank.reduce(values))[0], values)


@every_codec
def test_zeros_stay_zero_and_do_no_lasting_harm(name):
    def run(rank):
        rows = gradients(0, rank.rank, {"table": (200, 48)})["table"]
        nothing = rank.reduce({"table": 0 * rows})["table"]
        rank.hook.commit()
        rows[50:] = 0
        return nothing, rank.reduce({"table": rows})["table"]

    nothing, some = on_reducers(3, CODECS[name], run)[0]
    assert not nothing.any() and not some[50:].any()
    assert np.count_nonzero(some.any(axis=1)) > 40


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@every_codec
def test_other_floats_are_coded_as_float32(name, dtype):
    def run(rank, wide):
        values = gradients(0, rank.rank, dtype=dtype)
        values = {key: value.astype("float32") if wide else value for key, value in values.items()}
        return rank.reduce({**values, "complex": np.full(5000, 1j * rank.rank, np.complex64)})

    actual, wide = (on_reducers(2, CODECS[name], lambda r, w=w: run(r, w))[0] for w in (0, 1))
    assert_array_equal(actual["matrix"], wide["matrix"].astype(dtype))
    assert_array_equal(actual["complex"], 0.5j)


@every_codec
def test_a_sum_is_the_mean_times_the_ranks(name):
    def run(rank):
        total = rank.reduce(gradients(0, rank.rank), Reduction(prescale=0.5, postscale=2))
        rank.hook.discard()
        return total, rank.step(0)

    total, mean = on_reducers(3, CODECS[name], run)[0]
    for key in SHAPES:
        assert_allclose(total[key], 3 * mean[key], rtol=1e-6)


def traffic(size, compression, shapes):
    def bytes_for(hook, spec):
        if compression is Compression.int8:
            return 2 * (size - 1) / size * spec.size * 260 / 256
        if hook.keeps_state and hook.compresses(spec):
            return hook.codec.bytes_sent(spec.shape, size)
        return 2 * (size - 1) / size * spec.nbytes / (2 if compression is Compression.bf16 else 1)

    def run(rank):
        rank.step(0, shapes)
        predicted = sum(
            bytes_for(rank.hook, TensorSpec("float32", s, n)) for n, s in shapes.items()
        )
        return rank.transport.sent, predicted, rank.transport.calls.total()

    return max(on_reducers(size, compression, run, Counting))


LAYERS = {f"{kind}{n}": s for n in range(8) for kind, s in [("w", (256, 384)), ("b", (256,))]}


@pytest.mark.quick
@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("name", [*CODECS, "none", "bf16", "int8"])
def test_messages_are_fused_and_bytes_are_as_predicted(name, size):
    sent, predicted, calls = traffic(size, CODECS.get(name) or getattr(Compression, name), LAYERS)
    assert sent == pytest.approx(predicted, rel=0.01)
    assert calls <= 3


@pytest.mark.parametrize("size", [2, 4, 16])
def test_onebit_saves_as_much_on_any_number_of_ranks(size):
    dense = 2 * (size - 1) / size * 4 * 8 * 256 * 385
    assert dense / traffic(size, CODECS["onebit"], LAYERS)[0] > 26


def test_compression_starts_at_once_or_after_the_warm_up():
    def exact_steps(rank):
        means = [(gradients(s, 0)["matrix"] + gradients(s, 1)["matrix"]) / 2 for s in range(4)]
        return [np.array_equal(rank.step(s)["matrix"], mean) for s, mean in enumerate(means)]

    assert on_reducers(2, Compression.onebit(), exact_steps)[0] == [False] * 4
    warm = Compression.onebit(warmup_steps=2)
    assert on_reducers(2, warm, exact_steps)[0] == [True, True, False, False]


def test_without_feedback_a_step_forgets_the_last():
    codec = Compression.topk(error_feedback=False)
    assert_equal(*on_reducers(2, codec, lambda rank: [rank.step(0), rank.step(0)])[0])


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Compression.topk(0), "above 0 and at most 1"),
        (lambda: Compression.topk(100), "fraction"),
        (lambda: Compression.topk("1%"), "fraction"),
        (lambda: Compression.powersgd(rank=1.5), "rank must be an integer"),
        (lambda: Compression.onebit(warmup_steps=-1), "warmup_steps"),
        (lambda: Compression.onebit().compress(np.ones(3)), "optimizer or a gradient tape"),
        (lambda: make_hook("onebit", None, None), "not a member of hvd.Compression"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_codec_that_was_not_called_takes_its_defaults():
    assert make_hook(Compression.topk, None, None).description == repr(Compression.topk(0.01))
