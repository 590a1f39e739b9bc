"""Loops that are right in one process, though they fail, nest or change their minds."""

import gc
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import hvdp.tensorflow as hvd
from hvdp.compression.feedback import Users
from hvdp.core import calls
from hvdp.tensorflow import bridge
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, close, ranks
from tests.tensorflow.modes import eager, every_mode, traced
from tests.tensorflow.test_tapes import taped

pytestmark = pytest.mark.xdist_group("adapters")

both_ways = pytest.mark.parametrize("run", [eager, traced])
LARGE = (200, 200)  # such gradients may be reduced in place


class Chain:
    """Three weights in three buckets. The backward pass can fail after one of them, or two."""

    def __init__(self, sent, by_optimizer=False, **options):
        self.weights = [tf.Variable(tf.zeros(LARGE)) for _ in range(3)]
        self.optimizer, self.options = tf.keras.optimizers.SGD(1.0), {"groups": 3, **options}
        self.by_optimizer, self.sent, self.fails_after = by_optimizer, sent, None
        if by_optimizer:
            hvd.DistributedOptimizer(self.optimizer, **self.options)
        self.step = tf.function(self._step, autograph=False)
        for _ in range(options.get("backward_passes_per_step", 1)):
            self.step(tf.constant(0.0))  # the ranks agree on the buckets in the first step

    def _gate(self, x, buckets):
        def maybe_fail(gradient):
            if self.fails_after == buckets:
                deadline = time.monotonic() + self.patience
                while len(self.sent) < buckets and time.monotonic() < deadline:
                    time.sleep(0.005)
                self.had_left = len(self.sent)
                raise MemoryError("out of memory")
            return [gradient]

        def backward(gradient):
            return tf.reshape(bridge.blocking_call(maybe_fail, [gradient], [tf.float32])[0], LARGE)

        return tf.custom_gradient(lambda x: (x, backward))(x)

    def _step(self, x):
        first, second, third = self.weights
        with tf.GradientTape() as tape:
            loss = x * (self._gate(self._gate(1 * first, 2) + 2 * second, 1) + 3 * third)
        if not self.by_optimizer:
            tape = hvd.DistributedGradientTape(tape, **self.options)
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)

    def fail(self, x, after, patience=30):
        self.sent.clear()
        self.fails_after, self.patience = after, patience
        with pytest.raises(tf.errors.OpError, match="out of memory"):
            self.step(tf.constant(x))
        self.fails_after = None

    def check(self, total):
        all_close(self.weights, [-total, -2 * total, -3 * total])
        assert_identical(self.weights)


@pytest.mark.parametrize("by_optimizer", [False, True])
@ranks
def test_a_backward_pass_that_fails_after_buckets_have_left(by_optimizer):
    with support.sent_buckets(overlapping=True) as sent:
        chain = Chain(sent, by_optimizer)
        # For each step, after how many buckets the passes of each rank fail.
        for failures in [{1: [1]}, {}, {0: [2]}, {1: [1], 2: [2]}, {2: [2, 1]}, {}]:
            for number, after in enumerate(failures.get(hvd.rank(), ())):
                alone = len(failures) == 1 and not number
                chain.fail(1000.0, after, 30 if alone else 0.3)
                assert chain.had_left == after or not alone
            sent.clear()
            chain.step(tf.constant(hvd.rank() + 1.0))
            assert len(sent) == 3 or failures
        chain.fail(1000.0, 1)  # on all ranks
        chain.step(tf.constant(hvd.rank() + 1.0))
    chain.check(7 * 2)


@ranks
def test_a_rank_whose_last_pass_fails_may_join():
    with support.sent_buckets(overlapping=True) as sent:
        chain = Chain(sent)
        if hvd.rank() == 1:
            chain.fail(1000.0, 2)
        else:
            chain.step(tf.constant(3.0))
        hvd.join()
    chain.check(3)


@ranks
def test_failed_passes_do_not_count_among_those_of_a_step():
    with support.sent_buckets(overlapping=True) as sent:
        chain = Chain(sent, True, backward_passes_per_step=3)
        for number in range(6):
            if number % 3 == hvd.rank():
                chain.fail(1000.0, 2, 30 if hvd.rank() == 2 else 0.1)
            chain.step(tf.constant(hvd.rank() + 1.0))
    chain.check(6 * 2)


@ranks
def test_a_failed_pass_leaves_nothing_in_error_feedback():
    x = np.random.default_rng(hvd.rank()).normal(size=(3, *LARGE)).astype(np.float32)
    results = []
    with support.sent_buckets(overlapping=True) as sent:
        for failing in (False, True):
            codec = hvd.Compression.topk()
            chain = Chain(sent, compression=codec)
            for number in range(3):
                if failing and number == hvd.rank() == 1:
                    chain.fail(1000 * x[0], 1, 0.5)
                chain.step(tf.constant(x[number]))
            results.append([weight.numpy() for weight in chain.weights])
    np.testing.assert_array_equal(*results)


