"""What layers hold besides their weights, and layers whose statistics span the ranks."""

import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.errors import MismatchError
from hvdp.keras import variables
from hvdp.keras.backend import is_keras_3, keras
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, close, my_batches, ranks
from tests.adapters.trainers import fit

pytestmark = pytest.mark.xdist_group("adapters")

on_tensorflow = pytest.mark.parametrize("pool", ["tensorflow", "tf-keras"])


def dense(units):
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(units))


def compiled(layers, distributed=True, shape=(4,), dtype="float32", **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    optimizer = keras.optimizers.SGD(0.1)
    model.compile(
        hvd.DistributedOptimizer(optimizer) if distributed else optimizer, "mse", **options
    )
    return model


def broadcast(root=0):
    return [hvd.callbacks.BroadcastGlobalVariablesCallback(root)]


def fit_in_one_process(model, steps):
    """Tracing takes most of a test's time, so one rank does this for all."""
    if hvd.rank() == 0:
        fit(model, support.joined_batches(steps))
    model.set_weights(hvd.broadcast_object(model.get_weights()))


def same_training(model, expected):
    got = variables.read(model.trainable_weights)
    all_close(got, variables.read(expected.trainable_weights), 1e-4)
    assert_identical(got)
    hvd.check_replicas(model)


class Shift(keras.layers.Layer):
    """Keeps state as Keras's guide to saving has it."""

    def __init__(self, shift):
        super().__init__()
        self.shift, self.seed = shift, hvd.rank()

    def call(self, x):
        return x + self.shift

    def save_own_variables(self, store):
        store["shift"] = self.shift

    def load_own_variables(self, store):
        self.shift = int(store["shift"])


def deriving(seed, distributed=True):
    """A model that has seen other data for each seed."""
    adapted = keras.layers.Normalization()
    given = keras.layers.Normalization(axis=None, mean=float(seed), variance=2.0)
    model = compiled([adapted, given, Shift(seed), dense(2)], distributed)
    adapted.adapt(np.random.default_rng(seed).normal(seed, 2, (8, 4)).astype(np.float32))
    return model


@ranks
def test_derived_and_stored_state_is_compared_and_broadcast(pool):
    model, expected, x = deriving(hvd.rank()), deriving(1, False), support.joined_batches(1)[0][0]
    with pytest.raises(MismatchError) as caught:
        hvd.check_replicas(model)
    assert str(caught.value).count("(derived state)") == 2 and "(stored state)" in str(caught.value)
    # These trace the model with this rank's own values.
    model.predict(x, verbose=0)
    model.optimizer.learning_rate = 0.0
    fit(model, my_batches(1))
    model.optimizer.learning_rate = 0.1
    fit(model, my_batches(2), callbacks=broadcast(1))
    fit_in_one_process(expected, 2)
    same_training(model, expected)
    close(model.predict(x, verbose=0), expected.predict(x, verbose=0), 1e-4)
    assert model.layers[2].seed == hvd.rank()


@support.each_framework
@ranks
def test_elastic_state_holds_what_layers_derive(pool):
    model, x = deriving(hvd.rank()), support.joined_batches(1)[0][0]
    expected = deriving(0, False).predict(x, verbose=0)
    state = hvd.elastic.KerasState(model)
    state.sync()
    close(model.predict(x, verbose=0), expected)
    model.layers[0].adapt(x)
    model.layers[2].shift = 9
    state.restore()
    close(model.predict(x, verbose=0), expected)


def looking_up(seed, distributed=True):
    words, random = ["a", "b", "c", "é"], np.random.default_rng(seed)
    texts = [" ".join(words[seed:] + words[:1] * seed), words[seed], " ".join(words)]
    by_idf = keras.layers.TextVectorization(output_mode="tf_idf")
    by_idf.adapt(texts)
    given = keras.layers.StringLookup(vocabulary=np.roll(words, seed).tolist(), mask_token="")
    integers = keras.layers.IntegerLookup()
    integers.adapt(np.arange(seed, 4))
    bins = keras.layers.Discretization(num_bins=3)
    bins.adapt(random.normal(seed, 1, (9 + seed, 1)).astype(np.float32))
    inputs = [keras.Input((1,), dtype=each) for each in ("string", "string", "int64", "float32")]
    features = [keras.layers.Flatten()(by_idf(inputs[0]))]
    for layer, x in zip((given, integers, bins), inputs[1:], strict=True):
        table = keras.layers.Embedding(8, 2, keras.initializers.RandomNormal(seed=3))
        features.append(keras.layers.Flatten()(table(layer(x))))
    model = keras.Model(inputs, dense(2)(keras.layers.Concatenate()(features)))
    optimizer = keras.optimizers.SGD(0.1)
    model.compile(hvd.DistributedOptimizer(optimizer) if distributed else optimizer, "mse")
    return model


def samples(rows):
    import tensorflow as tf

    words = tf.constant([["a"], ["b"], ["é"]])
    columns = (
        words,
        words,
        tf.constant([[0], [1], [3]], tf.int64),
        tf.constant([[-1], [0.1], [1]]),
    )
    return tf.data.Dataset.from_tensors(
        (tuple(tf.gather(column, rows) for column in columns), tf.ones([len(rows), 2]))
    )


@on_tensorflow
@ranks
def test_vocabularies_and_boundaries_are_compared_and_broadcast(pool):
    import hvdp.tensorflow

    model, expected = looking_up(hvd.rank()), looking_up(0, False)
    with pytest.raises(MismatchError) as caught:
        hvdp.tensorflow.check_replicas(model)
    assert str(caught.value).count("(vocabulary)") == 3 and "discretization" in str(caught.value)
    model.fit(samples([hvd.rank()]), epochs=2, verbose=0, callbacks=broadcast())
    expected.fit(samples(list(range(hvd.size()))), epochs=2, verbose=0)
    same_training(model, expected)
    for send in (
        lambda model: hvdp.tensorflow.broadcast_variables(model, 0),
        lambda model: hvd.elastic.KerasState(model).sync(),
    ):
        model = looking_up(hvd.rank())
        send(model)
        hvd.check_replicas(model)


@on_tensorflow
@ranks
def test_broadcast_variables_derives_anew_or_says_that_it_is_too_late(pool):
    import tensorflow as tf

    from hvdp.tensorflow import broadcast_variables, check_replicas

    x = tf.constant(support.joined_batches(1)[0][0])
    model = deriving(hvd.rank())
    listed = [*model.layers[0].weights, *model.trainable_weights]
    broadcast_variables(listed, 0)
    close(model.layers[0](x), deriving(0).layers[0](x))
    tf.function(lambda: broadcast_variables(listed, 0))()

    model = deriving(int(hvd.rank() == 1))
    with pytest.raises(tf.errors.FailedPreconditionError, match="before the first traced step"):
        tf.function(lambda: broadcast_variables(model.weights, 0))()
    with pytest.raises(MismatchError, match="derived state"):
        check_replicas(model.weights)
    step = tf.function(lambda: model(x))
    step()
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"normalization\w*' on rank 1,"):
        broadcast_variables(model.weights, 0)


