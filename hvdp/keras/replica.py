"""Shows variables to the check of the replicas, and keeps them the same where gradients do not.

It serves tapes too. Their stores live as long as a variable, so none is held strongly.
"""

from __future__ import annotations

import gc
import re
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from hvdp.adapter import Array, ProcessSet, allgather_object
from hvdp.adapter.stores import mean_over_ranks
from hvdp.control.rank import elastic_client
from hvdp.gradients import digest
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, VariableKey, spec_name
from hvdp.gradients.registry import JoinPart
from hvdp.gradients.replicas import Replica
from hvdp.keras import compat, layer_state, variables
from hvdp.keras.compat import Optimizer, key_of

Named = dict[str, Any]
"""Variables, by names that are the same on all ranks."""

_SMALL_BYTES = 16 << 10
declared_local: weakref.WeakSet[VariableKey] = weakref.WeakSet()
wrapped: weakref.WeakKeyDictionary[ReducerOptions, weakref.ref[Optimizer]]
wrapped = weakref.WeakKeyDictionary()
_in_a_store: weakref.WeakSet[VariableKey] = weakref.WeakSet()


def _weakly(named: Iterable[tuple[str, Any]]) -> weakref.WeakValueDictionary[str, Any]:
    return weakref.WeakValueDictionary(named)


class _Shown:
    """Variables that were broadcast together, or a model that is being fitted."""

    def __init__(self, number: int, weights: Sequence[Any], statistics: Sequence[Any]) -> None:
        self.number, self.keys = number, frozenset(map(key_of, weights))
        names = (f"model {number}: {spec_name(at, w.name)}" for at, w in enumerate(weights))
        self.weights = _weakly(zip(names, weights, strict=True))
        self.statistics = list(map(weakref.ref, statistics))


_shown: defaultdict[ProcessSet, list[_Shown]] = defaultdict(list)
_numbers: defaultdict[ProcessSet, int] = defaultdict(int)


def show(given: Iterable[Any], process_set: ProcessSet) -> None:
    """All members say that these models and variables are meant to stay the same.

    Of bare variables only the trainable ones count, since the others may be a rank's own totals.
    """
    weights, statistics = [], []
    for each in given:
        if compat.is_layer(each):
            weights += layer_state.compared_weights(each)
            statistics += layer_state.running_statistics(compat.layers_of(each))
        elif getattr(each, "trainable", False):
            weights.append(each)
    shown, keys = _shown[process_set], frozenset(map(key_of, weights))
    # A rank that came late to an elastic job would number the models differently.
    if keys and not elastic_client.current() and all(each.keys != keys for each in shown):
        _numbers[process_set] += 1
        shown[:] = [each for each in shown if each.weights]
        shown.append(_Shown(_numbers[process_set], weights, statistics))


def _settings(optimizer: Optimizer, *names: str) -> Named:
    found = variables.of_optimizer(compat.innermost(optimizer))
    return {name: v for v in found if (name := spec_name(0, v.name)[2:]) in names}


def _stem(variable: Any) -> str:
    return re.sub(r"\W", "_", getattr(variable, "path", variable.name).partition(":")[0])


