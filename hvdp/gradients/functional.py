"""Gradient reduction for frameworks in which gradients are values, handed over and taken back.

`ReducerOptions` holds what the user asked for, and makes one `FunctionalStore` for each list of
variables. A store binds to the job anew in each pass, so a function that was traced once keeps
working when the job is re-initialised at another size.
"""

from __future__ import annotations

import math
import re
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, SupportsFloat

import numpy as np

from hvdp.control.rank import elastic_client
from hvdp.core import ops
from hvdp.core.arrays import Array, aligned_empty, flat
from hvdp.core.communicator import Communicator
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.gradients.arguments import checked_count, require_positive
from hvdp.gradients.buckets import Groups, Sparse, TensorSpec, plan_buckets
from hvdp.gradients.buffers import ArrayBuffers, BufferPool, Gradient
from hvdp.gradients.fingerprints import fingerprint, match
from hvdp.gradients.hook import CommHook
from hvdp.gradients.reducer import Bucket, BucketLayout, GradientReducer, ReductionRound
from hvdp.transport.device import DeviceArray
from hvdp.transport.reduction import scale


class VariableKey:
    """Stands for a variable, on which it is kept: frameworks' variables are not hashable."""

    def __init__(self) -> None:
        self._reduced_on: weakref.ref[Communicator] | None = None
        self.stores: dict[Hashable, FunctionalStore] = {}
        """Those of the tapes whose first source this is; tapes are made anew for every step."""

    def mark_reduced_on(self, comm: Communicator | None) -> None:
        """Say where a tape has reduced a gradient that no optimizer has used yet, if it has."""
        self._reduced_on = None if comm is None else weakref.ref(comm)

    def is_reduced_on(self, comm: Communicator) -> bool:
        return self._reduced_on is not None and self._reduced_on() is comm

    @staticmethod
    def of(variable: Any) -> VariableKey:
        known = vars(variable)
        return known.get("_hvdp_key") or known.setdefault("_hvdp_key", VariableKey())

    def __reduce__(self) -> Any:
        return VariableKey, ()  # a copy of a variable is another variable


@cache
def spec_name(position: int, name: str) -> str:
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
class ReducerOptions:
    """The settings of one optimizer or tape."""

    label: str
    make_hook: Callable[[], CommHook]
    op: int = ops.Average
    predivide: float = 1.0
    sparse_as_dense: bool = False
    groups: int | Sequence[Sequence[VariableKey]] | None = None
    process_set: ProcessSet = global_process_set
    scale_local: bool = True
    passes: int = 1
    average_passes: bool = False
    weight_by_batch_size: bool = False
    """For Keras, whose adapter then gives each pass a count."""
    local: set[VariableKey] = field(default_factory=set)
    stores: dict[Hashable, FunctionalStore] = field(default_factory=dict)
    compression: object = None
    """The user's object that `make_hook` works from, where stores outlive their settings."""

    def __post_init__(self) -> None:
        self.passes = require_positive("backward_passes_per_step", self.passes)
        self.description = self.reducer().hook.description  # which checks the rest
        if self.weight_by_batch_size and self.op != ops.Average:
            raise ValueError("weight_by_batch_size makes the gradient a mean; use op=Average.")

    def keep_local(self, *keys: VariableKey) -> None:
        """These variables' gradients are not reduced."""
        self.local.update(keys)

    def share_stores_of(self, key: VariableKey) -> None:
        """For a tape, which is made anew for every step and finds its stores on a variable."""
        self.stores = key.stores

    def reducer(self, specs: Sequence[TensorSpec] = ()) -> GradientReducer:
        label, hook = self.label, self.make_hook()
        if specs and elastic_client.current():
            # A new rank starts in mid-training, and traces stores that the others only run.
            label += f".{zlib.crc32(repr([(s.name, s.shape) for s in specs]).encode()):08x}"
        return GradientReducer(label, self.process_set, self.op, self.predivide, hook)

    def store(
        self,
        specs: Sequence[TensorSpec],
        keys: Sequence[VariableKey],
        use: int = 0,
        order: Sequence[int] = (),
    ) -> FunctionalStore:
        """Uses that may run at the same time need different numbers as `use`.

        `order` has the positions in the order in which their gradients appear, if that is known.
        """
        local = frozenset(at for at, key in enumerate(keys) if key in self.local)
        groups = self.groups
        groups_key = groups if isinstance(groups, int | None) else tuple(map(tuple, groups))
        settings = (self.op, self.predivide, self.description, self.process_set, self.scale_local)
        key = (tuple(keys), tuple(specs), local, groups_key, settings, use)
        if key not in self.stores:
            self.stores[key] = FunctionalStore(self, specs, keys, local, order)
        return self.stores[key]


