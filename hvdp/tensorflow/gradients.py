"""Takes gradients through a `FunctionalStore`, eagerly or from a graph.

In a graph a pass is three kinds of op. One begins it; one for each of the store's parts hands that
over as soon as its gradients exist; one waits for them all. On the host that overlaps the backward
pass. On a GPU it hardly does, since handing a tensor over waits for all kernels that are queued.
Where nothing would overlap, as on shared memory, the last op does the work of all three.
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

from hvdp.adapter import GPU, Array, dlpack, global_process_set
from hvdp.adapter.packs import Pack, pack_of, plan_packs
from hvdp.adapter.stores import mean_over_ranks, store_for
from hvdp.compression.applied import Sample, TapeHook, stride
from hvdp.compression.catalogue import succeeding
from hvdp.control.rank import elastic_client
from hvdp.errors import MismatchError
from hvdp.gradients import digest
from hvdp.gradients.buckets import Sparse, TensorSpec
from hvdp.gradients.buffers import LARGE_BYTES, Piece
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, VariableKey
from hvdp.keras.replica import declared_local
from hvdp.keras.sync_batch_norm import refuse_unsynchronized
from hvdp.tensorflow import bridge, compat, device
from hvdp.tensorflow.operations import FRAMEWORK, Tensors, dense
from hvdp.tensorflow.replica import SessionReplica, TensorFlowReplica, values_of
from hvdp.tensorflow.variables import key_of, native

_NOTHING = np.zeros(0, np.int64)
_uses = itertools.count(1)
known_stores: weakref.WeakSet[FunctionalStore] = weakref.WeakSet()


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
        replica = store.reducer.replicas.replica
        self.replica = replica if isinstance(replica, TensorFlowReplica) else None
        self.session = replica if isinstance(replica, SessionReplica) else None
        self.steady: frozenset[VariableKey] | None = None
        """In a graph, the variables whose updates cannot run at the same time as `finish`."""
        self.owned: set[Piece] = set()
        """The gradients whose memory nothing else in the graph sees."""
        self.glanced = 0
        """How many variables `finish` is given, for the check of the replicas."""
        given = {at: each for at, each in enumerate(gradients) if each is not None}
        self.missing = set(range(len(gradients))) - set(given)
        self.sparse = {at for at, each in given.items() if isinstance(each, tf.IndexedSlices)}
        dtypes = {at: g.dtype.base_dtype.name for at, g in given.items() if at not in self.sparse}
        packs = plan_packs(store, dtypes, on_host=not tf.executing_eagerly())
        self.packs = [pack for pack in packs if pack.specs[0].device == GPU]
        self.host_packs = [pack for pack in packs if pack.specs[0].device != GPU]
        packed = {at for pack in packs for at in pack.positions}
        self.alone = [[at for at in p if at in given and at not in packed] for p in store.parts]
        """By part, the positions of the gradients that cross on the host, each by itself."""
        self.shelves = [device.Shelf() for _ in range(len(store.parts) + 1)]

    def pieces(self, positions: Iterable[int], arrays: Iterable[Array]) -> dict[Piece, Any]:
        """Those gradients as the store takes them, from the arrays of their `_tensors`."""
        take = iter(arrays).__next__
        return {
            at: Sparse(take().reshape(-1, 1), take()) if at in self.sparse else take()
            for at in positions
        }

    def prepare(self, names: Sequence[str], values: Sequence[Array]) -> dict[str, Any]:
        """The settings with these names. The sampler's tensors follow them in `values`."""
        store, options = self.store, self._options
        if self.replica:
            self.replica.steady, self.replica.glance = self.steady, None
        # Tapes share a store, yet two compressors of one class may do different things.
        if options.compression is not store.options.compression:
            store.use_options(options, succeeding(store.reducer.hook, options.make_hook()))
        if isinstance(hook := store.reducer.hook, TapeHook):
            hook.observe(self.sampler.sample(values[len(names) :]), self.sampler.read)
        return {name: value.tolist() for name, value in zip(names, values, strict=False)}

    def begin(self, names: Sequence[str], *values: Array) -> int:
        """Returns 1 if a v1 graph is to make digests, and otherwise 0."""
        self.store.begin(self.final, release=self._clear_shelves, **self.prepare(names, values))
        return self.session is not None and self.session.needs_digests()

    def _clear_shelves(self) -> None:
        for shelf in self.shelves:
            shelf.clear()

    def start(self, number: int, _: Array, *arrays: Array, early: bool = True) -> int:
        small = _of_part(self.host_packs, number)
        given = self.pieces(self.alone[number], arrays[len(small) :])
        given |= _by_pack(small, arrays)
        given |= _by_pack(_of_part(self.packs, number), self.shelves[number].look())
        absent = self.missing.intersection(self.store.parts[number]) if self.missing else ()
        self.store.start(given | dict.fromkeys(absent), early, self.owned)
        return 0

    def at_once(self, names: Sequence[str], counts: Sequence[int], *arrays: Array) -> list[Any]:
        """`begin`, each `start` and `finish`, of which all but the last take `counts` arrays."""
        rest = iter(arrays)
        self.begin(names, *itertools.islice(rest, counts[0]))
        for number, count in enumerate(counts[1:]):
            self.start(number, _NOTHING, *itertools.islice(rest, count), early=False)
        return self.finish(_NOTHING, *rest)

    def finish(self, started: Array, *shown: Array) -> list[Any]:
        """Whether an update is due, the last shelf's token, the results, and the statistics' mean.

        A graph's structure is fixed, so each result must have the form of its gradient.
        """
        if self.session:
            self.session.take(started[len(self.store.parts) :])
        glance, statistics = shown[: self.glanced], shown[self.glanced :]
        if self.replica:
            self.replica.glance = list(map(digest.of_array, glance))
        results, due = self.store.finish()
        if self.packs:
            try:  # TensorFlow reuses the memory of the parts once their shelves are cleared
                dlpack.await_results()
            finally:
                self._clear_shelves()
        for at in (at for at in self.missing if results.get(at) is not None):
            raise MismatchError(
                f"The gradient of variable {self.store.specs[at].name!r} is None in this rank's "
                "graph but not on every rank. Pass unconnected_gradients='zero' to tape.gradient."
            )
        on_host = [results[pack.positions] for pack in self.host_packs]
        for at in itertools.chain(*self.alone):
            if isinstance(result := results[at], Sparse):
                on_host += [result.indices.ravel(), result.values]
            elif at in self.sparse:  # it is dense on another rank
                on_host += [np.arange(len(result), dtype=np.int64), np.asarray(result)]
            else:
                on_host.append(result)
        on_host += [mean_over_ranks(self.store, each) if due else each for each in statistics]
        token = self.shelves[-1].put([results[pack.positions] for pack in self.packs])
        return [np.bool_(due), token, *on_host]


