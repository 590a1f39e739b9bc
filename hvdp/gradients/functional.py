"""Gradient reduction for frameworks in which gradients are values, handed over and taken back.

`ReducerOptions` holds what the user asked for, and makes one `FunctionalStore` for each list of
variables. A store binds to the job anew in each pass, so a function that was traced once keeps
working when the job is re-initialised at another size.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, SupportsFloat

import numpy as np

from hvdp.control.rank import elastic_client
from hvdp.core import ops, runtime
from hvdp.core.arrays import Array, flat
from hvdp.core.communicator import Communicator
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.errors import HorovodInternalError
from hvdp.gradients import digest
from hvdp.gradients.arguments import checked_count, require_positive
from hvdp.gradients.buckets import Groups, TensorSpec, plan_buckets
from hvdp.gradients.buffers import BufferPool, Gradient, PackStore, Piece, concatenate, split_like
from hvdp.gradients.hook import CommHook
from hvdp.gradients.plan import mask_of
from hvdp.gradients.protocol import ALL, RUNNING, STEP, Report
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.registry import JoinPart
from hvdp.gradients.round import Round
from hvdp.gradients.values import aligned_copy, digests_of, divided, require_size
from hvdp.transport.reduction import scale

_have_tapes: weakref.WeakSet[Communicator] = weakref.WeakSet()
"""Where no tape has reduced anything, a step need not look at each variable's mark."""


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
    latest: FunctionalStore | None = None
    """What `store` last returned."""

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
            label += f".{digest.of_value([(s.name, s.shape) for s in specs]) >> 32:08x}"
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
        self.latest = self.stores[key]
        return self.latest


@dataclass
class _Pass:
    comm: Communicator | None
    """None if nothing is reduced in this pass."""
    final: bool
    adding: bool
    due: bool
    release: Callable[[], None] | None
    values: dict[Piece, Any]
    """Each gradient or pack as it was given, and later as it was reduced."""
    count: float | None
    """This rank's, over the step's passes so far."""
    store: PackStore
    """The same gradients by the reducer's indices."""
    owned: set[int]
    """The indices of those whose memory may be overwritten."""
    given: int = 0
    """A bit for each index that has been handed over."""
    unsent: list[int] = field(default_factory=list)
    """The buckets that may yet leave early."""
    suspects: set[int] = field(default_factory=set)
    """The positions whose gradients a tape may have reduced already."""
    batch_size: int | None = None
    packs: list[tuple[int, ...]] = field(default_factory=list)


class Settling(JoinPart):
    def __init__(self, store: FunctionalStore) -> None:
        self._store = weakref.ref(store)

    def before(self) -> None:
        if (store := self._store()) is not None:
            store.settle()


