"""Tells cheaply whether gradients have been changed, even through `.data`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter, is_
from typing import NamedTuple

import ml_dtypes
import numpy as np
from torch import Tensor, UntypedStorage

from hvdp.core import agreement
from hvdp.core.arrays import Array
from hvdp.core.buckets import Slot
from hvdp.core.gradients import Sparse
from hvdp.torch.buckets import lies_as, require_readable
from hvdp.torch.tensors import FIRST_ADDRESS, MEMORY, locate, to_array

_SAMPLES = 2048
"""How many values are watched in all, unless that leaves a gradient fewer than the next."""
_FEWEST_SAMPLES = 4
_ROUNDINGS = 8
_LEAST_ERROR = 1e-9  # the estimate of a factor is itself rounded


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:  # tensors made in inference mode have none
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def fingerprint(grad: Tensor, slot: Slot) -> agreement.Fingerprint:
    """A few numbers that depend on every value. It waits for a GPU."""
    require_readable(grad, slot)
    if grad.is_sparse:
        return agreement.fingerprint(Sparse(to_array(grad._indices()), to_array(grad._values())))
    return agreement.fingerprint(to_array(grad))


class _Group(NamedTuple):
    """The gradients of one dtype."""

    memory: Array
    """The address space, as values of that dtype."""
    rows: Array
    offsets: Array
    """For each of `rows`, the elements to read."""


@lru_cache(maxsize=16)
def _groups(sizes: tuple[int, ...], dtypes: tuple[str, ...]) -> list[_Group]:
    """`sizes` are in bytes, and 0 for what cannot be read by address."""
    spread = np.linspace(0, 1, max(_SAMPLES // max(len(sizes), 1), _FEWEST_SAMPLES))
    groups = []
    for name in dict.fromkeys(dtypes):
        dtype = ml_dtypes.finfo(np.dtype(name)).dtype  # a complex number is read as two real ones
        rows = np.flatnonzero((np.array(dtypes) == name) & (np.array(sizes) > 0))
        counts = np.array(sizes)[rows] // dtype.itemsize
        offsets = np.outer(counts - 1, spread).astype(np.int64)
        groups.append(_Group(np.frombuffer(MEMORY, dtype), rows, offsets))
    return groups


class Changes(NamedTuple):
    rows: list[int]
    factor: float | None = None
    """Set if all gradients seem to have been multiplied by one number, in place."""


class Snapshot:
    """The identities and versions of some gradients and, on the host, a sample of their values."""

    def __init__(self, grads: list[Tensor], slots: Sequence[Slot], sizes: list[int]) -> None:
        """`sizes` has the bytes of each slot."""
        self._grads, self._versions = grads, versions(grads)
        self._storages: Sequence[UntypedStorage | None]
        if located := locate(grads, sizes):
            self._addresses, self._storages = located
        else:
            self._addresses = list(map(_address_or_zero, grads, slots))
            pairs = list(zip(grads, self._addresses, sizes, strict=True))
            self._storages = [grad.untyped_storage() if start else None for grad, start, _ in pairs]
            sizes = [size if start else 0 for _, start, size in pairs]
        self._all_readable = located is not None
        self._groups = _groups(tuple(sizes), tuple(map(attrgetter("dtype"), slots)))
        starts = np.array(self._addresses, np.int64) - FIRST_ADDRESS
        self._places = [
            group.offsets + (starts[group.rows] // group.memory.itemsize)[:, None]
            for group in self._groups
        ]
        self._values = [
            group.memory.take(places)
            for group, places in zip(self._groups, self._places, strict=True)
        ]

    def is_same_tensor(self, row: int, grad: Tensor) -> bool:
        """False if the gradient was replaced, or given other memory."""
        start = self._addresses[row]
        return grad is self._grads[row] and (not start or grad.data_ptr() == start)

    def was_zero(self, row: int) -> bool:
        """Whether it was sampled, and showed nothing but zeros."""
        return any(
            row in group.rows and not values[group.rows == row].any()
            for group, values in zip(self._groups, self._values, strict=True)
        )

    def _replaced(self, grads: Sequence[Tensor | None]) -> set[int]:
        is_usual = self._all_readable and all(map(is_, grads, self._grads))
        if is_usual and list(map(Tensor.data_ptr, self._grads)) == self._addresses:
            return set()
        return {
            row
            for row, grad in enumerate(grads)
            if grad is None or not self.is_same_tensor(row, grad)
        }

    def compare(self, grads: Sequence[Tensor | None]) -> Changes:
        """`grads` are what the same parameters hold now."""
        changed = replaced = self._replaced(grads)
        now = versions(self._grads)
        bumped = set()
        if now != self._versions:
            bumped = set(np.flatnonzero(np.not_equal(now, self._versions)).tolist())
        factors = []
        for group, places, before in zip(self._groups, self._places, self._values, strict=True):
            rows = group.rows
            if replaced:  # their memory may have been freed
                kept = ~np.isin(rows, list(replaced))
                rows, places, before = rows[kept], places[kept], before[kept]
            after = group.memory.take(places)
            if after.tobytes() != before.tobytes():
                differing = (after.view(np.uint8) != before.view(np.uint8)).any(axis=1)
                changed = changed | set(rows[differing].tolist())
                factors.append(_common_factor(before, after))
        if not changed and not bumped:
            return Changes([])
        sampled = [values for values in self._values if values.size]
        is_telling = not sampled or any(map(_varies, sampled))
        is_whole = is_telling and not replaced and len(bumped) in (0, len(grads))
        factor = (factors[0] if factors else 1.0) if is_whole and None not in factors else None
        return Changes(sorted(changed | bumped), factor)


def _address_or_zero(grad: Tensor, slot: Slot) -> int:
    if not grad.is_cpu or grad.is_sparse or not slot.nbytes:
        return 0
    start = require_readable(grad, slot)
    return start if lies_as(grad, slot) else 0


def _common_factor(before: Array, after: Array) -> float | None:
    """The factor of at most 1 that turns `before` into `after`, as clipping or unscaling does."""
    limits = ml_dtypes.finfo(before.dtype)
    with np.errstate(all="ignore"):
        old, new = before.ravel().astype(np.float64), after.ravel().astype(np.float64)
        factor = float((new @ old) / (old @ old))
        error = max(_ROUNDINGS * float(limits.eps), _LEAST_ERROR)
        fits = np.abs(new - factor * old) <= error * np.abs(new) + float(limits.smallest_normal)
        return factor if 0 < factor <= 1 + error and fits.all() else None


def _varies(values: Array) -> bool:
    """Of gradients that are constant, any new constant would look like a multiple."""
    return bool((values != values[:, :1]).any())
