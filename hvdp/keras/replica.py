"""Shows variables to the check of the replicas, and keeps them the same where gradients do not.

It serves tapes too. Their stores live as long as a variable, so none is held strongly.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from hvdp.adapter import Array, ProcessSet, global_process_set
from hvdp.adapter.stores import StoreReplica, mean_over_ranks
from hvdp.control.rank import elastic_client
from hvdp.gradients import digest
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, VariableKey, spec_name
from hvdp.gradients.registry import Registry
from hvdp.keras import compat, layer_state, variables
from hvdp.keras.compat import Optimizer, key_of

Named = dict[str, Any]
"""Variables, by names that are the same on all ranks."""
R = TypeVar("R", bound="VariableReplica")

_SMALL_BYTES = 16 << 10
declared_local: weakref.WeakSet[VariableKey] = weakref.WeakSet()
wrapped: weakref.WeakKeyDictionary[ReducerOptions, weakref.ref[Optimizer]]
wrapped = weakref.WeakKeyDictionary()
steps_since_join: weakref.WeakKeyDictionary[Registry, Counter[str]] = weakref.WeakKeyDictionary()
"""By the name of each reducer of the global set."""
replicas: weakref.WeakSet[VariableReplica] = weakref.WeakSet()
_in_a_store: weakref.WeakSet[VariableKey] = weakref.WeakSet()


def _weakly(named: Iterable[tuple[str, Any]]) -> weakref.WeakValueDictionary[str, Any]:
    return weakref.WeakValueDictionary(named)


class Shown:
    """Variables that were broadcast together, or a model that is being fitted."""

    def __init__(self, label: str, weights: Sequence[Any], statistics: Sequence[Any]) -> None:
        self.label, self.keys = label, frozenset(map(key_of, weights))
        names = (f"{label}: {spec_name(at, w.name)}" for at, w in enumerate(weights))
        self.weights = _weakly(zip(names, weights, strict=True))
        self.statistics = list(map(weakref.ref, statistics))


shown: defaultdict[ProcessSet, list[Shown]] = defaultdict(list)
_copies: Counter[tuple[ProcessSet, str]] = Counter()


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
    known, keys = shown[process_set], frozenset(map(key_of, weights))
    # A rank that came late to an elastic job would number the models differently.
    if keys and not elastic_client.current() and all(each.keys != keys for each in known):
        # Each shape of model has its own numbers, as a rank in join() shows its models later.
        kind = f"{digest.of_value([tuple(each.shape) for each in weights]) >> 48:04x}"
        _copies[process_set, kind] += 1
        known[:] = [each for each in known if each.weights]
        known.append(Shown(f"model {kind}.{_copies[process_set, kind]}", weights, statistics))


def count_step(store: FunctionalStore) -> None:
    if store.reducer.comm is not None and store.options.process_set is global_process_set:
        steps_since_join.setdefault(store.reducer.registry, Counter())[store.reducer.name] += 1


def _settings(optimizer: Optimizer, *names: str) -> Named:
    found = variables.of_optimizer(compat.innermost(optimizer))
    return {name: v for v in found if (name := spec_name(0, v.name)[2:]) in names}


class VariableReplica(StoreReplica):
    """The variables of one store, the models that were shown beside them, and their optimizer."""

    def __init__(self, store: FunctionalStore, given: Sequence[Any]) -> None:
        super().__init__(store)
        options, self.name = store.options, store.reducer.name
        self._check, self._keys = weakref.ref(store.reducer.replicas), frozenset(store.keys)
        self._process_set, self._local = options.process_set, options.local
        _in_a_store.update(self._keys | options.local)
        self.given = _weakly(zip((spec.name for spec in store.specs), given, strict=True))
        own = [(spec, v) for spec, v in zip(store.specs, given, strict=True) if self.shares(v)]
        self._own = _weakly((spec.name, v) for spec, v in own)
        self._keys_by_name = {spec.name: key_of(v) for spec, v in own}
        limit = max(_SMALL_BYTES, min((spec.nbytes for spec, _ in own), default=0))
        small = [spec.name for spec, _ in own if spec.nbytes <= limit]
        self._small = small[:1] + small[1:][-1:]
        optimizer = wrapped.get(options, lambda: None)()
        self._rates = _weakly(_settings(optimizer, "learning_rate").items() if optimizer else ())
        self._counters = _weakly(self._find_counters(optimizer) if own else ())
        self._first_seen: dict[str, int] = {}
        self.steady: frozenset[VariableKey] | None = None
        """If set, only these are certain not to be written while the ranks compare."""
        self._statistics: tuple[object, list[weakref.ref[Any]]] = None, []
        replicas.add(self)

    @classmethod
    def of(cls: type[R], store: FunctionalStore, given: Sequence[Any]) -> R:
        """The store's, which is made at the first call."""
        check = store.reducer.replicas
        if not isinstance(check.replica, cls):
            check.replica = cls(store, given)
        return check.replica

    def is_served_by(self, known: Registry) -> bool:
        """Whether `join()` stands in for its store."""
        return getattr(known.members.get(self.name), "replicas", False) is self._check()

    def can_read(self, variable: Any) -> bool:
        return True

    def read(self, variable: Any) -> Array:
        return variables.read([variable])[0]

    def shares(self, variable: Any) -> bool:
        return self._shares(key_of(variable))

    def _shares(self, key: VariableKey) -> bool:
        return key not in declared_local and key not in self._local

    def _models(self, related: bool) -> list[Shown]:
        return [m for m in shown[self._process_set] if self._keys.isdisjoint(m.keys) != related]

    def others(self, related: bool) -> Named:
        """What no store has, of the models that these variables belong to, or of the rest."""
        pairs = (pair for each in self._models(related) for pair in each.weights.items())
        pairs = ((name, v) for name, v in pairs if key_of(v) not in _in_a_store)
        return {name: v for name, v in pairs if self.shares(v) and self.can_read(v)}

    def trained(self) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
        """The store's shared variables, and the options of their optimizer, each with its name."""
        own = [(name, v) for name, v in self._own.items() if self.shares(v)]
        return own, [(repr(name), v) for name, v in self._rates.items() if own]

    def always_read(self) -> list[Any]:
        return [*self._own.values(), *self._rates.values(), *self._counters.values()]

    def _find_counters(self, optimizer: Optimizer | None) -> Iterable[tuple[str, Any]]:
        """A tape's first gradients are right if its weights were broadcast, whatever the count.

        Otherwise its optimizers have to be searched for, since it does not know them.
        """
        if elastic_client.current() or (self._models(True) and optimizer is None):
            return
        for each in compat.optimizers() if optimizer is None else [optimizer]:
            if each is optimizer or compat.updated_by(each, self._own) != []:
                counters = _settings(each, "iter", "iteration").values()
                yield from ((str(id(v)), v) for v in counters if self.can_read(v))

    def progress(self) -> Hashable:
        return max((int(self.read(each)) for each in self._counters.values()), default=0)

    def options(self) -> dict[str, Hashable]:
        named = self._rates.items() if self._own else ()
        return {repr(name): self.read(variable).tolist() for name, variable in named}

    def to_glance_at(self) -> list[Any]:
        """Reading a variable is slow, so each step compares only the rate and two small ones."""
        found = [*self._rates.values(), *map(self._own.get, self._small)] if self._own else []
        return [each for each in found if each is not None and self.shares(each)]

    def summary(self) -> object:
        return [digest.of_array(self.read(variable)) for variable in self.to_glance_at()]

    def _digests(self, named: Named) -> dict[str, int]:
        return {
            name: digest.of_array(self.read(variable))
            for name, variable in named.items()
            if self.shares(variable) and (self.steady is None or key_of(variable) in self.steady)
        }

    def digests(self) -> dict[str, int]:
        # A model that every rank goes on changing is being trained, if not through this store.
        others, seen = self._digests(self.others(related=False)).items(), self._first_seen
        changed = {name: now for name, now in others if seen.setdefault(name, now) != now}
        return self._digests({**self._own, **self.others(related=True)}) | changed

    def stepped(self) -> None:
        super().stepped()
        self._last, self.name = {}, self._store.reducer.name
        count_step(self._store)

    def keep_last_digests(self) -> None:
        self._last = self._digests({**self._own, **self.others(related=True)})

    def statistics(self) -> list[Any]:
        """Those of the plain batch normalisation that is trained along with these variables."""
        if self._statistics[0] != (models := shown[self._process_set]):
            found = layer_state.running_statistics(compat.owners(self._own.values()))
            found += [each() for model in self._models(True) for each in model.statistics]
            unique = {key_of(v): v for v in found if v is not None and self.shares(v)}
            self._statistics = list(models), list(map(weakref.ref, unique.values()))
        return [variable for each in self._statistics[1] if (variable := each()) is not None]

    def average_statistics(self) -> None:
        """All members call after a reduction, so that they evaluate and save the same model."""
        if self._store.reducer.comm is not None and (found := self.statistics()):
            arrays = list(map(self.read, found))
            means = mean_over_ranks(self._store, np.concatenate(arrays, axis=None))
            parts = np.split(means, np.cumsum([array.size for array in arrays])[:-1])
            for variable, array, part in zip(found, arrays, parts, strict=True):
                variables.assign(variable, part.reshape(array.shape).astype(array.dtype))


def end_of_fit(options: ReducerOptions, _: Optimizer, original: Any, *args: Any, **kw: Any) -> Any:
    """Around `finalize_variable_values`, the last that `fit` does before its callbacks' turn."""
    result = original(*args, **kw)
    for store in () if sys.exc_info()[1] else options.stores.values():
        if isinstance(replica := store.reducer.replicas.replica, VariableReplica):
            replica.keep_last_digests()
    return result
