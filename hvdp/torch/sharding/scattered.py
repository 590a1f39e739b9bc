"""`shard_gradients=True`: a round gives each rank only its share of the reduced gradients.

`.grad` then holds a stand-in with no memory, so nothing can read it unnoticed. Any use makes the
ranks turn their shares back into terms, and all-reduce those as in any other round.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvdp.adapter import Flat as FlatArray
from hvdp.adapter import members, who_sent
from hvdp.adapter.collectives import Allgather
from hvdp.errors import MismatchError
from hvdp.gradients import digest
from hvdp.gradients.plan import FlatLayout
from hvdp.gradients.protocol import AFTER_STEP, SYNCHRONIZE
from hvdp.gradients.round import Outcome
from hvdp.gradients.transfer import Packed
from hvdp.log import notice
from hvdp.torch import compat, operations
from hvdp.torch.grads.flat import Piece, allocate, array_on, like_parameter
from hvdp.torch.grads.state import SPENT
from hvdp.torch.grads.sync import GradientSync
from hvdp.torch.sharding.late_weights import READS_NO_VALUES, LateWeights
from hvdp.torch.sharding.shares import counts_of, pieces_of
from hvdp.torch.sharding.spread_state import SpreadState

_FALLBACKS_BEFORE_REST = 3
_STEPS_OF_REST = 100
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_HARMLESS = READS_NO_VALUES | {compat.can_set_data}
_ALIASES = {Tensor.data.__get__, Tensor.detach, Tensor.detach_}  # type: ignore[attr-defined]
_CONVERSIONS = {getattr(Tensor, name) for name in "to cpu cuda float double half bfloat16".split()}  # noqa: SIM905
_REMEDY = (
    "With shard_gradients=True a rank holds only its share of the gradients until all ranks ask "
    "for the whole. Call optimizer.synchronize() on every rank after backward(), or read gradients "
    "on all ranks at the same point."
)


class StandIn(Tensor):
    """Stands for one gradient. `whole` takes its place once there is one."""

    owner: GradientScatter
    """A weak proxy, since the garbage collector cannot see from a parameter to its gradient."""
    number: int
    whole: Tensor | None = None
    source: StandIn | None = None
    """The one from which this was converted, if it was."""


def _stand_in(like: Tensor, form: Tensor, scatter: GradientScatter, index: int) -> StandIn:
    """With the shape of `like`, and the dtype and device of `form`."""
    made: StandIn = compat.make_wrapper(
        _stand_in_class(), like.shape, like.stride(), dtype=form.dtype, device=form.device
    )
    made.owner, made.number = scatter, index
    return made


def _real(value: Any) -> Any:
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(_real, value))
    if isinstance(value, dict):
        return {key: _real(each) for key, each in value.items()}
    if not isinstance(value, StandIn):
        return value
    if value.source is not None:
        return _real(value.source).to(value.device, value.dtype)
    if value.whole is None:
        value.owner.fetch_whole(value)
    return value.whole


def _use(_: type, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    """Clearing, unscaling, and moving a model after its last step need no whole gradient."""
    kwargs = kwargs or {}
    first: Any = args[0] if args else None
    with compat.without_subclasses():
        if func in _HARMLESS:
            return func(*args, **kwargs)
        if isinstance(first, StandIn) and first.whole is None:
            if func in _ALIASES:
                return first
            if func is Tensor.zero_:
                return first.owner.clear(first)
            if func in _CONVERSIONS and first.owner.is_spent:
                form = func(
                    torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs
                )
                if (form.dtype, form.device) == (first.dtype, first.device):
                    return first
                converted = _stand_in(first, form, first.owner, first.number)
                converted.source = first
                return converted
            if func == _SET_DATA and isinstance(args[1], StandIn):
                return func(*args)
        if func is compat.foreach.zero_:
            for each in first:
                _use(_, Tensor.zero_, types, [each])
            return None
        if (
            func is compat.unscale
            and isinstance(first[0], StandIn)
            and first[0].owner.unscale(*args)
        ):
            return None
    return func(*_real(args), **_real(kwargs))


def _dispatch(
    _: type, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    """For the calls, such as `torch.tensor(grad)`, of which `_use` does not hear."""
    return func(*_real(args), **_real(kwargs or {}))


@cache
def _stand_in_class() -> type[StandIn]:
    """Made on first use, since keeping `torch.compile` out of it loads the compiler."""
    methods = {"__torch_function__": _use, "__torch_dispatch__": _dispatch}
    namespace: dict[str, object] = {
        name: classmethod(torch.compiler.disable(each)) for name, each in methods.items()
    }
    return type("ScatteredGradient", (StandIn,), namespace)


class _Share:
    """Who owns what in one flat array, and the memory for this rank's part of it."""

    def __init__(self, scatter: GradientScatter, layout: FlatLayout, pieces: list[Piece]) -> None:
        comm, store = scatter.reducer.comm, scatter.exchange.store
        assert comm is not None
        self.layout, self.pieces, self.counts = layout, pieces, counts_of(pieces, comm.size)
        gpu = store.device if layout.is_on_gpu else None
        memory = allocate(self.counts[comm.rank], layout.whole.numpy_dtype, gpu)
        self.array, mine = array_on(memory, gpu), [p for p in pieces if p.owner == comm.rank]
        self.parts: dict[int, tuple[Tensor, slice | None]] = {}
        """By index, this rank's values and, unless they are all, which elements they are."""
        with torch.inference_mode(False):
            parts = memory.split([piece.stop - piece.start for piece in mine]) if mine else ()
            for (_, at, start, stop), part in zip(mine, parts, strict=True):
                is_whole, spec = stop - start == layout.specs[at].size, layout.specs[at]
                entry = (
                    (like_parameter(part, spec), None) if is_whole else (part, slice(start, stop))
                )
                self.parts[layout.indices[at]] = entry


