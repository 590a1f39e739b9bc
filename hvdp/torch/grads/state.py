"""Knows what an optimizer's `.grad`s hold, and what the script has done to them since.

| Phase     | `.grad` holds                                  | A change by the script is        |
| `LOCAL`   | this rank's terms of a sum that is yet to come | refused, unless it clears them   |
| `REDUCED` | what all ranks have                            | compared between the ranks       |
| `SPENT`   | what the last step has used                    | this rank's own affair           |

Before autograd adds to reduced gradients, or they travel again, `reopen` makes terms of them.
"""

from __future__ import annotations

import marshal
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from hvdp.adapter import Sum
from hvdp.gradients import digest
from hvdp.gradients.protocol import CLEARED
from hvdp.gradients.reducer import GradientReducer
from hvdp.torch import compat
from hvdp.torch.grads.snapshot import UNREAD, Snapshot, describe, exact_digest, has_values
from hvdp.torch.refusals import fault
from hvdp.torch.tensors import addresses, versions

LOCAL, REDUCED, SPENT = "local", "reduced", "spent"
grad_of = attrgetter("grad")

_CHANGED_EARLY = (
    "the gradient of {!r} was changed before its reduction, as by clipping or scaling. That acts "
    "on one rank's part, and not on the whole. Call optimizer.synchronize() on every rank before "
    "the change. A change meant for a rank's own part goes under `with optimizer.no_sync():`."
)
_REPLACED_SUM = (
    "the gradient of {!r} was replaced after the last step, and backward() added to it. With "
    "op=Sum, hvdp cannot tell whether it held the sum or one rank's term. Call "
    "optimizer.zero_grad() before setting a gradient."
)


def set_grads(params: Iterable[Tensor], grads: Iterable[Tensor | None]) -> None:
    """It runs no Python code for each."""
    deque(map(Tensor.grad.__set__, params, grads), maxlen=0)  # type: ignore[union-attr]


