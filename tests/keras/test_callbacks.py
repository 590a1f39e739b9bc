import signal

import numpy as np
import pytest

import hvdp.keras as hvd
from hvdp.errors import MismatchError
from hvdp.keras import callbacks
from hvdp.keras.backend import keras
from tests.adapters import support
from tests.adapters.support import all_close, assert_identical, close, my_batches, ranks
from tests.adapters.trainers import fit, keras_model
from tests.elastic.support import forgetting_signals

pytestmark = pytest.mark.xdist_group("adapters")


def compiled(rate=0.1, momentum=0.9, optimizer=None):
    model = keras_model(support.weights())
    model.compile(
        hvd.DistributedOptimizer(optimizer or keras.optimizers.SGD(rate, momentum)), "mse"
    )
    return model


@ranks
def test_a_model_that_is_built_by_its_first_batch_is_broadcast_after_it(pool):
    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    callback = callbacks.BroadcastGlobalVariablesCallback(1)
    assert not callback.broadcast_done
    fit(model, my_batches(3), callbacks=[callback])
    assert callback.broadcast_done
    assert_identical([*model.get_weights(), *(v.numpy() for v in model.optimizer.variables)])
    with pytest.raises(ValueError, match="variable"):
        callbacks.BroadcastGlobalVariablesCallback(0, local_variables="kernel")


@support.each_framework
@ranks
def test_resuming_from_a_checkpoint_on_rank_0(pool, tmp_path):
    first, batches = compiled(), my_batches(4)
    fit(first, batches[:2])
    if hvd.rank() == 0:
        first.save(str(tmp_path / "model.keras"))
    model = compiled(rate=0.5) if hvd.rank() else hvd.load_model(str(tmp_path / "model.keras"))
    fit(model, batches[2:], callbacks=[callbacks.BroadcastGlobalVariablesCallback(0)])
    all_close(model.get_weights(), support.one_process(4))


@support.each_framework
@ranks
def test_sigterm_to_one_rank_saves_the_model_and_stops_all_after_that_batch(pool, tmp_path):
    def preempt(batch, logs):
        if (batch, hvd.rank()) == (1, 1):
            signal.raise_signal(signal.SIGTERM)

    path, batches = tmp_path / "new" / "model.keras", my_batches(4)
    listed = [keras.callbacks.LambdaCallback(on_batch_begin=preempt)]
    with forgetting_signals(), pytest.raises(SystemExit, match="143"):
        fit(compiled(), batches, callbacks=[*listed, callbacks.PreemptionCallback(path)])
    model = hvd.load_model(str(path))
    with forgetting_signals():
        fit(model, batches[2:], callbacks=[callbacks.PreemptionCallback(path)])
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    all_close(model.get_weights(), support.one_process(4))
    with pytest.raises(ValueError, match=r"must end in \.keras"):
        callbacks.PreemptionCallback("model")


@support.both_packages
@ranks
def test_validation_on_rank_0_alone_stops_all_ranks_together(pool):
    x, y = support.joined_batches(1)[0]
    w1, b1, w2, b2 = support.weights()
    at_first = np.tanh(x @ w1 + b1) @ w2 + b2
    stopping = keras.callbacks.EarlyStopping("val_loss", patience=1, mode="min")
    history = fit(
        compiled(0.05, 0.0),
        my_batches(1),
        epochs=20,
        validation_data=None if hvd.rank() else (x, 5 * at_first - 4 * y),
        callbacks=[callbacks.MetricAverageCallback(), stopping],
    ).history
    assert 1 < len(history["loss"]) == len(history["val_loss"]) < 20
    assert_identical([history["loss"], history["val_loss"]])
    close(history["loss"][0], np.mean((at_first - y) ** 2))


@ranks
def test_metrics_of_other_kinds(pool):
    logs = {"classes": np.array([0, 2]) * hvd.rank(), "note": "text", "count": hvd.rank()}
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    middle = (hvd.size() - 1) / 2
    assert logs.pop("classes").tolist() == [0, 2 * middle]
    assert logs == {"note": "text", "count": middle}


