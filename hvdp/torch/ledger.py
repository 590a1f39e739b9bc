"""Knows which `.grad`s hold reduced values, and what the user has done to them since."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from operator import attrgetter

from torch import Tensor

from hvdp.core.agreement import Fingerprint
from hvdp.core.buckets import Slot
from hvdp.core.gradients import GradientExchange
from hvdp.core.ops import Sum
from hvdp.torch.reports import CLEARED, HOOKED, IN_PLACE, REPLACED, SHARE, UNKNOWN, Edit
from hvdp.torch.snapshots import Snapshot, fingerprint, versions

# Marks live on the gradient tensor, so that they end with it however it is dropped or replaced.
_REDUCED = "_hvdp_reduced"
_STEPPED = "_hvdp_stepped"  # its version after the step that used it

grad_of = attrgetter("grad")


def is_marked(grad: Tensor | None) -> bool:
    """Whether all ranks hold this gradient. Only kept where reducing it again would change it."""
    return hasattr(grad, _REDUCED)


def unmark(grad: Tensor | None) -> None:
    if grad is not None:
        vars(grad).pop(_REDUCED, None)
        vars(grad).pop(_STEPPED, None)


def _is_zero(values: Fingerprint) -> bool:
    return not values or not values[-1][-1]


class Ledger:
    """A changed gradient is reported in the next round, where the ranks compare their changes."""

    def __init__(self, exchange: GradientExchange, params: Sequence[Tensor]) -> None:
        self.reduced: set[int] = set()
        """The gradients that were reduced since they were last stepped on or cleared."""
        self.edits: dict[int, Edit] = {}
        self.stale: dict[int, Fingerprint] = {}
        self.factor = 1.0
        self.edited_early = False
        self.summing = exchange.op == Sum
        self.repeatable = exchange.reducer.lossless and not self.summing
        """Whether a gradient that all ranks share stays the same if it is reduced again."""
        self._exchange, self._params = exchange, params
        self._snapshot: Snapshot | None = None
        self._watched: list[int] = []
        self._layout: tuple[Sequence[Slot], list[int], list[Slot], list[int]] = ((), [], [], [])
        self._waiting: tuple[dict[int, Tensor], list[int]] = ({}, [])
        self._outlived_step: set[int] = set()
        """With op=Sum, the gradients that the last step used and `zero_grad()` has not cleared."""

    def _fingerprint(self, index: int, grad: Tensor) -> Fingerprint:
        return fingerprint(grad, self._exchange.slots[index])

    def settle(self, index: int, grad: Tensor) -> None:
        self.reduced.add(index)
        if not self.repeatable:
            self._outlived_step.discard(index)
            vars(grad).pop(_STEPPED, None)
            setattr(grad, _REDUCED, True)

    def watch(self) -> None:
        """The user's code runs next, so note what the reduced gradients are like."""
        self._snapshot = None
        indices = sorted(self.reduced)
        grads = list(map(grad_of, map(self._params.__getitem__, indices)))
        if type(None) in map(type, grads):
            indices = [index for index in indices if self._params[index].grad is not None]
            grads = [grad for grad in grads if grad is not None]
            self.reduced = set(indices)
        if indices:
            if self._layout[0] is not self._exchange.slots or self._layout[1] != indices:
                slots = [self._exchange.slots[index] for index in indices]
                self._layout = (self._exchange.slots, indices, slots, [s.nbytes for s in slots])
            self._watched, self._snapshot = indices, Snapshot(grads, *self._layout[2:])

    def stop_watching(self) -> None:
        """Autograd changes the gradients next."""
        self._snapshot, self._waiting = None, ({}, [])

    def watch_waiting(self, indices: Iterable[int]) -> None:
        """Note the gradients that the user may take for reduced, although they are not yet."""
        grads = {at: grad for at in indices if (grad := self._params[at].grad) is not None}
        self._waiting = (grads, versions(list(grads.values())))

    def examine(self, local: Container[int], exact: bool, unseen: Collection[int] = ()) -> bool:
        """Record what has changed since `watch`, and return whether the ranks must compare it.

        Unless `exact`, a common factor is compared later, and changes in place on a GPU are
        trusted, so that clipping costs no round and no wait. The user may change the `local`
        gradients freely, and autograd has already added to the `unseen` ones.
        """
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is None:
            return False
        grads = list(map(grad_of, map(self._params.__getitem__, self._watched)))
        rows, factor = snapshot.compare(grads)
        if not rows:
            self._snapshot = snapshot
            return False
        if factor and not (exact or unseen or local):
            self.factor *= factor
            return False
        found: dict[int, Edit] = {}
        for row in rows:
            index, grad = self._watched[row], grads[row]
            in_place = grad is not None and snapshot.is_same_tensor(row, grad)
            if grad is None:
                found[index] = (CLEARED, ())
            elif index in unseen:
                is_new = not (in_place or grad.is_sparse or grad.requires_grad)
                found[index] = (CLEARED if is_new else UNKNOWN, ())
            elif not (exact or grad.is_cpu or in_place) and self.repeatable:
                self.reduced.remove(index)  # to reduce it again is quicker than to read it
            elif exact or grad.is_cpu or not in_place:
                values = self._fingerprint(index, grad)
                if _is_zero(values) and (index in local or not snapshot.was_zero(row)):
                    found[index] = (CLEARED, ())
                elif index not in local:
                    found[index] = (IN_PLACE if in_place else REPLACED, values)
                    self.settle(index, grad)
        self._record(found)
        return bool(found)

    def _record(self, edits: dict[int, Edit]) -> None:
        self.edits |= edits
        cleared = [index for index, (kind, _) in edits.items() if kind == CLEARED]
        self.reduced.difference_update(cleared)
        self._exchange.reducer.forget(self._exchange.slots[index].name for index in cleared)
        for index in () if self.repeatable else cleared:
            unmark(self._params[index].grad)

    def _changed_while_waiting(self, unseen: Container[int] = ()) -> list[bool]:
        """For each gradient of `watch_waiting` that has changed, whether it is all zeros."""
        (grads, before), self._waiting = self._waiting, ({}, [])
        now = versions(list(grads.values()))
        return [
            not (grad._values() if grad.is_sparse else grad).any()
            for (index, grad), old, new in zip(grads.items(), before, now, strict=True)
            if old != new and index not in unseen
        ]

    def were_zeroed(self, unseen: Container[int]) -> bool:
        """Whether the user has cleared the waiting gradients in place."""
        zeros = self._changed_while_waiting(unseen)
        return bool(zeros) and all(zeros)

    def examine_waiting(self) -> bool:
        """Whether the user has changed the waiting gradients, other than by clearing them."""
        edited = not all(self._changed_while_waiting())
        self.edited_early |= edited
        return edited

    def examine_after_hooks(self, index: int, reduced: Tensor, version: int) -> None:
        """The user's hooks have run on `reduced`, which had this version."""
        grad = self._params[index].grad
        if grad is None:
            self.reduced.discard(index)
            return
        self.settle(index, grad)
        if grad.is_cpu or grad is not reduced or grad._version != version:
            self.edits[index] = (HOOKED, self._fingerprint(index, grad))

    def examine_leftover(self, index: int, grad: Tensor, kind: int) -> None:
        """With op=Sum, have the ranks confirm what a gradient from the last step is taken for."""
        if index in self._outlived_step:
            self._outlived_step.remove(index)
            if grad.is_cpu and getattr(grad, _STEPPED, None) != versions([grad])[0]:
                values = self._fingerprint(index, grad)
                if not _is_zero(values):
                    self.edits[index] = (kind, values)

    def found_none(self, index: int) -> None:
        """The parameter has no gradient, so its next one is not from the last step."""
        self._outlived_step.discard(index)

    def find_unreduced(self, local: Container[int], after_pass: bool) -> list[int]:
        """The gradients that no hook saw, being set by hand or left from the last step."""
        if len(self.reduced) == len(self._params):
            return []
        found, seen = [], set()
        for index, param in enumerate(self._params):
            if (grad := param.grad) is None or index in self.reduced:
                continue
            if id(grad) in seen:  # the two may have different results
                grad = param.grad = grad.clone()
            seen.add(id(grad))
            if index in local:
                continue
            (version,) = versions([grad])
            is_untouched = getattr(grad, _STEPPED, version) == version
            # A loop that runs no backward pass writes each rank's own term into the old tensor.
            if is_marked(grad) and (is_untouched or (self.summing and after_pass)):
                self.stale[index] = self._fingerprint(index, grad)
            else:
                self.examine_leftover(index, grad, SHARE)
                unmark(grad)
                found.append(index)
        return found

    def reported(self) -> None:
        self.edits, self.factor, self.edited_early = {}, 1.0, False

    def clearing(self) -> None:
        """`optimizer.zero_grad()` is about to run."""
        self.edits |= dict.fromkeys(self.reduced, (CLEARED, ()))
        self._reset()
        self._outlived_step.clear()
        for grad in () if self.repeatable else map(grad_of, self._params):
            unmark(grad)

    def stepped(self) -> None:
        if self.summing:
            self._outlived_step = set(self.reduced)
        self.edits, self.edited_early = {}, False
        self._reset()
        if not self.repeatable:
            grads = [grad for grad in map(grad_of, self._params) if grad is not None]
            for grad, version in zip(grads, versions(grads), strict=True):
                setattr(grad, _STEPPED, version)

    def _reset(self) -> None:
        self.reduced, self.stale = set(), {}
        self.stop_watching()
