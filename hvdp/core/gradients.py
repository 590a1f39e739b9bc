"""The exchange of one optimizer's gradients, a bucket at a time."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdp.core import ops, runtime
from hvdp.core.arrays import GPU, Array, aligned_empty, flat
from hvdp.core.buckets import Groups, Slot, plan_buckets
from hvdp.core.collectives import gather_rows
from hvdp.core.devices import claimed
from hvdp.core.engine import Engine
from hvdp.core.lane import Lane
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.reducer import Reducer
from hvdp.core.replicas import ReplicaCheck
from hvdp.core.request import Key, Request, Signature, label
from hvdp.errors import MismatchError
from hvdp.transport.base import Transport
from hvdp.transport.reduction import Reduction, scale

# Places in a bucket's note, which is a plain tuple for marshal's sake. The sample is optional.
_STEPS, _FRESH, _SHAPES, _EXTRA, _REDUCER, _FOLLOWED, _PROGRESS, _REMARK, _SAMPLE = range(9)

# How far the backward pass that made a bucket has come. Each takes one byte in a note.
ENDED, RUNNING, FAILED = None, True, False


class Sparse(NamedTuple):
    """`values[i]` belongs at `indices[i]`, a row of int64 for the leading axes. Repeats add up."""

    indices: Array
    values: Array


class Bucket(Request):
    """Reduces those gradients of a bucket that are fresh on some rank; the others add zeros.

    Yields a list with an array, a `Sparse` or None for each slot. Afterwards `extras` holds
    what each of `senders`, the ranks that have not joined, passed as `extra`.
    """

    kind = "gradients"
    fields = ("tensors", "op", "gradient_predivide_factor", "compression", "sparse_as_dense")
    joinable = True
    device: Any = None
    """The GPU that reduces it, if any. Then `hand_over` comes before any use of the results."""
    skipped = False
    """Whether nothing was reduced, because a rank's backward pass had failed."""
    provisional = False
    """Whether it was reduced while a rank's backward pass could still fail."""

    def __init__(
        self,
        exchange: GradientExchange,
        number: int,
        gradients: Sequence[Any],
        fresh: int | None = None,
        sparse: dict[int, Sparse] | None = None,
        extra: Any = None,
    ) -> None:
        """`gradients` has a contiguous array or None for each slot, and `sparse` is by position.

        `fresh` has a bit for each position to reduce; by default, all that are given.
        """
        self.signature = exchange.signatures[number]
        self.number = number
        self.indices = exchange.buckets[number]
        self.slots = exchange.bucket_slots[number]
        self.gradients = gradients
        self.sparse = sparse or {}
        self.extras: list[Any] = []
        self.senders: list[int] = []
        self.sparse_dims: dict[int, int] = {}
        """The positions that were sparse on every rank, and how many axes their indices span."""
        self._exchange = exchange
        if fresh is None:
            given = (at for at, each in enumerate(gradients) if each is not None)
            fresh = sum(1 << at for at in {*given, *self.sparse})
        shapes = tuple((at, *each.indices.shape) for at, each in self.sparse.items())
        everything = fresh == (1 << len(self.slots)) - 1
        self.note = (
            exchange.steps,
            -1 if everything else fresh,
            shapes,
            extra,
            exchange.reducer.note(),
            number < len(exchange.buckets) - 1 and not exchange.on_gpu[number],
            ENDED,
            None,
        )

    def annotate(self, progress: bool | None, remark: str | None = None) -> None:
        """Say how far this rank's pass has come, and why it may be here without the others.

        It has no effect once the note has left, so ranks act only on the notes that they receive.
        """
        self.note = (*self.note[:_PROGRESS], progress, remark, *self.note[_SAMPLE:])

    def keep_sources(self, positions: Sequence[int]) -> None:
        """Called before a provisional reduction, for adapters that reduce in place."""

    def is_followed(self, notes: Sequence[Any]) -> bool:
        return self._exchange.reducer.reentrant and any(note and note[_FOLLOWED] for note in notes)

    def load(self, positions: Sequence[int]) -> tuple[list[Array], list[Array]]:
        """The flat sources and outs for `positions`. An adapter may reduce in place instead."""
        sources, outs = [], []
        for at in positions:
            slot = self.slots[at]
            out = aligned_empty((math.prod(slot.shape),), np.dtype(slot.dtype))
            if self.gradients[at] is None:
                out[...] = 0
            sources.append(out if self.gradients[at] is None else flat(self.gradients[at]))
            outs.append(out)
        return sources, outs

    def results(self, positions: Sequence[int], outs: Sequence[Array]) -> list[Any]:
        results: list[Any] = [None] * len(self.slots)
        for at, out in zip(positions, outs, strict=True):
            results[at] = out.reshape(self.slots[at].shape)
        return results

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        exchange = self._exchange
        present = self._check_steps(notes)
        self.extras = [note[_EXTRA] for note in present]
        self.senders = [rank for rank, note in zip(self.lane.ranks, notes, strict=True) if note]
        if self.number == 0:
            self._compare_weights(notes)
        progress = {note[_PROGRESS] for note in present}
        if FAILED in progress:
            self.skipped, self.nbytes = True, 0
            return [None] * len(self.slots)
        wanted = dense = 0
        for _, fresh, shapes, *_ in present:
            wanted |= fresh
            dense |= fresh & ~sum(1 << at for at, _, _ in shapes)
        self.sparse_dims = {
            at: dims
            for note in present
            for at, _, dims in note[_SHAPES]
            if wanted >> at & 1 and not dense >> at & 1
        }
        gathered = {} if exchange.sparse_as_dense else self.sparse_dims
        positions: Sequence[int] = range(len(self.slots))
        if wanted != -1 or gathered:
            positions = [at for at in positions if wanted >> at & 1 and at not in gathered]
        exchange.reducer.agree([note[_REDUCER] for note in present], notes[transport.rank] is None)
        if wanted != -1 and self.lane.engine.tracer:
            self.nbytes = sum(self.slots[at].nbytes for at in positions)
        if RUNNING in progress:
            self.provisional = True
            self.keep_sources(positions)
        how = exchange.reduction(transport.size)
        uniform = all(note and note[_FRESH] == wanted and not note[_SHAPES] for note in notes)
        results = self.results(positions, self.reduce(transport, positions, how, uniform))
        for at in sorted(gathered):
            results[at] = self._gather(transport, at, notes, how)
        return results

    def reduce(
        self, transport: Transport, positions: Sequence[int], how: Reduction, uniform: bool
    ) -> Sequence[Array]:
        """`uniform` means that every rank has a fresh dense gradient at each of `positions`."""
        sources, outs = self._load_dense(positions)
        if positions:
            slots = [self.slots[at] for at in positions]
            self._exchange.reducer.reduce(transport, slots, sources, outs, how)
        return outs

    def _load_dense(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        sources, outs = self.load(positions)
        for at in self.sparse.keys() & positions if self.sparse else ():
            self._densify(at, sources[positions.index(at)])
        return sources, outs

    def hand_over(self, made: Sequence[Any] = ()) -> None:
        """Order the caller's stream after the reduction."""

    def _compare_weights(self, notes: Sequence[Any]) -> None:
        pairs = zip(self.lane.ranks, notes, strict=True)
        samples = {rank: note[_SAMPLE] for rank, note in pairs if note and len(note) > _SAMPLE}
        if samples:
            self._exchange.early_check.judge(self.lane, samples, self._exchange.slots)

    def _check_steps(self, notes: Sequence[Any]) -> list[Any]:
        present = [note for note in notes if note is not None]
        if len(present) < len(notes):
            self.lane.engine.stood_in = True
        if any(note[_STEPS] != present[0][_STEPS] for note in present):
            steps = {
                rank: f"gradients for step {note[_STEPS] + 1}"
                for rank, note in zip(self.lane.ranks, notes, strict=True)
                if note is not None
            }
            remarks = (note[_REMARK] for note in present if note[_REMARK])
            cause = next(
                remarks,
                "All ranks must run equally many backward passes and steps. Put a backward pass "
                "that only some ranks run under `with optimizer.no_sync():`.",
            )
            raise MismatchError(
                f"The ranks' step counts have parted in {label(self.key)!r}: {who_sent(steps)}. "
                + cause
            )
        return present

    def _densify(self, at: int, zeros: Array) -> None:
        slot, sparse = self.slots[at], self.sparse[at]
        target = zeros.reshape(slot.shape)
        if slot.axes is not None:
            target = target.transpose(np.argsort(slot.axes))
        np.add.at(target, tuple(sparse.indices.T), sparse.values)

    def _gather(
        self, transport: Transport, at: int, notes: Sequence[Any], how: Reduction
    ) -> Sparse:
        slot, dims = self.slots[at], self.sparse_dims[at]
        shape = slot.shape
        if slot.axes is not None:
            shape = tuple(shape[axis] for axis in np.argsort(slot.axes))
        nothing = Sparse(np.empty((0, dims), np.int64), np.empty((0, *shape[dims:]), slot.dtype))
        rows = [
            sum(n for which, n, _ in note[_SHAPES] if which == at) if note else 0 for note in notes
        ]
        indices, values = (gather_rows(transport, a, rows) for a in self.sparse.get(at, nothing))
        scale(flat(values), 1.0, how.divisor)
        return Sparse(indices, values)

    @classmethod
    def stand_in(cls, lane: Lane, key: Key, signature: Signature) -> Request:
        _, layout, op, predivide, compression, sparse_as_dense = signature
        known = lane.engine.exchanges.get(key[0].rpartition(".")[0])
        reducer = Reducer() if known is None else known.reducer
        if reducer.description != compression:
            raise RuntimeError(
                f"It cannot serve {label(key)!r} from join() without the compression that the "
                f"others use ({compression}). Wrap the optimizer on every rank before joining."
            )
        # The others may have changed their buckets since this rank joined.
        slots = [Slot(*slot) for slot in layout]
        exchange = GradientExchange(
            "", global_process_set, getattr(ops, op), predivide, reducer, sparse_as_dense
        )
        exchange.set_slots(slots, order=())
        if exchange.on_gpu[0]:
            from hvdp.core.device_requests import DeviceBucket  # which imports this module

            return DeviceBucket(claimed(lane.engine), exchange, 0, [None] * len(slots))
        return cls(exchange, 0, [None] * len(slots))


class GradientExchange:
    """Knows the buckets and the step count of one optimizer, and outlives re-initialisation.

    An adapter calls `bind` before a round, starts every bucket once, in any order, awaits them
    all, and calls `commit` when the optimizer has stepped.
    """

    def __init__(
        self,
        label: str,
        process_set: ProcessSet = global_process_set,
        op: int = ops.Average,
        predivide: float = 1.0,
        reducer: Reducer | None = None,
        sparse_as_dense: bool = False,
    ) -> None:
        """Exchanges are matched between ranks by `label`, and then in order of first `bind`."""
        if predivide != 1.0 and op != ops.Average:
            raise ValueError("gradient_predivide_factor needs op=Average; leave it at 1.0.")
        if not predivide > 0:
            raise ValueError(f"gradient_predivide_factor must be above 0, not {predivide}.")
        if op not in (ops.Average, ops.Sum):
            raise ValueError(
                f"Gradients are reduced with op=Average or op=Sum, not {ops.OP_NAMES.get(op, op)}."
            )
        self.process_set = process_set
        self.op = op
        self.predivide = float(predivide)
        self.reducer = reducer or Reducer()
        self.sparse_as_dense = bool(sparse_as_dense)
        self.steps = 0
        self.generation = 0
        """Grows whenever the ranks start counting anew: after `init()` or an uneven `join()`."""
        self.early_check = ReplicaCheck()
        self.refuses_join = ""
        """Why `join()` must not be called while this exists, if so."""
        self.slots: Sequence[Slot] = ()
        self.buckets: list[list[int]] = []
        """Indices into `slots`. The list is replaced whenever the layout changes."""
        self.bucket_slots: list[list[Slot]] = []
        self.bucket_sizes: list[list[int]] = []
        """The bytes of each of those slots."""
        self.is_plain: list[bool] = []
        """For each bucket, whether all its gradients are real, on the host and in C order."""
        self.on_gpu: list[bool] = []
        """For each bucket, whether any of its gradients is."""
        self.signatures: list[Signature] = []
        self.learned: dict[int, None] = {}
        """The slots whose gradients have been seen, in the order in which they appear."""
        self._label, self._part = label, ""
        self.name = ""
        self._renamable = False
        self._order: Sequence[int] = ()
        self._groups: Groups = None
        self.bucket_bytes = 0
        self._engine: weakref.ref[Engine] | None = None
        self._joins = 0

    def reduction(self, size: int) -> Reduction:
        return ops.reduction(self.op, size, 1 / self.predivide, self.predivide)

    def set_slots(
        self, slots: Sequence[Slot], order: Iterable[int] | None = None, groups: Groups = None
    ) -> None:
        """`order` is a guess at the order of the gradients; by default, last slot first."""
        self.slots, self._groups = slots, groups
        self._order = range(len(slots))[::-1] if order is None else list(order)
        self.learned = {}
        self._plan()

    def learn(self, orders: Iterable[Iterable[int]]) -> None:
        """Lay the buckets out by the ranks' observed orders. All ranks pass the same."""
        merged = dict.fromkeys(index for order in orders for index in order)
        if merged:
            self.learned = merged | self.learned
            self._plan()

    def resize_buckets(self, bucket_bytes: int) -> None:
        """All ranks pass the same, between the same two rounds."""
        if bucket_bytes != self.bucket_bytes:
            self.bucket_bytes = bucket_bytes
            self._plan()

    def alone(self, index: int) -> GradientExchange:
        """A copy whose only bucket holds one gradient, and matches no bucket of this exchange."""
        single = copy.copy(self)
        single._part, single.early_check = f"parameter{index}_", ReplicaCheck()
        single._use_buckets([[index]])
        return single

    def _plan(self) -> None:
        order = self.learned or self._order
        self._use_buckets(plan_buckets(self.slots, order, self.bucket_bytes, self._groups))

    def _use_buckets(self, buckets: list[list[int]]) -> None:
        self.buckets = buckets
        self.bucket_slots = [[self.slots[index] for index in bucket] for bucket in self.buckets]
        self.bucket_sizes = [[slot.nbytes for slot in slots] for slots in self.bucket_slots]
        self.is_plain = [all(slot.is_plain for slot in slots) for slots in self.bucket_slots]
        self.on_gpu = [any(slot.device == GPU for slot in slots) for slots in self.bucket_slots]
        how = (ops.OP_NAMES[self.op], self.predivide, self.reducer.description)
        self.signatures = [
            (Bucket.kind, tuple(map(tuple, slots)), *how, self.sparse_as_dense)
            for slots in self.bucket_slots
        ]

    def bind(self, engine: Engine | None = None) -> Lane | None:
        """The lane to use now, or None if this rank is alone in the set or no member of it."""
        engine = engine or runtime.engine()
        if self._engine is None or self._engine() is not engine:
            self._engine, self._joins = weakref.ref(engine), -1
            self._claim_name(engine)
        if self._joins != engine.uneven_joins:
            # Ranks that are new, or that sat out some steps, know nothing of what was learned.
            self._joins, self.steps, self.learned = engine.uneven_joins, 0, {}
            self.bucket_bytes = engine.bucket_bytes * self.reducer.bucket_factor
            self.generation += 1
            self.reducer.discard()
            self.early_check.restart()
            self._plan()
        set_id = self.process_set.process_set_id
        if set_id not in engine.sets and self.process_set.mpi_comm is None:
            runtime.lane(self.process_set)  # raises, and says how to register it
        lane = engine.lanes.get(-1 if set_id is None else set_id)
        if lane is None or lane.size == 1:
            return None
        lane.refuse_forked_child()
        return lane

    def _claim_name(self, engine: Engine) -> None:
        set_id = self.process_set.process_set_id
        if not self.name or self._renamable:
            # A new rank knows nothing of what the others used before it came, so all count anew.
            self.name, self._renamable = "", engine.in_elastic_run
        stem, copy = f"gradients.{self._label}" + "~" * self._renamable, 1
        while not self.name or (set_id, self.name) in engine.exchange_names:
            self.name = stem + (f"#{copy}" if copy > 1 else "")
            copy += 1
        engine.exchange_names.add((set_id, self.name))
        if set_id == 0:
            engine.exchanges[self.name] = self

    def start(self, lane: Lane, bucket: Bucket, wake: bool = True) -> None:
        # Shared memory is all processor work. With no core to spare, doing it beside the backward
        # pass hides nothing, and the switching doubles its cost.
        bucket.patient = (
            lane.transport.processor_bound and lane.engine.crowded and bucket.device is None
        )
        if not bucket.number:
            self.early_check.take(lane, self.steps, self.slots)
            if samples := self.early_check.outgoing():
                bucket.note += (samples,)
        lane.submit(bucket, f"{self.name}.{self._part}bucket{bucket.number}", wake=wake)

    def commit(self) -> None:
        self.early_check.raise_if_diverged()
        self.steps += 1
        self.reducer.commit()
        engine = self._engine and self._engine()
        if engine and engine.tracer:
            engine.tracer.stepped(self.name)
