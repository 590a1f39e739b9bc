"""Carries GPU tensors past the callbacks of `bridge`, which can only see the host.

An op on the GPU puts the tensors aside and yields a ticket, the callback exchanges that for
arrays and its results for another ticket, and a last op on the GPU makes tensors of those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.core import lending, runtime
from hvdp.tensorflow import bridge
from hvdp.transport.cuda import gpu_count
from hvdp.transport.device import DeviceArray

DEVICE_TYPE = "GPU"

_aside: dict[int, Sequence[Any]] = {}
_tickets = itertools.count()


def available() -> bool:
    """The same for all tensors, wherever they lie, so that all ranks choose alike."""
    return bool(tf.config.get_visible_devices(DEVICE_TYPE)) and gpu_count() > 0


def _place() -> str:
    """A script normally shows a rank one GPU."""
    count, engine = len(tf.config.list_logical_devices(DEVICE_TYPE)), runtime.current()
    return f"{DEVICE_TYPE}:{engine.job.local_rank % count if engine else 0}"


def _borrow(tensors: Sequence[tf.Tensor]) -> list[DeviceArray]:
    """Called eagerly, with the GPU as the current device."""
    export = tf.experimental.dlpack.to_dlpack
    gpu = lending.gpu_of(export(tf.zeros([1])))
    assert gpu is not None
    return lending.borrow(gpu, [(export(t), t.shape, t.dtype.as_numpy_dtype) for t in tensors])


def _on_gpu(function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    with tf.device(None), tf.device(_place()):
        if tf.executing_eagerly():
            return bridge.translated(function, *map(tf.identity, inputs))
        outs = tf.py_function(bridge.unconverted(function), inputs, dtypes, name="hvdp_gpu")
    # In program order, a call would hold up all later ones while it waits for the other ranks.
    order = getattr(tf.compat.v1.get_default_graph(), "experimental_acd_manager", None)
    if order is not None:
        order.run_independently(outs[0].op)
    return outs


def put_aside(values: Sequence[Any]) -> np.int64:
    ticket = next(_tickets)
    _aside[ticket] = values
    return np.int64(ticket)


def take(ticket: Any) -> Sequence[Any]:
    return _aside.pop(int(ticket))


def lend(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """A ticket, for which `take` gives the tensors' `DeviceArray`s."""

    def function(*given: tf.Tensor) -> list[tf.Tensor]:
        return [tf.constant(put_aside(_borrow(given)))]

    return _on_gpu(function, [tf.stop_gradient(tensor) for tensor in tensors], [tf.int64])[0]


def fetch(ticket: tf.Tensor, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    """Tensors on the GPU with the values that were put aside."""

    def function(number: tf.Tensor) -> list[tf.Tensor]:
        values = take(number)
        # Nothing has seen these yet, so they may be written to.
        outs = [tf.zeros(value.shape, dtype) for value, dtype in zip(values, dtypes, strict=True)]
        lending.deliver(values, _borrow(outs))
        return outs

    return list(_on_gpu(function, [ticket], dtypes))


def collective_call(
    function: bridge.HostFunction,
    tensors: Sequence[tf.Tensor],
    more_dtypes: Sequence[tf.DType] = (),
    more_inputs: Sequence[tf.Tensor] = (),
) -> list[tf.Tensor]:
    """`blocking_call`, in which `tensors`, and a result for each, stay on the GPU if they can."""
    dtypes = [tensor.dtype.base_dtype for tensor in tensors]
    if not (available() and lending.lendable(dtype.name for dtype in dtypes)):
        return bridge.blocking_call(function, [*tensors, *more_inputs], [*dtypes, *more_dtypes])

    def with_tickets(ticket: Any, *more: Any) -> list[Any]:
        results = function(*take(ticket), *more)
        return [put_aside(results[: len(dtypes)]), *results[len(dtypes) :]]

    inputs = [lend(tensors), *more_inputs]
    ticket, *rest = bridge.blocking_call(with_tickets, inputs, [tf.int64, *more_dtypes])
    return [*fetch(ticket, dtypes), *rest]
