"""The gradients of a bucket, end to end in one tensor.

TensorFlow and JAX concatenate and split in their own graphs, where that takes a few kernels.
The CUDA driver would need a copy for each gradient, and TensorFlow a wait for each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hvdp.core.arrays import GPU
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.buffers import concatenate, end_to_end, split_like
from hvdp.gradients.functional import FunctionalStore
from hvdp.transport.base import Flat
from hvdp.transport.device import Device


class Pack(NamedTuple):
    part: int
    """The number of the store's part that these gradients belong to."""
    positions: tuple[int, ...]
    specs: tuple[TensorSpec, ...]
    dtype: str
    """That of the gradients. They travel in `wire_dtype`."""

    @property
    def wire_dtype(self) -> str:
        return self.specs[0].dtype

    @property
    def sizes(self) -> list[int]:
        return [spec.size for spec in self.specs]

    def split(self, flat: Flat) -> dict[int, Flat]:
        """The gradients by position, as views of the tensor that the framework has made."""
        return dict(zip(self.positions, split_like(flat, self.specs), strict=True))

    def join(self, results: Sequence[Flat], gpu: Device | None) -> Flat:
        """This pack's part of a store's results. It takes no copy if they were reduced as one."""
        mine = [results[at] for at in self.positions]
        if gpu is None or all(isinstance(each, np.ndarray) for each in mine):
            return np.concatenate([np.ravel(each) for each in mine])
        if (whole := end_to_end(mine)) is not None:
            return whole
        with gpu.side():
            return concatenate(gpu, self.specs, mine)


def plan_packs(
    store: FunctionalStore, dtypes: Mapping[int, str], on_host: bool = False
) -> list[Pack]:
    """For the dense gradients with these positions and dtypes.

    The host's are left out, unless `on_host` asks for those that would be copied together anyway.
    """
    groups: dict[tuple[int, str], list[int]] = {}
    small = store.reducer.plan.alone_from if on_host and not store.on_gpu else 0
    for number, part in enumerate(store.parts):
        for at in part:
            if at in dtypes and (store.specs[at].device == GPU or store.specs[at].nbytes < small):
                groups.setdefault((number, dtypes[at]), []).append(at)
    return [
        Pack(number, tuple(positions), tuple(store.specs[at] for at in positions), dtype)
        for (number, dtype), positions in groups.items()
    ]
