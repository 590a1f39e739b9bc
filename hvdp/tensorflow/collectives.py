"""The collectives. They work eagerly, in `tf.function` and in `tf.compat.v1` graphs.

Every member of the process set makes each call, and later runs its backward pass, which is a
collective too. It gives the true gradient of the sum of the ranks' losses, or with
`horovod_gradient=True` Horovod's. The `device` arguments are accepted and have no effect.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.adapter import (
    OP_NAMES,
    Array,
    Average,
    ProcessSet,
    Sum,
    choose_op,
    global_process_set,
    runtime,
)
from hvdp.adapter.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.adapter.framework import Call, Collective
from hvdp.compression import Compression
from hvdp.gradients import join as joining
from hvdp.keras.catch_up import CATCH_UP
from hvdp.tensorflow.bridge import GraphState, blocking_call, quick_call, unconverted
from hvdp.tensorflow.operations import FRAMEWORK, call_named, dense
from hvdp.tensorflow.variables import key_of, native

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]


def _apply(
    call: Call, collective: Collective, tensors: Sequence[Any], compression: Any = Compression.none
) -> list[tf.Tensor]:
    return FRAMEWORK.apply_compressed(call, collective, list(map(dense, tensors)), compression)


def _gather_slices(call: Call, slices: Sequence[tf.IndexedSlices], op: int) -> list[Any]:
    parts = [part for each in slices for part in (each.values, each.indices)]
    # Gathering a one from each member counts them when the graph runs.
    *parts, ranks = _apply(call, Allgather(), [*parts, tf.ones([1], tf.int8)])
    results = []
    for each, values, indices in zip(slices, parts[::2], parts[1::2], strict=True):
        if op == Average:
            values = values / tf.cast(tf.size(ranks), values.dtype)  # integers become floats
        results.append(tf.IndexedSlices(values, indices, each.dense_shape))
    return results


def reduce_any(
    call: Call, collective: Allreduce, tensors: Sequence[Any], compression: Any
) -> list[Any]:
    """Dense tensors and `IndexedSlices`, in any mixture."""
    is_sparse = [isinstance(tensor, tf.IndexedSlices) for tensor in tensors]
    slices = [tensor for tensor, sparse in zip(tensors, is_sparse, strict=True) if sparse]
    others = [tensor for tensor, sparse in zip(tensors, is_sparse, strict=True) if not sparse]
    if slices:
        if collective not in (Allreduce(Average), Allreduce(Sum)):
            raise NotImplementedError(
                "IndexedSlices take only op=Average or op=Sum, without scale factors. "
                "Make them dense first, with tf.convert_to_tensor or sparse_as_dense=True."
            )
        slices = _gather_slices(call._replace(kind=call.kind + ".sparse"), slices, collective.op)
    if others:
        others = _apply(call, collective, others, compression)
    return [(slices if sparse else others).pop(0) for sparse in is_sparse]


@unconverted
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The members' tensors combined by `op`; by default, averaged. Slices are gathered."""
    call = call_named("allreduce", name, process_set, tensor, ignore_name_scope)
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    return reduce_any(call, collective, [tensor], compression)[0]


@unconverted
def _allreduce(
    tensor: Any,
    name: str | None = None,
    op: int = Sum,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """The dense `allreduce` that libraries import from `mpi_ops`. It sums by default."""
    call = call_named("allreduce", name, process_set, tensor, ignore_name_scope)
    return _apply(call, Allreduce(op, prescale_factor, postscale_factor), [tensor])[0]


@unconverted
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> Any:
    """`allreduce` of several tensors in one message."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    if not tensors:
        return tensors
    call = call_named("grouped_allreduce", name, process_set, tensors[0], ignore_name_scope)
    return reduce_any(call, collective, tensors, compression)


@unconverted
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    horovod_gradient: bool = False,
) -> tf.Tensor:
    """The members' tensors joined along the first dimension, in which they may differ."""
    call = call_named("allgather", name, process_set, tensor, ignore_name_scope)
    return _apply(call, Allgather(horovod_gradient), [tensor])[0]


@unconverted
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    horovod_gradient: bool = False,
) -> list[tf.Tensor]:
    """`allgather` of several tensors in one message."""
    if not tensors:
        return []
    call = call_named("grouped_allgather", name, process_set, tensors[0], ignore_name_scope)
    return _apply(call, Allgather(horovod_gradient), tensors)


@unconverted
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    horovod_gradient: bool = False,
) -> tf.Tensor:
    """The root's tensor. `root_rank` is a global rank."""
    call = call_named("broadcast", name, process_set, tensor, ignore_name_scope)
    return _apply(call, Broadcast(root_rank, horovod_gradient=horovod_gradient), [tensor])[0]


