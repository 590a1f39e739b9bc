"""N ranks equal one process on the joined batches, and their replicas are identical."""

from unittest import mock

import numpy as np
import pytest

from hvdp.compression import Compression
from hvdp.core import calls, runtime
from hvdp.core.ops import Sum
from hvdp.gradients import autotune
from hvdp.gradients.join import join
from tests.adapters import support, trainers
from tests.adapters.support import all_close, assert_identical, my_batches, one_process, ranks

pytestmark = pytest.mark.xdist_group("adapters")


def adapters(*kinds_of_keras):
    cases = [
        ("torch", trainers.numpy),
        ("torch", trainers.pytorch),
        ("tensorflow", trainers.tensorflow_eager),
        ("tensorflow", trainers.tensorflow_function),
        ("tensorflow", trainers.tensorflow_v1),
        ("jax", trainers.jax_jit),
        *((pool, trainers.keras_fit) for pool in kinds_of_keras),
    ]
    ids = [f"{train.__name__}-{pool}" for pool, train in cases]
    return pytest.mark.parametrize(("pool", "train"), cases, ids=ids)


every_adapter = adapters(*support.POOLS)
# On TensorFlow and JAX, Keras leaves buckets and compression to those frameworks' adapters.
every_reducer = adapters("torch")


def check(result, expected, tolerance=1e-5):
    all_close(result, expected, tolerance)
    assert_identical(result)


@pytest.mark.quick
@every_adapter
@ranks
def test_clipping_acts_on_the_average(pool, train):
    result = train(my_batches(5), clip=0.8, gradient_predivide_factor=4.0)
    check(result, one_process(5, clip=0.8))
    assert not np.allclose(result[0], one_process(5)[0], atol=1e-3)


@every_reducer
@ranks
def test_a_sum_in_two_groups(pool, train):
    with support.sent_buckets() as sent:
        check(train(my_batches(3), op=Sum, groups=2), one_process(3, factor=runtime.size()))
    assert [len(bucket.specs) for bucket in sent] == [2] * 6


@pytest.mark.quick
@every_adapter
@ranks
def test_accumulation_communicates_only_on_updates(pool, train):
    with support.sent_buckets() as sent:
        check(train(my_batches(6), backward_passes_per_step=3), one_process(6, passes=3))
    assert len(sent) == 2


@adapters("torch", "jax", "tf-keras")
@ranks
def test_float16_compression(pool, train):
    result, exact = train(my_batches(3), compression=Compression.fp16), one_process(3)
    check(result, exact, 2e-3)
    assert not np.allclose(result[0], exact[0], rtol=0, atol=1e-6)


@every_reducer
@ranks
def test_a_compressor_keeps_its_state_between_steps(pool, train):
    with support.sent_buckets() as sent:
        assert_identical(train(my_batches(3), compression=Compression.onebit()))
    assert len(sent) == 3 and len({id(bucket.hook) for bucket in sent}) == 1


@every_adapter
@ranks
def test_ranks_outside_the_process_set_train_alone(pool, train):
    members = list(range(1, runtime.size()))
    process_set = runtime.add_process_set(members)
    rows = slice(4, None) if runtime.rank() in members else slice(4)
    batches = [(x[rows], y[rows]) for x, y in support.joined_batches(3)]
    all_close(train(my_batches(3), process_set=process_set), one_process(3, batches=batches))
    calls.barrier()


@pytest.mark.quick
@every_adapter
@ranks
def test_a_rank_with_fewer_batches_joins(pool, train):
    result = [each.copy() for each in train(my_batches(3)[: 2 if runtime.rank() == 0 else 3])]
    assert join() != 0
    before, velocity = one_process(2), np.subtract(one_process(2)[0], one_process(1)[0])
    x, y = support.joined_batches(3)[2]
    gradient = support.gradients(before, x[4:], y[4:])[0]
    support.close(result[0], before[0] + (0.9 * velocity - 0.1 * gradient) * bool(runtime.rank()))


