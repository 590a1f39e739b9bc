"""`--check-finite` names the rank and the tensor where gradients turn NaN, in every adapter."""

import contextlib
import gc
import io
import sys
from unittest import mock

import numpy as np
import pytest

from hvdp.compression import Compression
from hvdp.core import runtime
from hvdp.gradients import finite
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.functional import ReducerOptions
from hvdp.gradients.hook import CommHook
from hvdp.transport.reduction import dtype_named
from tests.adapters import support, trainers
from tests.adapters.support import my_batches, ranks
from tests.harness import horovodrun, run_command

pytestmark = pytest.mark.xdist_group("adapters")


def warnings_of(train, *arguments, **options):
    """All ranks get what they have all said."""
    support.restart_with(HOROVOD_CHECK_FINITE="1")
    gc.freeze()  # which hides any loss scaler that an earlier test has left in this process
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said, np.errstate(all="ignore"):
            train(*arguments, **options)
    finally:
        gc.unfreeze()
    mine = tuple(line for line in said.getvalue().splitlines() if "being finite" in line)
    return [line for lines in runtime.engine().gather("said", mine) for line in lines]


def spoiled_batches():
    """The third batch of rank 1 has a NaN."""
    batches = my_batches(5)
    if runtime.rank() == 1:
        batches[2][1][0, 0] = np.nan
    return batches


@pytest.mark.parametrize(
    ("pool", "train"),
    [
        ("torch", trainers.pytorch),
        ("torch", trainers.keras_fit),
        ("tensorflow", trainers.tensorflow_function),
        ("jax", trainers.jax_jit),
    ],
)
@ranks
def test_one_warning_names_the_step_and_the_rank(pool, train):
    (line,) = warnings_of(train, spoiled_batches())
    assert "in step 3, on rank 1." in line and "NaN on rank 1, and 3 more" in line


@ranks(pool="torch")
def test_with_sharded_gradients_and_accumulation():
    (line,) = warnings_of(trainers.pytorch, spoiled_batches(), shard_gradients=True)
    assert "in step 3, on rank 1." in line
    (line,) = warnings_of(trainers.pytorch, spoiled_batches(), backward_passes_per_step=2)
    assert "in step 2, on rank 1." in line


@ranks(pool="torch")
def test_no_gradient_is_read_when_it_is_off_and_no_bit_changes_when_it_is_on():
    with mock.patch.object(finite.FiniteCheck, "find", side_effect=AssertionError):
        without = trainers.pytorch(my_batches(3))
    results = []
    assert warnings_of(lambda: results.extend(trainers.pytorch(my_batches(3)))) == []
    assert [each.tobytes() for each in results] == [each.tobytes() for each in without]


def three_layers(spoiled_steps, factor, steps=4, **scaling):
    """On rank 1, what flows back out of the last layer is multiplied by `factor`."""
    import torch

    import hvdp.torch as hvd

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), groups=3)
    scaler = torch.amp.GradScaler("cpu", **scaling)
    for step in range(1, steps + 1):
        hidden = model[:2](torch.ones(1, 2))
        if hvd.rank() == 1 and step in spoiled_steps:
            hidden.register_hook(lambda gradient: gradient * factor)
        model.zero_grad()
        scaler.scale(model[2](hidden).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@ranks(pool="torch")
def test_the_first_tensor_is_named_unless_a_grad_scaler_handles_it():
    (line,) = warnings_of(three_layers, {2}, np.inf, enabled=False)
    assert "step 2, on rank 1. The first is that of '1.weight', which is infinite" in line
    scales = []
    assert warnings_of(lambda: scales.append(three_layers({1, 3}, np.inf, init_scale=16))) == []
    assert scales == [4]
    with mock.patch.object(finite, "_SCALER_PATIENCE", 3):
        (line,) = warnings_of(three_layers, range(2, 9), np.nan, steps=6)
    assert "step 2, on rank 1." in line and "has not cured that in 3 reductions" in line


@pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])
@ranks
def test_the_loss_scaling_of_keras_is_left_in_peace(pool):
    import hvdp.keras as hvd
    from hvdp.keras.backend import keras

    def train():
        model, scaler = (
            trainers.keras_model(support.weights()),
            keras.mixed_precision.LossScaleOptimizer,
        )
        model.compile(
            hvd.DistributedOptimizer(scaler(keras.optimizers.SGD())), "mse", run_eagerly=True
        )
        trainers.fit(model, spoiled_batches()[2:4])
        assert all(np.isfinite(weight).all() for weight in model.get_weights())

    assert warnings_of(train) == []


@ranks(pool="jax")
def test_the_loss_scaling_of_flax_is_left_in_peace():
    from flax.training.dynamic_scale import DynamicScale

    assert warnings_of(lambda: (DynamicScale(), trainers.jax_jit(spoiled_batches()))) == []


@ranks(pool="jax on 4")
def test_seeded_faults_in_dense_and_sparse_gradients():
    rng = np.random.default_rng(3)
    for dtype in ("float32", "float16", "bfloat16", "complex64", "float64") * 2:
        rank, at, step = rng.integers(4), rng.integers(5), rng.integers(1, 4)
        value, word = [(np.nan, "NaN"), (np.inf, "infinite"), (-np.inf, "infinite")][
            rng.integers(3)
        ]

        def train(dtype, rank, at, step, value):
            specs = [TensorSpec(dtype, (3, 2), f"w{n}") for n in range(5)]
            store = ReducerOptions("seeded", CommHook, groups=2).store(specs, [])
            for now in range(1, 4):
                gradients = [np.ones((3, 2), dtype_named(dtype)) for _ in specs]
                if (now, runtime.rank()) == (step, rank):
                    gradients[at][1, 1] = value
                store.run([Sparse(np.arange(3)[:, None], gradients[0]), *gradients[1:]])

        (line,) = warnings_of(train, dtype, rank, at, step, value)
        assert f"step {step}, on rank {rank}. The first is that of 'w{at}', which is {word}" in line


@ranks(pool="torch")
def test_an_overflow_in_fp16_compression_on_every_rank():
    batches = [(x, y + 1e6) for x, y in my_batches(1)]
    (line,) = warnings_of(trainers.numpy, batches, compression=Compression.fp16)
    assert "too large for fp16 compression on ranks 0-1" in line and "every rank" in line


def test_the_flag_reaches_the_ranks():
    script = (
        "from hvdp.core.settings import Settings as S; print(S.from_environment().check_finite)"
    )
    result = run_command(horovodrun("-np", 1, "--check-finite", sys.executable, "-c", script))
    assert result.stdout.strip().endswith("True"), result.stderr
