"""TensorFlow as a `Framework`: differentiable collectives on dense tensors, and their names."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.adapter import Array, ProcessSet
from hvdp.adapter.collectives import Alltoall
from hvdp.adapter.framework import Call, Collective, Framework
from hvdp.tensorflow import bridge, compat, variables
from hvdp.tensorflow.device import collective_call

Tensors = Sequence[tf.Tensor]


def call_named(
    kind: str,
    name: str | None,
    process_set: ProcessSet,
    first: object = None,
    ignore_scope: bool = False,
) -> Call:
    """A graph runs its nodes in any order, so there no call can go by its number.

    One without a name is named after its `first` input instead.
    """
    if tf.executing_eagerly():
        return Call(kind, name, process_set)
    graph, *outer = bridge.graphs()
    if name is None:
        source = re.sub(r"\W", "_", getattr(first, "name", "constant"))
        name = f"Horovod{kind.title().replace('_', '')}_{source}"
        name += f"@{len(outer)}" if outer else ""  # may run beside a namesake in its caller
    scope = "" if ignore_scope else graph.get_name_scope()
    return _unique(Call(kind, f"{scope}/{name}" if scope else name, process_set))


def _unique(call: Call) -> Call:
    """Numbers a name that this graph has used already, since both calls may run at once."""
    if tf.executing_eagerly():
        return call
    names = bridge.GraphState.of(tf.compat.v1.get_default_graph()).names
    key = f"{call.process_set.process_set_id}.{call.kind}.{call.name}"
    names[key] += 1
    return call if names[key] == 1 else _unique(call._replace(name=f"{call.name}_{names[key] - 1}"))


def _backward(call: Call) -> Call:
    """The backward pass may be traced although the forward pass ran eagerly, without a name."""
    call = call.backward()
    return call_named(*call) if call.name is None else _unique(call)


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

    sources, chosen = [inputs[at] for at in which], [outs[at] for at in which]
    if tf.executing_eagerly():
        # tf.custom_gradient does the same, but takes longer than a small collective.
        with compat.stop_recording():
            results = list(map(tf.identity, chosen))
        compat.record_operation("hvdp", results, sources, backward)
    else:
        results = bridge.with_gradient(chosen, sources, backward)
    tied = dict(zip(which, results, strict=True))
    return [tied.get(at, out) for at, out in enumerate(outs)]


def _shaped(outs: Tensors, shapes: Sequence[tf.TensorShape], same_rows: bool = True) -> Tensors:
    """A graph knows nothing of the shapes that a callback returns, so it is told."""
    if not tf.executing_eagerly():
        for out, shape in zip(outs, shapes, strict=True):
            if same_rows:
                out.set_shape(shape)
            elif shape.rank:
                out.set_shape([None, *shape[1:]])
    return outs


class TensorFlow(Framework[tf.Tensor]):
    hook_for = staticmethod(bridge.hook_for)
    is_variable = staticmethod(variables.is_variable)
    key_of = staticmethod(variables.key_of)

    def apply(self, call: Call, collective: Collective, tensors: Tensors) -> Tensors:
        """`Alltoall` takes its splits as a tensor, and those received follow its result."""
        count, shapes = len(tensors), [tensor.shape for tensor in tensors]
        splits = collective.splits if isinstance(collective, Alltoall) else None

        def host(*arrays: Array) -> list[Any]:
            ready = collective if splits is None else Alltoall(arrays[-1])
            request = call.run(ready, arrays[:count])
            saved = map(np.array, ready.saved(request, arrays), ready.saved_dtypes)
            return [*request.result[:count], *saved]

        dtypes = list(map(tf.as_dtype, collective.saved_dtypes))
        outs = collective_call(host, tensors, dtypes, [] if splits is None else [splits])
        results, saved = _shaped(outs[:count], shapes, collective.keeps_shape), outs[count:]

        def rule(gradients: Tensors, which: list[int]) -> Tensors:
            given = dict(zip(which, gradients, strict=True))
            found = collective.backward(self, _backward(call), given, *saved)
            return _shaped(found, [shapes[at] for at in which])

        received = _shaped(saved[:1], [[None]]) if isinstance(collective, Alltoall) else ()
        return [*tie(tensors, results, rule), *received]

    def scale(self, tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        """Takes `IndexedSlices` too, and leaves them sparse."""
        return tf.math.scalar_mul(tf.cast(tf.reshape(factor, []), tensor.dtype), tensor)

    def keep_if(self, condition: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(condition, []), tensor, tf.zeros_like(tensor))

    def pad_rows(self, tensor: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([tf.reshape(count, [1]), tf.shape(tensor)[1:]], 0)
        return tf.concat([tensor, tf.zeros(shape, tensor.dtype)], 0)


FRAMEWORK = TensorFlow()
