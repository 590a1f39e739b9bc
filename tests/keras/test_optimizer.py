import contextlib
import io
import sys
import zipfile
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.keras.backend import keras
from hvdp.keras.hooks import options_of
from tests.adapters import support
from tests.adapters.support import (
    all_close,
    assert_identical,
    close,
    my_batches,
    one_process,
    ranks,
)
from tests.adapters.trainers import fit, jax_loss, keras_model

pytestmark = pytest.mark.xdist_group("adapters")

keras_3 = pytest.mark.parametrize("pool", ["tensorflow", "torch", "jax"])
on_tensorflow = pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])


def sgd(**options):
    return keras.optimizers.SGD(0.1, 0.9, **options)


def trained(optimizer, batches, **options):
    model = keras_model(support.weights())
    model.compile(optimizer, "mse", **options)
    fit(model, batches)
    return model


def in_one_process(train, *arguments):
    """The weights. Tracing takes most of a test's time, so one rank finds them for all."""
    return hvd.broadcast_object(None if hvd.rank() else train(*arguments).get_weights())


def check(model, expected, tolerance=1e-5):
    all_close(model.get_weights(), expected, tolerance)
    assert_identical(model.get_weights())


@ranks
def test_adam_with_averaged_weights_and_several_steps_per_execution(pool):
    def adam():
        return keras.optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5, clipnorm=0.3)

    model = trained(hvd.DistributedOptimizer(adam()), my_batches(4), steps_per_execution=2)
    check(model, in_one_process(trained, adam(), support.joined_batches(4)), 1e-4)
    assert type(model.optimizer) is type(adam())
    if pool in ("tensorflow", "tf-keras"):
        assert len(model.optimizer.variables()) == len(model.optimizer.variables) > 8


@keras_3
@ranks
def test_the_optimizers_own_accumulation_communicates_only_on_updates(pool):
    for scaled in (False, True):
        optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=3))
        if scaled:  # with a scale that changes inside a window
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 4.0, 2)
        with support.sent_buckets() as sent:
            check(trained(optimizer, my_batches(7)), one_process(7, 1 / 3, passes=3))
        assert len(sent) == 2
    with pytest.raises(ValueError, match="Use one"):
        hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2), backward_passes_per_step=2)


@pytest.mark.parametrize(
    ("pool", "order"),
    [
        *product(["torch", "tf-keras"], ["inside", "outside"]),
        *product(support.POOLS, ["automatic", "accumulating"]),
    ],
)
@ranks
def test_an_overflow_on_one_rank_makes_all_skip_the_step(pool, order):
    scaler, passes = keras.mixed_precision.LossScaleOptimizer, 2 if order == "accumulating" else 1
    batches, joined = my_batches(3 * passes), support.joined_batches(3 * passes)
    if hvd.rank() == 1:
        batches[passes][1][0, 0] = np.inf
    del joined[passes : 2 * passes]
    keras.mixed_precision.set_global_policy("mixed_float16" if order == "automatic" else "float32")
    try:
        if order == "outside":
            optimizer = hvd.DistributedOptimizer(scaler(sgd()))
        else:
            optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=passes)
        model = trained(
            optimizer if order in ("outside", "automatic") else scaler(optimizer), batches
        )
    finally:
        keras.mixed_precision.set_global_policy("float32")
    outer = model.optimizer
    assert (outer.loss_scale if pool == "tf-keras" else outer.dynamic_scale).numpy() == 2**14
    check(
        model, one_process(0, passes=passes, batches=joined), 5e-3 if order == "automatic" else 1e-5
    )


@pytest.mark.quick
@ranks
def test_a_saved_model_opens_in_plain_keras_and_resumes_distributed(pool, tmp_path):
    path, batches = str(tmp_path / f"{hvd.rank()}.keras"), my_batches(4)
    trained(hvd.DistributedOptimizer(sgd()), batches[:2]).save(path)
    plain = keras.models.load_model(path)
    assert type(plain.optimizer) is type(sgd()) and options_of(plain.optimizer) is None
    with zipfile.ZipFile(path) as archive:
        assert b"hvdp" not in archive.read("config.json")
    model = hvd.load_model(path)
    fit(model, batches[2:])
    check(model, one_process(4))


