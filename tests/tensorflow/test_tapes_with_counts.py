"""`count=` makes uneven batches give one process's mean over the joined ones."""

import numpy as np
import pytest
import tensorflow as tf

import hvdp.tensorflow as hvd
from tests.adapters import counts, support
from tests.adapters.support import all_close, assert_identical, close, ranks
from tests.tensorflow.modes import eager, every_mode

pytestmark = pytest.mark.xdist_group("adapters")


def train(batches, wrap=lambda step: step, clip=None, **options):
    w1, b1, w2, b2 = variables = list(map(tf.Variable, support.weights()))
    optimizer = tf.keras.optimizers.SGD(0.1, 0.9, global_clipnorm=clip)
    by_optimizer = "backward_passes_per_step" in options
    if by_optimizer:
        hvd.DistributedOptimizer(optimizer, **options)

    @wrap
    def step(x, y, mask):
        with tf.GradientTape() as tape:
            errors = tf.reduce_mean((tf.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2, 1)
            loss, count = tf.reduce_sum(errors * mask), tf.reduce_sum(mask)
        if by_optimizer:
            pairs = zip(tape.gradient(loss, variables), variables, strict=True)
            optimizer.apply_gradients(pairs, count=count)
        else:
            tape = hvd.DistributedGradientTape(tape, **options)
            optimizer.apply(tape.gradient(loss, variables, count=count), variables)

    for x, y in batches:
        step(*counts.padded(x, y))
    return [variable.numpy() for variable in variables]


@pytest.mark.parametrize("traced", [False, True])
@ranks
def test_uneven_batches_with_clipping_and_accumulation(traced):
    wrap = tf.function(autograph=False) if traced else lambda step: step
    result = train(counts.my_batches(), wrap, clip=0.8, groups=2)
    all_close(result, counts.one_process(clip=0.8))
    assert_identical(result)
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": traced}
    all_close(train(counts.my_batches(), wrap, **options), counts.one_process(passes=2))


@ranks
def test_uneven_batches_with_compression_alone_and_with_join():
    kinds = hvd.Compression
    for compression, tolerance in [
        (kinds.fp16, 2e-3),
        (kinds.int8(), 1e-2),
        (kinds.topk(1, min_elements=1), 1e-5),
    ]:
        result = train(counts.my_batches(), compression=compression)
        all_close(result, counts.one_process(), tolerance)
        assert_identical(result)
    alone = hvd.add_process_set([0])  # its only member, and two ranks that are none
    if hvd.rank() != 1:
        all_close(
            train(counts.my_batches(), process_set=alone), counts.one_process(1, [hvd.rank()])
        )
    result = train(counts.my_batches()[: 2 if hvd.rank() == 0 else 4])
    hvd.join()
    if hvd.rank():
        all_close(result, counts.one_process(present=lambda number, rank: rank or number < 2))


@every_mode
@ranks
def test_every_kind_of_source_gets_the_same_divisor(run):
    def gradients(dense, table, local):
        x = tf.constant(1.0)
        with hvd.DistributedGradientTape(tf.GradientTape(True), count=hvd.rank() * 2) as tape:
            tape.watch(x)
            loss = (dense + tf.gather(table, 1) + local + x) * (hvd.rank() * 12)
        tape.register_local_source(local)
        found = tape.gradient(loss, [dense, table, local, x])
        nothing = tape.gradient(loss, dense, 0.0, count=0)
        return [*map(tf.convert_to_tensor, found), nothing]

    all_close(run(gradients, 1.0, [1.0, 1.0], 1.0), [6, [0, 6], hvd.rank() * 2, 6, 0])


@ranks
def test_a_penalty_on_a_weighted_gradient():
    def penalised(weight, members, wrap):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.add_n([(weight * (rank + 1)) ** 3 for rank in members])
            penalty = wrap(inner, loss, weight) ** 2
        return outer.gradient(penalty, weight)

    def distributed(tape, loss, weight):
        return hvd.DistributedGradientTape(tape).gradient(loss, weight, count=hvd.rank() + 2)

    expected = eager(lambda w: penalised(w, range(3), lambda t, *a: t.gradient(*a) / 9), 0.5)
    close(eager(lambda w: hvd.allreduce(penalised(w, [hvd.rank()], distributed)), 0.5), expected)


@ranks
def test_wrong_counts_are_named():
    weight = tf.Variable(1.0)

    def gradient(count, **options):
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            loss = 2 * weight
        return tape.gradient(loss, weight, count=count)

    for count in (-1, "3", np.ones(2), tf.constant([1, 2]), tf.constant(np.nan)):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="one number of 0"):
            gradient(count)
    with pytest.raises(ValueError, match="needs op=Average"):
        gradient(1, op=hvd.Sum)
    with pytest.raises(tf.errors.FailedPreconditionError, match="none from rank 1"):
        gradient(None if hvd.rank() == 1 else 1)
    close(gradient(4), 0.5)
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    optimizer.apply([tf.constant(1.0)], [weight], count=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Only some backward passes"):
        optimizer.apply([tf.constant(1.0)], [weight])
    optimizer.apply([tf.constant(5.0)], [weight], count=2)
    close(weight, -1)
