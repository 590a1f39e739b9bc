"""Calls that run at once, after any compiled function that is still communicating."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from hvdp.core import calls, replicas, runtime
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.jax.bridge import settle
from hvdp.jax.collectives import broadcast


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job. All ranks call, and further calls do nothing."""
    runtime.init(comm, process_sets)
    atexit.unregister(shutdown)
    atexit.register(shutdown)


def shutdown() -> None:
    """Leave the job, once this rank's compiled functions have finished."""
    with suppress(Exception):  # whoever reads their results gets the error
        settle()
    runtime.shutdown()


def join() -> int:
    """Serve the others' reductions until all ranks have called this. Returns the last to call."""
    settle()
    return calls.join()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return when every member has called this."""
    settle()
    calls.barrier(process_set)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named_leaves(tree: Any) -> dict[str, Any]:
    paths, _ = jax.tree_util.tree_flatten_with_path(tree)
    return {jax.tree_util.keystr(path): leaf for path, leaf in paths}


def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raise, naming leaves and ranks, unless a pytree's arrays are equal on all members.

    All members call, outside `jit`. The comparison is bit for bit.
    """
    settle()
    arrays = (
        (name, np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf))
        for name, leaf in named_leaves(model).items()
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)
    )
    replicas.compare(arrays, process_set)


def broadcast_parameters(
    params: Any, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """The root's pytree of parameters or optimizer state. All members call, and keep the result.

    Leaves that are not JAX arrays, such as a step count, keep their Python type.
    """
    leaves, structure = jax.tree.flatten(params)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    keys = {at: leaf for at, leaf in arrays.items() if _is_key(leaf)}
    arrays |= {at: jax.random.key_data(key) for at, key in keys.items()}
    others = {at: leaf for at, leaf in enumerate(leaves) if at not in arrays}
    # A checkpoint gives the root NumPy arrays where the other ranks have JAX's.
    for at in [at for at, leaf in others.items() if isinstance(leaf, np.ndarray | np.generic)]:
        arrays[at] = others.pop(at)
    arrays = broadcast(arrays, root_rank, name="parameters", process_set=process_set)
    for at, key in keys.items():
        arrays[at] = jax.random.wrap_key_data(arrays[at], impl=jax.random.key_impl(key))
    merged = calls.broadcast_object(others, root_rank, "parameters", process_set) | arrays
    return structure.unflatten([merged[at] for at in range(len(leaves))])
