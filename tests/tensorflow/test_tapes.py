import time

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import hvdp.tensorflow as hvd
from hvdp.core import calls
from hvdp.tensorflow import bridge
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, close, my_batches, ranks
from tests.adapters.trainers import tf_loss
from tests.tensorflow.modes import eager, every_mode, session, traced

pytestmark = pytest.mark.xdist_group("adapters")


def taped(loss, sources, **options):
    with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
        value = loss() * (hvd.rank() + 1)
    return tape.gradient(value, sources)


@every_mode
@ranks
def test_sources_of_every_kind(run):
    def gradients(used, unused, half):
        x = tf.constant(3.0)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            loss = (tf.reduce_sum(used) * x + tf.cast(half, tf.float32)) * (hvd.rank() + 1)
        tape = hvd.DistributedGradientTape(tape)
        assert isinstance(tape, tf.GradientTape)
        nested = tape.gradient(loss, {"a": [used, unused, half], "x": x})
        assert nested["a"][1] is None and nested["a"][0].shape == [2]
        again = tape.gradient(loss, [used, unused, half], 2.0, use_generic_names=True)[0]
        twice = tape.gradient(loss, [used, unused, half], 3.0, use_generic_names=True)[0]
        return [nested["a"][0], nested["a"][2], nested["x"], again, twice]

    all_close(run(gradients, [1.0, 2.0], 1.0, ml_dtypes.bfloat16(1)), [6, 2, 6, 12, 18])


@every_mode
@pytest.mark.parametrize("sparse_as_dense", [False, True])
@ranks
def test_embedding_gradients(run, sparse_as_dense):
    def gradient(table):
        rows = [0] + [hvd.rank()] * hvd.rank()
        found = taped(lambda: 3 * tf.gather(table, rows), table, sparse_as_dense=sparse_as_dense)
        assert isinstance(found, tf.IndexedSlices) != sparse_as_dense
        return tf.convert_to_tensor(found)

    close(run(gradient, np.ones((4, 1), np.float32)), [[6], [2], [6], [0]])


@pytest.mark.parametrize("run", [eager, traced])
@ranks
def test_a_gradient_that_is_sparse_on_some_ranks(run):
    table = tf.Variable(tf.ones([2, 1]))

    def loss():
        return 3 * (tf.gather(table, [1]) if hvd.rank() else table)

    close(run(lambda: tf.convert_to_tensor(taped(loss, table))), [[1], [6]])


@ranks
def test_a_variable_that_only_some_ranks_use():
    shared, rare = tf.Variable(1.0), tf.Variable(1.0)

    def gradients():
        return taped(lambda: shared + (0 if hvd.rank() else 3 * rare), [shared, rare])

    all_close(gradients(), [2, 1])
    if hvd.rank():
        with pytest.raises(tf.errors.FailedPreconditionError, match="unconnected_gradients"):
            tf.function(gradients)()
    else:
        all_close(tf.function(gradients)(), [2, 1])


