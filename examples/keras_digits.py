"""Trains on the handwritten digits that scikit-learn ships, with Keras on any backend.

    KERAS_BACKEND=jax horovodrun -np 2 python examples/keras_digits.py

The data are the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
import os

import keras
import numpy as np
from sklearn.datasets import load_digits

import hvdp.keras as hvd


def load_data():
    """The training and the test set, each cut into equal shares of which this rank gets one."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    order = np.random.default_rng(0).permutation(len(labels))
    for part in (order[360:], order[:360]):
        mine = part[hvd.rank() :: hvd.size()][: len(part) // hvd.size()]
        yield images[mine], labels[mine]


def choose_gpu():
    """Gives this rank a GPU by its local rank, if there is any. Each backend has its own way."""
    if keras.backend.backend() == "torch":
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    elif keras.backend.backend() == "jax":
        import jax

        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # every rank sees every GPU
        if jax.default_backend() == "gpu":
            gpus = jax.local_devices()
            jax.config.update("jax_default_device", gpus[hvd.local_rank() % len(gpus)])
    else:
        import tensorflow as tf

        if gpus := tf.config.list_physical_devices("GPU"):
            gpu = gpus[hvd.local_rank() % len(gpus)]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    args = parser.parse_args()

    hvd.init()
    choose_gpu()
    train, test = load_data()
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        *train,
        batch_size=max(1, args.batch_size // hvd.size()),
        epochs=args.epochs,
        validation_data=test,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateWarmupCallback(0.01, warmup_epochs=2),
        ],
        verbose=2 if hvd.rank() == 0 else 0,
    )
    if hvd.rank() == 0:
        print(f"Test accuracy with {hvd.size()} rank(s): {history.history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
