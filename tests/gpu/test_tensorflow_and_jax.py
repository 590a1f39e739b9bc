"""TensorFlow and JAX on the NCCL transport. When pretending, their CPU counts as the GPU."""

import contextlib
import importlib
import re
import types
from unittest import mock

import numpy as np
import pytest

from hvdp.core import runtime
from hvdp.gradients.reducer import GradientReducer
from hvdp.transport import cuda
from tests.adapters import support
from tests.gpu import ranks, stand_in, streams

pytestmark = pytest.mark.xdist_group("gpu")

SIZE = 2


class _Buffer:
    """Stands for one of XLA's buffers on a GPU. It holds rubbish until its stream has filled it."""

    def __init__(self, real):
        self.real, self.shape, self.dtype = np.asarray(real), real.shape, real.dtype
        self.bytes = np.full(self.real.nbytes, 0x7F, np.uint8)
        self.values = self.bytes.view(self.dtype).reshape(self.shape)

    def __dlpack__(self):
        return self.bytes.__dlpack__()


def _on_a_stream(buffer_callback):
    """As on a GPU, the kernels before and after a callback are only queued when it runs."""

    def wrap(callback, shapes, **options):
        def on_stream(_, outs, *inputs):
            stream = streams.default
            outs, inputs = list(map(_Buffer, outs)), list(map(_Buffer, inputs))
            stream.put(lambda: [np.copyto(each.values, each.real) for each in inputs])
            try:
                callback(types.SimpleNamespace(stream=stream.cuda_stream), outs, *inputs)
            finally:
                stream.put(lambda: [np.copyto(each.real, each.values) for each in outs])
                stream.put(lambda: [each.bytes.fill(0x7F) for each in inputs])
                stream.synchronize()

        return buffer_callback(on_stream, shapes, **options)

    return wrap


@contextlib.contextmanager
def _cpu_as_gpu(framework):
    module = importlib.import_module(f"hvdp.{framework}.device")
    if framework == "jax":
        setting = {"PLATFORM": "cpu", "buffer_callback": _on_a_stream(module.buffer_callback)}
    else:
        config, setting = module.tf.config, {"DEVICE_TYPE": "CPU"}
        (cpu,) = config.list_physical_devices("CPU")  # each rank sees one "GPU" for every rank
        config.set_logical_device_configuration(cpu, [config.LogicalDeviceConfiguration()] * SIZE)
    with mock.patch.object(cuda, "DLPACK_GPU", 1), mock.patch.multiple(module, **setting):
        yield


def _run_body(framework, name, pretended, *args):
    """Also returns the transport, and how often the host reduced what NCCL has a type for."""
    host = runtime.communicator().transport
    with (
        _cpu_as_gpu(framework) if pretended else contextlib.nullcontext(),
        mock.patch.object(host, "allreduce", wraps=host.allreduce) as on_host,
    ):
        if framework == "jax" and not pretended:
            import jax

            gpus = jax.local_devices()
            jax.config.update("jax_default_device", gpus[runtime.local_rank() % len(gpus)])
        globals()[name](*args)
    return ranks.transport_name(), sum(
        any(array.dtype.kind != "c" for array in call.args[0]) for call in on_host.call_args_list
    )


@pytest.fixture
def on_nccl(gpus):
    def run(framework, body, *args):
        pretended = gpus.func is ranks.on_pretend_gpus
        results = gpus(SIZE, _run_body, framework, body.__name__, pretended, *args, torch=False)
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


def tensorflow_devices():
    import tensorflow as tf

    import hvdp.tensorflow as hvd
    from hvdp.tensorflow.device import DEVICE_TYPE

    made, zeros = set(), tf.zeros

    def noting_zeros(*arguments):
        made.add((tensor := zeros(*arguments)).device.rpartition("device:")[2])
        return tensor

    traced = tf.function(hvd.allreduce, autograph=False).get_concrete_function(tf.ones(3))
    with mock.patch.object(tf, "zeros", noting_zeros):
        support.close(traced(tf.ones(3) * hvd.rank()), [0.5] * 3)
    count = len(tf.config.list_logical_devices(DEVICE_TYPE))
    assert made == {f"{DEVICE_TYPE}:{hvd.local_rank() % count}"}


