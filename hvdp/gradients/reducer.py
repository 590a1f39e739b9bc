"""The reduction of one optimizer's gradients, a bucket at a time, for every framework.

A `GradientReducer` knows the buckets and the step count. A `ReductionRound` submits each `Bucket`
once, taking the gradients from the adapter's `GradientStore` and giving it the results. The last
bucket leaves only when the backward pass has ended, and carries each rank's `RoundStatus`.

A rank's backward pass may raise after some of its buckets were reduced. So a bucket that runs
while any rank is still in its pass is provisional, and its local gradients are kept. If that pass
fails, the round is void: every rank takes its gradients back, and the round is repeated.

The states of a gradient:

| State     | Entered when                                   | Left for                           |
| absent    | a step ends, or the script clears it           | local                              |
| local     | a backward pass or the script gives it a value | in flight, when its bucket starts  |
| in flight | `GradientStore.take`                           | reduced, or local by `take_back`   |
| reduced   | `GradientStore.install`                        | absent, or local if more is added  |
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from hvdp.core import ops, runtime
from hvdp.core.arrays import GPU, dtype_name, flat
from hvdp.core.collectives import gather_rows
from hvdp.core.communicator import Communicator
from hvdp.core.engine import Engine
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.request import ByRank, Key, Metadata, Observer, Request, Signature, label
from hvdp.errors import HorovodInternalError, MismatchError
from hvdp.gradients.autotune import Autotuner
from hvdp.gradients.buckets import Groups, Sparse, TensorSpec, plan_buckets
from hvdp.gradients.finite import Faults, FiniteCheck, find_faults
from hvdp.gradients.hook import CommHook
from hvdp.gradients.registry import Registry, registry
from hvdp.gradients.replicas import ReplicaCheck
from hvdp.log import name_ranks
from hvdp.transport.base import Flat, Transport
from hvdp.transport.device import Device, DeviceArray, on_host
from hvdp.transport.reduction import Reduction, scale
from hvdp.transport.staged import StagedTransport, StreamOrder

# How far the backward pass that made a bucket has come. Each takes one byte in a message.
ENDED, RUNNING, FAILED = None, True, False
_ALL = -1  # as a mask, it has every bit
_COUNT_UNIT = 2**128  # counts travel as integers, whose sum is the same in any order


class BucketLayout(NamedTuple):
    name: str
    indices: list[int]
    """Into the reducer's specs. A *position* is an index into this list."""
    specs: list[TensorSpec]
    sizes: list[int]
    """The bytes of each."""
    is_plain: bool
    """Whether all its gradients are real, on the host and in C order."""
    on_gpu: bool
    """Whether any of them is."""
    is_first: bool
    is_last: bool
    signature: Signature
    cache: dict[object, Any]
    """For what a store works out once for each layout."""


class BucketBuffers(Protocol):
    """The local gradients of one bucket. The thread that runs the bucket calls these in order."""

    used: int
    """A bit for each position that has a local part, like DDP's local_used_map."""
    sparse: dict[int, Sparse]

    @property
    def gradients(self) -> Sequence[Any]:
        """By position, as they were given."""

    @property
    def device(self) -> Device | None: ...

    def prepare(self, positions: Sequence[int], keep: bool) -> None:
        """With `keep`, `restore` must be able to bring these gradients back."""

    def allreduce(self, transport: Transport, positions: Sequence[int], _: Reduction, /) -> bool:
        """May do a plain all-reduce by a quicker way than `load`. Returns whether it did."""

    def flat_arrays(self) -> list[DeviceArray]:
        """The prepared positions end to end, in an array for each dtype; if they lie so."""

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Flat sources and outs, which may be the same. What is missing or sparse is zeros."""

    def results(self, positions: Sequence[int], outs: Sequence[Any]) -> list[Any]:
        """The bucket's result, with None for what was not reduced."""

    def restore(self) -> None:
        """Leave the gradients as they were at the start, and never touch them again."""


