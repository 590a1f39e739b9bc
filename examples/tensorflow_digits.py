"""Trains on the handwritten digits that scikit-learn ships, with a TensorFlow loop.

    horovodrun -np 2 python examples/tensorflow_digits.py

The data are the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import hvdp.tensorflow as hvd


def load_data():
    """The training and the test set, each cut into equal shares of which this rank gets one."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    order = np.random.default_rng(0).permutation(len(labels))
    for part in (order[360:], order[:360]):
        mine = part[hvd.rank() :: hvd.size()][: len(part) // hvd.size()]
        yield images[mine], labels[mine]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    args = parser.parse_args()

    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        gpu = gpus[hvd.local_rank() % len(gpus)]
        tf.config.set_visible_devices(gpu, "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)
    train, (test_images, test_labels) = load_data()
    batches = tf.data.Dataset.from_tensor_slices(train).shuffle(2000)
    batches = batches.batch(max(1, args.batch_size // hvd.size()))
    layers = [tf.keras.layers.Dense(128, "relu"), tf.keras.layers.Dense(10)]
    model = tf.keras.Sequential([tf.keras.Input((64,)), *layers])
    optimizer = tf.keras.optimizers.Adam(0.01)
    cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    hvd.broadcast_variables(model.weights, root_rank=0)

    @tf.function(reduce_retracing=True)
    def step(images, labels):
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(images, training=True))
        tape = hvd.DistributedGradientTape(tape)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    for epoch in range(1, args.epochs + 1):
        loss = hvd.allreduce(tf.reduce_mean([step(*batch) for batch in batches]))
        if hvd.rank() == 0:
            print(f"Epoch {epoch}: loss {loss:.4f}")

    accuracy = hvd.allreduce(np.mean(np.argmax(model(test_images), 1) == test_labels))
    if hvd.rank() == 0:
        print(f"Test accuracy with {hvd.size()} rank(s): {float(accuracy):.2%}")


if __name__ == "__main__":
    main()
