"""Makes a Keras optimizer reduce, by giving the instance methods of its own.

Its class stays as it is, so a saved model opens in plain Keras. The reduction comes first in the
outermost optimizer: before clipping, and before a `LossScaleOptimizer` looks for overflow, which
every rank must see alike. `compile()` may add one of those at any time, so that class is extended
to look for a distributed optimizer inside.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hvdp.gradients.functional import ReducerOptions
from hvdp.keras.backend import backend, package_of_class
from hvdp.keras.compat import Optimizer, innermost

Hook = Callable[..., Any]
"""Takes the options, the optimizer, its original method, and that method's arguments."""


class _Wrapping:
    """What a distributed optimizer carries. Only the thread that trains uses it."""

    def __init__(self, options: ReducerOptions) -> None:
        self.options = options
        self.in_hook = False
        """An optimizer's methods call each other, and only the outermost call may reduce."""

    def run(self, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        self.in_hook = True
        try:
            return hook(self.options, *args, **kwargs)
        finally:
            self.in_hook = False


def _wrapping_of(optimizer: Optimizer | None) -> _Wrapping | None:
    return getattr(innermost(optimizer), "__dict__", {}).get("_hvdp")


def options_of(optimizer: Optimizer | None) -> ReducerOptions | None:
    """How the optimizer reduces, or None if it does not."""
    wrapping = _wrapping_of(optimizer)
    return wrapping.options if wrapping else None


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


def _hooked(kind: type, name: str, hook: Hook) -> Any:
    original, run = getattr(kind, name), backend(package_of_class(kind)).uncompiled(_Wrapping.run)

    @functools.wraps(original)
    def method(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        wrapping = _wrapping_of(optimizer)
        if wrapping is None or wrapping.in_hook:
            return original(optimizer, *args, **kwargs)
        bound = functools.partial(original, optimizer)
        return run(wrapping, hook, optimizer, bound, *args, **kwargs)

    return method


def hook_instance(optimizer: Optimizer, options: ReducerOptions, **hooks: Hook) -> None:
    """Put each hook around the method of that name, if the optimizer has one."""
    vars(optimizer)["_hvdp"] = _Wrapping(options)
    for name, hook in hooks.items():
        if hasattr(type(optimizer), name):
            vars(optimizer)[name] = _hooked(type(optimizer), name, hook).__get__(optimizer)


@functools.cache
def hook_class(kind: type, **hooks: Hook) -> None:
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
