"""What a model computes with besides its weights: vocabularies, derived values and the like.

Only state that a layer declares counts, by `finalize_state` or `load_own_variables`. Any other
attribute may be meant to differ between ranks, as a share of the data or a random generator does.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdp.adapter import Array, ProcessSet, calls, global_process_set, root_index, runtime, who_sent
from hvdp.errors import MismatchError
from hvdp.gradients import digest
from hvdp.keras import variables
from hvdp.keras.backend import is_keras_3, package_of
from hvdp.keras.compat import Layer, layers_of, note_owners, own_weights
from hvdp.keras.sync_batch_norm import spans_ranks

State = dict[str, Any]
"""NumPy arrays and plain values, by name."""

_BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_vocabularies: weakref.WeakKeyDictionary[object, list[str | int]] = weakref.WeakKeyDictionary()


def _array(layer: Layer, value: Any) -> Array:
    if is_keras_3(package_of(layer)) and hasattr(value, "shape"):
        return variables.read([value], package_of(layer))[0].copy()
    return np.array(value)


def _tensor(layer: Layer, array: Array) -> Any:
    package = package_of(layer)
    if is_keras_3(package):
        return package.ops.convert_to_tensor(array.copy(), array.dtype.name)
    return package.backend.constant(array, array.dtype.name)


def _overrides(layer: Layer, method: str) -> bool:
    base = package_of(layer).layers.Layer
    return getattr(type(layer), method, None) is not getattr(base, method, None)


def _is_lookup(layer: Layer) -> bool:
    return hasattr(layer, "lookup_table") and hasattr(layer, "input_vocabulary")


def _read_vocabulary(layer: Layer) -> State:
    table = layer.lookup_table  # a layer replaces its table and never changes it, so cache by it
    if table not in _vocabularies:
        tokens = layer.get_vocabulary()
        _vocabularies[table] = [t.item() if isinstance(t, np.generic) else t for t in tokens]
    tokens, idf = _vocabularies[table], getattr(layer, "idf_weights_const", None)
    return {"tokens": tokens, "idf": None if idf is None else idf.numpy()[: len(tokens)]}


def _write_vocabulary(layer: Layer, state: State) -> None:
    layer.set_vocabulary(list(state["tokens"]), state["idf"])
    if layer.input_vocabulary is not None:  # then a saved model takes it from there
        layer.input_vocabulary, layer.input_idf_weights = list(state["tokens"]), state["idf"]


def _stores(layer: Layer) -> bool:
    """Whether it is a user's layer with a store. The other kinds of state cover Keras's own."""
    module = type(layer).load_own_variables.__module__
    return module.partition(".")[0] not in ("keras", "tf_keras")


def _read_store(layer: Layer) -> State:
    store: State = {}
    layer.save_own_variables(store)
    return {name: _array(layer, value) for name, value in store.items()}


def _write_store(layer: Layer, state: State) -> None:
    layer.load_own_variables({name: array.copy() for name, array in state.items()})


def _resizable(layer: Layer) -> list[Any]:
    """Weights that may have another shape on each rank, and so cannot go with the others."""
    weights = [] if _is_lookup(layer) else own_weights(layer)
    return [w for w in weights if variables.is_variable(w) and not variables.is_fixed(w)]


def _read_resizable(layer: Layer) -> State:
    return {str(at): _array(layer, weight) for at, weight in enumerate(_resizable(layer))}


def _write_resizable(layer: Layer, state: State) -> None:
    variables.write(_resizable(layer), list(state.values()), package_of(layer))


def _derives(layer: Layer) -> bool:
    return (_overrides(layer, "finalize_state") or _stores(layer)) and not _is_lookup(layer)


def _is_constant(value: object) -> bool:
    """Whether it is a framework's tensor that has a value, unlike one of a graph."""
    kind = type(value)  # hasattr() is true for any name on some of a layer's attributes
    is_concrete = hasattr(kind, "numpy") or kind.__name__ == "ArrayImpl"
    return is_concrete and kind.__name__ != "KerasTensor" and not variables.is_variable(value)


def _read_derived(layer: Layer) -> State:
    """Integers are left out, since they tend to be counters and seeds."""
    state: State = {}
    for name, value in vars(layer).items():
        if _is_constant(value):
            state[f"tensor {name}"] = _array(layer, value)
        elif isinstance(value, np.ndarray | np.floating):
            state[f"plain {name}"] = value.copy()
        elif isinstance(value, float):
            state[f"plain {name}"] = value
        elif isinstance(value, list) and value and all(isinstance(v, float) for v in value):
            state[f"plain {name}"] = list(value)
    return state


def _write_derived(layer: Layer, state: State) -> None:
    for key, value in state.items():
        kind, name = key.split(" ", 1)
        if kind == "tensor":
            value = _tensor(layer, value)
        setattr(layer, name, value.copy() if isinstance(value, list | np.ndarray) else value)


def _wraps_module(layer: Layer) -> bool:
    return isinstance(layer, getattr(package_of(layer).layers, "TorchModuleWrapper", ()))


def _read_buffers(layer: Layer) -> State:
    return {name: _array(layer, buffer) for name, buffer in layer.module.named_buffers()}


def _write_buffers(layer: Layer, state: State) -> None:
    for name, buffer in layer.module.named_buffers():
        buffer.copy_(_tensor(layer, state[name]))


class _Kind(NamedTuple):
    label: str
    applies: Callable[[Layer], object]
    read: Callable[[Layer], State]
    write: Callable[[Layer, State], None]