@support.each_framework
@ranks
def test_state_that_follows_a_ranks_own_data_is_neither_sent_nor_compared(pool):
    layers = [keras.layers.Dropout(0.5, seed=hvd.rank()), keras.layers.BatchNormalization()]
    model = compiled([*layers, dense(2)])
    fit(model, my_batches(1), callbacks=broadcast())
    if is_keras_3(keras):
        (seed,) = variables.read([layers[0].seed_generator.state])
        assert seed[0] == hvd.rank()
    fit(model, my_batches(1))
    model(my_batches(1)[0][0], training=True)  # no reduction follows, which would average them
    hvd.check_replicas(model)
    layers[1].trainable = False
    with pytest.raises(MismatchError, match="moving_mean"):
        hvd.check_replicas(model)


@ranks(pool="torch")
def test_the_buffers_of_a_wrapped_module_are_broadcast():
    import torch

    module = torch.nn.Linear(4, 2)
    module.register_buffer("table", torch.full((2,), float(hvd.rank())), persistent=False)
    model = compiled([keras.layers.TorchModuleWrapper(module)])
    with pytest.raises(MismatchError, match="buffers"):
        hvd.check_replicas(model)
    fit(model, my_batches(1), callbacks=broadcast(1))
    assert module.table.tolist() == [1, 1]


def normed(norm, distributed=True, **options):
    return compiled([dense(5), norm(), dense(3), norm(), dense(2)], distributed, **options)


