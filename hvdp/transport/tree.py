"""The tree over which ranks merge their negotiation messages, in O(log hosts) hops.

A host's ranks meet in shared memory. Their first rank then takes part in a recursive doubling
between the hosts, and hands the result down. Sets of ranks are masks, with a bit for each member.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hvdp.transport.base import Transport

_DIRECT_HOSTS = 3  # so few need no more hops for one all-gather than for recursive doubling


class Level(NamedTuple):
    """One exchange on a rank's way up the tree."""

    transport: Transport
    spans: Sequence[int]
    """For each of its members, the ranks that it speaks for."""
    hands_down: bool = False
    """Whether only its first member goes on, and brings the others the result."""


def levels_between(
    hosts: Transport, spans: Sequence[int], link: Callable[[int, int], Transport]
) -> list[Level]:
    """`hosts` has a member for each of `spans`, and `link(i, j)` connects two of them."""
    me, count = hosts.rank, hosts.size
    if count <= _DIRECT_HOSTS:
        return [Level(hosts, spans)]
    # Each host beyond the largest power of two lets one of the others speak for it.
    width, levels = 1 << count.bit_length() - 1, []
    if (first := me % width) + width < count:
        both = [spans[first], spans[first + width]]
        levels.append(Level(link(first, first + width), both, hands_down=True))
    spans = [sum(spans[host::width]) for host in range(width)]
    step = 1
    while me < width and step < width:
        pair = me & ~step, me | step
        levels.append(Level(link(*pair), [spans[host // step] for host in pair]))
        spans = [low | high for low, high in zip(spans[::2], spans[1::2], strict=True)]
        step *= 2
    return levels