def with_rates(rates, correction):
    """Corrected momentum is PyTorch's, in which the rate stays outside the velocity."""
    parameters, velocities = support.weights(), [0, 0, 0, 0]
    for step, rate in enumerate(rates):
        gradients = support.gradients(parameters, *support.joined_batches(2)[step % 2])
        inside, outside = (1, rate) if correction else (rate, 1)
        velocities = [0.9 * v + inside * g for v, g in zip(velocities, gradients, strict=True)]
        parameters = [p - outside * v for p, v in zip(parameters, velocities, strict=True)]
    return parameters


@ranks
def test_warm_up_and_then_a_staircase(pool):
    size = hvd.size()
    rates = [0.2 / size * (1 + epoch * (size - 1) / 2) for epoch in (0.5, 1, 1.5, 2)]
    rates += [0.1, 0.1, 0.05, 0.05, 0.05, 0.05]
    legacy = [keras.optimizers.legacy.SGD(0.2, 0.9)] if pool == "tf-keras" else []
    for optimizer in [None, *legacy]:
        model = compiled(0.2, optimizer=optimizer)
        schedule = [
            callbacks.LearningRateWarmupCallback(0.2, warmup_epochs=2, verbose=1),
            callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2, end_epoch=4),
        ]
        close(fit(model, my_batches(2), epochs=5, callbacks=schedule).history["lr"], rates[1::2])
        all_close(model.get_weights(), with_rates(rates, correction=True), 1e-4)


@support.both_packages
@ranks
def test_a_smooth_schedule_without_momentum_correction(pool):
    model, options = compiled(), {"staircase": False, "momentum_correction": False}
    schedule = callbacks.LearningRateScheduleCallback(0.1, lambda epoch: 1 + epoch, **options)
    fit(model, my_batches(2), epochs=2, callbacks=[schedule])
    all_close(model.get_weights(), with_rates([0.1, 0.15, 0.2, 0.25], correction=False))
    schedule.set_params({"steps": None})
    with pytest.raises(ValueError, match="steps_per_epoch"):
        schedule.on_train_begin()
    with pytest.raises(ValueError, match="initial_lr"):
        callbacks.LearningRateScheduleCallback(None, 0.5)


@support.both_packages
@ranks
def test_best_model_checkpoint(pool, tmp_path):
    model, checkpoint = compiled(), callbacks.BestModelCheckpoint("loss", mode="max")
    with pytest.raises(ValueError, match="filepath"):
        checkpoint.on_train_begin()
    checkpoint.filepath = tmp_path / f"{hvd.rank()}.keras"
    fit(model, my_batches(1), epochs=3, callbacks=[callbacks.MetricAverageCallback(), checkpoint])
    all_close(keras.models.load_model(checkpoint.filepath).get_weights(), support.one_process(1))


class Interrupted(Exception):
    pass


