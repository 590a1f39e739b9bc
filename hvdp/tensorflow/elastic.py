"""Elastic training for TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.elastic import ObjectState, State, run
from hvdp.elastic.handlers import CopyingHandler, holds_sums, require_shapes
from hvdp.keras.state import handlers_for
from hvdp.tensorflow.gradients import known_stores
from hvdp.tensorflow.variables import key_of, native

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class _VariablesHandler(CopyingHandler):
    def __init__(self, variables: list[Any], session: Any) -> None:
        self._session = session
        super().__init__(variables)

    def is_accumulating(self) -> bool:
        keys = (key for store in known_stores if holds_sums(store) for key in store.keys)
        return not set(keys).isdisjoint(map(key_of, self.value))

    def read(self) -> Any:
        variables = list(map(native, self.value))
        if self._session is not None:
            return [np.array(value) for value in self._session.run(variables)]
        return [np.array(variable.numpy()) for variable in variables]

    def write(self, content: Any) -> None:
        variables = list(map(native, self.value))
        require_shapes("TensorFlowState", content, variables)
        if self._session is None:
            for variable, array in zip(variables, content, strict=True):
                variable.assign(array.copy())
            return
        # The initialisers serve, since the graph may be finalised.
        steps = [variable.initializer for variable in variables]
        feed = {step.inputs[1]: array.copy() for step, array in zip(steps, content, strict=True)}
        self._session.run(steps, feed)


class TensorFlowState(ObjectState):
    """Tracks `variables`, by default the globals of a v1 graph, and further keyword arguments."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if session is None and not tf.executing_eagerly():
            session = tf.compat.v1.get_default_session()
            if session is None:
                raise ValueError("In a v1 graph, pass the session: TensorFlowState(session=...).")
        self.session = session
        if variables is None:
            graph = session.graph if session else tf.compat.v1.get_default_graph()
            variables = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        self._adopt({"variables": _VariablesHandler(list(variables), session)})


class TensorFlowKerasState(ObjectState):
    """Tracks a built Keras model, its optimizer (or the one given), and further keywords."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.optimizer, self.backend = None, backend
        self._adopt(handlers_for(model, optimizer))
