"""Which gradients travel together. Equal inputs give equal buckets, so ranks need not ask."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hvdp.core.arrays import Array
from hvdp.transport.base import even_counts
from hvdp.transport.reduction import DType, dtype_named

Groups = int | Sequence[Sequence[int]] | None
"""A number of buckets, or lists of indices that each form a bucket."""


class Sparse(NamedTuple):
    """`values[i]` belongs at `indices[i]`, a row of int64 for the leading axes. Repeats add up."""

    indices: Array
    values: Array


class TensorSpec(NamedTuple):
    """One gradient, as it lies in memory."""

    dtype: str
    shape: tuple[int, ...]
    name: str
    axes: tuple[int, ...] | None = None
    """The order of the parameter's axes in `shape`, if it is not the usual one."""
    device: str = "cpu"

    @property
    def numpy_dtype(self) -> DType:
        return dtype_named(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.numpy_dtype.itemsize


def plan_buckets(
    specs: Sequence[TensorSpec],
    order: Iterable[int],
    bucket_bytes: int,
    groups: Groups = None,
    end_bytes: int | None = None,
) -> list[list[int]]:
    """Cut `order`, the order in which gradients appear, into at least one bucket.

    Gradients missing from `order` go into the last bucket, where nothing waits for them.
    With `end_bytes`, buckets grow from that size at the start and shrink to it at the end, since
    the link is idle until the first is full, and nothing hides the last.
    """
    position = {index: at for at, index in enumerate(dict.fromkeys(order))}
    if isinstance(groups, int):
        counts = even_counts(len(specs), groups)
        ends = np.cumsum(counts).tolist()
        groups = [range(end - count, end) for count, end in zip(counts, ends, strict=True)]
    buckets = [list(group) for group in groups or () if group]
    grouped = {index for bucket in buckets for index in bucket}
    sizes = {index: specs[index].nbytes for index in position if index not in grouped}
    filled, limit, before, after = math.inf, 0, 0, sum(sizes.values())
    end_bytes = end_bytes if after > 2 * bucket_bytes else None  # or the messages cost more
    for index, nbytes in sizes.items():
        is_slight = end_bytes and filled < end_bytes / 4  # a few biases are not worth a message
        if filled + nbytes > limit and not is_slight:
            buckets.append([])
            filled = 0
            limit = min(bucket_bytes, max(end_bytes or bucket_bytes, min(before, after // 2)))
        buckets[-1].append(index)
        filled, before, after = filled + nbytes, before + nbytes, after - nbytes
    buckets.sort(key=lambda bucket: max(position.get(index, math.inf) for index in bucket))
    buckets = buckets or [[]]
    buckets[-1] += [i for i in range(len(specs)) if i not in position and i not in grouped]
    return buckets
