"""The one digest by which ranks learn whether they hold the same thing."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import xxhash

from hvdp.core.arrays import Array, contiguous, flat
from hvdp.log import name_ranks
from hvdp.transport.base import as_bytes

of_bytes: Callable[[bytes | memoryview], int] = xxhash.xxh3_64_intdigest
"""It has 64 bits, depends on every byte and on its place, and reads as fast as memory allows."""
Digest = xxhash.xxh3_64
"""The same, for bytes that come in parts."""


def of_array(array: Array) -> int:
    """Of its values alone, whatever its shape."""
    return of_bytes(as_bytes(flat(contiguous(array))).data)


def of_value(value: object) -> int:
    """Of numbers, strings and bytes, in any nest of tuples, lists and dicts."""
    return of_bytes(repr(value).encode())


def sides(values: Mapping[int, object]) -> str | None:
    """'rank 0 and ranks 1-2', if the ranks' values differ."""
    groups: dict[object, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return " and ".join(map(name_ranks, groups.values())) if len(groups) > 1 else None
