"""Callbacks for `model.fit`. All ranks must use those that communicate, if any does."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hvdp import lonely
from hvdp.adapter import calls, runtime
from hvdp.adapter.evaluation import weighted_means
from hvdp.adapter.stopping import agree_to_stop
from hvdp.control.rank import preemption
from hvdp.gradients.functional import VariableKey
from hvdp.gradients.registry import registry
from hvdp.keras import compat, layer_state, replica, variables
from hvdp.keras.backend import backend, is_keras_3, keras, package_of
from hvdp.keras.hooks import batches_per_update, options_of
from hvdp.keras.resume import FollowRoot
from hvdp.keras.train_function import has_builtin_step, synchronize_model
from hvdp.log import notice

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "PreemptionCallback",
]

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(compat.Callback):
    """Gives every rank the root's weights, other state of layers and optimizer state, once.

    What exists on all ranks is sent before the first batch, and everything again after it. In each
    `fit`, all ranks resume where the root's `BackupAndRestore` does.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.broadcast_done = False
        self._local: set[VariableKey] = set()
        if not isinstance(local_variables, list | tuple):
            local_variables = [] if local_variables is None else [local_variables]
        for variable in local_variables:
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leave this variable of the model as it is on each rank."""
        self._local.add(key := backend().FRAMEWORK.key_of(var))
        replica.declared_local.add(key)

    def _broadcast(self, with_optimizer: bool) -> None:
        model = self.model
        shared = [w for w in layer_state.shared_weights(model) if not self._has_local([w])]
        if with_optimizer:
            shared += variables.of_optimizer(model.optimizer)
        variables.broadcast_variables(shared, self.root_rank, package_of(model))
        layers = [x for x in compat.layers_of(model) if not self._has_local(compat.own_weights(x))]
        if layer_state.broadcast(layers, self.root_rank):
            compat.retrace(model)

    def _has_local(self, weights: list[Any]) -> bool:
        keys = map(backend().FRAMEWORK.key_of, filter(variables.is_variable, weights))
        return not self._local.isdisjoint(keys)

    def on_train_begin(self, logs: Logs = None) -> None:
        model = self.model
        if synchronize_model(model):
            compat.retrace(model)
        self._refuse_if_local()
        if not self.broadcast_done:
            registry().expect_broadcast(True)
            self._broadcast_what_exists()
        if fit := compat.running("fit", self):
            listed = fit["callbacks"].callbacks
            listed.append(FollowRoot(listed, self.root_rank, self._broadcast_what_exists))
            listed[-1].set_model(model)

    def _refuse_if_local(self) -> None:
        model = self.model
        if has_builtin_step(model) and not options_of(model.optimizer) and runtime.size() > 1:
            lonely.refuse(
                f"The optimizer of {model.name!r} on rank {runtime.rank()} does not reduce, so the "
                "ranks will train different models. Wrap it in hvd.DistributedOptimizer, also "
                "after making it anew with from_config() or keras.models.load_model()"
            )

    def _broadcast_what_exists(self) -> None:
        model = self.model
        if not _same_everywhere(len(model.weights) if model.built else None) or not model.built:
            return
        optimizer = model.optimizer
        if not _same_everywhere(len(variables.of_optimizer(optimizer))):
            compat.build(optimizer, model.trainable_weights)  # as when only the root has loaded it
        self._broadcast(_same_everywhere(len(variables.of_optimizer(optimizer))))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast(with_optimizer=True)
            self.broadcast_done = True
            registry().expect_broadcast(False)


def _same_everywhere(value: int | None) -> bool:
    return len(set(runtime.engine().gather("keras.variable_count", value))) == 1


def _numeric(value: Any) -> Any:
    if not isinstance(value, numbers.Number | list) and not hasattr(value, "shape"):
        return None
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return None if array.dtype.kind in "OSU" else array.astype(np.float64)


def _samples_seen(model: compat.Layer) -> float:
    """The number of samples behind the mean loss, or 0 if a custom step does not count them."""
    counts = [m.count for m in model.metrics if m.name == "loss" and hasattr(m, "count")]
    return float(variables.read(counts[:1], package_of(model))[0]) if counts else 0.0


def _means(logs: dict[str, Any], samples: float, counted: str) -> dict[str, Any]:
    """The metrics whose names begin with `counted` are weighted by the ranks' `samples`."""
    mine = {key: array for key in logs if (array := _numeric(logs[key])) is not None}
    everyone = dict(enumerate(calls.allgather_object((samples, mine), "keras.metrics")))
    alike = weighted_means({rank: (1.0, metrics) for rank, (_, metrics) in everyone.items()})
    known = {key for count, metrics in everyone.values() for key in metrics if count}
    weighted = weighted_means(everyone)
    return alike | {key: weighted[key] for key in known if key.startswith(counted)}


def _reads_metrics(callback: object) -> bool:
    kinds = {kind.__name__ for kind in type(callback).__mro__}
    return hasattr(callback, "monitor") or bool(kinds & {"CSVLogger", "TensorBoard"})


