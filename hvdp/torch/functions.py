"""Helpers that give every rank the root's model and optimizer state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from hvdp.adapter import (
    ProcessSet,
    allgather_object,
    broadcast_object,
    global_process_set,
    runtime,
    who_sent,
)
from hvdp.torch import operations
from hvdp.torch.nested import is_dense
from hvdp.torch.parameters import broadcast_parameters, check_replicas
from hvdp.torch.sharding.spread_state import whole

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "check_replicas",
]


@dataclass
class _Blank:
    """Stands for a tensor in the pickled outline of the root's state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool


def _rebuild(value: Any, old: Any, leaf: Callable[[Any, Any], Any]) -> Any:
    """Map `leaf(value, old)` over nested containers; `old` is the counterpart, or None."""
    if type(value) is dict:
        old = old if isinstance(old, dict) else {}
        return {key: _rebuild(item, old.get(key), leaf) for key, item in value.items()}
    if type(value) in (list, tuple):
        olds = old if type(old) is type(value) and len(old) == len(value) else [None] * len(value)
        return type(value)(_rebuild(*pair, leaf) for pair in zip(value, olds, strict=True))
    return leaf(value, old)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give every rank the root's state and group options, whether it has any state or not.

    All ranks call. No weight changes. `model` is accepted for Horovod's sake and not needed.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "The state of LBFGS cannot be broadcast in place. A new one needs no broadcast; "
            "otherwise use optimizer.load_state_dict(hvd.broadcast_object(optimizer.state_dict()))."
        )
    loop = getattr(optimizer, "_diloco", None)
    if (
        loop
        and runtime.size() > 1
        and any(allgather_object(loop.is_in_mid_round, None, process_set))
    ):
        raise ValueError(
            "In the middle of a round of DiLoCo, a broadcast would drop the other ranks' steps. "
            "Resume with hvd.save and hvd.load, which need none, or call optimizer.synchronize()."
        )
    groups = optimizer.param_groups
    is_spread = any(whole(entry) is None for entry in optimizer.state.values())
    report = ([len(group["params"]) for group in groups], is_spread and runtime.rank() == root_rank)
    sizes, are_spread = zip(*allgather_object(report, None, process_set), strict=True)
    if any(other != sizes[0] for other in sizes):
        raise ValueError(
            "The ranks' optimizers differ in the sizes of their parameter groups: "
            f"{who_sent(dict(zip(process_set.ranks or (), sizes, strict=True)))}."
        )
    if any(are_spread):  # the root's state then lies on all ranks
        optimizer._hvdp.update.consolidate(optimizer)  # type: ignore[attr-defined]
    params = [param for group in groups for param in group["params"]]
    # Each entry is a dict to fill, and the parameter whose device and strides its tensors follow.
    mine: list[tuple[dict[Any, Any], torch.Tensor]]
    mine = [(dict(whole(optimizer.state.get(param)) or {}), param) for param in params]
    mine += [({k: v for k, v in group.items() if k != "params"}, params[0]) for group in groups]
    shared = {k: v for k, v in optimizer.state.items() if not isinstance(k, torch.Tensor)}
    mine.append((shared, params[0]))

    entries = broadcast_states(mine, root_rank, process_set)
    if runtime.rank() != root_rank:
        optimizer.state.clear()
        optimizer.state.update(entries.pop())
        optimizer.state.update(
            (p, state) for p, state in zip(params, entries, strict=False) if state
        )
        for group, options in zip(groups, entries[len(params) :], strict=True):
            group.update(options)
    if loop:
        loop.load_state_dict(broadcast_object(loop.state_dict(), root_rank, None, process_set))


def broadcast_states(
    mine: list[tuple[dict[Any, Any], torch.Tensor]], root_rank: int, process_set: ProcessSet
) -> list[Any]:
    """The root's entries. Tensors travel beside the pickle, into those here where they fit."""
    tensors: list[torch.Tensor] = []

    def blank(value: Any, _: Any) -> Any:
        if not is_dense(value):
            return value
        tensors.append(value)
        return _Blank(tuple(value.shape), value.dtype, value.is_cpu)

    def fill(param: torch.Tensor, value: Any, old: Any) -> Any:
        if not isinstance(value, _Blank):
            return value
        if not (is_dense(old) and old.shape == value.shape and old.dtype == value.dtype):
            device = "cpu" if value.on_cpu else param.device
            like = param if param.shape == value.shape else torch.empty(value.shape, device="meta")
            old = torch.empty_like(like, dtype=value.dtype, device=device)
        tensors.append(old)
        return old

    is_root = runtime.rank() == root_rank
    outline = [_rebuild(entry, None, blank) for entry, _ in mine if is_root]
    outline = broadcast_object(outline, root_rank, "optimizer_state", process_set)
    entries = [
        old if is_root else _rebuild(entry, old, partial(fill, param))
        for entry, (old, param) in zip(outline, mine, strict=True)
    ]
    operation = operations.broadcast(tensors, root_rank, process_set, in_place=True)
    operation.run("broadcast_optimizer_state", None)
    return entries
