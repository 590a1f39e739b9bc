"""Rounds of reduction over the `.grad`s of some parameters.

A round submits every bucket once. The last bucket carries each rank's `Report`, from which all
ranks draw the same conclusion about whether another round must follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hvdp.core.autotune import Autotuner
from hvdp.core.gradients import GradientExchange
from hvdp.core.lane import Lane
from hvdp.core.ops import Sum
from hvdp.core.request import name_ranks
from hvdp.errors import MismatchError
from hvdp.torch.backward import will_accumulate
from hvdp.torch.buckets import GradBucket, all_dense
from hvdp.torch.device_buckets import DeviceGradBucket
from hvdp.torch.packing import Packer
from hvdp.transport.base import Transport

# Marks live on the gradient tensor, so that they end with it however it is dropped or replaced.
_REDUCED = "_hvdp_reduced"
_STEPPED = "_hvdp_stepped"  # its version after the step that used it

_grad = attrgetter("grad")


class Report(NamedTuple):
    closing: bool = False
    """In `synchronize()` or `step()`, rather than in a backward pass."""
    full: bool = False
    """Has sent a gradient for every trainable parameter in this step."""
    leftovers: bool = False
    """Has gradients that arrived after their bucket had left."""
    repeating: bool = False
    """Is in a further backward pass over parameters that it has sent in this step."""
    idle: bool = False
    """Is here only because some rank might have more."""
    order: Sequence[int] = ()
    loss: float | None = None
    bucket_bytes: int | None = None
    """The size that the autotuner asks for from the next round on."""


class Rounds:
    def __init__(self, exchange: GradientExchange) -> None:
        self.exchange = exchange
        self.params: list[Tensor] = []
        self.fresh: dict[int, bool] = {}
        """The gradients with a local part, in order of arrival. True sends zeros if it is gone."""
        self.open: dict[int, GradBucket] = {}
        """The buckets of the present round that have been started."""
        self.finished: set[int] = set()
        self.took_part = False
        """Whether a round has ended since gradients were last stepped on or cleared."""
        self.reports: list[Report] = []
        self.sent: set[int] = set()
        """What this rank has sent since the last step."""
        self.autotuner: Autotuner | None = None
        self._arrivals: list[int] = []
        self._aside: set[int] = set()
        self._settled: dict[int, Tensor] = {}
        """The gradients that were reduced since they were last stepped on or cleared."""
        self._packers: WeakKeyDictionary[Transport, Packer] = WeakKeyDictionary()
        self._summing = exchange.op == Sum
        # If so, a gradient that may or may not be reduced can simply be reduced again.
        self._repeatable = exchange.reducer.lossless and not self._summing

    @property
    def must_continue(self) -> bool:
        return bool(self.open or self.finished) or any(r.leftovers for r in self.reports)

    @property
    def is_complete(self) -> bool:
        """Whether no rank can have more to send in this step, short of repeating itself."""
        return all(report.closing or report.full for report in self.reports)

    def forget(self) -> None:
        """Drop the present round, whose requests are all done."""
        self.open.clear()
        self.finished.clear()
        self._aside.clear()
        self._arrivals.clear()
        self.reports = []

    def start(
        self, lane: Lane, number: int, report: Report | None = None, wake: bool = True
    ) -> None:
        indices = self.exchange.buckets[number]
        params = list(map(self.params.__getitem__, indices))
        grads = list(map(_grad, params))
        if len(self.exchange.learned) < len(self.params):
            self._arrivals += self.fresh
        marks = list(map(self.fresh.pop, indices, [None] * len(indices)))
        if None not in marks and all_dense(grads):
            mask = (1 << len(indices)) - 1
        else:
            fresh = (
                forced or (forced is False and grads[at] is not None)
                for at, forced in enumerate(marks)
            )
            mask = sum(1 << at for at, is_fresh in enumerate(fresh) if is_fresh)
        extra = None
        if report is not None:
            learned = self.exchange.learned
            order = tuple(dict.fromkeys(self._arrivals))
            news = order if any(index not in learned for index in order) else ()
            wish = self.autotuner.choice if self.autotuner else None
            extra = tuple(
                report._replace(leftovers=bool(self.fresh), order=news, bucket_bytes=wish)
            )
        # On channels, an earlier bucket may still be reading memory that it shares with this one.
        side_by_side = lane.transport.wants_channels and number > 0
        guarded = report is None or not self._repeatable or side_by_side
        parts = (self.exchange, number, params, grads, mask, self._packers, guarded, extra)
        on_gpu = self.exchange.on_gpu[number]
        bucket = DeviceGradBucket(lane.engine, *parts) if on_gpu else GradBucket(*parts)
        if self._summing:
            self._share_out(bucket, lane.size)
        self.exchange.start(lane, bucket, wake)
        self.open[number] = bucket

    def _share_out(self, bucket: GradBucket, size: int) -> None:
        """A sum that all ranks hold must count once, if another rank adds to it."""
        for at, grad in enumerate(bucket.gradients):
            if not bucket.fresh >> at & 1 and hasattr(grad, _REDUCED):
                if at in bucket.sparse:
                    sparse = bucket.sparse[at]
                    bucket.sparse[at] = sparse._replace(values=sparse.values / size)
                else:
                    bucket.shares[at] = 1 / size

    def start_rest(self, lane: Lane, report: Report) -> None:
        last = len(self.exchange.buckets) - 1
        for number in range(last + 1):
            if number not in self.open and number not in self.finished:
                self.start(lane, number, report if number == last else None, wake=False)

    def before_accumulating(self, index: int, number: int, size: int) -> None:
        """Autograd may be about to add a local part to this gradient, of bucket `number`."""
        param = self.params[index]
        grad = param.grad
        in_flight = number in self.open and any(s is grad for s in self.open[number].gradients)
        summed = self._summing and hasattr(grad, _REDUCED)
        if grad is None or not (in_flight or summed) or not will_accumulate(param):
            return
        if in_flight:
            self._aside.add(index)
            param.grad = None
        else:
            with torch.no_grad():
                grad.div_(size)  # all ranks hold this sum, and it must count once in the next
            delattr(grad, _REDUCED)

    def finish(self, lane: Lane, soft: Sequence[Any] = ()) -> bool:
        """Await the open buckets and install their results. False if some were withdrawn."""
        error = None
        for bucket in self.open.values():
            if not bucket.done:
                # Ranks with different models may not even agree on the number of buckets.
                lane.engine.blockage.wait(bucket, list(self.open.values()) if error else soft)
            error = error or bucket.error
        for number, bucket in list(self.open.items()):
            del self.open[number]
            if bucket.withdrawn or bucket.error is not None:
                self._take_back(bucket)
            else:
                self._install(bucket, lane.size)
                self.finished.add(number)
                if bucket.extras[0] is not None:
                    self.reports = [Report(*extra) for extra in bucket.extras]
        if error is not None:
            self.forget()
            raise error
        if len(self.finished) < len(self.exchange.buckets):
            return False
        self._conclude(lane)
        return True

    def _conclude(self, lane: Lane) -> None:
        self.finished.clear()
        self._arrivals.clear()
        self.took_part = True
        self.exchange.learn(report.order for report in self.reports)
        if self.reports[0].bucket_bytes is not None:
            self.exchange.resize_buckets(self.reports[0].bucket_bytes)
        if any(report.idle for report in self.reports):
            ranks = zip(lane.ranks, self.reports, strict=False)
            repeating = [rank for rank, report in ranks if report.repeating]
            if repeating:
                raise MismatchError(
                    f"The ranks' counts of backward passes have parted in {self.exchange.name!r}: "
                    f"{name_ranks(repeating)} ran one more while the others were in step(). Put a "
                    "backward pass that only some ranks run under `with optimizer.no_sync():`."
                )

    def _take_back(self, bucket: GradBucket) -> None:
        for at, index in enumerate(self.exchange.buckets[bucket.number]):
            if bucket.fresh >> at & 1:
                self.fresh.setdefault(index, False)
            if index in self._aside:
                self._add_late_part(index, bucket.gradients[at])

    def _install(self, bucket: GradBucket, size: int) -> None:
        if bucket.device is not None:
            bucket.hand_over()
        settled, fresh = self._settled, self.fresh
        indices = self.exchange.buckets[bucket.number]
        in_place = not (bucket.staged or bucket.sparse_dims)
        undisturbed = bucket.extras[0] is not None  # the last bucket is awaited as it starts
        usual = in_place and bucket.is_whole and self._repeatable and not fresh
        if usual and (undisturbed or all(map(is_, map(_grad, bucket.params), bucket.gradients))):
            settled.update(zip(indices, bucket.gradients, strict=True))
            return
        for at, result in enumerate(bucket.result):
            index, param, sent = indices[at], bucket.params[at], bucket.gradients[at]
            if result is None:
                if index in self._aside:
                    self._add_late_part(index, sent)
                continue
            reduced = sent if in_place else bucket.reduced(at)
            if param.grad is sent and index not in fresh:
                if reduced is not sent:
                    param.grad = reduced
                self._settle(index, reduced)
            elif index in self._aside or sent is None:
                self._add_late_part(index, reduced / size if self._summing else reduced)
            else:
                fresh[index] = True  # cleared while in flight, but the other ranks have it

    def _settle(self, index: int, grad: Tensor) -> None:
        self._settled[index] = grad
        if not self._repeatable:
            setattr(grad, _REDUCED, True)

    def _add_late_part(self, index: int, earlier: Tensor) -> None:
        self._aside.discard(index)
        param = self.params[index]
        late = param.grad
        if late is not None:
            earlier = late + earlier if earlier.is_sparse else earlier + late
        param.grad = earlier
        self.fresh[index] = False

    def collect(self) -> None:
        """Find gradients that no hook saw: set by hand, or replaced since they were reduced."""
        settled = self._settled
        grads = list(map(_grad, self.params))
        if all(map(is_, grads, map(settled.get, range(len(grads))))):
            return
        for index, grad in enumerate(grads):
            if grad is settled.get(index) or index in self.fresh:
                continue
            if grad is None:
                del settled[index]
                self.took_part = False
            elif not self._repeatable and (
                index in settled or getattr(grad, _STEPPED, None) == grad._version
            ):
                self._settle(index, grad)
            else:
                self.fresh[index] = False

    def new_window(self, stepped: bool) -> None:
        """The gradients have been stepped on, or are about to be cleared."""
        if stepped:
            self.sent.clear()
            self.reports = []
            if not self._repeatable:
                for param in self.params:
                    if param.grad is not None:
                        setattr(param.grad, _STEPPED, param.grad._version)
        for bucket in self.open.values():
            # Left by a backward pass that raised; clearing them in place would race.
            for param in bucket.params:
                param.grad = None
        self._aside.clear()
        self._settled.clear()
        self.took_part = False
