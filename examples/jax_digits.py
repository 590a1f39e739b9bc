"""Trains on the handwritten digits that scikit-learn ships, with JAX and optax.

    horovodrun -np 2 python examples/jax_digits.py

The data are the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import hvdp.jax as hvd


def load_data():
    """The training and the test set, each cut into equal shares of which this rank gets one."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    order = np.random.default_rng(0).permutation(len(labels))
    for part in (order[360:], order[:360]):
        mine = part[hvd.rank() :: hvd.size()][: len(part) // hvd.size()]
        yield images[mine], labels[mine]


def layer(key, inputs, outputs):
    return {"w": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "b": jnp.zeros(outputs)}


def predict(params, images):
    hidden, output = params
    return jax.nn.relu(images @ hidden["w"] + hidden["b"]) @ output["w"] + output["b"]


def cross_entropy(params, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    args = parser.parse_args()

    hvd.init()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # every rank sees every GPU
    if jax.default_backend() == "gpu":
        gpus = jax.local_devices()
        jax.config.update("jax_default_device", gpus[hvd.local_rank() % len(gpus)])
    (images, labels), (test_images, test_labels) = load_data()
    first, second = jax.random.split(jax.random.key(hvd.rank()))
    params = hvd.broadcast_parameters([layer(first, 64, 128), layer(second, 128, 10)], root_rank=0)
    optimizer = hvd.DistributedOptimizer(optax.adam(0.01))
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, images, labels):
        loss, gradients = jax.value_and_grad(cross_entropy)(params, images, labels)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    rows = min(max(1, args.batch_size // hvd.size()), len(labels))
    for epoch in range(1, args.epochs + 1):
        order, losses = np.random.default_rng(epoch).permutation(len(labels)), []
        for batch in order[: len(order) // rows * rows].reshape(-1, rows):
            params, state, loss = step(params, state, images[batch], labels[batch])
            losses.append(loss)
        loss = hvd.allreduce(np.mean(losses))
        if hvd.rank() == 0:
            print(f"Epoch {epoch}: loss {loss:.4f}")

    accuracy = hvd.allreduce((predict(params, test_images).argmax(1) == test_labels).mean())
    if hvd.rank() == 0:
        print(f"Test accuracy with {hvd.size()} rank(s): {accuracy:.2%}")


if __name__ == "__main__":
    main()
