"""Makes a Keras optimizer reduce, by giving the instance methods of its own.

Its class stays as it is, so a saved model opens in plain Keras. The reduction comes first in the
outermost optimizer: before clipping, and before a `LossScaleOptimizer` looks for overflow, which
every rank must see alike. `compile()` may add one of those at any time, so that class is extended
to look for a distributed optimizer inside.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvdp.adapter import Sum
from hvdp.gradients.arguments import checked_count
from hvdp.gradients.functional import ReducerOptions
from hvdp.keras import replica
from hvdp.keras.backend import backend, package_of, package_of_class
from hvdp.keras.compat import Optimizer, innermost

Hook = Callable[..., Any]
"""Takes the options, the optimizer, its original method, and that method's arguments."""


class _Wrapping:
    """What a distributed optimizer carries. Only the thread that trains uses it."""

    def __init__(self, options: ReducerOptions) -> None:
        self.options = options
        self.count: Any = None
        """The `count=` of the call under way."""
        self.batch_size: Any = None
        """That of the `train_step` under way, if its loss is a mean over the batch."""
        self.frozen: Any = None
        """On JAX, that step's non-trainable variables, each with its value."""
        self.in_hook: bool | None = None
        """An optimizer's methods call each other, and only the outermost call may reduce."""

    def run_with(self, name: str, value: Any, function: Hook, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` while one of these attributes has this value."""
        setattr(self, name, value)
        try:
            return function(*args, **kwargs)
        finally:
            setattr(self, name, None)


def _wrapping_of(optimizer: Optimizer | None) -> _Wrapping | None:
    return getattr(innermost(optimizer), "__dict__", {}).get("_hvdp")


def options_of(optimizer: Optimizer | None) -> ReducerOptions | None:
    """How the optimizer reduces, or None if it does not."""
    wrapping = _wrapping_of(optimizer)
    return wrapping.options if wrapping else None


def batches_per_update(optimizer: Optimizer) -> int:
    own = getattr(innermost(optimizer), "gradient_accumulation_steps", None)
    return int(own or getattr(options_of(optimizer), "passes", 1))


def telling(optimizer: Optimizer, name: str, value: Any, step: Hook, *args: Any) -> Any:
    """Run a model's step, and tell its optimizer the `batch_size` or what is `frozen`."""
    wrapping = _wrapping_of(optimizer)
    return wrapping.run_with(name, value, step, *args) if wrapping else step(*args)


def frozen_of(optimizer: Optimizer) -> list[tuple[Any, Any]]:
    return getattr(_wrapping_of(optimizer), "frozen", None) or []


def counted(optimizer: Optimizer, gradients: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The gradients, and the settings of the store that say how much this rank's weigh."""
    wrapping = _wrapping_of(optimizer)
    assert wrapping is not None
    options, size, adapter = wrapping.options, wrapping.batch_size, backend(package_of(optimizer))

    def times(factor: Any) -> list[Any]:
        return [None if g is None else adapter.FRAMEWORK.scale(g, factor) for g in gradients]

    if (count := wrapping.count) is not None:
        is_array = hasattr(count, "shape")  # whose value is checked when the step runs
        return gradients, {"count": count if is_array else checked_count(count)}
    if options.weight_by_batch_size and size is None:
        raise ValueError(
            "weight_by_batch_size=True learns the batch's size from fit() or train_on_batch(). In "
            "a loop of your own, sum the loss over the batch and pass count= with the gradients."
        )
    if options.weight_by_batch_size:
        return times(size), {"count": size}
    if size is None or not options.process_set.included():
        return gradients, {}
    if batches_per_update(optimizer) == 1:
        return gradients, {"batch_size": size}
    # Passes add up before the ranks meet, so each pass has to learn its own weight.
    mine = size * np.array([1, 0], np.int32) + np.array([0, 1], np.int32)
    totals = adapter.collective(
        "allreduce", mine, op=Sum, name="batch_size", process_set=options.process_set
    )
    return times(size * totals[1] / totals[0]), {}


def update_if_due(
    options: ReducerOptions,
    due: Any,
    cond: Hook,
    update: Callable[[], Any],
    wait: Callable[[], Any],
) -> Any:
    """Call `wait` in place of `update` while gradients add up. `cond` serves a traced `due`."""
    if options.passes == 1 or due is True:
        return update()
    return wait() if due is False else cond(due, update, wait)


def _hooked(kind: type, name: str, hook: Hook | None) -> Any:
    original = getattr(kind, name)
    run = backend(package_of_class(kind)).uncompiled(_Wrapping.run_with)

    @functools.wraps(original)
    def method(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        wrapping = _wrapping_of(optimizer)
        if wrapping is not None and "count" in kwargs:
            count = kwargs.pop("count")
            return wrapping.run_with("count", count, method, optimizer, *args, **kwargs)
        if wrapping is None or wrapping.in_hook or hook is None:
            return original(optimizer, *args, **kwargs)
        given = wrapping.options, optimizer, functools.partial(original, optimizer)
        return run(wrapping, "in_hook", True, hook, *given, *args, **kwargs)

    return method


def hook_instance(optimizer: Optimizer, options: ReducerOptions, **hooks: Hook | None) -> None:
    """Put each hook around the method of that name, if the optimizer has one.

    Each of these methods then takes `count=`, and that is all that None does as a hook.
    """
    vars(optimizer)["_hvdp"] = _Wrapping(options)
    replica.wrapped[options] = weakref.ref(optimizer)
    for name, hook in {**hooks, "finalize_variable_values": replica.end_of_fit}.items():
        if hasattr(type(optimizer), name):
            vars(optimizer)[name] = _hooked(type(optimizer), name, hook).__get__(optimizer)


@functools.cache
def hook_class(kind: type, **hooks: Hook | None) -> None:
    for name, hook in hooks.items():
        setattr(kind, name, _hooked(kind, name, hook))


class _Variables(list[Any]):
    """Scripts for older versions of Keras call `optimizer.variables()`."""

    def __call__(self) -> _Variables:
        return self


@functools.cache
def make_variables_callable(kind: Any) -> None:
    original = kind.variables

    def variables(optimizer: Optimizer) -> Any:
        found = original.__get__(optimizer)
        if options_of(optimizer) is None:
            return found
        return _Variables(found() if callable(found) else found)

    kind.variables = property(variables, doc=original.__doc__)
