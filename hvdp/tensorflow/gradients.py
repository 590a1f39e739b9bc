"""Takes gradients through a `FunctionalStore`, eagerly or from a graph.

In a graph a pass is three kinds of op. One begins it; one for each of the store's parts hands that
over as soon as its gradients exist; one waits for them all. On the host that overlaps the backward
pass. On a GPU it hardly does, since handing a tensor over waits for all kernels that are queued.
"""

from __future__ import annotations

import itertools
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdp.adapter import GPU, Array, DeviceArray, dlpack, runtime
from hvdp.adapter.packs import Pack, plan_packs
from hvdp.adapter.stores import mean_over_ranks, store_for
from hvdp.compression.applied import Sample, TapeHook, stride
from hvdp.compression.catalogue import succeeding
from hvdp.errors import MismatchError
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.buffers import LARGE_BYTES
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, VariableKey
from hvdp.keras.sync_batch_norm import refuse_unsynchronized
from hvdp.tensorflow import bridge, compat, device
from hvdp.tensorflow.operations import FRAMEWORK, Tensors, dense
from hvdp.tensorflow.replica import SessionReplica, TensorFlowReplica, values_of
from hvdp.tensorflow.variables import key_of, native

_NONE, _DENSE, _SLICES, _ON_GPU, _PACKED = range(5)
"""The forms in which a gradient crosses to the store."""

_PACKED_BYTES = 32 << 10  # two more copies of a larger gradient cost more than its own crossing
_V1_STEPS_BETWEEN = 32
"""How often a v1 graph makes digests of its variables."""
_uses = itertools.count(1)
known_stores: weakref.WeakSet[FunctionalStore] = weakref.WeakSet()


def _form(gradient: Any, spec: TensorSpec) -> int:
    if gradient is None:
        return _NONE
    if isinstance(gradient, tf.IndexedSlices):
        return _SLICES
    return _ON_GPU if spec.device == GPU else _DENSE


def _tensors(gradients: Iterable[Any]) -> list[tf.Tensor]:
    tensors = []
    for gradient in gradients:
        if isinstance(gradient, tf.IndexedSlices):
            tensors += [tf.cast(gradient.indices, tf.int64), gradient.values]
        elif gradient is not None:
            tensors.append(gradient)
    return tensors


def _slices(indices: tf.Tensor, values: tf.Tensor, spec: TensorSpec, sent: Any) -> tf.IndexedSlices:
    indices.set_shape([None])
    values.set_shape([None, *spec.shape[1:]])
    if sent is None:
        return tf.IndexedSlices(values, indices, tf.constant(spec.shape, tf.int64))
    return tf.IndexedSlices(values, tf.cast(indices, sent.indices.dtype), sent.dense_shape)


class _Sampler:
    """Samples the weights whose gradients a tape's codec compresses. It keeps none alive."""

    def __init__(self, store: FunctionalStore, variables: Sequence[tf.Variable]) -> None:
        hook = store.reducer.hook
        self._variables = {
            spec.name: weakref.ref(variable)
            for spec, variable in zip(store.specs, variables, strict=True)
            if isinstance(hook, TapeHook) and hook.compresses(spec)
        }
        self._is_readable = tf.compat.v1.executing_eagerly_outside_functions()

    def tensors(self) -> Tensors:
        """As inputs of a graph's op, these follow the graph's own updates of the weights."""
        found = [reference() for reference in self._variables.values()]
        flat = [tf.reshape(each, [-1]) for each in found if each is not None]
        return [tf.cast(each[:: stride(each.shape[0])], tf.float64) for each in flat]

    def sample(self, arrays: Iterable[Array]) -> Sample:
        return dict(zip(self._variables, map(np.array, arrays), strict=True))

    def read(self) -> Sample | None:
        with compat.eager_mode():
            tensors = self.tensors() if self._is_readable else []
            return self.sample(tensors) if len(tensors) == len(self._variables) else None


