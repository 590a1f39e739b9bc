"""Elastic training for JAX."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import runtime
from hvdp.adapter.diloco import OuterLoop
from hvdp.adapter.fingerprint import stand_ins
from hvdp.elastic import ObjectState, State, run_fn
from hvdp.elastic.handlers import FROZEN_BYTES
from hvdp.gradients import digest
from hvdp.jax import device
from hvdp.jax.bridge import wait_for_effects
from hvdp.jax.leaves import fold, is_key, is_nnx, named_leaves
from hvdp.jax.optimizer import AccumulationState

__all__ = ["JaxState", "ObjectState", "State", "run"]

T = TypeVar("T")


def restart() -> None:
    wait_for_effects()  # steps that are still queued must fail now, and not run in the new job
    runtime.restart()


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates `func(state, ...)`, which is called again from the last commit if ranks change."""
    return run_fn(func, restart)


@dataclass
class _Leaves:
    """A pytree without its structure, which may hold functions that belong to one process."""

    leaves: list[Any]


def _structure(value: Any) -> Any:
    """None unless `value` is a pytree with a JAX array in it, which its leaves can rebuild."""
    try:
        leaves, structure = jax.tree.flatten(value)
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return None
    nodes = jax.tree.leaves(value, lambda node: is_nnx(node, "Variable"))
    variables = [id(node) for node in nodes if is_nnx(node, "Variable")]
    if len(set(variables)) < len(variables):
        return None  # rebuilding would untie them
    return structure if any(isinstance(leaf, jax.Array) for leaf in leaves) else None


def _accumulations(value: Any) -> list[AccumulationState]:
    if _structure(value) is None:
        return []
    nodes = jax.tree.leaves(value, lambda node: isinstance(node, AccumulationState))
    return [node for node in nodes if isinstance(node, AccumulationState)]


def _large_arrays(value: Any) -> list[jax.Array]:
    leaves = jax.tree.leaves(value) if _structure(value) is not None else []
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return [a for a in arrays if jnp.issubdtype(a.dtype, jnp.number) and a.nbytes >= FROZEN_BYTES]


@jax.jit
def _have_same_bytes(new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.array_equal(new.ravel().view("uint8"), old.ravel().view("uint8"))


def _stand_in(array: jax.Array) -> object:
    """From a GPU, only a short fold comes to the host."""
    plain = jax.random.key_data(array) if is_key(array) else array
    is_folded = device.available() and jnp.issubdtype(plain.dtype, jnp.number)
    return (
        array.dtype,
        array.shape,
        digest.of_array(np.asarray(fold(plain) if is_folded else plain)),
    )


stand_ins[jax.Array] = _stand_in


class JaxState(ObjectState):
    """Keyword arguments are pytrees, such as parameters and an optimizer's state, or plain values.

    Assign each step's results to the attributes. A commit copies arrays, so they may be donated.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._unchanged: dict[int, jax.Array] = {}
        """During `save`, the last copy of each array that still has its bytes, by its id."""
        self._is_beginning = False
        super().__init__(**kwargs)
        self._structures = {name: _structure(value) for name, value in self._saved.items()}

    def save(self) -> None:
        for name, saved in self._saved.items():
            pairs = zip(_large_arrays(getattr(self, name)), _large_arrays(saved), strict=False)
            for new, old in pairs:
                is_like = (new.shape, new.dtype, new.sharding) == (
                    old.shape,
                    old.dtype,
                    old.sharding,
                )
                if is_like and _have_same_bytes(new, old):
                    self._unchanged[id(new)] = old
        try:
            super().save()
            self._frozen = list(self._unchanged.values())
        finally:
            self._unchanged = {}

    def _gather_first(self) -> None:
        self._is_beginning = True
        try:
            super()._gather_first()
        finally:
            self._is_beginning = False

    def _plain_values(self) -> dict[str, Any]:
        """A pytree with large arrays is compared leaf by leaf, so that only what differs travels.

        Its weights are expected to differ before the first sync, and under DiLoCo.
        """
        drifts = self._is_beginning or any(isinstance(v, OuterLoop) for v in vars(self).values())
        values = super()._plain_values()
        for name in [name for name, value in values.items() if _large_arrays(value)]:
            tree = values.pop(name)
            for path, leaf in () if drifts else named_leaves(tree):
                if isinstance(leaf, jax.Array | np.ndarray | Number):
                    values[name + path] = leaf
        return values

    def _assign(self, values: dict[str, Any]) -> None:
        """A value may be that of one leaf, under the name that `_plain_values` has given it."""
        rest, whole = dict(values), {}
        while rest:
            name = min(rest)  # a pytree's name comes before those of its leaves
            whole[name] = tree = rest.pop(name)
            if _large_arrays(tree):
                leaves = [rest.pop(name + path, leaf) for path, leaf in named_leaves(tree)]
                whole[name] = jax.tree.structure(tree).unflatten(leaves)
        super()._assign(whole)

    def check_host_updates(self) -> None:
        self._await_steps()
        super().check_host_updates()

    def _save_commit(self) -> None:
        self._await_steps()
        super()._save_commit()

    def _await_steps(self) -> None:
        """A step that has been dispatched may yet fail."""
        jax.effects_barrier()
        values = [getattr(self, name) for name in self._saved]
        jax.block_until_ready([value for value in values if _structure(value) is not None])

    def _is_accumulating(self) -> bool:
        found = (node for name in self._saved for node in _accumulations(getattr(self, name)))
        return any(leaf.any() for node in found for leaf in jax.tree.leaves(node.passes))

    def _copy(self, value: Any) -> Any:
        if _structure(value) is None:
            return copy.deepcopy(value)
        kept = self._unchanged
        copies = jax.tree.map(lambda a: kept[id(a)] if id(a) in kept else copy.deepcopy(a), value)
        return jax.block_until_ready(copies)

    def _packed(self) -> dict[str, Any]:
        packed = dict(self._saved)
        for name, structure in self._structures.items():
            if structure is not None and _structure(packed[name]) == structure:
                packed[name] = _Leaves(jax.tree.leaves(packed[name]))
        return packed

    def _unpacked(self, values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._tree(name, value.leaves) if isinstance(value, _Leaves) else value
            for name, value in values.items()
        }

    def _tree(self, name: str, leaves: list[Any]) -> Any:
        structure = self._structures.get(name)
        if structure is None or structure.num_leaves != len(leaves):
            raise ValueError(
                f"The commit has {len(leaves)} leaves for state.{name}, but here it began with "
                f"{structure.num_leaves if structure else 'no arrays'}. Build the same pytree."
            )
        return structure.unflatten(leaves)
