"""The sharded step: each rank updates its share of the weights, and then they are gathered.

It steps on whole gradients (`shard_optimizer=True`), or on scattered ones where it has them.
Each entry of `optimizer.state` is either whole, as usual, or a `SpreadState`. Each step spreads
what is whole.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from hvdp.adapter import Communicator
from hvdp.errors import HorovodInternalError, MismatchError
from hvdp.gradients.buckets import TensorSpec
from hvdp.torch import compat
from hvdp.torch.aliasing import digest_of, mark_changed, overlapping
from hvdp.torch.device import wait_for_gpus
from hvdp.torch.functions import broadcast_states
from hvdp.torch.grads.flat import axes_of, spec_of
from hvdp.torch.grads.sync import GradientSync
from hvdp.torch.large_batch import LAMB, LARS
from hvdp.torch.nested import digest
from hvdp.torch.refusals import fault, start_of
from hvdp.torch.sharding.gather import GatherWeights, WeightFlat, plan_gather
from hvdp.torch.sharding.late_weights import LateWeights
from hvdp.torch.sharding.local_step import LocalStep, gradients_of, part_of
from hvdp.torch.sharding.scattered import GradientScatter
from hvdp.torch.sharding.shares import Traits, share_out
from hvdp.torch.sharding.spread_state import (
    Original,
    Share,
    SpreadState,
    State,
    whole,
)
from hvdp.torch.tensors import alias
from hvdp.torch.updates import Update, describe, parameters_of
from hvdp.torch.verdicts import gather, sides

Pieces = dict[int, list[State]]
"""By the number of a `SpreadState`, the state of each piece that one rank updates."""

_ELEMENTWISE = "SGD Adam AdamW Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop"
_PER_TENSOR = "Adafactor Muon"


def _steps_of(names: str) -> list[type]:
    return [getattr(optim, name) for name in names.split() if hasattr(optim, name)]


def _may_split_tensors(optimizer: Optimizer) -> bool:
    """Whether each element's update is its own, rather than each tensor's. Raises if neither."""
    elementwise, per_tensor = _steps_of(_ELEMENTWISE), [*_steps_of(_PER_TENSOR), LARS, LAMB]
    for kind in type(optimizer).__mro__:
        if kind in elementwise or kind in per_tensor:
            return kind in elementwise
        if "step" in vars(kind) and not kind.__module__.startswith("hvdp."):
            inherited = getattr(kind.step, "__wrapped__", None) is kind.__mro__[1].step  # type: ignore[attr-defined]
            if not inherited:
                break
    raise ValueError(
        f"{type(optimizer).__name__} cannot be sharded, since its update of one parameter may "
        "depend on the others. If it does not, say so by shard_optimizer='whole_tensors'. "
        "Otherwise leave shard_optimizer off, or use one of: "
        f"{', '.join(kind.__name__ for kind in elementwise + per_tensor)}."
    )


def _is_per_element(value: object, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == shape


def _summary(entry: SpreadState | State | None) -> Hashable:
    """Equal on ranks that hold the same entry, or pieces of the same."""
    state = whole(entry)
    if not isinstance(state, dict):
        return entry.number if isinstance(entry, SpreadState) else digest(state, "state")
    sums = {
        key: (tuple(value.shape), digest_of(value))
        if isinstance(value, Tensor) and not fault(value)
        else value
        for key, value in state.items()
    }
    return digest(sums, "state")


def spread_entries(optimizer: Optimizer) -> dict[Tensor, SpreadState]:
    """What is still spread. An entry that was cleared becomes the dict that it stands for."""
    spread = {}
    for param, entry in list(optimizer.state.items()):
        if isinstance(entry, SpreadState):
            if entry.whole is None:
                spread[param] = entry
            else:
                optimizer.state[param] = entry.whole
    return spread


class ShardedUpdate(Update):
    def __init__(
        self, sync: GradientSync, optimizer: Optimizer, shard_gradients: bool, by_tensors: bool
    ) -> None:
        reducer = sync.reducer
        if shard_gradients and not reducer.hook.is_elementwise:
            raise ValueError(
                "shard_gradients=True takes Compression.none, .fp16 or .bf16, since other "
                "compressors need whole gradients. With those, use shard_optimizer=True."
            )
        super().__init__(reducer)
        self._params, self._weights = sync.params.tensors, LateWeights()
        self.scatter = sync.exchange.store.scatter = (
            GradientScatter(sync, self._weights) if shard_gradients else None
        )
        self._specs: dict[Tensor, TensorSpec] = {}
        self._step: tuple[object, LocalStep, list[WeightFlat], int] | None = None
        """Which weights the last step updated, this rank's part in that, and how they travel."""
        self._may_split = not by_tensors and _may_split_tensors(optimizer)
        reducer.refuse_join(
            f"join() cannot be used with shard_{'gradients' if shard_gradients else 'optimizer'}"
            "=True, since a rank that has run out of "
            "data would leave its share of the weights behind. Give all ranks equally many batches."
        )
        self._comm: Communicator | None = None
        """On which the state was spread, until it is consolidated."""
        self._spreads = 0
        self._entries: dict[Tensor, SpreadState] = {}
        self._unshown: set[Tensor] = set()
        """The parameters that have no state yet, and so no entry in `optimizer.state`."""
        self._mine: dict[Tensor, Share] = {}
        self._copied: list[Original] = []
        """What the script still holds of the state from before it was spread."""

    def own_pieces(self) -> Pieces:
        """On the host. Any thread may call it while the script waits."""
        if not wait_for_gpus(self._mine):
            return {}
        return {
            self._entries[param].number: [_on_host(state) for state in share.states]
            for param, share in self._mine.items()
        }

    def forget(self) -> None:
        self._entries, self._mine, self._copied, self._step = {}, {}, [], None
        if self.scatter:
            self.scatter.follow({})

    def wait_for_weights(self) -> None:
        self._weights.finish()

    def _check_place(self, optimizer: Optimizer, comm: Communicator | None) -> None:
        place = (0, 1) if comm is None else (comm.rank, comm.size)
        if any(entry.place != place for entry in spread_entries(optimizer).values()):
            raise HorovodInternalError(
                "The ranks have changed since the optimizer's state was sharded, so part of it is "
                "lost. Call consolidate_state_dict() before shutdown(), or load a checkpoint."
            )

    def _has_stale_write(self) -> bool:
        if any(original.was_written() for original in self._copied):
            return True
        self._copied = [original for original in self._copied if original.is_held()]
        return False

    def _require_same_state(self, optimizer: Optimizer, comm: Communicator) -> None:
        self._check_place(optimizer, comm)
        params = parameters_of(optimizer)
        numbers = sorted(entry.number for entry in spread_entries(optimizer).values())
        mine = (*(_summary(optimizer.state.get(param)) for param in params), tuple(numbers))
        everyone = gather(comm, f"{self.reducer.name}.state", (self._has_stale_write(), mine))
        if writers := [rank for rank, (wrote, _) in everyone.items() if wrote]:
            self._copied = []
            raise MismatchError(
                f"Rank {writers[0]} has changed the optimizer's state as it was before the "
                "last step, which shard_optimizer=True no longer uses. Call "
                "consolidate_state_dict() on every rank, and take it from optimizer.state again."
            )
        for at in range(len(mine)):
            if ranks := sides({rank: each[at : at + 1] for rank, (_, each) in everyone.items()}):
                whose = (
                    describe(optimizer, params[at]) if at < len(params) else "a former parameter"
                )
                raise MismatchError(
                    f"The optimizer's state for {whose}, differs between {ranks}, and with "
                    "shard_optimizer=True each holds a part of it. Clear, edit or load it on all "
                    "ranks alike, or call consolidate_state_dict() on every rank before the edit "
                    "and hvd.broadcast_optimizer_state() after it."
                )

    def consolidate(self, optimizer: Optimizer) -> None:
        comm = self.reducer.bind()
        self._check_place(optimizer, comm)
        # Also a rank that has cleared its entries takes part, or the others would wait for it.
        if comm is not None and (comm is self._comm or spread_entries(optimizer)):
            spread = bool(spread_entries(optimizer))
            if any(gather(comm, f"{self.reducer.name}.spread", spread).values()):
                self._require_same_state(optimizer, comm)
                self._join(optimizer, comm, spread_entries(optimizer).values())
        self._comm = None
        self.forget()

    def _join(
        self, optimizer: Optimizer, comm: Communicator, entries: Collection[SpreadState]
    ) -> None:
        """Make these entries whole."""
        ordered = sorted({id(e): e for e in entries}.values(), key=lambda entry: entry.number)
        parts: dict[Share, list[State]] = {}
        for owner, root in enumerate(comm.ranks if ordered else ()):
            shares = [share for entry in ordered for share in entry.shares if share.owner == owner]
            held = [(state, share.param) for share in shares for state in share.states]
            received = iter(broadcast_states(held, root, self.reducer.process_set))
            parts.update({share: [next(received) for _ in share.pieces] for share in shares})
        for entry in ordered:
            entry.become(_joined(entry.shape, [p for s in entry.shares for p in parts.pop(s)]))
        spread_entries(optimizer)
        for param in [param for param, state in optimizer.state.items() if whole(state) == {}]:
            del optimizer.state[param]

    def _is_edited(self, optimizer: Optimizer) -> bool:
        # By id, since hashing a tensor runs Python code.
        state = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        for param, entry in self._entries.items():
            found = state.get(id(param))
            if entry.whole is not None or (
                found is not entry and not (param in self._unshown and whole(found) == {})
            ):
                return True
        return not self._entries or self._has_stale_write()

    def _plan(self, params: Sequence[Tensor], comm: Communicator) -> list[list[Share]]:
        """The same on all ranks, although one may have restrided or frozen a parameter."""
        tied = overlapping(params)
        ties = tuple(
            (
                at,
                members[0],
                start_of(params[at]) - start_of(params[members[0]]),
                params[at].stride(),
            )
            for members in tied
            for at in members
        )
        mine = [(p.is_contiguous() and self._may_split, p.requires_grad, p.is_cpu) for p in params]
        axes = list(map(axes_of, params))
        everyone = gather(comm, f"{self.reducer.name}.plan", (ties, mine, axes))
        if ranks := sides({rank: each for rank, (each, *_) in everyone.items()}):
            raise MismatchError(
                f"Which parameters share memory differs between {ranks}, so they cannot share a "
                "step. With shard_optimizer=True, tie the same parameters on every rank."
            )
        # The weights travel in the order in which they lie on the first rank.
        self._specs = {
            param: spec_of(param, "", param.dtype, order)
            for param, order in zip(params, everyone[comm.ranks[0]][2], strict=True)
        }
        by_param = zip(*(traits for _, traits, _ in everyone.values()), strict=True)
        agreed = [Traits(*map(all, zip(*traits, strict=True))) for traits in by_param]
        return share_out(params, comm.size, agreed, tied)

    def _follow(self, optimizer: Optimizer, comm: Communicator) -> None:
        """Catch up with the state and the parameters, of which some rank has changed something."""
        self._require_same_state(optimizer, comm)
        # A rank that has joined an elastic job must number its entries as the others do.
        self._spreads = max(gather(comm, f"{self.reducer.name}.spreads", self._spreads).values())
        params, spread = parameters_of(optimizer), spread_entries(optimizer)
        plan = self._plan(params, comm)
        kept = {
            param: entry
            for param, shares in zip(params, plan, strict=True)
            if (entry := spread.get(param)) is not None
            and (entry.shares[0].param is param and entry.shape == param.shape)
            and [(s.owner, s.pieces) for s in entry.shares] == [(s.owner, s.pieces) for s in shares]
        }
        self._join(optimizer, comm, [spread[p] for p in params if p in spread and p not in kept])
        self._comm, self._entries, self._unshown = comm, {}, set()
        for param, shares in zip(params, plan, strict=True):
            found = optimizer.state.get(param)
            if isinstance(found, SpreadState):
                self._entries[param] = found
            else:
                self._entries[param] = self._spread(optimizer, comm, shares, found or {})
        every = (share for entry in self._entries.values() for share in entry.shares)
        self._mine = {share.param: share for share in every if share.owner == comm.rank}
        for share in self._mine.values():
            share.views = [part_of(alias(share.param), span).detach() for span in share.pieces]
        self._step = None
        if self.scatter:
            self.scatter.follow(self._entries)

    def _spread(
        self, optimizer: Optimizer, comm: Communicator, shares: list[Share], state: State
    ) -> SpreadState:
        param = shares[0].param
        for share in shares:
            mine = state if share.owner == comm.rank else {}
            share.states = [_state_of_piece(mine, param, span) for span in share.pieces]
        self._spreads += 1
        entry = SpreadState(shares, self._spreads, (comm.rank, comm.size))
        if state:
            optimizer.state[param] = entry
            self._copied.append(Original(state))
        else:
            self._unshown.add(param)
        return entry

    def apply(
        self, optimizer: Optimizer, comm: Communicator | None, local_step: Callable[[], Any]
    ) -> None:
        if comm is None:
            self._check_place(optimizer, comm)
            local_step()
            return
        self._weights.finish()
        with compat.without_subclasses():
            grads = gradients_of(optimizer)
            # 0 stands for no gradient, 1 for a dense one and 2 for any other.
            kinds = bytes(
                [0 if g is None else 1 if g.layout is torch.strided else 2 for g in grads]
            )
        if changed := self._agree(optimizer, comm, kinds):
            self._follow_or_forget(optimizer, comm)
        plan, groups = self.reducer.plan, optimizer.param_groups
        key = kinds, [list(map(id, g["params"])) for g in groups], plan.order, plan.bucket_bytes
        with compat.without_subclasses():
            if self._step is None or self._step[0] != key:
                self._step = None  # its memory may then serve the new one
                self._step = key, *self._plan_step(optimizer, comm)
            _, pieces, flats, layout = self._step
            parts = pieces.gradients(optimizer, gradients_of(optimizer) if changed else grads)
        pieces.step(optimizer, local_step, parts)
        mark_changed(pieces.updated)
        request = GatherWeights(comm, flats, layout)
        comm.submit(request, f"{self.reducer.name}.new weights", wake=False)
        # Shared memory is all processor work, which a forward pass beside it would not hide.
        is_late = self.scatter is not None and comm.transport.overlaps and request.stream is None
        self._weights.start(request, flats, is_late)
        if self.scatter:
            self.scatter.stepped()

    def _agree(self, optimizer: Optimizer, comm: Communicator, kinds: bytes) -> bool:
        """Returns whether some rank has changed its state or its parameters."""
        changed, notes = self.compare(optimizer, comm, self._is_edited(optimizer), kinds)
        if ranks := sides(notes):
            self.forget_parameters()
            raise MismatchError(
                f"Which parameters have a dense gradient differs between {ranks}, so they cannot "
                "share this step. Set or clear gradients alike on all ranks."
            )
        if 2 in kinds:
            self.forget_parameters()
            raise ValueError(
                "Sparse gradients cannot be sharded. Build the embedding with sparse=False, or "
                "give it to another optimizer."
            )
        return changed

    def _follow_or_forget(self, optimizer: Optimizer, comm: Communicator) -> None:
        try:
            if self.scatter and self.scatter.is_scattered:
                self.scatter.make_whole()  # since the shares may be about to change
            self._follow(optimizer, comm)
        except BaseException:
            self.forget_parameters()
            raise
        self._copied = [original for original in self._copied if original.is_held()]

    def _plan_step(
        self, optimizer: Optimizer, comm: Communicator
    ) -> tuple[LocalStep, list[WeightFlat], int]:
        updated, plan = [p for p in self._entries if p.grad is not None], self.reducer.plan
        for param in self._unshown.intersection(updated):
            optimizer.state[param] = self._entries[param]
            self._unshown.remove(param)
        # The forward pass needs first the weights whose gradients come last.
        place = {self._params[index]: -at for at, index in enumerate(plan.order)}
        specs = {p: self._specs[p] for p in sorted(updated, key=lambda p: place.get(p, 0))}
        pieces = LocalStep(optimizer, self._mine, updated)
        return pieces, *plan_gather(comm, plan, specs, self._entries)


