"""One training run in the idiom of each adapter. Each starts from `start` on rank 0 alone."""

import numpy as np

from hvdp.core import runtime
from tests.adapters.support import gradients, weights


def _start():
    return weights(seed=runtime.rank())


def numpy(batches, clip=None, **options):
    from tests.adapters import numpy_adapter as hvd

    parameters = {str(at): hvd.broadcast(array, 0) for at, array in enumerate(_start())}
    velocities = dict.fromkeys(parameters, 0)

    def update(parameters, reduced):
        norm = np.sqrt(sum((gradient**2).sum() for gradient in reduced.values()))
        for name, gradient in reduced.items():
            velocities[name] = 0.9 * velocities[name] + gradient * min(1, (clip or norm) / norm)
            parameters[name] -= 0.1 * velocities[name]

    optimizer = hvd.DistributedOptimizer(update, **options)
    for x, y in batches:
        local = gradients(list(parameters.values()), x, y)
        optimizer.step(parameters, dict(zip(parameters, local, strict=True)))
    return list(parameters.values())


def pytorch(batches, clip=None, **options):
    import torch

    import hvdp.torch as hvd

    w1, b1, w2, b2 = parameters = [torch.tensor(array, requires_grad=True) for array in _start()]
    hvd.broadcast_parameters(parameters, 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(parameters, 0.1, 0.9), **options)
    for number, (x, y) in enumerate(batches, 1):
        ((torch.tanh(torch.tensor(x) @ w1 + b1) @ w2 + b2 - torch.tensor(y)) ** 2).mean().backward()
        if number % options.get("backward_passes_per_step", 1) == 0:
            if clip:
                torch.nn.utils.clip_grad_norm_(parameters, clip)
            optimizer.step()
            optimizer.zero_grad()
    return [parameter.detach().numpy() for parameter in parameters]


def tf_loss(variables, x, y):
    import tensorflow as tf

    w1, b1, w2, b2 = variables
    return tf.reduce_mean((tf.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)


def _tape(wrap, batches, clip, options):
    import tensorflow as tf

    import hvdp.tensorflow as hvd

    variables = list(map(tf.Variable, _start()))
    hvd.broadcast_variables(variables, 0)
    optimizer = tf.keras.optimizers.SGD(0.1, 0.9, global_clipnorm=clip)
    accumulating = "backward_passes_per_step" in options
    if accumulating:
        optimizer = hvd.DistributedOptimizer(optimizer, **options)

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf_loss(variables, x, y)
        if not accumulating:
            tape = hvd.DistributedGradientTape(tape, **options)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    for x, y in batches:
        step(tf.constant(x), tf.constant(y))
    return [variable.numpy() for variable in variables]


def tensorflow_eager(batches, clip=None, **options):
    return _tape(lambda step: step, batches, clip, options)


def tensorflow_function(batches, clip=None, **options):
    import tensorflow as tf

    return _tape(tf.function, batches, clip, options)


def tensorflow_v1(batches, clip=None, **options):
    import tensorflow.compat.v1 as tf

    import hvdp.tensorflow as hvd

    with tf.Graph().as_default():
        variables = list(map(tf.Variable, _start()))
        x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 2])
        optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.9), **options)
        reduced = [g for g, _ in optimizer.compute_gradients(tf_loss(variables, x, y), variables)]
        if clip:
            reduced, _ = tf.clip_by_global_norm(reduced, clip)
        count = tf.train.get_or_create_global_step()
        step = optimizer.apply_gradients(zip(reduced, variables, strict=True), count)
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            for batch in batches:
                session.run(step, dict(zip((x, y), batch, strict=True)))
            assert session.run(count) == len(batches)
            return session.run(variables)


def keras_model(start, **layer_options):
    from hvdp.keras.backend import keras

    layers = [keras.layers.Dense(5, "tanh", **layer_options), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.set_weights(start)
    return model


def fit(model, batches, **options):
    x, y = map(np.concatenate, zip(*batches, strict=True))
    return model.fit(x, y, len(batches[0][0]), shuffle=False, verbose=0, **options)


def keras_fit(batches, clip=None, **options):
    import hvdp.keras as hvd
    from hvdp.keras.backend import keras

    everyone = "process_set" not in options  # the callback knows only the global set
    model = keras_model(_start() if everyone else weights())
    optimizer = keras.optimizers.SGD(0.1, 0.9, global_clipnorm=clip)
    model.compile(hvd.DistributedOptimizer(optimizer, **options), "mse")
    fit(model, batches, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)] * everyone)
    assert int(optimizer.iterations.numpy()) == len(batches)
    return model.get_weights()


def jax_loss(parameters, x, y):
    import jax.numpy as jnp

    w1, b1, w2, b2 = parameters
    return jnp.mean((jnp.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)


def jax_jit(batches, clip=None, **options):
    import jax
    import optax

    import hvdp.jax as hvd

    parameters = hvd.broadcast_parameters(_start(), 0)
    chain = optax.chain(optax.clip_by_global_norm(clip or 1e9), optax.sgd(0.1, 0.9))
    optimizer = hvd.DistributedOptimizer(chain, **options)
    state = optimizer.init(parameters)

    @jax.jit
    def step(parameters, state, x, y):
        updates, state = optimizer.update(jax.grad(jax_loss)(parameters, x, y), state, parameters)
        return optax.apply_updates(parameters, updates), state

    for x, y in batches:
        parameters, state = step(parameters, state, x, y)
    return list(map(np.asarray, parameters))