@dataclass
class _Pass:
    comm: Communicator | None
    """None if nothing is reduced in this pass."""
    final: bool
    adding: bool
    due: bool
    release: Callable[[], None] | None
    values: list[Any]
    """By position, each gradient as it was given and later as it was reduced."""
    count: float | None
    """This rank's, over the step's passes so far."""
    total: float | None = None
    """That of all ranks, once a bucket has run."""
    unsent: set[int] = field(default_factory=set)
    """The reducer's indices of the gradients that are local."""
    owned: set[int] = field(default_factory=set)
    """The positions whose memory may be overwritten."""
    suspects: set[int] = field(default_factory=set)
    """The positions whose gradients a tape may have reduced already."""


class FunctionalStore:
    """The `GradientStore` for one list of variables. All members build theirs in one order.

    A backward pass calls `begin`, then `start` for each of `parts`, in any order and from any
    threads, and then `finish`. `_lock` guards the round during that time. A pass that never
    reaches `finish` has raised, and the next `begin` makes its round void.
    """

    def __init__(
        self,
        options: ReducerOptions,
        specs: Sequence[TensorSpec],
        keys: Sequence[VariableKey],
        local: frozenset[int],
        order: Sequence[int],
    ) -> None:
        self.options, self.specs, self.keys = options, specs, keys
        self._shared = [at for at in range(len(specs)) if at not in local]
        """The position among `specs` of each gradient that the reducer knows."""
        self._index = {at: index for index, at in enumerate(self._shared)}
        self._order = tuple(self._index[at] for at in order if at not in local)
        shared, groups = [specs[at] for at in self._shared], self._groups()
        self.reducer = options.reducer(shared)
        self.reducer.set_specs(shared, groups=groups)
        self.reducer.bind()
        self.on_gpu = any(layout.on_gpu for layout in self.reducer.buckets)
        order = self._order or range(len(shared))[::-1]
        plan = plan_buckets(shared, order, self.reducer.bucket_bytes, groups)
        self.parts = [[self._shared[index] for index in bucket] for bucket in plan]
        """The positions that are handed over together, and last any that stay local. Traced
        functions rely on them, so they stay as they are when the buckets change."""
        self.parts += [sorted(local)] if local else []
        self._round = ReductionRound(self.reducer, self)
        self._pool = BufferPool()
        self._lock = threading.Lock()
        self._generation = self._passes = 0
        self._totals: dict[int, Array] = {}
        """The sums over the earlier passes of this step."""
        self._count: float | None = None
        self._pass: _Pass | None = None

    def _groups(self) -> Groups:
        if isinstance(self.options.groups, int | None):
            return self.options.groups
        index = {self.keys[at]: number for at, number in self._index.items()}
        return [[index[key] for key in group if key in index] for group in self.options.groups]

    def show_weights(self, read: Callable[[int], Any]) -> None:
        """`read` gives the first values at a position, or None, for the check of the replicas."""
        shared = self._shared
        self.reducer.replica_check.read_with(lambda index: read(shared[index]))

    def use_options(self, options: ReducerOptions, hook: CommHook) -> None:
        """Serve another tape, whose settings differ only in the compressor's own attributes."""
        self.options = options
        self.reducer.use_hook(hook)

    @property
    def _current(self) -> _Pass:
        assert self._pass is not None
        return self._pass

    def begin(
        self,
        final: bool = True,
        due: bool | None = None,
        loss_scale: float | None = None,
        first: bool = False,
        release: Callable[[], None] | None = None,
        count: SupportsFloat | None = None,
    ) -> None:
        """Start a pass. Unless it is `final`, an optimizer may be handed its results next.

        With `due`, gradients add up until it is true, whatever `passes` is. `first` says that the
        optimizer is at the start of a step, as it is after its state has been reset. `release`
        frees what the adapter holds for this pass, should it fail. With a `count` the gradients are
        sums over so many items, and the result is the mean over those of all ranks and passes.
        """
        comm, failed = self.reducer.bind(), self._pass
        if self._generation != self.reducer.generation:
            self._generation, first = self.reducer.generation, True
            self._round.forget()
        if first:
            self._passes, self._totals = 0, {}
        if failed is not None and comm is not None:
            self._round.fail(comm)
        if failed is not None and failed.release is not None:
            failed.release()
        items = self._count_with(count)
        self.reducer.set_count(items)
        adding = due is not None or self.options.passes > 1
        due = self._passes + 1 == self.options.passes if due is None else due
        if loss_scale is not None:
            self.reducer.hook.use_loss_scale(lambda: loss_scale)
        values: list[Any] = [None] * len(self.specs)
        self._pass = _Pass(comm if due else None, final, adding, due, release, values, items)
        if comm is not None and due and final and items is None:
            self._pass.suspects = {
                at for at, key in enumerate(self.keys) if key.is_reduced_on(comm)
            }

    def _count_with(self, count: SupportsFloat | None) -> float | None:
        if self._passes and (count is None) != (self._count is None):
            raise ValueError(
                "Only some backward passes of this step have a count. Give one to each, or to none."
            )
        earlier = self._count if self._passes else None
        return None if count is None else checked_count(count) + (earlier or 0)

    def start(
        self,
        number: int,
        gradients: Sequence[Gradient],
        early: bool = True,
        owned: Container[int] = (),
    ) -> None:
        """Take a part. If `early`, buckets that are now full leave while the pass goes on.

        Only the gradients at the `owned` positions within the part may be overwritten.
        """
        current, part = self._current, self.parts[number]
        comm, summing = current.comm, current.adding and current.due
        for index, (at, gradient) in enumerate(zip(part, gradients, strict=True)):
            if at in self._index:
                _require_size(self.specs[at], gradient)
            if summing:
                gradient = self._total(at, gradient, index in owned)
            current.values[at] = gradient
            if summing or index in owned:
                current.owned.add(at)
        with self._lock:
            current.unsent.update(self._index[at] for at in part if at in self._index)
            if comm is not None and early and not current.suspects:
                for bucket, layout in enumerate(self.reducer.buckets[:-1]):
                    if self._round.can_start(bucket) and current.unsent.issuperset(layout.indices):
                        self._round.start_early(comm, bucket)

    def finish(self) -> tuple[list[Any], bool]:
        """The pass's gradients, and whether an update is due. If not, ignore them."""
        current = self._current
        try:
            if current.adding:
                self._count_pass()
            if current.comm is not None:
                for key in self.keys:
                    key.mark_reduced_on(None if current.final else current.comm)
                self._reduce(current.comm)
            if current.due:
                self._divide_unreduced()
        except BaseException:
            self._round.cancel()  # or the next pass would get this one's results
            self.reducer.hook.discard()
            if current.release is not None:
                current.release()
            raise
        finally:
            self._pass = None
        return current.values, current.due

    def run(
        self, gradients: Sequence[Gradient], *settings: Any, **named: Any
    ) -> tuple[list[Any], bool]:
        """A whole pass, for gradients that are all at hand. Takes the arguments of `begin`."""
        self.begin(*settings, **named)
        for number, part in enumerate(self.parts):
            self.start(number, [gradients[at] for at in part], early=False)
        return self.finish()

    def _total(self, at: int, gradient: Any, owned: bool) -> Gradient:
        """The sum over the step's passes. The earlier ones' is kept, as this one may yet fail."""
        terms = [term for term in (gradient, self._totals.get(at)) if term is not None]
        if not terms:
            return None
        spec = self.specs[at]
        in_place = owned and terms[0] is gradient and gradient.flags.writeable
        total = terms[0] if in_place else self._pool.take(spec).reshape(spec.shape)
        if len(terms) == 2:
            with np.errstate(all="ignore"):
                np.add(terms[0], terms[1], out=total)
        elif not in_place:
            total[...] = terms[0]
        if self.options.average_passes and self._current.count is None:
            scale(flat(total), 1.0, self.options.passes)
        return total

    def _count_pass(self) -> None:
        if self._current.due:
            self._passes, self._totals = 0, {}
            return
        self._passes, self._count = self._passes + 1, self._current.count
        for at, gradient in enumerate(self._current.values):
            if gradient is not None and at in self._totals:
                with np.errstate(all="ignore"):
                    self._totals[at] += gradient
            elif gradient is not None:
                self._totals[at] = _copy(gradient)

    def _divide_unreduced(self) -> None:
        """Local gradients are divided as the reduced ones were, and a lone rank's by its count."""
        current = self._current
        divisor = None if current.count is None else current.count or 1
        if current.comm is not None and self.options.scale_local:
            divisor = current.total or current.comm.size
        if divisor is not None and (current.comm is None or len(self._shared) < len(self.specs)):
            for at, gradient in enumerate(current.values):
                if current.comm is None or at not in self._index:
                    current.values[at] = _divided(gradient, divisor)

    def _reduce(self, comm: Communicator) -> None:
        current = self._current
        if current.suspects:
            equal = self._find_equal(comm)
            current.unsent -= {self._index[at] for at in equal if at in self._index}
            if not current.unsent and not self._round.is_under_way:
                return
        outcome = None
        while outcome is None or outcome.void:
            self._round.start_rest(comm)
            outcome = self._round.finish(comm, patient=False)
        self.reducer.commit()

    def _find_equal(self, comm: Communicator) -> list[int]:
        """A tape's result, however it was transformed since, is equal on all ranks."""
        suspects = self._current.suspects
        mine = tuple(
            fingerprint(_on_host(gradient)) if gradient is None or at in suspects else False
            for at, gradient in enumerate(self._current.values)
        )
        # A deadlock report quotes this name if only some ranks have changed a tape's gradients.
        everyone = comm.gather(f"{self.reducer.name}.changed_after_tape", mine)
        return [at for at, each in enumerate(zip(*everyone.values(), strict=True)) if match(each)]

    def take(self, layout: BucketLayout, void: bool) -> ArrayBuffers:
        current, comm = self._current, self.reducer.comm
        unsent = set() if void else current.unsent
        places = [self._shared[index] for index in layout.indices]
        pairs = zip(layout.indices, places, strict=True)
        gradients = [current.values[at] if index in unsent else None for index, at in pairs]
        unsent.difference_update(layout.indices)
        owned = {position for position, at in enumerate(places) if at in current.owned}
        device = comm.gpu.device if comm and layout.on_gpu else None
        return ArrayBuffers(layout.specs, gradients, device, self._pool, owned)

    def take_back(self, bucket: Bucket[ArrayBuffers]) -> None:
        pairs = zip(bucket.layout.indices, bucket.buffers.gradients, strict=True)
        self._current.unsent.update(index for index, sent in pairs if sent is not None)

    def install(self, bucket: Bucket[ArrayBuffers]) -> None:
        self._current.total = bucket.total
        for index, result in zip(bucket.layout.indices, bucket.result, strict=True):
            if result is not None:
                self._current.values[self._shared[index]] = result
        if bucket.stream is not None:
            bucket.stream.wait([each for each in bucket.result if isinstance(each, DeviceArray)])

    def status(self, void: bool) -> tuple[Sequence[int], None]:
        return () if self.reducer.learned else self._order, None


