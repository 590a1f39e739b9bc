"""Tells which gradients the script has changed while it was in control.

A model may have thousands of gradients, so the usual cases run no Python code for each.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdp.adapter import FIRST_ADDRESS, MEMORY
from hvdp.gradients import digest
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.protocol import CLEARED, Edit
from hvdp.torch import compat
from hvdp.torch.grads.flat import in_memory_order, lies_as
from hvdp.torch.refusals import fault
from hvdp.torch.tensors import address, addresses, to_array, versions

UNREAD = 1
"""Stands for the digest of a gradient on a GPU, since reading it would make every step wait."""
_HEAD_BYTES = 64 << 10
_SHAPE_VALUES = 16
_NO_HEAD = memoryview(b"")
_is_cpu = attrgetter("is_cpu")


def require_readable(grad: Tensor, spec: TensorSpec) -> None:
    try:
        if grad.layout is not torch.strided and not grad.is_sparse:
            raise ValueError(f"It is {grad.layout}; use a dense or a sparse COO parameter.")
        if not grad.is_sparse:
            address(grad)
    except ValueError as error:
        raise ValueError(f"The gradient of {spec.name!r} cannot be reduced. {error}") from None


def has_values(grad: Tensor) -> bool:
    """It waits for a GPU. A gradient that cannot be read is not taken for zeros."""
    values = compat.sparse_values(grad) if grad.is_sparse else grad
    return bool(fault(values) or values.any())


@cache
def _of_zeros(nbytes: int) -> int:
    return digest.of_array(np.zeros(nbytes, np.uint8))


def exact_digest(grad: Tensor | None, spec: TensorSpec) -> int:
    """Of all its values. That of zeros is `CLEARED`."""
    if grad is None or (grad.is_sparse and not has_values(grad)):
        return CLEARED
    require_readable(grad, spec)
    if grad.is_sparse:
        summed = grad.detach().coalesce()
        parts = map(to_array, (summed.indices(), summed.values()))
        return digest.of_value(list(map(digest.of_array, parts)))
    values = to_array(in_memory_order(grad.detach(), spec))
    return digest.of_array(values) ^ _of_zeros(values.nbytes)


def describe(grad: Tensor | None, spec: TensorSpec, is_changed: bool) -> Edit:
    """What other ranks need in order to judge a gradient that may differ from theirs."""
    edit = Edit(exact_digest(grad, spec), is_changed)
    if grad is None or edit.digest == CLEARED or not is_changed:
        return edit
    values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    tolerance, values = 16 * torch.finfo(values.dtype).eps, values.cpu().reshape(-1)
    largest, values = float(values.abs().max()), values[values != 0]
    shape = values[:: len(values) // _SHAPE_VALUES + 1].double() / largest
    return edit._replace(largest=largest, shape=tuple(shape.tolist()), tolerance=tolerance)


def _head(grad: Tensor, spec: TensorSpec) -> memoryview:
    """The first bytes of a gradient on the host, which are all of a small one."""
    if type(grad) is not Tensor or not grad.is_cpu or grad.layout is not torch.strided:
        return _NO_HEAD
    try:
        start = address(grad) - FIRST_ADDRESS
    except ValueError:
        return _NO_HEAD
    is_dense = grad.is_contiguous() if spec.axes is None else lies_as(grad, spec)
    nbytes = min(grad.nbytes, _HEAD_BYTES)
    return MEMORY[start : start + nbytes] if is_dense and nbytes else _NO_HEAD


class Snapshot:
    """The identities and versions of some gradients and, on the host, digests of their heads.

    The heads show a change through `.data`, which no version does. It keeps no gradient alive.
    """

    def __init__(
        self, grads: Sequence[Tensor | None], specs: Sequence[TensorSpec], last: Snapshot | None
    ) -> None:
        """`last` is an earlier one, whose work serves again if the tensors are the same."""
        has_all = type(None) not in map(type, grads)
        present: list[Any] = [*grads] if has_all else [g for g in grads if g is not None]
        self.indices: Sequence[int] = range(len(grads))
        if not has_all:
            self.indices = [index for index, grad in enumerate(grads) if grad is not None]
        self._tensors = list(map(weakref.ref, present))
        self._versions, self._addresses = versions(present), addresses(present)
        if last is not None and self._has_same_tensors(last):
            self._heads: list[memoryview] = last._heads
        elif any(map(_is_cpu, present)):
            self._heads = list(map(_head, present, map(specs.__getitem__, self.indices)))
        else:
            self._heads = [_NO_HEAD] * len(present)
        self._digests = list(map(digest.of_bytes, self._heads))

    def _has_same_tensors(self, other: Snapshot) -> bool:
        is_alike = self._addresses == other._addresses and self.indices == other.indices
        return is_alike and all(map(is_, self._tensors, other._tensors))

    def _rows(self) -> dict[int, tuple[int, ...]]:
        columns = map(id, self._tensors), self._addresses, self._versions, self._digests
        return dict(zip(self.indices, zip(*columns, strict=True), strict=True))

    def changes_since(self, old: Snapshot) -> tuple[list[int], set[int]]:
        """The gradients that have changed or gone, and those of them that are other tensors."""
        is_in_place = self._has_same_tensors(old)
        if is_in_place and self._versions == old._versions and self._digests == old._digests:
            return [], set()
        now, before = self._rows(), old._rows()
        changed = [index for index, row in before.items() if now.get(index) != row]
        replaced = () if is_in_place else changed
        return changed, {i for i in replaced if now.get(i, ())[:2] != before[i][:2]}

    def whole_digests(self, indices: Iterable[int]) -> dict[int, int]:
        """`exact_digest` for those of these gradients that fit into their heads."""
        rows = zip(self.indices, map(len, self._heads), self._digests, strict=True)
        wanted = set(indices)
        return {i: d ^ _of_zeros(n) for i, n, d in rows if 0 < n < _HEAD_BYTES and i in wanted}