def _of_part(packs: Sequence[Pack], number: int) -> list[Pack]:
    return [pack for pack in packs if pack.part == number]


def _by_pack(packs: Sequence[Pack], flats: Sequence[Any]) -> dict[Piece, Any]:
    return {pack.positions: flat for pack, flat in zip(packs, flats, strict=False)}


def _fetch(shelf: device.Shelf, token: Any, packs: Sequence[Pack]) -> dict[int, tf.Tensor]:
    """The gradients by position, from the packs that lie on a shelf."""
    flats = shelf.take_tensors(token, [tf.as_dtype(p.wire_dtype) for p in packs]) if packs else []
    return dict(ChainMap(*map(device.split, packs, flats)))


def _weakly(method: Callable[..., int], *first: object) -> Callable[..., int]:
    """Older versions of TensorFlow keep a callback for ever. The op that finishes keeps a pass."""
    reference = weakref.WeakMethod(method)
    return lambda *arrays: reference()(*first, *arrays)  # type: ignore[misc]


def _part_in_graph(host: _Pass, number: int, gradients: Sequence[Any], begun: Any) -> Tensors:
    """The tensors that hand one part over. Large gradients are then reduced where they lie."""
    specs, given = host.store.specs, list(gradients)
    for at in host.alone[number]:
        if at not in host.sparse and specs[at].nbytes >= LARGE_BYTES:
            # This is zero, but the graph cannot know that. So it neither folds this op, nor
            # merges it with that of another variable which has the very same gradient.
            zero = begun // 2 * (at + 1)
            with tf.device(None), tf.device("CPU:0"):
                shape = zero + tf.constant(specs[at].shape)
                given[at] = compat.exclusive(tf.reshape(given[at], shape))
            host.owned.add(at)
    small = [device.concatenate(pack, gradients) for pack in _of_part(host.host_packs, number)]
    inputs = [*small, *_tensors(given[at] for at in host.alone[number])]
    if on_gpu := [device.concatenate(pack, gradients) for pack in _of_part(host.packs, number)]:
        with tf.control_dependencies([begun]):  # which clears the shelves of a failed step
            inputs.append(host.shelves[number].put_tensors(on_gpu))
    return inputs


