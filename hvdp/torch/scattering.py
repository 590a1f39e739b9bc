"""`shard_gradients=True`: during the backward pass, each rank gets its share of the gradients.

`.grad` keeps the rank's own gradient, and the share lies elsewhere. So that no one takes the one
for the reduced gradient, it has another class, whose `__torch_function__` notices any use.

Before the shares are used, each rank says what it wants. Unless all want the same, and all shares
are up to date, the ranks *fall back*: they all-reduce as usual for the rest of that step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from operator import is_
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from hvdp.adapter import Array, Communicator, Device, Gather, Request, name_ranks
from hvdp.adapter.collectives import Allgather
from hvdp.errors import MismatchError
from hvdp.gradients.reducer import BucketLayout
from hvdp.gradients.scatter import Located, ScatterBucket, ScatterGradients, ShareLayout
from hvdp.log import notice
from hvdp.torch import compat, operations
from hvdp.torch.device_shares import DeviceScatterBucket, DeviceShareLayout
from hvdp.torch.flat_buffer import device_addresses
from hvdp.torch.grad_store import ParameterStore
from hvdp.torch.late_weights import READS_NO_VALUES, LateWeights, instances, set_class
from hvdp.torch.ledger import grad_of, is_marked, lies_as, require_readable, versions
from hvdp.torch.share_buckets import as_tensor
from hvdp.torch.tensors import address, locate

_WHOLE, _WHOLE_AFTER_STEP = "whole gradients", "the last step's gradients"
_FALLBACKS_BEFORE_REST = 3
_STEPS_OF_REST = 100

_ORIGIN = "_hvdp_scattered"
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_HARMLESS = READS_NO_VALUES | {Tensor.detach_, compat.can_set_data}
_CONVERSIONS = ("detach", "to", "cpu", "cuda", "float", "double", "half", "bfloat16")
_COPIES = {Tensor.data.__get__, *(getattr(Tensor, name) for name in _CONVERSIONS)}  # type: ignore[attr-defined]
_REMEDY = (
    "With shard_gradients=True a rank holds only its own gradients until all ranks ask for the "
    "reduced ones. Call optimizer.synchronize() on every rank after backward(), or read gradients "
    "on all ranks at the same point."
)


class _Origin(NamedTuple):
    scatter: GradientScatter
    """A weak proxy, since the garbage collector cannot see from a parameter to its gradient."""
    grad: Tensor | None
    """The gradient from which this tensor was made, unless it is one."""


def _guard(tensor: Tensor, origin: _Origin) -> None:
    vars(tensor)[_ORIGIN] = origin
    set_class(tensor, _local_gradient())


def _release(tensor: Tensor) -> None:
    del vars(tensor)[_ORIGIN]
    set_class(tensor, Tensor)


def _is_guarded(tensor: object) -> bool:
    return type(tensor) is _local_gradient()


def _source(tensor: Tensor) -> Tensor:
    grad = vars(tensor)[_ORIGIN].grad
    return tensor if grad is None else grad


def _use(_: type, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of a gradient that is still the rank's own."""
    kwargs = kwargs or {}
    guarded = list(instances(_local_gradient(), (args, kwargs)))
    scatter: GradientScatter = vars(guarded[0])[_ORIGIN].scatter
    # Clearing, and moving a model after its last step, must not need the other ranks.
    is_copied = func in _COPIES and scatter.has_stepped
    is_moved = func == _SET_DATA and len(guarded) == 2
    if func in _HARMLESS or is_copied or is_moved:
        with compat.without_subclasses():
            result = func(*args, **kwargs)
        if is_copied and not _is_guarded(result):
            _guard(result, _Origin(scatter, _source(guarded[0])))
        return result
    is_overwritten = func in (Tensor.copy_, _SET_DATA) and scatter.has_stepped
    if func in (Tensor.zero_, compat.foreach.zero_) or (is_overwritten and guarded[-1] is args[0]):
        for tensor in guarded:
            if _is_guarded(source := _source(tensor)) and _lie_together(tensor, source):
                _release(source)
    elif func is not compat.unscale or not scatter.unscale(*args):
        for tensor in guarded:
            if _is_guarded(tensor):
                vars(tensor)[_ORIGIN].scatter.fetch_whole(tensor)
    else:
        return None
    for tensor in guarded:
        if _is_guarded(tensor):
            _release(tensor)
    return func(*args, **kwargs)