class MetricAverageCallback(compat.Callback):
    """Replaces each metric of an epoch, or of `evaluate`, by its mean over the ranks that have it.

    In validation and evaluation, a rank counts by its number of samples. Callbacks that monitor or
    record metrics run after this one, wherever they are listed, so that all ranks decide alike.
    """

    _needs_batches = False

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device
        self._validated = 0.0

    def on_train_begin(self, logs: Logs = None) -> None:
        if fit := compat.running("fit", self):
            # Keras is going through this list, so only the part that it has passed may change.
            listed = fit["callbacks"].callbacks
            passed = listed.index(self) + 1
            listed[:passed] = sorted(listed[:passed], key=_reads_metrics)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        samples, self._validated = self._validated, 0.0
        logs.update(_means(logs, samples, "val_"))

    def on_test_end(self, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        evaluate, fit = compat.running("evaluate", self), compat.running("fit", self)
        samples = _samples_seen(self.model) if evaluate else 0.0
        if fit and (not evaluate or evaluate["callbacks"] is fit["callbacks"]):
            # Perhaps only some ranks validate, so these metrics are averaged with the epoch's.
            self._validated = samples
            return
        means = _means(logs, samples, "")
        logs.update(means)
        if evaluate:
            evaluate["logs"].update(means)  # `logs` is only a copy of what evaluate() returns


class LearningRateScheduleCallback(compat.Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` up to `end_epoch`.

    A number m stands for `m ** (epoch - start_epoch)`. Without `staircase` the rate changes with
    every batch, and the epoch is fractional.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required; pass the optimizer's learning rate.")
        self.initial_lr, self.staircase = initial_lr, staircase
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.current_epoch = 0

    def _steps(self) -> int:
        params = self.params or {}
        steps = self.steps_per_epoch or params.get("steps")
        if not steps and params.get("samples") and params.get("batch_size"):
            steps = math.ceil(params["samples"] / params["batch_size"])
        if not steps:
            raise ValueError(
                f"{type(self).__name__} cannot tell how long an epoch is. Pass steps_per_epoch."
            )
        return int(steps)

    def _rate(self) -> float:
        optimizer = compat.innermost(self.model.optimizer)
        rate = optimizer.learning_rate
        if callable(rate):
            rate = rate(optimizer.iterations)
        if not isinstance(rate, numbers.Real):
            (rate,) = variables.read([rate], package_of(optimizer))
        return float(rate)

    def _set_rate(self, rate: float) -> None:
        optimizer, old = compat.innermost(self.model.optimizer), self._rate()
        package = package_of(optimizer)
        if compat.is_legacy(optimizer):
            variables.write([optimizer.learning_rate], [rate], package)
        else:
            optimizer.learning_rate = rate
        if self.momentum_correction and old and self._rate() != old:
            # The same as scaling `momentum` for one batch, which a compiled step would not see.
            velocities = compat.velocities(optimizer)
            values = velocities if is_keras_3(package) else variables.read(velocities, package)
            variables.write(velocities, [value * (rate / old) for value in values], package)

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self.staircase:
            self._steps()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps()))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate from `initial_lr / size()` to `initial_lr`, a little with every batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = min((epoch + 1 / self._steps()) / warmup_epochs, 1.0)
            return (1 + progress * (runtime.size() - 1)) / runtime.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == math.ceil(self.end_epoch or 0) and runtime.rank() == 0:
            print(f"\nEpoch {epoch + 1}: warm-up has ended at a learning rate of {self._rate():g}.")


class PreemptionCallback(compat.Callback):
    """After SIGTERM to any rank, all finish the same batch, and raise `SystemExit(143)`.

    Before that, rank 0 saves the model to `filepath`, or only its weights to a `.weights.h5`.
    `fit` does not end as after `stop_training`, where `BackupAndRestore` would delete its backup.
    """

    def __init__(self, filepath: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.filepath = None if filepath is None else Path(filepath).expanduser()
        if self.filepath and self.filepath.suffix not in (".keras", ".h5"):
            raise ValueError(f"filepath must end in .keras, .h5 or .weights.h5, not {filepath}.")
        self._batches = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0
        if self.filepath and runtime.rank() == 0:
            self.filepath.parent.mkdir(parents=True, exist_ok=True)
        preemption.listen(self._on_signal)

    def on_train_end(self, logs: Logs = None) -> None:
        preemption.stop_listening(self._on_signal)

    def _on_signal(self) -> None:
        """Nothing can be done before the batch has ended."""

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        # Gradients that are being added up are not saved, so this waits for the update.
        if self._batches % batches_per_update(self.model.optimizer) or not agree_to_stop():
            return
        if self.filepath and runtime.rank() == 0:
            self._save(self.filepath)
        calls.barrier()  # a launcher may kill all ranks as soon as one has exited
        raise SystemExit(preemption.EXIT_CODE)

    def _save(self, path: Path) -> None:
        """A save that is cut short leaves the earlier file as it was."""
        model, draft = self.model, path.with_name(f".draft-{path.name}")
        compat.fetch_from_fit(model)
        (model.save_weights if path.name.endswith(".weights.h5") else model.save)(str(draft))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
        notice(f"After SIGTERM, the model is in {path}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the best model so far to `filepath`, which must be assigned before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras checks the ending
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("Assign BestModelCheckpoint's `filepath` before calling fit().")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)