class GradientState:
    """One thread at a time uses it, with tensor subclasses switched off."""

    def __init__(self, reducer: GradientReducer, params: Sequence[Tensor]) -> None:
        self._reducer, self._params = reducer, params
        self._last: Snapshot | None = None
        self._handed_out: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """What `autograd.grad()` has returned, which may become `.grad`, and its version."""
        self.forget()

    def forget(self) -> None:
        """Take whatever `.grad` holds for this rank's terms."""
        self.phase, self.is_local, self.has_failed = LOCAL, True, False
        self._has_just_failed = self.has_all_in_place = False
        """Whether every parameter has the very tensor that the last round has left it."""
        self.shared: set[int] = set()
        """The gradients that hold something which all ranks have."""
        self.factor = 1.0
        """What turns such a gradient into this rank's term."""
        self.edits: dict[int, int] = {}
        """The digests of shared gradients that were changed, until the ranks have compared them."""
        self._problems: dict[int, str] = {}
        self._snapshot: Snapshot | None = None

    def grads(self) -> list[Tensor | None]:
        return list(map(grad_of, self._params))

    def watch(self) -> None:
        """The script runs next."""
        self._snapshot = self._last = Snapshot(self.grads(), self._reducer.plan.tensors, self._last)

    def reduced(self, factor: float) -> None:
        self.forget()
        self.phase, self.is_local, self.factor = REDUCED, False, factor
        self.watch()
        assert self._snapshot is not None
        self.shared = set(self._snapshot.indices)
        self.has_all_in_place = len(self.shared) == len(self._params)

    def stepped(self, is_counted: bool = False) -> None:
        """A mean that all ranks hold is a valid term as it is, so only sums need watching."""
        shared, factor = self.shared, self.factor
        self.forget()
        self.phase = SPENT
        if shared and (is_counted or self._reducer.op == Sum):
            self.shared, self.factor = shared, 1.0 if is_counted else factor
            self.watch()

    def failed(self) -> None:
        self.has_failed = self._has_just_failed = True

    def changed_early(self, index: int) -> None:
        self._problems[index] = _CHANGED_EARLY

    def handed_out(self, index: int, grad: Tensor | None) -> None:
        if grad is not None and not fault(grad):
            self._handed_out[index] = weakref.ref(grad), versions([grad])[0]

    def look(self, before_pass: bool = False, is_own: bool = False) -> bool:
        """Note what the script has done, and return whether it has cleared all gradients.

        With `is_own`, the script has said that it works on this rank's terms.
        """
        if self._handed_out:
            self._look_at_handed_out(is_own)
        if (old := self._snapshot) is None:
            return False
        grads = self.grads()
        new = self._snapshot = self._last = Snapshot(grads, self._reducer.plan.tensors, old)
        changed, replaced = new.changes_since(old)
        if len(new.indices) != len(old.indices) or replaced:
            self.has_all_in_place = False
            self.is_local |= not set(new.indices).issubset(old.indices)
        if self._has_just_failed:
            # On a GPU the script may have cleared them before hvdp heard of the failure.
            gone = (i for i, grad in enumerate(grads) if grad is None or not has_values(grad))
            changed = sorted({*changed, *gone})
        if not changed:
            return False
        # A rank that runs no pass must find a sum cleared if those that run one do.
        is_spent_mean = self.phase == SPENT and self.factor == 1
        trusts_gpu = is_spent_mean or (self.phase == REDUCED and not before_pass)
        digests = new.whole_digests(changed)
        for index in (index for index in changed if index not in digests):
            digests[index] = self._digest(index, grads[index], index in replaced, trusts_gpu)
        cleared = {index for index, each in digests.items() if each == CLEARED}
        if cleared.issuperset(new.indices):
            self.cleared()
            return True
        self._note(digests, cleared, replaced, before_pass, is_own)
        return False

    def compare_kept_sums(self) -> None:
        """The last step's sums travel again, and on a GPU a write through `.data` is unseen."""
        for index in self.shared - self.edits.keys() if self.phase == SPENT else ():
            grad = self._params[index].grad
            if self.factor != 1 and grad is not None and not grad.is_cpu and has_values(grad):
                self.edits[index] = exact_digest(grad, self._reducer.plan.tensors[index])

    def _digest(self, index: int, grad: Tensor | None, is_replaced: bool, trusts_gpu: bool) -> int:
        if grad is not None and not grad.is_cpu and not (is_replaced and self.phase == REDUCED):
            return UNREAD if (trusts_gpu and not is_replaced) or has_values(grad) else CLEARED
        return exact_digest(grad, self._reducer.plan.tensors[index])

    def _note(
        self,
        digests: dict[int, int],
        cleared: set[int],
        replaced: Collection[int],
        before_pass: bool,
        is_own: bool,
    ) -> None:
        changed = digests.keys() - cleared
        if self.phase == REDUCED:
            self.edits.update((i, digests[i]) for i in digests.keys() & self.shared)
            self.is_local |= not changed <= self.shared
        elif self.phase == LOCAL:
            self.edits.update(dict.fromkeys(cleared & self.shared, CLEARED))
            self._problems.update(dict.fromkeys(() if is_own else changed, _CHANGED_EARLY))
        elif before_pass and self._reducer.op == Sum:
            # A sum that was changed in place, as by decaying it, is still one if all ranks agree.
            self.edits.update((i, digests[i]) for i in changed & self.shared)
            self._problems.update(dict.fromkeys(changed & self.shared & {*replaced}, _REPLACED_SUM))
        else:
            self.shared -= changed  # a loop with no backward pass writes each rank's own terms
        if cleared:
            tensors = self._reducer.plan.tensors
            self._reducer.hook.forget(tensors[index].name for index in cleared & self.shared)
            self._problems = {i: text for i, text in self._problems.items() if i not in cleared}
            self.shared -= cleared

    def _look_at_handed_out(self, is_own: bool) -> None:
        handed_out, self._handed_out = self._handed_out, {}
        for index, (reference, version) in () if is_own else handed_out.items():
            given, grad = reference(), self._params[index].grad
            if given is None or grad is None or addresses([given]) != addresses([grad]):
                continue
            if versions([given])[0] > version and has_values(grad):
                self.changed_early(index)

    def cleared(self) -> None:
        """All gradients are None or zeros."""
        edits, has_failed = self.edits, self.has_failed
        if self.shared and self.phase != SPENT:
            edits |= dict.fromkeys(self.shared, CLEARED)
            self._reducer.hook.discard()
        self.forget()
        self.edits, self.has_failed = edits, has_failed

    def reopen(self) -> None:
        """Autograd or a round takes the gradients next, and needs each to be this rank's term."""
        if self.factor != 1:
            make_terms([self._params[index] for index in self.shared], self.factor)
        if self.phase == SPENT:
            self.shared = set()
        self.phase, self.is_local, self.has_all_in_place = LOCAL, True, False
        self.factor, self._snapshot, self._has_just_failed = 1.0, None, False

    def report(self, explains: bool, is_local: bool) -> dict[str, object]:
        """This part of a `Report`. With `explains`, the ranks' edits have turned out to differ."""
        tensors, fields = self._reducer.plan.tensors, dict[str, object]()
        if self._problems and is_local:
            index, text = next(iter(self._problems.items()))
            fields["problem"] = text.format(tensors[index].name)
        if self.edits:
            pairs = sorted(self.edits.items())
            fields["edits"] = digest.of_bytes(marshal.dumps(pairs, 2))
        if explains:
            details: dict[int, tuple[object, ...]] = {
                index: (each, True) for index, each in self.edits.items()
            }
            for index in self.shared if self.phase == REDUCED else ():
                if not fault(grad := self._params[index].grad) or grad is None or grad.is_sparse:
                    details[index] = tuple(describe(grad, tensors[index], index in self.edits))
            is_mixed = self.phase != REDUCED
            fields.update(details=details, is_mixed=is_mixed, has_failed=self.has_failed)
        return fields


def make_terms(params: Sequence[Tensor], factor: float) -> None:
    """Multiply the gradients, each once."""
    grads = {}
    for param in params:
        if (grad := param.grad) is not None and grad.requires_grad:
            param.grad = grad.detach() * factor  # a graph may have saved the old values
        elif grad is not None and type(grad) is Tensor:
            grads[id(grad)] = grad
    with torch.inference_mode():
        if grads:
            compat.foreach.mul_(list(grads.values()), factor)