def _require_size(spec: TensorSpec, gradient: Gradient) -> None:
    if isinstance(gradient, Sparse):
        rows = (len(gradient.indices), *spec.shape[1:])
        require_shape(spec._replace(shape=rows), gradient.values.shape)
    elif gradient is not None and gradient.shape != spec.shape:
        require_shape(spec, gradient.shape)


def require_shape(spec: TensorSpec, shape: Sequence[int]) -> None:
    """Another shape will do if it has as many elements."""
    if math.prod(shape) != spec.size:
        raise ValueError(
            f"The gradient of variable {spec.name!r} has shape {tuple(shape)}, but should have "
            f"{spec.shape}. Pair each gradient with its own variable, and broadcast it to that "
            "shape."
        )


def _on_host(gradient: Any) -> Array | Sparse | None:
    return np.asarray(gradient) if isinstance(gradient, DeviceArray) else gradient


def _copy(array: Any) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _divided(gradient: Gradient, divisor: float) -> Gradient:
    if gradient is None:
        return None
    values = _copy(gradient.values if isinstance(gradient, Sparse) else gradient)
    if isinstance(divisor, int):
        scale(flat(values), 1.0, divisor)
    else:
        scale(flat(values), 1 / divisor)
    return gradient._replace(values=values) if isinstance(gradient, Sparse) else values