@pytest.mark.parametrize("run", [eager, traced])
@ranks
def test_different_models_are_an_error_and_the_job_goes_on(run):
    odd, even = tf.Variable(tf.ones(2 + hvd.rank() // 2), name="odd"), tf.Variable(1.0)
    with pytest.raises(tf.errors.FailedPreconditionError, match="odd"):
        run(lambda: taped(lambda: odd * even, [odd, even], groups=2))
    close(run(lambda: taped(lambda: 1 * even, even)), 2)


@pytest.mark.parametrize("run", [eager, traced])
@pytest.mark.parametrize("scale", [True, False])
@ranks
def test_local_layers(run, scale):
    local, shared = tf.keras.layers.Dense(1, use_bias=False), tf.Variable(1.0)
    local.build((1, 1))

    def gradients():
        with tf.GradientTape() as tape:
            loss = (local(tf.ones([1, 1])) + shared) * (hvd.rank() + 1)
        tape = hvd.PartialDistributedGradientTape(
            tape, local_layers=local, scale_local_gradients=scale
        )
        own, others = tape.get_local_and_global_gradients(loss, [local.kernel, shared])
        assert own[0][0] is local.kernel and others[0][0] is shared
        return [own[0][1], others[0][1]]

    all_close(run(gradients), [(hvd.rank() + 1) / (3 if scale else 1), 2])
    with pytest.raises(ValueError, match="local_layers"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=[shared])


class Doubling:
    @staticmethod
    def compress(tensor):
        return tf.cast(tensor, tf.float64) * 2, tensor.dtype

    @staticmethod
    def decompress(tensor, ctx):
        return tf.cast(tensor, ctx)


@every_mode
@ranks
def test_options(run):
    def gradients(a, b, c):
        return [
            taped(lambda: 1 * b, b, compression=Doubling),
            taped(lambda: a[hvd.rank()], a, op=hvd.Adasum),
            *taped(lambda: a[0] + b + c, [a, b, c], groups=[[a, c]]),
        ]

    with support.sent_buckets() as sent:
        all_close(run(gradients, [1.0, 1, 1], 1.0, 1.0), [4, [1, 2, 3], [2, 0, 0], 2, 2])
    assert sorted(len(bucket.specs) for bucket in sent) == [1, 1, 2]
    for wrong in ({"groups": -1}, {"op": hvd.Sum, "gradient_predivide_factor": 2}):
        with pytest.raises(ValueError, match=next(reversed(wrong))):
            hvd.DistributedGradientTape(tf.GradientTape(), **wrong)


@pytest.mark.parametrize("run", [eager, traced])
@ranks
def test_reduced_gradients_can_be_differentiated(run):
    weight = tf.Variable(2.0)

    def second():
        with tf.GradientTape() as outer:
            first = taped(lambda: weight**3, weight)
        return [first, outer.gradient(first, weight)]

    all_close(run(second), [24, 12 * (hvd.rank() + 1)])


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("between", ["nothing", "clipping", "another tape"])
@ranks
def test_tape_and_optimizer_together_reduce_once(wrap, between):
    variables = list(map(tf.Variable, support.weights()))
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1, 0.9), op=hvd.Sum)

    @wrap
    def backward(x, y):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf_loss(variables, x, y)
        gradients = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, variables)
        if between == "clipping":
            gradients, _ = tf.clip_by_global_norm(gradients, 2.0)
        elif between == "another tape":  # so these are local, and must not pass for reduced
            gradients = tape.gradient(loss, variables)
        optimizer.apply(gradients, variables)

    with support.sent_buckets() as sent:
        for x, y in my_batches(4):
            backward(tf.constant(x), tf.constant(y))
    assert len(sent) == (8 if between == "another tape" else 4)
    all_close(variables, support.one_process(4, 3, clip=2.0 if between == "clipping" else None))
    assert_identical(variables)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "traced"])
@ranks
def test_large_gradients_that_are_kept_survive_later_steps(wrap):
    weight = tf.Variable(tf.ones(100_000))
    step = wrap(lambda factor: taped(lambda: weight * factor, weight))
    kept = [step(tf.constant(1.0)), step(tf.constant(2.0))[16:]]
    for _ in range(5):
        close(step(tf.constant(9.0)), 18)
    all_close(kept, [2, 4])


@pytest.mark.parametrize("source", ["twins", "constant", "argument", "variable"])
@ranks
def test_reducing_in_place_leaves_what_others_see_alone(source):
    local = np.full(100_000, hvd.rank() + 1, np.float32)
    first, second, stored = (tf.Variable(value) for value in (0 * local, 0 * local, local))
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Sum)

    @tf.function
    def step(argument):
        sources = {"twins": argument + 0 * first, "constant": tf.constant(local)}
        gradient = (sources | {"argument": argument, "variable": stored})[source]
        optimizer.apply([gradient, gradient], [first, second])
        return tf.identity(gradient) if source != "twins" else argument

    argument = tf.constant(local)
    for _ in range(2):
        close(step(argument), local)
    all_close([first, second, stored, argument], [-12, -12, local, local])


@ranks
def test_buckets_leave_during_the_backward_pass():
    first, last = tf.Variable(1.0), tf.Variable(1.0)
    overlapped = []

    @tf.custom_gradient
    def watched(x):
        def backward(gradient):
            # Waits on a thread of its own, as a GPU's stream would.
            return bridge.blocking_call(wait_for_a_bucket, [gradient], [tf.float32])[0]

        return x, backward

    def wait_for_a_bucket(gradient):
        for _ in range(3000):
            if sent or not overlapped:
                break
            time.sleep(0.01)
        overlapped.append([spec.name for bucket in sent for spec in bucket.specs])
        return [gradient]

    step = tf.function(lambda: taped(lambda: watched(1 * first) * last, [first, last], groups=2))
    for _ in range(2):  # the ranks agree on the buckets in the first step
        with support.sent_buckets(overlapping=True) as sent:
            all_close(step(), [2, 2])
    assert overlapped == [[], ["1.Variable"]]


@ranks
def test_two_v1_optimizers_whose_gradients_are_ready_in_different_orders():
    def train():
        variables = [tf.Variable(1.0), tf.Variable(2.0)]
        gate, results = tf.constant(0.0), []
        optimizers = [
            hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1)) for _ in "ab"
        ]
        slow = tf.reduce_sum(tf.linalg.inv(tf.eye(300) + tf.random.uniform([300, 300]) * gate))
        for number, (weight, optimizer) in enumerate(zip(variables, optimizers, strict=True)):
            delay = slow / 300 if number == hvd.rank() % 2 else 1.0
            results += optimizer.compute_gradients(delay * weight**2 * (hvd.rank() + 1), [weight])
        return [gradient for gradient, _ in results]

    all_close(session(train), [4, 8])


