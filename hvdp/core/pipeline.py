"""Gradient reduction for frameworks in which gradients are values, handed over and taken back.

A `Distribution` holds what the user asked for. It makes one `Pipeline` for each list of
variables, and a pipeline runs one `Round` per call. Nothing here holds on to an engine, so a
function that was traced once keeps working when the job is re-initialised at another size.
"""

from __future__ import annotations

import itertools
import math
import re
import weakref
import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from hvdp.control import member
from hvdp.core import calls, ops, runtime
from hvdp.core.agreement import fingerprint, match
from hvdp.core.arguments import require_positive
from hvdp.core.arrays import Array, aligned_empty, flat
from hvdp.core.buckets import Groups, Slot
from hvdp.core.collectives import Gather
from hvdp.core.device_requests import DeviceBucket
from hvdp.core.devices import claimed
from hvdp.core.gradients import Bucket, GradientExchange, Sparse
from hvdp.core.lane import Lane
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.recycling import Attempt, RecyclingBucket, Spares
from hvdp.core.reducer import Reducer
from hvdp.transport.device import DeviceArray
from hvdp.transport.reduction import scale

Gradient = Array | Sparse | None


class Tag:
    """Stands for a variable, on which it is kept: frameworks' variables are not hashable."""

    def __init__(self) -> None:
        self.reduced_on: Callable[[], Lane | None] = lambda: None
        """Where a tape has reduced a gradient that no optimizer has used yet."""
        self.pipelines: dict[Hashable, Pipeline] = {}
        """Those of the tapes whose first source this is; tapes are made anew for every step."""
        self.owner: Callable[[], object] | None = None
        """Gives the variable's layer or None, once that has been sought."""

    @staticmethod
    def of(variable: Any) -> Tag:
        known = vars(variable)
        return known.get("_hvdp_tag") or known.setdefault("_hvdp_tag", Tag())

    def __reduce__(self) -> Any:
        return Tag, ()  # a copy of a variable is another variable


@cache
def slot_name(position: int, name: str) -> str:
    """Leaves out the counters in a variable's name, which depend on what else a rank built."""
    return f"{position}." + re.sub(r"(_\d+)?(:\d+)?$", "", name.rpartition("/")[2])


def weights_of(local_layers: Any) -> list[Any]:
    """The trainable weights of None, of a Keras layer or of a list of them."""
    layers = local_layers if isinstance(local_layers, list | tuple) else [local_layers]
    layers = [] if local_layers is None else layers
    if not all(hasattr(layer, "trainable_weights") for layer in layers):
        raise ValueError(f"local_layers must be a layer or a list of layers, not {local_layers!r}.")
    return [weight for layer in layers for weight in layer.trainable_weights]


@dataclass(eq=False)
class Distribution:
    """The settings of one optimizer or tape."""

    label: str
    make_reducer: Callable[[], Reducer]
    op: int = ops.Average
    predivide: float = 1.0
    sparse_as_dense: bool = False
    groups: int | Sequence[Sequence[Tag]] | None = None
    process_set: ProcessSet = global_process_set
    scale_local: bool = True
    passes: int = 1
    average_passes: bool = False
    local: set[Tag] = field(default_factory=set)
    pipelines: dict[Hashable, Pipeline] = field(default_factory=dict)
    compression: object = None
    """The user's object that `make_reducer` works from, where pipelines outlive their settings."""
    applying: bool = False
    """Set while an optimizer works on reduced gradients, since its methods call each other."""

    def __post_init__(self) -> None:
        self.passes = require_positive("backward_passes_per_step", self.passes)
        self.description = self.exchange().reducer.description  # which checks the rest

    def exchange(self, slots: Sequence[Slot] = ()) -> GradientExchange:
        label, reducer = self.label, self.make_reducer()
        if slots and member.current():
            # A new rank starts in mid-training, and traces pipelines that the others only run.
            label += f".{zlib.crc32(repr([(s.name, s.shape) for s in slots]).encode()):08x}"
        return GradientExchange(label, self.process_set, self.op, self.predivide, reducer)

    def pipeline(self, slots: Sequence[Slot], tags: Sequence[Tag], use: int = 0) -> Pipeline:
        """Uses that may run at the same time need different numbers as `use`."""
        local = frozenset(at for at, tag in enumerate(tags) if tag in self.local)
        groups = self.groups
        groups_key = groups if isinstance(groups, int | None) else tuple(map(tuple, groups))
        how = (self.op, self.predivide, self.description, self.process_set, self.scale_local)
        key = (tuple(tags), tuple(slots), local, groups_key, how, use)
        if key not in self.pipelines:
            self.pipelines[key] = Pipeline(self, slots, tags, local)
        return self.pipelines[key]


