"""The scaling rules for the learning rate, and the checks that LARS and LAMB share."""

from __future__ import annotations

import math
from typing import Any

from hvdp.core import runtime

_POWERS = {"linear": 1.0, "sqrt": 0.5}


def require_between(name: str, value: Any, low: float = 0.0, below: float = math.inf) -> None:
    try:
        fits = low <= value < below
    except TypeError:
        fits = False
    if not fits:
        upper = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a number of at least {low:g}{upper}, not {value!r}.")


def batch_scale(scale: float | None) -> float:
    """How many times the batch has grown; by default, the number of ranks."""
    if scale is None:
        return float(runtime.size())
    require_between("scale", scale)
    if not scale:
        raise ValueError("scale is the new batch size over the old one, and cannot be 0.")
    return float(scale)


def rate_factor(scale: float, rule: str) -> float:
    if rule not in _POWERS:
        raise ValueError(f'rule must be "linear" or "sqrt", not {rule!r}.')
    return float(scale ** _POWERS[rule])