B = TypeVar("B", bound=BucketBuffers)


class BucketMetadata(NamedTuple):
    """What one rank says of a bucket. It travels as a plain tuple."""

    steps: int
    used: int
    sparse_shapes: tuple[tuple[int, ...], ...]
    """The position of each sparse gradient, and the shape of its indices."""
    hook: Any
    can_overlap: bool
    status: Any = None
    progress: bool | None = ENDED
    remark: str | None = None
    """Why this rank may be here without the others."""
    samples: tuple[bytes, ...] | None = None
    """For the check of the replicas."""
    has_count: bool = False
    """Whether it gave the number of samples or tokens over which its loss was summed."""
    faults: Faults = ()
    """With `--check-finite`, its gradients that are not."""


class RoundStatus(NamedTuple):
    """What one rank says of a round, in its last bucket."""

    void: bool = False
    """It has taken back what it sent, so all ranks must repeat the round."""
    order: Sequence[int] = ()
    """The order in which its gradients appeared, while that tells anything new."""
    bucket_bytes: int | None = None
    """The size that its autotuner asks for from the next round on."""
    report: Any = None
    """Plain values that are the store's own."""


_NOBODY: ByRank[Any] = ByRank()


class Bucket(Request, Generic[B]):
    """Reduces those gradients of a bucket that some rank has used; the other ranks add zeros.

    Yields what `buffers.results` gives, with a `Sparse` for each gradient that was gathered.
    The thread that runs it holds `_lock`, since `abandon` may come from any other.
    """

    kind = "gradients"
    fields = ("tensors", "op", "gradient_predivide_factor", "compression", "sparse_as_dense")
    joinable = True
    skipped = False
    """Whether nothing was reduced, because a rank's backward pass had failed."""
    provisional = False
    """Whether it was reduced while a rank's backward pass could still fail."""
    abandoned = False
    total: float | None = None
    """What the sum over the ranks was divided by, if they gave counts."""

    def __init__(
        self, reducer: GradientReducer, layout: BucketLayout, buffers: B, status: Any = None
    ) -> None:
        self.reducer, self.layout, self.buffers = reducer, layout, buffers
        self.signature = layout.signature
        self.stream = StreamOrder(buffers.device) if layout.on_gpu else None
        self.deferred = reducer.defers_buckets and not layout.on_gpu
        self.sent: ByRank[BucketMetadata] = _NOBODY
        """What the ranks said, once it has run."""
        self.positions: Sequence[int] = ()
        """Those that were reduced as dense arrays."""
        self.sparse_dims: dict[int, int] = {}
        """The positions that were sparse on every rank, and how many axes their indices span."""
        self._lock = threading.Lock()
        self._mine = BucketMetadata(
            reducer.steps,
            _ALL if buffers.used == (1 << len(layout.specs)) - 1 else buffers.used,
            tuple((at, *each.indices.shape) for at, each in buffers.sparse.items()),
            reducer.hook.metadata() if reducer.hook.keeps_state else None,
            not layout.is_last and not layout.on_gpu,
            status,
            has_count=reducer.count is not None,
        )
        self.count = count_to_send(reducer.count)
        self.metadata = tuple(self._mine)

    def annotate(self, **fields: Any) -> None:
        """Change the metadata. That is too late if it has left, so ranks act on what arrives."""
        self._mine = self._mine._replace(**fields)
        self.metadata = tuple(self._mine)

    def abandon(self) -> None:
        """Give the gradients back to the store. If it has not run yet, it will send zeros."""
        with self._lock:
            self.buffers.restore()
            self.abandoned = True

    def can_overlap(self, metadata: Metadata) -> bool:
        sent = (BucketMetadata._make(each) for each, _ in metadata.groups)
        return self.reducer.hook.reentrant and any(each.can_overlap for each in sent)

    def run(self, transport: Transport, metadata: Metadata) -> Any:
        groups = [(BucketMetadata._make(each), ranks) for each, ranks in metadata.groups]
        sent = self.sent = ByRank(groups, self.comm.ranks)
        self._check(sent)
        progress = {each.progress for each in sent.distinct}
        if FAILED in progress:
            self.skipped, self.nbytes = True, 0
            return [None] * len(self.layout.specs)
        self.provisional = RUNNING in progress
        if any(each.has_count for each in sent.distinct):
            silent = sent.where(lambda each: not each.has_count)
            self.total = summed_count(metadata, silent, self.key)
        with self._lock:
            return self._reduce(transport, sent)

    def _check(self, sent: ByRank[BucketMetadata]) -> None:
        reducer = self.reducer
        if len(sent) < self.comm.size:
            reducer.registry.saw_shadow()
        if len({each.steps for each in sent.distinct}) > 1:
            steps = {rank: f"gradients for step {each.steps + 1}" for rank, each in sent.items()}
            cause = next(
                (each.remark for each in sent.distinct if each.remark),
                "All ranks must run equally many backward passes and steps. Put a backward pass "
                "that only some ranks run under `with optimizer.no_sync():`.",
            )
            raise MismatchError(
                f"The ranks' step counts have parted in {label(self.key)!r}: {who_sent(steps)}. "
                + cause
            )
        if any(each.samples for each in sent.distinct):
            samples = {rank: each.samples for rank, each in sent.items() if each.samples}
            reducer.replica_check.judge(self.comm.global_rank, samples, reducer.specs)
        if reducer.finite_check and any(each.used for each in sent.distinct):
            reducer.finite_check.add(self.layout.specs, sent.map(lambda each: each.faults))

    def _reduce(self, transport: Transport, sent: ByRank[BucketMetadata]) -> list[Any]:
        reducer, specs = self.reducer, self.layout.specs
        wanted = dense = 0
        for each in sent.distinct:
            wanted |= each.used
            dense |= each.used & ~sum(1 << at for at, _, _ in each.sparse_shapes)
        self.sparse_dims = {
            at: dims
            for each in sent.distinct
            for at, _, dims in each.sparse_shapes
            if wanted >> at & 1 and not dense >> at & 1
        }
        gathered = {} if reducer.sparse_as_dense else self.sparse_dims
        positions: Sequence[int] = range(len(specs))
        if wanted != _ALL or gathered:
            positions = [at for at in positions if wanted >> at & 1 and at not in gathered]
            self.nbytes = sum(self.layout.sizes[at] for at in positions)
        self.positions = positions
        self.buffers.prepare(positions, keep=self.provisional)
        is_plain = (
            type(reducer.hook) is CommHook
            and len(sent) == self.comm.size
            and all(each.used == wanted and not each.sparse_shapes for each in sent.distinct)
        )
        outs: Sequence[Any] = ()
        reduction = reducer.reduction
        if self.total and type(reducer.hook) is CommHook:
            reduction = reduction._replace(postscale=reduction.postscale * self._weight)
        if not (is_plain and self.buffers.allreduce(transport, positions, reduction)):
            outs = self._run_hook(transport, sent, reduction)
        results = self.buffers.results(positions, outs)
        for at in sorted(gathered):
            results[at] = self._gather(transport, at, sent)
        return results

    @property
    def _weight(self) -> float:
        """Turns the mean over the ranks into the mean over the items that they counted."""
        return self.comm.size / self.total if self.total else 1.0

    def _run_hook(
        self, transport: Transport, sent: ByRank[BucketMetadata], reduction: Reduction
    ) -> list[Any]:
        hook, positions = self.reducer.hook, self.positions
        specs, sources, outs = self._load(sent)
        if self.total and type(hook) is not CommHook:
            # Sums could overflow 16 bits, and residuals must keep one scale from step to step.
            sources = [_scaled(*pair, self._weight) for pair in zip(sources, outs, strict=True)]
        if positions:
            metadata = Metadata([(each.hook, ranks) for each, ranks in sent.groups], self.comm.size)
            arrays: Any = nullcontext((sources, outs))
            if isinstance(transport, StagedTransport) and not hook.runs_on(transport.device):
                transport, arrays = transport.host, on_host(sources, outs)
            with arrays as (given, wanted):
                hook.reduce(transport, specs, given, wanted, reduction, metadata)
        return outs

    def _load(
        self, sent: ByRank[BucketMetadata]
    ) -> tuple[list[TensorSpec], list[Flat], list[Flat]]:
        """The specs, sources and outs for the comm hook."""
        hook, positions = self.reducer.hook, self.positions
        # A rank in `join()` has an array for each gradient, and all ranks must make the same calls.
        if (
            self.layout.on_gpu
            and (type(hook) is CommHook or hook.wire_dtype is not None)
            and len(sent) == self.comm.size
            and not any(each.sparse_shapes for each in sent.distinct)
            and (arrays := self.buffers.flat_arrays())
        ):
            name = self.layout.name
            specs = [TensorSpec(dtype_name(a.dtype), a.shape, name, None, GPU) for a in arrays]
            return specs, arrays, arrays
        sources, outs = self.buffers.load(positions)
        for at in self.buffers.sparse.keys() & positions:
            self._densify(at, sources[positions.index(at)])
        return [self.layout.specs[at] for at in positions], sources, outs

    def _densify(self, at: int, zeros: Any) -> None:
        spec, sparse = self.layout.specs[at], self.buffers.sparse[at]
        dense = zeros if isinstance(zeros, np.ndarray) else np.zeros(zeros.shape, zeros.dtype)
        target = dense.reshape(spec.shape)
        if spec.axes is not None:
            target = target.transpose(np.argsort(spec.axes))
        np.add.at(target, tuple(sparse.indices.T), sparse.values)
        if dense is not zeros:
            zeros[...] = dense

    def _gather(self, transport: Transport, at: int, sent: ByRank[BucketMetadata]) -> Sparse:
        """Sparse gradients travel on the host, also from a GPU."""
        host = transport.host if isinstance(transport, StagedTransport) else transport
        spec, dims = self.layout.specs[at], self.sparse_dims[at]
        shape = spec.shape
        if spec.axes is not None:
            shape = tuple(shape[axis] for axis in np.argsort(spec.axes))
        nothing = Sparse(np.empty((0, dims), np.int64), np.empty((0, *shape[dims:]), spec.dtype))
        shapes = [sent[rank].sparse_shapes if rank in sent else () for rank in self.comm.ranks]
        rows = [sum(count for which, count, _ in each if which == at) for each in shapes]
        mine = self.buffers.sparse.get(at, nothing)
        indices, values = (gather_rows(host, array, rows) for array in mine)
        scale(flat(values), self._weight, self.reducer.reduction.divisor)
        return Sparse(indices, values)


