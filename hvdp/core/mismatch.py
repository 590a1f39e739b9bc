"""Puts a disagreement between ranks into words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hvdp.core.request import KINDS, Key, Signature, label
from hvdp.log import name_ranks

_PROPERTIES = ((2, "name"), (0, "dtype"), (3, "axis order"), (1, "shape"), (4, "device"))


def who_sent(values: Mapping[int, Any]) -> str:
    """'rank 0 sent 3; ranks 1-2 sent 4'."""
    senders: dict[str, list[int]] = {}
    for rank, value in sorted(values.items()):
        senders.setdefault(str(value), []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} sent {value}" for value, ranks in senders.items())


def _differ(values: Mapping[int, Any]) -> bool:
    return len(set(values.values())) > 1


def _tensor_difference(layouts: Mapping[int, Any]) -> tuple[str, Mapping[int, Any]]:
    """A layout holds `(dtype, shape)`, and perhaps more of `_PROPERTIES`, for each tensor."""
    counts = {rank: len(layout) for rank, layout in layouts.items()}
    for index in range(min(counts.values())):
        tensors = {rank: layout[index] for rank, layout in layouts.items()}
        first = next(iter(tensors.values()))
        which = f" of tensor {index + 1}" if max(counts.values()) > 1 else ""
        for position, what in _PROPERTIES:
            if position < len(first):
                values = {rank: tensor[position] for rank, tensor in tensors.items()}
                if _differ(values):
                    return what + which, values
                if what == "name":
                    which = f" of {first[2]!r}"
    return "number of tensors", counts


def describe(key: Key, signatures: Mapping[int, Signature]) -> str:
    """`signatures` is by global rank."""
    values: Mapping[int, Any] = {rank: signature[0] for rank, signature in signatures.items()}
    what = "kind of collective"
    if not _differ(values):
        for index, what in enumerate(KINDS[next(iter(values.values()))].fields, 1):
            values = {rank: signature[index] for rank, signature in signatures.items()}
            if _differ(values):
                if what == "tensors":
                    what, values = _tensor_difference(values)
                break
    return (
        f"The ranks disagree on the {what} in {label(key)!r}: {who_sent(values)}. "
        "Make them equal, or give different collectives different names."
    )
