"""The sharded step: each rank updates its share of the weights, and then they are gathered.

It steps on whole gradients (`shard_optimizer=True`), or on scattered ones where it has them.
The optimizer's groups show pieces of the parameters only while its own step runs. Each entry of
`optimizer.state` is either whole, as usual, or a `SpreadState`. Each step spreads what is whole.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from hvdp.adapter import Communicator, calls, even_counts
from hvdp.errors import HorovodInternalError, MismatchError
from hvdp.gradients.hook import CommHook
from hvdp.log import notice
from hvdp.torch import operations
from hvdp.torch.aliasing import checksum, mark_changed, overlapping
from hvdp.torch.functions import broadcast_states
from hvdp.torch.grads import GradHooks
from hvdp.torch.large_batch import LAMB, LARS
from hvdp.torch.late_weights import LateWeights
from hvdp.torch.nested import digest
from hvdp.torch.refusals import fault, start_of
from hvdp.torch.share_buckets import Gradients, ShareBuckets, can_travel
from hvdp.torch.spread_state import Original, Share, SpreadState, State, refuse_access, whole
from hvdp.torch.update_check import describe, parameters_of
from hvdp.torch.updates import Update
from hvdp.torch.verdicts import gather, sides

_SPLIT_FROM_ELEMENTS = 1 << 16
_PIECE_ELEMENTS = 1 << 18  # the optimizer's temporaries then stay in cache
_CUT_ELEMENTS = 64  # a GPU's kernels are quicker on aligned pieces
_TENSOR_COST_ELEMENTS = 1 << 12  # what stepping on a tensor costs before its size counts

_ELEMENTWISE = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "Adagrad",
    "Adadelta",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
_PER_TENSOR = ("Adafactor", "Muon")


def _steps_of(names: Sequence[str]) -> list[type]:
    return [getattr(optim, name) for name in names if hasattr(optim, name)]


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
        "depend on the others. Leave shard_optimizer off, or use one of: "
        f"{', '.join(kind.__name__ for kind in elementwise + per_tensor)}."
    )


def _fused_scale(optimizer: Optimizer) -> Tensor | None:
    """The loss scale by which a fused step divides the gradients that it is shown, in place."""
    return getattr(optimizer, "grad_scale", None)


def _part(tensor: Tensor, span: slice | None) -> Tensor:
    return tensor if span is None else tensor.reshape(-1)[span]


class _Traits(NamedTuple):
    """What holds for a parameter on every rank."""

    may_split: bool
    is_trained: bool
    is_cpu: bool


def _share_out(
    params: Sequence[Tensor], size: int, traits: Sequence[_Traits], tied: Sequence[Sequence[int]]
) -> list[list[Share]]:
    """Each parameter's shares. Those on one memory go to one rank, so that their updates add up."""
    plan: list[list[Share]] = [[] for _ in params]
    loads, owners = [0] * size, dict[int, int]()
    leaders = {at: members[0] for members in tied for at in members}
    costs = [param.numel() + _TENSOR_COST_ELEMENTS for param in params]
    trained = sum(cost for cost, each in zip(costs, traits, strict=True) if each.is_trained)
    # Frozen parameters go last, so that they do not unbalance those that are trained.
    for at in sorted(
        range(len(params)), key=lambda i: (not traits[i].is_trained, -params[i].numel())
    ):
        param, count = params[at], params[at].numel()
        is_split = count >= _SPLIT_FROM_ELEMENTS and traits[at].may_split and at not in leaders
        if is_split and not traits[at].is_cpu:
            total = trained if traits[at].is_trained else sum(costs)
            plan[at] = _fill_up(param, loads, -(-total // size))
        elif is_split:
            counts = even_counts(count, size)
            for owner, end in enumerate(accumulate(counts)):
                span = slice(end - counts[owner], end)
                starts = range(span.start, end, _PIECE_ELEMENTS)
                pieces = [slice(low, min(low + _PIECE_ELEMENTS, end)) for low in starts]
                plan[at].append(Share(param, owner, span, [*pieces]))
        else:
            owner = owners.setdefault(leaders.get(at, at), loads.index(min(loads)))
            loads[owner] += costs[at]
            plan[at].append(Share(param, owner, None, [None]))
    return plan


def _fill_up(param: Tensor, loads: list[int], limit: int) -> list[Share]:
    """Give a tensor to the least loaded rank, and what exceeds its `limit` to the next.

    On a GPU each piece costs host time in every step, and this cuts at most once for each rank.
    """
    shares, start, count = [], 0, param.numel()
    while start < count:
        owner = loads.index(min(loads))
        room = max(limit - loads[owner], 1)
        stop = min(start + room + -room % _CUT_ELEMENTS, count)
        loads[owner] += stop - start + (0 if start else _TENSOR_COST_ELEMENTS)
        span = None if stop - start == count else slice(start, stop)
        shares.append(Share(param, owner, span, [span]))
        start = stop
    return shares


def _is_per_element(value: object, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == shape


def _summary(entry: SpreadState | State | None) -> Hashable:
    """Equal on ranks that hold the same entry, or pieces of the same."""
    state = whole(entry)
    if not isinstance(state, dict):
        return entry.number if isinstance(entry, SpreadState) else digest(state, "state")
    sums = {
        key: (tuple(value.shape), checksum(value))
        if isinstance(value, Tensor) and not fault(value)
        else value
        for key, value in state.items()
    }
    return digest(sums, "state")


def _spread_entries(optimizer: Optimizer) -> dict[Tensor, SpreadState]:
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
    def __init__(self, hooks: GradHooks, optimizer: Optimizer, shard_gradients: bool) -> None:
        reducer = hooks.reducer
        if shard_gradients and type(reducer.hook) is not CommHook and not reducer.hook.wire_dtype:
            raise ValueError(
                "shard_gradients=True takes Compression.none, .fp16 or .bf16, since other "
                "compressors need whole gradients. With those, use shard_optimizer=True."
            )
        super().__init__(reducer)
        self._hooks, self._weights = hooks, LateWeights()
        self._scatter = hooks.scatter_gradients(self._weights) if shard_gradients else None
        self._buckets: ShareBuckets | None = None
        self._has_warned = self._can_travel = False
        """Whether the shares can travel in the reducer's buckets, on every rank."""
        self._may_split = _may_split_tensors(optimizer)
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
        self._shares: list[Share] = []
        self._mine: dict[Tensor, Share] = {}
        self._copied: list[Original] = []
        """What the script still holds of the state from before it was spread."""

    def require_whole(self, optimizer: Optimizer) -> None:
        if _spread_entries(optimizer):
            refuse_access()

    def forget(self) -> None:
        self._entries, self._shares, self._mine, self._copied = {}, [], {}, []
        self._buckets = None

    def wait_for_weights(self) -> None:
        self._weights.finish()

    def _check_place(self, optimizer: Optimizer, comm: Communicator | None) -> None:
        place = (0, 1) if comm is None else (comm.rank, comm.size)
        if any(entry.place != place for entry in _spread_entries(optimizer).values()):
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
        numbers = sorted(entry.number for entry in _spread_entries(optimizer).values())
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
        if comm is not None and (comm is self._comm or _spread_entries(optimizer)):
            spread = bool(_spread_entries(optimizer))
            if any(gather(comm, f"{self.reducer.name}.spread", spread).values()):
                self._require_same_state(optimizer, comm)
                self._join(optimizer, comm, _spread_entries(optimizer).values())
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
        _spread_entries(optimizer)
        for param in [param for param, state in optimizer.state.items() if whole(state) == {}]:
            del optimizer.state[param]

    def _is_edited(self, optimizer: Optimizer) -> bool:
        state = optimizer.state
        for param, entry in self._entries.items():
            found = state.get(param)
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
        everyone = gather(comm, f"{self.reducer.name}.plan", (ties, mine))
        if ranks := sides({rank: each for rank, (each, _) in everyone.items()}):
            raise MismatchError(
                f"Which parameters share memory differs between {ranks}, so they cannot share a "
                "step. With shard_optimizer=True, tie the same parameters on every rank."
            )
        by_param = zip(*(traits for _, traits in everyone.values()), strict=True)
        agreed = [_Traits(*map(all, zip(*traits, strict=True))) for traits in by_param]
        return _share_out(params, comm.size, agreed, tied)

    def _follow(self, optimizer: Optimizer, comm: Communicator) -> None:
        """Catch up with the state and the parameters, of which some rank has changed something."""
        self._require_same_state(optimizer, comm)
        # A rank that has joined an elastic job must number its entries as the others do.
        self._spreads = max(gather(comm, f"{self.reducer.name}.spreads", self._spreads).values())
        params, spread = parameters_of(optimizer), _spread_entries(optimizer)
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
        self._shares = [share for entry in self._entries.values() for share in entry.shares]
        self._mine = {share.param: share for share in self._shares if share.owner == comm.rank}
        for share in self._mine.values():
            share.views = [_part(share.param.detach(), span).detach() for span in share.pieces]
        is_able = can_travel(self.reducer, list(self._hooks.names), self._entries)
        mine = (is_able, digest(list(map(tuple, self.reducer.specs)), "specs"))
        everyone = gather(comm, f"{self.reducer.name}.buckets", mine)
        self._can_travel, self._buckets = is_able and not sides(everyone), None
        if self._scatter and not self._can_travel and comm.rank == 0 and not self._has_warned:
            self._has_warned = True
            notice(
                "shard_gradients=True works as shard_optimizer=True here, since it can scatter "
                "only dense parameters that no other optimizer has, all on the CPU or on one GPU."
            )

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
        if not self._apply_to_scattered(optimizer, comm, local_step):
            self._apply_to_whole(optimizer, comm, local_step)

    def _apply_to_scattered(
        self, optimizer: Optimizer, comm: Communicator, local_step: Callable[[], Any]
    ) -> bool:
        """False, with whole gradients in `.grad`, if the shares cannot be used."""
        scatter, buckets = self._scatter, self._buckets
        if scatter is None or not scatter.is_open:
            return False
        mine = self.check.message(optimizer, comm, self._is_edited(optimizer) or not buckets, b"")
        everyone = self._hooks.agree("a step", mine)
        if everyone and self.check.judge(optimizer, comm, self.reducer.name, everyone)[0]:
            self.check.forget()
            scatter.fall_back()
        if not scatter.is_open:
            self._hooks.synchronize(stepping=True)
            self._hooks.await_stragglers()
            return False
        assert buckets is not None
        updated = buckets.scattered(scatter.masks())
        self._show(optimizer, updated if self._unshown else ())
        self._step_on_pieces(optimizer, local_step, buckets.gradients(scatter.shares()))
        scatter.stepped(_fused_scale(optimizer))
        self._gather_in_buckets(comm, buckets, updated)
        return True

    def _apply_to_whole(
        self, optimizer: Optimizer, comm: Communicator, local_step: Callable[[], Any]
    ) -> None:
        grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
        # 0 stands for no gradient, 1 for a dense one and 2 for any other.
        kinds = bytes([0 if g is None else 1 if g.layout is torch.strided else 2 for g in grads])
        is_edited = self._is_edited(optimizer)
        changed, notes = self.check.run(optimizer, comm, self.reducer.name, is_edited, kinds)
        if changed:
            try:
                self._follow(optimizer, comm)
            except BaseException:
                self.check.forget()
                raise
            self._copied = [original for original in self._copied if original.is_held()]
        if ranks := sides(notes):
            raise MismatchError(
                f"Which parameters have a dense gradient differs between {ranks}, so they cannot "
                "share this step. Set or clear gradients alike on all ranks."
            )
        if 2 in kinds:
            raise ValueError(
                "Sparse gradients cannot be sharded. Build the embedding with sparse=False, or "
                "give it to another optimizer."
            )
        self._show(optimizer, [param for param in self._unshown if param.grad is not None])
        gradients = {
            param: [_part(param.grad, span) for span in share.pieces]
            for param, share in self._mine.items()
            if param.grad is not None
        }
        if (scale := _fused_scale(optimizer)) is not None:
            gradients = {p: [grad.clone() for grad in pieces] for p, pieces in gradients.items()}
            for grad in grads:
                if grad is not None:
                    grad.detach().div_(scale.to(grad.device))
        self._step_on_pieces(optimizer, local_step, gradients)
        if buckets := self._current_buckets():
            updated = [param for param in self._entries if param.grad is not None]
            self._gather_in_buckets(comm, buckets, updated)
            if self._scatter:
                self._scatter.open(comm, buckets.layouts)
        else:
            with torch.no_grad():
                self._broadcast_weights(comm)
            self.check.updated()

    def _show(self, optimizer: Optimizer, updated: Iterable[Tensor]) -> None:
        for param in self._unshown.intersection(updated):
            optimizer.state[param] = self._entries[param]
            self._unshown.remove(param)

    def _current_buckets(self) -> ShareBuckets | None:
        if self._buckets is None or self._buckets.buckets is not self.reducer.buckets:
            params, self._buckets = list(self._hooks.names), None
            if self._can_travel and can_travel(self.reducer, params, self._entries):
                self._buckets = ShareBuckets(self.reducer, params, self._entries, self._mine)
        return self._buckets

    def _gather_in_buckets(
        self, comm: Communicator, buckets: ShareBuckets, updated: Sequence[Tensor]
    ) -> None:
        def own_aliases(param: Tensor) -> int:
            views = self._mine[param].views if param in self._mine else ()
            return len(views) + (param in self.check.probed)

        if buckets.gpu:
            buckets.gather_on_gpu(comm, self.reducer.name, updated)  # torch notes these writes
            self.check.updated()
            return
        gathers = buckets.gathers(updated)
        mark_changed(chain(*gathers.values()))
        self.check.updated()
        # Shared memory is all processor work, which a forward pass beside it would not hide.
        is_late = self._scatter is not None and not comm.transport.processor_bound
        self._weights.start(comm, self.reducer.name, gathers, own_aliases if is_late else None)

    def _broadcast_weights(self, comm: Communicator) -> None:
        """For weights that lie on several devices, or have gaps in their memory."""
        used = [share for share in self._shares if share.param.grad is not None]
        gathers = []
        for owner, root in enumerate(comm.ranks):
            tensors = [_part(s.param, s.span) for s in used if s.owner == owner]
            send = operations.broadcast(
                tensors, root, self.reducer.process_set, in_place=True, tied_alike=True
            )
            calls.start(comm, send.request, self.reducer.name, f"weights{owner}", wake=False)
            gathers.append(send)
        for send in gathers:
            send.finish(calls.wait(send.request))
        mark_changed(share.param for share in used if share.owner != comm.rank and not share.span)

    def _step_on_pieces(
        self, optimizer: Optimizer, local_step: Callable[[], Any], gradients: Gradients
    ) -> None:
        groups = optimizer.param_groups
        whole_state, whole_params = optimizer.state, [group["params"] for group in groups]
        state: dict[Tensor, Any] = defaultdict(dict)
        try:
            optimizer.state = state  # type: ignore[assignment]
            for group, params in zip(groups, whole_params, strict=True):
                group["params"] = pieces = []
                for share in filter(None, map(self._mine.get, params)):
                    if grads := gradients.get(share.param):
                        for view, grad in zip(share.views, grads, strict=True):
                            view.grad = grad
                        pieces += share.views
                        state.update(zip(share.views, share.states, strict=True))
            local_step()
        finally:
            optimizer.state = whole_state
            for group, params in zip(groups, whole_params, strict=True):
                group["params"] = params
            for view in state:
                view.grad = None


def _state_of_piece(state: State, param: Tensor, span: slice | None) -> State:
    """A copy, so that the script's own writes to the whole state can be told from the steps'."""
    return {
        key: copy.deepcopy(value)
        if not isinstance(value, Tensor)
        else _part(value.detach(), span if _is_per_element(value, param.shape) else None).clone()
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