@support.both_packages
@ranks
def test_a_custom_optimizer_is_loaded(pool, tmp_path):
    class Own(keras.optimizers.SGD):
        pass

    path, batches = str(tmp_path / f"{hvd.rank()}.keras"), my_batches(2)
    trained(hvd.DistributedOptimizer(Own(0.1, 0.9)), batches[:1]).save(path)
    model = hvd.load_model(path, custom_optimizers=[Own])
    fit(model, batches[1:])
    assert type(model.optimizer) is Own
    check(model, one_process(2))


@support.each_framework
@ranks
def test_local_layers_are_neither_reduced_nor_broadcast(pool):
    start = [*support.weights()[:2], *support.weights(hvd.rank())[2:]]
    model = keras_model(start)
    head = model.layers[-1]
    model.compile(hvd.PartialDistributedOptimizer(sgd(), local_layers=[head]), "mse")
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=head.kernel)
    callback.register_local_var(head.bias)
    fit(model, my_batches(1), callbacks=[callback])
    local = support.gradients(start, *my_batches(1)[0])
    shared = np.mean(hvd.allgather_object(local[0]), axis=0)
    close(model.get_weights()[0], start[0] - 0.1 * shared)
    close(model.get_weights()[2], start[2] - 0.1 * local[2] / hvd.size())


@ranks
def test_embeddings(pool):
    def train(optimizer, rows):
        table = keras.layers.Embedding(8, 2, embeddings_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), table])
        model.compile(optimizer, "mse")
        fit(model, [(np.array(rows) % 3 + step, np.outer(rows, [1.0, 2.0])) for step in range(2)])
        return model

    model = train(hvd.DistributedOptimizer(sgd()), range(2 * hvd.rank(), 2 * hvd.rank() + 2))
    check(model, in_one_process(train, sgd(), range(2 * hvd.size())))


@keras_3
@ranks
def test_variables_that_their_gradient_overwrites_get_the_largest(pool):
    largest, ordinary = keras.Variable(0.0), keras.Variable(0.0)
    largest.overwrite_with_gradient = True
    value = keras.ops.convert_to_tensor(hvd.rank() + 1.0)
    hvd.DistributedOptimizer(sgd(), op=hvd.Sum).apply([value, value], [largest, ordinary])
    all_close([largest.numpy(), ordinary.numpy()], [hvd.size(), -0.1 * sum(range(hvd.size() + 1))])


def with_custom_step(distributed_tape):
    import tensorflow as tf

    from hvdp.tensorflow import DistributedGradientTape

    class Custom(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            if distributed_tape:
                tape = DistributedGradientTape(tape, op=hvd.Sum)
            gradients = [g / hvd.size() for g in tape.gradient(loss, self.trainable_weights)]
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"loss": hvd.allreduce(loss)}

    inner = keras_model(support.weights())
    return Custom(inner.inputs[0], inner.outputs[0])


@on_tensorflow
@pytest.mark.parametrize("distributed_tape", [False, True])
@ranks
def test_a_custom_train_step_reduces_once(pool, distributed_tape):
    model = with_custom_step(distributed_tape)
    model.compile(hvd.DistributedOptimizer(sgd(), op=hvd.Sum))
    with support.sent_buckets() as sent:
        history = fit(model, my_batches(3)).history
    assert len(sent) == 3
    check(model, one_process(3))
    assert_identical([history["loss"]])


@ranks(pool="jax")
def test_a_stateless_loop_on_jax():
    import jax

    model, optimizer = keras_model(support.weights()), hvd.DistributedOptimizer(sgd())
    optimizer.build(model.trainable_variables)

    @jax.jit
    def step(weights, state, x, y):
        return optimizer.stateless_apply(state, jax.grad(jax_loss)(weights, x, y), weights)

    values = jax.tree.map(lambda v: v.value, (model.trainable_variables, optimizer.variables))
    for x, y in my_batches(3):
        values = step(*values, x, y)
    all_close(values[0], one_process(3))