def _scaled(source: Flat, out: Flat, factor: float) -> Flat:
    if out is not source:
        out[...] = source
    if isinstance(out, np.ndarray):
        scale(out, factor)
    else:
        out.scale(factor)
    return out


def count_to_send(count: float | None) -> int:
    """A request's `count`, from a number of samples or tokens."""
    return int(count * _COUNT_UNIT) if count else 0


def summed_count(metadata: Metadata, silent: Sequence[int], key: Key) -> float:
    """The divisor of a sum over ranks that gave counts. The `silent` ranks have given none."""
    if silent:
        raise MismatchError(
            f"{label(key)!r} has a count from some ranks, but none from {name_ranks(silent)}. If "
            "any rank gives a count, all must, before each backward pass; one without data gives 0."
        )
    return metadata.total / _COUNT_UNIT or 1


class GradientReducer:
    """Knows the buckets and the step count of one optimizer, and outlives re-initialisation.

    An adapter calls `bind` before a round, and `commit` when the optimizer has stepped. It changes
    nothing here while a bucket is in flight, which is what lets other threads run buckets.
    """

    registry: Registry
    reduction: Reduction

    def __init__(
        self,
        label: str,
        process_set: ProcessSet = global_process_set,
        op: int = ops.Average,
        predivide: float = 1.0,
        hook: CommHook | None = None,
        sparse_as_dense: bool = False,
    ) -> None:
        """Reducers are matched between ranks by `label`, and then in order of first `bind`."""
        if predivide != 1.0 and op != ops.Average:
            raise ValueError("gradient_predivide_factor needs op=Average; leave it at 1.0.")
        if not predivide > 0:
            raise ValueError(f"gradient_predivide_factor must be above 0, not {predivide}.")
        if op not in (ops.Average, ops.Sum):
            raise ValueError(
                f"Gradients are reduced with op=Average or op=Sum, not {ops.OP_NAMES.get(op, op)}."
            )
        self.process_set, self.op, self.predivide = process_set, op, float(predivide)
        self.hook = hook or CommHook()
        self.sparse_as_dense = bool(sparse_as_dense)
        self.name = ""
        self.steps = 0
        self.count: float | None = None
        self.generation = 0
        """Grows whenever the ranks start counting anew: after `init()` or an uneven `join()`."""
        self.replica_check = ReplicaCheck()
        self.finite_check: FiniteCheck | None = None
        self.join_refusal = ""
        self.specs: Sequence[TensorSpec] = ()
        self.buckets: list[BucketLayout] = []
        """The list is replaced whenever the layout changes."""
        self.bucket_bytes = 0
        self._host_bytes = self._gpu_bytes = 0
        """What `bucket_bytes` starts from, by where the gradients are."""
        self._is_scattered = self._has_network = self._on_gpu = False
        self.learned: dict[int, None] = {}
        """The gradients that have been seen, in the order in which they appear."""
        self.autotuner: Autotuner | None = None
        self.defers_buckets = False
        self.comm: Communicator | None = None
        """What `bind` last returned."""
        self._label, self._is_renamed_on_init = label, False
        self._order: Sequence[int] = ()
        self._groups: Groups = None
        self._joins = -1
        self._observer: Observer | None = None

    def use_hook(self, hook: CommHook) -> None:
        """Takes a hook with the same description as the present one."""
        self.hook = hook

    def set_count(self, count: float | None) -> None:
        """The buckets to come hold sums over so many items, to be divided by all ranks' total."""
        if count is not None and self.op != ops.Average:
            raise ValueError("A count makes the gradient a mean, so it needs op=Average.")
        self.count = count

    def plan_for_scattering(self) -> None:
        """Call before `bind`. Scattered buckets share a negotiation, so small ones cost little."""
        self._is_scattered = True

    def refuse_join(self, reason: str) -> None:
        """Make `join()` raise for as long as this exists."""
        self.join_refusal = reason

    def set_specs(
        self, specs: Sequence[TensorSpec], order: Iterable[int] | None = None, groups: Groups = None
    ) -> None:
        """`order` is a guess at the order of the gradients; by default, the last comes first."""
        self.specs, self._groups, self.learned = specs, groups, {}
        self._order = range(len(specs))[::-1] if order is None else list(order)
        if specs and self._on_gpu != any(spec.device == GPU for spec in specs):
            self._on_gpu = not self._on_gpu
            self._choose_bucket_bytes()
        self._plan()

    @property
    def _tapers(self) -> bool:
        return self._is_scattered and self._has_network and not self._on_gpu

    def _choose_bucket_bytes(self) -> None:
        usual = self._gpu_bytes if self._on_gpu else self._host_bytes
        self.bucket_bytes = usual * self.hook.bucket_factor // (2 if self._tapers else 1)

    def follow(self, statuses: Sequence[RoundStatus]) -> None:
        """Lay the buckets out by the ranks' observed orders and by the first rank's autotuner."""
        merged = dict.fromkeys(index for status in statuses for index in status.order)
        bucket_bytes = statuses[0].bucket_bytes or self.bucket_bytes
        if merged or bucket_bytes != self.bucket_bytes:
            self.learned, self.bucket_bytes = merged | self.learned, bucket_bytes
            self._plan()

    @property
    def end_bytes(self) -> int:
        """The size of the first and the last bucket."""
        return self.bucket_bytes // 2 if self._tapers else self.bucket_bytes

    def _plan(self) -> None:
        order, ends = self.learned or self._order, self.end_bytes if self._tapers else None
        plan = plan_buckets(self.specs, order, self.bucket_bytes, self._groups, ends)
        self.buckets = [
            self.lay_out(f"bucket{number}", indices, number == 0, number == len(plan) - 1)
            for number, indices in enumerate(plan)
        ]

    def lay_out(
        self, name: str, indices: list[int], is_first: bool = False, is_last: bool = True
    ) -> BucketLayout:
        specs = [self.specs[index] for index in indices]
        options = (ops.OP_NAMES[self.op], self.predivide, self.hook.description)
        return BucketLayout(
            name,
            indices,
            specs,
            [spec.nbytes for spec in specs],
            all(spec.is_plain for spec in specs),
            any(spec.device == GPU for spec in specs),
            is_first,
            is_last,
            (Bucket.kind, tuple(map(tuple, specs)), *options, self.sparse_as_dense),
            {},
        )

    @property
    def is_bound(self) -> bool:
        """Whether what `bind` last returned is a communicator that still works."""
        comm = self.comm
        return not (comm is None or comm.failure or comm.forked)

    def bind(self, engine: Engine | None = None) -> Communicator | None:
        """The communicator to use now, or None if this rank is alone in the set or no member."""
        if self.is_bound and self._joins == self.registry.generation:
            return self.comm
        engine, set_id = engine or runtime.engine(), self.process_set.process_set_id
        if getattr(self, "registry", None) is not registry(engine):
            self.registry, self._joins, self._observer = registry(engine), -1, engine.tracer
            self._claim_name()
        if self._joins != self.registry.generation:
            # Ranks that are new, or that sat out some steps, know nothing of what was learned.
            self._joins, self.steps, self.learned = self.registry.generation, 0, {}
            self._host_bytes = engine.bucket_bytes
            self._gpu_bytes = engine.settings.gpu_bucket_bytes or engine.bucket_bytes
            self._has_network = not engine.communicators[0].transport.processor_bound
            self._choose_bucket_bytes()
            self.generation += 1
            self.hook.discard()
            self.replica_check.restart()
            self.finite_check = FiniteCheck() if engine.settings.check_finite else None
            self._plan()
        if set_id not in engine.sets and self.process_set.mpi_comm is None:
            runtime.communicator(self.process_set)  # raises, and says how to register it
        comm = engine.communicators.get(-1 if set_id is None else set_id)
        if comm is not self.comm:
            self.autotuner = None
        self.comm = None if comm is None or comm.size == 1 else comm
        if self.comm is not None:
            self.comm.refuse_forked_child()
            self._use_size(self.comm.size)
            # Shared memory is all processor work. With no core to spare, doing it beside the
            # backward pass hides nothing, and the switching doubles its cost.
            self.defers_buckets = self.comm.transport.processor_bound and engine.oversubscribed
        return self.comm

    def serve_from_join(self, known: Registry, size: int) -> None:
        """Takes the place of `bind` for a reducer that only shadows the others' buckets."""
        self.registry = known
        self._use_size(size)

    def _use_size(self, size: int) -> None:
        self.reduction = ops.reduction(self.op, size, 1 / self.predivide, self.predivide)

    def _claim_name(self) -> None:
        if not self.name or self._is_renamed_on_init:
            # A new rank knows nothing of what the others made before it came. So reducers that
            # are made during elastic training have names of their own, and count anew each time.
            self.name, self._is_renamed_on_init = "", self.registry.in_elastic_run
        stem = f"gradients.{self._label}" + ("~" if self._is_renamed_on_init else "")
        self.name = self.registry.register(self, self.process_set.process_set_id, stem, self.name)

    def sample_weights(self) -> None:
        """Let the check of the replicas look at the weights, if that is due at this step."""
        check = self.replica_check
        if self.steps >= check.next_step:
            check.take(self.steps, len(self.specs), skip=self.registry.broadcast_to_come)

    def start(self, comm: Communicator, bucket: Bucket[Any], wake: bool = True) -> None:
        if bucket.layout.is_first:
            self.sample_weights()
            if self.replica_check.has_samples:
                bucket.annotate(samples=self.replica_check.outgoing())
        if self.finite_check:
            bucket.annotate(faults=find_faults(bucket.buffers, self.hook.wire_dtype))
        comm.submit(bucket, f"{self.name}.{bucket.layout.name}", wake=wake)

    def raise_if_diverged(self) -> None:
        """Call after the buckets, since a rank in `join()` serves them without judging."""
        if self.replica_check.failure:
            raise MismatchError(self.replica_check.take_failure())

    def commit(self) -> None:
        """The optimizer has stepped on the results."""
        self.raise_if_diverged()
        self.steps += 1
        if self.hook.keeps_state:
            self.hook.commit()
        comm = self.comm
        if self._observer:
            self._observer.stepped(self.name)
        if comm is not None and comm.rank == 0 and comm.settings.autotune:
            if self.autotuner is None:
                total = sum(self.specs[index].nbytes for index in self.learned or self._order)
                self.autotuner = Autotuner(comm.settings.autotune, self.bucket_bytes, total)
            self.autotuner.stepped(self.bucket_bytes)


