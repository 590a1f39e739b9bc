"""Takes gradients through a pipeline of the core.

In a graph a round is three kinds of op. One opens it; one for each bucket starts it as soon as
its gradients exist, which overlaps the backward pass; one waits for them all.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.compression.catalogue import succeeding
from hvdp.core import lending
from hvdp.core.arguments import choose_groups
from hvdp.core.arrays import GPU, Array
from hvdp.core.buckets import Slot
from hvdp.core.gradients import Sparse
from hvdp.core.pipeline import Distribution, Gradient, Pipeline, slot_name
from hvdp.core.recycling import LARGE_BYTES
from hvdp.core.replicas import SAMPLED
from hvdp.errors import MismatchError
from hvdp.keras.sync_batch_norm import refuse_unsynchronized
from hvdp.tensorflow import bridge, device
from hvdp.tensorflow.operations import dense
from hvdp.tensorflow.variables import is_variable, native, tag_of

_uses = itertools.count(1)
_introduced: weakref.WeakSet[Pipeline] = weakref.WeakSet()


def distribution(
    label: str, compression: Any, num_groups: int, groups: Any, **settings: Any
) -> Distribution:
    chosen: Any = choose_groups(num_groups, groups, is_variable)
    if isinstance(chosen, list):
        chosen = [list(map(tag_of, group)) for group in chosen]
    make_reducer = partial(bridge.reducer_for, compression)
    return Distribution(label, make_reducer, groups=chosen, compression=compression, **settings)


def _slot(position: int, gradient: Any, variable: Any, generic: bool) -> Slot:
    variable = native(variable)
    if not variable.shape.is_fully_defined():
        raise ValueError(
            f"The shape of {variable.name} is not fixed, so its gradient cannot be fused. "
            "Reduce it with hvd.allreduce."
        )
    dtype = (variable if gradient is None else gradient).dtype.base_dtype.name
    name = f"grad_{position}" if generic else slot_name(position, variable.name)
    return Slot(dtype, tuple(variable.shape.as_list()), name)


def _prepared(how: Distribution, gradient: Any, make_dense: bool) -> Any:
    if gradient is None:
        return None
    if not isinstance(gradient, tf.IndexedSlices) or how.sparse_as_dense or make_dense:
        return dense(gradient)
    if how.passes > 1:
        raise ValueError(
            "IndexedSlices cannot add up over backward_passes_per_step. Pass sparse_as_dense=True."
        )
    return gradient


def _tensors(gradients: Sequence[Any]) -> list[tf.Tensor]:
    tensors = []
    for gradient in gradients:
        if isinstance(gradient, tf.IndexedSlices):
            tensors += [tf.cast(gradient.indices, tf.int64), gradient.values]
        elif gradient is not None:
            tensors.append(gradient)
    return tensors


def _lent(pipeline: Pipeline, gradients: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
    """The dense gradients that stay on the GPU, by position, and the rest with None for those."""
    if not any(pipeline.exchange.on_gpu):
        return {}, list(gradients)
    lent = {
        at: gradient
        for at, (slot, gradient) in enumerate(zip(pipeline.slots, gradients, strict=True))
        if slot.device == GPU and tf.is_tensor(gradient) and not _is_sparse(gradient)
    }
    return lent, [None if at in lent else gradient for at, gradient in enumerate(gradients)]


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def _cast(gradient: Any, dtype: Any) -> Any:
    if gradient is None or gradient.dtype == dtype:
        return gradient
    if not _is_sparse(gradient):
        return tf.cast(gradient, dtype)
    return tf.IndexedSlices(tf.cast(gradient.values, dtype), gradient.indices, gradient.dense_shape)


def _widths(gradients: Sequence[Any]) -> list[int]:
    """How many tensors each gradient is made of. Callbacks keep these, and so no graph."""
    return [0 if g is None else 2 if isinstance(g, tf.IndexedSlices) else 1 for g in gradients]


def _from_arrays(widths: Sequence[int], arrays: Sequence[Array]) -> Iterator[Gradient]:
    rest = iter(arrays)
    for width in widths:
        if width == 2:
            yield Sparse(next(rest).reshape(-1, 1), next(rest))
        else:
            yield next(rest) if width else None


def _slices(indices: tf.Tensor, values: tf.Tensor, slot: Slot, sent: Any) -> tf.IndexedSlices:
    indices.set_shape([None])
    values.set_shape([None, *slot.shape[1:]])
    if sent is None:
        return tf.IndexedSlices(values, indices, tf.constant(slot.shape, tf.int64))
    return tf.IndexedSlices(values, tf.cast(indices, sent.indices.dtype), sent.dense_shape)


def _use_compressor(pipeline: Pipeline, how: Distribution) -> None:
    """Tapes share a pipeline, yet two compressors of one class may do different things."""
    if how.compression is not pipeline.how.compression:
        exchange = pipeline.exchange
        pipeline.how, exchange.reducer = how, succeeding(exchange.reducer, how.make_reducer())


def _opener(
    pipeline: Pipeline,
    how: Distribution,
    final: bool,
    names: Sequence[str],
    shelves: Sequence[device.Shelf],
) -> Any:
    def release() -> None:
        for shelf in shelves:
            shelf.clear()

    def begin(*values: Array) -> int:
        _use_compressor(pipeline, how)
        settings = {name: value.item() for name, value in zip(names, values, strict=True)}
        pipeline.begin(final, **settings).release = release
        return 0

    return begin


def _exclusive(gradient: tf.Tensor, slot: Slot, zero: tf.Tensor) -> tf.Tensor:
    """The gradient in memory that nothing else sees: its own if possible, or else a copy.

    `zero` is known only at run time, so that this is neither folded nor merged with a twin.
    """
    with tf.device(None), tf.device("CPU:0"):
        return tf.raw_ops.Snapshot(input=tf.reshape(gradient, zero + tf.constant(slot.shape)))


def _starter(
    pipeline: Pipeline,
    number: int,
    widths: Sequence[int],
    lent: Sequence[int],
    owned: Sequence[int],
    shelf: device.Shelf,
) -> Any:
    def start(_: Array, *arrays: Array) -> int:
        given = dict(zip(pipeline.parts[number], _from_arrays(widths, arrays), strict=True))
        if lent:
            given.update(zip(lent, shelf.take(), strict=True))
        pipeline.round.start(number, list(given.values()), owned=owned)
        return 0

    return start


def _finisher(
    pipeline: Pipeline, widths: Sequence[int], lent: Sequence[int], shelf: device.Shelf
) -> Any:
    def finish(_: Array) -> list[Any]:
        results, due = pipeline.finish()
        arrays: list[Any] = []
        on_gpu: list[Any] = [results[at] for at in lent]
        for at in lent:
            results[at] = None
        for slot, width, result in zip(pipeline.slots, widths, results, strict=True):
            if isinstance(result, Sparse) and width:
                arrays += [result.indices.ravel(), result.values]
            elif width == 2:
                # It is dense on another rank.
                arrays += [np.arange(slot.shape[0], dtype=np.int64), np.asarray(result)]
            elif width:
                arrays.append(result)
            elif result is not None:
                raise MismatchError(
                    f"The gradient of variable {slot.name!r} is None in this rank's graph but not "
                    "on every rank. Pass unconnected_gradients='zero' to tape.gradient."
                )
        return [np.bool_(due), *([shelf.put(on_gpu)] if lent else []), *arrays]

    return finish


def _in_graph(
    pipeline: Pipeline,
    how: Distribution,
    gradients: Sequence[Any],
    final: bool,
    settings: dict[str, Any],
) -> tuple[list[Any], Any]:
    everything = _tensors(gradients)
    lent, gradients = _lent(pipeline, gradients)
    widths = _widths(gradients)
    # Only tf.function would otherwise open this round after a tape's round has ended.
    notes = bridge.Notes.of(tf.compat.v1.get_default_graph())
    after_tape = final and notes.has_tape and not tf.inside_function()
    notes.has_tape |= not final
    shelves = [device.Shelf() for _ in range(len(pipeline.parts) + 1)]  # the last is for results
    begin = _opener(pipeline, how, final, list(settings), shelves)
    with tf.control_dependencies(everything if after_tape else []):
        opened = bridge.quick_call(begin, [*settings.values()])
    started = []
    for number, part in enumerate(pipeline.parts):
        on_gpu = [at for at in part if at in lent]
        given, owned = [gradients[at] for at in part], []
        for index, at in enumerate(part):
            if widths[at] == 1 and pipeline.slots[at].nbytes >= LARGE_BYTES:
                given[index] = _exclusive(given[index], pipeline.slots[at], opened * (at + 1))
                owned.append(index)
        shelf = shelves[number]
        start = _starter(pipeline, number, [widths[at] for at in part], on_gpu, owned, shelf)
        inputs = [opened, *_tensors(given)]
        if on_gpu:
            with tf.control_dependencies([opened]):  # which clears the shelves of a failed step
                inputs.append(shelf.lend([lent[at] for at in on_gpu]))
        started.append(bridge.quick_call(start, inputs, stateful=False))
    dtypes = [tf.bool, tf.int64] if lent else [tf.bool]
    dtypes += [tensor.dtype.base_dtype for tensor in _tensors(gradients)]
    finish = _finisher(pipeline, widths, list(lent), shelves[-1])
    outs = iter(bridge.blocking_call(finish, [tf.stack(started)], dtypes, ordered=True))
    due, results = next(outs), []
    due.set_shape([])
    fetched = shelves[-1].fetch(next(outs), [g.dtype for g in lent.values()]) if lent else []
    for slot, width, sent in zip(pipeline.slots, widths, gradients, strict=True):
        if width == 2:
            results.append(_slices(next(outs), next(outs), slot, sent))
        else:
            results.append(next(outs) if width else None)
            if width:
                results[-1].set_shape(slot.shape)
    for at, result in zip(lent, fetched, strict=True):
        result.set_shape(pipeline.slots[at].shape)
        results[at] = result
    return results, due


def _eagerly(
    pipeline: Pipeline,
    how: Distribution,
    gradients: Sequence[Any],
    final: bool,
    settings: dict[str, Any],
) -> tuple[list[Any], bool]:
    _use_compressor(pipeline, how)
    shelf = device.Shelf()
    lent, on_host = _lent(pipeline, gradients)
    arrays = list(map(bridge.to_array, _tensors(on_host)))
    given = list(_from_arrays(_widths(on_host), arrays))
    if any(pipeline.exchange.on_gpu):  # even with nothing to lend, since this claims the GPU
        shelf.lend(list(lent.values()))
        for at, array in zip(lent, shelf.take(), strict=True):
            given[at] = array
    values = {name: bridge.to_array(value).item() for name, value in settings.items()}
    reduced, due = bridge.translated(partial(pipeline.run, given, final, **values))
    results = []
    for slot, sent, before, after in zip(pipeline.slots, gradients, given, reduced, strict=True):
        if after is None or after is before:
            results.append(sent)
        elif isinstance(after, Sparse):
            indices, rows = bridge.to_tensor(after.indices.ravel()), bridge.to_tensor(after.values)
            results.append(_slices(indices, rows, slot, sent))
        elif slot.device == GPU:
            results += shelf.fetch(shelf.put([after]), [tf.as_dtype(slot.dtype)])
        else:
            results.append(bridge.to_tensor(after))
    return results, due


def _first_values(variables: Sequence[weakref.ref[tf.Variable]], position: int) -> Array | None:
    """Also for a callback, which thus adds no op to the graph."""
    variable = variables[position]()
    if variable is None:
        return None
    with bridge.eager_mode():
        value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
        return bridge.to_array(tf.reshape(value, [-1])[:SAMPLED])


def _knowing(pipeline: Pipeline, variables: Sequence[Any]) -> Pipeline:
    """Does what is needed once for each pipeline."""
    if pipeline in _introduced:
        return pipeline
    if pipeline.exchange.bind() is not None:
        refuse_unsynchronized(v for v in variables if tag_of(v) not in pipeline.how.local)
    if tf.compat.v1.executing_eagerly_outside_functions():  # or only a session could read them
        # A tape's pipeline lives as long as its first variable, and must not keep the others.
        pipeline.show_weights(partial(_first_values, [weakref.ref(native(v)) for v in variables]))
    _introduced.add(pipeline)
    return pipeline


def mark_reduced(how: Distribution, gradients: Sequence[Any]) -> None:
    """Spare an optimizer the check, if it is handed these very tensors."""
    for gradient in gradients:
        if gradient is not None:
            gradient._hvdp_reduced = how.process_set


def reduce_gradients(
    how: Distribution,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    final: bool = True,
    generic_names: bool = False,
    **settings: Any,
) -> tuple[list[Any], Any]:
    """The reduced gradients, and whether an update is due. `settings` go to `Pipeline.begin`."""
    adding = how.passes > 1 or "due" in settings
    given = [gradient for gradient in gradients if gradient is not None]
    sets = {getattr(gradient, "_hvdp_reduced", None) for gradient in given}
    if final and not adding and sets == {how.process_set}:
        return list(gradients), True
    gradients = [_prepared(how, gradient, "due" in settings) for gradient in gradients]
    pairs = enumerate(zip(gradients, variables, strict=True))
    slots = [_slot(position, *pair, generic_names) for position, pair in pairs]
    # A v1 graph may run two reductions of the same variables side by side.
    use = 0 if tf.executing_eagerly() or tf.inside_function() else next(_uses)
    tags = list(map(tag_of, variables))
    settings = {name: tf.convert_to_tensor(value) for name, value in settings.items()}
    run = _eagerly if tf.executing_eagerly() else _in_graph
    if not device.available():
        pipeline = _knowing(how.pipeline(slots, tags, use), variables)
        return run(pipeline, how, gradients, final, settings)
    placed = lending.gpu_slots(how, slots, tags, narrow=not adding)
    narrowed = [_cast(each, slot.dtype) for each, slot in zip(gradients, placed, strict=True)]
    pipeline = _knowing(how.pipeline(placed, tags, use), variables)
    results, due = run(pipeline, how, narrowed, final, settings)
    return [_cast(each, slot.dtype) for each, slot in zip(results, slots, strict=True)], due