@support.each_framework
@ranks
def test_two_sync_batch_norms_without_names_train_and_are_saved(pool, tmp_path):
    if hvd.rank() == 1:  # which changes the names that Keras gives to this rank's next ones
        normed(hvd.SyncBatchNormalization)
    model = normed(lambda: hvd.SyncBatchNormalization(fused=False, momentum=0.5))
    expected = normed(lambda: keras.layers.BatchNormalization(momentum=0.5), False)
    fit(model, my_batches(3)[:2])
    model.save(path := str(tmp_path / f"{hvd.rank()}.keras"))
    model = hvd.load_model(path)
    fit(model, my_batches(3)[2:])
    fit_in_one_process(expected, 3)
    same_training(model, expected)
    all_close(model.get_weights(), expected.get_weights(), 1e-4)


def output_and_gradient(pool, layer, x, upstream, mask):
    options = {"training": True, "mask": mask}
    if pool == "torch":
        import torch

        x = torch.tensor(x, requires_grad=True)
        y = layer(x, **options)
        return [y.detach(), *torch.autograd.grad(y, x, torch.tensor(upstream))]
    if pool == "jax":
        import jax

        layer.build(x.shape)
        state = [
            [v.value for v in each]
            for each in (layer.trainable_variables, layer.non_trainable_variables)
        ]
        y, backward = jax.vjp(lambda x: layer.stateless_call(*state, x, **options)[0], x)
        return [y, *backward(upstream)]
    import tensorflow as tf

    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **options)
    return [y, tape.gradient(y, x, tf.constant(upstream))]


@ranks
def test_sync_batch_norm_with_uneven_empty_and_masked_batches(pool):
    random = np.random.default_rng(0)
    x, upstream = random.normal(5, 2, (2, 7, 3, 2)).astype(np.float32)
    mask = random.random((7, 3)) > 0.3
    mask[:2] = False  # all of rank 0's
    for ends, used in [((2, 6), None), ((0, 3), None), ((2, 6), mask)]:
        mine = slice(*[0, *ends[: hvd.size() - 1], 7][hvd.rank() : hvd.rank() + 2])
        expected = output_and_gradient(pool, keras.layers.BatchNormalization(), x, upstream, used)
        share = x[mine], upstream[mine], None if used is None else used[mine]
        got = output_and_gradient(pool, hvd.SyncBatchNormalization(), *share)
        all_close(got, [each[mine] for each in expected], 1e-4)


@on_tensorflow
@ranks
def test_kerass_own_flag_synchronizes_in_fit(pool):
    def flagged():
        return keras.layers.BatchNormalization(synchronized=True)

    model, expected = normed(flagged, jit_compile=is_keras_3(keras)), normed(flagged, False)
    fit(model, my_batches(2))
    if hvd.rank() == 0:  # a model that trains alone is left alone
        fit(expected, support.joined_batches(2))
    all_close(model.get_weights(), hvd.broadcast_object(expected.get_weights()), 1e-4)


@on_tensorflow
@ranks
def test_kerass_own_flag_in_a_custom_loop_works_after_a_broadcast_and_is_refused_before(pool):
    import tensorflow as tf

    from hvdp.tensorflow import DistributedGradientTape, broadcast_variables

    def gradients(model, wrap, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        return wrap(tape).gradient(loss, model.trainable_weights)

    model = normed(lambda: keras.layers.BatchNormalization(synchronized=True), False)
    expected = gradients(model, lambda tape: tape, *support.joined_batches(1)[0])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"synchronized=True.*SyncBatchNormalization"):
            gradients(model, DistributedGradientTape, *my_batches(1)[0])
    broadcast_variables(model.weights, 0)
    for function in (gradients, tf.function(gradients)):
        all_close(function(model, DistributedGradientTape, *my_batches(1)[0]), expected, 1e-4)


class Recomputed(keras.layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, training=None):
        return keras.remat(lambda x: self.inner(x, training=training))(x)


@pytest.mark.parametrize("pool", ["tensorflow", "torch", "jax"])
@ranks
def test_layers_that_are_recomputed_in_the_backward_pass(pool):
    norm = hvd.SyncBatchNormalization()
    # JAX cannot update the moving statistics from within a checkpoint, even in one process.
    model = compiled([dense(5), norm if pool == "jax" else Recomputed(norm), Recomputed(dense(2))])
    expected = compiled([dense(5), keras.layers.BatchNormalization(), dense(2)], False)
    fit(model, my_batches(2))
    fit_in_one_process(expected, 2)
    same_training(model, expected)