@every_reducer
@ranks
def test_autotuning_changes_the_buckets_and_not_the_result(pool, train, tmp_path):
    log = tmp_path / "autotune.csv"
    support.restart_with(
        HOROVOD_AUTOTUNE="1",
        HOROVOD_AUTOTUNE_WARMUP_SAMPLES="0",
        HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE="1",
        HOROVOD_AUTOTUNE_LOG=str(log),
    )
    # The model has 148 bytes, so only the larger size holds it in one bucket.
    with mock.patch.object(autotune, "BUCKET_SIZES", (64, 256)), support.sent_buckets() as sent:
        check(train(my_batches(16)), one_process(16))
    _, *rows = log.read_text().split()
    *tried, chosen = (int(row.split(",")[0]) for row in rows)
    assert tried == [64, 256, 256, 64] and sent[-1].plan.bucket_bytes == chosen
    sizes = {len(bucket.specs) for bucket in sent}
    assert 4 in sizes and min(sizes) == 1


@ranks
def test_a_traced_tensorflow_step_learns_the_order_of_its_gradients():
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    support.restart_with(HOROVOD_FUSION_THRESHOLD="256")
    layers = [tf.Variable(tf.eye(8), name=f"layer{depth}") for depth in range(4)]
    listed = [layers[depth] for depth in (2, 0, 3, 1)]

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            for weight in layers:
                x = tf.tanh(x @ weight)
        return hvd.DistributedGradientTape(tape).gradient(x, listed)

    x = tf.ones([1, 8]) * hvd.rank()
    first = step(x)
    with support.sent_buckets() as sent:
        all_close(step(x), first)
    names = [[spec.name for spec in bucket.specs] for bucket in sent]
    assert names == [["2.layer3"], ["0.layer2"], ["3.layer1"], ["1.layer0"]]


@ranks
def test_pytorch_tensorflow_and_jax_ranks_reduce_together():
    values = np.arange(50_000, dtype=np.float32) * (runtime.rank() + 1)
    if runtime.rank() == 0:
        import torch

        import hvdp.torch as hvd

        results = [hvd.allreduce(torch.tensor(values), name=name) for name in ("x", None)]
    elif runtime.rank() == 1:
        import tensorflow as tf

        import hvdp.tensorflow as hvd

        results = [tf.function(lambda x: hvd.allreduce(x, name="x"))(values), hvd.allreduce(values)]
    else:
        import jax

        import hvdp.jax as hvd

        results = [jax.jit(lambda x: hvd.allreduce(x, name="x"))(values), hvd.allreduce(values)]
    all_close(results, [np.arange(50_000) * 2] * 2)


@pytest.mark.parametrize("pool", ["tensorflow", "torch", "jax"])
@ranks
def test_a_loss_through_collectives_trains_as_one_process(pool):
    """Keras runs each framework's own collectives, inside that framework's differentiation."""
    import keras

    import hvdp.keras as hvd

    ops, size = keras.ops, hvd.size()

    def mixed_on_ranks(y, out):
        anchor = hvd.broadcast(out[:1], size - 1)
        return ops.tanh(out @ ops.transpose(hvd.allgather(out + y)) + anchor[0, 0]) ** 2

    def mixed_alone(y, out):
        return ops.tanh(out @ ops.transpose(out + y) + out[-4, 0]) ** 2

    def scattered_on_ranks(y, out):
        return ops.tanh(hvd.reducescatter(ops.tile(out + y, [size, 1]))) ** 2

    def scattered_alone(y, out):
        return ops.tanh(ops.mean(ops.reshape(out + y, [size, 4, 2]), 0)) ** 2

    def train(losses, wrap, batches):
        model = trainers.keras_model(support.weights())
        optimizer = wrap(keras.optimizers.SGD(0.1))
        model.compile(optimizer, lambda y, out: sum(ops.mean(loss(y, out)) for loss in losses))
        for x, y in batches:
            model.train_on_batch(x, y)
        return model.get_weights()

    result = train([mixed_on_ranks, scattered_on_ranks], hvd.DistributedOptimizer, my_batches(3))
    assert_identical(result)
    if hvd.rank() == 0:
        alone = [mixed_alone, scattered_alone]
        all_close(result, train(alone, lambda same: same, support.joined_batches(3)))
