"""Checks of the arguments that all adapters' optimizers and tapes share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

from hvdp.log import deprecated


def require_positive(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) <= 0:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)


def checked_count(count: SupportsFloat) -> float:
    """A number of samples or tokens, or a sum of their weights, perhaps in a tensor."""
    try:
        value = math.nan if isinstance(count, str | bytes) else float(count)
    except (TypeError, ValueError, RuntimeError):  # what frameworks raise for several elements
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(
            f"A count must be one number of 0 or more, such as mask.sum(), not {count!r}."
        )
    return value


def choose_groups(
    num_groups: int, groups: Any, is_member: Callable[[Any], bool]
) -> int | list[list[Any]] | None:
    """Resolve `groups` and its old spelling `num_groups`."""
    if num_groups:
        deprecated("`num_groups` is deprecated; pass the number as `groups`.")
        groups = num_groups if groups is None else groups
    if groups is None:
        return None
    if not isinstance(groups, list | tuple):
        return require_positive("groups", groups)
    if any(is_member(group) or not isinstance(group, Iterable) for group in groups):
        raise ValueError("groups must be a number, or a list of lists of parameters.")
    lists = [list(group) for group in groups]
    seen = set()
    for number, group in enumerate(lists):
        for member in group:
            if not is_member(member):
                raise ValueError(
                    f"Group {number} holds a {type(member).__name__}, not a parameter."
                )
            if id(member) in seen:
                raise ValueError(f"Group {number} repeats a parameter; list each one once.")
            seen.add(id(member))
    return lists