@unconverted
def broadcast_(
    variables: Sequence[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Overwrite each variable with the root's, and return the new values."""
    variables = list(map(native, variables))
    if len({hasattr(variable, "handle") for variable in variables}) > 1:
        raise ValueError(
            "broadcast_ got both resource and reference variables. Use broadcast_variables."
        )
    return assign_from_root(variables, root_rank, name, process_set)


def assign_from_root(
    variables: Sequence[tf.Variable], root_rank: int, name: str | None, process_set: ProcessSet
) -> list[tf.Tensor]:
    if not variables:
        return []
    call = call_named("broadcast_", name, process_set)
    values = [tf.stop_gradient(dense(variable)) for variable in variables]
    values = _apply(call, Broadcast(root_rank), values)
    done = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    with tf.control_dependencies(done):
        return [tf.identity(value) for value in values]


@unconverted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to member r. With `splits`, also returns the splits received."""
    call = call_named("alltoall", name, process_set, tensor, ignore_name_scope)
    if splits is None:
        return FRAMEWORK.apply(call, Alltoall(), [dense(tensor)])[0]
    if tf.is_tensor(splits) and splits.dtype.base_dtype != tf.int32:
        raise TypeError(f"`splits` must be int32, not {splits.dtype.name}. Use tf.cast.")
    tensors, collective = [dense(tensor)], Alltoall(tf.convert_to_tensor(splits, tf.int32))
    return tuple(FRAMEWORK.apply(call, collective, tensors))


def _scatter(op: int, prescale: float, postscale: float, horovod_gradient: bool) -> Reducescatter:
    if op not in (Average, Sum):
        message = (
            f"reducescatter takes op=Average or op=Sum, not {OP_NAMES.get(op, op)}. "
            "Use allreduce and take a slice."
        )
        raise tf.errors.AbortedError(None, None, message)
    return Reducescatter(op, prescale, postscale, horovod_gradient)


@unconverted
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    horovod_gradient: bool = False,
) -> tf.Tensor:
    """This member's rows of the reduced tensor. Earlier members get any rows left over."""
    call = call_named("reducescatter", name, process_set, tensor, ignore_name_scope)
    collective = _scatter(op, prescale_factor, postscale_factor, horovod_gradient)
    return _apply(call, collective, [tensor], compression)[0]


@unconverted
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    horovod_gradient: bool = False,
) -> list[tf.Tensor]:
    """`reducescatter` of several tensors in one message."""
    if not tensors:
        return []
    call = call_named("grouped_reducescatter", None, process_set, tensors[0])
    collective = _scatter(op, prescale_factor, postscale_factor, horovod_gradient)
    return _apply(call, collective, tensors, compression)


@unconverted
def join() -> tf.Tensor:
    """Serve the others' reductions until all ranks have called this. Returns the last to call."""
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies([] if tf.executing_eagerly() else GraphState.of(graph).unordered):
        last, root = blocking_call(_join, [], [tf.int32, tf.int32], ordered=True)
    if shared := [] if tf.executing_eagerly() else _shared_globals(GraphState.of(graph)):
        update = tf.cond(tf.reshape(root, []) < 0, tf.no_op, partial(_catch_up, root, shared))
        with tf.control_dependencies([update]):
            last = tf.identity(last)
    last.set_shape([])
    return last


def _join() -> list[np.int32]:
    CATCH_UP.root = -1
    return [np.int32(joining.join()), np.int32(CATCH_UP.root)]


def _shared_globals(state: GraphState) -> list[tf.Variable]:
    """Those of a v1 graph that trains. A slot is named after the variable that it is for."""
    found = [v for v in tf.compat.v1.global_variables() if v.dtype.base_dtype != tf.string]
    local = tuple(f"{v.op.name}/" for v in found if any(key_of(v) in keys for keys in state.local))
    return [v for v in found if state.local and not f"{v.op.name}/".startswith(local)]


def _catch_up(root: tf.Tensor, variables: Sequence[tf.Variable]) -> tf.Operation:
    def send(rank: Array, *arrays: Array) -> Sequence[Array]:
        call = Call("broadcast_", "catch_up", global_process_set)
        return call.run(Broadcast(int(rank)), arrays).result

    mine = [variable.read_value() for variable in variables]
    values = blocking_call(send, [root, *mine], [each.dtype.base_dtype for each in mine])
    return tf.group([variable.assign(new) for variable, new in zip(variables, values, strict=True)])


def _set_size(set_id: int) -> int:
    sets = runtime.engine().sets
    if set_id not in sets:
        raise ValueError(f"No process set has the id {set_id}; the ids are {sorted(sets)}.")
    return len(sets[set_id])


def _included(set_id: int) -> int:
    if not runtime.is_initialized():
        return -1
    sets = runtime.engine().sets
    return int(runtime.rank() in sets[set_id]) if set_id in sets else -3


def _at_run_time(function: Callable[[], int], name: str | None) -> tf.Tensor:
    return tf.identity(quick_call(function, []), name=name)


@unconverted
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The size of a process set when the op runs, rather than when it is traced."""
    return _at_run_time(lambda: _set_size(process_set_id), name)


@unconverted
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 on a member and 0 elsewhere; -1 before `init()`, and -3 for an unknown set."""
    return _at_run_time(lambda: _included(process_set_id), name)


@unconverted
def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()` when the op runs."""
    return _at_run_time(runtime.rank, name)


@unconverted
def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()` when the op runs."""
    return _at_run_time(runtime.local_size, name)


@unconverted
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()` when the op runs."""
    return _at_run_time(runtime.local_rank, name)
