"""TensorFlow and JAX on the NCCL transport. When pretending, their CPU counts as the GPU."""

import contextlib
import importlib
from unittest import mock

import numpy as np
import pytest

from hvdp.core import runtime
from hvdp.gradients.reducer import GradientReducer
from hvdp.transport import cuda
from tests.adapters import support
from tests.gpu import ranks

SIZE = 2


@contextlib.contextmanager
def _cpu_as_gpu(framework, setting):
    module = importlib.import_module(f"hvdp.{framework}.device")
    with mock.patch.object(cuda, "DLPACK_GPU", 1), mock.patch.multiple(module, **setting):
        yield


def _run_body(framework, name, pretended, *args):
    """Also returns the transport, and how often the host's transport reduced."""
    setting = {"DEVICE_TYPE": "CPU"} if framework == "tensorflow" else {"PLATFORM": "cpu"}
    host = runtime.communicator().transport
    with (
        _cpu_as_gpu(framework, setting) if pretended else contextlib.nullcontext(),
        mock.patch.object(host, "allreduce", wraps=host.allreduce) as on_host,
    ):
        if framework == "jax" and not pretended:
            import jax

            gpus = jax.local_devices()
            jax.config.update("jax_default_device", gpus[runtime.local_rank() % len(gpus)])
        globals()[name](*args)
    return ranks.transport_name(), on_host.call_count


@pytest.fixture
def on_nccl(gpus):
    def run(framework, body, *args):
        pretended = gpus.func is ranks.on_pretend_gpus
        results = gpus(SIZE, _run_body, framework, body.__name__, pretended, *args, torch=False)
        if gpus.count >= SIZE:
            assert results == [("NCCL", 0)] * SIZE

    return run


def values(rank, rows=4):
    return np.arange(rows * 2, dtype="float32").reshape(rows, 2) + 10 * rank


def expected_results():
    me, everyone = runtime.rank(), [values(rank) for rank in range(SIZE)]
    return [
        np.mean(everyone, 0),
        np.max(everyone, 0) * 2,
        np.mean(everyone, 0)[0, 0],
        np.concatenate(everyone),
        everyone[1],
        np.concatenate([np.split(each, SIZE)[me] for each in everyone]),
        np.split(np.mean(everyone, 0), SIZE)[me],
    ]


def collectives(hvd, x):
    return [
        hvd.allreduce(x),
        hvd.allreduce(x, op=hvd.Max, postscale_factor=2.0),
        hvd.allreduce(x[0, 0]),
        hvd.allgather(x),
        hvd.broadcast(x, 1),
        hvd.alltoall(x),
        hvd.reducescatter(x),
    ]


def tensorflow_collectives():
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    x = tf.constant(values(hvd.rank()))
    traced = tf.function(lambda x: collectives(hvd, x), autograph=False)
    for results in (collectives(hvd, x), traced(x), traced(x)):
        support.all_close(results, expected_results())
    support.close(x, values(hvd.rank()))
    support.close(hvd.allgather(tf.cast(x[: hvd.rank()], tf.bfloat16)), values(1, 1))
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(hvd.allreduce(x)) * hvd.rank()
    support.close(tape.gradient(total, x), np.full((4, 2), 0.5))


def tensorflow_training(traced, compression):
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    tf.config.experimental.enable_tensor_float_32_execution(False)
    variables = list(map(tf.Variable, support.weights()))
    table = tf.Variable(np.zeros((3, 2), "float32"))

    def step(x, y):
        w1, b1, w2, b2 = variables
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)
            loss += tf.reduce_sum(tf.gather(table, [hvd.rank()]))
        tape = hvd.DistributedGradientTape(tape, compression=getattr(hvd.Compression, compression))
        *dense, sparse = tape.gradient(loss, [*variables, table])
        for variable, gradient in zip(variables, dense, strict=True):
            variable.assign_sub(0.1 * gradient)
        return tf.convert_to_tensor(sparse)

    step = tf.function(step, autograph=False) if traced else step
    for batch in support.my_batches(3):
        support.close(step(*batch), [[0.5] * 2, [0.5] * 2, [0] * 2])
    tolerance = 1e-5 if compression == "none" else 1e-3
    support.all_close(variables, support.one_process(3, momentum=0), tolerance)
    assert not shelved()


