"""The gradients of a bucket, end to end in one tensor.

TensorFlow and JAX concatenate and split in their own graphs, where that takes a few kernels.
Python would take microseconds for each gradient, and the CUDA driver a copy for each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdp.core.arrays import GPU
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.functional import FunctionalStore

_SMALL_BYTES = 64 << 10  # two more copies of a larger gradient cost more than its own crossing


class Pack(NamedTuple):
    part: int
    """The number of the store's part that these gradients belong to."""
    positions: tuple[int, ...]
    specs: tuple[TensorSpec, ...]
    sizes: tuple[int, ...]
    dtype: str
    """That of the gradients. They travel in `wire_dtype`."""

    @property
    def wire_dtype(self) -> str:
        return self.specs[0].dtype


def plan_packs(store: FunctionalStore, dtypes: Mapping[int, str], on_host: bool) -> list[Pack]:
    """For the dense gradients with these positions and dtypes.

    The host's are left out, unless `on_host` asks for those that would be copied together anyway.
    """
    groups: dict[tuple[int, str], list[int]] = {}
    small = min(store.reducer.plan.alone_from, _SMALL_BYTES) if on_host and not store.on_gpu else 0
    for number, part in enumerate(store.parts):
        for at in part:
            if at in dtypes and (store.specs[at].device == GPU or store.specs[at].nbytes < small):
                groups.setdefault((number, dtypes[at]), []).append(at)
    return [pack_of(store, ats, dtype, number) for (number, dtype), ats in groups.items()]


def pack_of(store: FunctionalStore, positions: Sequence[int], dtype: str, part: int = 0) -> Pack:
    specs = tuple(store.specs[at] for at in positions)
    return Pack(part, tuple(positions), specs, tuple(spec.size for spec in specs), dtype)
