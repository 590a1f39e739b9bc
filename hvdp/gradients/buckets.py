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
    least_bytes: int = 0,
) -> list[list[int]]:
    """Cut `order`, the order in which gradients appear, into at least one bucket.

    Gradients missing from `order` go into the last bucket, where nothing waits for them.
    A bucket under `least_bytes` takes one more of any size: a few biases are not worth a message.
    """
    position = {index: at for at, index in enumerate(dict.fromkeys(order))}
    if isinstance(groups, int):
        counts = even_counts(len(specs), groups)
        ends = np.cumsum(counts).tolist()
        groups = [range(end - count, end) for count, end in zip(counts, ends, strict=True)]
    buckets = [list(group) for group in groups or () if group]
    grouped = {index for bucket in buckets for index in bucket}
    filled = math.inf
    for index in (index for index in position if index not in grouped):
        if filled + specs[index].nbytes > bucket_bytes and filled >= least_bytes:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += specs[index].nbytes
    buckets.sort(key=lambda bucket: max(position.get(index, math.inf) for index in bucket))
    buckets = buckets or [[]]
    buckets[-1] += [i for i in range(len(specs)) if i not in position and i not in grouped]
    return buckets
