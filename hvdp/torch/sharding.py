"""`shard_optimizer=True`: each rank updates its share of the weights, and then they are gathered.

The optimizer's groups show pieces of the parameters only while its own step runs. Its state is
either whole, in `optimizer.state` as usual, or spread over the ranks' pieces.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from hvdp.core import calls
from hvdp.core.gradients import GradientExchange
from hvdp.core.lane import Lane
from hvdp.errors import HorovodInternalError
from hvdp.torch import operations
from hvdp.torch.functions import broadcast_states
from hvdp.torch.large_batch import LAMB, LARS
from hvdp.torch.updates import Update
from hvdp.transport.base import even_counts

_SPLIT_FROM_ELEMENTS = 1 << 16
_PIECE_ELEMENTS = 1 << 18  # the optimizer's temporaries then stay in cache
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


@dataclass(eq=False)
class _Share:
    """The elements of one parameter that one rank updates."""

    param: Tensor
    owner: int
    span: slice | None
    """None for all of them, in their own shape."""
    pieces: list[slice | None] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)


def _part(tensor: Tensor, span: slice | None) -> Tensor:
    return tensor if span is None else tensor.reshape(-1)[span]


def _share_out(params: Sequence[Tensor], size: int, may_split: bool) -> list[_Share]:
    shares, loads = [], [0] * size
    # Frozen parameters go last, so that they do not unbalance those that are trained.
    for param in sorted(params, key=lambda param: (not param.requires_grad, -param.numel())):
        count = param.numel()
        if may_split and count >= _SPLIT_FROM_ELEMENTS and param.is_contiguous():
            counts = even_counts(count, size)
            step = _PIECE_ELEMENTS if param.is_cpu else count
            for owner, end in enumerate(accumulate(counts)):
                span = slice(end - counts[owner], end)
                starts = range(span.start, end, step)
                pieces: list[slice | None] = [slice(at, min(at + step, end)) for at in starts]
                shares.append(_Share(param, owner, span, pieces))
        else:
            owner = loads.index(min(loads))
            loads[owner] += count + _TENSOR_COST_ELEMENTS
            shares.append(_Share(param, owner, None, [None]))
    return shares


def _is_per_element(value: Any, shape: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == shape


class ShardedUpdate(Update):
    def __init__(self, exchange: GradientExchange, optimizer: Optimizer) -> None:
        super().__init__(exchange)
        self._may_split = _may_split_tensors(optimizer)
        exchange.refuses_join = (
            "join() cannot be used with shard_optimizer=True, since a rank that has run out of "
            "data would leave its share of the weights behind. Give all ranks equally many batches."
        )
        self._shares: list[_Share] = []
        """Empty while the state is whole."""
        self._mine: list[list[_Share]] = []
        self._params: list[list[Tensor]] = []
        self._addresses: list[int] = []
        self._place = (0, 1)

    def _is_spread(self, optimizer: Optimizer) -> bool:
        # State that was put there since, as by a broadcast, is newer than the pieces.
        return bool(self._shares) and not any(optimizer.state.values())

    def require_whole(self, optimizer: Optimizer) -> None:
        if self._is_spread(optimizer):
            raise RuntimeError(
                "With shard_optimizer=True this rank holds only its share of the state. Call "
                "optimizer.consolidate_state_dict() on every rank first."
            )

    def forget(self) -> None:
        self._shares, self._mine = [], []

    def _check_place(self, lane: Lane | None) -> None:
        if self._place != ((0, 1) if lane is None else (lane.rank, lane.size)):
            raise HorovodInternalError(
                "The ranks have changed since the optimizer's state was sharded, so part of it is "
                "lost. Call consolidate_state_dict() before shutdown(), or load a checkpoint."
            )

    def consolidate(self, optimizer: Optimizer) -> None:
        lane = self.exchange.bind()
        if self._is_spread(optimizer):
            self._check_place(lane)
            assert lane is not None
            states: dict[Tensor, list[dict[str, Any]]] = defaultdict(list)
            for owner, root in enumerate(lane.ranks):
                shares = [share for share in self._shares if share.owner == owner]
                held = [
                    (state, view if owner == lane.rank else share.param)
                    for share in shares
                    for state, view in zip(share.states, share.views, strict=True)
                ]
                received = iter(broadcast_states(held, root, self.exchange.process_set))
                for share in shares:
                    states[share.param] += [next(received) for _ in share.pieces]
            for param, parts in states.items():
                if parts[0]:
                    optimizer.state[param] = _joined(param, parts)
        self.forget()

    def _spread(self, optimizer: Optimizer, lane: Lane) -> None:
        self._params = [list(group["params"]) for group in optimizer.param_groups]
        self._place, self._addresses = (lane.rank, lane.size), []
        params = [param for group in self._params for param in group]
        self._shares = _share_out(params, lane.size, self._may_split)
        mine = {share.param: share for share in self._shares if share.owner == lane.rank}
        self._mine = [[mine[p] for p in group if p in mine] for group in self._params]
        for share in self._shares:
            whole = optimizer.state.get(share.param, {}) if share.owner == lane.rank else {}
            share.states = [_state_of_piece(whole, share.param, span) for span in share.pieces]
        optimizer.state.clear()

    def _follow(self, optimizer: Optimizer, lane: Lane) -> None:
        """Catch up with parameters that were added, or whose memory has moved."""
        ids = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if ids != [list(map(id, group)) for group in self._params]:
            self.consolidate(optimizer)
        if not self._is_spread(optimizer):
            self._spread(optimizer, lane)
        self._check_place(lane)
        addresses = [param.data_ptr() for group in self._params for param in group]
        if addresses != self._addresses:
            self._addresses = addresses
            for share in self._shares:
                share.views = [_part(share.param.detach(), span) for span in share.pieces]

    def apply(self, optimizer: Optimizer, lane: Lane | None, local_step: Callable[[], Any]) -> None:
        if lane is None:
            if self._is_spread(optimizer):
                self._check_place(lane)
            local_step()
            return
        self._follow(optimizer, lane)
        used = [share for share in self._shares if share.param.grad is not None]
        if any(share.param.grad.is_sparse for share in used):  # type: ignore[union-attr]
            raise ValueError(
                "Sparse gradients cannot be sharded. Build the embedding with sparse=False, or "
                "give it to another optimizer."
            )
        self._step_on_pieces(optimizer, local_step)
        gathers = []
        for owner, root in enumerate(lane.ranks):
            tensors = [_part(s.param, s.span) for s in used if s.owner == owner]
            gather = operations.broadcast(tensors, root, self.exchange.process_set, in_place=True)
            calls.start(lane, gather.request, self.exchange.name, f"weights{owner}", wake=False)
            gathers.append(gather)
        for gather in gathers:
            gather.finish(calls.wait(gather.request))

    def _step_on_pieces(self, optimizer: Optimizer, local_step: Callable[[], Any]) -> None:
        groups = optimizer.param_groups
        whole_state, whole_params = optimizer.state, [group["params"] for group in groups]
        state: dict[Tensor, Any] = defaultdict(dict)
        try:
            optimizer.state = state  # type: ignore[assignment]
            for group, shares in zip(groups, self._mine, strict=True):
                group["params"] = pieces = []
                for share in shares:
                    if (grad := share.param.grad) is not None:
                        for view, span in zip(share.views, share.pieces, strict=True):
                            view.grad = _part(grad, span)
                        pieces += share.views
                        state.update(zip(share.views, share.states, strict=True))
            local_step()
        finally:
            optimizer.state = whole_state
            for group, params in zip(groups, whole_params, strict=True):
                group["params"] = params
            for view in state:
                view.grad = None


def _state_of_piece(whole: dict[str, Any], param: Tensor, span: slice | None) -> dict[str, Any]:
    if span is None:
        return dict(whole)
    return {
        key: _part(value, span).clone()
        if _is_per_element(value, param.shape)
        else copy.deepcopy(value)
        for key, value in whole.items()
    }


def _joined(param: Tensor, parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Counters are the same in every piece, and everything else has a value for each element."""
    if len(parts) == 1:
        return parts[0]
    return {
        key: torch.cat([part[key] for part in parts]).view(param.shape)
        if isinstance(value, Tensor) and value.ndim
        else value
        for key, value in parts[0].items()
    }
