"""Compares the ranks' weights as each step ends.

That is the only time at which hvdp can read them, and nothing tells it which step is the last.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import Array, Broadcast, runtime
from hvdp.adapter.stores import StoreReplica
from hvdp.control.rank import elastic_client
from hvdp.gradients import digest
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, Settling
from hvdp.jax import device
from hvdp.jax.bridge import Callback, is_inexact, is_traced
from hvdp.jax.compat import PyTree
from hvdp.jax.leaves import fold, named_leaves

_SMALL_BYTES = 64 << 10
_AFTER_JOIN = (
    "Some ranks sat out steps in join(), so their weights are old. Call `last = hvd.join()`, and "
    "then broadcast the weights and the optimizer's state with root_rank=last."
)
Layout = Sequence[Mapping[str, int]]
"""For each array that crosses to the host, the name and the size of each weight in it."""


def floating_leaves(stem: str, tree: PyTree) -> dict[str, jax.Array]:
    return {
        stem + name: leaf
        for name, leaf in named_leaves(tree)
        if isinstance(leaf, jax.Array | np.ndarray) and is_inexact(leaf)
    }


class Unshown:
    """What is known of weights that `update` is not given. A broadcast may change any of it."""

    def __init__(self) -> None:
        self.keep({})

    def keep(self, digests: dict[str, int]) -> None:
        self._digests, self._broadcasts = digests, Broadcast.made

    def note(self, params: PyTree) -> None:
        leaves = floating_leaves("params", params).items()
        known = ((name, leaf) for name, leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        self.keep({f"{name} at init()": digest.of_array(leaf) for name, leaf in known})

    def digests(self) -> dict[str, int]:
        return self._digests if self._broadcasts == Broadcast.made else {}


class _LeftBehind(Settling):
    def __init__(self, store: FunctionalStore, unshown: Unshown) -> None:
        super().__init__(store)
        self._unshown = unshown

    def catch_up(self, root_rank: int) -> None:
        """Only the script can replace the weights, and until then the root's are not the rest's."""
        self._unshown.keep({"params": runtime.rank() == root_rank})


@dataclass(eq=False)
class _Comparison(Callback):
    weights: Weights
    layout: Layout
    options: Sequence[str]
    is_step = True

    def run(self, *arrays: Array) -> Sequence[Array]:
        values = (each.tolist() for each in arrays[len(self.layout) :])
        self.weights.compare(self.layout, arrays, dict(zip(self.options, values, strict=True)))
        return [np.zeros((), np.int32)]


class Weights(StoreReplica):
    is_read_after_step = True
    unshown, joins = Unshown(), float("inf")
    """After more uneven joins than `joins`, the ranks compare their first step too."""
    _is_fresh = False
    _shown: tuple[Layout, Sequence[Array], dict[str, Hashable]] = (), (), {}

    @staticmethod
    def of_latest(options: ReducerOptions, unshown: Unshown | None, joins: int) -> Weights:
        """Those of the store that has just reduced."""
        store = options.latest
        assert store is not None
        if not isinstance(weights := store.reducer.replicas.replica, Weights):
            weights = store.reducer.replicas.replica = Weights(store)
            weights.joins = joins
            if unshown is not None:
                weights.unshown, store.reducer.joining = unshown, _LeftBehind(store, unshown)
        return weights

    def compare_after_step(
        self, named: Mapping[str, jax.Array], options: Mapping[str, jax.Array] = {}
    ) -> None:
        """The small weights of one dtype cross as one array, and from a GPU only short folds do."""
        if self._store.reducer.comm is None and not elastic_client.current():
            return
        groups: dict[object, dict[str, jax.Array]] = {}
        is_packed = is_traced(list(named.values())) or device.available()
        for name, weight in jax.lax.stop_gradient(dict(named)).items():
            weight = fold(weight) if device.available() else weight
            is_small = is_packed and weight.size * weight.dtype.itemsize < _SMALL_BYTES
            groups.setdefault((weight.dtype,) if is_small else name, {})[name] = weight
        arrays = [
            jnp.concatenate([each.ravel() for each in rest]) if len(rest) > 1 else rest[0]
            for group in groups.values()
            for rest in [list(group.values())]
        ]
        layout = [{name: each.size for name, each in group.items()} for group in groups.values()]
        _Comparison(self, layout, list(options))(*arrays, *options.values())

    def stepped(self) -> None:
        super().stepped()
        self._is_fresh, self._last = True, {}

    def compare(
        self, layout: Layout, arrays: Sequence[Array], options: dict[str, Hashable]
    ) -> None:
        """It does nothing after a pass whose gradients only add up."""
        is_fresh, self._is_fresh = self._is_fresh, False
        if not is_fresh:
            return
        check, joins = self._store.reducer.replicas, self._store.reducer.registry.generation
        check.cause = _AFTER_JOIN if self._steps == 1 and joins > self.joins else ""
        self._shown = layout, arrays, options
        try:
            if self._steps == 1 and not check.cause:
                self._last = self.digests()
            else:
                check.compare_now(digest.of_value(list(map(digest.of_array, arrays))))
        finally:
            self._shown = (), (), {}

    def options(self) -> dict[str, Hashable]:
        return self._shown[2]

    def digests(self) -> dict[str, int]:
        layout, arrays, _ = self._shown
        parts = (
            np.split(array.ravel(), np.cumsum(list(sizes.values()))[:-1])
            for sizes, array in zip(layout, arrays, strict=False)
        )
        digests = map(digest.of_array, chain.from_iterable(parts))
        return self.unshown.digests() | dict(zip(chain(*layout), digests, strict=True))
