"""Collectives as MPI and torch.distributed have them: matched by order, into the caller's arrays.

Each function here gives a `Plan`, and `Ordered` is the request that carries one out. Arrays are
flat, and lie all on the host or all on the rank's GPU. Counts are in elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hvdp.core import ops
from hvdp.core.arrays import GPU
from hvdp.core.collectives import Allreduce, Arrays
from hvdp.core.communicator import Communicator
from hvdp.core.request import KINDS, Request, label
from hvdp.errors import MismatchError
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.hook import CommHook, GradBucket
from hvdp.transport.base import Flat, Transport
from hvdp.transport.device import Device
from hvdp.transport.reduction import Reduction
from hvdp.transport.staged import StreamOrder
from hvdp.transport.store import Membership

if TYPE_CHECKING:
    from hvdp.transport.gloo import GlooTransport

Layout = tuple[tuple[str, tuple[int | str, ...]], ...]
"""The name of the dtype, and the shape, of each tensor on which the ranks must agree."""


class Plan(NamedTuple):
    run: Callable[[Transport, Sequence], object]
    """Takes the transport, and every member's `metadata`."""
    metadata: object = None


class Ordered(Request):
    """It is never fused, so a group's requests run in the order in which they were made."""

    fields = ("tensors", "op", "root rank", "device")

    def __init__(
        self,
        kind: str,
        agreed: tuple[Layout, str | None, int | None],
        plan: Plan,
        gpu: Device | None,
        afterwards: Callable[[], None],
    ) -> None:
        """`agreed` has the first three `fields`. `afterwards` runs as the last part of the work."""
        self.kind = kind  # type: ignore[misc]
        self.signature = (kind, *agreed, "cpu" if gpu is None else GPU)
        self.metadata, self._plan, self._afterwards = plan.metadata, plan, afterwards
        self.stream = None if gpu is None else StreamOrder(gpu)

    def run(self, transport: Transport, metadata: Sequence) -> None:
        try:
            self._plan.run(transport, metadata)
        except MismatchError as error:
            raise MismatchError(f"The ranks disagree in {label(self.key)!r}: {error}") from None
        self._afterwards()


COMPRESSED = "compressed all_reduce"
# They differ from the core's kinds, for which a rank in join() would stand in.
_KINDS = "all_reduce all_gather all_to_all reduce_scatter reduce scatter dist.gather dist.broadcast"
KINDS.update(dict.fromkeys([*_KINDS.split(), COMPRESSED, "barrier"], Ordered))


def mesh(job: Membership, comm: Communicator, key: str, timeout: timedelta) -> GlooTransport:
    """New connections between every two members, who all call. This loads PyTorch."""
    from hvdp.transport.gloo import GlooTransport

    return GlooTransport(comm.rank, comm.size, job, key, timeout)


def barrier() -> Plan:
    return Plan(lambda *_: None)


def reduction(op: int | str, size: int, factor: float) -> Reduction:
    """`op` is one of hvdp's, or the name of a bitwise one, which only torch.distributed has."""
    return Reduction(op) if isinstance(op, str) else ops.reduction(op, size, factor)


def allreduce(
    comm: Communicator, arrays: Arrays, outs: Arrays, op: int | str, factor: float
) -> Plan:
    if isinstance(op, str):
        return Plan(lambda transport, _: transport.allreduce(arrays, outs, Reduction(op)))
    request = Allreduce(comm, arrays, outs, op, factor)
    return Plan(request.run, request.metadata)


def through_hook(
    hook: CommHook,
    specs: Sequence[TensorSpec],
    gradients: Arrays,
    unused: Sequence[int],
    has_joined: bool,
) -> Plan:
    """Average the gradients in place, but for those that all ranks list as `unused`.

    DDP throws the results for those away, and would lose their residuals along with them.
    """

    def run(transport: Transport, metadata: Sequence) -> None:
        notes, unused_by_rank = zip(*metadata, strict=True)
        skipped = set.intersection(*map(set, unused_by_rank))
        if kept := [at for at in range(len(specs)) if at not in skipped]:
            used, arrays = [specs[at] for at in kept], [gradients[at] for at in kept]
            average = ops.reduction(ops.Average, transport.size)
            hook.run(GradBucket(transport, used, arrays, arrays, average, notes))

    return Plan(run, (None if has_joined else hook.metadata(), tuple(unused)))


def broadcast(arrays: Arrays, root: int) -> Plan:
    """`root` is an index into the members."""
    return Plan(lambda transport, _: transport.broadcast_all(arrays, root))


def allgather(source: Flat, out: Flat, counts: Sequence[int]) -> Plan:
    return Plan(lambda transport, _: transport.allgather(source, out, counts))


def reducescatter(source: Flat, out: Flat, counts: Sequence[int], how: Reduction) -> Plan:
    return Plan(lambda transport, _: transport.reducescatter(source, out, counts, how))


def alltoall(
    comm: Communicator, source: Flat, out: Flat, sent: Sequence[int], expected: Sequence[int]
) -> Plan:
    """This rank sends `sent[j]` elements to member j, and has room for `expected[j]` from it."""

    def run(transport: Transport, metadata: Sequence) -> None:
        counts, rooms = zip(*metadata, strict=True)
        for sender, receiver in np.argwhere(np.array(counts) != np.array(rooms).T)[:1]:
            raise MismatchError(
                f"rank {comm.ranks[sender]} sends {counts[sender][receiver]} elements to rank "
                f"{comm.ranks[receiver]}, which expects {rooms[receiver][sender]}. Give each "
                "output the size of what is sent to it."
            )
        transport.alltoall(source, out, counts)

    return Plan(run, (tuple(sent), tuple(expected)))


def each(plans: Sequence[Plan]) -> Plan:
    """One after the other, as a single collective."""

    def run(transport: Transport, metadata: Sequence) -> None:
        for plan, entries in zip(plans, zip(*metadata, strict=True), strict=True):
            plan.run(transport, entries)

    return Plan(run, tuple(plan.metadata for plan in plans))