class GradientStore(Protocol[B]):
    """Where an adapter keeps an optimizer's gradients."""

    def take(self, layout: BucketLayout, void: bool) -> B:
        """The local gradients of a bucket that is about to start, or none if it is `void`."""

    def take_back(self, bucket: Bucket[B]) -> None:
        """The bucket was abandoned, so its gradients are local and must be sent again."""

    def install(self, bucket: Bucket[B]) -> None:
        """The bucket's result holds."""

    def status(self, void: bool) -> tuple[Sequence[int], Any]:
        """The `order` and the `report` of this rank's `RoundStatus`, once all is taken."""


class RoundOutcome(NamedTuple):
    void: bool
    reports: ByRank[Any]


class ReductionRound(Generic[B]):
    """The round that is under way. One thread at a time uses it, which its store must see to."""

    def __init__(self, reducer: GradientReducer, store: GradientStore[B]) -> None:
        self.open: dict[int, Bucket[B]] = {}
        """The buckets that have been started and not yet awaited, by number."""
        self.void = False
        """Whether this rank has taken back its part."""
        self._reducer, self._store = reducer, store
        self._finished: set[int] = set()
        self._statuses: ByRank[RoundStatus] = _NOBODY

    @property
    def is_under_way(self) -> bool:
        return bool(self.open or self._finished)

    def can_start(self, number: int) -> bool:
        return not (self.void or number in self.open or number in self._finished)

    def start_early(self, comm: Communicator, number: int) -> None:
        """Start a full bucket, other than the last, in the middle of the backward pass."""
        layout = self._reducer.buckets[number]
        bucket = Bucket(self._reducer, layout, self._store.take(layout, False))
        bucket.annotate(progress=RUNNING)
        self._reducer.start(comm, bucket)
        self.open[number] = bucket

    def start_rest(self, comm: Communicator, remark: str | None = None) -> None:
        """The backward pass has ended. `remark` explains, should the ranks' step counts differ."""
        reducer, buckets = self._reducer, {}
        for number, layout in enumerate(reducer.buckets):
            if number not in self.open and number not in self._finished:
                buffers = self._store.take(layout, self.void)
                status = self._status() if layout.is_last else None
                buckets[number] = Bucket(reducer, layout, buffers, status)
        # An early bucket that has not left yet can now do without a copy of its gradients.
        for bucket in (*self.open.values(), *(buckets.values() if self.void or remark else ())):
            bucket.annotate(progress=FAILED if self.void else ENDED, remark=remark)
        for number, bucket in buckets.items():
            if self.void:
                bucket.abandon()
            reducer.start(comm, bucket, wake=self.void)
            self.open[number] = bucket

    def _status(self) -> tuple[Any, ...]:
        autotuner, (order, report) = self._reducer.autotuner, self._store.status(self.void)
        return tuple(RoundStatus(self.void, order, autotuner.choice if autotuner else None, report))

    def fail(self, comm: Communicator) -> None:
        """The backward pass has raised. Make the round void, if any of it has left. No wait."""
        if self.open and not self.void and len(self.open) < len(self._reducer.buckets):
            self.void = True
            for bucket in self.open.values():
                self.take_back(bucket)
            self.start_rest(comm)

    def take_back(self, bucket: Bucket[B]) -> None:
        if not bucket.abandoned:
            bucket.abandon()
            self._store.take_back(bucket)

    def finish(
        self, comm: Communicator, cancellable: Sequence[Request] = (), patient: bool = True
    ) -> RoundOutcome | None:
        """Await the open buckets and install their results. None if some were cancelled.

        After an error the rest is cancelled, since ranks with different models may not even agree
        on the number of buckets. If `patient`, that waits until all ranks are blocked.
        """
        error = None
        for bucket in self.open.values():
            if error and not patient:
                comm.cancel(bucket)
            if not bucket.done:
                comm.block(bucket, list(self.open.values()) if error else cancellable)
            error = error or bucket.error
        self._install()
        if error is not None:
            self.forget()
            raise error
        if len(self._finished) < len(self._reducer.buckets):
            return None
        statuses = self._statuses
        void = self.void or any(status.void for status in statuses.distinct)
        self.forget()
        if not void:
            self._reducer.follow(statuses.distinct)
            if check := self._reducer.finite_check:
                order = (s.name for layout in self._reducer.buckets for s in layout.specs)
                check.end_round(self._reducer.steps + 1, order, statuses, comm.global_rank)
        return RoundOutcome(void, statuses.map(lambda status: status.report))

    def _install(self) -> None:
        buckets, self.open = self.open, {}
        ran = {n: each for n, each in buckets.items() if not each.cancelled and not each.error}
        for bucket in ran.values():
            if bucket.layout.is_last:
                self._statuses = bucket.sent.map(lambda each: RoundStatus(*each.status))
        # Only the last bucket shows whose pass has succeeded. A rank that is missing from it has
        # called join() after its pass raised.
        is_void = any(status.void for status in self._statuses.distinct)
        succeeded = 0 if is_void else self._statuses.mask
        for number, bucket in buckets.items():
            if number not in ran or bucket.skipped:
                self.take_back(bucket)
            elif bucket.provisional and bucket.sent.mask & ~succeeded:
                self.take_back(bucket)
                self._reducer.hook.undo(bucket.layout.specs[at].name for at in bucket.positions)
                self.void = True
            else:
                self._store.install(bucket)
        self._finished.update(ran)

    def cancel(self) -> None:
        """Give the round up, and return once no bucket is running any more."""
        for bucket in self.open.values():
            bucket.comm.cancel(bucket)
        for bucket in self.open.values():
            with suppress(HorovodInternalError):
                bucket.comm.wait(bucket)
        self.forget()

    def forget(self) -> None:
        """Drop the round, whose requests are all done."""
        self.open, self._finished, self._statuses, self.void = {}, set(), _NOBODY, False
