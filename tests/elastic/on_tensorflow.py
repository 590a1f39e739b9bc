"""A worker with a traced step and a tape, which must get by without PyTorch."""

import sys

import horovod.tensorflow as hvd
import pytest
import tensorflow as tf

from tests.elastic import faults

hvd.init()
faults.note("started")
weight = tf.Variable(10.0 * hvd.rank())
cached = hvd.shard(tf.data.Dataset.range(7)).cache().shuffle(4).batch(2)
dealt = hvd.batches(tf.data.Dataset.range(7), 3)
with pytest.raises(ValueError, match="shuffled anew in each epoch"):
    hvd.shard(tf.data.Dataset.range(7).shuffle(7, seed=1).map(abs))
with pytest.raises(ValueError, match="lose samples once they change"):
    tf.data.Dataset.zip(cached, cached)


@tf.function
def step():
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = -weight
    weight.assign_sub(tape.gradient(loss, [weight])[0])


@hvd.elastic.run
def train(state):
    faults.resumed(state.step)
    for batches in (cached, dealt):
        assert isinstance(batches, tf.data.Dataset)  # as Keras asks
        everyone = hvd.allgather_object([each for batch in batches for each in batch.numpy()])
        assert sorted(each for part in everyone for each in part) == list(range(7))
    while state.step < 8:
        faults.reach(state.step)
        faults.phase("compute")
        step()
        state.step += 1
        if state.step % 2 == 0:
            state.commit()


train(hvd.elastic.TensorFlowState([weight], step=0))
faults.note("done", weight=float(weight), torch="torch" in sys.modules)

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    old = tf.compat.v1.get_variable("old", initializer=3.0)
    session.run(old.initializer)
    state = hvd.elastic.TensorFlowState(session=session)
    session.run(old.assign(4.0))
    state.restore()
    assert session.run(old) == 3.0

model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
optimizer = tf.keras.optimizers.SGD(0.5)
state = hvd.elastic.TensorFlowKerasState(model, optimizer)
optimizer.learning_rate = 0.25
state.restore()
assert float(optimizer.learning_rate) == 0.5