@ranks
def test_large_gradients_are_reduced_in_place_once_no_pass_can_fail():
    weight = tf.Variable(tf.ones(LARGE))
    with support.sent_buckets() as sent:
        close(tf.function(lambda x: taped(lambda: weight * x, weight))(tf.ones(LARGE)), 2)
    (flat,) = sent[0].flats
    assert np.shares_memory(flat.source, flat.out)


class Quantize:
    def __init__(self, step):
        self.step = step

    def compress(self, tensor):
        return tf.round(tensor / self.step) * self.step, None

    def decompress(self, tensor, context):
        return tensor


@ranks
def test_each_tape_uses_its_own_compressor_and_options():
    weight = tf.Variable([1.0])

    def gradient(**options):
        return taped(lambda: weight * 0.3 / (hvd.rank() + 1), weight, **options)

    coarse, fine = (
        tf.function(lambda step=step: gradient(compression=Quantize(step))) for step in (1, 0.25)
    )
    for _ in range(2):
        all_close([coarse(), fine(), gradient(compression=Quantize(0.5))], [0, 0.25, 0.5])
        all_close([gradient(), gradient(op=hvd.Sum)], [0.3, 0.9])


@ranks
def test_a_codec_made_anew_for_each_tape_keeps_the_error_feedback():
    x = np.random.default_rng(hvd.rank()).normal(size=LARGE).astype(np.float32)
    kept, results = hvd.Compression.topk(), []
    for make in (lambda: kept, hvd.Compression.topk):
        weight = tf.Variable(tf.zeros(LARGE))
        for _ in range(3):
            codec = make()
            weight.assign_sub(taped(lambda weight=weight: weight * x, weight, compression=codec))
        (hook,) = Users.of(codec).live()
        assert hook.residuals.steps == 3
        results.append(weight.numpy())
    np.testing.assert_array_equal(*results)


@ranks
def test_a_compressor_that_differs_is_blamed_by_global_rank():
    pair, weight = hvd.add_process_set([1, 2]), tf.Variable([1.0])

    class Uneven(Quantize):
        def compress(self, tensor):
            return tf.tile(tensor, [hvd.rank()]), None

    if pair.included():
        with pytest.raises(tf.errors.OpError, match=r"rank 1 sent .*\(1,\).*rank 2 sent .*\(2,\)"):
            taped(lambda: 1 * weight, weight, compression=Uneven(1), process_set=pair)
    calls.barrier()


@ranks
def test_a_tape_keeps_no_variable_alive():
    trunk, head = tf.Variable(1.0), tf.Variable(1.0)
    all_close(taped(lambda head=head: trunk * head, [trunk, head]), [2, 2])
    head = weakref.ref(head)
    gc.collect()
    assert head() is None


@ranks
def test_a_function_that_is_dropped_frees_its_graph_and_its_variables():
    def trial(use):
        collective = getattr(hvd, use) if use.startswith("all") else tf.identity
        weight = tf.Variable([1.0, 2.0])
        optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.25))

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(collective(weight * 1) ** 2)
            tape = hvd.DistributedGradientTape(tape) if use == "tape" else tape
            gradients = tape.gradient(loss, [weight])
            if use == "optimizer":
                optimizer.apply_gradients(zip(gradients, [weight], strict=True))
            return gradients[0]

        first, second = step().numpy()
        assert second == 2 * first > 0
        return weakref.ref(weight), weakref.ref(step.get_concrete_function().graph)

    left = {use: trial(use) for use in ("tape", "optimizer", "allreduce", "allgather")}
    for _ in range(3):  # a graph's finalisers release more
        gc.collect()
    assert not [(use, each()) for use in left for each in left[use] if each() is not None]


@every_mode
@ranks
def test_a_variable_that_is_tied_and_listed_twice(run):
    def gradients(table):
        def loss():
            return tf.reduce_sum(tf.gather(table, [0, 0])) + tf.reduce_sum(tf.transpose(table))

        rows = taped(lambda: tf.gather(table, [hvd.rank()]), [table, table])
        return [*taped(loss, [table, table]), *map(tf.convert_to_tensor, rows)]

    tied, own = np.full(LARGE, 2.0), np.zeros(LARGE)
    tied[0], own[:3] = 6, np.array([[1], [2], [3]]) / 3
    all_close(run(gradients, np.ones(LARGE, np.float32)), [tied, tied, own, own])


@every_mode
@ranks
def test_integer_slices_and_the_same_tensor_twice(run):
    def reduce():
        slices = tf.IndexedSlices(tf.constant([[hvd.rank() + 1]]), tf.constant([0]), [2, 1])
        x = tf.fill(LARGE, hvd.rank() + 1.0)
        average = hvd.allreduce(slices).values
        assert average.dtype.is_floating
        return [average, *hvd.grouped_allreduce([x, x], op=hvd.Sum), x]

    all_close(run(reduce), [[[1 / 3], [2 / 3], [1]], 6, 6, hvd.rank() + 1])


