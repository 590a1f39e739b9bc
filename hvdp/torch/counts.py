"""`add_count`: how many samples or tokens lie behind an optimizer's gradients.

Between two steps `.grad` holds sums until a round divides them by all ranks' total, and means from
then on. Autograd only ever adds sums, so a further pass first turns the means back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdp.gradients.reducer import GradientReducer
from hvdp.log import notice
from hvdp.torch import compat
from hvdp.torch.ledger import versions


def _has_values(grad: Tensor) -> bool:
    return bool((compat.sparse_values(grad) if grad.is_sparse else grad).any())


class _Probe(NamedTuple):
    """One gradient as hvdp left it. It shows `model.zero_grad()`, which tells no optimizer."""

    grad: Tensor
    version: int
    had_values: bool
    """False on a GPU too, where reading it would make every pass wait."""

    def is_among(self, grads: Sequence[Tensor]) -> bool:
        return any(grad is self.grad for grad in grads) and versions([self.grad]) == [self.version]


class ItemCount:
    """It is used by the thread that uses the `ParameterStore`."""

    def __init__(self, reducer: GradientReducer, params: Sequence[Tensor]) -> None:
        self.count: float | None = None
        """This rank's, over the passes whose gradients are in `.grad`."""
        self.total: float | None = None
        """That of all ranks, while `.grad` holds means."""
        self._reducer, self._params = reducer, params
        self._added: float | None = None
        """What was added for the pass to come."""
        self._last_added: float | None = None
        self._is_doubtful = False
        """Whether `zero_grad()` came after `_added`, which may be for a batch that was dropped."""
        self._divisors: dict[int, float] = {}
        self._probe: _Probe | None = None
        self._has_stepped = self._has_warned = False

    def add(self, count: float) -> None:
        earlier = 0 if self._is_doubtful else self._added or 0
        if earlier and count and not self._has_warned:
            self._has_warned = True
            notice(
                "add_count() was called twice with no backward pass between, so both counts are "
                "added. If the first was for a batch that was dropped, call optimizer.zero_grad() "
                "when dropping it: model.zero_grad() does not tell the optimizer."
            )
        self._added = count + earlier
        self._is_doubtful = False

    @property
    def pending(self) -> float | None:
        """What was added for a pass that has not begun yet."""
        return self._added

    def _grads(self) -> list[Tensor]:
        return [grad for param in self._params if (grad := param.grad) is not None]

    def watch(self) -> None:
        """The user's code runs next."""
        grad = min(self._grads(), key=lambda grad: grad.numel() or torch.inf, default=None)
        self._probe = None
        if grad is not None:
            self._probe = _Probe(grad, versions([grad])[0], grad.is_cpu and _has_values(grad))

    def _follow_clearing(self) -> None:
        grads, probe = self._grads(), self._probe
        if probe is not None and (probe.had_values or not probe.is_among(grads)):
            grads.sort(key=Tensor.numel)
            grads = grads if any(map(_has_values, grads)) else []
        if not grads and self.count is not None:
            self.clearing(doubtful=self._added is None or self._is_doubtful)

    def begin_pass(self) -> list[int]:
        """Autograd is about to add sums. Returns the gradients that were means until now."""
        probe, is_first = self._probe, self._has_stepped and self._added is not None
        if is_first and probe and probe.is_among(self._grads()) and _has_values(probe.grad):
            raise ValueError(
                "The gradients still hold the last step's means, to which a pass after add_count() "
                "cannot add its sums. Call optimizer.zero_grad() after each step."
            )
        self._follow_clearing()
        self._take_added()
        return self.undivide()

    def begin_closing(self, was_reduced: bool) -> None:
        """The user asks for the reduced gradients, outside a backward pass."""
        self._follow_clearing()
        if self._added and not self._is_doubtful and (was_reduced or self.total):
            self._added = None
            raise ValueError(
                "add_count() came after backward() had reduced the gradients. Call it before the "
                "backward pass of the loss that it counts."
            )
        if self.total is None and not was_reduced:
            if self._is_doubtful and self._added and not any(map(_has_values, self._grads())):
                self._added = 0
            self._take_added()
            self._reducer.set_count(self.count)

    def _take_added(self) -> None:
        if self._added is not None:
            self.count, self._last_added = (self.count or 0) + self._added, self._added
        self._added, self._probe = None, None
        self._is_doubtful = self._has_stepped = False

    def divided(self, indices: Iterable[int], total: float) -> None:
        self._divisors.update(dict.fromkeys(indices, total))

    @property
    def is_consistent(self) -> bool:
        """False if a further pass has raised the count in the middle of a round."""
        return len(set(self._divisors.values())) <= 1

    def settle(self) -> None:
        """All gradients are means, so any further round without a pass is a plain average."""
        self.total = max(self._divisors.values(), default=1)
        self._reducer.set_count(None)

    def undivide(self) -> list[int]:
        """Turn the means into terms that add up to the sums again, and return their indices."""
        size, indices = self._reducer.comm.size if self._reducer.comm else 1, []
        for index, total in self._divisors.items():
            if (grad := self._params[index].grad) is not None:
                grad.detach().mul_(total / size)
                indices.append(index)
        self._divisors, self.total = {}, None
        self._reducer.set_count(self.count)
        return indices

    def divide_alone(self) -> None:
        """What a round does, for a rank that has no peers."""
        if self.count is not None and self.total is None:
            # Two parameters may have one gradient tensor, which must be divided once.
            grads = {id(p.grad): at for at, p in enumerate(self._params) if p.grad is not None}
            for grad in (self._params[at].grad for at in grads.values()):
                assert grad is not None
                grad.data = grad.detach() / (self.count or 1)
            self.divided(grads.values(), self.count or 1)
            self.settle()

    def clearing(self, doubtful: bool = True) -> None:
        """A pass that raised may be tried again without a new count, so its own is kept."""
        if self._added is None and self.total is None:
            self._added = self._last_added
        self._is_doubtful = doubtful
        self.count = self.total = self._last_added = self._probe = None
        self._divisors = {}
        self._reducer.set_count(None)

    def stepped(self) -> None:
        self._added = self._last_added = None
        self.clearing(doubtful=False)
        self._has_stepped = True
        self.watch()
