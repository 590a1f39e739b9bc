"""Keeps `model.fit` working where Keras 3 turns XLA on, as it does when it sees a GPU.

XLA cannot compile a reduction, and an optimizer cannot see the model that uses it. So this
extends `Model.make_train_function`; it changes nothing for a model that trains alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from hvdp.core import runtime
from hvdp.log import notice


@contextmanager
def _replaced(target: Any, **attributes: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _split_step(model: Any, data: Any) -> Any:
    """Keras's own step, with the update moved to the end. Nothing after it needs the update."""
    variables: list[Any] = []

    def forward_and_backward(data: Any) -> Any:
        pairs: list[Any] = []
        with _replaced(model.optimizer, apply_gradients=pairs.extend):
            logs = type(model).train_step(model, data)
        variables[:] = [variable for _, variable in pairs]
        return logs, [gradient for gradient, _ in pairs]

    # Made anew for each trace of the caller, as the first runs before the optimizer is built.
    logs, gradients = tf.function(forward_and_backward, jit_compile=True, autograph=False)(data)
    if variables:
        model.optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return logs


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(getattr(optimizer, "inner_optimizer", optimizer), "distribution")


@functools.cache
def extend_keras() -> None:
    base = tf.keras.Model
    if not hasattr(tf.keras, "ops") or tf.keras.backend.backend() != "tensorflow":
        return
    original = base.make_train_function

    @functools.wraps(original)
    def make_train_function(model: Any, force: bool = False) -> Any:
        if (model.train_function is not None and not force) or not model.jit_compile:
            return original(model, force)
        changes: dict[str, Any] = {}
        if getattr(model.train_step, "__func__", None) is base.train_step:
            if _is_distributed(model.optimizer):
                changes = {"_jit_compile": False, "train_step": lambda d: _split_step(model, d)}
        elif runtime.is_initialized():
            changes = {"_jit_compile": False}
            if runtime.rank() == 0:
                notice(
                    f"{type(model).__name__}.train_step runs without XLA, which cannot compile "
                    "a reduction. Pass jit_compile=False to compile() to silence this."
                )
        with _replaced(model, **changes):
            return original(model, force)

    base.make_train_function = make_train_function
