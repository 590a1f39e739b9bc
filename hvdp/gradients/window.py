"""For gradients that a script can change between rounds: what ranks report, and conclude.

Every rank applies the same reports to the same `Window`, so they all go the same way.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from hvdp.core.mismatch import who_sent
from hvdp.core.ops import Sum
from hvdp.core.request import ByRank
from hvdp.errors import MismatchError, StepAbortedError
from hvdp.gradients.fingerprints import Fingerprint, match
from hvdp.gradients.reducer import GradientReducer
from hvdp.log import name_ranks

# What the user did to a reduced gradient.
CLEARED, IN_PLACE, REPLACED = range(3)
HOOKED = 3
"""It has been through the user's post-accumulate hooks."""
UNKNOWN = 4
"""Autograd had added to it before hvdp could look."""
WHOLE, SHARE = 5, 6
"""With op=Sum, it was changed after a step, and is taken for the sum or for this rank's term."""

Edit = tuple[int, Fingerprint]
"""One of the above, and the values that it left."""

_FACTOR_TOLERANCE = 1e-2  # ranks may round a 16-bit norm differently


class Report(NamedTuple):
    closing: bool = False
    """The rank is in `synchronize()` or `step()`, rather than in a backward pass."""
    stepping: bool = False
    """It is in `step()`, so the user's code will not see the result before the update."""
    full: bool = False
    """It has sent a gradient for every trainable parameter in this step."""
    leftovers: bool = False
    """It has gradients that arrived after their bucket had left."""
    repeating: bool = False
    """It is in a further backward pass over parameters that it has sent in this step."""
    idle: bool = False
    """It has nothing to send, and takes part in case another rank has."""
    failed: bool = False
    """One of its backward passes has raised since the last step."""
    edited_early: bool = False
    """The user changed its gradients while they were still waiting to be reduced."""
    vanished: bool = False
    """Something inside the backward pass took gradients away before they were reduced."""
    loss: float | None = None
    hooked: int | None = None
    """A bit for each parameter on which the user has a post-accumulate hook."""
    factor: float | None = None
    """What all its reduced gradients were multiplied by since the last round, as by clipping."""
    edits: Mapping[int, Edit] | None = None
    """Any other changes to its reduced gradients since the last round."""
    stale: Mapping[int, Fingerprint] | None = None
    """The gradients that seem to be as the last step left them."""


class Findings(NamedTuple):
    equal: list[int]
    """Stale gradients that all ranks share, and that need no reduction."""
    unequal: list[int]
    """Gradients that the user has made differ between ranks, and that must be reduced again."""
    adopted: list[int]
    """Gradients that the user changed on the ranks that saw them. The others take them over."""


