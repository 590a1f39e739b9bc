"""Rounds of reduction over the `.grad`s of some parameters.

A round submits every bucket once. The last bucket carries each rank's `Report`, from which all
ranks draw the same conclusion about whether another round must follow.

A bucket that runs while any rank is still in its backward pass keeps a copy of its local
gradients. If that pass raises, the round is void: every rank puts its copies back, and the round
is repeated with whatever the failed rank has when it retries or steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import is_
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hvdp.core.autotune import Autotuner
from hvdp.core.gradients import ENDED, FAILED, RUNNING, GradientExchange
from hvdp.core.lane import Lane
from hvdp.core.ops import Sum
from hvdp.core.request import Request
from hvdp.errors import MismatchError
from hvdp.log import notice
from hvdp.torch import operations
from hvdp.torch.backward import will_accumulate
from hvdp.torch.buckets import GradBucket, Workspace
from hvdp.torch.device_buckets import DeviceGradBucket
from hvdp.torch.ledger import Ledger, grad_of, is_marked, unmark
from hvdp.torch.reports import (
    CLEARED,
    HOOKED,
    REPLACED,
    SHARE,
    WHOLE,
    Edit,
    Findings,
    Report,
    Window,
)


class Rounds:
    """Used by one thread at a time: the user's, or autograd's under the owner's lock."""

    def __init__(self, exchange: GradientExchange, replay_hooks: Callable[[int], None]) -> None:
        """`replay_hooks(index)` runs the user's hooks again, on this rank's own gradient."""
        self.exchange = exchange
        self.params: list[Tensor] = []
        self.fresh: dict[int, bool] = {}
        """The gradients with a local part, in order of arrival. One that the user has removed
        since is skipped, unless its value here is True; then zeros are sent in its place."""
        self.open: dict[int, GradBucket] = {}
        """The buckets of the present round that have been started."""
        self.finished: set[int] = set()
        self.took_part = False
        """Whether a round has ended since gradients were last stepped on, cleared or changed."""
        self.void = False
        """Whether this rank has taken back its part in the present round."""
        self.sent: set[int] = set()
        """What this rank has sent since the last step."""
        self.autotuner: Autotuner | None = None
        self.ledger = Ledger(exchange, self.params)
        self.window = Window(exchange)
        self._replay_hooks = replay_hooks
        self._reports: dict[int, Report] = {}
        """Those of the present round, once its last bucket has run."""
        self._failed = self._vanished = self._warned = False
        self._arrivals: list[int] = []
        self._aside: set[int] = set()
        """The parameters whose `.grad` was set to None here, because it is in flight."""
        self._in_round: set[int] = set()
        """The gradients that the present round has reduced."""
        self._workspace = Workspace(WeakKeyDictionary(), set())

    @property
    def must_continue(self) -> bool:
        return bool(self.open or self.finished) or self.window.wants_more

    def forget(self) -> None:
        """Drop the present round, whose requests are all done."""
        self.open.clear()
        self._aside.clear()
        self._end_round()
        self.window = Window(self.exchange)

    def _end_round(self) -> None:
        self.finished.clear()
        self._arrivals.clear()
        self._workspace.storages.clear()
        self._reports, self._in_round, self.void = {}, set(), False

    def start_early(self, lane: Lane, number: int) -> None:
        """Start a bucket that is full, in the middle of the backward pass."""
        bucket = self._make(lane, self.exchange, number, None)
        bucket.annotate(RUNNING)
        self.exchange.start(lane, bucket)
        self.open[number] = bucket

    def start_rest(self, lane: Lane, report: Report, remark: str | None = None) -> None:
        last, fresh = len(self.exchange.buckets) - 1, dict(self.fresh)
        try:
            buckets = [
                self._make(lane, self.exchange, number, report if number == last else None)
                for number in range(last + 1)
                if number not in self.open and number not in self.finished
            ]
        except ValueError:  # a gradient was refused, and none of these buckets has left
            self.fresh.update(fresh)
            raise
        # A bucket that has not left yet can now do without a copy of its gradients.
        for bucket in (*self.open.values(), *buckets):
            bucket.annotate(FAILED if self.void else ENDED, remark)
        for bucket in buckets:
            self.exchange.start(lane, bucket, wake=self.void)
            self.open[bucket.number] = bucket

    def _make(
        self, lane: Lane, exchange: GradientExchange, number: int, report: Report | None
    ) -> GradBucket:
        indices = exchange.buckets[number]
        params = list(map(self.params.__getitem__, indices))
        grads = [None] * len(params) if self.void else list(map(grad_of, params))
        mask = 0 if self.void else self._take_fresh(indices, grads)
        extra = None if report is None else tuple(self._complete(report))
        # On channels, an earlier bucket may still be reading memory that it shares with this one.
        side_by_side = lane.transport.wants_channels and number > 0
        guarded = report is None or not self.ledger.repeatable or side_by_side
        parts = (exchange, number, params, grads, mask, self._workspace, guarded, extra)
        on_gpu = exchange.on_gpu[number]
        bucket = DeviceGradBucket(lane.engine, *parts) if on_gpu else GradBucket(*parts)
        if self.void:
            bucket.abandon()
        elif self.ledger.summing:
            _share_out(bucket, lane.size)
        return bucket

    def _take_fresh(self, indices: Sequence[int], grads: Sequence[Tensor | None]) -> int:
        """A bit for each of these gradients that has a local part."""
        if len(self.exchange.learned) < len(self.params):
            self._arrivals += self.fresh
        marks = list(map(self.fresh.pop, indices, [None] * len(indices)))
        if None not in marks and type(None) not in map(type, grads):
            return (1 << len(indices)) - 1
        mask = 0
        for at, (forced, grad) in enumerate(zip(marks, grads, strict=True)):
            if forced or (forced is False and grad is not None):
                mask |= 1 << at
            elif forced is False:
                self._vanished = True
        return mask

    def _complete(self, report: Report) -> Report:
        if self.void:
            return Report(void=True, failed=self._failed)
        ledger, learned = self.ledger, self.exchange.learned
        order = tuple(dict.fromkeys(self._arrivals))
        return report._replace(
            leftovers=bool(self.fresh),
            failed=self._failed,
            edited_early=ledger.edited_early,
            vanished=self._vanished and not report.closing,
            order=order if any(index not in learned for index in order) else (),
            bucket_bytes=self.autotuner.choice if self.autotuner else None,
            factor=None if ledger.factor == 1 else ledger.factor,
            edits=dict(ledger.edits) or None,
            stale=dict(ledger.stale) or None,
        )

    def reduce_alone(self, lane: Lane, index: int) -> bool:
        """Reduce one gradient now. False if the other ranks are all waiting for something else."""
        exchange = self.exchange.alone(index)
        bucket = self._make(lane, exchange, 0, None)
        exchange.start(lane, bucket, wake=False)
        lane.engine.blockage.wait(bucket, [bucket], yields_first=True)
        if bucket.withdrawn or bucket.error is not None:
            self._take_back(bucket)
        else:
            self._install(bucket, lane.size, {})
            self._in_round.discard(index)
        if bucket.error is not None:
            raise bucket.error
        return not bucket.withdrawn

    def before_accumulating(self, index: int, number: int, size: int) -> None:
        """Autograd may be about to add a local part to this gradient, of bucket `number`."""
        param, bucket = self.params[index], self.open.get(number)
        grad = param.grad
        in_flight = bucket and not bucket.abandoned and any(s is grad for s in bucket.gradients)
        if grad is None or not (in_flight or self.ledger.summing) or not will_accumulate(param):
            return
        if in_flight:
            self._aside.add(index)
            param.grad = None
            return
        self.ledger.examine_leftover(index, grad, WHOLE if is_marked(grad) else SHARE)
        if is_marked(grad):
            # All ranks hold this sum, and it must count once in the next.
            with torch.no_grad():
                grad.div_(size)
            unmark(grad)

    def fail(self, lane: Lane) -> None:
        """The backward pass has raised. Leave `.grad` as one process would, without waiting."""
        self._failed = True
        if self.open and not self.void and len(self.open) < len(self.exchange.buckets):
            self.void = True
            for bucket in self.open.values():
                self._take_back(bucket)
            self.start_rest(lane, Report())

    def finish_if_void(self, lane: Lane) -> None:
        """Put a void round behind, if that takes no wait."""
        if self.void and self.open and all(bucket.done for bucket in self.open.values()):
            self.finish(lane)

    def finish(self, lane: Lane, soft: Sequence[Request] = ()) -> bool:
        """Await the open buckets and install their results. False if some were withdrawn."""
        error = None
        for bucket in self.open.values():
            if not bucket.done:
                # Ranks with different models may not even agree on the number of buckets.
                lane.engine.blockage.wait(bucket, list(self.open.values()) if error else soft)
            error = error or bucket.error
        buckets, self.open = self.open, {}
        ran = {n: each for n, each in buckets.items() if not each.withdrawn and not each.error}
        for bucket in ran.values():
            if bucket.extras[0] is not None:
                reports = map(Report._make, bucket.extras)
                self._reports = dict(zip(bucket.senders, reports, strict=True))
        # Only the last bucket shows that no rank's backward pass has raised.
        is_sure = bool(self._reports) and not any(each.void for each in self._reports.values())
        written: dict[int, Tensor] = {}
        for number, bucket in buckets.items():
            if number not in ran or bucket.skipped:
                self._take_back(bucket)
            elif bucket.provisional and not is_sure:
                self._take_back(bucket)
                self.exchange.reducer.undo(bucket.slots[at].name for at in bucket.positions)
                self.void = True
            else:
                self._install(bucket, lane.size, written)
        self._workspace.storages.clear()
        self.finished.update(ran)
        if error is not None:
            self.forget()
            raise error
        if len(self.finished) < len(self.exchange.buckets):
            return False
        self._conclude(lane)
        return True

    def _conclude(self, lane: Lane) -> None:
        reports, reduced, edits = self._reports, self._in_round, self.ledger.edits
        self._end_round()
        try:
            findings = self.window.conclude(reports, reduced)
            self.exchange.early_check.raise_if_diverged()
        except MismatchError:
            self._drop_gradients()
            raise
        if findings is None:
            return
        self.took_part, self._vanished = True, False
        self.ledger.reported()
        self.exchange.learn(report.order for report in reports.values())
        if (bucket_bytes := next(iter(reports.values())).bucket_bytes) is not None:
            self.exchange.resize_buckets(bucket_bytes)
        if self.ledger.stale:
            judged = reduced.union(findings.equal, findings.unequal)
            self.ledger.stale = {i: v for i, v in self.ledger.stale.items() if i not in judged}
        self._act_on(findings, edits, lane)

    def _act_on(self, findings: Findings, edits: dict[int, Edit], lane: Lane) -> None:
        for index in findings.equal:
            self.ledger.reduced.add(index)
        for index in findings.unequal:
            kind = edits[index][0] if index in edits else None
            name = self.exchange.slots[index].name
            if kind in (REPLACED, HOOKED):
                self.exchange.reducer.forget([name])
            if kind == HOOKED:
                self._replay_hooks(index)
            elif kind == REPLACED and self.ledger.summing and not self._warned:
                self._warned = True
                notice(
                    f"The gradient of {name!r} was replaced after backward() had summed it, and "
                    "differs between ranks. It is summed again, which is right only if it now "
                    "holds this rank's term alone."
                )
            if kind is not None or index not in self.ledger.reduced:
                unmark(self.params[index].grad)
                self.fresh[index] = True
        if findings.adopted:
            self._adopt(findings.adopted, lane)

    def _adopt(self, indices: Iterable[int], lane: Lane) -> None:
        """Give the ranks that were already in `step()` the gradients as the user left them."""
        root = min(self.window.reports.keys() - self.window.blind)
        edits, is_root = self.window.reports[root].edits or {}, lane.engine.job.rank == root
        kept = [index for index in indices if index in edits and edits[index][0] != CLEARED]
        grads = [self.params[index].grad for index in kept]
        # A sum with zeros, since ranks in `join()` serve no broadcast.
        dense = [grad.detach().to_dense() for grad in grads if grad is not None]
        terms = dense if is_root else list(map(torch.zeros_like, dense))
        if terms:
            operation = operations.allreduce(terms, Sum, 1.0, 1.0, self.exchange.process_set)
            terms = list(operation.run(self.exchange.name, "changed"))
        if lane.engine.job.rank in self.window.blind:
            for index in indices:
                self.params[index].grad = None
            for index, grad, new in zip(kept, grads, terms, strict=True):
                assert grad is not None
                new = new.to_sparse(grad.sparse_dim()) if grad.is_sparse else new
                self.params[index].grad = new
                self.ledger.settle(index, new)

    def _drop_gradients(self) -> None:
        """After an error that every rank has, let them all start the next step from nothing."""
        for param in self.params:
            param.grad = None
        self.fresh.clear()
        self.exchange.reducer.discard()
        self.exchange.early_check.dismiss()
        self.restart()

    def _take_back(self, bucket: GradBucket) -> None:
        """Leave the bucket's gradients local, and due to be sent."""
        if bucket.abandoned:
            return
        bucket.abandon()
        for at, index in enumerate(bucket.indices):
            if bucket.fresh >> at & 1:
                self.fresh.setdefault(index, False)
            if index in self._aside:
                self._add_late_part(index, bucket.gradients[at])

    def _install(self, bucket: GradBucket, size: int, written: dict[int, Tensor]) -> None:
        """Put the results into `.grad`. `written` has the results copied so far, by address.

        | Since the bucket left, `.grad` was     | It becomes            | To be sent again |
        | left alone                             | the result            | no               |
        | set aside or None, and has a new part  | result plus new part  | yes              |
        | cleared or replaced by the user        | what the user made it | yes              |
        """
        if bucket.device is not None:
            bucket.hand_over()
        fresh, indices = self.fresh, bucket.indices
        in_place = not (bucket.staged or bucket.sparse_dims)
        undisturbed = bucket.extras[0] is not None  # the last bucket is awaited as it starts
        is_whole = len(bucket.positions) == len(indices)
        usual = in_place and is_whole and self.ledger.repeatable and not fresh
        if usual and (undisturbed or all(map(is_, map(grad_of, bucket.params), bucket.gradients))):
            self.ledger.reduced.update(indices)
            self._in_round.update(indices)
            return
        for at, result in enumerate(bucket.result):
            index, param, sent = indices[at], bucket.params[at], bucket.gradients[at]
            if result is None:
                if index in self._aside:
                    self._add_late_part(index, sent)
                continue
            self._in_round.add(index)
            reduced = sent if in_place else bucket.reduced(at, written)
            if param.grad is sent and index not in fresh:
                if reduced is not sent:
                    param.grad = reduced
                self.ledger.settle(index, reduced)
            elif index in self._aside or sent is None:
                self._add_late_part(index, reduced / size if self.ledger.summing else reduced)
            else:
                fresh[index] = self._vanished = True

    def _add_late_part(self, index: int, earlier: Tensor) -> None:
        self._aside.discard(index)
        param = self.params[index]
        late = param.grad
        if late is not None:
            earlier = late + earlier if earlier.is_sparse else earlier + late
        param.grad = earlier
        self.fresh[index] = False

    def examine(self, exact: bool = False, unseen: Sequence[int] = ()) -> None:
        """Look for changes that the user has made to reduced gradients."""
        exact = exact or self.window.is_irregular or self._failed
        if self.ledger.examine(self.fresh, exact, unseen):
            self.took_part = False

    def collect(self) -> None:
        """Find what must be sent or compared before a step, although no hook saw it."""
        self.examine()
        found = self.ledger.find_unreduced(self.fresh, after_pass=bool(self.sent or self.fresh))
        self.fresh.update(dict.fromkeys(found, False))
        self.took_part &= not (self.ledger.stale or self.ledger.edits)

    def clearing(self) -> None:
        """`optimizer.zero_grad()` is about to run."""
        if self.ledger.reduced or self.took_part:
            self.exchange.reducer.discard()
        for bucket in self.open.values():
            # Left by an error in another optimizer's round; clearing them in place would race.
            for param in () if bucket.abandoned else bucket.params:
                param.grad = None
        self._aside.clear()
        self.ledger.clearing()
        self.took_part = False

    def stepped(self) -> None:
        self.sent.clear()
        self.ledger.stepped()
        self.window = Window(self.exchange)
        self.took_part = self._failed = self._vanished = False

    def renumber(self) -> None:
        """`params` has changed, so what is known by index no longer holds."""
        self.sent.clear()
        self.ledger = Ledger(self.exchange, self.params)
        self.took_part = False

    def restart(self) -> None:
        """Forget all that the ranks were to compare, since they start counting anew."""
        self.stepped()
        self.ledger.reported()


def _share_out(bucket: GradBucket, size: int) -> None:
    """A sum that all ranks hold must count once, if another rank adds to it."""
    for at, grad in enumerate(bucket.gradients):
        if not bucket.fresh >> at & 1 and is_marked(grad):
            if at in bucket.sparse:
                sparse = bucket.sparse[at]
                bucket.sparse[at] = sparse._replace(values=sparse.values / size)
            else:
                bucket.shares[at] = 1 / size