class GradientScatter:
    """The `Scatter` of one optimizer."""

    def __init__(self, sync: GradientSync, weights: LateWeights) -> None:
        self.is_scattered = False
        self.reducer, self.exchange, self._sync = sync.reducer, sync.exchange, sync
        self._params, self._weights = sync.params.tensors, weights
        self._entries: Mapping[Tensor, SpreadState] = {}
        self._digest: tuple[object, object, int] = (None, None, 0)
        """The communicator and the specs that it holds for."""
        self._shares: dict[int, _Share] = {}
        """By the first index of the layout."""
        self._parts: dict[int, tuple[Tensor, slice | None]] = {}
        self._stand_ins: dict[int, StandIn] = {}
        self._has_scattered, self._fallbacks, self._rest, self._size = False, 0, -1, 0

    def follow(self, entries: Mapping[Tensor, SpreadState]) -> None:
        """The shares of the optimizer's state, or none while they are not known."""
        self._entries, self._shares, self._digest = entries, {}, (None, None, 0)
        if entries and all(param in entries for param in self._params):
            spans = [[(s.owner, s.span) for s in entries[param].shares] for param in self._params]
            self._digest = self.reducer.comm, self.reducer.plan.tensors, digest.of_value(spans)

    def trained(self, indices: Sequence[int]) -> None:
        specs = self.reducer.plan.tensors
        self._weights.check_uses((self._params[index], specs[index].name) for index in indices)

    def digest(self) -> int:
        comm, specs, value = self._digest
        is_current = comm is self.reducer.comm and specs is self.reducer.plan.tensors
        return value if is_current and self._rest <= 0 else 0

    def stepped(self) -> None:
        """A loop that reads every step's gradients is better served by an all-reduce."""
        fell_back, self._has_scattered = self._has_scattered and not self.is_scattered, False
        self._fallbacks, self._rest = (
            (self._fallbacks + 1) * fell_back,
            self._rest - (self._rest > 0),
        )
        if self._fallbacks >= _FALLBACKS_BEFORE_REST:
            if self._rest < 0 and self.reducer.comm and self.reducer.comm.rank == 0:
                notice(
                    "shard_gradients=True sends more than it could, because this loop needs whole "
                    "gradients in every step. Clip with optimizer.clip_grad_norm_(), and read "
                    ".grad seldom."
                )
            self._fallbacks, self._rest = 0, _STEPS_OF_REST

    def _share(self, layout: FlatLayout) -> _Share:
        share = self._shares.get(layout.indices[0])
        if share is None or share.layout is not layout:
            pieces = pieces_of([self._entries[self._params[index]] for index in layout.indices])
            share = self._shares[layout.indices[0]] = _Share(self, layout, pieces)
        return share

    def pieces(self, layout: FlatLayout) -> Sequence[Piece]:
        return self._share(layout).pieces

    def packed(self, layout: FlatLayout, source: FlatArray) -> Packed:
        share = self._share(layout)
        return Packed(layout, source, share.array, share.counts)

    def install(self, outcome: Outcome) -> None:
        self._parts, kept, self._stand_ins = {}, self._stand_ins, {}
        for layout, *_ in outcome.flats:
            self._parts |= self._share(layout).parts
        if compat.references(list(kept.values())) > compat.REFERENCES_TO_GRAD * len(kept):
            kept = {}  # the script has kept some, which must not come to mean this step's
        proxy, used = weakref.proxy(self), outcome.verdict.used
        for index in (i for layout, *_ in outcome.flats for i in members(layout.mask & used)):
            param, stand_in = self._params[index], kept.get(index)
            if stand_in is None or stand_in.whole is not None:
                stand_in = _stand_in(
                    param, param if param.grad is None else param.grad, proxy, index
                )
            param.grad = self._stand_ins[index] = stand_in
        self.is_scattered = self._has_scattered = True
        self._size = len(outcome.reports)

    def stands_in(self, index: int, grad: Tensor | None) -> bool:
        return self.is_scattered and grad is not None and grad is self._stand_ins.get(index)

    def part(self, index: int) -> Tensor:
        """This rank's share of a gradient that it has a stand-in for."""
        return self._parts[index][0]

    def reopen(self, factor: float) -> None:
        """Each rank's term is its share times the number of ranks, with zeros around it."""
        held, self.is_scattered = self._held(), False
        for index in held:
            term = self.clear(self._stand_ins[index])
            if index in self._parts:
                part, span = self._parts[index]
                with torch.inference_mode():
                    (term if span is None else term.view(-1)[span]).copy_(part).mul_(
                        factor * self._size
                    )

    def _held(self) -> list[int]:
        return [i for i, each in self._stand_ins.items() if self._params[i].grad is each]

    def clear(self, stand_in: StandIn) -> Tensor:
        """Put real zeros in its place."""
        param = self._params[stand_in.number]
        with torch.inference_mode(False):
            stand_in.whole = torch.zeros_like(param, dtype=stand_in.dtype, device=stand_in.device)
        if param.grad is stand_in:
            param.grad = stand_in.whole
            self._stand_ins.pop(stand_in.number, None)
        return stand_in.whole

    @property
    def is_spent(self) -> bool:
        return self.exchange.state.phase == SPENT

    def fetch_whole(self, stand_in: StandIn) -> None:
        """The script uses a gradient, perhaps on this rank alone."""
        with compat.without_subclasses():
            is_held = self._params[stand_in.number].grad is stand_in
            if not (is_held and self.stands_in(stand_in.number, stand_in)):
                raise RuntimeError(f"A gradient was kept from an earlier step. {_REMEDY}")
        is_spent = self.is_spent
        if self._sync.close(AFTER_STEP if is_spent else SYNCHRONIZE, whole=True) is None:
            if stand_in.whole is None:
                raise RuntimeError(
                    f"This rank has used a gradient of {self.reducer.name!r} while the other ranks "
                    f"were not there to reduce it. {_REMEDY}"
                )
        elif is_spent:
            self.exchange.state.stepped()

    def make_whole(self) -> None:
        """All ranks call."""
        self._sync.close(SYNCHRONIZE, whole=True)

    def _agree(self) -> list[Tensor] | None:
        """This rank's shares, if all ranks have come here and hold nothing but shares."""
        with compat.without_subclasses():
            count = sum(param.grad is not None for param in self._params)
            is_mixed = len(self._held()) < count
        outcome = self._sync.close(SYNCHRONIZE, whole=is_mixed or self.is_spent)
        if outcome is None or not self.is_scattered:
            return None
        with compat.without_subclasses():
            return [self._parts[index][0] for index in self._held() if index in self._parts]

    def _from_all(self, value: Tensor, name: str, arguments: object) -> Tensor:
        """Each rank's one number. On a GPU it stays there, so that the host waits for nothing."""
        comm, reducer = self.reducer.comm, self.reducer
        assert comm is not None
        said = comm.gather(
            f"{reducer.name}.{name}", (arguments, value.item() if value.is_cpu else 0)
        )
        if digest.sides(given := {rank: each for rank, (each, _) in said.items()}):
            raise MismatchError(
                f"The ranks differ in the {name} of their shares of {reducer.name!r}: "
                f"{who_sent(given)}. Clip and unscale alike on all ranks."
            )
        if value.is_cpu:
            return value.new_tensor([each for _, each in said.values()])
        operation = operations.prepare(Allgather(), [value.reshape(1)], reducer.process_set)
        return operation.run(reducer.name, name)[0]

    def norm(self, max_norm: float, norm_type: float) -> tuple[Tensor, list[Tensor]] | None:
        """That of the reduced gradients, and this rank's shares. None if `.grad` is whole."""
        if (shares := self._agree()) is None:
            return None
        with compat.without_subclasses():
            like = self._params[0].new_zeros(()).real
        norms = compat.foreach.norm(shares, norm_type) if shares else [like]
        mine = torch.linalg.vector_norm(
            torch.stack([n.to(like.device) for n in norms]).double(), norm_type
        )
        everyone = self._from_all(mine, "clipping", (max_norm, norm_type))
        return torch.linalg.vector_norm(everyone, norm_type).to(like.dtype), shares

    def unscale(self, grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> bool:
        """`GradScaler`'s kernel, on the shares. False if it needs the whole gradients."""
        is_all = set(map(id, grads)) == {id(self._stand_ins[index]) for index in self._held()}
        if not (self.is_scattered and is_all) or (shares := self._agree()) is None:
            return False
        if shares:
            compat.unscale(shares, found_inf, inverse)
        factor = float(inverse) if inverse.is_cpu else None  # reading it would wait for a GPU
        found_inf.copy_(self._from_all(found_inf, "unscaling", factor).amax())
        return True