class _Pass:
    """The host's side of a pass. A graph's callbacks keep it, so it holds none of the tensors.

    Gradients on the host cross as arguments of the callbacks, the small ones of a graph in packs.
    Those on the GPU cross in packs on shelves: one for each part, and a last one for the results.
    TensorFlow's threads may run several `start`s at once; each touches only its own shelf, and the
    store has a lock.
    """

    def __init__(
        self,
        store: FunctionalStore,
        options: ReducerOptions,
        gradients: Sequence[Any],
        variables: Sequence[tf.Variable],
        final: bool,
    ) -> None:
        self.store, self._options, self.final = store, options, final
        self.sampler = _Sampler(store, variables)
        replica = store.reducer.joining
        self.replica = replica if isinstance(replica, TensorFlowReplica) else None
        self.steady: frozenset[VariableKey] | None = None
        """In a graph, the variables whose updates cannot run at the same time as `finish`."""
        self.forms = list(map(_form, gradients, store.specs))
        self.everything = range(len(gradients))
        on_gpu = (at for at, form in enumerate(self.forms) if form == _ON_GPU)
        self.packs = plan_packs(store, {at: gradients[at].dtype.base_dtype.name for at in on_gpu})
        small = {
            at: spec.dtype
            for at, spec in enumerate(() if tf.executing_eagerly() else store.specs)
            if self.forms[at] == _DENSE and spec.nbytes < _PACKED_BYTES
        }
        self.host_packs = plan_packs(store, small, on_host=True)
        for at in (at for pack in self.host_packs for at in pack.positions):
            self.forms[at] = _PACKED
        self.shelves = [device.Shelf() for _ in range(len(store.parts) + 1)]

    def on_host(self, gradients: Sequence[Any], positions: Sequence[int]) -> Tensors:
        """The tensors of those gradients that cross on the host, each by itself."""
        return _tensors(gradients[at] for at in positions if self.forms[at] in (_DENSE, _SLICES))

    def merge(
        self,
        on_host: Iterable[Array],
        packed: Iterable[tuple[Pack, DeviceArray | Array]],
        positions: Sequence[int],
    ) -> list[Any]:
        """The gradients as the store takes them, from the arrays of the tensors that crossed."""
        arrays, gradients = iter(on_host), dict[int, Any]()
        for pack, flat in packed:
            gradients |= pack.split(flat)
        for at in positions:
            if self.forms[at] == _SLICES:
                gradients[at] = Sparse(next(arrays).reshape(-1, 1), next(arrays))
            elif self.forms[at] == _DENSE:
                gradients[at] = next(arrays)
        return list(map(gradients.get, positions))

    def prepare(self, names: Sequence[str], values: Sequence[Array]) -> dict[str, Any]:
        """The settings with these names. The sampler's tensors follow them in `values`."""
        store, options = self.store, self._options
        if self.replica:
            self.replica.steady = self.steady
        # Tapes share a store, yet two compressors of one class may do different things.
        if options.compression is not store.options.compression:
            store.use_options(options, succeeding(store.reducer.hook, options.make_hook()))
        if isinstance(hook := store.reducer.hook, TapeHook):
            hook.observe(self.sampler.sample(values[len(names) :]), self.sampler.read)
        return {name: value.tolist() for name, value in zip(names, values, strict=False)}

    def begin(self, names: Sequence[str], *values: Array) -> int:
        """Returns 1 if a v1 graph is to make digests, as it first is in the second step."""
        self.store.begin(self.final, release=self._clear_shelves, **self.prepare(names, values))
        return self.store.reducer.steps % _V1_STEPS_BETWEEN

    def _clear_shelves(self) -> None:
        for shelf in self.shelves:
            shelf.clear()

    def start(self, number: int, owned: Sequence[int], _: Array, *arrays: Array) -> int:
        on_gpu = zip(_of_part(self.packs, number), self.shelves[number].look(), strict=True)
        small = list(zip(_of_part(self.host_packs, number), arrays, strict=False))
        gradients = self.merge(arrays[len(small) :], [*on_gpu, *small], self.store.parts[number])
        self.store.start(number, gradients, owned=owned)
        return 0

    def finish(self, started: Array, *statistics: Array) -> list[Any]:
        """Whether an update is due, the last shelf's token, the results, and the statistics' mean.

        A graph's structure is fixed, so each result must have the form of its gradient.
        """
        if isinstance(replica := self.store.reducer.replicas.replica, SessionReplica):
            replica.take(started[len(self.store.parts) :])
        results, due = self.store.finish()
        if self.packs:
            try:  # TensorFlow reuses the memory of the parts once their shelves are cleared
                dlpack.await_results()
            finally:
                self._clear_shelves()
        on_host: list[Any] = [pack.join(results, None) for pack in self.host_packs]
        for spec, form, result in zip(self.store.specs, self.forms, results, strict=True):
            if form == _NONE:
                if result is not None:
                    raise MismatchError(
                        f"The gradient of variable {spec.name!r} is None in this rank's graph but "
                        "not on every rank. Pass unconnected_gradients='zero' to tape.gradient."
                    )
            elif form == _DENSE:
                on_host.append(result)
            elif isinstance(result, Sparse):
                on_host += [result.indices.ravel(), result.values]
            elif form == _SLICES:  # it is dense on another rank
                on_host += [np.arange(spec.shape[0], dtype=np.int64), np.asarray(result)]
        on_host += [mean_over_ranks(self.store, each) if due else each for each in statistics]
        return [np.bool_(due), self.shelves[-1].put(_joined(self.packs, results)), *on_host]


