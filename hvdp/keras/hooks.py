"""Makes a Keras optimizer reduce, by giving the instance methods of its own.

Its class stays as it is, so a saved model opens in plain Keras. The reduction comes first in the
outermost optimizer: before clipping, and before a `LossScaleOptimizer` looks for overflow, which
every rank must see alike. `compile()` may add one of those at any time, so that class is extended
to look for a distributed optimizer inside.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hvdp.core.process_sets import global_process_set
from hvdp.gradients.functional import ReducerOptions
from hvdp.keras.compat import Layer, layers_of
from hvdp.keras.flavour import is_keras_3, package_of
from hvdp.keras.sync_batch_norm import synchronize

Hook = Callable[..., Any]
"""Takes the settings, the optimizer, its original method, and that method's arguments."""


def innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def distribution_of(optimizer: Any) -> ReducerOptions | None:
    options = getattr(innermost(optimizer), "__dict__", {}).get("distribution")
    return options if isinstance(options, ReducerOptions) else None


@contextmanager
def applying(options: ReducerOptions) -> Iterator[None]:
    options.applying = True
    try:
        yield
    finally:
        options.applying = False


def _hooked(original: Any, hook: Hook, uncompiled: Any) -> Any:
    @functools.wraps(original)
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        options = distribution_of(optimizer)
        if options is None or options.applying:
            return original(optimizer, *args, **kwargs)
        bound = functools.partial(original, optimizer)
        return guarded(options, optimizer, bound, *args, **kwargs)

    guarded = uncompiled(hook)
    return method


def hook_instance(optimizer: Any, hooks: dict[str, Hook], uncompiled: Any) -> None:
    for name, hook in hooks.items():
        if hasattr(type(optimizer), name):
            method = _hooked(getattr(type(optimizer), name), hook, uncompiled)
            vars(optimizer)[name] = method.__get__(optimizer)


def hook_class(kind: type, hooks: dict[str, Hook], uncompiled: Any) -> None:
    if "_hvdp_hooked" not in vars(kind):
        for name, hook in hooks.items():
            setattr(kind, name, _hooked(getattr(kind, name), hook, uncompiled))
        kind._hvdp_hooked = True  # type: ignore[attr-defined]


def synchronize_model(model: Layer) -> bool:
    """`synchronize` over the ranks that its optimizer reduces over."""
    options, layers = distribution_of(model.optimizer), layers_of(model)
    changed = synchronize(layers, options.process_set if options else global_process_set)
    if is_keras_3(package_of(model)) and any("_moments" in vars(layer) for layer in layers):
        model.jit_compile = False  # as compile() would have chosen, had it known
    return changed


@functools.cache
def hook_models(kind: Any) -> None:
    """A model's compiled step must follow its optimizer, which may be wrapped anew at any time."""
    original = kind.make_train_function

    @functools.wraps(original)
    def make_train_function(model: Layer, force: bool = False) -> Any:
        if options := distribution_of(model.optimizer):
            settings = (weakref.ref(options), len(options.local))
            if force or model.train_function is None or vars(model).get("_hvdp_traced") != settings:
                synchronize_model(model)
                vars(model)["_hvdp_traced"], force = settings, True
        return original(model, force)

    kind.make_train_function = make_train_function


class _Variables(list[Any]):
    """Scripts for older versions of Keras call `optimizer.variables()`."""

    def __call__(self) -> _Variables:
        return self


@functools.cache
def make_variables_callable(kind: Any) -> None:
    original = kind.variables

    def variables(optimizer: Any) -> Any:
        found = original.__get__(optimizer)
        if distribution_of(optimizer) is None:
            return found
        return _Variables(found() if callable(found) else found)

    kind.variables = property(variables, doc=original.__doc__)
