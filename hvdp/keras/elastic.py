"""Elastic training for Keras: the state, and callbacks that keep it in step with `fit`."""

from __future__ import annotations

import importlib
import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from hvdp import elastic
from hvdp.elastic import ObjectState, State
from hvdp.gradients.arguments import require_positive
from hvdp.keras import compat
from hvdp.keras.backend import keras
from hvdp.keras.callbacks import Logs
from hvdp.keras.compat import Callback, Layer, Optimizer
from hvdp.keras.fitting import take_batches
from hvdp.keras.hooks import batches_per_update
from hvdp.keras.state import handlers_for, is_accumulating

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates `func(state, ...)`, which is called again from the last commit if ranks change."""
    on_jax = keras.backend.backend() == "jax"
    return (importlib.import_module("hvdp.jax.elastic") if on_jax else elastic).run(func)


class KerasState(ObjectState):
    """Tracks a built model, its optimizer (or the one given), and further keyword arguments."""

    def __init__(self, model: Layer, optimizer: Optimizer | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.optimizer = None
        self._adopt(handlers_for(model, optimizer))


_counters: weakref.WeakValueDictionary[tuple[int, type], _Counter] = weakref.WeakValueDictionary()
"""The counters of the `fit` that is running, by the identity of their state and their class."""


class _Counter(Callback):
    """Keeps a count in the state.

    A commit must see the new counts even if its callback is listed first. It therefore calls the
    counters itself, and each must give the same result when Keras calls it again.
    """

    def __init__(self, state: State, **defaults: Any) -> None:
        super().__init__()
        self.state: Any = state
        if isinstance(state, ObjectState):
            state._track_defaults(defaults)

    def on_train_begin(self, logs: Logs = None) -> None:
        _counters[id(self.state), type(self)] = self

    def on_train_end(self, logs: Logs = None) -> None:
        _counters.pop((id(self.state), type(self)), None)


def _counters_of(state: State) -> list[_Counter]:
    return [counter for counter in _counters.values() if counter.state is state]


class UpdateBatchStateCallback(_Counter):
    """Keeps `state.batch` at the index of the last finished batch, and at 0 between epochs.

    An epoch that is resumed leaves out the batches that it had finished.
    """

    resumes_epochs = True
    """By this, `fit` knows that an epoch must have the same order each time that it begins."""

    def __init__(self, state: State) -> None:
        super().__init__(state, batch=0, _in_epoch=False)
        take_batches(keras)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        is_begun = self.state.batch or getattr(self.state, "_in_epoch", False)
        if is_begun and (fit := compat.running("fit", self)):
            # More ranks may have made the epoch shorter, and Keras needs one batch in it.
            last = (self.params.get("steps") or math.inf) - 1
            compat.skip_batches(fit, int(min(self.state.batch + 1, last)))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch, self.state._in_epoch = batch, True

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch, self.state._in_epoch = 0, False


class UpdateEpochStateCallback(_Counter):
    """Counts finished epochs in `state.epoch`, across calls of `fit`."""

    def __init__(self, state: State) -> None:
        super().__init__(state, epoch=0)
        self._running = 0

    def finished_epochs(self) -> int:
        """By this, `fit` gives its batches the order that a resumed epoch had."""
        return int(self.state.epoch)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._running = self.state.epoch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch = self._running + 1


class CommitStateCallback(Callback):
    """Commits after every `batches_per_commit` batches, and at the end of each epoch.

    Gradients that are being added up are in no commit, so it then waits for the next update.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = require_positive("batches_per_commit", batches_per_commit)
        self._batches, self._is_due = 0, False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches, self._is_due = 0, False

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        optimizer, left = self.model.optimizer, (self.params.get("steps") or math.inf) - batch - 1
        # The epoch's last update is committed too, since its own commit may have to wait.
        is_near_end = left < batches_per_update(optimizer)
        self._is_due |= self._batches % self.batches_per_commit == 0 or is_near_end
        # An epoch with no batch left could not be resumed, and its own commit follows at once.
        if not self._is_due or not left or is_accumulating(optimizer):
            return
        self._is_due = False
        for counter in _counters_of(self.state):
            counter.on_batch_end(batch, logs)
        self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._is_due = is_accumulating(self.model.optimizer)
        if self._is_due:
            return
        for counter in _counters_of(self.state):
            counter.on_epoch_end(epoch, logs)
        self.state.commit()