class Pipeline:
    """Reduces the gradients of one list of variables. All members build theirs in one order."""

    def __init__(
        self, how: Distribution, slots: Sequence[Slot], tags: Sequence[Tag], local: frozenset[int]
    ) -> None:
        self.how, self.slots, self.tags = how, slots, tags
        shared = [at for at in range(len(slots)) if at not in local]
        self.exchange = exchange = how.exchange([slots[at] for at in shared])
        exchange.set_slots([slots[at] for at in shared], groups=self._groups(shared))
        exchange.bind()
        # Traced functions rely on these buckets, whatever a later engine would choose.
        exchange.set_slots(exchange.slots, groups=exchange.buckets)
        self.parts = [[shared[index] for index in bucket] for bucket in exchange.buckets]
        """The positions in each bucket, and then any that stay local."""
        if local:
            self.parts.append(sorted(local))
        self._shared = shared
        self.totals: dict[int, Array] = {}
        self.passes = 0
        self.spares = Spares()
        self._era: tuple[Any, int] | None = None
        self._round: Round | None = None

    def show_weights(self, read: Callable[[int], Any]) -> None:
        """`read` gives the first values at a position, or None, for the check of the replicas."""
        shared = self._shared
        self.exchange.early_check.read = lambda index: read(shared[index])

    def _groups(self, shared: Sequence[int]) -> Groups:
        if isinstance(self.how.groups, int | None):
            return self.how.groups
        index = {self.tags[at]: number for number, at in enumerate(shared)}
        return [[index[tag] for tag in group if tag in index] for group in self.how.groups]

    @property
    def round(self) -> Round:
        assert self._round is not None
        return self._round

    def begin(
        self,
        final: bool = True,
        due: bool | None = None,
        loss_scale: float | None = None,
        first: bool = False,
    ) -> Round:
        """Start a round. Unless it is `final`, an optimizer may be handed its results next.

        With `due`, gradients add up until it is true, whatever `passes` is. `first` says that the
        optimizer is at the start of such a window, as it is after its state has been reset.
        """
        attempt = 0
        if self._round is not None:  # it failed before `finish`
            self._round.abandon()
            attempt = self._round.attempt + 1
        engine = runtime.engine()
        lane = self.exchange.bind(engine)
        era = (weakref.ref(engine), engine.uneven_joins)
        if era != self._era or first:
            # Ranks that are new, or that sat out some steps, are in no window.
            self._era, self.passes, self.totals = era, 0, {}
        adding = due is not None or self.how.passes > 1
        if due is None:
            due = self.passes + 1 == self.how.passes
        if loss_scale is not None:
            vars(self.exchange.reducer)["loss_scale"] = lambda: loss_scale
        self._round = Round(self, lane, final, adding, due, attempt)
        return self._round

    def finish(self) -> tuple[list[Gradient], bool]:
        """The present round's gradients, and whether an update is due. If not, ignore them."""
        current, self._round = self.round, None
        return current.finish(), current.due

    def run(
        self, gradients: Sequence[Gradient], *settings: Any, **named: Any
    ) -> tuple[list[Gradient], bool]:
        """A whole round, for gradients that are all at hand. Takes the arguments of `begin`."""
        current = self.begin(*settings, **named)
        for number, part in enumerate(self.parts):
            current.start(number, [gradients[at] for at in part], early=False)
        return self.finish()