@ranks(pool="torch")
def test_jit_compile_on_pytorch_reduces_every_step():
    import torch

    # Tracing is what might lose the reduction; generating code would only take long.
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="eager")):
        model = trained(hvd.DistributedOptimizer(sgd()), my_batches(3), jit_compile=True)
    assert model.jit_compile
    check(model, one_process(3))


@on_tensorflow
@ranks
def test_tensorflow_checkpoints_and_exports_hold_nothing_of_hvdp(pool, tmp_path):
    import tensorflow as tf

    model, folder = (
        trained(hvd.DistributedOptimizer(sgd()), my_batches(2)),
        tmp_path / str(hvd.rank()),
    )
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(folder / "state")
    assert not any("hvdp" in name or "distrib" in name for name, _ in tf.train.list_variables(path))
    model.export(str(folder / "served"))
    assert b"PyFunc" not in (folder / "served" / "saved_model.pb").read_bytes()


@ranks
def test_a_tf_keras_model_in_a_program_whose_default_is_keras_3():
    import tf_keras

    model = tf_keras.Sequential([tf_keras.Input((4,)), *map(tf_keras.layers.Dense, (5, 2))])
    model.layers[0].activation = tf_keras.activations.tanh
    model.set_weights(support.weights(hvd.rank()))
    model.compile(hvd.DistributedOptimizer(tf_keras.optimizers.SGD(0.1, 0.9)), "mse")
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    assert_identical([fit(model, my_batches(3), callbacks=callbacks).history["loss"]])
    check(model, one_process(3))


def as_if_with_a_gpu():
    import tensorflow as tf

    found = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    return mock.patch.object(tf.config, "list_physical_devices", return_value=found)


@pytest.mark.parametrize("options", [{}, {"jit_compile": True, "steps_per_execution": 2}])
@ranks
def test_xla_compiles_the_passes_around_the_reduction(options):
    from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

    compiled = []

    def loss(y, predicted):
        compiled.append(GraphOrParentsInXlaContext(predicted.graph))
        return keras.losses.mean_squared_error(y, predicted)

    model = keras_model(support.weights())
    optimizer = keras.optimizers.LossScaleOptimizer(hvd.DistributedOptimizer(sgd()), 4.0, 1)
    with as_if_with_a_gpu():
        model.compile(optimizer, loss, metrics=["mae"], **options)
    assert set(fit(model, my_batches(4)).history) == {"loss", "mae"}
    assert model.jit_compile and compiled[-1]
    check(model, one_process(4))


@ranks
def test_a_default_compile_with_a_gpu_serves_custom_steps_and_sync_batch_norm():
    from hvdp.tensorflow import SyncBatchNormalization

    custom = with_custom_step(distributed_tape=True)
    normed = keras.Sequential([keras_model(support.weights()), SyncBatchNormalization()])
    with as_if_with_a_gpu():
        custom.compile(sgd())
        normed.compile(hvd.DistributedOptimizer(sgd()), "mse")
    assert custom.jit_compile
    fit(custom, my_batches(2))
    check(custom, one_process(2))
    fit(normed, my_batches(2))
    assert_identical(normed.get_weights())


@ranks(pool="tf-keras")
def test_an_explicit_jit_compile_in_tf_keras_fails_at_once_with_the_remedy():
    with pytest.raises(ValueError, match="jit_compile=False"):
        trained(hvd.DistributedOptimizer(sgd()), my_batches(1), jit_compile=True)


@pytest.mark.parametrize("passes", [1, 2])
@ranks(pool="tf-keras")
def test_legacy_optimizers(passes, tmp_path):
    plain = keras.optimizers.legacy.SGD(0.1, 0.9, global_clipnorm=0.8)
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=passes)
    model = trained(optimizer, my_batches(4))
    check(model, one_process(4, passes=passes, clip=0.8))
    assert len(optimizer.variables()) == len(optimizer.variables) == 5
    model.save(path := str(tmp_path / f"{hvd.rank()}.h5"))
    loaded = hvd.load_model(path, legacy_opts=True).optimizer
    assert type(loaded) is type(plain) and loaded.iterations == 4 and options_of(loaded)


