"""Makes the ranks' models equal, and checks that they are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from numbers import Number
from types import SimpleNamespace

import jax
import numpy as np

from hvdp.adapter import Array, ProcessSet, calls, global_process_set
from hvdp.gradients import replicas
from hvdp.jax.bridge import is_traced, wait_for_effects
from hvdp.jax.collectives import broadcast, gather_values
from hvdp.jax.compat import PyTree
from hvdp.jax.leaves import is_float0, is_key, is_nnx, named_leaves
from hvdp.jax.optimizer import AccumulationState


def _is_local_batch_norm(node: object) -> bool:
    """Flax NNX and Equinox keep their layers in the tree, so these can be seen."""
    is_batch_norm = any(kind.__name__ == "BatchNorm" for kind in type(node).__mro__)
    return is_batch_norm and getattr(node, "axis_name", None) is not None


def _refuse_local_layers(tree: PyTree, process_set: ProcessSet) -> None:
    for name, node in named_leaves(tree, _is_local_batch_norm):
        if _is_local_batch_norm(node) and (process_set.size() or 1) > 1:
            raise ValueError(
                f"The BatchNorm layer {name} averages over the axis {node.axis_name!r}, which "
                "holds only this rank's data. Use hvdp.jax.nnx.SyncBatchNorm or "
                "hvd.sync_batch_norm, on this rank's whole batch."
            )


def _own_parts(tree: PyTree, totals: bool) -> set[int]:
    """The positions of the leaves that each rank has for itself."""

    def mark(node: PyTree) -> list[bool]:
        if isinstance(node, AccumulationState):
            counts = [len(jax.tree.leaves(part)) for part in node]
            is_counted = totals and bool(np.any(np.asarray(node.passes) < 0))
            return [is_counted] * counts[0] + [totals] * counts[1] + [False] * counts[2]
        return [is_nnx(node, "RngState")] * len(jax.tree.leaves(node))

    nodes = jax.tree.leaves(tree, lambda x: _is_window(x) or is_nnx(x, "RngState"))
    return {at for at, own in enumerate(own for node in nodes for own in mark(node)) if own}


def _is_window(node: object) -> bool:
    return isinstance(node, AccumulationState)


def _comparable(
    name: str, leaf: object, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Array]]:
    """A leaf's content as arrays. Functions and opaque objects have none."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU":
        leaf = leaf.tolist()
    if isinstance(leaf, set | frozenset):
        leaf = sorted(leaf, key=repr)
    if isinstance(leaf, int | float) and abs(leaf) < 1 << 63:
        leaf = np.asarray(leaf)
    if is_key(leaf):
        yield name, np.asarray(jax.random.key_data(leaf))
    elif isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_float0(leaf):
        yield name, np.asarray(leaf)
    elif isinstance(leaf, Number | str | bytes | Enum | None):
        yield name, np.frombuffer(repr(leaf).encode(), np.uint8)
    elif id(leaf) not in above:
        parts: Mapping[object, object] = {}
        if isinstance(leaf, list | tuple):
            parts = dict(enumerate(leaf))
        elif isinstance(leaf, Mapping):
            parts = leaf
        elif is_dataclass(leaf) or isinstance(leaf, SimpleNamespace):
            parts = getattr(leaf, "__dict__", {})
        for key in sorted(parts, key=repr):
            yield from _comparable(f"{name}.{key}", parts[key], (*above, id(leaf)))


def check_replicas(model: PyTree, process_set: ProcessSet = global_process_set) -> None:
    """Raise, naming leaves and ranks, unless a pytree's leaves are equal on all members.

    All members call, outside `jit`. The comparison is bit for bit. It leaves out the random
    streams of Flax NNX, and gradients that are being accumulated.
    """
    wait_for_effects()
    _refuse_local_layers(model, process_set)
    own = _own_parts(model, totals=True)
    shared = (each for at, each in enumerate(named_leaves(model)) if at not in own)
    replicas.compare((part for each in shared for part in _comparable(*each)), process_set)


def _without_modules(tree: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """A tree with NNX's objects as their state, and the way back, which keeps variables tied."""

    def is_module(node: object) -> bool:
        return is_nnx(node, "Module", "Optimizer")

    nodes, structure = jax.tree.flatten(tree, is_module)
    modules = {at: node for at, node in enumerate(nodes) if is_module(node)}
    if not modules:
        return tree, lambda same: same
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(modules)

    def rebuild(parts: PyTree) -> PyTree:
        merged = parts[1] | nnx.merge(graph, parts[0])
        return structure.unflatten([merged[at] for at in range(len(nodes))])

    return (state, {at: node for at, node in enumerate(nodes) if at not in modules}), rebuild


def _fits_jax(leaf: object) -> bool:
    """Whether it can travel as a JAX array. A root that loaded a checkpoint has NumPy's."""
    if not isinstance(leaf, np.ndarray | np.generic):
        return isinstance(leaf, jax.Array)
    if leaf.dtype.kind in "iu":
        return bool((leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) == leaf).all())
    return leaf.dtype.kind not in "OSUMm"


def _share_windows(tree: PyTree, root_rank: int, process_set: ProcessSet) -> bool:
    """Whether all members are in the middle of the same accumulation, each with its own sum."""
    windows = [node for node in jax.tree.leaves(tree, _is_window) if _is_window(node)]
    if not windows or is_traced([window.passes for window in windows]):
        return False
    # A negative number holds this rank's own counts.
    passes = [max(int(np.sum(window.passes)), -1) for window in windows]
    everyone = gather_values(tuple(passes), "parameters.passes", process_set)
    is_shared = len(set(everyone.values())) == 1
    if any(everyone.get(root_rank, ())) and not is_shared:
        raise ValueError(
            f"Rank {root_rank} broadcasts an optimizer state from the middle of an accumulation, "
            "but it has only its own gradients so far, and the other ranks' are missing. Save "
            "checkpoints just after an update, or have each rank save and load its own state."
        )
    return any(passes) and is_shared


def broadcast_parameters(
    params: PyTree, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> PyTree:
    """The root's pytree of parameters or optimizer state. All members call, and keep the result.

    Leaves that are not arrays, such as a step count, keep their Python type. Each rank keeps its
    random streams of Flax NNX, and the gradients that it is accumulating.
    """
    wait_for_effects()
    _refuse_local_layers(params, process_set)
    tree, rebuild = _without_modules(params)
    leaves, structure = jax.tree.flatten(tree)
    own = _own_parts(tree, totals=_share_windows(tree, root_rank, process_set))
    shared = {at: leaf for at, leaf in enumerate(leaves) if at not in own}
    others = {at: leaf for at, leaf in shared.items() if not _fits_jax(leaf)}
    others = calls.broadcast_object(others, root_rank, "parameters", process_set)
    arrays = {at: leaf for at, leaf in shared.items() if at not in others}
    merged = others | broadcast(arrays, root_rank, name="parameters", process_set=process_set)
    return rebuild(structure.unflatten([merged.get(at, x) for at, x in enumerate(leaves)]))