def _of_part(packs: Sequence[Pack], number: int) -> list[Pack]:
    return [pack for pack in packs if pack.part == number]


def _joined(packs: Sequence[Pack], results: Sequence[Any]) -> list[DeviceArray | Array]:
    return [pack.join(results, runtime.engine().gpu.device) for pack in packs]


def _fetch(shelf: device.Shelf, token: Any, packs: Sequence[Pack]) -> dict[int, tf.Tensor]:
    """The gradients by position, from the packs that lie on a shelf."""
    flats = shelf.take_tensors(token, [tf.as_dtype(p.wire_dtype) for p in packs]) if packs else []
    return dict(ChainMap(*map(device.split, packs, flats)))


def _weakly(method: Callable[..., int], *first: object) -> Callable[..., int]:
    """Older versions of TensorFlow keep a callback for ever. The op that finishes keeps a pass."""
    reference = weakref.WeakMethod(method)
    return lambda *arrays: reference()(*first, *arrays)  # type: ignore[misc]


def _start_in_graph(host: _Pass, number: int, gradients: Sequence[Any], begun: Any) -> tf.Tensor:
    """The op that hands one part over. Large gradients are then reduced where they lie."""
    store, owned = host.store, []
    part = store.parts[number]
    given: Any = {at: gradients[at] for at in part}
    for index, at in enumerate(part):
        if host.forms[at] == _DENSE and store.specs[at].nbytes >= LARGE_BYTES:
            # This is zero, but the graph cannot know that. So it neither folds this op, nor
            # merges it with that of another variable which has the very same gradient.
            zero = begun // _V1_STEPS_BETWEEN * (at + 1)
            with tf.device(None), tf.device("CPU:0"):
                shape = zero + tf.constant(store.specs[at].shape)
                given[at] = compat.exclusive(tf.reshape(given[at], shape))
            owned.append(index)
    small = [device.concatenate(pack, gradients) for pack in _of_part(host.host_packs, number)]
    inputs = [begun, *small, *host.on_host(given, part)]
    if on_gpu := [device.concatenate(pack, gradients) for pack in _of_part(host.packs, number)]:
        with tf.control_dependencies([begun]):  # which clears the shelves of a failed step
            inputs.append(host.shelves[number].put_tensors(on_gpu))
    return bridge.quick_call(_weakly(host.start, number, owned), inputs, stateful=False)


