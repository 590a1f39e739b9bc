"""`DiLoCo` for JAX. It surrounds the compiled step, which therefore needs no callback."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from hvdp.adapter import Array
from hvdp.adapter.diloco import OuterLoop, State
from hvdp.jax.bridge import is_traced
from hvdp.jax.compat import PyTree
from hvdp.jax.leaves import named_leaves
from hvdp.jax.optimizer import DistributedOptimizer

if TYPE_CHECKING:
    import optax


def _like(value: Array, leaf: jax.Array) -> jax.Array:
    return jax.device_put(np.array(value, leaf.dtype), leaf.sharding if leaf.committed else None)


class DiLoCo(OuterLoop):
    """Has the `init` and `update` of an optax transformation. Run each step through `step`.

    `settings` are those of `hvdp.torch.DiLoCo`. All ranks begin with the same parameters, step
    equally often, and take the final model from `synchronize`.
    """

    def __init__(self, optimizer: optax.GradientTransformation, **settings: Any) -> None:
        super().__init__(**settings)
        self._inner = optimizer
        if self.host is not None:
            self._inner = DistributedOptimizer(optimizer, process_set=self.host)
        self._params = self._opt_state = None
        """As the last step has left them."""
        self._leaves: dict[str, jax.Array] = {}
        self._written: dict[str, Array] = {}
        self._loaded: list[Array] = []
        self._is_stepping = False

    def init(self, params: PyTree) -> PyTree:
        self._params, self._opt_state = params, self._inner.init(params)
        return self._opt_state

    def update(self, *args: PyTree, **extra: PyTree) -> tuple[PyTree, PyTree]:
        if not self._is_stepping:
            raise ValueError(
                "The ranks would train alone. Under DiLoCo, run the training step as "
                "optimizer.step(train_step, params, opt_state, ...)."
            )
        return self._inner.update(*args, **extra)

    def step(
        self, function: Callable[..., Any], params: PyTree, opt_state: PyTree, *args: PyTree
    ) -> tuple[PyTree, ...]:
        """`function(params, opt_state, *args)`, which returns those two anew and anything more.

        Leaves of `params` under the key "batch_stats", and integers, are running statistics.
        """
        if self._loaded:
            leaves, structure = jax.tree.flatten(opt_state)
            pairs = zip(self._loaded, leaves, strict=True)
            opt_state, self._loaded = structure.unflatten([_like(*pair) for pair in pairs]), []
        params = self._with_written(params)
        self.before_step()
        self._is_stepping = True
        try:
            params, self._opt_state, *more = function(params, opt_state, *args)
        finally:
            self._is_stepping = False
        self._with_written(params)
        self.after_step()
        return self._with_written(params), self._opt_state, *more

    def synchronize(self, params: PyTree) -> PyTree:  # type: ignore[override]
        """End the round now, and return the one model of all ranks. All ranks call."""
        params = self._with_written(params)
        super().synchronize()
        return self._with_written(params)

    def _with_written(self, params: PyTree) -> PyTree:
        """Hold `params`, with all that an outer step or a loaded state has changed in them."""
        if new := self._written:
            leaves = [_like(new[n], leaf) if n in new else leaf for n, leaf in named_leaves(params)]
            params = jax.tree.structure(params).unflatten(leaves)
        self._params, self._leaves, self._written = params, {}, {}
        return params

    def _named(self) -> dict[str, jax.Array]:
        self._leaves = self._leaves or dict(named_leaves(self._params))
        return self._leaves

    def find(self) -> tuple[list[str], list[str]]:
        named = self._named()
        if is_traced([*named.values()]) or any("opt_state" in name for name in named):
            raise ValueError("Call optimizer.step() outside jit, with the parameters alone first.")
        statistics = [n for n in named if "batch_stats" in n or named[n].dtype.kind in "iub"]
        return [name for name in named if name not in statistics], statistics

    def shape(self, name: str) -> tuple[int, ...]:
        return self._named()[name].shape  # a step that failed has left no values to read

    def read(self, name: str) -> Array:
        leaf = self._named()[name]
        return np.array(self._written.get(name, leaf), leaf.dtype)

    def write(self, name: str, value: Array) -> None:
        self._written[name] = value

    def state_dict(self) -> State:
        inner = self._loaded or list(map(np.array, jax.tree.leaves(self._opt_state)))
        return {**super().state_dict(), "inner": inner}

    def load_state_dict(self, state: State) -> None:
        """The next `step` takes its inner state, and in mid-round its parameters, from this."""
        self._written = {}
        super().load_state_dict(state)
        self._loaded = state["inner"]
