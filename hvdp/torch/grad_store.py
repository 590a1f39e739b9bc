"""PyTorch's `GradientStore`: takes `.grad` tensors to the reducer, and puts the results back.

On the host, gradients are reduced where they lie whenever that is safe, and otherwise in a staged
copy. On a GPU they are always copied into the bucket's flat buffer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import eq, is_
from typing import Any

import torch
from torch import Tensor

from hvdp.adapter import (
    GPU,
    Communicator,
    DeviceArray,
    DType,
    Reduction,
    Request,
    Sum,
    Transport,
    dtype_name,
    view_at,
)
from hvdp.errors import MismatchError
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.reducer import (
    Bucket,
    BucketBuffers,
    BucketLayout,
    GradientReducer,
    ReductionRound,
    RoundOutcome,
)
from hvdp.gradients.window import (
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
from hvdp.log import notice
from hvdp.torch import compat, device, operations
from hvdp.torch.counts import ItemCount
from hvdp.torch.device import TorchDevice, copy_all, gpu_for
from hvdp.torch.flat_buffer import FlatBuffer, Segment, device_addresses, like_parameter, packed_as
from hvdp.torch.ledger import Ledger, grad_of, is_marked, lies_as, require_readable, unmark
from hvdp.torch.tensors import Located, address, locate, numpy_dtype, to_array, to_tensor


def spec_of(param: Tensor, name: str) -> TensorSpec:
    """Autograd lays a gradient out like its parameter, channels_last included."""
    axes = None
    if param.layout is torch.strided and not param.is_contiguous():
        axes = tuple(sorted(range(param.ndim), key=lambda axis: -param.stride()[axis]))
    shape = tuple(param.size() if axes is None else map(param.size, axes))
    dtype = (getattr(param, "grad_dtype", None) if param.requires_grad else None) or param.dtype
    place = GPU if param.device.type == device.GPU_TYPE else "cpu"
    return TensorSpec(dtype_name(numpy_dtype(dtype)), shape, name, axes, place)


class TensorBuffers(BucketBuffers):
    """The `BucketBuffers` of `.grad` tensors."""

    device: TorchDevice | None = None
    gradients: Sequence[Tensor | None] = ()
    plain: Located | None = None
    """Where the gradients lie, if all are dense, contiguous and on the host."""

    def __init__(
        self,
        layout: BucketLayout,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        used: int,
    ) -> None:
        self.params, self.gradients, self.used = params, grads, used
        self.sparse: dict[int, Sparse] = {}
        self.staged: dict[int, Tensor] = {}
        """By position, the copies that hold a result in place of the gradient that was sent."""
        self._layout = layout
        self._factors: dict[int, float] = {}

    def _examine(self, at: int, grad: Tensor) -> int:
        """Refuses what cannot be read, and notes what is sparse. Returns the address, or 0."""
        start = require_readable(grad, self._layout.specs[at])
        if grad.is_sparse:
            indices, values = compat.sparse_indices(grad).T, compat.sparse_values(grad)
            self.sparse[at] = Sparse(to_array(indices), to_array(values))
        return start

    def _share_out_sums(self, size: int) -> None:
        """With op=Sum, a sum that all ranks hold must count once, if another rank adds to it."""
        for at, grad in enumerate(self.gradients):
            if not self.used >> at & 1 and is_marked(grad):
                if at in self.sparse:
                    self.sparse[at] = self.sparse[at]._replace(values=self.sparse[at].values / size)
                else:
                    self._factors[at] = 1 / size

    def results(self, positions: Sequence[int], outs: Sequence[Any]) -> list[Any]:
        """True stands for a dense result, which `reduced` finds."""
        is_whole = len(positions) == len(self.params)
        results: list[Any] = [is_whole or None] * len(self.params)
        for at in () if is_whole else positions:
            results[at] = True
        return results

    def unpack(self, written: dict[int, Tensor]) -> None:
        """Leave each dense result in the gradient that was sent, or else in `staged`."""

    def release(self) -> None:
        """The store has done with the gradients."""

    def reduced(self, bucket: Bucket[TensorBuffers], at: int, written: dict[int, Tensor]) -> Tensor:
        """The reduced gradient at a position; the tensor that was sent, if it can hold that.

        `written` has the results that were copied back so far, by address.
        """
        param, sent, result = self.params[at], self.gradients[at], bucket.result[at]
        if isinstance(result, Sparse):
            # Copies, since autograd resizes a sparse gradient, which NumPy's memory forbids.
            indices, values = (to_tensor(array).to(param.device, copy=True) for array in result)
            return torch.sparse_coo_tensor(indices.T, values, param.shape, check_invariants=False)
        if sent is not None and at not in self.staged:
            return sent
        if sent is not None and not sent.is_sparse and not _repeats_elements(sent):
            # Two gradients that share memory on this rank alone have different results.
            first = written.setdefault(sent.data_ptr(), self.staged[at])
            if first is self.staged[at] or torch.equal(first, self.staged[at]):
                sent.data.copy_(self.staged[at])
                return sent
        staged = self.staged[at].to(param.device)
        return staged.to_sparse(bucket.sparse_dims[at]) if at in bucket.sparse_dims else staged


class HostTensorBuffers(TensorBuffers):
    """For a bucket that is reduced on the host."""

    def __init__(
        self,
        layout: BucketLayout,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        used: int,
        summed_over: int,
        storages_in_use: set[int],
        guarded: bool,
    ) -> None:
        """`guarded` means that other tensors on a gradient's memory must not see it change yet.

        `summed_over` is the number of ranks with op=Sum, and otherwise 0. `storages_in_use` has
        the ids of those of the round's earlier buckets, and gains these.
        """
        super().__init__(layout, params, grads, used)
        self._guarded = guarded
        self._is_restored = False
        self._kept: Any = None
        self._to_stage: set[int] = set()
        """The positions whose gradients are missing, or cannot be reduced where they lie."""
        self.plain = locate(grads, layout.sizes) if layout.is_plain else None
        self._located = self.plain or self._locate_each()
        self._find_aliases(storages_in_use)
        if summed_over:
            self._share_out_sums(summed_over)

    def _locate_each(self) -> Located:
        storages: list[Any] = [None] * len(self.gradients)
        addresses = [0] * len(storages)
        for at, (grad, spec) in enumerate(zip(self.gradients, self._layout.specs, strict=True)):
            start = 0 if grad is None else self._examine(at, grad)
            if grad is None or grad.is_sparse or not (grad.is_cpu and lies_as(grad, spec)):
                self._to_stage.add(at)
            else:
                addresses[at], storages[at] = start, grad.untyped_storage()
        return Located(addresses, storages)

    def _find_aliases(self, seen: set[int]) -> None:
        """Memory that two gradients share would be reduced twice."""
        storages = self._located.storages
        ids = set(map(id, storages))
        if len(ids) < len(storages) or not seen.isdisjoint(ids):
            keys = list(map(id, storages))
            counts = Counter([*keys, *seen])
            self._to_stage.update(at for at, key in enumerate(keys) if counts[key] > 1)
        seen |= ids - {id(None)}

    def _needs_copy(self, at: int) -> bool:
        if at in self._to_stage or not self._guarded:
            return at in self._to_stage
        # Autograd may have kept a view of a tensor that it is still using.
        storage = compat.storage_identity(self._located.storages[at])
        return bool(compat.storage_use_count(storage) > compat.SOLE_USE_COUNT)

    def prepare(self, positions: Sequence[int], keep: bool) -> None:
        """Give each position memory that may be overwritten."""
        for at in positions if self._to_stage or self._guarded or self._is_restored else ():
            grad = None if self._is_restored or at in self.sparse else self.gradients[at]
            if grad is None:
                self._stage(at).zero_()
            elif self._needs_copy(at):
                self._stage(at).copy_(grad.detach())
        if keep and (grads := [self.gradients[at] for at in positions if at not in self.staged]):
            # The copies serve again in the next step, since fresh pages cost more than copying.
            key, copies = self._layout.cache.get("kept", (None, ()))
            if key != (where := [at for at in positions if at not in self.staged]):
                copies = [torch.empty_like(grad) for grad in grads if grad is not None]
                self._layout.cache["kept"] = where, copies
            with torch.no_grad():
                compat.foreach.copy_(copies, grads)
            self._kept = (grads, copies)

    def _stage(self, at: int) -> Tensor:
        spec = self._layout.specs[at]
        laid = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
        self._located.addresses[at] = address(laid)
        self._located.storages[at] = laid.untyped_storage()
        self.staged[at] = like_parameter(laid, spec)
        return self.staged[at]

    def allreduce(
        self, transport: Transport, positions: Sequence[int], reduction: Reduction
    ) -> bool:
        specs, cache = self._layout.specs, self._layout.cache
        transport.allreduce_at(specs, positions, self._located, reduction, cache)
        return True

    def flat_arrays(self) -> list[DeviceArray]:
        return []

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        arrays, (addresses, storages) = [], self._located
        for at in positions:
            spec = self._layout.specs[at]
            arrays.append(view_at(addresses[at], storages[at], spec.numpy_dtype, spec.size))
            if at in self._factors:
                arrays[-1] *= self._factors[at]
        return arrays, arrays

    def restore(self) -> None:
        for grad, kept in zip(*self._kept or (), strict=True):
            grad.data.copy_(kept)
        self._is_restored, self._kept = True, None


class DeviceTensorBuffers(TensorBuffers):
    """For a bucket of which some gradients are on a GPU. They stay as they are until `unpack`."""

    device: TorchDevice

    def __init__(
        self,
        layout: BucketLayout,
        params: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        used: int,
        summed_over: int,
        gpu: TorchDevice,
        wire: DType | None,
    ) -> None:
        super().__init__(layout, params, grads, used)
        self.device = gpu
        self._addresses = device_addresses(grads)
        dense = list(grads)
        for at, grad in enumerate(() if self._addresses else grads):
            if grad is not None:
                self._examine(at, grad)
                dense[at] = None if grad.is_sparse else grad
        if summed_over:
            self._share_out_sums(summed_over)
        for at, factor in self._factors.items():
            dense[at] = torch.mul(dense[at], factor)  # type: ignore[arg-type]
        self._packed = self._sent = FlatBuffer.packed(gpu, layout, dense, wire)

    def prepare(self, positions: Sequence[int], keep: bool) -> None:
        self._sent = self._packed.rearranged(self._layout, list(positions))

    def allreduce(self, transport: Transport, positions: Sequence[int], _: Reduction) -> bool:
        return False

    def flat_arrays(self) -> list[DeviceArray]:
        return self._sent.arrays

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        return self._sent.each(), self._sent.each()

    def restore(self) -> None:
        """Nothing has touched the gradients."""

    def unpack(self, written: dict[int, Tensor]) -> None:
        grads, addresses = self.gradients, self._addresses
        places: dict[int, Any] = dict(zip(addresses, grads, strict=False))
        segments = self._sent.segments
        sent: list[list[Any]] = [list(map(grads.__getitem__, s.positions)) for s in segments]
        is_usual = (
            len(places) == len(grads) == len(self._sent.positions)
            and written.keys().isdisjoint(places)
            and list(map(Tensor.data_ptr, places.values())) == addresses
            and all(map(_are_dense, sent, segments))
        )
        if is_usual:
            written.update(places)
        for outs, segment in zip(sent, segments, strict=True):
            for index, at in enumerate(() if is_usual else segment.positions):
                outs[index] = self._place_for(at, segment.views[index], written)
            with torch.inference_mode():
                copy_all(outs, segment.views)
        self._packed.put_back(self._layout)

    def _place_for(self, at: int, result: Tensor, written: dict[int, Tensor]) -> Tensor:
        grad, spec = self.gradients[at], self._layout.specs[at]
        if (
            grad is not None
            and require_readable(grad, spec)
            and grad.device == result.device
            and lies_as(grad, spec)
            and grad.data_ptr() not in written
        ):
            written[grad.data_ptr()] = grad
            return grad.data  # which leaves alone the version that a second derivative checks
        self.staged[at] = torch.empty_like(result, dtype=getattr(torch, spec.dtype))
        return self.staged[at]

    def release(self) -> None:
        """The request lives until the GPU has run it, and `zero_grad()` must free memory sooner."""
        self.gradients, self.staged = (), {}


def _are_dense(grads: Sequence[Tensor], segment: Segment) -> bool:
    """Whether one launch can write them: none is a lazy conjugate, or repeats an element."""
    if segment.dtype.kind == "c" and any(map(Tensor.is_conj, grads)):
        return False
    return all(map(Tensor.is_contiguous, grads)) or all(
        map(eq, map(Tensor.stride, grads), map(Tensor.stride, segment.views))
    )


def _repeats_elements(tensor: Tensor) -> bool:
    """Whether several of its elements lie in one place, as after `expand` or `unfold`."""
    reach = 1
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += stride * (count - 1)
    return False


class ParameterStore:
    """The gradients of some parameters, from one step to the next.

    One thread at a time uses it: the user's, or one of autograd's under the lock of `GradHooks`.
    """

    def __init__(self, reducer: GradientReducer, replay_hooks: Callable[[int], None]) -> None:
        """`replay_hooks(index)` runs the user's hooks again, on this rank's own gradient."""
        self.reducer = reducer
        self.round = ReductionRound(reducer, self)
        self.params: list[Tensor] = []
        self.local: dict[int, bool] = {}
        """The gradients with a part that no other rank has, in order of arrival. If the user
        removes one, it is skipped; but where the value is True, zeros are sent in its place."""
        self.took_part = False
        """Whether a round has ended since gradients were last stepped on, cleared or changed."""
        self.ledger = Ledger(reducer, self.params)
        self.window = Window(reducer)
        self.counts: ItemCount | None = None
        """Made once the user gives a count."""
        self._replay_hooks = replay_hooks
        self._report = Report()
        self._sent: set[int] = set()
        """What this rank's backward passes have sent since the last step."""
        self._failed = self._vanished = self._warned = False
        self._arrivals: list[int] = []
        self._detached: set[int] = set()
        """The parameters whose `.grad` was set to None here, because it is in flight."""
        self._in_round: set[int] = set()
        """The gradients that the present round has reduced."""
        self._storages_in_use: set[int] = set()
        self._written: dict[int, Tensor] = {}

    @property
    def must_continue(self) -> bool:
        return self.round.is_under_way or self.window.wants_more

    def serve(self, params: Iterable[Tensor]) -> None:
        """What was known by index no longer holds. `collect` finds the local gradients again."""
        self.params[:] = params
        self.local.clear()
        self._sent.clear()
        self.ledger = Ledger(self.reducer, self.params)
        self.took_part = False

    def add_count(self, count: float) -> None:
        self.counts = self.counts or ItemCount(self.reducer, self.params)
        self.counts.add(count)

    def send_again(self, indices: Sequence[int]) -> None:
        """These reduced gradients have been turned back into this rank's terms."""
        if indices:
            self.arrived(indices)
            self.ledger.unreduce(indices)

    def arrived(self, indices: Iterable[int]) -> None:
        """Autograd has accumulated these gradients."""
        self.local.update(dict.fromkeys(indices, False))

    def drop_cleared(self) -> bool:
        """Forget local gradients that the user has set to None, and return whether there were."""
        cleared = [index for index in self.local if self.params[index].grad is None]
        for index in cleared:
            del self.local[index]
        return bool(cleared)

    def pass_ended(self, sent_early: set[int], hooked: int | None) -> Report:
        touched = sent_early.union(self.local)
        repeating = not self._sent.isdisjoint(touched)
        self._sent |= touched
        full = len(self._sent) == len(self.params) or all(
            index in self._sent or not p.requires_grad for index, p in enumerate(self.params)
        )
        return Report(full=full, repeating=repeating, hooked=hooked)

    def forget(self) -> None:
        """Drop the present round, whose requests are all done."""
        self.round.forget()
        self._detached.clear()
        self._end_round()
        self.window = Window(self.reducer)

    def _end_round(self) -> None:
        self._arrivals, self._in_round, self._storages_in_use = [], set(), set()

    def start_rest(self, comm: Communicator, report: Report, remark: str | None = None) -> None:
        self._report, local = report, dict(self.local)
        try:
            self.round.start_rest(comm, remark)
        except ValueError:  # a gradient was refused, and none of these buckets has left
            self.local.update(local)
            raise

    def take(self, layout: BucketLayout, void: bool, alone: bool = False) -> TensorBuffers:
        comm = self.reducer.comm
        assert comm is not None
        params = list(map(self.params.__getitem__, layout.indices))
        grads = [None] * len(params) if void else list(map(grad_of, params))
        used = 0 if void else self._take_local(layout.indices, grads)
        parts = (layout, params, grads, used, comm.size if self.ledger.summing else 0)
        if not layout.on_gpu:
            # In the pool, an earlier bucket may still be reading memory that it shares with this.
            side_by_side = comm.transport.wants_pool and not layout.is_first
            guarded = alone or not layout.is_last or not self.ledger.repeatable or side_by_side
            return HostTensorBuffers(*parts, self._storages_in_use, guarded)
        gpu = comm.gpu.device or gpu_for(comm.gpu, params)
        if not isinstance(gpu, TorchDevice):
            raise ValueError(
                "Another framework has sent GPU tensors since init(), and only one can. "
                "Call shutdown() and init() in between."
            )
        return DeviceTensorBuffers(*parts, gpu, packed_as(self.reducer))

    def _take_local(self, indices: Sequence[int], grads: Sequence[Tensor | None]) -> int:
        """A bit for each of these gradients that has a local part."""
        if len(self.reducer.learned) < len(self.params):
            self._arrivals += self.local
        marks = list(map(self.local.pop, indices, [None] * len(indices)))
        if None not in marks and type(None) not in map(type, grads):
            return (1 << len(indices)) - 1
        mask = 0
        for at, (forced, grad) in enumerate(zip(marks, grads, strict=True)):
            if forced or (forced is False and grad is not None):
                mask |= 1 << at
            elif forced is False:
                self._vanished = True
        return mask

    def status(self, void: bool) -> tuple[Sequence[int], tuple[Any, ...]]:
        if void:
            return (), tuple(Report(failed=self._failed))
        ledger, order = self.ledger, tuple(dict.fromkeys(self._arrivals))
        report = self._report._replace(
            leftovers=bool(self.local),
            failed=self._failed,
            edited_early=ledger.edited_early,
            vanished=self._vanished and not self._report.closing,
            factor=None if ledger.factor == 1 else ledger.factor,
            edits=dict(ledger.edits) or None,
            stale=dict(ledger.stale) or None,
        )
        is_news = any(index not in self.reducer.learned for index in order)
        return order if is_news else (), tuple(report)

    def reduce_alone(self, comm: Communicator, index: int) -> bool:
        """Reduce one gradient now. False if the other ranks are all waiting for something else."""
        layout = self.reducer.lay_out(f"parameter{index}", [index])
        bucket = Bucket(self.reducer, layout, self.take(layout, void=False, alone=True))
        self.reducer.start(comm, bucket, wake=False)
        comm.block(bucket, [bucket], yields_first=True)
        if bucket.cancelled or bucket.error is not None:
            self.round.take_back(bucket)
        else:
            self.install(bucket)
            self._in_round.discard(index)
            self._written.clear()
        if bucket.error is not None:
            raise bucket.error
        return not bucket.cancelled

    def before_accumulating(self, index: int, number: int, size: int) -> None:
        """Autograd may be about to add a local part to this gradient, of bucket `number`."""
        param, bucket = self.params[index], self.round.open.get(number)
        grad = param.grad
        in_flight = (
            bucket and not bucket.abandoned and any(s is grad for s in bucket.buffers.gradients)
        )
        if (
            grad is None
            or not (in_flight or self.ledger.summing)
            or not compat.will_accumulate(param)
        ):
            return
        if in_flight:
            self._detached.add(index)
            param.grad = None
            return
        self.ledger.examine_leftover(index, grad, WHOLE if is_marked(grad) else SHARE)
        if is_marked(grad):
            # All ranks hold this sum, and it must count once in the next.
            with torch.no_grad():
                grad.div_(size)
            unmark(grad)

    def fail(self, comm: Communicator) -> None:
        """The backward pass has raised. Leave `.grad` as one process would, without waiting."""
        self._failed = True
        self.round.fail(comm)

    def void_if_overtaken(self, comm: Communicator) -> None:
        """Have the round repeated if a nested pass has added to a gradient that a GPU has copied.

        The result would overwrite that part. This is rare, and guards would cost in every step.
        """
        added_to = self.local.keys() - self._detached
        layouts = [bucket.layout for bucket in self.round.open.values()]
        if any(each.on_gpu and not added_to.isdisjoint(each.indices) for each in layouts):
            self.round.fail(comm)

    def finish(self, comm: Communicator, cancellable: Sequence[Request] = ()) -> bool:
        """Await the open buckets and act on what the ranks report. False if some were cancelled."""
        try:
            outcome = self.round.finish(comm, cancellable)
        except Exception:
            if not self.round.is_under_way:  # as opposed to an error from a signal handler
                self.forget()
            raise
        finally:
            self._storages_in_use.clear()
            self._written.clear()
        if outcome is not None:
            self._conclude(comm, outcome)
        return outcome is not None

    def _conclude(self, comm: Communicator, outcome: RoundOutcome) -> None:
        reports = outcome.reports.map(Report._make)
        reduced, edits = self._in_round, self.ledger.edits
        self._end_round()
        try:
            findings = self.window.conclude(reports, reduced, outcome.void)
            self.reducer.raise_if_diverged()
        except MismatchError:
            self._drop_gradients()
            raise
        if findings is None:
            return
        self.took_part, self._vanished = True, False
        self.ledger.reported()
        if self.ledger.stale or findings.equal:
            self.ledger.judged(reduced.union(findings.equal, findings.unequal), findings.equal)
        if self.counts and self.reducer.count is not None:
            # What has to be sent again may be a sum, so all the rest must be one too.
            if self.window.wants_more or not self.counts.is_consistent:
                self.send_again(self.counts.undivide())
            else:
                self.counts.settle()
        self._act_on(findings, edits, comm)

    def _act_on(self, findings: Findings, edits: dict[int, Edit], comm: Communicator) -> None:
        for index in findings.unequal:
            kind = edits[index][0] if index in edits else None
            name = self.reducer.specs[index].name
            if kind in (REPLACED, HOOKED):
                self.reducer.hook.forget([name])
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
                self.local[index] = True
        if findings.adopted:
            self._adopt(findings.adopted, comm)

    def _adopt(self, indices: Iterable[int], comm: Communicator) -> None:
        """Give the ranks that were already in `step()` the gradients as the user left them."""
        root = min(self.window.reports.keys() - self.window.blind)
        edits, is_root = self.window.reports[root].edits or {}, comm.global_rank == root
        kept = [index for index in indices if index in edits and edits[index][0] != CLEARED]
        grads = [self.params[index].grad for index in kept]
        # A sum with zeros, since ranks in `join()` serve no broadcast.
        dense = [grad.detach().to_dense() for grad in grads if grad is not None]
        terms = dense if is_root else list(map(torch.zeros_like, dense))
        if terms:
            operation = operations.allreduce(terms, Sum, 1.0, 1.0, self.reducer.process_set)
            terms = list(operation.run(self.reducer.name, "changed"))
        if comm.global_rank in self.window.blind:
            for index in indices:
                self.params[index].grad = None
            for index, grad, new in zip(kept, grads, terms, strict=True):
                assert grad is not None
                new = new.to_sparse(grad.sparse_dim()) if grad.is_sparse else new
                self.params[index].grad = new
                self.ledger.mark_reduced(index, new)

    def _drop_gradients(self) -> None:
        """After an error that every rank has, let them all start the next step from nothing."""
        for param in self.params:
            param.grad = None
        self.local.clear()
        self.reducer.hook.discard()
        self.reducer.replica_check.take_failure()  # another error has named the cause
        self.restart()

    def take_back(self, bucket: Bucket[TensorBuffers]) -> None:
        buffers = bucket.buffers
        for at, index in enumerate(bucket.layout.indices):
            if buffers.used >> at & 1:
                self.local.setdefault(index, False)
            if index in self._detached:
                self._add_late_part(index, buffers.gradients[at])
        buffers.release()

    def install(self, bucket: Bucket[TensorBuffers]) -> None:
        if bucket.stream is not None:
            bucket.stream.wait(bucket.buffers.flat_arrays())
        bucket.buffers.unpack(self._written)
        self._install(bucket)
        bucket.buffers.release()

    def _install(self, bucket: Bucket[TensorBuffers]) -> None:
        """Put the results into `.grad`.

        | Since the bucket left, `.grad` was     | It becomes            | Its state |
        | left alone                             | the result            | reduced   |
        | detached or None, and has a new part   | result plus new part  | local     |
        | cleared or replaced by the user        | what the user made it | local     |
        """
        buffers, indices, local = bucket.buffers, bucket.layout.indices, self.local
        in_place = not (buffers.staged or bucket.sparse_dims)
        if self.counts and bucket.total:
            results = zip(indices, bucket.result, strict=True)
            whole = (i for i, each in results if each is not None and i not in local)
            self.counts.divided((i for i in whole if i not in self._detached), bucket.total)
        undisturbed = bucket.layout.is_last  # which is awaited as soon as it starts
        usual = in_place and len(bucket.positions) == len(indices) and self.ledger.repeatable
        holds = map(is_, map(grad_of, buffers.params), buffers.gradients)
        if usual and not local and (undisturbed or all(holds)):
            self.ledger.all_reduced(indices, buffers.gradients, buffers.plain)
            self._in_round.update(indices)
            return
        for at, result in enumerate(bucket.result):
            index, param, sent = indices[at], buffers.params[at], buffers.gradients[at]
            if result is None:
                if index in self._detached:
                    self._add_late_part(index, sent)
                continue
            self._in_round.add(index)
            reduced: Any = sent if in_place else buffers.reduced(bucket, at, self._written)
            if param.grad is sent and index not in local:
                if reduced is not sent:
                    param.grad = reduced
                self.ledger.mark_reduced(index, reduced)
            elif index in self._detached or sent is None:
                share = reduced / bucket.comm.size if self.ledger.summing else reduced
                share = share * (bucket.total / bucket.comm.size) if bucket.total else share
                self._add_late_part(index, share)
            else:
                local[index] = self._vanished = True

    def _add_late_part(self, index: int, earlier: Any) -> None:
        self._detached.discard(index)
        param = self.params[index]
        late = param.grad
        if late is not None:
            earlier = late + earlier if earlier.is_sparse else earlier + late
        param.grad = earlier
        self.local[index] = False

    def watch(self) -> None:
        """The user's code runs next."""
        self.watch_gradients()
        if self.counts:
            self.counts.watch()

    def watch_gradients(self) -> None:
        self.ledger.watch(exact=self.window.is_irregular or self._failed)

    def examine(self, exact: bool = False, unseen: Sequence[int] = ()) -> None:
        """Look for changes that the user has made to reduced gradients."""
        exact = exact or self.window.is_irregular or self._failed
        if self.ledger.examine(self.local, exact, unseen):
            self.took_part = False

    def examine_after_failure(self, sent_early: set[int]) -> None:
        """A GPU's thread may let go of a failed pass only after the script has cleared up."""
        if self.ledger.examine_after_failure(sent_early.union(self.local)):
            self.took_part = False

    def collect(self) -> None:
        """Find what must be sent or compared before a step, although no hook saw it."""
        self.examine()
        found = self.ledger.find_unreduced(self.local, after_pass=bool(self._sent or self.local))
        self.local.update(dict.fromkeys(found, False))
        self.took_part &= not (self.ledger.stale or self.ledger.edits)

    def clearing(self) -> None:
        """`optimizer.zero_grad()` is about to run."""
        if self.ledger.reduced or self.took_part:
            self.reducer.hook.discard()
        for bucket in self.round.open.values():
            # Left by an error in another optimizer's round; clearing them in place would race.
            for param in () if bucket.abandoned else bucket.buffers.params:
                param.grad = None
        self._detached.clear()
        self.ledger.clearing()
        if self.counts:
            self.counts.clearing()
        self.took_part = False

    def stepped(self) -> None:
        self.local.clear()
        self._forget_step()
        if self.counts:
            self.counts.stepped()

    def _forget_step(self) -> None:
        self._sent.clear()
        self.ledger.stepped()
        self.window = Window(self.reducer)
        self.took_part = self._failed = self._vanished = False

    def restart(self) -> None:
        """Forget all that the ranks were to compare, since they start counting anew."""
        self._forget_step()
        self.ledger.reported()
