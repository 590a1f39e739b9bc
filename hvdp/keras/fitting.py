"""Lets `fit` and `evaluate` take `hvd.batches`, and keeps the order of an epoch that is resumed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdp.adapter import Array, allgather_object, runtime
from hvdp.adapter.batches import Batches
from hvdp.adapter.dealing import columns, count_rows, map_columns, take_rows
from hvdp.keras.compat import Callback, Layer, is_shuffled

Arguments = dict[str, Any]


class _Shuffled:
    """A rank's own arrays in batches, whose order depends only on the rank and on `epoch`."""

    def __init__(self, data: tuple[Any, ...], length: int, batch_size: int) -> None:
        self.epoch, self._data, self._length, self._batch_size = 0, data, length, batch_size
        self._order: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return len(range(0, self._length, self._batch_size))

    def __getitem__(self, number: int) -> Any:
        if self._order[0] != self.epoch:
            generator = np.random.default_rng([runtime.rank(), self.epoch])
            self._order = self.epoch, generator.permutation(self._length)
        return take_rows(
            self._data, self._order[1][number * self._batch_size :][: self._batch_size]
        )


class _SetEpoch(Callback):
    """The epoch is that of an elastic state, or else counts on from one `fit` to the next."""

    _needs_batches = False

    def __init__(self, batches: Batches | _Shuffled, others: list[Any]) -> None:
        super().__init__()
        self._batches = batches
        self._counters = [each for each in others if hasattr(each, "finished_epochs")]

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        counted = [counter.finished_epochs() for counter in self._counters]
        mine = counted[0] if counted else max(epoch, self._batches.epoch)
        self._batches.epoch = max(allgather_object(mine, "keras.batches"))  # a rank may be new

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._batches.epoch += 1


def _in_lasting_order(package: Any, given: Arguments) -> _Shuffled:
    """Takes over the arrays that `fit` was given to shuffle, as it would do so anew on resuming."""
    parts = (given.pop(name, None) for name in ("x", "y", "sample_weight"))
    data = package.utils.pack_x_y_sample_weight(
        *(tuple(p) if type(p) is list else p for p in parts)
    )
    if not all(
        isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in columns(data)
    ):
        raise ValueError(
            "UpdateBatchStateCallback cannot tell which batches a resumed epoch has left, since "
            "this data is shuffled anew in each fit(). Give fit() NumPy arrays or hvd.batches of "
            "arrays, or data in a fixed order with shuffle=False. If an epoch is only a number of "
            "batches from a shuffled stream, say so with steps_per_epoch."
        )

    def cast(array: Array) -> Array:
        """Keras does this to the arrays that it batches itself."""
        is_float = array.dtype.kind == "f"
        return array.astype(package.backend.floatx(), copy=False) if is_float else array

    data, length = map_columns(cast, data), count_rows(data)
    if (share := given.pop("validation_split", 0)) and given.get("validation_data") is None:
        length = int(length * (1 - share))
        given["validation_data"] = map_columns(lambda array: array[length:], data)
    return _Shuffled(data, length, given.get("batch_size") or 32)


def _without_empty_batches(dataset: Any) -> Any:
    """The first one stays, since Keras needs a batch. A rank that has no sample does not count."""
    import tensorflow as tf

    def is_kept(number: tf.Tensor, batch: object) -> tf.Tensor:
        return (number == 0) | (tf.shape(tf.nest.flatten(batch)[0])[0] > 0)

    return dataset.enumerate().filter(is_kept).map(lambda _, batch: batch)


@functools.cache
def take_batches(package: Any) -> None:
    class Dealt(package.utils.Sequence):
        def __init__(self, batches: Batches | _Shuffled, length: int) -> None:
            super().__init__()
            self._batches, self._length = batches, length

        def __len__(self) -> int:
            return self._length

        def __getitem__(self, number: int) -> Any:
            return self._batches[number]

    def to_evaluate(given: Arguments, name: str = "x", bound: str = "steps") -> None:
        """An empty last batch would make the metrics NaN, except in a graph of TensorFlow's."""
        if isinstance(data := given.get(name), Batches):
            given[name] = Dealt(data, len(data) - (len(data) > 1 and not count_rows(data[-1])))
            if given.get(bound):  # tf-keras would never again read data that has run out once
                given[bound] = min(given[bound], len(given[name]))
        elif getattr(data, "is_dealt", False) and package.backend.backend() != "tensorflow":
            given[name] = _without_empty_batches(data)

    def to_fit(given: Arguments) -> None:
        x, listed = given.get("x"), given.get("callbacks") or ()
        others = list(getattr(listed, "callbacks", listed))
        if not (isinstance(x, Batches) or given.get("steps_per_epoch")):
            is_resumable = any(hasattr(each, "resumes_epochs") for each in others)
            if is_resumable and is_shuffled(x, given.get("shuffle", True)):
                x = _in_lasting_order(package, given)
        if isinstance(x, Batches | _Shuffled):
            given.update(
                x=Dealt(x, len(x)), shuffle=False, callbacks=[_SetEpoch(x, others), *others]
            )
        elif getattr(x, "is_dealt", False):
            given["shuffle"] = False  # or Keras would warn that it cannot
        to_evaluate(given, "validation_data", "validation_steps")

    def taking(original: Callable[..., Any], prepare: Callable[[Arguments], None]) -> Any:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def method(model: Layer, *args: Any, **kwargs: Any) -> Any:
            call = signature.bind(model, *args, **kwargs)
            prepare(call.arguments)
            return original(*call.args, **call.kwargs)

        return method

    package.Model.fit = taking(package.Model.fit, to_fit)
    package.Model.evaluate = taking(package.Model.evaluate, to_evaluate)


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
