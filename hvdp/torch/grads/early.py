"""Releases buckets while the backward pass goes on, as soon as autograd has filled each."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse
from operator import attrgetter, is_

from torch import Tensor

from hvdp.gradients.plan import Plan
from hvdp.gradients.round import Round
from hvdp.torch.grads.state import grad_of
from hvdp.torch.tensors import versions

_requires_grad = attrgetter("requires_grad")


class Schedule:
    """What holds for as long as the plan does."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.members = [[i for flat in bucket for i in flat.indices] for bucket in plan.buckets]
        place = {index: at for at, index in enumerate(plan.order)}
        self.closers = {max(each, key=place.__getitem__) for each in self.members[:-1]}
        """The gradient that comes last in each bucket. Only its hook runs Python code."""
        self.early = len(self.members) - 1
        """How many buckets may leave early. One that a nested pass has added to no longer may."""


class EarlyBuckets:
    """The buckets of one pass. They leave in order, so that all ranks send the same one."""

    def __init__(self, schedule: Schedule, opened: Round, params: Sequence[Tensor]) -> None:
        self._schedule, self._round, self._params = schedule, opened, params
        self._arrived: set[int] = set()
        self._seen = 0
        self._sent: list[tuple[list[Tensor | None], list[int]]] = []
        """For each bucket that has left, its gradients and their versions."""

    def _now(self, number: int) -> tuple[list[Tensor | None], list[int]]:
        grads = list(map(grad_of, map(self._params.__getitem__, self._schedule.members[number])))
        return grads, versions([grad for grad in grads if grad is not None])

    def release_full(self, arrivals: Sequence[int]) -> None:
        news = arrivals[self._seen :]
        self._arrived.update(news)
        self._seen += len(news)
        while (number := len(self._sent)) < self._schedule.early:
            missing = filterfalse(self._arrived.__contains__, self._schedule.members[number])
            if any(map(_requires_grad, map(self._params.__getitem__, missing))):
                return
            before = self._now(number)
            self._round.release(number)
            self._sent.append(before)

    def are_current(self) -> bool:
        """False if a gradient has changed since it was copied, as under a reentrant checkpoint."""
        for number, (grads, before) in enumerate(self._sent):
            now, after = self._now(number)
            if after != before or not all(map(is_, now, grads)):
                self._schedule.early = number
                return False
        return True