def _finish_in_graph(host: _Pass, started: tf.Tensor, results: Sequence[tf.DType]) -> Tensors:
    """The op that waits for the reduction, and in which the ranks may compare their variables.

    A tf.function orders a variable's reads and writes, and knows nothing of a callback's. So a
    read on either side keeps writes away, such as a weight decay, which waits for no gradient.
    Nothing uses the values, so TensorFlow keeps only the order.
    """
    replica = host.replica if tf.inside_function() else None
    compared = replica.read_in_graph() if replica else []
    statistics = list(map(native, replica.statistics() if replica else []))
    host.steady = frozenset(map(key_of, compared))
    parts = [tf.reshape(value, [-1]) for value in values_of(statistics)]
    flats = [tf.concat([tf.cast(part, parts[0].dtype) for part in parts], 0)] if parts else []
    with tf.control_dependencies(values_of(compared)):
        inputs = [tf.identity(started), *flats]
    dtypes = [tf.bool, tf.int64, *results, *(flat.dtype for flat in flats)]
    outs = bridge.blocking_call(host.finish, inputs, dtypes, ordered=True)
    with tf.control_dependencies(outs[:1]):
        values_of(compared)
    means = tf.split(outs.pop(), [part.shape[0] for part in parts]) if parts else []
    for variable, mean in zip(statistics, means, strict=True):
        variable.assign(tf.cast(tf.reshape(mean, variable.shape), variable.dtype), read_value=False)
    return outs


def _in_graph(
    host: _Pass, gradients: Sequence[Any], settings: dict[str, tf.Tensor], variables: Sequence[Any]
) -> tuple[list[Any], tf.Tensor]:
    # An optimizer's pass must follow a tape's. A tf.function keeps that order, but a v1 graph
    # does so only if this pass begins after the tape's results exist.
    state = bridge.GraphState.of(tf.compat.v1.get_default_graph())
    after_tape = host.final and state.has_tape and not tf.inside_function()
    state.has_tape |= not host.final
    with tf.control_dependencies(_tensors(gradients) if after_tape else []):
        inputs = [*settings.values(), *host.sampler.tensors()]
        begun = bridge.quick_call(_weakly(host.begin, list(settings)), inputs)
    parts = range(len(host.store.parts))
    started = tf.stack([_start_in_graph(host, number, gradients, begun) for number in parts])
    if isinstance(replica := host.store.reducer.replicas.replica, SessionReplica):
        digests = replica.fingerprints(variables, tf.equal(begun, 1))
        started = tf.concat([tf.cast(started, tf.int64), digests], 0)
    dtypes = [tf.as_dtype(pack.dtype) for pack in host.host_packs]
    dtypes += [tensor.dtype.base_dtype for tensor in host.on_host(gradients, host.everything)]
    due, token, *outs = _finish_in_graph(host, started, dtypes)
    due.set_shape([])
    tensors, results = iter(outs), _fetch(host.shelves[-1], token, host.packs)
    for pack in host.host_packs:
        results |= device.split(pack, next(tensors))
    for at, (spec, form) in enumerate(zip(host.store.specs, host.forms, strict=True)):
        if form == _SLICES:
            results[at] = _slices(next(tensors), next(tensors), spec, gradients[at])
        elif form == _DENSE:
            results[at] = next(tensors)
            results[at].set_shape(spec.shape)
    return list(map(results.get, host.everything)), due


def _eagerly(
    host: _Pass, gradients: Sequence[Any], settings: dict[str, tf.Tensor]
) -> tuple[list[Any], bool]:
    store, shelf = host.store, host.shelves[-1]
    if store.on_gpu:  # even if no gradient is there, since this claims the GPU
        shelf.put_tensors([device.concatenate(pack, gradients) for pack in host.packs])
    on_host = map(bridge.to_array, host.on_host(gradients, host.everything))
    given = host.merge(on_host, zip(host.packs, shelf.take(), strict=True), host.everything)
    inputs = [*settings.values(), *host.sampler.tensors()]
    values = host.prepare(list(settings), list(map(bridge.to_array, inputs)))
    reduced, due = bridge.translated(partial(store.run, given, host.final, **values))
    if due and host.replica:
        bridge.translated(host.replica.average_statistics)
    results, on_gpu = dict(enumerate(gradients)), {}
    for at, (spec, before, after) in enumerate(zip(store.specs, given, reduced, strict=True)):
        if after is None or after is before:
            continue
        if isinstance(after, Sparse):
            indices, rows = bridge.to_tensor(after.indices.ravel()), bridge.to_tensor(after.values)
            results[at] = _slices(indices, rows, spec, gradients[at])
        elif spec.device == GPU:
            on_gpu[at] = spec.dtype if before is None else gradients[at].dtype.name
        else:
            results[at] = bridge.to_tensor(after)
    if packs := plan_packs(store, on_gpu):
        results |= _fetch(shelf, shelf.put(_joined(packs, reduced)), packs)
    return list(results.values()), due


