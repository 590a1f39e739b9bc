"""Every private name of JAX that hvdp relies on. A release that lacks one fails at import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from hvdp.log import notice

try:
    from jax._src.callback import OrderedIOEffect, _OrderedIOEffect
    from jax._src.core import Token, get_axis_env
    from jax._src.dispatch import runtime_tokens
    from jax._src.effects import custom_derivatives_allowed_effects, remat_allowed_effects
    from jax._src.mesh import get_abstract_mesh

    _token_input = type(runtime_tokens).get_token_input
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"hvdp does not work with JAX {jax.__version__}, which lacks a name that it relies on: "
        f"{error}. Upgrade hvdp, or install JAX 0.10."
    ) from error

PyTree: TypeAlias = Any
"""JAX has no type for a nest of containers with arrays as its leaves."""


class _Communication(OrderedIOEffect):
    """The effect of an ordered `io_callback`, but allowed under `jax.checkpoint`.

    It equals JAX's own, so that both use one token and keep one order. `jax.checkpoint` saves the
    result of an operation that has an effect, so a collective is not run a second time.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OrderedIOEffect)

    def __hash__(self) -> int:
        return hash(_OrderedIOEffect)


EFFECT = _Communication()
remat_allowed_effects.add_type(_Communication)
custom_derivatives_allowed_effects.add_type(_Communication)


def forget_failure(error: Exception) -> None:
    """Every later callback would inherit the failure of a compiled function that has ended."""
    runtime_tokens.clear()
    last_line = str(error).strip().rpartition("\n")[2]
    notice(f"This rank goes on after a compiled function failed: {last_line}")


def _healthy_token_input(effect: object, devices: Sequence[jax.Device]) -> Token:
    token = runtime_tokens.current_tokens.get(effect)
    if token is not None and effect == EFFECT:
        try:
            if token._buf.is_ready():
                token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            forget_failure(error)
    return _token_input(runtime_tokens, effect, devices)


def allow_retries() -> None:
    """Let this thread call a compiled step again after it has failed in the background.

    JAX hands the failed step's token to the next call, and no code of hvdp runs in between.
    """
    runtime_tokens.get_token_input = _healthy_token_input


def vmap_axis_names() -> list[str]:
    """The `axis_name` of each `vmap` that is being traced."""
    of_devices = get_abstract_mesh().axis_names
    return [n for n in get_axis_env().axis_sizes if isinstance(n, str) and n not in of_devices]
