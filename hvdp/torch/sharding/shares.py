"""Which rank updates which elements of which parameter."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from hvdp.adapter import even_counts
from hvdp.torch.grads.flat import Piece
from hvdp.torch.sharding.spread_state import Share, SpreadState

_SPLIT_FROM_ELEMENTS = 1 << 16
_PIECE_ELEMENTS = 1 << 18  # the optimizer's temporaries then stay in cache
_CUT_ELEMENTS = 64  # a GPU's kernels are quicker on aligned pieces
_TENSOR_COST_ELEMENTS = 1 << 12  # what stepping on a tensor costs before its size counts


class Traits(NamedTuple):
    """What holds for a parameter on every rank."""

    may_split: bool
    is_trained: bool
    is_cpu: bool


def share_out(
    params: Sequence[Tensor], size: int, traits: Sequence[Traits], tied: Sequence[Sequence[int]]
) -> list[list[Share]]:
    """Each parameter's shares. Those on one memory go to one rank, so that their updates add up."""
    plan: list[list[Share]] = [[] for _ in params]
    loads, owners = [0] * size, dict[int, int]()
    leaders = {at: members[0] for members in tied for at in members}
    costs = [param.numel() + _TENSOR_COST_ELEMENTS for param in params]
    trained = sum(cost for cost, each in zip(costs, traits, strict=True) if each.is_trained)
    # Frozen parameters go last, so that they do not unbalance those that are trained.
    for at in sorted(
        range(len(params)), key=lambda i: (not traits[i].is_trained, -params[i].numel())
    ):
        param, count = params[at], params[at].numel()
        is_split = count >= _SPLIT_FROM_ELEMENTS and traits[at].may_split and at not in leaders
        if is_split and not traits[at].is_cpu:
            total = trained if traits[at].is_trained else sum(costs)
            plan[at] = _fill_up(param, loads, -(-total // size))
        elif is_split:
            counts = even_counts(count, size)
            for owner, end in enumerate(accumulate(counts)):
                span = slice(end - counts[owner], end)
                starts = range(span.start, end, _PIECE_ELEMENTS)
                pieces = [slice(low, min(low + _PIECE_ELEMENTS, end)) for low in starts]
                plan[at].append(Share(param, owner, span, [*pieces]))
        else:
            owner = owners.setdefault(leaders.get(at, at), loads.index(min(loads)))
            loads[owner] += costs[at]
            plan[at].append(Share(param, owner, None, [None]))
    return plan


def _fill_up(param: Tensor, loads: list[int], limit: int) -> list[Share]:
    """Give a tensor to the least loaded rank, and what exceeds its `limit` to the next.

    On a GPU each piece costs host time in every step, and this cuts at most once for each rank.
    """
    shares, start, count = [], 0, param.numel()
    while start < count:
        owner = loads.index(min(loads))
        room = max(limit - loads[owner], 1)
        stop = min(start + room + -room % _CUT_ELEMENTS, count)
        loads[owner] += stop - start + (0 if start else _TENSOR_COST_ELEMENTS)
        span = None if stop - start == count else slice(start, stop)
        shares.append(Share(param, owner, span, [span]))
        start = stop
    return shares


def pieces_of(entries: Sequence[SpreadState]) -> list[Piece]:
    """The shares of some parameters, ordered by owner as they lie in a flat array."""
    spans = (
        (share.owner, at, share.span or slice(0, entry.shape.numel()))
        for at, entry in enumerate(entries)
        for share in entry.shares
    )
    return sorted(Piece(owner, at, span.start, span.stop) for owner, at, span in spans)


def counts_of(pieces: Sequence[Piece], size: int) -> list[int]:
    """How many elements each rank owns."""
    counts = [0] * size
    for piece in pieces:
        counts[piece.owner] += piece.stop - piece.start
    return counts
