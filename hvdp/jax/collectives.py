"""Collectives over pytrees. They work at once and under JAX's transformations.

Every member of the process set makes each call, and later runs its backward pass, which is a
collective too. It gives the true gradient of the sum of the ranks' losses, or with
`horovod_gradient=True` Horovod's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from hvdp.adapter import Array, Average, ProcessSet, calls, global_process_set, runtime, who_sent
from hvdp.adapter.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.adapter.framework import Call
from hvdp.compression import Compression
from hvdp.errors import MismatchError
from hvdp.jax.bridge import Arrays, Callback
from hvdp.jax.compat import PyTree
from hvdp.jax.leaves import checksum, is_float0, is_key, is_sparse, named_leaves
from hvdp.jax.operations import FRAMEWORK, AlltoallOperation

T = TypeVar("T")


def gather_values(value: T, name: str, process_set: ProcessSet) -> dict[int, T]:
    """For use on the host, at once or in a callback."""
    return calls.gather(runtime.communicator(process_set), name, value)


def require_same_indices(name: str, matrix: PyTree, process_set: ProcessSet) -> None:
    """Raise unless all members' sparse matrices have the same indices. All members call.

    Only then is combining their stored values the same as combining the matrices.
    """

    def check(mine: Array) -> None:
        everyone = gather_values(int(mine), "sparse_indices", process_set)
        if len(set(everyone.values())) > 1:
            patterns = list(dict.fromkeys(everyone.values()))
            sent = {rank: f"pattern {patterns.index(each) + 1}" for rank, each in everyone.items()}
            raise MismatchError(
                f"The sparse matrix {name or 'that was given'} has other indices on some ranks: "
                f"{who_sent(sent)}. Reduce its .todense() instead."
            )

    Callback(check)(checksum(jax.tree.leaves(matrix)[1:]))


def with_values(matrix: PyTree, values: jax.Array) -> PyTree:
    """A sparse matrix with the same indices. Its first leaf holds the stored values."""
    leaves, structure = jax.tree.flatten(matrix)
    return structure.unflatten([values, *leaves[1:]])


def _over(tree: PyTree, send: Callable[[Arrays], Arrays]) -> PyTree:
    """Keys travel as their data, and float0 leaves, which hold nothing, stay as they are."""
    leaves, structure = jax.tree.flatten(tree)
    sent = {at: leaf for at, leaf in enumerate(leaves) if not is_float0(leaf)}
    arrays = [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in sent.values()]
    for (at, leaf), result in zip(sent.items(), send(arrays) if sent else (), strict=True):
        if is_key(leaf):
            result = jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaf))
        leaves[at] = result
    return structure.unflatten(leaves)


def _refuse(kind: str, tree: PyTree, *, sparse: bool, keys: bool) -> None:
    for name, leaf in named_leaves(tree, is_sparse):
        if sparse and is_sparse(leaf):
            raise TypeError(f"{kind} got a sparse matrix{name and ' at '}{name}. Pass .todense().")
        if keys and is_key(leaf):
            raise TypeError(
                f"{kind} cannot combine PRNG keys{name and ' at '}{name}. Leave them out."
            )


def allreduce(
    tree: PyTree,
    *,
    op: int = Average,
    name: str | None = None,
    compression: Any = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """The members' arrays combined by `op`, leaf by leaf, in one message."""
    _refuse("allreduce", tree, sparse=False, keys=True)

    def stored_values(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if is_sparse(leaf):
            require_same_indices(jax.tree_util.keystr(path), leaf, process_set)
        return leaf.data if is_sparse(leaf) else leaf

    collective = Allreduce(op, prescale_factor, postscale_factor)
    call = Call("allreduce", name, process_set)
    send = partial(FRAMEWORK.apply_compressed, call, collective, compression=compression)
    dense = jax.tree_util.tree_map_with_path(stored_values, tree, is_leaf=is_sparse)
    return jax.tree.map(
        lambda leaf, result: with_values(leaf, result) if is_sparse(leaf) else result,
        tree,
        _over(dense, send),
        is_leaf=is_sparse,
    )


def allgather(
    tree: PyTree,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    horovod_gradient: bool = False,
) -> PyTree:
    """The members' arrays joined along the first axis. Outside `jit` their lengths may differ."""
    _refuse("allgather", tree, sparse=True, keys=False)
    call = Call("allgather", name, process_set)
    return _over(tree, partial(FRAMEWORK.apply, call, Allgather(horovod_gradient)))


def broadcast(
    tree: PyTree,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    horovod_gradient: bool = False,
) -> PyTree:
    """The root's arrays. `root_rank` is a global rank."""
    call = Call("broadcast", name, process_set)
    collective = Broadcast(root_rank, horovod_gradient=horovod_gradient)
    return _over(tree, partial(FRAMEWORK.apply, call, collective))


def alltoall(
    tree: PyTree,
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Send the r-th block of rows of each leaf to member r.

    Outside `jit`, `splits` may give the blocks' lengths; those received are then returned too.
    """
    _refuse("alltoall", tree, sparse=True, keys=False)
    received: list[int] = []

    def exchange(array: jax.Array) -> jax.Array:
        operation = AlltoallOperation(Call("alltoall", name, process_set), Alltoall(splits))
        (result,) = operation(array)
        received[:] = operation.rows[0] if operation.rows else ()
        return result

    result = _over(tree, lambda arrays: list(map(exchange, arrays)))
    return result if splits is None else (result, jnp.asarray(received, jnp.int32))


def reducescatter(
    tree: PyTree,
    *,
    op: int = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    horovod_gradient: bool = False,
) -> PyTree:
    """This member's rows of each reduced leaf. Earlier members get any rows left over."""
    _refuse("reducescatter", tree, sparse=True, keys=True)
    collective = Reducescatter(op, prescale_factor, postscale_factor, horovod_gradient)
    return _over(
        tree, partial(FRAMEWORK.apply, Call("reducescatter", name, process_set), collective)
    )
