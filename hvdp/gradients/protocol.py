"""What the ranks tell each other of their gradients, and what they all conclude from that.

Nothing here communicates or changes anything. Every rank gives `decide` the same reports, so all go
the same way or raise the same error.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hvdp.core.mismatch import who_sent
from hvdp.core.request import ByRank
from hvdp.errors import MismatchError, StepAbortedError
from hvdp.gradients.digest import sides
from hvdp.gradients.plan import Plan
from hvdp.log import name_ranks

# Where a rank is in its loop. Each takes one byte in a message, as a name would not.
FAILED = -1
"""Only in a vote: the buckets that this rank has sent must not be used."""
RUNNING, ENDED = 0, 1
"""In a backward pass, or at its end."""
SYNCHRONIZE, STEP = 2, 3
AFTER_STEP = 4
"""It asks for the whole gradients of the last step, of which it holds only a share."""

# What the ranks do next.
DONE, REDUCE, EXPLAIN, AGAIN = "done", "reduce", "explain", "again"

ALL = -1
"""A mask with every bit, which stays short in a message."""
CLEARED = 0
"""The digest of a gradient that is None or all zeros."""


class Edit(NamedTuple):
    """What a gradient that was reduced is like now."""

    digest: int
    is_changed: bool
    largest: float = 0.0
    shape: tuple[float, ...] = ()
    """Some of its values over the `largest`, which no factor changes."""
    tolerance: float = 0.0
    """How far rounding may move those."""


class Report(NamedTuple):
    steps: int
    at: int
    is_local: bool = False
    """Whether the rank asks for a reduction."""
    used: int = 0
    """A bit for each gradient that it has or, while its pass runs, may get."""
    weights: int = 0
    """A quick digest for the check of the replicas."""
    compares: bool = False
    """Whether that check asks to compare whole tensors."""
    has_count: bool = False
    batch_size: int | None = None
    """Set if the gradients are means over so many samples, by which they are then weighted."""
    sparse: tuple[tuple[int, int, int], ...] = ()
    """The index of each sparse gradient, and the shape of its indices."""
    order: tuple[int, ...] = ()
    """In which its gradients appeared, while the plan lacks some of them."""
    hook: object = None
    """The comm hook's metadata."""
    shares: int = 0
    """Unless 0, the rank can do with its share of the gradients. It is a digest of the shares."""
    edits: int = 0
    """Unless 0, a digest of what the script has done to gradients that were reduced."""
    details: Mapping[int, tuple[Any, ...]] | None = None
    """After `EXPLAIN`, an `Edit` for each of them."""
    is_mixed: bool = False
    """Whether a backward pass has added to them since."""
    has_failed: bool = False
    """Whether one of its passes has raised since the last step."""
    problem: str = ""
    """What the rank has done that makes its gradients useless, and the remedy."""
    hooked: int = 0
    """A bit for each parameter on which the script has a post-accumulate hook."""
    loss: float | None = None
    bucket_bytes: int = 0
    """Unless 0, the size that the autotuner asks for."""
    faults: tuple[tuple[int, str], ...] = ()
    """With `--check-finite`, the gradients that are not."""

    def packed(self) -> tuple[object, ...]:
        """Without the fields at the end that have their defaults, as most do in a steady step."""
        end = len(self)
        while end > 2 and self[end - 1] == _DEFAULTS[end - 1]:
            end -= 1
        return self[:end]


_DEFAULTS = Report(0, 0)


class Verdict(NamedTuple):
    action: str
    used: int = 0
    """The gradients that some rank has."""
    sparse_dims: Mapping[int, int] = {}
    """Those that are sparse wherever they are, and how many axes their indices span."""
    is_early: bool = False
    """Whether some rank's pass is still running, so that buckets leave as they fill."""
    scatters: bool = False
    unequal: Sequence[int] = ()
    """The reduced gradients into which every rank has put values of its own."""


def decide(reports: ByRank[Report], name: str, plan: Plan) -> Verdict:
    """`name` is the optimizer's. Raises `MismatchError` if the ranks cannot go on together."""
    distinct, unequal = reports.distinct, list[int]()
    if len(distinct) > 1:  # in a steady step all ranks report the same
        _require_same_step(reports, name)
    if problem := next((each.problem for each in distinct if each.problem), ""):
        ranks = reports.where(lambda each: each.problem == problem)
        raise MismatchError(f"On {name_ranks(ranks)}, {problem} No weight has changed.")
    if any(each.edits != distinct[0].edits for each in distinct):
        if any(each.details is None for each in distinct):
            return Verdict(EXPLAIN)
        unequal = _judge_edits(reports, plan)
    if not unequal and not any(each.is_local for each in distinct):
        return Verdict(DONE)
    if any(each.has_count != distinct[0].has_count for each in distinct):
        silent = reports.where(lambda each: not each.has_count)
        raise MismatchError(
            f"{name!r} has a count from some ranks, but none from {name_ranks(silent)}. If any "
            "rank gives a count, all must, before each backward pass; one without data gives 0."
        )
    scatters = all(each.shares and each.shares == distinct[0].shares for each in distinct)
    running = [each for each in distinct if each.at == RUNNING]
    if not scatters and any(each.shares for each in running):
        return Verdict(AGAIN)  # that rank is packing its buckets for a scatter
    return Verdict(REDUCE, *_used(distinct, plan), bool(running), scatters, unequal)


