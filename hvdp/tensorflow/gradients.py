"""Takes gradients through a store of the core.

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

from hvdp.adapter import dlpack
from hvdp.compression.catalogue import succeeding
from hvdp.core.arrays import GPU, Array
from hvdp.errors import MismatchError
from hvdp.gradients.arguments import choose_groups
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.buffers import LARGE_BYTES, Gradient
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, spec_name
from hvdp.gradients.replicas import SAMPLED
from hvdp.keras.sync_batch_norm import refuse_unsynchronized
from hvdp.tensorflow import bridge, device
from hvdp.tensorflow.operations import dense
from hvdp.tensorflow.variables import is_variable, key_of, native

_uses = itertools.count(1)
_introduced: weakref.WeakSet[FunctionalStore] = weakref.WeakSet()


def distribution(
    label: str, compression: Any, num_groups: int, groups: Any, **settings: Any
) -> ReducerOptions:
    chosen: Any = choose_groups(num_groups, groups, is_variable)
    if isinstance(chosen, list):
        chosen = [list(map(key_of, group)) for group in chosen]
    make_hook = partial(bridge.hook_for, compression)
    return ReducerOptions(label, make_hook, groups=chosen, compression=compression, **settings)


def _spec(position: int, gradient: Any, variable: Any, generic: bool) -> TensorSpec:
    variable = native(variable)
    if not variable.shape.is_fully_defined():
        raise ValueError(
            f"The shape of {variable.name} is not fixed, so its gradient cannot be fused. "
            "Reduce it with hvd.allreduce."
        )
    dtype = (variable if gradient is None else gradient).dtype.base_dtype.name
    name = f"grad_{position}" if generic else spec_name(position, variable.name)
    return TensorSpec(dtype, tuple(variable.shape.as_list()), name)


def _prepared(options: ReducerOptions, gradient: Any, make_dense: bool) -> Any:
    if gradient is None:
        return None
    if not isinstance(gradient, tf.IndexedSlices) or options.sparse_as_dense or make_dense:
        return dense(gradient)
    if options.passes > 1:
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


def _lent(store: FunctionalStore, gradients: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
    """The dense gradients that stay on the GPU, by position, and the rest with None for those."""
    if not store.on_gpu:
        return {}, list(gradients)
    lent = {
        at: gradient
        for at, (spec, gradient) in enumerate(zip(store.specs, gradients, strict=True))
        if spec.device == GPU and tf.is_tensor(gradient) and not _is_sparse(gradient)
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


def _slices(indices: tf.Tensor, values: tf.Tensor, spec: TensorSpec, sent: Any) -> tf.IndexedSlices:
    indices.set_shape([None])
    values.set_shape([None, *spec.shape[1:]])
    if sent is None:
        return tf.IndexedSlices(values, indices, tf.constant(spec.shape, tf.int64))
    return tf.IndexedSlices(values, tf.cast(indices, sent.indices.dtype), sent.dense_shape)


def _use_compressor(store: FunctionalStore, options: ReducerOptions) -> None:
    """Tapes share a store, yet two compressors of one class may do different things."""
    if options.compression is not store.options.compression:
        store.use_options(options, succeeding(store.reducer.hook, options.make_hook()))


def _opener(
    store: FunctionalStore,
    options: ReducerOptions,
    final: bool,
    names: Sequence[str],
    shelves: Sequence[device.Shelf],
) -> Any:
    def release() -> None:
        for shelf in shelves:
            shelf.clear()

    def begin(*values: Array) -> int:
        _use_compressor(store, options)
        settings = {name: value.item() for name, value in zip(names, values, strict=True)}
        store.begin(final, release=release, **settings)
        return 0

    return begin


def _exclusive(gradient: tf.Tensor, spec: TensorSpec, zero: tf.Tensor) -> tf.Tensor:
    """The gradient in memory that nothing else sees: its own if possible, or else a copy.

    `zero` is known only at run time, so that this is neither folded nor merged with a twin.
    """
    with tf.device(None), tf.device("CPU:0"):
        return tf.raw_ops.Snapshot(input=tf.reshape(gradient, zero + tf.constant(spec.shape)))


def _starter(
    store: FunctionalStore,
    number: int,
    widths: Sequence[int],
    lent: Sequence[int],
    owned: Sequence[int],
    shelf: device.Shelf,
) -> Any:
    def start(_: Array, *arrays: Array) -> int:
        given = dict(zip(store.parts[number], _from_arrays(widths, arrays), strict=True))
        if lent:
            given.update(zip(lent, shelf.take(), strict=True))
        store.start(number, list(given.values()), owned=owned)
        return 0

    return start


def _finisher(
    store: FunctionalStore, widths: Sequence[int], lent: Sequence[int], shelf: device.Shelf
) -> Any:
    def finish(_: Array) -> list[Any]:
        results, due = store.finish()
        arrays: list[Any] = []
        on_gpu: list[Any] = [results[at] for at in lent]
        for at in lent:
            results[at] = None
        for spec, width, result in zip(store.specs, widths, results, strict=True):
            if isinstance(result, Sparse) and width:
                arrays += [result.indices.ravel(), result.values]
            elif width == 2:
                # It is dense on another rank.
                arrays += [np.arange(spec.shape[0], dtype=np.int64), np.asarray(result)]
            elif width:
                arrays.append(result)
            elif result is not None:
                raise MismatchError(
                    f"The gradient of variable {spec.name!r} is None in this rank's graph but not "
                    "on every rank. Pass unconnected_gradients='zero' to tape.gradient."
                )
        return [np.bool_(due), *([shelf.put(on_gpu)] if lent else []), *arrays]

    return finish


def _in_graph(
    store: FunctionalStore,
    options: ReducerOptions,
    gradients: Sequence[Any],
    final: bool,
    settings: dict[str, Any],
) -> tuple[list[Any], Any]:
    everything = _tensors(gradients)
    lent, gradients = _lent(store, gradients)
    widths = _widths(gradients)
    # Only tf.function would otherwise open this round after a tape's round has ended.
    notes = bridge.Notes.of(tf.compat.v1.get_default_graph())
    after_tape = final and notes.has_tape and not tf.inside_function()
    notes.has_tape |= not final
    shelves = [device.Shelf() for _ in range(len(store.parts) + 1)]  # the last is for results
    begin = _opener(store, options, final, list(settings), shelves)
    with tf.control_dependencies(everything if after_tape else []):
        opened = bridge.quick_call(begin, [*settings.values()])
    started = []
    for number, part in enumerate(store.parts):
        on_gpu = [at for at in part if at in lent]
        given, owned = [gradients[at] for at in part], []
        for index, at in enumerate(part):
            if widths[at] == 1 and store.specs[at].nbytes >= LARGE_BYTES:
                given[index] = _exclusive(given[index], store.specs[at], opened * (at + 1))
                owned.append(index)
        shelf = shelves[number]
        start = _starter(store, number, [widths[at] for at in part], on_gpu, owned, shelf)
        inputs = [opened, *_tensors(given)]
        if on_gpu:
            with tf.control_dependencies([opened]):  # which clears the shelves of a failed step
                inputs.append(shelf.lend([lent[at] for at in on_gpu]))
        started.append(bridge.quick_call(start, inputs, stateful=False))
    dtypes = [tf.bool, tf.int64] if lent else [tf.bool]
    dtypes += [tensor.dtype.base_dtype for tensor in _tensors(gradients)]
    finish = _finisher(store, widths, list(lent), shelves[-1])
    outs = iter(bridge.blocking_call(finish, [tf.stack(started)], dtypes, ordered=True))
    due, results = next(outs), []
    due.set_shape([])
    fetched = shelves[-1].fetch(next(outs), [g.dtype for g in lent.values()]) if lent else []
    for spec, width, sent in zip(store.specs, widths, gradients, strict=True):
        if width == 2:
            results.append(_slices(next(outs), next(outs), spec, sent))
        else:
            results.append(next(outs) if width else None)
            if width:
                results[-1].set_shape(spec.shape)
    for at, result in zip(lent, fetched, strict=True):
        result.set_shape(store.specs[at].shape)
        results[at] = result
    return results, due


def _eagerly(
    store: FunctionalStore,
    options: ReducerOptions,
    gradients: Sequence[Any],
    final: bool,
    settings: dict[str, Any],
) -> tuple[list[Any], bool]:
    _use_compressor(store, options)
    shelf = device.Shelf()
    lent, on_host = _lent(store, gradients)
    arrays = list(map(bridge.to_array, _tensors(on_host)))
    given = list(_from_arrays(_widths(on_host), arrays))
    if store.on_gpu:  # even with nothing to lend, since this claims the GPU
        shelf.lend(list(lent.values()))
        for at, array in zip(lent, shelf.take(), strict=True):
            given[at] = array
    values = {name: bridge.to_array(value).item() for name, value in settings.items()}
    reduced, due = bridge.translated(partial(store.run, given, final, **values))
    results = []
    for spec, sent, before, after in zip(store.specs, gradients, given, reduced, strict=True):
        if after is None or after is before:
            results.append(sent)
        elif isinstance(after, Sparse):
            indices, rows = bridge.to_tensor(after.indices.ravel()), bridge.to_tensor(after.values)
            results.append(_slices(indices, rows, spec, sent))
        elif spec.device == GPU:
            results += shelf.fetch(shelf.put([after]), [tf.as_dtype(spec.dtype)])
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


def _knowing(store: FunctionalStore, variables: Sequence[Any]) -> FunctionalStore:
    """Does what is needed once for each store."""
    if store in _introduced:
        return store
    if store.reducer.bind() is not None:
        refuse_unsynchronized(v for v in variables if key_of(v) not in store.options.local)
    if tf.compat.v1.executing_eagerly_outside_functions():  # or only a session could read them
        # A tape's store lives as long as its first variable, and must not keep the others.
        store.show_weights(partial(_first_values, [weakref.ref(native(v)) for v in variables]))
    _introduced.add(store)
    return store


def _order_in_graph(gradients: Sequence[Any]) -> list[int]:
    """The positions by the longest chain of ops that leads to each gradient.

    Unlike the order in which they really arrive, this is the same in every run.
    """
    depths: dict[tf.Operation, int] = {}
    for op in tf.compat.v1.get_default_graph().get_operations():
        depths[op] = 1 + max((depths.get(each.op, 0) for each in op.inputs), default=0)
    ranked = [depths.get(getattr(gradient, "op", None), 0) for gradient in gradients]
    return sorted(range(len(gradients)), key=lambda at: (ranked[at], -at))


def mark_reduced(options: ReducerOptions, gradients: Sequence[Any]) -> None:
    """Spare an optimizer the check, if it is handed these very tensors."""
    for gradient in gradients:
        if gradient is not None:
            gradient._hvdp_reduced = options.process_set


def reduce_gradients(
    options: ReducerOptions,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    final: bool = True,
    generic_names: bool = False,
    **settings: Any,
) -> tuple[list[Any], Any]:
    """The reduced gradients, and whether an update is due. `settings` go to the store's `begin`."""
    adding = options.passes > 1 or "due" in settings
    given = [gradient for gradient in gradients if gradient is not None]
    sets = {getattr(gradient, "_hvdp_reduced", None) for gradient in given}
    if final and not adding and sets == {options.process_set}:
        return list(gradients), True
    gradients = [_prepared(options, gradient, "due" in settings) for gradient in gradients]
    pairs = enumerate(zip(gradients, variables, strict=True))
    specs = [_spec(position, *pair, generic_names) for position, pair in pairs]
    # A v1 graph may run two reductions of the same variables side by side.
    use = 0 if tf.executing_eagerly() or tf.inside_function() else next(_uses)
    keys = list(map(key_of, variables))
    settings = {name: tf.convert_to_tensor(value) for name, value in settings.items()}
    order = () if tf.executing_eagerly() else _order_in_graph(gradients)
    run = _eagerly if tf.executing_eagerly() else _in_graph
    if not device.available():
        store = _knowing(options.store(specs, keys, use, order), variables)
        return run(store, options, gradients, final, settings)
    placed = dlpack.gpu_specs(options, specs, keys, narrow=not adding)
    narrowed = [_cast(each, spec.dtype) for each, spec in zip(gradients, placed, strict=True)]
    store = _knowing(options.store(placed, keys, use, order), variables)
    results, due = run(store, options, narrowed, final, settings)
    return [_cast(each, spec.dtype) for each, spec in zip(results, specs, strict=True)], due
