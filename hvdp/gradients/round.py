"""One exchange of reports between the ranks, and the reduction that it may lead to.

1. *Open.* Each rank submits a `Report`, at best when its backward pass begins.
2. *Send.* Once all have, each sends every bucket of the plan in order, with no negotiation.
   The buckets are copies, and a rank whose pass raises still sends them all.
3. *Vote.* When its pass has ended, each rank says whether its buckets were good.
4. *Install.* If all were, the adapter takes the results. Otherwise nothing has changed, and the
   ranks open another round.

Where nothing would overlap, as on shared memory, a rank opens once its pass has ended. The report
is then also the vote, and gradients are reduced where they lie.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple, Protocol

from hvdp.core.communicator import Communicator
from hvdp.core.request import NO_METADATA, ByRank, Metadata, Request, Signature, members
from hvdp.core.senders import Sender
from hvdp.errors import PeerError
from hvdp.gradients.buckets import Sparse
from hvdp.gradients.hook import CommHook
from hvdp.gradients.plan import KIND, FlatLayout, Plan
from hvdp.gradients.protocol import (
    FAILED,
    REDUCE,
    RUNNING,
    Report,
    Verdict,
    decide,
    gathered_mask,
    tally,
)
from hvdp.gradients.transfer import Packed, Transfer, count_to_send
from hvdp.transport.base import Transport
from hvdp.transport.device import Device
from hvdp.transport.staged import StreamOrder

_MOST_SENDERS = 4


class Packing(NamedTuple):
    in_place: bool = False
    """Whether the result may overwrite the gradients, since no rank can take its part back."""
    scatters: bool = False
    is_blank: bool = False
    """Whether the pass has failed, so that any values will do."""


class GradientStore(Protocol):
    """Where an adapter keeps an optimizer's gradients."""

    @property
    def device(self) -> Device | None: ...

    def pack(self, layout: FlatLayout, packing: Packing) -> Packed:
        """This rank's terms in one dense array, with zeros for those that it lacks."""

    def sparse(self, index: int) -> Sparse | None:
        """This rank's term of a gradient that is sparse wherever it exists."""


class Outcome(NamedTuple):
    verdict: Verdict
    reports: ByRank[Report]
    """The ranks' last word, which is their vote if there was one. Those in `join()` have none."""
    transfer: Transfer | None = None
    """Set if gradients were reduced."""
    flats: Sequence[Packed] = ()
    gathered: Mapping[int, Sparse] = {}


class _Meeting(Request):
    """Carries a report, or nothing for a rank in `join()`."""

    joinable, nbytes, shown_as = True, 0, "barrier"

    def __init__(
        self,
        signature: Signature,
        report: Report | None,
        met: Callable[[Transport, ByRank[Report], Metadata], None],
    ) -> None:
        self.signature, self.metadata, self._met = signature, report and report.packed(), [met]

    def run(self, transport: Transport, metadata: Metadata) -> None:
        groups = [(Report(*each), ranks) for each, ranks in metadata.groups]
        met = self._met.pop()  # a circle of references would keep gradients alive
        met(transport, ByRank(groups, self.comm.ranks), metadata)


class Opening(_Meeting):
    kind, fields = KIND, Plan.field_names()


class Vote(_Meeting):
    kind = "vote"


class Bucket(Request):
    """On the host a sender runs it. On a GPU it is negotiated, which orders NCCL's launches."""

    kind, fields, joinable = "bucket", ("tensors", "compression"), True
    transfer: Transfer

    def __init__(self, plan: Plan, flats: Sequence[Packed], device: Device | None) -> None:
        self.flats: Sequence[Packed] = flats
        tensors = tuple(each.layout.whole[:2] for each in flats)
        self.signature = (self.kind, tensors, plan.compression)
        self.shown_as = "scatter" if flats[0].counts else "allreduce"
        self.stream = StreamOrder(device) if plan.on_gpu else None

    def run(self, transport: Transport, metadata: Metadata) -> None:
        self.nbytes = self.transfer.send(transport, self.flats)

    def hand_to(self, sender: Sender, comm: Communicator, name: str) -> Future[None]:
        def send(transport: Transport) -> None:
            began = perf_counter()
            self.run(transport, NO_METADATA)
            if comm.observer:
                comm.observer.ran(self, began, perf_counter())

        self.attach(comm, (name, -1))
        if comm.observer:
            comm.observer.submitted(self)
        return sender.send(send)


