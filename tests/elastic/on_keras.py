"""A worker for `model.fit`, on whichever Keras the environment chooses."""

from functools import partial

import horovod.keras as hvd
import numpy as np

from hvdp.keras.backend import keras
from tests.elastic import faults

EPOCHS, STEPS = 3, 4
PASSES = faults.SETTINGS.get("passes", 1)
# Every batch is the same, so the result depends only on how many steps were taken.
INPUTS = np.tile(np.eye(3, dtype="float32")[:2], (STEPS, 1))
TARGETS = np.tile(np.float32([[1], [-1]]), (STEPS, 1))


def build(value, wrap):
    start = keras.initializers.Constant(value)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer=start)])
    # Adam's correction counts `iterations`, which accumulation advances on every batch.
    kind = keras.optimizers.Adam if PASSES == 1 else keras.optimizers.SGD
    model.compile(wrap(kind(0.05)), "mse")
    return model


def fit(model, epochs, callbacks=(), batch=2):
    model.fit(INPUTS, TARGETS, batch, epochs, verbose=0, callbacks=list(callbacks), shuffle=False)
    return np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()


def begin_batch(batch, logs):
    step = int(np.array(watcher.model.optimizer.iterations))
    faults.reach(step)
    faults.pause_if_planned(step, state)
    faults.phase("compute")


@hvd.elastic.run
def train(state):
    faults.resumed(state.epoch)
    # The commit comes first, and must see the new counts all the same.
    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        watcher,
    ]
    return fit(state.model, EPOCHS - state.epoch, callbacks)


hvd.init()
faults.note("started")
watcher = keras.callbacks.LambdaCallback(on_batch_begin=begin_batch)
wrap = partial(
    hvd.DistributedOptimizer, backward_passes_per_step=PASSES, average_aggregated_gradients=True
)
state = hvd.elastic.KerasState(build(hvd.rank(), wrap), epoch=0, batch=0)
weights = train(state)
faults.note(
    "done",
    epoch=state.epoch,
    steps=int(np.array(state.optimizer.iterations)),
    weights=weights,
    expected=fit(build(0, lambda optimizer: optimizer), EPOCHS, batch=2 * PASSES),
)