def _lie_together(first: Tensor, second: Tensor) -> bool:
    with compat.without_subclasses():
        return first.data_ptr() == second.data_ptr()


@cache
def _local_gradient() -> type[Tensor]:
    """Made on first use, since keeping `torch.compile` out of it loads the compiler."""
    use: object = classmethod(torch.compiler.disable(_use))
    return type("LocalGradient", (Tensor,), {"__torch_function__": use})


class GradientScatter:
    """The scatter of one optimizer's gradients. The thread that uses its store owns it.

    While it `is_open`, which is the same on all ranks, the first reducing pass of a step scatters.
    """

    def __init__(
        self,
        store: ParameterStore,
        weights: LateWeights,
        reduce_whole: Callable[[], None],
        synchronize: Callable[[], None],
    ) -> None:
        """`reduce_whole` runs the round that the last pass would have run without this."""
        self.weights = weights
        self.has_stepped = False
        """Whether the guarded gradients are left from the last step."""
        self._store, self._reducer, self._reduce_whole = store, store.reducer, reduce_whole
        self._synchronize, self._origin = synchronize, _Origin(weakref.proxy(self), None)
        self._comm: Communicator | None = None
        self._buckets: Sequence[BucketLayout] = ()
        self._layouts: Sequence[ShareLayout | DeviceShareLayout] = ()
        self._requests: list[ScatterGradients] = []
        self._queued: dict[int, ScatterBucket | DeviceScatterBucket] = {}
        self._can_stream = self._streams = True
        """Whether one negotiation serves a whole pass: as this rank has seen, and as all agree.
        That ends once a pass has left a gradient out, or has waited for another collective."""
        self._sent: dict[int, tuple[list[Tensor | None], list[int]]] = {}
        """For each bucket, the gradients that it reads and their versions."""
        self._guarded: list[Tensor | None] = []
        """Each parameter's gradient when the last reducing pass ended."""
        self._suspended: list[Tensor] = []
        self._has_tried = self._is_scattering = self._is_current = False
        self._leftover_factor: float | Tensor | None = None
        self._fallbacks = self._rest_until = self._generation = 0

    @property
    def is_open(self) -> bool:
        return self._comm is not None and self._comm is self._reducer.comm

    def open(self, comm: Communicator, layouts: Sequence[ShareLayout | DeviceShareLayout]) -> None:
        """All ranks call at the end of a step, with a layout for each of the reducer's buckets."""
        if self._generation != self._reducer.generation:  # a rank that is new has learned nothing
            self._generation, self._fallbacks, self._rest_until = self._reducer.generation, 0, 0
            self._can_stream = self._streams = True
        if self._fallbacks >= _FALLBACKS_BEFORE_REST and self._comm is None:
            if not self._rest_until and comm.rank == 0:
                notice(
                    "shard_gradients=True sends half as much again as it could, because this loop "
                    "needs whole gradients in every step. Clip with optimizer.clip_grad_norm_(), "
                    "accumulate with backward_passes_per_step or no_sync(), and read .grad seldom."
                )
            self._fallbacks, self._rest_until = 0, self._reducer.steps + _STEPS_OF_REST
        # Only an ordinary round says whose gradients are not finite.
        if self._reducer.steps >= self._rest_until and not self._reducer.finite_check:
            self._comm, self._buckets, self._layouts = comm, self._reducer.buckets, layouts

    def begin_pass(self) -> None:
        """Autograd is about to add to the gradients, which makes any shares stale."""
        self._stop()
        self._is_current = False
        self._suspended += self._release_all()

    def _release_all(self) -> list[Tensor]:
        with compat.without_subclasses():
            grads = {id(grad): grad for grad in (*self._guarded, *map(grad_of, self._store.params))}
        released = [grad for grad in grads.values() if grad is not None and _is_guarded(grad)]
        for grad in released:
            _release(grad)
            if self._leftover_factor is not None:
                grad.data.mul_(self._leftover_factor)
        self._leftover_factor, self._guarded = None, []
        return released

    def take_pass(self, needs_whole: bool) -> bool:
        """A reducing pass begins. Returns whether it is left to this, rather than to a round."""
        store = self._store
        if not self.is_open or store.took_part or store.round.is_under_way:
            return False
        if needs_whole:
            # The pass's own round serves the ranks that fall back from elsewhere in their loops.
            if self._ask(_WHOLE, None, cancellable=True) is not None:
                self._close()
            return False
        is_planned = self._buckets is self._reducer.buckets
        self._is_scattering, self._has_tried = is_planned and not self._has_tried, True
        assert self._comm is not None
        has_pool = self._comm.transport.wants_pool and not self._buckets[0].on_gpu
        if self._is_scattering and self._streams and has_pool:
            with compat.without_subclasses():
                trained = [param.requires_grad for param in store.params]
            masks = [_mask(map(trained.__getitem__, each.indices)) for each in self._buckets]
            # Each of the pool's two threads takes every other bucket, to keep the link busy.
            for turn in range(min(2, len(masks))):
                numbers = range(turn, len(masks), 2)
                queued = {n: self._on_host(n, masks[n]) for n in numbers}
                self._submit(f"stream{turn}", queued, wake=True)
        return True

    def _on_host(self, number: int, used: int) -> ScatterBucket:
        layout = self._layouts[number]
        assert isinstance(layout, ShareLayout)
        return ScatterBucket(self._reducer, layout, used)

    def _submit(
        self,
        name: str,
        queued: Mapping[int, ScatterBucket | DeviceScatterBucket],
        wake: bool,
        gpu: Device | None = None,
    ) -> None:
        assert self._comm is not None
        request = ScatterGradients(self._reducer, list(queued.values()), gpu)
        self._comm.submit(request, f"{self._reducer.name}.{name}", wake=wake)
        self._queued |= queued
        self._requests.append(request)

    def start(self, number: int, wake: bool = True) -> None:
        """Scatter a bucket whose gradients are complete."""
        if not self._is_scattering or number in self._sent:
            return
        bucket = self._buckets[number]
        with compat.without_subclasses():
            grads = [self._store.params[index].grad for index in bucket.indices]
        present = [grad for grad in grads if grad is not None]
        used = (1 << len(grads)) - 1
        used = used if len(present) == len(grads) else _mask(grad is not None for grad in grads)
        layout, name = self._layouts[number], f"scatter{number}"
        # With op=Sum, a sum that all ranks hold would count once for each.
        if self._store.ledger.summing and any(map(is_marked, present)):
            return self._stop()
        if isinstance(layout, DeviceShareLayout):
            if not _can_pack(grads, bucket):
                return self._stop()
            packed = DeviceScatterBucket(self._reducer, layout, used, grads)
            self._submit(name, {number: packed}, wake, layout.gpu)
        elif (located := _locate(grads, bucket)) is None:
            return self._stop()
        elif not isinstance(queued := self._queued.get(number), ScatterBucket):
            queued = self._on_host(number, used)
            queued.feed(located)
            self._submit(name, {number: queued}, wake)
        elif used != queued.used or not queued.feed(located):
            self._can_stream = False
            self._stop()
        self._sent[number] = (grads, versions(present))

    def _stop(self) -> None:
        self._is_scattering = False
        for bucket in self._queued.values():
            bucket.give_up()

    def start_rest(self) -> Iterable[Request]:
        for number in range(len(self._layouts)):
            self.start(number, wake=not self._reducer.defers_buckets)
        return self._requests

    def end_pass(self, cancellable: Sequence[Request]) -> bool:
        """Guard the gradients. False if the script could reach values that are not reduced."""
        params, comm = self._store.params, self._comm
        assert comm is not None
        with compat.without_subclasses():
            self._is_current = self._is_scattering and all(map(self._is_unchanged, self._sent))
            self._is_scattering, self._suspended, self.has_stepped = False, [], False
            self._sent = {}
            is_complete = type(None) not in map(type, map(grad_of, params)) or all(
                param.grad is not None or not param.requires_grad for param in params
            )
        is_filled = False
        if not is_complete and self._is_current:
            # Whether a gradient is None can be seen without using it, so that must be right now.
            for request in self._requests:
                comm.block(request, cancellable, yields_first=True)
            is_filled = is_complete = self._is_current = self._have_all_run()
        with compat.without_subclasses():
            if is_filled:
                self._fill_in_zeros()
            self._guarded = list(map(grad_of, params))
        grads = [grad for grad in self._guarded if grad is not None]
        is_hidden = all(
            _is_ordinary(grad) and compat.tensors_on_memory(grad) == 1 for grad in grads
        )
        origin = self._origin
        for grad in grads if is_hidden else filter(_is_ordinary, grads):
            _guard(grad, origin)
        if is_complete and is_hidden:
            return True
        self._is_current = False
        self.agree(_WHOLE, cancellable=True)
        return not self.is_open

    def _is_unchanged(self, number: int) -> bool:
        """A nested backward pass may have added to a bucket that had left."""
        grads, before = self._sent[number]
        params = map(self._store.params.__getitem__, self._buckets[number].indices)
        is_same = all(map(is_, map(grad_of, params), grads))
        return is_same and versions([grad for grad in grads if grad is not None]) == before

    def _have_all_run(self) -> bool:
        return not any(each.cancelled or each.error for each in self._requests)

    def _fill_in_zeros(self) -> None:
        for number, bucket in self._queued.items():
            for at, index in enumerate(self._buckets[number].indices):
                param = self._store.params[index]
                if bucket.wanted >> at & 1 and param.grad is None:
                    param.grad = torch.zeros_like(param)

    def resume(self) -> None:
        """A pass has ended without reducing, so what was guarded before it must be again."""
        self._stop()
        self._sent = {}
        suspended, self._suspended = self._suspended, []
        for grad in suspended if self.is_open else ():
            _guard(grad, self._origin)

    def keep(self, params: Iterable[Tensor]) -> None:
        """The store is about to serve these parameters instead."""
        self.weights.finish()
        self.begin_pass()
        kept = set(map(id, map(grad_of, params)))
        self._suspended = [grad for grad in self._suspended if id(grad) in kept]
        self.resume()

    def clearing(self) -> None:
        """`optimizer.zero_grad()` is about to run."""
        self._is_current, self._guarded, self._suspended = False, [], []

    def _is_up_to_date(self) -> bool:
        counts = self._store.counts
        with compat.without_subclasses():
            is_same = all(map(is_, map(grad_of, self._store.params), self._guarded))
        is_untouched = {_local_gradient(), type(None)}.issuperset(map(type, self._guarded))
        return self._is_current and is_same and is_untouched and not (counts and counts.pending)

    def _ask(self, wish: object, value: object, cancellable: bool) -> dict[int, Any] | None:
        """Every rank's wish and value, or None if the others were all waiting elsewhere."""
        comm, request = self._comm, Gather((wish, value, self._can_stream))
        assert comm is not None
        comm.submit(request, f"{self._reducer.name}.shares", wake=False)
        with comm.waits.as_training_thread():
            comm.block(request, [request] if cancellable else ())
        if request.cancelled:
            return None
        said = dict(zip(comm.ranks, comm.wait(request), strict=True))
        self._streams = all(can_stream for *_, can_stream in said.values())
        late = [rank for rank, (each, *_) in said.items() if each == _WHOLE_AFTER_STEP]
        if 0 < len(late) < len(said):
            raise MismatchError(
                f"The gradients of {self._reducer.name!r} were used after step() on "
                f"{name_ranks(late)}, and not on the other ranks. {_REMEDY}"
            )
        return said

    def agree(self, wish: object, value: Any = None, cancellable: bool = False) -> Any:
        """The ranks' values by global rank, if the shares can be used. Otherwise it falls back."""
        if wish != _WHOLE_AFTER_STEP and not self._is_up_to_date():
            wish = _WHOLE
        said = self._ask(wish, value, cancellable)
        if said is None:
            return None
        if wish not in (_WHOLE, _WHOLE_AFTER_STEP) and all(w == wish for w, *_ in said.values()):
            self._await_requests()
            if self._have_all_run():
                self._order_stream()
                return {rank: each for rank, (_, each, _) in said.items()}
        self.fall_back()
        return None

    def _await_requests(self) -> None:
        assert self._comm is not None
        for request in self._requests:
            if not request.done:
                self._comm.block(request)

    def _order_stream(self) -> None:
        """On a GPU, let the current stream use the shares. There each request has one bucket."""
        for request, bucket in zip(self._requests, self._queued.values(), strict=False):
            if request.stream is not None and isinstance(bucket, DeviceScatterBucket):
                request.stream.wait(bucket.shares())

    def _close(self) -> None:
        assert self._comm is not None
        for request in self._requests:
            self._comm.cancel(request)
        self._await_requests()
        self._comm, self._fallbacks = None, self._fallbacks + 1
        self.forget()

    def forget(self) -> None:
        """Give the gradients back to the store, which has known them as local all along."""
        self._release_all()
        self._stop()
        self._requests, self._queued, self._sent, self._suspended = [], {}, {}, []
        self._has_tried = self._is_current = self.has_stepped = False

    def fall_back(self) -> None:
        """All ranks call. One that has run no reducing pass must go on to `synchronize()`."""
        # The script has replaced gradients that it took for reduced, so those are reduced first.
        replaced, had_pass = {}, bool(self._guarded)
        with compat.without_subclasses():
            for param, grad in zip(self._store.params, self._guarded, strict=False):
                if _is_guarded(grad) and param.grad is not None and param.grad is not grad:
                    replaced[param], param.grad = param.grad, grad
        self._close()
        try:
            if had_pass:
                self._reduce_whole()
        finally:
            for param, grad in replaced.items():
                param.grad = grad

    def synchronize(self) -> None:
        """The script asks for whole gradients on all ranks."""
        if self.is_open:
            self.agree(_WHOLE)

    def fetch_whole(self, tensor: Tensor) -> None:
        """The script uses a guarded tensor, perhaps on this rank alone."""
        source = _source(tensor)
        with compat.without_subclasses():
            is_held = any(source is g for g in (*self._guarded, *map(grad_of, self._store.params)))
        if not (is_held and _is_guarded(source)):
            raise RuntimeError(
                f"A gradient was kept from an earlier step, and was never reduced. {_REMEDY}"
            )
        had_pass, is_leftover = bool(self._guarded), self.has_stepped and not self._store.local
        if self.is_open:
            self.agree(_WHOLE_AFTER_STEP if self.has_stepped else _WHOLE, cancellable=True)
        if not (had_pass or _is_guarded(source)):
            self._synchronize()
            if is_leftover:  # that round belongs to the last step, and the next must run its own
                self._store.restart()
        if _is_guarded(source):
            raise RuntimeError(
                f"This rank has used a gradient of {self._reducer.name!r} while the other ranks "
                f"were not there to reduce it. {_REMEDY}"
            )
        if not _lie_together(tensor, source):  # it was converted before it was used
            with compat.without_subclasses():
                tensor.data.copy_(source)

    def shares(self) -> list[Mapping[int, Array | Tensor]]:
        """After `agree`, for each bucket, this rank's part of the gradients by position."""
        return [layout.shares for layout in self._layouts]

    def masks(self) -> list[int]:
        """After `agree`, for each bucket, a bit for each gradient that some rank had."""
        return [self._queued[number].wanted for number in range(len(self._layouts))]

    @property
    def total(self) -> float | None:
        return self._requests[0].total if self._requests else None

    def _both_forms(self) -> tuple[list[Tensor], list[Tensor]]:
        """What must be scaled alike, since a later fall-back reduces the rank's own gradients."""
        shares = [as_tensor(array) for each in self.shares() for array in each.values()]
        with compat.without_subclasses():
            return shares, [grad.data for grad in self._guarded if grad is not None]

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        """After `agree`. Returns the norm of the reduced gradients before clipping."""
        assert self._comm is not None
        shares, own = self._both_forms()
        if own and not own[0].is_cpu:
            return self._clip_on_gpu(shares, own, max_norm, norm_type)
        mine = _norm_of_norms(compat.foreach.norm(shares, norm_type) if shares else [], norm_type)
        parts = self._comm.gather(f"{self._reducer.name}.norm", mine).values()
        norm = _norm_of_norms(parts, norm_type)
        factor = max_norm / (norm + 1e-6)  # as torch's own function has it
        if own and not factor >= 1:
            compat.foreach.mul_([*shares, *own], factor)
        return torch.tensor(norm, dtype=own[0].real.dtype if own else None)

    def _clip_on_gpu(
        self, shares: list[Tensor], own: list[Tensor], max_norm: float, norm_type: float
    ) -> Tensor:
        """The norm stays there, so that the host waits for nothing."""
        norms = compat.foreach.norm(shares, norm_type) if shares else [own[0].real.new_zeros(())]
        mine = torch.linalg.vector_norm(torch.stack(norms).double(), norm_type)
        norm = torch.linalg.vector_norm(self._from_all(mine, "norm"), norm_type)
        norm = norm.to(own[0].real.dtype)
        compat.foreach.mul_([*shares, *own], (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _from_all(self, value: Tensor, name: str) -> Tensor:
        """Each rank's one number."""
        operation = operations.prepare(Allgather(), [value.reshape(1)], self._reducer.process_set)
        return operation.run(self._reducer.name, name)[0]

    def unscale(self, grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> bool:
        """`GradScaler`'s kernel, on the shares. False if it needs the whole gradients."""
        mine = [grad for grad in self._guarded if grad is not None]
        if not self.is_open or not mine or set(map(id, grads)) != set(map(id, mine)):
            return False
        factor = float(inverse) if inverse.is_cpu else None  # reading it would wait for a GPU
        if self.agree(("unscaling", factor), cancellable=True) is None:
            return False
        assert self._comm is not None
        shares, own = self._both_forms()
        if shares:
            compat.unscale(shares, found_inf, inverse)
        compat.foreach.mul_(own, inverse.reshape(()) if factor is None else factor)
        if factor is None:
            found_inf.copy_(self._from_all(found_inf, "overflow").amax())
        else:
            found = self._comm.gather(f"{self._reducer.name}.overflow", bool(found_inf))
            found_inf.fill_(any(found.values()))
        return True

    def stepped(self, divisor: Tensor | None) -> None:
        """The step has used the shares, and divided them. `.grad` stays guarded until cleared."""
        assert self._comm is not None
        self._leftover_factor = self._comm.size / self.total if self.total else None
        if divisor is not None:  # reading it would wait for a GPU
            scale = float(divisor) if divisor.is_cpu else divisor.reshape(())
            self._leftover_factor = (self._leftover_factor or 1.0) / scale
        for bucket in self._queued.values():
            if isinstance(bucket, DeviceScatterBucket):
                bucket.release()
        self._requests, self._queued, self._guarded, self._fallbacks = [], {}, [], 0
        self._has_tried = self._is_current = False
        self.has_stepped = True


def _norm_of_norms(norms: Iterable[SupportsFloat], norm_type: float) -> float:
    values = torch.tensor([0, *map(float, norms)], dtype=torch.float64)
    return float(torch.linalg.vector_norm(values, norm_type))


def _mask(flags: Iterable[bool]) -> int:
    return sum(flag << at for at, flag in enumerate(flags))


def _locate(grads: Sequence[Tensor | None], bucket: BucketLayout) -> Located | None:
    """None unless each gradient is missing or lies as its spec says."""
    if bucket.is_plain and (located := locate(grads, bucket.sizes)):
        return located
    pairs = zip(grads, bucket.specs, strict=True)
    if not all(
        g is None or (_is_ordinary(g) and g.is_cpu and lies_as(g, spec)) for g, spec in pairs
    ):
        return None
    storages = [None if grad is None else grad.untyped_storage() for grad in grads]
    return [0 if grad is None else address(grad) for grad in grads], storages


def _can_pack(grads: Sequence[Tensor | None], bucket: BucketLayout) -> bool:
    """Whether each gradient is missing or dense. Raises on one that cannot be read."""
    return bool(device_addresses(grads)) or all(
        grad is None or (_is_ordinary(grad) and require_readable(grad, spec) >= 0)
        for grad, spec in zip(grads, bucket.specs, strict=True)
    )


def _is_ordinary(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.layout is torch.strided