@ranks(pool="tf-keras")
def test_compute_gradients_returns_reduced_ones():
    import tensorflow as tf

    weight, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)
    ((gradient, _),) = optimizer.compute_gradients(lambda: weight * (hvd.rank() + 1), [weight])
    optimizer.apply_gradients([(gradient * 2, weight)])
    all_close([gradient, weight], [3, -0.6])


@ranks(pool="tf-keras")
def test_tf_keras_in_a_v1_graph():
    import tensorflow as tf

    with tf.Graph().as_default():
        model = keras_model(support.weights(hvd.rank()))
        model.compile(hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.1, 0.9)), "mse")
        hvd.broadcast_global_variables(0)
        fit(model, my_batches(3), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        check(model, one_process(3))
        result = hvd.allreduce([hvd.rank() + 1.0])
    assert isinstance(result, np.ndarray) and result.tolist() == [1.5]


@ranks
def test_collectives_take_plain_values(pool):
    rank, size = hvd.rank(), hvd.size()
    results = [
        hvd.allreduce(rank + 1.0),
        hvd.allreduce([1, 2], op=hvd.Sum, postscale_factor=2.0),
        hvd.allgather(np.array([rank], np.int32), name="ranks"),
        hvd.broadcast([float(rank)], 1),
        hvd.reducescatter(np.arange(size, dtype=np.float32), op=hvd.Sum),
    ]
    all_close(results, [(size + 1) / 2, [2 * size, 4 * size], range(size), [1], [rank * size]])


@ranks
def test_wrong_arguments(pool):
    for wrong in ({"op": hvd.Adasum}, {"backward_passes_per_step": 0}, {"compression": "fp16"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            hvd.DistributedOptimizer(sgd(), **wrong)
    with pytest.raises(ValueError, match="Expected an optimizer"):
        hvd.DistributedOptimizer("adam")


@on_tensorflow
@ranks
def test_top_k_with_adam_is_warned_of_once_whichever_adapter_wraps_it(pool):
    import hvdp.tensorflow.keras

    for adapter in (hvd, hvdp.tensorflow, hvdp.tensorflow.keras):
        for optimizer, is_adaptive in ((keras.optimizers.Adam(), True), (sgd(), False)):
            with contextlib.redirect_stderr(io.StringIO()) as said:
                adapter.DistributedOptimizer(optimizer, compression=hvd.Compression.topk())
            assert said.getvalue().count("topk converges") == (is_adaptive and hvd.rank() == 0)


@pytest.mark.parametrize("pool", ["torch", "jax"])
@ranks
def test_only_the_backend_in_use_is_loaded(pool):
    trained(hvd.DistributedOptimizer(sgd()), my_batches(1))
    adapters = {name for name in ("tensorflow", "torch", "jax") if f"hvdp.{name}" in sys.modules}
    assert adapters == {pool}


@ranks
def test_wrapping_an_optimizer_after_its_step_was_compiled(pool):
    model, batches = trained(sgd(), support.joined_batches(3)[:1]), my_batches(3)
    model.train_on_batch(*batches[0])  # so that it has been traced for this shape too
    for op, factor in ((hvd.Average, 1), (hvd.Sum, hvd.size())):
        model.set_weights(support.weights())
        for variable in model.optimizer.variables[-4:]:
            variable.assign(np.zeros(variable.shape, np.float32))
        hvd.DistributedOptimizer(model.optimizer, op=op)
        fit(model, batches)
        check(model, one_process(3, factor), 1e-4)


@keras_3
@ranks
def test_resetting_the_optimizer_discards_a_partial_sum(pool):
    optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2))
    model = trained(optimizer, my_batches(1))
    optimizer._iterations.assign(0)
    fit(model, my_batches(2))
    check(model, one_process(2, 1 / 2, passes=2))
