"""Every private or experimental name of JAX that hvdp uses. A missing one stops the import."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr, Var

from hvdp.frameworks import PrivateNames
from hvdp.log import notice

_private = PrivateNames("JAX", jax.__version__, tested="0.10")

_JIT = "collectives under jit"
io_callback = _private.get("jax.experimental:io_callback", _JIT)
_OrderedEffect: Any = _private.get("jax._src.callback:OrderedIOEffect", _JIT)
_ordered_effect = _private.get("jax._src.callback:_OrderedIOEffect", _JIT)

_RETRY = "calling a compiled step again after it has failed"
_tokens = _private.get("jax._src.dispatch:runtime_tokens", _RETRY)
_token_input = _private.get("jax._src.dispatch:RuntimeTokenSet.get_token_input", _RETRY)
_private.attribute(_tokens, "current_tokens", _RETRY)
_private.attribute(_tokens, "clear", _RETRY)
_private.attribute(_private.get("jax._src.core:Token", _RETRY)(None), "_buf", _RETRY)

_AXES = "refusing a vmap with an axis_name"
_axis_env = _private.get("jax._src.core:get_axis_env", _AXES)
_abstract_mesh = _private.get("jax._src.mesh:get_abstract_mesh", _AXES)

_FAST = "an optimizer under jit"
buffer_callback = _private.get("jax.experimental.buffer_callback:buffer_callback", _FAST)
_prune = _private.get("jax._src.interpreters.pxla:prune_unused_inputs", _FAST)

PyTree: TypeAlias = Any
"""JAX has no type for a nest of containers with arrays as its leaves."""


class _Communication(_OrderedEffect):
    """The effect of an ordered `io_callback`, but allowed under `jax.checkpoint`.

    It equals JAX's own, so that both use one token and keep one order. `jax.checkpoint` saves the
    result of an operation that has an effect, so a collective is not run a second time.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OrderedEffect)

    def __hash__(self) -> int:
        return hash(_ordered_effect)


EFFECT = _Communication()
for _name in ("remat_allowed_effects", "custom_derivatives_allowed_effects"):
    _allowed = _private.get(f"jax._src.effects:{_name}", "differentiating collectives")
    _allowed.add_type(_Communication)


def forget_failure(error: Exception) -> None:
    """Every later callback would inherit the failure of a compiled function that has ended."""
    _tokens.clear()
    last_line = str(error).strip().rpartition("\n")[2]
    notice(f"This rank goes on after a compiled function failed: {last_line}")


def _healthy_token_input(effect: object, devices: Sequence[jax.Device]) -> object:
    token = _tokens.current_tokens.get(effect)
    if token is not None and effect == EFFECT:
        try:
            if token._buf.is_ready():
                token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            forget_failure(error)
    return _token_input(_tokens, effect, devices)


def allow_retries() -> None:
    """Let this thread call a compiled step again after it has failed in the background.

    JAX hands the failed step's token to the next call, and no code of hvdp runs in between.
    """
    _tokens.get_token_input = _healthy_token_input


def before_compiling(rewrite: Callable[[Jaxpr], Jaxpr]) -> None:
    """Pass each whole function through `rewrite`, once its dead code is gone."""

    def prune(jaxpr: Jaxpr) -> tuple[object, ...]:
        pruned, *kept = _prune(jaxpr)
        return rewrite(pruned), *kept

    vars(import_module(_prune.__module__))[_prune.__name__] = prune


def new_variable(aval: object) -> Var:
    """Older versions take a suffix for its name first."""
    make: Callable[..., Var] = Var
    return make("", aval) if "suffix" in inspect.signature(Var).parameters else make(aval)


def order_of(arrays: Sequence[object]) -> list[int]:
    """Their positions, in the order in which a trace has computed them. Empty if it cannot tell."""
    frame = getattr(getattr(arrays[0], "_trace", None), "frame", None) if arrays else None
    traced = (each() if callable(each) else each for each in getattr(frame, "tracing_eqns", ()))
    turns = {id(equation): turn for turn, equation in enumerate(traced) if equation is not None}
    found = [turns.get(id(getattr(each, "parent", None)), -1) for each in arrays]
    return sorted(range(len(arrays)), key=lambda at: (found[at], -at)) if turns else []


def vmap_axis_names() -> list[str]:
    """The `axis_name` of each `vmap` that is being traced."""
    of_devices = _abstract_mesh().axis_names
    return [n for n in _axis_env().axis_sizes if isinstance(n, str) and n not in of_devices]