class Round:
    """Every part is started once, in any order and from any thread.

    A rank's backward pass may fail after some of its buckets were reduced. Its next round is then
    another attempt at the same step, and each bucket says which attempt it belongs to. A rank keeps
    one bucket back until `finish`, so that no other rank can complete a step on a failed attempt.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        lane: Lane | None,
        final: bool,
        adding: bool,
        due: bool,
        attempt: int,
    ) -> None:
        self.due, self.attempt = due, attempt
        self.release: Callable[[], None] = lambda: None
        """Frees what an adapter holds for this round, should it be abandoned."""
        self._pipeline, self._final, self._adding = pipeline, final, adding
        self._lane = lane if due else None
        self._results: list[Gradient] = [None] * len(pipeline.slots)
        self._buckets: dict[int, Bucket] = {}
        self._owned: dict[int, Container[int]] = {}
        self._started = itertools.count(1)
        # A list, since a bucket that is still queued when `finish` begins should tell of that.
        self._extra = list(Attempt(lane.rank if lane else 0, attempt))
        self._suspects: set[int] = set()
        """Positions whose gradients may have been reduced by a tape."""
        self._settled: set[int] = set()
        """Those of them that turned out to be equal on all ranks."""
        if self._lane is not None and final:
            self._suspects = {
                at for at, tag in enumerate(pipeline.tags) if tag.reduced_on() is lane
            }

    def start(
        self,
        number: int,
        gradients: Sequence[Gradient],
        early: bool = True,
        owned: Container[int] = (),
    ) -> None:
        """An `early` bucket leaves at once, while the backward pass goes on.

        Only the gradients at the `owned` positions within the part may be overwritten.
        """
        pipeline, summing = self._pipeline, self._adding and self.due
        part, is_bucket = pipeline.parts[number], number < len(pipeline.exchange.buckets)
        self._owned[number] = range(len(part)) if summing else owned
        for index, (at, gradient) in enumerate(zip(part, gradients, strict=True)):
            if is_bucket:
                _require_size(pipeline.slots[at], gradient)
            self._results[at] = self._total(at, gradient, index in owned) if summing else gradient
        if self._lane is None:
            return
        if not is_bucket:
            if pipeline.how.scale_local:
                for at in part:
                    self._results[at] = _divided(self._results[at], self._lane.size)
        elif early and not self._suspects and next(self._started) < len(pipeline.exchange.buckets):
            self._send(self._lane, number, wake=True)

    def _total(self, at: int, gradient: Gradient, owned: bool) -> Gradient:
        """The sum over the window. The earlier passes' sum is kept, as this one may yet fail."""
        assert not isinstance(gradient, Sparse)
        pipeline = self._pipeline
        terms = [term for term in (gradient, pipeline.totals.get(at)) if term is not None]
        if not terms:
            return None
        slot = pipeline.slots[at]
        in_place = owned and terms[0] is gradient and gradient.flags.writeable
        total = terms[0] if in_place else pipeline.spares.take(slot).reshape(slot.shape)
        if len(terms) == 2:
            with np.errstate(all="ignore"):
                np.add(terms[0], terms[1], out=total)
        elif not in_place:
            total[...] = terms[0]
        if pipeline.how.average_passes:
            scale(flat(total), 1.0, pipeline.how.passes)
        return total

    def _count_pass(self) -> None:
        pipeline = self._pipeline
        if self.due:
            pipeline.passes, pipeline.totals = 0, {}
            return
        pipeline.passes += 1
        for at, gradient in enumerate(self._results):
            assert not isinstance(gradient, Sparse)
            if gradient is not None and at in pipeline.totals:
                with np.errstate(all="ignore"):
                    pipeline.totals[at] += gradient
            elif gradient is not None:
                pipeline.totals[at] = _copy(gradient)

    def _send(self, lane: Lane, number: int, wake: bool = False) -> None:
        exchange, part = self._pipeline.exchange, self._pipeline.parts[number]
        given = [None if at in self._settled else self._results[at] for at in part]
        sparse = {at: each for at, each in enumerate(given) if isinstance(each, Sparse)}
        dense = [None if at in sparse else each for at, each in enumerate(given)]
        if exchange.on_gpu[number]:
            bucket: Bucket = DeviceBucket(
                claimed(lane.engine), exchange, number, dense, sparse=sparse, extra=self._extra
            )
        else:
            memory = (self._pipeline.spares, self._owned[number])
            bucket = RecyclingBucket(
                *memory, exchange, number, dense, sparse=sparse, extra=self._extra
            )
        exchange.start(lane, bucket, wake)
        self._buckets[number] = bucket

    def _find_settled(self, lane: Lane) -> set[int]:
        """A tape's result, however it was transformed since, is equal on all ranks."""
        mine = tuple(
            fingerprint(_on_host(gradient)) if gradient is None or at in self._suspects else False
            for at, gradient in enumerate(self._results)
        )
        # A deadlock report quotes this name if only some ranks have changed a tape's gradients.
        everyone = calls.run(lane, Gather(mine), self._pipeline.exchange.name, "changed_after_tape")
        columns = zip(*(each for each in everyone if each is not None), strict=True)
        return {at for at, column in enumerate(columns) if match(column)}

    def _exchange(self, lane: Lane, numbers: Iterable[int]) -> None:
        """Send these buckets, and wait for all that were sent."""
        for number in numbers:
            self._send(lane, number)
        for _, bucket in sorted(self._buckets.items()):
            calls.wait(bucket)

    def _stale(self, lane: Lane) -> list[int]:
        """The buckets that hold gradients of an attempt that some rank has since given up."""
        attempts = {}
        for number, bucket in self._buckets.items():
            sent = {rank: attempt for rank, attempt, _, _ in bucket.extras}
            # A rank that is missing has called join(), which ends all of its attempts.
            attempts[number] = [sent.get(rank, math.inf) for rank in range(lane.size)]
        latest = [max(column) for column in zip(*attempts.values(), strict=True)]
        return [number for number, seen in attempts.items() if seen != latest]

    def _reduce(self, lane: Lane) -> None:
        pipeline = self._pipeline
        numbers: Sequence[int] = range(len(pipeline.exchange.buckets))
        if self._suspects:
            self._settled = self._find_settled(lane)
            numbers = [n for n in numbers if not self._settled.issuperset(pipeline.parts[n])]
        self._extra[:] = Attempt(lane.rank, self.attempt, finished=True)
        self._exchange(lane, [number for number in numbers if number not in self._buckets])
        while stale := self._stale(lane):
            self._extra[:] = Attempt(lane.rank, self.attempt, finished=True, repeated=True)
            self._exchange(lane, stale)
        if any(Attempt(*each).repeated for b in self._buckets.values() for each in b.extras):
            # The ranks are in step again, but a compressor remembers the gradients that were void.
            pipeline.exchange.reducer.discard()
            self._exchange(lane, numbers)
        for number, bucket in self._buckets.items():
            for at, result in zip(pipeline.parts[number], bucket.result, strict=True):
                if result is not None:
                    self._results[at] = result
            if bucket.device is not None:
                bucket.hand_over([r for r in bucket.result if isinstance(r, DeviceArray)])

    def finish(self) -> list[Gradient]:
        if self._adding:
            self._count_pass()
        if self._lane is None:
            return self._results
        reduced_on = (lambda: None) if self._final else weakref.ref(self._lane)
        for tag in self._pipeline.tags:
            tag.reduced_on = reduced_on
        try:
            self._reduce(self._lane)
        except Exception:
            self.abandon()  # ranks with different models may not even have equally many buckets
            raise
        if self._buckets:
            self._pipeline.exchange.commit()
        return self._results

    def abandon(self) -> None:
        """Take back what is in flight, after a step that failed halfway."""
        for bucket in self._buckets.values():
            bucket.lane.withdraw(bucket)
        for bucket in self._buckets.values():
            bucket.lane.wait(bucket)
        self._pipeline.exchange.reducer.discard()
        self.release()


def _require_size(slot: Slot, gradient: Gradient) -> None:
    if gradient is None:
        return
    got, expected = (
        (gradient.values.shape, (len(gradient.indices), *slot.shape[1:]))
        if isinstance(gradient, Sparse)
        else (gradient.shape, slot.shape)
    )
    if got != expected and math.prod(got) != math.prod(expected):
        raise ValueError(
            f"The gradient of variable {slot.name!r} has shape {got}, but should have {expected}. "
            "Pair each gradient with its own variable, and broadcast it to that shape."
        )


def _on_host(gradient: Any) -> Gradient:
    return np.asarray(gradient) if isinstance(gradient, DeviceArray) else gradient


def _copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _divided(gradient: Gradient, divisor: int) -> Gradient:
    if gradient is None:
        return None
    values = _copy(gradient.values if isinstance(gradient, Sparse) else gradient)
    scale(flat(values), 1.0, divisor)
    return gradient._replace(values=values) if isinstance(gradient, Sparse) else values