@pytest.mark.parametrize(
    ("pool", "who"),
    [
        ("tensorflow", "all"),
        ("torch", "root"),
        ("jax", "root"),
        ("tf-keras", "root"),
        ("tf-keras", "all"),
    ],
)
@ranks
def test_all_ranks_resume_where_the_backup_does(pool, who, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise Interrupted

    def train(*more):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        listed = [callbacks.BroadcastGlobalVariablesCallback(1), *more]
        listed += [backup] * (who == "all" or hvd.rank() == 1)
        model = compiled()
        return model, fit(model, my_batches(2), epochs=3, callbacks=listed)

    with pytest.raises(Interrupted):
        train(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    hvd.allgather_object("the backup is written")
    model, history = train()
    assert history.epoch == [2]
    all_close(model.get_weights(), support.one_process(0, batches=support.joined_batches(2) * 3))


@support.both_packages
@ranks
def test_an_initial_epoch_that_only_the_root_knows(pool):
    model, listed = compiled(), [callbacks.BroadcastGlobalVariablesCallback(0)]
    for epoch in (1, 2):  # at 2, the root has nothing left to do
        options = {"epochs": 2, "initial_epoch": 0 if hvd.rank() else epoch, "callbacks": listed}
        if pool == "tf-keras":
            assert fit(model, my_batches(1), **options).epoch == list(range(epoch, 2))
        else:
            with pytest.raises(MismatchError, match=r"different epochs.*sent 0.*initial_epoch"):
                fit(model, my_batches(1), **options)


@ranks
def test_evaluation_of_uneven_shares_equals_one_process(pool):
    model, (x, y) = keras_model(support.weights()), support.joined_batches(1)[0]
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse", metrics=["mae"])
    expected, seen = model.evaluate(x[1:], y[1:], verbose=0), []
    listed = [callbacks.MetricAverageCallback(), keras.callbacks.Callback()]
    listed[1].on_test_end = lambda logs: seen.append(logs["loss"])
    share = hvd.shard((x[1:], y[1:]))
    close(model.evaluate(*share, verbose=0, callbacks=listed), expected)
    close(model.evaluate(*share, verbose=0, callbacks=listed, return_dict=True)["mae"], expected[1])
    close(seen, expected[0])
    history = fit(model, my_batches(1), validation_data=share, callbacks=listed).history
    close(history["val_mae"], expected[1])


@support.both_packages
@ranks
def test_an_optimizer_that_was_made_anew_and_not_wrapped_is_refused(pool):
    model = compiled()
    model.compile(type(model.optimizer).from_config(model.optimizer.get_config()), "mse")
    listed = [callbacks.BroadcastGlobalVariablesCallback(0)]
    fit(compiled(), my_batches(1), callbacks=listed)  # a callback that has broadcast checks too
    with pytest.raises(RuntimeError, match=f"on rank {hvd.rank()} does not reduce.*Wrap it"):
        fit(model, my_batches(1), callbacks=listed)


@support.both_packages
@ranks
def test_callbacks_that_read_metrics_get_the_means_wherever_they_are_listed(pool, tmp_path):
    path, (x, y) = tmp_path / f"{hvd.rank()}.csv", my_batches(1)[0]
    stop, own = keras.callbacks.EarlyStopping("score", mode="min"), keras.callbacks.Callback()
    # The mean falls in each epoch, but rank 0's own score rises.
    own.on_epoch_end = lambda epoch, logs: logs.update(score=epoch * (1.0 - 3 * hvd.rank()))
    listed = [own, stop, keras.callbacks.CSVLogger(str(path)), callbacks.MetricAverageCallback()]
    history = compiled().fit(x, y, epochs=3, verbose=0, callbacks=listed).history
    means = np.arange(3) * (1 - 1.5 * (hvd.size() - 1))
    all_close([history["score"], stop.best], [means, means[-1]])
    close(np.genfromtxt(path, delimiter=",", names=True)["score"], means)


@support.each_framework
@ranks
def test_the_loss_scale_is_part_of_an_optimizers_state(pool):
    legacy = [keras.optimizers.legacy.SGD()] if pool == "tf-keras" else []
    for inner in (keras.optimizers.SGD(), *legacy):
        model = compiled(optimizer=keras.mixed_precision.LossScaleOptimizer(inner))
        state = hvd.elastic.KerasState(model)
        x, y = my_batches(1)[0]
        fit(model, [(x, y * np.inf)])
        name = "loss_scale" if pool == "tf-keras" else "dynamic_scale"
        assert getattr(model.optimizer, name).numpy() == 2**14
        state.restore()
        assert getattr(model.optimizer, name).numpy() == 2**15


@support.each_framework
@ranks
def test_no_commit_falls_inside_an_accumulation_that_spans_epochs(pool):
    model = keras_model(support.weights())
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=2)
    model.compile(optimizer, "mse")
    state, done, commits = hvd.elastic.KerasState(model), [], []
    commit = state.commit
    state.commit = lambda: (commit(), commits.append(len(done)))
    counter = keras.callbacks.LambdaCallback(on_batch_begin=lambda *_, **__: done.append(1))
    for _ in range(3):
        fit(model, my_batches(3), callbacks=[counter, hvd.elastic.CommitStateCallback(state)])
    assert commits == [2, 4, 6, 8]
    with pytest.raises(ValueError, match="gradients are being accumulated"):
        state.commit()
