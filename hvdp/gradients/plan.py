"""How an optimizer's gradients travel. The ranks agree on a plan, and then need not ask again."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from hvdp.core.arrays import GPU
from hvdp.core.request import Signature
from hvdp.gradients.buckets import Groups, TensorSpec, plan_buckets

KIND = "gradients"


class FlatLayout(NamedTuple):
    """Tensors of one dtype and device that lie end to end in one array."""

    indices: tuple[int, ...]
    specs: tuple[TensorSpec, ...]
    mask: int
    """A bit for each index."""
    whole: TensorSpec
    """That of the array."""

    @property
    def is_on_gpu(self) -> bool:
        return self.whole.device == GPU


def mask_of(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)


def lay_out(
    specs: Sequence[TensorSpec], indices: Iterable[int], alone_from: float
) -> list[FlatLayout]:
    """A tensor of `alone_from` bytes or more is an array of its own, so it may need no copy."""
    groups: dict[object, list[int]] = {}
    for index in indices:
        spec = specs[index]
        key = index if spec.nbytes >= alone_from else (spec.dtype, spec.device)
        groups.setdefault(key, []).append(index)
    layouts = []
    for group in groups.values():
        members = tuple(specs[index] for index in group)
        whole = members[0]._replace(shape=(sum(spec.size for spec in members),), axes=None)
        layouts.append(FlatLayout(tuple(group), members, mask_of(group), whole))
    return layouts


@dataclass(frozen=True, eq=False)
class Plan:
    """Its fields are a request's signature, from which a rank in `join()` makes the same plan."""

    tensors: tuple[TensorSpec, ...]
    op: str
    gradient_predivide_factor: float
    compression: str
    sparse_as_dense: bool
    groups: Groups = None
    order: tuple[int, ...] = ()
    """The gradients that some rank has had in dense form, in the order in which they appear."""
    bucket_bytes: int = 0
    alone_from: float = math.inf

    @classmethod
    def field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def from_signature(cls, signature: Signature) -> Plan:
        _, tensors, *rest = signature
        return cls(tuple(TensorSpec(*tensor) for tensor in tensors), *rest)

    @cached_property
    def signature(self) -> Signature:
        _, *rest = (getattr(self, name) for name in self.field_names())
        return KIND, tuple(map(tuple, self.tensors)), *rest

    @cached_property
    def mask(self) -> int:
        """The gradients that have a place in a bucket."""
        return mask_of(self.order)

    @cached_property
    def on_gpu(self) -> bool:
        return any(spec.device == GPU for spec in self.tensors)

    @cached_property
    def buckets(self) -> list[list[FlatLayout]]:
        """Frozen and unused parameters are in none, so they cost neither memory nor traffic."""
        size = self.bucket_bytes
        cut = plan_buckets(self.tensors, self.order, size, self.groups, size // 16)
        members = ([index for index in bucket if self.mask >> index & 1] for bucket in cut)
        return [lay_out(self.tensors, each, self.alone_from) for each in members if each]

    def following(self, dense: int, gathered: int, orders: Iterable[Sequence[int]]) -> Plan:
        """With a place for each of the `dense` gradients, and none for the `gathered` ones."""
        wanted = (self.mask | dense) & ~gathered
        if wanted == self.mask:
            return self
        known = dict.fromkeys(chain(*orders, self.order, range(len(self.tensors))[::-1]))
        return replace(self, order=tuple(index for index in known if wanted >> index & 1))