def _on_host(state: State) -> State:
    return {key: each.cpu() if isinstance(each, Tensor) else each for key, each in state.items()}


def assembled(entry: SpreadState, everyone: Sequence[Pieces]) -> State:
    """The whole entry, from the ranks' `own_pieces`. Raises `KeyError` if one is missing."""
    pieces = [state for share in entry.shares for state in everyone[share.owner][entry.number]]
    return _joined(entry.shape, pieces)


def _state_of_piece(state: State, param: Tensor, span: slice | None) -> State:
    """A copy, so that the script's own writes to the whole state can be told from the steps'."""
    return {
        key: copy.deepcopy(value)
        if not isinstance(value, Tensor)
        else part_of(value.detach(), span if _is_per_element(value, param.shape) else None).clone()
        for key, value in state.items()
    }


def _joined(shape: torch.Size, parts: Sequence[dict[str, Any]]) -> State:
    """Counters are the same in every piece, and everything else has a value for each element."""
    if len(parts) == 1:
        return parts[0]
    return {
        key: torch.cat([part[key] for part in parts]).view(shape)
        if isinstance(value, Tensor) and value.ndim == 1 and _adds_up(parts, key, shape)
        else value
        for key, value in parts[0].items()
    }


def _adds_up(parts: Sequence[dict[str, Any]], key: str, shape: torch.Size) -> bool:
    """False for a tensor of the script's own, which every piece has whole."""
    return sum(part[key].numel() for part in parts) == shape.numel()