def shelved():
    from hvdp.keras.compat import instances
    from hvdp.tensorflow.device import Shelf

    return [value for shelf in instances(Shelf) for value in shelf._values]


def tensorflow_failed_steps():
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    shared, rare = tf.Variable(1.0), tf.Variable(1.0)

    def step(lopsided):
        with tf.GradientTape() as tape:
            loss = shared + (0 if lopsided and hvd.rank() else rare)
        return hvd.DistributedGradientTape(tape).gradient(loss, [shared, rare])[0]

    step = tf.function(step, autograph=False)
    for _ in range(3):
        refused = pytest.raises(tf.errors.FailedPreconditionError, match="unconnected_gradients")
        with refused if hvd.rank() else contextlib.nullcontext():
            step(True)
        assert not shelved()
    support.close(step(False), 1)


def jax_collectives():
    import jax

    import hvdp.jax as hvd

    x = jax.numpy.asarray(values(hvd.rank()))
    traced = jax.jit(lambda x: collectives(hvd, x))
    for results in (collectives(hvd, x), traced(x), traced(x)):
        support.all_close(results, expected_results())
    support.close(x, values(hvd.rank()))
    support.close(hvd.allgather(x[: hvd.rank()].astype("bfloat16")), values(1, 1))
    gradient = jax.jit(jax.grad(lambda x: hvd.allreduce(x).sum() * hvd.rank()))(x)
    support.close(gradient, np.full((4, 2), 0.5))


def jax_training(traced, compression):
    import jax
    import optax

    import hvdp.jax as hvd

    how = getattr(hvd.Compression, compression)
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1, momentum=0.9), compression=how)

    def loss(parameters, x, y):
        w1, b1, w2, b2 = parameters
        return ((jax.numpy.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2).mean()

    def step(parameters, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(parameters, x, y), state)
        return optax.apply_updates(parameters, updates), state

    step = jax.jit(step) if traced else step
    parameters = support.weights()
    state = optimizer.init(parameters)
    with jax.default_matmul_precision("highest"):
        for batch in support.my_batches(3):
            parameters, state = step(parameters, state, *batch)
    support.all_close(parameters, support.one_process(3), 1e-5 if compression == "none" else 1e-3)


def counted_sums(framework):
    """Sums beyond float16's range, with a count, in a job and for a rank that is alone."""
    hvd = importlib.import_module(f"hvdp.{framework}")

    def mean(total, count, **options):
        if framework == "jax":
            import optax

            optimizer = hvd.DistributedOptimizer(optax.identity(), **options)
            return optimizer.update(total, (), count=count)[0]
        import tensorflow as tf

        weight = tf.Variable(tf.zeros_like(total))
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            loss = weight * total
        return tape.gradient(loss, weight, count=count)

    total, count = np.full(300, 1e6, "float32"), 500 + 1000 * hvd.rank()
    for compression in (hvd.Compression.fp16, hvd.Compression.int8()):
        support.close(mean(total, count, compression=compression), np.full(300, 1000), 1e-3)
    with mock.patch.object(GradientReducer, "bind", return_value=None):
        support.close(mean(total, count), total / count)


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_counts_with_fp16_and_int8(gpus, framework):
    pretended = gpus.func is ranks.on_pretend_gpus
    gpus(SIZE, _run_body, framework, "counted_sums", pretended, framework, torch=False)


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_collectives(on_nccl, framework):
    on_nccl(framework, globals()[f"{framework}_collectives"])


@pytest.mark.parametrize(
    ("traced", "compression"), [(False, "fp16"), (True, "none"), (True, "fp16")]
)
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_training_equals_one_process(on_nccl, framework, traced, compression):
    on_nccl(framework, globals()[f"{framework}_training"], traced, compression)


def test_failed_tensorflow_steps_leave_no_gradients_behind(on_nccl):
    on_nccl("tensorflow", tensorflow_failed_steps)