class Round:
    """The adapter calls `open`, perhaps `release` and `vote`, and then `wait`.

    The thread that makes progress on the communicator runs `_opened` and `_voted`. `_lock` lets
    whichever thread comes later, that one or the adapter's, send a bucket or the vote.
    """

    def __init__(
        self, comm: Communicator, name: str, plan: Plan, hook: CommHook, store: GradientStore
    ) -> None:
        self.comm, self.name, self.plan, self._hook, self._store = comm, name, plan, hook, store
        self.submit: Callable[[Request, str], None] = comm.submit
        self._lock = threading.RLock()
        self._buckets: dict[int, Bucket] = {}
        self._sent: list[Future[None] | Bucket] = []
        self._senders: Sequence[Sender] = ()
        self._scatters = self._has_voted = self._holds_vote = False
        self._vote: Vote | None = None
        self._outcome: Outcome | None = None
        self._sending: tuple[Verdict, Transfer] | None = None
        """Set once the ranks have agreed to send buckets and to vote."""

    def open(self, report: Report, count: float | None, wake: bool = False) -> None:
        """Submit this rank's report. With `wake` it leaves without waiting for `wait`."""
        self.opening = Opening(self.plan.signature, report, self._opened)
        self.opening.count, self._scatters = count_to_send(count), bool(report.shares)
        self._report = report
        self.comm.submit(self.opening, self.name, wake=wake)

    def shadow(self) -> Request:
        """In place of `open`, for a rank in `join()`."""
        self.opening = Opening(self.plan.signature, None, self._opened)
        return self.opening

    @property
    def is_running(self) -> bool:
        """Whether it was opened during a backward pass, and has had no vote yet."""
        return self._report.at == RUNNING and self._vote is None

    def release(self, number: int, is_blank: bool = False) -> None:
        """The gradients of this bucket are complete, so it is packed, and leaves when it can."""
        packing = Packing(False, self._scatters, is_blank)
        flats = [self._store.pack(layout, packing) for layout in self.plan.buckets[number]]
        bucket = Bucket(self.plan, flats, self._store.device)
        with self._lock:
            self._buckets[number] = bucket
            self._send()

    def vote(self, report: Report | None, once_sent: bool = False) -> None:
        """The backward pass has ended. It does not wait.

        Other collectives wait from the vote until the buckets have arrived. A caller that goes on
        training meanwhile passes `once_sent`, which holds the vote back for that long.
        """
        for number in range(len(self.plan.buckets)):
            if number not in self._buckets:
                self.release(number, is_blank=report is not None and report.at == FAILED)
        with self._lock:
            self._vote = Vote((Vote.kind,), report, self._voted)
            self._holds_vote = once_sent
            self._send()

    def abandon(self) -> None:
        """The backward pass has raised. It does not wait, and `wait` must still follow."""
        self.comm.cancel(self.opening)
        if self.is_running:
            with suppress(PeerError):  # which `wait` raises
                self.vote(self._report._replace(at=FAILED))

    def wait(self, cancellable: Sequence[Request] = (), is_first: bool = False) -> Outcome | None:
        """None if it was cancelled. The arguments are those of `Communicator.block`."""
        comm, opening = self.comm, self.opening
        if not opening.done:
            comm.block(opening, cancellable, is_first)
        comm.wait(opening)
        if self._sending is not None:
            if self._vote is None:
                self.vote(self._report)
            assert self._vote is not None
            with self._lock:
                self._holds_vote = False
                self._send()
            comm.wait(self._vote)
        for bucket in self._sent:
            if isinstance(bucket, Bucket) and bucket.stream is not None:
                comm.wait(bucket)
                bucket.stream.wait([each.out for each in bucket.flats if each.layout.is_on_gpu])
        return self._outcome

    def _opened(self, transport: Transport, reports: ByRank[Report], sent: Metadata) -> None:
        plan, hook = self.plan, self._hook
        verdict = decide(reports, self.name, plan)
        if verdict.action != REDUCE:
            self._outcome = Outcome(verdict, reports)
            return
        hook.forget(plan.tensors[index].name for index in verdict.unequal)
        if not verdict.is_early:
            gathered = gathered_mask(verdict, plan)
            orders = (each.order for each in reports.distinct)
            plan = self.plan = plan.following(verdict.used, gathered, orders)
        transfer, self._scatters = Transfer(plan, hook, reports, verdict, sent), verdict.scatters
        has_senders = transport.overlaps and (len(plan.buckets) > 1 or verdict.scatters)
        if not (verdict.is_early or has_senders or plan.on_gpu):
            self._reduce_at_once(transport, reports, verdict, transfer)
            return
        with self._lock:
            if not plan.on_gpu:
                # While a bucket is cast, divided or waits for a hop, others keep the link busy.
                count = min(_MOST_SENDERS, len(plan.buckets)) if hook.is_elementwise else 1
                self._senders = self.comm.senders.lease(count)
            self._sending = verdict, transfer
            self._send()
        if self.opening.metadata is None:
            self.vote(None)

    def _reduce_at_once(
        self, transport: Transport, reports: ByRank[Report], verdict: Verdict, transfer: Transfer
    ) -> None:
        packing, flats, nbytes = Packing(True, verdict.scatters), list[Packed](), 0
        for bucket in self.plan.buckets:
            packed = [
                self._store.pack(each, packing) for each in bucket if each.mask & verdict.used
            ]
            nbytes += transfer.send(transport, packed)
            flats += packed
        self.opening.nbytes = nbytes
        self.opening.shown_as = "scatter" if verdict.scatters else "allreduce"
        self._conclude(transport, Outcome(verdict, reports, transfer, flats))

    def _send(self) -> None:
        """Pass on the buckets whose turn it is, and after the last of them the vote."""
        if self._sending is None:
            return
        while (number := len(self._sent)) in self._buckets:
            bucket, name = self._buckets[number], f"{self.name}.bucket{number}"
            bucket.transfer = self._sending[1]
            if self._senders:
                sender = self._senders[number % len(self._senders)]
                self._sent.append(bucket.hand_to(sender, self.comm, name))
            else:
                self.submit(bucket, name)
                self._sent.append(bucket)
        if self._vote is None or self._has_voted:
            return
        under_way = (each for each in self._sent if isinstance(each, Future) and not each.done())
        if self._holds_vote and (bucket_sent := next(under_way, None)):
            bucket_sent.add_done_callback(partial(Round._on_sent, weakref.ref(self)))
        else:
            self.submit(self._vote, f"{self.name}.vote")
            self._has_voted = True

    @staticmethod
    def _on_sent(reference: weakref.ref[Round], _: Future[None]) -> None:
        """A future keeps its callbacks, and a circle of references would keep the buckets alive."""
        if (self := reference()) is not None:
            with self._lock, suppress(PeerError):  # which `wait` raises
                self._send()

    def _voted(self, transport: Transport, votes: ByRank[Report], _: Metadata) -> None:
        """It waits for the senders, so that no rank can leave while another still needs it."""
        assert self._sending is not None
        opening, transfer = self._sending
        self.comm.senders.finish(self._senders, [s for s in self._sent if isinstance(s, Future)])
        verdict = tally(opening, votes, self.plan)
        if self._hook.keeps_state:
            in_vain = members(opening.used & self.plan.mask & ~verdict.used)
            self._hook.undo(self.plan.tensors[index].name for index in in_vain)
        if verdict.action != REDUCE:
            self._outcome = Outcome(verdict, votes)
            return
        flats = [each for bucket in self._buckets.values() for each in bucket.flats]
        self._conclude(transport, Outcome(verdict, votes, transfer, flats))

    def _conclude(self, transport: Transport, outcome: Outcome) -> None:
        """Sparse gradients come last, since only the votes tell how many rows they have."""
        verdict, reports, transfer, *_ = outcome
        assert transfer is not None
        gathered = {}
        for index in members(gathered_mask(verdict, self.plan)):
            shapes = (reports[rank].sparse if rank in reports else () for rank in self.comm.ranks)
            rows = [sum(count for which, count, _ in each if which == index) for each in shapes]
            mine, dims = self._store.sparse(index), verdict.sparse_dims[index]
            gathered[index] = transfer.gather(transport, index, dims, mine, rows)
        self._outcome = outcome._replace(gathered=gathered) if gathered else outcome