class VariableReplica(Replica, JoinPart):
    """The variables of one store, the models that were shown beside them, and their optimizer."""

    def __init__(self, store: FunctionalStore, given: Sequence[Any]) -> None:
        options, self._store = store.options, store
        self._process_set, self._keys = options.process_set, frozenset(store.keys)
        _in_a_store.update(self._keys | options.local)
        own = [(spec, v) for spec, v in zip(store.specs, given, strict=True) if self._shares(v)]
        self._own = _weakly((spec.name, v) for spec, v in own)
        self._local = _weakly((_stem(v), v) for v in given if not self._shares(v))
        limit = max(_SMALL_BYTES, min((spec.nbytes for spec, _ in own), default=0))
        self._small = [spec.name for spec, _ in own if spec.nbytes <= limit]
        self._wrapped = wrapped.get(options)
        optimizer = self._wrapped and self._wrapped()
        self._options = _weakly(_settings(optimizer, "learning_rate").items() if optimizer else ())
        self._counters = _weakly(self._find_counters() if own else ())
        self._first_seen: dict[str, int] = {}
        self._last: dict[str, int] = {}
        self.steady: frozenset[VariableKey] | None = None
        """If set, only these are certain not to be written while the ranks compare."""
        self._statistics: tuple[int, list[weakref.ref[Any]]] = -1, []

    @classmethod
    def of(
        cls, store: FunctionalStore, given: Sequence[Any], compares: bool = True
    ) -> VariableReplica:
        """The store's, which is made at the first call. It only `compares` what it can read."""
        reducer = store.reducer
        if not isinstance(reducer.joining, cls):
            reducer.joining = made = cls(store, given)
            reducer.replicas.replica = made if compares else reducer.replicas.replica
        return reducer.joining

    def can_read(self, variable: Any) -> bool:
        return True

    def read(self, variable: Any) -> Array:
        return variables.read([variable])[0]

    def broadcast(self, given: Sequence[Any], root_rank: int) -> None:
        variables.broadcast_variables(given, root_rank)

    def _shares(self, variable: Any) -> bool:
        key = key_of(variable)
        return key not in declared_local and key not in self._store.options.local

    def _models(self, related: bool) -> list[_Shown]:
        shown = _shown[self._process_set]
        return [each for each in shown if self._keys.isdisjoint(each.keys) != related]

    def others(self, related: bool) -> Named:
        """What no store has, of the models that these variables belong to, or of the rest."""
        pairs = (pair for each in self._models(related) for pair in each.weights.items())
        pairs = ((name, v) for name, v in pairs if key_of(v) not in _in_a_store)
        return {name: v for name, v in pairs if self._shares(v) and self.can_read(v)}

    def always_read(self) -> list[Any]:
        return [*self._own.values(), *self._options.values(), *self._counters.values()]

    def _optimizers(self, or_unbuilt: bool) -> dict[str, Optimizer]:
        """A tape does not know its optimizers, so this has to search for them."""
        if self._wrapped:
            return {"optimizer": found} if (found := self._wrapped()) else {}
        if not or_unbuilt:
            gc.collect()  # so that one which the script has dropped does not count
        named = {}
        for each in compat.optimizers():
            updated = compat.updated_by(each, self._own)
            if updated or (or_unbuilt and updated is None):
                named[f"{type(each).__name__} of {updated[0] if updated else id(each)}"] = each
        return named

    def _find_counters(self) -> Iterable[tuple[str, Any]]:
        """A tape's first gradients are right if its weights were broadcast, whatever the count."""
        if elastic_client.current() or (self._models(True) and not self._wrapped):
            return
        for name, optimizer in self._optimizers(or_unbuilt=True).items():
            counters = _settings(optimizer, "iter", "iteration").values()
            yield from ((name, each) for each in counters if self.can_read(each))

    def progress(self) -> Hashable:
        return max((int(self.read(each)) for each in self._counters.values()), default=0)

    def options(self) -> dict[str, Hashable]:
        named = self._options.items() if self._own else ()
        return {repr(name): self.read(variable).tolist() for name, variable in named}

    def summary(self) -> object:
        """Reading a variable is slow, so the small ones take turns."""
        turn = self._store.reducer.steps % max(len(self._small), 1)
        variable = self._own.get(self._small[turn]) if self._small else None
        is_read = variable is not None and key_of(variable) not in declared_local
        return self.options(), is_read and digest.of_array(self.read(variable))

    def _digests(self, named: Named) -> dict[str, int]:
        return {
            name: digest.of_array(self.read(variable))
            for name, variable in named.items()
            if self._shares(variable) and (self.steady is None or key_of(variable) in self.steady)
        }

    def digests(self) -> dict[str, int]:
        # A model that every rank goes on changing is being trained, if not through this store.
        others, seen = self._digests(self.others(related=False)).items(), self._first_seen
        changed = {name: now for name, now in others if seen.setdefault(name, now) != now}
        return self._digests({**self._own, **self.others(related=True)}) | changed

    def stepped(self) -> None:
        self._last = {}

    def last_digests(self) -> dict[str, int]:
        return self._last

    def keep_last_digests(self) -> None:
        self._last = self._digests({**self._own, **self.others(related=True)})

    def statistics(self) -> list[Any]:
        """Those of the plain batch normalisation that is trained along with these variables."""
        if self._statistics[0] != (number := _numbers[self._process_set]):
            scales = (v for v in self._own.values() if "gamma" in v.name or "beta" in v.name)
            found = layer_state.running_statistics(compat.owners(scales))
            found += [each() for model in self._models(True) for each in model.statistics]
            unique = {key_of(v): v for v in found if v is not None and self._shares(v)}
            self._statistics = number, list(map(weakref.ref, unique.values()))
        return [variable for each in self._statistics[1] if (variable := each()) is not None]

    def average_statistics(self) -> None:
        """All members call after a reduction, so that they evaluate and save the same model."""
        if self._store.reducer.comm is not None and (found := self.statistics()):
            arrays = list(map(self.read, found))
            means = mean_over_ranks(self._store, np.concatenate(arrays, axis=None))
            parts = np.split(means, np.cumsum([array.size for array in arrays])[:-1])
            for variable, array, part in zip(found, arrays, parts, strict=True):
                variable.assign(part.reshape(array.shape).astype(array.dtype))

    def before(self) -> None:
        self._store.settle()

    def catch_up(self, root_rank: int) -> None:
        named = {**self._own, **self.others(related=True)}
        named |= {f"statistic {at}": each for at, each in enumerate(self.statistics())}
        for name, optimizer in self._optimizers(or_unbuilt=False).items():
            for at, state in enumerate(variables.of_optimizer(optimizer)):
                # An optimizer names its state after the variable that it is for.
                local = (v for stem, v in self._local.items() if stem in _stem(state))
                if all(tuple(v.shape) != tuple(state.shape) for v in local):
                    named[f"{name} {at}"] = state
        mine = {name for name, variable in named.items() if self._shares(variable)}
        common = sorted(mine.intersection(*allgather_object(mine, "catch_up")))
        self.broadcast([named[name] for name in common], root_rank)


def end_of_fit(options: ReducerOptions, _: Optimizer, original: Any, *args: Any, **kw: Any) -> Any:
    """Around `finalize_variable_values`, the last that `fit` does before its callbacks' turn."""
    result = original(*args, **kw)
    for store in options.stores.values():
        if isinstance(replica := store.reducer.replicas.replica, VariableReplica):
            replica.keep_last_digests()
    return result
