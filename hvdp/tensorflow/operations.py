"""Collectives on lists of dense tensors, with their gradients, which are scaled as in Horovod."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from hvdp.core import calls, ops, runtime
from hvdp.core.arrays import Array
from hvdp.core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.core.communicator import Communicator
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import Request
from hvdp.tensorflow.bridge import Notes, graphs
from hvdp.tensorflow.device import collective_call

Tensors = Sequence[tf.Tensor]


class Call(NamedTuple):
    """How ranks recognise one collective."""

    kind: str
    name: str | None
    process_set: ProcessSet

    @classmethod
    def named(
        cls, kind: str, name: str | None, first: Any, ignore_scope: bool, process_set: ProcessSet
    ) -> Call:
        """A graph runs its nodes in any order, so there no call can go by its number."""
        if tf.executing_eagerly():
            return cls(kind, name, process_set)
        graph, *outer = graphs()
        if name is None:
            source = re.sub(r"\W", "_", getattr(first, "name", "constant"))
            name = f"Horovod{kind.title().replace('_', '')}_{source}"
            name += f"@{len(outer)}" if outer else ""  # may run beside a namesake in its caller
        scope = "" if ignore_scope else graph.get_name_scope()
        return cls(kind, f"{scope}/{name}" if scope else name, process_set)._unique()

    def _unique(self) -> Call:
        if tf.executing_eagerly():
            return self
        names = Notes.of(tf.compat.v1.get_default_graph()).names
        key = f"{self.process_set.process_set_id}.{self.kind}.{self.name}"
        names[key] += 1
        if names[key] == 1:
            return self
        return self._replace(name=f"{self.name}_{names[key] - 1}")._unique()

    def backward(self) -> Call:
        call = self._replace(kind=self.kind + ".grad")
        if self.name is None:
            return Call.named(call.kind, None, None, False, self.process_set)
        return call._unique()

    def run(self, make: Callable[[Communicator], Request]) -> Any:
        """The finished request. The lane is looked up now, as the job may have been resized."""
        comm = runtime.communicator(self.process_set)
        request = make(comm)
        calls.run(comm, request, self.kind, self.name)
        return request


def dense(value: Any) -> tf.Tensor:
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        remedy = "tf.sparse.to_dense(x)" if isinstance(value, tf.SparseTensor) else "x.to_tensor()"
        raise ValueError(
            f"A collective takes dense tensors and IndexedSlices, not a {type(value).__name__}. "
            f"Pass {remedy}, or use broadcast_object or allgather_object."
        )
    tensor = tf.convert_to_tensor(value)
    dtype = tensor.dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool):
        raise TypeError(
            f"A collective needs numbers or booleans, not {dtype.name}. "
            "For other values use broadcast_object or allgather_object."
        )
    return tensor


def _shaped(outs: Tensors, inputs: Tensors, same_rows: bool) -> Tensors:
    if not tf.executing_eagerly():
        for out, tensor in zip(outs, inputs, strict=True):
            if same_rows:
                out.set_shape(tensor.shape)
            elif tensor.shape.rank:
                out.set_shape([None, *tensor.shape[1:]])
    return outs


def tie(inputs: Tensors, outs: Tensors, rule: Callable[[Tensors, list[int]], Tensors]) -> Tensors:
    """Make computed `outs` differentiable. `rule` gets the gradients of some, and says which."""
    which = [at for at, out in enumerate(outs) if out.dtype.is_floating or out.dtype.is_complex]
    if not which:
        return outs

    def backward(*gradients: Any) -> Tensors:
        filled = [
            tf.zeros_like(outs[at]) if gradient is None else tf.convert_to_tensor(gradient)
            for at, gradient in zip(which, gradients, strict=True)
        ]
        return list(rule(filled, which))

    attach = tf.custom_gradient(lambda *_: ([outs[at] for at in which], backward))
    sources = [inputs[at] for at in which]
    if tf.executing_eagerly():
        results = attach(*sources)
    else:
        # In a graph, forward mode ignores a custom gradient, and would take the tangent for zero.
        with record.stop_recording():
            results = attach(*sources)
        record.record_operation("hvdp", results, sources, backward)
    tied = dict(zip(which, results, strict=True))
    return [tied.get(at, out) for at, out in enumerate(outs)]


def allreduce(
    call: Call, tensors: Tensors, op: int = ops.Average, pre: float = 1.0, post: float = 1.0
) -> Tensors:
    def host(*arrays: Array) -> Any:
        return call.run(lambda comm: Allreduce(comm, arrays, None, op, pre, post)).result

    outs = _shaped(collective_call(host, tensors), tensors, True)
    return tie(tensors, outs, lambda grads, _: allreduce(call.backward(), grads, op, pre, post))


def allgather(call: Call, tensors: Tensors) -> Tensors:
    def host(*arrays: Array) -> Any:
        request = call.run(lambda _: Allgather(arrays))
        me = request.comm.rank
        spans = [(sum(rows[:me]), sum(rows[: me + 1])) for rows in request.rows]
        return [*request.result, np.array(spans, np.int64)]

    *outs, spans = collective_call(host, tensors, [tf.int64])

    def rule(grads: Tensors, which: list[int]) -> Tensors:
        averages = zip(which, allreduce(call.backward(), grads), strict=True)
        mine = [grad[spans[at, 0] : spans[at, 1]] for at, grad in averages]
        return _shaped(mine, [tensors[at] for at in which], True)

    return tie(tensors, _shaped(outs, tensors, False), rule)


def broadcast(call: Call, tensors: Tensors, root_rank: int) -> Tensors:
    def host(*arrays: Array) -> Any:
        request = call.run(lambda comm: Broadcast(comm, arrays, None, root_rank))
        return [*request.result, np.bool_(request.comm.global_rank == root_rank)]

    *outs, is_root = collective_call(host, tensors, [tf.bool])

    def rule(grads: Tensors, _: list[int]) -> Tensors:
        keep = tf.reshape(is_root, [])
        return [tf.where(keep, g, tf.zeros_like(g)) for g in allreduce(call.backward(), grads)]

    return tie(tensors, _shaped(outs, tensors, True), rule)


def alltoall(call: Call, tensor: tf.Tensor, splits: tf.Tensor | None) -> Tensors:
    """The output and the received splits."""

    def host(array: Array, rows: Array | None = None) -> Any:
        return call.run(lambda comm: Alltoall(comm, array, rows)).result

    out, received = collective_call(host, [tensor], [tf.int32], [] if splits is None else [splits])
    received.set_shape([None])

    def rule(grads: Tensors, _: list[int]) -> Tensors:
        returned = alltoall(call.backward(), tf.cast(grads[0], tensor.dtype), received)[0]
        unsent = tf.zeros_like(tensor)[tf.shape(returned)[0] :]
        return _shaped([tf.concat([returned, unsent], 0)], [tensor], True)

    return [*tie([tensor], _shaped([out], [tensor], False), rule), received]


def reducescatter(call: Call, tensors: Tensors, op: int, pre: float, post: float) -> Tensors:
    if op not in (ops.Average, ops.Sum):
        message = (
            f"reducescatter takes op=Average or op=Sum, not {ops.OP_NAMES.get(op, op)}. "
            "Use allreduce and take a slice."
        )
        raise tf.errors.AbortedError(None, None, message)

    def host(*arrays: Array) -> Any:
        request = call.run(lambda comm: Reducescatter(comm, arrays, op, pre, post))
        factor = pre * post * (request.comm.size if op == ops.Sum else 1)
        return [*request.result, np.float64(factor)]

    *outs, factor = collective_call(host, tensors, [tf.float64])

    def rule(grads: Tensors, which: list[int]) -> Tensors:
        scaled = [grad * tf.cast(tf.reshape(factor, []), grad.dtype) for grad in grads]
        return _shaped(allgather(call.backward(), scaled), [tensors[at] for at in which], True)

    return tie(tensors, _shaped(outs, tensors, False), rule)
