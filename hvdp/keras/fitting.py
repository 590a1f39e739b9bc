"""Lets `fit` and `evaluate` take `hvd.batches`, in its own order and at the right epoch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hvdp.adapter import allgather_object
from hvdp.adapter.batches import Batches
from hvdp.adapter.dealing import count_rows
from hvdp.keras.compat import Callback, Layer


class _SetEpoch(Callback):
    """The epoch is that of an elastic state, or else counts on from one `fit` to the next."""

    _needs_batches = False

    def __init__(self, batches: Batches, others: list[Any]) -> None:
        super().__init__()
        self._batches = batches
        self._counters = [each for each in others if hasattr(each, "finished_epochs")]

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        counted = [counter.finished_epochs() for counter in self._counters]
        mine = counted[0] if counted else max(epoch, self._batches.epoch)
        self._batches.epoch = max(allgather_object(mine, "keras.batches"))  # a rank may be new

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._batches.epoch += 1


@functools.cache
def take_batches(package: Any) -> None:
    class Dealt(package.utils.Sequence):
        def __init__(self, batches: Batches, length: int) -> None:
            super().__init__()
            self._batches, self._length = batches, length

        def __len__(self) -> int:
            return self._length

        def __getitem__(self, number: int) -> Any:
            return self._batches[number]

    def evaluated(data: Any) -> Any:
        """Without an empty last batch, which would make the metrics NaN."""
        if not isinstance(data, Batches):
            is_harmless = package.backend.backend() == "tensorflow"
            return data if is_harmless else getattr(data, "without_empty_batches", data)
        return Dealt(data, len(data) - (len(data) > 1 and not count_rows(data[-1])))

    def taking(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(model: Layer, *args: Any, **kwargs: Any) -> Any:
            if all(evaluated(each) is each for each in (*args, *kwargs.values())):
                return original(model, *args, **kwargs)
            call = inspect.signature(original).bind(model, *args, **kwargs)
            given, x = call.arguments, call.arguments.get("x")
            given.update({name: evaluated(value) for name, value in given.items()})
            if original.__name__ == "fit" and given.get("x") is not x:
                given.update(x=x, shuffle=False)
                if isinstance(x, Batches):
                    others = list(given.get("callbacks") or ())
                    given.update(x=Dealt(x, len(x)), callbacks=[_SetEpoch(x, others), *others])
            return original(*call.args, **call.kwargs)

        return method

    package.Model.fit = taking(package.Model.fit)
    package.Model.evaluate = taking(package.Model.evaluate)


def with_a_row(package: Any, data: Any, size: Any) -> Any:
    """The batch, or if it has no samples, one row of zeros. `size` is a tensor in a graph."""
    if isinstance(size, int) and package.backend.backend() != "tensorflow":

        def zeros(array: Any) -> Any:
            is_empty = getattr(array, "shape", ())[:1] == (0,)
            return package.ops.zeros((1, *array.shape[1:]), array.dtype) if is_empty else array

        return package.tree.map_structure(zeros, data)
    import tensorflow as tf

    def padded(array: Any) -> Any:
        if not (isinstance(array, tf.Tensor) and array.shape.rank and not array.shape[0]):
            return array
        more = [[0, tf.cast(tf.equal(size, 0), tf.int32)], *[[0, 0]] * (array.shape.rank - 1)]
        longer = tf.pad(array, more, constant_values=tf.zeros((), array.dtype))
        return tf.ensure_shape(longer, [None, *array.shape[1:]])

    return tf.nest.map_structure(padded, data)