@ranks
def test_the_v1_optimizer_delegates_and_exempts_local_variables():
    def train():
        shared, local = tf.Variable(0.0), tf.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.MomentumOptimizer(1.0, 0.5))
        optimizer.register_local_var(local)
        with tf.control_dependencies([optimizer.minimize((shared + local) * (hvd.rank() + 1))]):
            values = [shared.read_value(), local.read_value()]
        assert isinstance(optimizer, tf.compat.v1.train.Optimizer)
        assert optimizer.get_name() == "DistributedMomentumOptimizer"
        assert optimizer.get_slot_names() == ["momentum"] and len(optimizer.variables()) == 2
        assert optimizer.get_slot(shared, "momentum").shape == []
        return values

    all_close(session(train), [-2, -(hvd.rank() + 1) / 3])
    plain = tf.compat.v1.train.GradientDescentOptimizer(1)
    with pytest.raises(ValueError, match="graph mode"):
        hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    with pytest.raises(ValueError, match="Adasum"):
        hvd.DistributedOptimizer(plain, op=hvd.Adasum, average_aggregated_gradients=True)
    with pytest.raises(ValueError, match="Adasum"):
        hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), op=hvd.Adasum)


@pytest.mark.parametrize("passes", [1, 2])
@ranks
def test_adasum_combines_the_changes_to_the_weights(passes):
    with tf.Graph().as_default(), tf.compat.v1.Session() as running:
        apart, alike = tf.Variable(tf.ones(3)), tf.Variable(1.0)
        plain = tf.compat.v1.train.GradientDescentOptimizer(0.25)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Adasum, backward_passes_per_step=passes)
        step = optimizer.minimize(apart[hvd.rank()] * (hvd.rank() + 1) + alike)
        running.run(tf.compat.v1.global_variables_initializer())
        for _ in range(2):
            running.run(step)
        all_close(running.run([apart, alike]), [[0.5, 0, -0.5], 0.5])


@ranks
def test_accumulated_slices_need_sparse_as_dense():
    table = tf.Variable(tf.zeros([3, 1]))
    pairs = [(tf.IndexedSlices(tf.ones([1, 1]) * 3, [hvd.rank()], [3, 1]), table)]
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    with pytest.raises(ValueError, match="sparse_as_dense"):
        hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), **options).apply_gradients(pairs)
    plain = tf.keras.optimizers.SGD(1.0)
    optimizer = hvd.DistributedOptimizer(plain, sparse_as_dense=True, **options)
    for expected in (0, -1):
        optimizer.apply_gradients(pairs)
        close(table, expected)


@ranks
def test_a_traced_step_follows_the_job_from_one_rank_to_three():
    rank, weight = hvd.rank(), tf.Variable(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = weight * (rank + 1)
        return hvd.DistributedGradientTape(tape).gradient(loss, weight), hvd.size_op()

    calls.barrier()
    hvd.shutdown()
    hvd.init(comm=[rank])
    all_close(step(), [rank + 1, 1])
    hvd.shutdown()
    hvd.init()
    all_close(step(), [2, 3])
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])
@ranks
def test_sync_batch_norm_equals_one_process(pool, tmp_path):
    rows = np.cumsum(range(hvd.size() + 1)) * 2  # of unequal batches
    mine = slice(*rows[hvd.rank() : hvd.rank() + 2])
    x, upstream = np.random.default_rng(0).normal(5, 2, (2, rows[-1], 3, 2)).astype(np.float32)

    def train(layer, x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return [y, tape.gradient(y, x, upstream)]

    plain = tf.keras.layers.BatchNormalization()
    expected = [each[mine] for each in train(plain, tf.constant(x), tf.constant(upstream))]
    for function in (train, tf.function(train)):
        layer = hvd.SyncBatchNormalization()
        all_close(
            function(layer, tf.constant(x[mine]), tf.constant(upstream[mine])), expected, 1e-4
        )
        all_close(layer.get_weights(), plain.get_weights())
    assert layer.name.startswith("sync_batch_normalization")
    inference = tf.function(lambda x: layer(x, training=False)).get_concrete_function(x)
    assert "PyFunc" not in str(inference.graph.as_graph_def())
    path = str(tmp_path / f"{hvd.rank()}.keras")
    tf.keras.Sequential([tf.keras.Input((3, 2)), layer]).save(path)
    assert isinstance(tf.keras.models.load_model(path).layers[0], hvd.SyncBatchNormalization)
    with pytest.raises(ValueError, match="fused"):
        hvd.SyncBatchNormalization(fused=None)
