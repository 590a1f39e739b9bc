"""Knows which `.grad`s hold reduced values, and what the user has done to them since.

A snapshot of identities, versions and a few values tells that cheaply, even of changes through
`.data`. The ranks compare what changed in their next round; see `gradients.window`.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter, is_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hvdp.adapter import FIRST_ADDRESS, MEMORY, Array, Sum
from hvdp.gradients import fingerprints
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.fingerprints import Fingerprint
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.window import CLEARED, HOOKED, IN_PLACE, REPLACED, SHARE, UNKNOWN, Edit
from hvdp.torch import compat
from hvdp.torch.tensors import Located, address, locate, to_array

_SAMPLES = 2048
"""How many values are watched in all, unless that leaves a gradient fewer than the next."""
_FEWEST_SAMPLES = 4
_ROUNDINGS = 8
_LEAST_ERROR = 1e-9  # the estimate of a factor is itself rounded

# Marks live on the gradient tensor, so that they end with it however it is dropped or replaced.
_REDUCED = "_hvdp_reduced"
_STEPPED = "_hvdp_stepped"  # its version after the step that used it

_NO_BUCKET: tuple[list[int], Sequence[object], None] = ([], (), None)

grad_of = attrgetter("grad")
_is_cpu = attrgetter("is_cpu")


def is_marked(grad: Tensor | None) -> bool:
    """Whether all ranks hold this gradient. Only kept where reducing it again would change it."""
    return hasattr(grad, _REDUCED)


def unmark(grad: Tensor | None) -> None:
    if grad is not None:
        vars(grad).pop(_REDUCED, None)
        vars(grad).pop(_STEPPED, None)


def _is_zero(values: Fingerprint) -> bool:
    return not values or not values[-1][-1]


def lies_as(grad: Tensor, spec: TensorSpec) -> bool:
    """Whether a dense gradient's memory holds exactly the spec's values, in the spec's order."""
    laid = grad if spec.axes is None or grad.ndim != len(spec.axes) else grad.permute(spec.axes)
    return (
        laid.shape == spec.shape
        and laid.dtype == getattr(torch, spec.dtype)
        and laid.is_contiguous()
        and not (laid.is_conj() or laid.is_neg())
    )


def require_readable(grad: Tensor, spec: TensorSpec) -> int:
    """Returns the address of a dense gradient, and 0 for a sparse one."""
    try:
        if grad.layout is not torch.strided and not grad.is_sparse:
            raise ValueError(f"It is {grad.layout}; use a dense or a sparse COO parameter.")
        return 0 if grad.is_sparse else address(grad)
    except ValueError as error:
        raise ValueError(f"The gradient of {spec.name!r} cannot be reduced. {error}") from None


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(compat.version, tensors))
    except RuntimeError:  # tensors made in inference mode have none
        return [0 if tensor.is_inference() else compat.version(tensor) for tensor in tensors]


def fingerprint(grad: Tensor, spec: TensorSpec) -> fingerprints.Fingerprint:
    """A few numbers that depend on every value. It waits for a GPU."""
    require_readable(grad, spec)
    if grad.is_sparse:
        return fingerprints.fingerprint(
            Sparse(to_array(compat.sparse_indices(grad)), to_array(compat.sparse_values(grad)))
        )
    return fingerprints.fingerprint(to_array(grad))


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
        dtype = np.empty(0, name).real.dtype  # a complex number is read as two real ones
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

    def __init__(
        self,
        grads: list[Tensor],
        specs: Sequence[TensorSpec],
        sizes: list[int],
        known: Located | None,
    ) -> None:
        """`sizes` has the bytes of each spec. `known` is where the gradients lay a moment ago."""
        self._grads, self._versions = grads, versions(grads)
        self._storages: Sequence[UntypedStorage | None]
        self._groups: list[_Group]
        self._places: list[Array]
        self._values: list[Array]
        is_known = known is not None and list(map(Tensor.data_ptr, grads)) == known.addresses
        if located := known if is_known else locate(grads, sizes):
            self._addresses, self._storages = located
        elif not any(map(_is_cpu, grads)):  # on a GPU nothing is sampled
            self._addresses, self._storages = [0] * len(grads), ()
            self._groups, self._places, self._values = [], [], []
            return
        else:
            self._addresses = list(map(_address_or_zero, grads, specs))
            pairs = list(zip(grads, self._addresses, sizes, strict=True))
            self._storages = [grad.untyped_storage() if start else None for grad, start, _ in pairs]
            sizes = [size if start else 0 for _, start, size in pairs]
        self._groups = _groups(tuple(sizes), tuple(map(attrgetter("dtype"), specs)))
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
        if all(map(is_, grads, self._grads)) and (
            not any(self._addresses)
            or (all(self._addresses) and list(map(Tensor.data_ptr, self._grads)) == self._addresses)
        ):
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