@both_ways
@ranks
def test_the_gradient_of_alltoall_takes_another_float_type(run):
    def gradient(x):
        with tf.GradientTape() as tape:
            y = hvd.alltoall(x)
        return tape.gradient(y, x, tf.fill([3], float(hvd.rank())))

    close(run(gradient, np.ones(3, np.float64)), [0, 1, 2])


@ranks
def test_arguments_that_cannot_be_reduced_name_the_remedy():
    with pytest.raises(ValueError, match=r"RaggedTensor.*to_tensor"):
        hvd.allgather(tf.ragged.constant([[1.0], []]))
    with pytest.raises(ValueError, match=r"SparseTensor.*to_dense"):
        hvd.allreduce(tf.sparse.eye(2))
    weight = tf.Variable([0.0, 0.0], name="pair")
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0))
    if hvd.rank() == 2:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"pair' has shape \(3,\)"):
            optimizer.apply([tf.ones(3)], [weight])
    optimizer.apply([tf.ones(2) * hvd.rank()], [weight])
    close(weight, -1)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("options", [{"op": hvd.Sum}, {"compression": hvd.Compression.fp16}])
@ranks
def test_gradients_replaced_or_scaled_on_one_rank(wrap, options):
    weights = [tf.Variable(0.0), tf.Variable(0.0)]
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), **options)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = 3 * (weights[0] + weights[1])
        first, second = tape.gradient(loss, weights)
        optimizer.apply([tf.constant(9.0), second * 0] if hvd.rank() else [first, second], weights)

    step()
    all_close(weights, np.array([-7, -1]) * (3 if "op" in options else 1))


@both_ways
@pytest.mark.parametrize("sparse_as_dense", [False, True])
@ranks
def test_a_penalty_on_reduced_gradients(run, sparse_as_dense):
    x = np.arange(1.0, 7, dtype=np.float32).reshape(3, 2)
    rows = [[0], [1, 0], [2, 1, 1]]

    def penalised(table, scale, members, wrap):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                losses = [(tf.gather(table, rows[r]) * x[r] * scale) ** 2 for r in members]
                loss = tf.add_n(list(map(tf.reduce_sum, losses))) / len(members)
            first = wrap(inner).gradient(loss, [table, scale])
            penalty = tf.add_n([tf.reduce_sum(tf.convert_to_tensor(g) ** 2) for g in first])
        return list(map(tf.convert_to_tensor, wrap(outer).gradient(penalty, [table, scale])))

    def distributed(tape):
        return hvd.DistributedGradientTape(tape, sparse_as_dense=sparse_as_dense)

    expected = eager(lambda *v: penalised(*v, range(3), lambda tape: tape), x / 10, 0.5)
    all_close(run(lambda *v: penalised(*v, [hvd.rank()], distributed), x / 10, 0.5), expected)


@both_ways
@ranks
def test_jacobians_and_forward_mode(run):
    def derivatives(weight):
        x = tf.constant([[1.0, 2.0]]) * (hvd.rank() + 1)
        with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
            tape.watch(x)
            y = weight**2 * x
        with tf.autodiff.ForwardAccumulator(weight, tf.constant([1.0, 0.0])) as accumulator:
            gradient = taped(lambda: weight**3, weight)
        hessian_product = hvd.allreduce(accumulator.jvp(gradient))
        return [tape.jacobian(y, weight)[0], tape.batch_jacobian(y, x)[0], hessian_product]

    expected = [np.diag([4, 24]), np.diag([1, 9]), [12, 0]]
    all_close(run(derivatives, [1.0, 3.0]), expected)


@both_ways
@ranks
def test_recomputed_and_compiled_passes(run):
    def gradients(weight):
        recomputed = tf.recompute_grad(lambda x: hvd.allreduce(x * x))
        compiled = tf.function(lambda x: x**3, jit_compile=True)
        factor = hvd.rank() + 1.0
        return [taped(lambda f=f: f(factor * weight), weight) for f in (recomputed, compiled)]

    all_close(run(gradients, 2.0), [2 * 4 * (1 + 4 + 9) / 3, 12 * (1 + 16 + 81) / 3])


@ranks
def test_a_commit_inside_an_accumulation_is_refused():
    weight = tf.Variable([1.0])
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1), backward_passes_per_step=2)
    state = hvd.elastic.TensorFlowState([weight])
    optimizer.apply_gradients([(tf.ones(1), weight)])
    with pytest.raises(ValueError, match="gradients are being accumulated"):
        state.commit()
    optimizer.apply_gradients([(tf.ones(1), weight)])
    state.commit()
    calls.barrier()