def reducing(framework, traced, gradients, **options):
    """A function that reduces these gradients, of which some may be None in TensorFlow."""
    hvd = importlib.import_module(f"hvdp.{framework}")
    if framework == "jax":
        import jax
        import optax

        optimizer = hvd.DistributedOptimizer(optax.identity(), **options)
        update = jax.jit(optimizer.update) if traced else optimizer.update
        return lambda: jax.block_until_ready(update(gradients, ())[0])
    import tensorflow as tf

    weights = [tf.Variable(np.zeros(2, "f") if g is None else np.zeros_like(g)) for g in gradients]

    def step():
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            pairs = zip(weights, gradients, strict=True)
            losses = [weight * each for weight, each in pairs if each is not None]
        return tape.gradient(losses, weights)

    return tf.function(step, autograph=False) if traced else step


def launches_for_few_and_many(framework, traced, compression):
    from hvdp.compression import Compression

    def launches(count):
        gradients = [np.full(3, at + runtime.rank(), "float32") for at in range(count)]
        options = {"compression": getattr(Compression, compression), "groups": 2}
        step = reducing(framework, traced, gradients, **options)
        step()
        streams.counts.clear()
        # As if XLA were capturing a graph, which a wait for all of the streams would break.
        spy = mock.patch.object(cuda, "gpu_address", wraps=cuda.gpu_address)
        with spy as exports, streams.capturing():
            support.all_close(step(), [np.full(3, at + 0.5) for at in range(count)])
        names = ("ncclAllReduce", "cuMemcpyAsync", "cuStreamSynchronize", "cuEventSynchronize")
        return [streams.counts[name] for name in names], exports.call_count

    few = launches(4)
    assert few == launches(16) and few[0][0] == 2


def mixed_gradients(framework, traced):
    """Seeded shapes and dtypes in several buckets, with scalars and empty tensors among them."""
    rng, dtypes = np.random.default_rng(5), ["float32", "float16", "float32", "complex64"]
    shapes = [(), (0, 3), *(rng.integers(1, 4, rng.integers(1, 4)) for _ in range(8))]
    drawn = [rng.integers(9, size=(SIZE, *s)).astype(rng.choice(dtypes)) for s in shapes]
    drawn = [each for each in drawn if framework == "jax" or each.dtype.kind == "f"]
    mine, means = [np.array(each[runtime.rank()]) for each in drawn], [a.mean(0) for a in drawn]
    if framework == "tensorflow" and not traced:
        mine.insert(3, None if runtime.rank() else np.full(2, 4, "f"))
        means.insert(3, np.full(2, 2, "f"))
    results = reducing(framework, traced, mine, groups=3)()
    for result, mean in zip(results, means, strict=True):
        np.testing.assert_array_equal(np.asarray(result), mean, strict=True)


def nan_in_a_pack(framework):
    support.restart_with(HOROVOD_CHECK_FINITE="1")
    gradients = [np.ones(3, "float32") for _ in range(3)]
    gradients[1][2] = np.nan if runtime.rank() else 1
    with mock.patch("hvdp.gradients.finite.notice") as notice:
        reducing(framework, True, gradients)()
    said = [call.args[0] for call in notice.call_args_list]
    assert len(said) == (runtime.rank() == 0)
    assert all(
        re.search(r"that of '\W*(grad_)?1\b.*', which is NaN on rank 1\.", s) for s in said
    ), said


def aborted_collective(framework):
    """The link fails once the collective is on the GPU, so only the wait can notice."""
    step = reducing(framework, True, [np.ones(3, "float32")])
    step()
    (nccl,) = stand_in.communicators.values()

    def fail(steps):
        nccl.error = stand_in.REMOTE_ERROR
        run(steps)

    run, nccl._run = nccl._run, fail
    with pytest.raises(Exception, match=r"NCCL failed|NCCL_DEBUG"):
        step()
    if framework == "jax":
        importlib.import_module("hvdp.jax.bridge").wait_for_effects()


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


def test_tensorflow_graphs_use_the_gpu_of_their_rank(on_nccl):
    on_nccl("tensorflow", tensorflow_devices)


@pytest.mark.parametrize(("traced", "compression"), [(False, "none"), (True, "fp16")])
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_launches_do_not_grow_with_the_tensors(pretending, framework, traced, compression):
    arguments = (framework, "launches_for_few_and_many", True, framework, traced, compression)
    pretending(SIZE, _run_body, *arguments, torch=False)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_gradients_of_mixed_shapes_and_dtypes(on_nccl, framework, traced):
    on_nccl(framework, mixed_gradients, framework, traced)


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_the_step_whose_collective_is_aborted_raises(pretending, framework):
    pretending(SIZE, _run_body, framework, "aborted_collective", True, framework, torch=False)


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_check_finite_finds_the_tensor_within_a_pack(pretending, framework):
    pretending(SIZE, _run_body, framework, "nan_in_a_pack", True, framework, torch=False)