def _address_or_zero(grad: Tensor, spec: TensorSpec) -> int:
    if not grad.is_cpu or grad.is_sparse or not spec.nbytes:
        return 0
    start = require_readable(grad, spec)
    return start if lies_as(grad, spec) else 0


def _common_factor(before: Array, after: Array) -> float | None:
    """The factor of at most 1 that turns `before` into `after`, as clipping or unscaling does."""
    limits = torch.finfo(getattr(torch, before.dtype.name))
    with np.errstate(all="ignore"):
        old, new = before.ravel().astype(np.float64), after.ravel().astype(np.float64)
        factor = float((new @ old) / (old @ old))
        error = max(_ROUNDINGS * float(limits.eps), _LEAST_ERROR)
        fits = np.abs(new - factor * old) <= error * np.abs(new) + float(limits.smallest_normal)
        return factor if 0 < factor <= 1 + error and fits.all() else None


def _varies(values: Array) -> bool:
    """Of gradients that are constant, any new constant would look like a multiple."""
    return bool((values != values[:, :1]).any())


class Ledger:
    """A changed gradient is reported in the next round, where the ranks compare their changes."""

    def __init__(self, reducer: GradientReducer, params: Sequence[Tensor]) -> None:
        self.reduced: set[int] = set()
        """The gradients that were reduced since they were last stepped on or cleared."""
        self.edits: dict[int, Edit] = {}
        self.stale: dict[int, Fingerprint] = {}
        self.factor = 1.0
        self.edited_early = False
        self.summing = reducer.op == Sum
        self.repeatable = reducer.hook.lossless and not self.summing
        """Whether a gradient that all ranks share stays the same if it is reduced again."""
        self._reducer, self._params = reducer, params
        self._snapshot: Snapshot | None = None
        self._before_pass: Snapshot | None = None
        self._watched: list[int] = []
        self._on_gpu: dict[int, Fingerprint] = {}
        """By row of the snapshot."""
        self._latest: tuple[list[int], Sequence[object], Located | None] = _NO_BUCKET
        """The last bucket. If it holds all gradients, `watch` need not locate them again."""
        self._layout: tuple[Sequence[TensorSpec], list[int], list[TensorSpec], list[int]] = (
            (),
            [],
            [],
            [],
        )
        self._waiting: tuple[dict[int, Tensor], list[int]] = ({}, [])
        self._outlived_step: set[int] = set()
        """With op=Sum, the gradients that the last step used and `zero_grad()` has not cleared."""

    def _fingerprint(self, index: int, grad: Tensor) -> Fingerprint:
        return fingerprint(grad, self._reducer.specs[index])

    def mark_reduced(self, index: int, grad: Tensor) -> None:
        self.reduced.add(index)
        if not self.repeatable:
            self._outlived_step.discard(index)
            vars(grad).pop(_STEPPED, None)
            setattr(grad, _REDUCED, True)

    def unreduce(self, indices: Sequence[int]) -> None:
        self.reduced.difference_update(indices)
        self.stop_watching()
        for index in () if self.repeatable else indices:
            unmark(self._params[index].grad)

    def watch(self, exact: bool) -> None:
        """The user's code runs next, so note what the reduced gradients are like.

        With `exact`, that waits for a GPU and reads its gradients, of which no sample is taken.
        """
        self._snapshot, self._before_pass, self._on_gpu = None, None, {}
        (indices, sent, known), self._latest = self._latest, _NO_BUCKET
        if len(indices) != len(self.reduced) or not self.reduced.issuperset(indices):
            indices, known = sorted(self.reduced), None
        grads = list(map(grad_of, map(self._params.__getitem__, indices)))
        known = known if all(map(is_, grads, sent)) else None
        if type(None) in map(type, grads):
            indices = [index for index in indices if self._params[index].grad is not None]
            grads = [grad for grad in grads if grad is not None]
            self.reduced = set(indices)
        if indices:
            if self._layout[0] is not self._reducer.specs or self._layout[1] != indices:
                specs = [self._reducer.specs[index] for index in indices]
                self._layout = (self._reducer.specs, indices, specs, [s.nbytes for s in specs])
            self._watched, self._snapshot = indices, Snapshot(grads, *self._layout[2:], known)
        for row, grad in enumerate(grads if exact else ()):
            if not grad.is_cpu:
                self._on_gpu[row] = self._fingerprint(indices[row], grad)

    def stop_watching(self) -> None:
        """Autograd changes the gradients next."""
        self._snapshot, self._waiting = None, ({}, [])

    def watch_through_pass(self) -> None:
        """A pass on a GPU begins. If it raises, the script may run before hvdp hears of that."""
        if self.reduced:
            self.watch(exact=False)
            self._before_pass, self._snapshot = self._snapshot, None

    def examine_after_failure(self, accumulated: Container[int]) -> bool:
        """`examine`, for what the script has done since the pass of `watch_through_pass`."""
        self._snapshot, self._before_pass = self._before_pass, None
        return self.examine(accumulated, exact=True)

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
        for row in sorted(self._on_gpu.keys() - rows):
            now = self._fingerprint(self._watched[row], grads[row])
            if repr(now) != repr(self._on_gpu[row]):  # as text, NaN equals itself
                rows.append(row)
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
                if _is_zero(values) and (index in local or not self._was_zero(snapshot, row)):
                    found[index] = (CLEARED, ())
                elif index not in local:
                    found[index] = (IN_PLACE if in_place else REPLACED, values)
                    self.mark_reduced(index, grad)
        self._record(found)
        return bool(found)

    def _was_zero(self, snapshot: Snapshot, row: int) -> bool:
        return _is_zero(self._on_gpu[row]) if row in self._on_gpu else snapshot.was_zero(row)

    def _record(self, edits: dict[int, Edit]) -> None:
        self.edits |= edits
        cleared = [index for index, (kind, _) in edits.items() if kind == CLEARED]
        self.reduced.difference_update(cleared)
        self._reducer.hook.forget(self._reducer.specs[index].name for index in cleared)
        for index in () if self.repeatable else cleared:
            unmark(self._params[index].grad)

    def _changed_while_waiting(self, unseen: Container[int] = ()) -> list[bool]:
        """For each gradient of `watch_waiting` that has changed, whether it is all zeros."""
        (grads, before), self._waiting = self._waiting, ({}, [])
        now = versions(list(grads.values()))
        return [
            not (compat.sparse_values(grad) if grad.is_sparse else grad).any()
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
        self.mark_reduced(index, grad)
        if grad.is_cpu or grad is not reduced or compat.version(grad) != version:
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

    def judged(self, indices: Container[int], equal: Iterable[int]) -> None:
        """The ranks have compared these gradients, and found those among them `equal`."""
        self.stale = {index: each for index, each in self.stale.items() if index not in indices}
        self.reduced.update(equal)

    def all_reduced(self, indices: list[int], grads: Sequence[object], at: Located | None) -> None:
        """`mark_reduced` for gradients that are `repeatable`, and so need no mark of their own."""
        self.reduced.update(indices)
        self._latest = (indices, grads, at)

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
        self.reduced, self.stale, self._latest = set(), {}, _NO_BUCKET
        self._before_pass = None
        self.stop_watching()