def _introduce(store: FunctionalStore, variables: Sequence[Any]) -> None:
    """Check the variables' layers, and show the store their values. Once for each store."""
    if store.reducer.bind() is not None:
        refuse_unsynchronized(v for v in variables if key_of(v) not in store.options.local)
    if tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            TensorFlowReplica.of(store, variables)
    else:
        store.reducer.replicas.replica = SessionReplica(store)
    known_stores.add(store)


def _order_in_graph(gradients: Sequence[Any]) -> list[int]:
    """The positions by the longest chain of ops that leads to each gradient.

    Unlike the order in which they really arrive, this is the same in every run. It is empty if
    the last variable simply comes first, which the reducer assumes anyway.
    """
    depths: dict[tf.Operation, int] = {}
    for op in tf.compat.v1.get_default_graph().get_operations():
        depths[op] = 1 + max((depths.get(each.op, 0) for each in op.inputs), default=0)
    ranked = [depths.get(getattr(gradient, "op", None), 0) for gradient in gradients]
    order = sorted(range(len(gradients)), key=lambda at: (ranked[at], -at))
    # A matrix and its bias appear together, so swapping such neighbours would gain nothing.
    return order if any(abs(at - place) > 1 for place, at in enumerate(order[::-1])) else []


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


def _cast(gradient: Any, dtype: Any) -> Any:
    if gradient is None or gradient.dtype == dtype:
        return gradient
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.cast(gradient, dtype)
    return tf.IndexedSlices(tf.cast(gradient.values, dtype), gradient.indices, gradient.dense_shape)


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
    settings = {name: value for name, value in settings.items() if value is not None}
    # A sum, over passes or over counted items, is never final and may not fit in 16 bits.
    adding = options.passes > 1 or "due" in settings or "count" in settings
    given = [gradient for gradient in gradients if gradient is not None]
    sets = {getattr(gradient, "_hvdp_reduced", None) for gradient in given}
    if final and not adding and sets == {options.process_set}:
        return list(gradients), True
    gradients = [_prepared(options, gradient, "due" in settings) for gradient in gradients]
    natives = list(map(native, variables))
    for variable in natives:
        if not variable.shape.is_fully_defined():
            raise ValueError(
                f"The shape of {variable.name} is not fixed, so its gradient cannot be fused. "
                "Reduce it with hvd.allreduce."
            )
    eager, on_gpu = tf.executing_eagerly(), device.available()
    store = store_for(
        FRAMEWORK,
        options,
        gradients,
        natives,
        [f"grad_{at}" for at in range(len(natives))] if generic_names else (),
        on_gpu=on_gpu,
        narrow=not adding,
        # A v1 graph may run two reductions of the same variables side by side.
        use=0 if eager or tf.inside_function() else next(_uses),
        order=() if eager else _order_in_graph(gradients),
    )
    if store not in known_stores:
        _introduce(store, variables)
    sent = [
        _cast(each, spec.dtype) if isinstance(each, tf.IndexedSlices) else each
        for each, spec in zip(gradients, store.specs, strict=True)
    ]
    tensors = {name: tf.convert_to_tensor(value) for name, value in settings.items()}
    host = _Pass(store, options, sent, natives, final)
    results, due = (
        _eagerly(host, sent, tensors) if eager else _in_graph(host, sent, tensors, natives)
    )
    if on_gpu:
        pairs = zip(gradients, natives, strict=True)
        dtypes = [(v if g is None else g).dtype.base_dtype for g, v in pairs]
        results = list(map(_cast, results, dtypes))
    return results, due
