"""Carries GPU tensors past the callbacks of `bridge`, which can only see the host.

An op on the GPU puts the tensors on a shelf as arrays, the callback takes them and puts its results
there, and a last op on the GPU makes tensors of those. The ops are ordered by a token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.adapter import GPU, Array, DeviceArray, dlpack, gpu_count, runtime
from hvdp.adapter.packs import Pack
from hvdp.gradients.values import require_shape
from hvdp.tensorflow import bridge, compat

DEVICE_TYPE = "GPU"


def available() -> bool:
    """Whether to use the GPU path. It ignores where a tensor lies, so that all ranks agree."""
    return bool(tf.config.get_visible_devices(DEVICE_TYPE)) and gpu_count() > 0


def _place() -> str:
    """The rank's GPU. A script normally leaves only one visible; else the local rank picks."""
    count, engine = len(tf.config.list_logical_devices(DEVICE_TYPE)), runtime.current()
    return f"{DEVICE_TYPE}:{engine.job.local_rank % count if engine else 0}"


def _arrays_on(tensors: Sequence[tf.Tensor]) -> list[DeviceArray]:
    """Called eagerly, with the GPU as the current device.

    An export waits for TensorFlow's compute stream, so the side stream may use these at once.
    """
    export = tf.experimental.dlpack.to_dlpack
    gpu = dlpack.gpu_of(export(tf.zeros([1])))
    assert gpu is not None
    return dlpack.from_dlpack(gpu, [(export(t), t.shape, t.dtype.as_numpy_dtype) for t in tensors])


def _on_gpu(function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    place = _place()

    def body(*tensors: tf.Tensor) -> Any:
        # A py_function's body does not inherit the op's device, and would use the first GPU.
        with tf.device(place):
            return function(*tensors)

    with tf.device(None), tf.device(place):
        if tf.executing_eagerly():
            return bridge.translated(function, *map(tf.identity, inputs))
        outs = tf.py_function(bridge.unconverted(body), inputs, dtypes, name="hvdp_gpu")
    # In program order, a call would hold up all later ones while it waits for the other ranks.
    compat.run_independently([outs[0].op])
    return outs


class Shelf:
    """Holds the GPU arrays of one call. If a step fails, the next step replaces what it left."""

    def __init__(self) -> None:
        self._values: Sequence[DeviceArray | Array] = ()

    def put(self, values: Sequence[DeviceArray | Array]) -> np.int64:
        """Returns a token, on which the op that takes the values is made to depend."""
        self._values = values
        return np.int64(0)

    def look(self) -> Sequence[Any]:
        return self._values

    def take(self) -> Sequence[Any]:
        values, self._values = self._values, ()
        return values

    def clear(self) -> None:
        self._values = ()

    def put_tensors(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """A token, after which `take` gives the tensors' `DeviceArray`s."""

        def function(*given: tf.Tensor) -> list[tf.Tensor]:
            return [tf.constant(self.put(_arrays_on(given)))]

        return _on_gpu(function, [tf.stop_gradient(tensor) for tensor in tensors], [tf.int64])[0]

    def take_tensors(self, token: tf.Tensor, dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
        """Tensors on the GPU with the values that were put here."""

        def function(_: tf.Tensor) -> list[tf.Tensor]:
            values = self.take()
            # Tensors are immutable, but no other op can hold these yet, so they may be written to.
            outs = [tf.zeros(v.shape, dtype) for v, dtype in zip(values, dtypes, strict=True)]
            dlpack.copy_out(values, _arrays_on(outs))
            dlpack.await_results()
            return outs

        return list(_on_gpu(function, [token], dtypes))


def concatenate(pack: Pack, gradients: Sequence[Any]) -> tf.Tensor:
    """The pack's tensor, from the gradients of all positions."""
    with tf.device(None), tf.device(_place() if pack.specs[0].device == GPU else "CPU:0"):
        parts = []
        for at, spec in zip(pack.positions, pack.specs, strict=True):
            if gradients[at].shape.is_fully_defined():
                bridge.translated(require_shape, spec, gradients[at].shape)
            parts.append(tf.reshape(gradients[at], [spec.size]))
        return tf.cast(tf.concat(parts, 0), pack.wire_dtype)


def split(pack: Pack, flat: tf.Tensor) -> dict[int, tf.Tensor]:
    """The gradients in a pack's tensor, by position."""
    with tf.device(None), tf.device(_place() if pack.specs[0].device == GPU else "CPU:0"):
        flat = tf.cast(flat, pack.dtype)
        parts = tf.split(flat, pack.sizes) if len(pack.specs) > 1 else [flat]
        shaped = (tf.reshape(part, s.shape) for part, s in zip(parts, pack.specs, strict=True))
        return dict(zip(pack.positions, shaped, strict=True))


def collective_call(
    function: bridge.HostFunction,
    tensors: Sequence[tf.Tensor],
    more_dtypes: Sequence[tf.DType] = (),
    more_inputs: Sequence[tf.Tensor] = (),
) -> list[tf.Tensor]:
    """`blocking_call`, in which `tensors`, and a result for each, stay on the GPU if they can."""
    dtypes = [tensor.dtype.base_dtype for tensor in tensors]
    if not (available() and dlpack.stay_on_gpu(dtype.name for dtype in dtypes)):
        return bridge.blocking_call(function, [*tensors, *more_inputs], [*dtypes, *more_dtypes])

    shelf = Shelf()

    def through_shelf(_: Array, *more: Array) -> list[Any]:
        arrays = shelf.take()
        results = function(*arrays, *more)
        dlpack.await_results()  # TensorFlow reuses the memory of `arrays` once they are dropped
        return [shelf.put(results[: len(dtypes)]), *results[len(dtypes) :]]

    inputs = [shelf.put_tensors(tensors), *more_inputs]
    token, *rest = bridge.blocking_call(through_shelf, inputs, [tf.int64, *more_dtypes])
    return [*shelf.take_tensors(token, dtypes), *rest]