class Window:
    """The rounds between two steps."""

    def __init__(self, reducer: GradientReducer) -> None:
        self.reports: ByRank[Report] = ByRank()
        """Those of the last round, by global rank. Ranks in `join()` have none."""
        self.blind: set[int] = set()
        """The ranks that were already in `step()` when the others' gradients were reduced."""
        self._failed: set[int] = set()
        self._edited_early: set[int] = set()
        self._reducer = reducer
        self._has_unequal = self._had_pass = self._was_void = False

    @property
    def is_irregular(self) -> bool:
        """Whether the ranks may be at different places in their loops."""
        return bool(self.blind or self._failed)

    @property
    def wants_more(self) -> bool:
        return self._has_unequal or self._was_void or bool(self.ranks("leftovers"))

    @property
    def have_met(self) -> bool:
        """Whether the last round found the ranks at one place, as far as that can be told."""
        closing = len(self.ranks("closing"))
        return closing == len(self.reports) or not (closing or self.is_irregular)

    @property
    def is_complete(self) -> bool:
        """Whether no rank can have more to send in this step, short of repeating itself."""
        if self.is_irregular:
            return all(report.stepping for report in self.reports.distinct)
        return self.have_met and all(each.closing or each.full for each in self.reports.distinct)

    def ranks(self, field: str) -> list[int]:
        """Those whose last report has this field set."""
        return self.reports.where(attrgetter(field))

    def conclude(
        self, reports: ByRank[Report], reduced: Container[int], void: bool
    ) -> Findings | None:
        """`reduced` holds the gradients that the round has reduced. A void one finds nothing."""
        self.reports, self._was_void = reports, void
        self._failed.update(self.ranks("failed"))
        if void:
            return None
        self._edited_early.update(self.ranks("edited_early"))
        self._had_pass |= not all(report.closing for report in reports.distinct)
        self._check_counts()
        findings = Findings([], [], [])
        # In a steady step all ranks report the same, and nobody needs to look at each of them.
        if any(
            each.edits or each.factor != reports.distinct[0].factor for each in reports.distinct
        ):
            seeing = {rank: each for rank, each in reports.items() if rank not in self.blind}
            self._check_factors({rank: each.factor or 1.0 for rank, each in seeing.items()})
            for index in _union(report.edits for report in seeing.values()):
                edits = {rank: (each.edits or {}).get(index) for rank, each in seeing.items()}
                self._judge_edits(index, edits, index in reduced, findings)
        if all(report.closing for report in reports.distinct):
            for index in _union(report.stale for report in reports.distinct):
                if index not in reduced:
                    values = [(each.stale or {}).get(index, False) for each in reports.values()]
                    (findings.equal if match(values) else findings.unequal).append(index)
        self._has_unequal = bool(findings.unequal)
        stepping = self.ranks("stepping")
        if len(stepping) < len(reports):
            self.blind.update(stepping)
        return findings

    def _check_counts(self) -> None:
        # A rank that retries or skips a failed pass has a good reason for its different count.
        if not self._failed and self.ranks("idle") and (repeating := self.ranks("repeating")):
            raise MismatchError(
                f"The ranks' counts of backward passes have parted in {self._reducer.name!r}: "
                f"{name_ranks(repeating)} ran one more while the others were in step(). Put a "
                "backward pass that only some ranks run under `with optimizer.no_sync():`."
            )

    def _check_factors(self, factors: Mapping[int, float]) -> None:
        low, high = min(factors.values(), default=1), max(factors.values(), default=1)
        if not math.isclose(low, high, rel_tol=_FACTOR_TOLERANCE):
            sent = who_sent({rank: f"{factor:.3g}" for rank, factor in factors.items()})
            raise MismatchError(
                f"The ranks multiplied the reduced gradients of {self._reducer.name!r} by "
                f"different factors, so the replicas diverge: {sent}. When backward() returns, "
                ".grad already holds all ranks' gradients. Put a rank's own factor on its loss."
            )

    def _judge_edits(
        self, index: int, edits: Mapping[int, Edit | None], reduced: bool, findings: Findings
    ) -> None:
        """`reduced` means that the round has already mixed the edited values with new ones."""
        name = self._reducer.specs[index].name
        edits = {rank: edit for rank, edit in edits.items() if not edit or edit[0] != UNKNOWN}
        editors = {rank: edit[0] for rank, edit in edits.items() if edit}
        kinds = set(editors.values())
        if not editors:
            return
        if kinds <= {WHOLE, SHARE}:
            self._check_guesses(name, kinds, [edit[1] for edit in edits.values() if edit])
            return
        if match([edit[1] if edit else False for edit in edits.values()]):
            if self.blind and reduced:
                raise self._aborted(editors, f"changed the gradient of {name!r} between two passes")
            if self.blind and self._edited_early:
                raise self._aborted(self._edited_early, "changed gradients before their reduction")
            if self.blind:
                findings.adopted.append(index)
            return
        if CLEARED in kinds and any(not edit or edit[0] == HOOKED for edit in edits.values()):
            ranks = [rank for rank, kind in editors.items() if kind == CLEARED]
            raise self._aborted(ranks, f"alone cleared the reduced gradient of {name!r}")
        if 0 < len(self.ranks("stepping")) < len(self.reports):
            raise self._aborted(editors, f"changed the gradient of {name!r} before all had theirs")
        is_mixed_in = IN_PLACE in kinds or (REPLACED in kinds and reduced)
        if self._reducer.op == Sum and is_mixed_in:
            raise _ambiguous(name, "was changed after its reduction, and differs between ranks")
        if not reduced:
            findings.unequal.append(index)

    def _check_guesses(self, name: str, kinds: set[int], values: Sequence[Fingerprint]) -> None:
        if len(values) < 2 or not self._had_pass:  # a loop without backward() sets each rank's term
            return
        if SHARE in kinds and match(values):
            raise _ambiguous(name, "was given the same values on all ranks after the last step")
        if WHOLE in kinds and not match(values):
            raise _ambiguous(name, "was changed after the last step, and differs between ranks")

    def _aborted(self, ranks: Iterable[int], deed: str) -> StepAbortedError:
        cause = f"A backward pass failed on {name_ranks(self._failed)}. " if self._failed else ""
        return StepAbortedError(
            f"The step was aborted on all ranks, and no weight has changed. {cause}The ranks' "
            f"gradients cannot be put together, since {name_ranks(ranks)} {deed}. Go on with "
            "another batch. To avoid this, accumulate with backward_passes_per_step, and call "
            "optimizer.synchronize() before the loop reads or changes gradients."
        )


def _ambiguous(name: str, what: str) -> MismatchError:
    return MismatchError(
        f"The gradient of {name!r} {what}. With op=Sum, hvdp cannot tell whether it holds the "
        "sum or one rank's term of it. Add a rank's own term to its loss, change the sum in place "
        "and alike on all ranks, or call optimizer.zero_grad() before setting a gradient."
    )


def _union(mappings: Iterable[Mapping[int, object] | None]) -> list[int]:
    return sorted({index for mapping in mappings if mapping for index in mapping})