def _finish_in_graph(
    host: _Pass, finish: bridge.HostFunction, given: Tensors, results: Sequence[tf.DType]
) -> Tensors:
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
        # Reading a variable from the callback would cost as much as a small reduction.
        glance = values_of(replica.to_glance_at() if replica else [])
        inputs = [*map(tf.identity, given[:1]), *given[1:], *glance, *flats]
    host.glanced = len(glance)
    dtypes = [tf.bool, tf.int64, *results, *(flat.dtype for flat in flats)]
    with compat.stop_recording():
        outs = bridge.blocking_call(finish, inputs, dtypes, ordered=True)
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
    store, state = host.store, bridge.GraphState.of(tf.compat.v1.get_default_graph())
    after_tape = host.final and state.has_tape and not tf.inside_function()
    state.has_tape |= not host.final
    comm = store.reducer.comm
    overlaps = store.on_gpu or elastic_client.current() or (comm and comm.transport.overlaps)
    is_whole = tf.inside_function() and not host.session and not overlaps
    with tf.control_dependencies(_tensors(gradients) if after_tape else []):
        first = [*settings.values(), *host.sampler.tensors()]
        if is_whole:
            # A zero of which the graph knows as little as of a callback's result, not even a shape.
            begun = tf.reshape(0, tf.zeros([tf.cast(tf.timestamp() < 0, tf.int32)], tf.int32))
        else:
            begun = bridge.quick_call(_weakly(host.begin, list(settings)), first)
    parts = [_part_in_graph(host, number, gradients, begun) for number in range(len(store.parts))]
    if is_whole:
        finish: bridge.HostFunction
        finish = partial(host.at_once, list(settings), [len(first), *map(len, parts)])
        given = [*first, *itertools.chain(*parts)]
    else:
        starts = (
            bridge.quick_call(_weakly(host.start, number), [begun, *part], stateful=False)
            for number, part in enumerate(parts)
        )
        finish, given = host.finish, [tf.stack(list(starts))]
    if host.session:
        make, nothing = partial(host.session.fingerprints, variables), tf.zeros([0], tf.int64)
        digests = tf.cond(tf.equal(begun, 1), make, lambda: nothing)
        given = [tf.concat([tf.cast(given[0], tf.int64), digests], 0)]
        if store.options.process_set is global_process_set:
            state.local += [store.options.local, declared_local]
    alone = list(itertools.chain(*host.alone))
    dtypes = [tf.as_dtype(pack.dtype) for pack in host.host_packs]
    dtypes += [tensor.dtype.base_dtype for tensor in _tensors(gradients[at] for at in alone)]
    due, token, *outs = _finish_in_graph(host, finish, given, dtypes)
    due.set_shape([])
    tensors, results = iter(outs), _fetch(host.shelves[-1], token, host.packs)
    for pack in host.host_packs:
        results |= device.split(pack, next(tensors))
    for at in alone:
        if at in host.sparse:
            results[at] = _slices(next(tensors), next(tensors), store.specs[at], gradients[at])
        else:
            results[at] = next(tensors)
            results[at].set_shape(store.specs[at].shape)
    return list(map(results.get, range(len(gradients)))), due


def _eagerly(
    host: _Pass, gradients: Sequence[Any], settings: dict[str, tf.Tensor]
) -> tuple[list[Any], bool]:
    store, shelf, alone = host.store, host.shelves[-1], list(itertools.chain(*host.alone))
    if store.on_gpu:  # even if no gradient is there, since this claims the GPU
        shelf.put_tensors([device.concatenate(pack, gradients) for pack in host.packs])
    given = host.pieces(alone, map(bridge.to_array, _tensors(gradients[at] for at in alone)))
    given |= _by_pack(host.packs, shelf.take()) | dict.fromkeys(host.missing)
    inputs = [*settings.values(), *host.sampler.tensors()]
    values = host.prepare(list(settings), list(map(bridge.to_array, inputs)))

    def run() -> tuple[dict[Piece, Any], bool]:
        store.begin(host.final, **values)
        store.start(given, early=False)
        reduced, due = store.finish()
        if due and host.replica:
            host.replica.average_statistics()
        return reduced, due

    reduced, due = bridge.translated(run)
    results, packs = dict(enumerate(gradients)), list(host.packs)
    for at in (*alone, *host.missing):
        spec, after = store.specs[at], reduced[at]
        if isinstance(after, Sparse) and after is not given[at]:
            indices, rows = bridge.to_tensor(after.indices.ravel()), bridge.to_tensor(after.values)
            results[at] = _slices(indices, rows, spec, gradients[at])
        elif after is not given[at] and spec.device == GPU:
            packs.append(pack_of(store, [at], spec.dtype))
            reduced[(at,)] = after
        elif after is not given[at]:
            results[at] = bridge.to_tensor(after)
    if packs:
        results |= _fetch(shelf, shelf.put([reduced[pack.positions] for pack in packs]), packs)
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