def tally(opening: Verdict, votes: ByRank[Report], plan: Plan) -> Verdict:
    """Whether the buckets that were sent after `opening` hold the reduced gradients."""
    verdict = Verdict(REDUCE, *_used(votes.distinct, plan), scatters=opening.scatters)
    gathered = gathered_mask(verdict, plan)
    is_as_planned = not (verdict.used & ~gathered & ~(opening.used & plan.mask))
    if is_as_planned and not gathered & plan.mask and all(v.at != FAILED for v in votes.distinct):
        return verdict
    return Verdict(AGAIN)


def gathered_mask(verdict: Verdict, plan: Plan) -> int:
    """The gradients that travel in sparse form, outside the buckets."""
    return 0 if plan.sparse_as_dense else sum(1 << index for index in verdict.sparse_dims)


def _used(reports: Sequence[Report], plan: Plan) -> tuple[int, dict[int, int]]:
    used = dense = 0
    for each in reports:
        used |= each.used
        dense |= each.used & ~sum(1 << index for index, _, _ in each.sparse)
    dims = {i: dims for each in reports for i, _, dims in each.sparse if not dense >> i & 1}
    return used & ((1 << len(plan.tensors)) - 1), dims


def _require_same_step(reports: ByRank[Report], name: str) -> None:
    if len({each.steps for each in reports.distinct}) > 1:
        steps = {rank: f"gradients for step {each.steps + 1}" for rank, each in reports.items()}
        raise MismatchError(
            f"The ranks' step counts have parted in {name!r}: {who_sent(steps)}. All ranks must "
            "take equally many steps; a decision to skip one must come from hvd.allreduce()."
        )
    if 0 < len(late := reports.where(lambda each: each.at == AFTER_STEP)) < len(reports):
        raise MismatchError(
            f"The gradients of {name!r} were used after step() on {name_ranks(late)}, and not on "
            "the other ranks. With shard_gradients=True a rank holds only its share of them. Call "
            "optimizer.synchronize() on every rank after backward()."
        )


def _judge_edits(reports: ByRank[Report], plan: Plan) -> list[int]:
    """The gradients to reduce again.

    | A reduced gradient that differs between ranks was | Result                 |
    | changed on some ranks only, or cleared on some    | an error               |
    | changed before a further pass, or under op=Sum    | an error               |
    | multiplied by a factor of each rank's own         | an error               |
    | given each rank's own values                      | it is reduced again    |
    """
    details = {
        rank: {index: Edit(*edit) for index, edit in (each.details or {}).items()}
        for rank, each in reports.items()
    }
    unequal = []
    for index in sorted(set().union(*details.values())):
        edits = {rank: each[index] for rank, each in details.items() if index in each}
        editors = [rank for rank, edit in edits.items() if edit.is_changed]
        if not editors or not sides({r: edits[r].digest if r in edits else None for r in details}):
            continue
        name = plan.tensors[index].name
        cleared = [rank for rank in editors if edits[rank].digest == CLEARED]
        edits = {rank: edit for rank, edit in edits.items() if rank not in cleared}
        # Among ranks that all have values of their own, those of one may well be zeros.
        if cleared and len({edit.digest for edit in edits.values()}) < 2:
            raise _aborted(reports, cleared, f"alone cleared the reduced gradient of {name!r}")
        if len(editors) < len(reports):
            raise _aborted(reports, editors, f"alone changed the reduced gradient of {name!r}")
        if plan.op == "Sum" or any(each.is_mixed for each in reports.distinct):
            raise MismatchError(
                f"The gradient of {name!r} was changed after its reduction, and differs between "
                f"{sides({rank: edit.digest for rank, edit in edits.items()})}. With op=Sum, or "
                "once a backward pass has gone on with it, hvdp cannot tell what part of it is a "
                "rank's own. Put a rank's own term into its loss or into register_hook(), and call "
                "optimizer.zero_grad() before setting a gradient. No weight has changed."
            )
        if _are_proportional(list(edits.values())):
            least = min(edit.largest for edit in edits.values())
            factors = {rank: f"{edit.largest / least:.4g}" for rank, edit in edits.items()}
            raise MismatchError(
                f"The ranks multiplied the reduced gradient of {name!r} by different factors; "
                f"relative to the least, {who_sent(factors)}. When backward() returns, .grad "
                "already holds all ranks' gradients. Put a rank's own factor on its loss. No "
                "weight has changed."
            )
        unequal.append(index)
    return unequal


def _are_proportional(edits: Sequence[Edit]) -> bool:
    """Constants are not, since any two of them are multiples of each other."""
    first = edits[0]
    return (
        len(set(first.shape)) > 1
        and len({edit.largest for edit in edits}) > 1
        and all(
            len(edit.shape) == len(first.shape)
            and math.dist(edit.shape, first.shape) <= first.tolerance
            for edit in edits
        )
    )


def _aborted(reports: ByRank[Report], ranks: Sequence[int], deed: str) -> StepAbortedError:
    failed = reports.where(lambda each: each.has_failed)
    cause = f"A backward pass failed on {name_ranks(failed)}. " if failed else ""
    return StepAbortedError(
        f"The step was aborted on all ranks, and no weight has changed. {cause}The ranks' "
        f"gradients differ, since {name_ranks(ranks)} {deed}. Go on with another "
        "batch. To avoid this, call optimizer.synchronize() on every rank before the loop changes "
        "gradients, and change them alike. Accumulate with backward_passes_per_step, and put a "
        "pass that only some ranks run under `with optimizer.no_sync():`."
    )