_KINDS = (
    _Kind("vocabulary", _is_lookup, _read_vocabulary, _write_vocabulary),
    _Kind("stored state", _stores, _read_store, _write_store),
    _Kind("resizable weights", _resizable, _read_resizable, _write_resizable),
    _Kind("derived state", _derives, _read_derived, _write_derived),
    _Kind("buffers", _wraps_module, _read_buffers, _write_buffers),
)


def _parts(layers: Iterable[Layer]) -> list[tuple[Layer, _Kind]]:
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and not tensorflow.compat.v1.executing_eagerly_outside_functions():
        return []  # in a v1 graph a layer derives ops, which read the weights when they run
    return [(layer, kind) for layer in layers for kind in _KINDS if kind.applies(layer)]


def _digest(state: State) -> int:
    def plain(value: Any) -> object:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, digest.of_bytes(value.tobytes())
        return value.tolist() if hasattr(value, "tolist") else value

    return digest.of_value([(name, plain(value)) for name, value in sorted(state.items())])


def has_state(layers: Sequence[Layer]) -> bool:
    return bool(_parts(layers))


def read(layers: Sequence[Layer]) -> list[State]:
    """A copy of what the layers hold besides their weights of fixed shape."""
    return [kind.read(layer) for layer, kind in _parts(layers)]


def write(layers: Sequence[Layer], states: Sequence[State | None] | None) -> list[str]:
    """Call it after writing the weights. Returns the names of the layers that have changed.

    A state that is None stays as it is. If `states` is None, layers only derive theirs anew.
    """
    parts, before = _parts(layers), read(layers)
    if states is not None and len(states) != len(parts):
        raise ValueError(
            f"The commit does not fit this model: it has {len(states)} vocabularies and other "
            f"states of layers, but the model {len(parts)}. Build the same model."
        )
    for layer, kind in parts:
        if kind.applies is _derives and _overrides(layer, "finalize_state") and own_weights(layer):
            layer.finalize_state()
    for (layer, kind), old, new in zip(parts, before, states or (), strict=False):
        state = old if new is None else new
        if _digest(kind.read(layer)) != _digest(state):
            kind.write(layer, state)
    pairs = zip(parts, before, strict=True)
    return [layer.name for (layer, kind), old in pairs if _digest(old) != _digest(kind.read(layer))]


def _survey(layers: Sequence[Layer], process_set: ProcessSet) -> tuple[list[State], set[int]]:
    """This rank's states, and the positions of those that differ between the members."""
    states, comm = read(layers), runtime.communicator(process_set)
    everyone = calls.allgather_object(list(map(_digest, states)), "keras.layers", process_set)
    if len(set(map(len, everyone))) > 1:
        counts = dict(zip(comm.ranks, map(len, everyone), strict=True))
        raise MismatchError(
            "The ranks' models have different numbers of vocabularies and other states of layers: "
            f"{who_sent(counts)}. Build the same model on all ranks."
        )
    columns = enumerate(zip(*everyone, strict=True))
    return states, {at for at, column in columns if len(set(column)) > 1}


def differing(layers: Sequence[Layer], process_set: ProcessSet) -> list[str]:
    """The names of the layers whose state differs between the members. All members call."""
    parts = _parts(layers)
    return [parts[at][0].name for at in sorted(_survey(layers, process_set)[1])]


def broadcast(
    layers: Sequence[Layer], root_rank: int, process_set: ProcessSet = global_process_set
) -> list[str]:
    """All members call, once they have the root's weights. Returns what `write` does."""
    if not has_state(layers):
        return []
    states, odd = _survey(layers, process_set)
    sent = [state if at in odd else None for at, state in enumerate(states)]
    if odd:
        sent = calls.broadcast_object(sent, root_rank, "keras.layers", process_set)
    comm = runtime.communicator(process_set)
    return [] if root_index(comm, root_rank) == comm.rank else write(layers, sent)


def shared_weights(model: Layer) -> list[Any]:
    """The weights of fixed shape, without the totals of metrics that tf-keras counts among them."""
    metrics = [] if is_keras_3(package_of(model)) else model.metrics
    own = {id(total) for metric in metrics for total in metric.weights}
    weights = filter(variables.is_fixed, model.weights)
    return [w for w in weights if id(w) not in own]


def running_statistics(layers: Iterable[Layer]) -> list[Any]:
    """Those of batch normalisation that is being trained, and is not synchronised."""
    found = []
    for layer in (layer for layer in layers if layer.trainable):
        if hasattr(layer, "moving_variance") and not spans_ranks(layer):
            found += layer.non_trainable_weights
        elif _wraps_module(layer):
            buffers = layer.module.named_buffers()
            found += [buffer for name, buffer in buffers if name.endswith(_BATCH_STATISTICS)]
    return found


def compared_weights(model: Layer) -> list[Any]:
    """`shared_weights` without those that a forward pass sets from the rank's own data."""
    note_owners(layers := layers_of(model))
    recurrent = (layer for layer in layers if getattr(layer, "stateful", False))
    local = [weight for layer in recurrent for weight in own_weights(layer) if not weight.trainable]
    skipped = set(map(id, local + running_statistics(layers)))
    return [weight for weight in shared_weights(model) if id(weight) not in skipped]


def named_digests(layers: Sequence[Layer]) -> Iterator[tuple[str, Array]]:
    """A digest of each state, with a name for the message of `check_replicas`."""
    for layer, kind in _parts(layers):
        state = kind.read(layer)
        state = {key: state[key] for key in state if not key.endswith(_BATCH_STATISTICS)}
        yield f"{layer.name} ({kind.label})", np.array([_digest(state)], np.uint64)