class FunctionalStore:
    """Reduces the gradients of one list of variables. All members build theirs in one order.

    A backward pass calls `begin`, then `start` for each of `parts`, in any order and from any
    threads, and then `finish`. `_lock` guards the round during that time. A pass that never
    reaches `finish` has raised, and the next `begin` votes against its buckets.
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
        self._has_local = bool(local)
        shared, groups = [specs[at] for at in self._shared], self._groups()
        self.reducer = options.reducer(shared)
        self.reducer.joining = Settling(self)
        self.reducer.set_specs(shared, groups)
        self.reducer.bind()
        self.on_gpu = self.reducer.plan.on_gpu
        order = self._order or range(len(shared))[::-1]
        plan = plan_buckets(shared, order, self.reducer.plan.bucket_bytes, groups)
        self.parts = [[self._shared[index] for index in bucket] for bucket in plan]
        """The positions that are handed over together, and last any that stay local. Traced
        functions rely on them, so they stay as they are when the buckets change."""
        self.parts += [sorted(local)] if local else []
        self._round: Round | None = None
        """One that was opened early, until it has been awaited."""
        self._pool = BufferPool()
        self._lock = threading.Lock()
        self._generation = self._passes = 0
        self._totals: dict[Piece, Array] = {}
        """The sums over the earlier passes of this step."""
        self._count: float | None = None
        self._pass: _Pass | None = None

    def _groups(self) -> Groups:
        if isinstance(self.options.groups, int | None):
            return self.options.groups
        index = {self.keys[at]: number for at, number in self._index.items()}
        return [[index[key] for key in group if key in index] for group in self.options.groups]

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
        batch_size: int | None = None,
    ) -> None:
        """Start a pass. Unless it is `final`, an optimizer may be handed its results next.

        With `due`, gradients add up until it is true, whatever `passes` is. `first` says that the
        optimizer is at the start of a step, as it is after its state has been reset. `release`
        frees what the adapter holds for this pass, should it fail. With a `count` the gradients are
        sums over so many items, and the result is the mean over those of all ranks and passes.
        With a `batch_size` they are the means of a step's only pass, and are weighted by it.
        """
        comm, failed = self.reducer.bind(), self._pass
        if self._generation != self.reducer.generation:
            self._generation, self._round, first = self.reducer.generation, None, True
        if first:
            self._passes, self._totals = 0, {}
        if self._round is not None:
            self._round.abandon()
        if failed is not None and failed.release is not None:
            failed.release()
        items = self._count_with(count)
        if items is not None and self.options.op != ops.Average:
            raise ValueError("A count makes the gradient a mean, so it needs op=Average.")
        adding = due is not None or self.options.passes > 1
        due = self._passes + 1 == self.options.passes if due is None else due
        if loss_scale is not None:
            self.reducer.hook.use_loss_scale(lambda: loss_scale)
        owned = set[int]()
        store = PackStore(self.reducer.plan.tensors, self._pool, owned)
        comm = comm if due else None
        self._pass = _Pass(comm, final, adding, due, release, {}, items, store, owned)
        self._pass.batch_size = batch_size
        if comm is not None and final and items is None and comm in _have_tapes:
            self._pass.suspects = {
                at for at, key in enumerate(self.keys) if key.is_reduced_on(comm)
            }

    def settle(self) -> None:
        """Vote against any round that a failed pass has left open, and wait for its end."""
        if (opened := self._round) is not None:
            self._round = None
            opened.abandon()
            with suppress(HorovodInternalError):
                opened.wait()

    def _count_with(self, count: SupportsFloat | None) -> float | None:
        if self._passes and (count is None) != (self._count is None):
            raise ValueError(
                "Only some backward passes of this step have a count. Give one to each, or to none."
            )
        earlier = self._count if self._passes else None
        return None if count is None else checked_count(count) + (earlier or 0)

    def start(
        self, given: Mapping[Piece, Gradient], early: bool = True, owned: Container[Piece] = ()
    ) -> None:
        """Take some gradients. If `early`, buckets that are now full leave while the pass goes on.

        A pack is one flat array, and so is its result. Only what is `owned` may be overwritten.
        """
        current = self._current
        is_plain = not (current.adding or current.suspects or self._has_local)
        for piece, gradient in given.items():
            if isinstance(piece, int):
                self._take(piece, gradient, piece in owned)
                continue
            current.packs.append(piece)
            if is_plain:
                current.values[piece] = gradient
                current.store.add(piece, gradient)
                current.owned.update(piece[:1] if piece in owned else ())
            else:
                parts = split_like(gradient, [self.specs[at] for at in piece])
                for at, part in zip(piece, parts, strict=True):
                    self._take(at, part, piece in owned)
        if early and current.comm is not None and not current.suspects and self.reducer.overlaps:
            arrived = (at for each in given for at in ([each] if isinstance(each, int) else each))
            with self._lock:
                self._send_early(mask_of(self._index[at] for at in arrived if at in self._index))

    def _take(self, at: int, gradient: Gradient, is_owned: bool) -> None:
        current, index = self._current, self._index.get(at)
        if index is not None:
            require_size(self.specs[at], gradient)
        if current.adding and current.due:
            gradient, is_owned = self._total(at, gradient, is_owned), True
        current.values[at] = gradient
        if index is not None:
            current.store.gradients[index] = gradient
            if is_owned:
                current.owned.add(index)

    def _send_early(self, arrived: int) -> None:
        current, buckets = self._current, self.reducer.plan.buckets
        if self._round is None:
            self._round, current.unsent = self._open(RUNNING), list(range(len(buckets)))
        current.given |= arrived
        for number in current.unsent.copy():
            if not any(layout.mask & ~current.given for layout in buckets[number]):
                current.unsent.remove(number)
                self._round.release(number)

    def _report(self, at: int) -> Report:
        current = self._current
        held = {"used": ALL} if at == RUNNING else current.store.describe()
        order = () if self.reducer.plan.order else self._order
        fields = {"is_local": True, "has_count": current.count is not None, "order": order}
        fields["batch_size"] = current.batch_size
        return self.reducer.report(at, current.store.cut_up, **held, **fields)

    def _open(self, at: int) -> Round:
        current = self._current
        # A framework may claim its GPU only as it hands over the first gradient.
        current.store.device = current.comm.gpu.device if current.comm and self.on_gpu else None
        opened = self.reducer.round(current.store)
        opened.open(self._report(at), current.count, wake=at == RUNNING)
        return opened

    def finish(self) -> tuple[dict[Piece, Any], bool]:
        """The pass's gradients, and whether an update is due. If not, ignore them.

        There are also results for gradients that only other ranks had.
        """
        current = self._current
        try:
            if current.adding:
                self._count_pass()
            divisor = None if current.count is None else current.count or 1
            if current.comm is not None:
                if not current.final:
                    _have_tapes.add(current.comm)
                for key in self.keys if current.comm in _have_tapes else ():
                    key.mark_reduced_on(None if current.final else current.comm)
                shared = self._reduce(current.comm)
                divisor = shared if self.options.scale_local else divisor
            if current.due and divisor is not None:
                self._divide_unreduced(divisor)
            for pack in current.packs:
                if pack[0] in current.values:
                    current.values[pack] = self._joined(pack)
        except BaseException:
            self.settle()  # or the next pass would get this one's results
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
        self.start(dict(enumerate(gradients)), early=False)
        results, due = self.finish()
        return list(map(results.get, range(len(gradients)))), due

    def copy(self, piece: Piece, array: Array) -> Array:
        """Of a gradient or a pack, in memory that is reused from step to step."""
        copy = self._pool.take(TensorSpec(array.dtype.name, array.shape, f"copy of {piece}"))
        copy[...] = array.ravel()
        return copy.reshape(array.shape)

    def _joined(self, pack: tuple[int, ...]) -> Gradient:
        parts = list(map(self._current.values.pop, pack))
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts, axis=None)
        gpu = runtime.engine().gpu.device
        assert gpu is not None
        with gpu.side():
            return concatenate(gpu, [self.specs[at] for at in pack], parts)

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
        for at, gradient in self._current.values.items():
            if gradient is not None and at in self._totals:
                with np.errstate(all="ignore"):
                    self._totals[at] += gradient
            elif gradient is not None:
                self._totals[at] = aligned_copy(gradient)

    def _divide_unreduced(self, divisor: float) -> None:
        """Local gradients are divided as the reduced ones were, and a lone rank's by its count."""
        current = self._current
        if current.comm is None or self._has_local:
            for at, gradient in current.values.items():
                if current.comm is None or at not in self._index:
                    current.values[at] = divided(gradient, divisor)

    def _reduce(self, comm: Communicator) -> float:
        """Returns the number of ranks that took part, or the sum of their counts."""
        current, gradients = self._current, self._current.store.gradients
        if current.suspects:
            for at in self._index.keys() & (equal := self._find_equal(comm)):
                gradients[self._index[at]] = None
            if self._index.keys() <= set(equal):
                return comm.size
        outcome = None
        while outcome is None or outcome.transfer is None:
            opened = self._round = self._round or self._open(STEP)
            if opened.is_running:
                opened.vote(self._report(STEP))
            try:
                outcome = opened.wait()
            except HorovodInternalError:
                self._round = None
                raise
            self._round = None
        self.reducer.conclude(outcome)
        for index, result in current.store.results_by_pack(outcome).items():
            current.values[self._shared[index] if isinstance(index, int) else index] = result
        self.reducer.commit()
        divisor = outcome.transfer.total or len(outcome.reports)
        return divisor / factor if (factor := outcome.transfer.factors[comm.rank]) else divisor

    def _find_equal(self, comm: Communicator) -> list[int]:
        """A tape's result, however it was transformed since, is equal on all ranks."""
        suspects = self._current.suspects
        values = enumerate(map(self._current.values.get, range(len(self.specs))))
        mine = tuple(
            digests_of(each) if each is None or at in suspects else None for at, each in values
        )
        # A deadlock report quotes this name if only some ranks have changed a tape's gradients.
        everyone = comm.gather(f"{self.reducer.name}.changed_after_tape", mine).values()
        columns = enumerate(zip(*everyone, strict=True))
        return [at for at, each in columns if each[0] is not None and len(set(each)) == 1]
