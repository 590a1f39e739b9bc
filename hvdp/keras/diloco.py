"""`DiLoCo` for Keras: a callback counts the steps of `fit`, outside the compiled function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hvdp.adapter import Array
from hvdp.adapter.batches import Batches
from hvdp.adapter.diloco import OuterLoop, State
from hvdp.gradients.functional import spec_name
from hvdp.keras import compat, layer_state, variables
from hvdp.keras.backend import package_of
from hvdp.keras.callbacks import BroadcastGlobalVariablesCallback, Logs
from hvdp.keras.fitting import take_batches
from hvdp.keras.hooks import options_of
from hvdp.keras.optimizer import DistributedOptimizer


class _Steps(compat.Callback):
    def __init__(self, loop: OuterLoop) -> None:
        super().__init__()
        self._loop, self._first = loop, 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._first = batch
        self._loop.before_step()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        for _ in range(self._first, batch + 1):  # several, with steps_per_execution
            self._loop.after_step()

    def on_epoch_end(self, epoch: object = None, logs: Logs = None) -> None:
        self._loop.synchronize()

    on_test_begin = on_epoch_end


class DiLoCo(OuterLoop):
    """Makes a built and compiled model train alone, and share its weights now and then.

    `settings` are those of `hvdp.torch.DiLoCo`. `fit` begins with rank 0's weights, and ends a
    round with each epoch. After `train_on_batch`, all ranks call `synchronize()` at the end.
    """

    def __init__(self, model: compat.Layer, **settings: Any) -> None:
        if not getattr(model, "built", False) or getattr(model, "optimizer", None) is None:
            raise ValueError("In Keras, DiLoCo takes the model. Build and compile it first.")
        super().__init__(**settings)
        self._model, self._package = model, package_of(model)
        self._variables: dict[str, Any] = {}
        self._follow_optimizer()
        take_batches(self._package)
        methods = {"fit": self._fit, "train_on_batch": self._train_on_batch}
        for name, method in (methods | dict.fromkeys(["save", "save_weights"], self._save)).items():
            vars(model)[name] = partial(method, partial(getattr(type(model), name), model))

    def _follow_optimizer(self) -> None:
        optimizer = self._model.optimizer
        if getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False):
            raise ValueError(
                "DiLoCo does not go with use_ema=True, since fit would end by giving each rank the "
                "average of its own weights. Compile with an optimizer that has use_ema=False."
            )
        options = options_of(optimizer)
        if options is None and self.host is not None:
            DistributedOptimizer(optimizer, process_set=self.host)
        elif options is not None and options.process_set is not self.host:
            raise ValueError("Under DiLoCo, compile the model with the plain optimizer.")

    def find(self) -> tuple[list[str], list[str]]:
        weights = self._model.trainable_weights
        found = [*weights, *layer_state.running_statistics(compat.layers_of(self._model))]
        # A name must outlast the freezing of other layers, since the outer momentum goes by it.
        places = {id(v): at for at, v in enumerate([*self._model.weights, *found[len(weights) :]])}
        self._variables = {spec_name(places[id(v)], v.name or "buffer"): v for v in found}
        return list(self._variables)[: len(weights)], list(self._variables)[len(weights) :]

    def read(self, name: str) -> Array:
        compat.fetch_from_fit(self._model)
        return variables.read([self._variables[name]], self._package)[0]

    def write(self, name: str, value: Array) -> None:
        compat.fetch_from_fit(self._model)
        variables.write([self._variables[name]], [value.copy()], self._package)

    def _fit(self, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(fit).bind(*args, **kwargs)
        # A subclass's fit(*args, **kwargs) has the keyword one level down.
        given = call.arguments.get("kwargs", call.arguments)
        callbacks = list(given.get("callbacks") or ())
        if any(isinstance(each, BroadcastGlobalVariablesCallback) for each in callbacks):
            raise ValueError("DiLoCo broadcasts by itself. Drop BroadcastGlobalVariablesCallback.")
        given["callbacks"] = [_Steps(self), *callbacks]  # first, so that the rest see one model
        if isinstance(given.get("x"), Batches):
            given["x"].is_never_empty = True
        self._follow_optimizer()
        if not self.is_in_mid_round:
            variables.broadcast_variables(layer_state.shared_weights(self._model), 0, self._package)
        return fit(*call.args, **call.kwargs)

    def _train_on_batch(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow_optimizer()
        self.before_step()
        logs = train(*args, **kwargs)
        self.after_step()
        return logs

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In mid-round a file gets the last shared model, and not this rank's own."""
        own = {name: self.read(name).copy() for name in self.anchors if self.is_in_mid_round}
        try:
            for name in own:
                self.write(name, self.anchors[name])
            return save(*args, **kwargs)
        finally:
            for name, value in own.items():
                self.write(name, value)

    def state_dict(self) -> State:
        compat.fetch_from_fit(self._model)
        inner = variables.read(variables.of_optimizer(self._model.optimizer), self._package)
        return {**super().state_dict(), "inner": [each.copy() for each in inner]}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        optimizer, inner = self._model.optimizer, [each.copy() for each in state["inner"]]
        if len(inner) > len(variables.of_optimizer(optimizer)):
            compat.build(optimizer, self._model.trainable_weights)
        variables.write(variables.of_optimizer(optimizer), inner, self._package)
