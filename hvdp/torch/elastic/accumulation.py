"""Keeps in a commit the gradients that no step has used yet, as in the middle of an accumulation.

Each rank has its own, and any rank may die. So a commit holds what all of them add up to, and the
ranks that resume from it, however many they are, each begin with an equal part of that.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdp.adapter import Adasum, ProcessSet, Sum, calls, global_process_set, runtime
from hvdp.torch import compat, operations
from hvdp.torch.grads.state import LOCAL, REDUCED
from hvdp.torch.grads.sync import GradientSync

Kept: TypeAlias = dict[str, tuple[list[Tensor | None], float | None]]
"""For each optimizer's name in the state, the gradients on the host, and their count if any."""
_NONE, _DENSE = -1, 99
"""The form of a gradient. Between these lie the numbers of sparse dimensions."""
_Marks: TypeAlias = list[tuple[weakref.ref[Tensor], int]]
"""The gradients at some moment, with their versions."""
_at_last_step: weakref.WeakKeyDictionary[Optimizer, _Marks | None] = weakref.WeakKeyDictionary()


def _sync(optimizer: Optimizer) -> GradientSync | None:
    """None for an optimizer whose gradients hvdp does not reduce, as under DDP or with Adasum."""
    is_reduced = hasattr(optimizer, "_hvdp") and getattr(optimizer, "op", None) != Adasum
    return optimizer._hvdp.sync if is_reduced else None  # type: ignore[attr-defined]


def _has_begun(optimizer: Optimizer) -> bool:
    """False if it is known that no backward pass has run since the last step."""
    if (sync := _sync(optimizer)) and sync.reducer.comm:
        state = sync.exchange.state
        return bool(sync.passes or state.has_failed or state.phase == REDUCED)
    if optimizer not in _at_last_step:
        optimizer.register_step_post_hook(_note_step)
    marks = _at_last_step.setdefault(optimizer, None)
    return marks is None or not _is_unchanged(marks, [optimizer])


def _terms(
    optimizer: Optimizer, grads: Sequence[Tensor | None], present: int
) -> tuple[list[float], float | None]:
    """The factors with which the ranks' gradients add up to the whole, and this rank's count.

    Ranks that are not `present` are in `join()`, and add nothing.
    """
    if (sync := _sync(optimizer)) is None:
        return [1 / present] * len(grads), None
    state, counts = sync.exchange.state, sync.exchange.counts
    if counts.count is not None and state.phase == REDUCED and counts.total:
        return [counts.total / present] * len(grads), counts.total / present
    if counts.count is not None:
        return [1] * len(grads), counts.count
    if sync.reducer.op == Sum:
        sums = {id(sync.params.tensors[at].grad) for at in state.shared if state.phase != LOCAL}
        return [1 / present if id(grad) in sums else 1 for grad in grads], None
    return [1 / present] * len(grads), None


def _go_on(optimizer: Optimizer, count: float | None) -> None:
    """Every further pass of this step reduces, since any of them may be the last."""
    if sync := _sync(optimizer):
        sync.passes, sync.exchange.counts.count = sync.passes_per_step - 1, count


def _note_step(optimizer: Optimizer, *_: object) -> None:
    _at_last_step[optimizer] = _mark([optimizer])


def _mark(optimizers: Iterable[Optimizer]) -> _Marks:
    grads = (param.grad for each in optimizers for param in _params(each))
    return [(weakref.ref(grad), compat.version(grad)) for grad in grads if grad is not None]


def _is_unchanged(marks: _Marks, optimizers: Iterable[Optimizer]) -> bool:
    now = _mark(optimizers)
    return len(now) == len(marks) and all(
        grad() is before() and version == earlier
        for (grad, version), (before, earlier) in zip(now, marks, strict=True)
    )


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _members(optimizer: Optimizer) -> ProcessSet:
    return getattr(optimizer, "process_set", global_process_set)


def _form(grad: Tensor | None) -> int:
    return _NONE if grad is None else grad.sparse_dim() if grad.is_sparse else _DENSE


def _added_up(optimizer: Optimizer) -> tuple[list[Tensor | None], float | None] | None:
    comm, params = runtime.communicator(_members(optimizer)), _params(optimizer)
    begun = comm.gather("elastic.accumulating", _has_begun(optimizer))
    if not any(begun.values()):
        return None
    grads = [param.grad for param in params]
    factors, count = _terms(optimizer, grads, len(begun))
    reports = calls.gather(comm, "elastic.forms", (tuple(map(_form, grads)), count)).values()
    forms = list(map(max, zip(*(each for each, _ in reports), strict=True)))
    used = [at for at, form in enumerate(forms) if form != _NONE]
    if not used:
        return None
    terms = [
        torch.zeros_like(params[at]) if (g := grads[at]) is None else g.detach().to_dense() * f
        for at, f in ((at, factors[at]) for at in used)
    ]
    sums = operations.allreduce(terms, Sum, 1, 1, _members(optimizer)).run("elastic", "gradients")
    whole: list[Tensor | None] = [None] * len(params)
    for at, total in zip(used, sums, strict=True):
        whole[at] = total.cpu() if forms[at] == _DENSE else total.cpu().to_sparse(forms[at])
    counts = [each for _, each in reports if each is not None]
    return whole, sum(counts) if counts else None


class UnusedGradients:
    def __init__(self) -> None:
        self._kept: Kept = {}
        self._marked: list[Optimizer] = []
        self._marks: _Marks = []
        """Their gradients at the time for which `_kept` stands."""

    def gather(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Changes no gradient, so a job that goes on is not affected. All ranks call."""
        kept: Kept = {}
        for name, optimizer in optimizers.items() if runtime.current() else ():
            if _members(optimizer).included() and (found := _added_up(optimizer)):
                kept[name] = found
        self._hold(optimizers, kept)

    def _hold(self, optimizers: Mapping[str, Optimizer], kept: Kept) -> None:
        self._kept, self._marked = kept, [optimizers[name] for name in kept]
        self._marks = _mark(self._marked)

    def read(self) -> Kept:
        """What was last gathered or written, unless training has gone on since."""
        return self._kept if _is_unchanged(self._marks, self._marked) else {}

    def write(self, optimizers: Mapping[str, Optimizer], kept: Kept) -> None:
        """Call once the optimizers are restored, and their gradients are cleared."""
        kept = {name: kept[name] for name in kept if name in optimizers}
        for name, (grads, count) in kept.items():
            optimizer = optimizers[name]
            size = (runtime.current() and _members(optimizer).size()) or 1
            parts = size if count is not None or getattr(optimizer, "op", None) == Sum else 1
            for param, grad in zip(_params(optimizer), grads, strict=True):
                if grad is not None and grad.is_sparse:
                    param.grad = grad.to(param.device) / parts
                elif grad is not None:
                    param.grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad).div_(parts)
            _go_on(optimizer, None if count is None else count / size)
        self._hold(optimizers, kept)
