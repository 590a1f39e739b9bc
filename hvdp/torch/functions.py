"""Helpers that give every rank the root's model and optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from hvdp.core import replicas, runtime
from hvdp.core.calls import allgather_object, broadcast_object
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.torch import operations
from hvdp.torch.tensors import to_array

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "check_replicas",
]


def _is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized
    )


def _named(params: Any, caller: str = "broadcast_parameters") -> list[tuple[str, Any]]:
    if isinstance(params, torch.nn.Module):
        params = params.state_dict()
    if isinstance(params, Mapping):
        return sorted(
            ((str(key), value) for key, value in params.items()), key=lambda item: item[0]
        )
    problem = ValueError(
        f"{caller} takes model.state_dict(), model.named_parameters() or "
        f"model.parameters(), not this {type(params).__name__}."
    )
    if not isinstance(params, Iterable) or isinstance(params, torch.Tensor):
        raise problem
    named = []
    for index, item in enumerate(params):
        pair = (f"{index:08}", item) if isinstance(item, torch.Tensor) else item
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], torch.Tensor)):
            raise problem
        named.append((str(pair[0]), pair[1]))
    return sorted(named, key=lambda item: item[0])


def broadcast_parameters(
    params: Any, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite the tensors of a state dict or an iterable with the root's. All ranks call."""
    named = [(name, value) for name, value in _named(params) if isinstance(value, torch.Tensor)]
    for name, tensor in named:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} has no shape yet. Run one forward pass, then broadcast.")
    dense = [(name, tensor) for name, tensor in named if _is_dense(tensor)]
    names, tensors = [name for name, _ in dense], [tensor for _, tensor in dense]
    operation = operations.broadcast(tensors, root_rank, process_set, in_place=True, names=names)
    operation.run("broadcast_parameters", None)
    for name, tensor in named:
        if not _is_dense(tensor):
            with torch.no_grad():
                tensor.copy_(broadcast_object(tensor, root_rank, name, process_set))


def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raise on all members, naming parameters and ranks, unless they are equal bit for bit.

    All members call. Buffers, which may rightly differ, count only in a `model.state_dict()`.
    """
    given = model.named_parameters() if isinstance(model, torch.nn.Module) else model
    arrays = (
        (name, to_array(value.int_repr() if value.is_quantized else value.detach().to_dense()))
        for name, value in _named(given, "check_replicas")
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    )
    replicas.compare(arrays, process_set)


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
    groups = optimizer.param_groups
    sizes = allgather_object([len(group["params"]) for group in groups], None, process_set)
    if any(other != sizes[0] for other in sizes):
        raise ValueError(
            "The ranks' optimizers differ in the sizes of their parameter groups: "
            f"{who_sent(dict(zip(process_set.ranks or (), sizes, strict=True)))}."
        )
    params = [param for group in groups for param in group["params"]]
    # Each entry is a dict to fill, and the parameter whose device and strides its tensors follow.
    mine = [(dict(optimizer.state.get(param, {})), param) for param in params]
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


def broadcast_states(
    mine: list[tuple[dict[Any, Any], torch.Tensor]], root_rank: int, process_set: ProcessSet
) -> list[Any]:
    """The root's entries. Tensors travel beside the pickle, into those here where they fit."""
    tensors: list[torch.Tensor] = []

    def blank(value: Any, _: Any) -> Any:
        if not _is_dense(value):
            return value
        tensors.append(value)
        return _Blank(tuple(value.shape), value.dtype, value.is_cpu)

    def fill(param: torch.Tensor, value: Any, old: Any) -> Any:
        if not isinstance(value, _Blank):
            return value
        if not (_is_dense(old) and old.shape == value.shape and old.dtype == value.dtype):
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
