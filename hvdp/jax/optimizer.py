"""`DistributedOptimizer`, which wraps any optax transformation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvdp.compression import Compression
from hvdp.compression.feedback import CodecReducer
from hvdp.core import lending
from hvdp.core.arguments import require_positive
from hvdp.core.buckets import Slot
from hvdp.core.ops import Average
from hvdp.core.pipeline import Distribution
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.frameworks import require
from hvdp.jax import bridge, device
from hvdp.jax.collectives import allreduce
from hvdp.jax.functions import named_leaves
from hvdp.jax.gradients import reduce_gradients


class AccumulationState(NamedTuple):
    """The state with `backward_passes_per_step` above 1. Each rank has its own `total`."""

    passes: jax.Array
    total: Any
    inner: Any


class _Distributed:
    def __init__(self, inner: Any, how: Distribution, passes: int, average_passes: bool) -> None:
        self.distribution = how
        self._inner, self._passes, self._average_passes = inner, passes, average_passes

    def init(self, params: Any) -> Any:
        state = self._inner.init(params)
        if self._passes == 1:
            return state
        zeros = jax.tree.map(jnp.zeros_like, params)
        return AccumulationState(jnp.zeros((), jnp.int32), zeros, state)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if self._passes == 1:
            return self._step(updates, state, params, extra)
        total = jax.tree.map(lambda old, new: (old + new).astype(old.dtype), state.total, updates)
        zeros = jax.tree.map(jnp.zeros_like, total)

        def step() -> Any:
            divisor = self._passes if self._average_passes else 1
            gradients = jax.tree.map(lambda leaf: leaf / divisor, total)
            changes, inner = self._step(gradients, state.inner, params, extra)
            changes, inner = _like((changes, inner), (zeros, state.inner))
            return changes, AccumulationState(jnp.zeros_like(state.passes), zeros, inner)

        def wait() -> Any:
            return zeros, AccumulationState(state.passes + 1, total, state.inner)

        due = state.passes + 1 == self._passes
        if bridge.is_traced([due]):
            return jax.lax.cond(due, step, wait)
        return step() if due else wait()

    def _step(self, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> Any:
        how = self.distribution
        if "value_fn" in extra and isinstance(how.make_reducer(), CodecReducer):
            raise ValueError(
                "A line search needs exact gradients, so it cannot converge with this "
                "compression. Use Compression.none, or do not pass value_fn."
            )
        reduced, extra = self._reduce(updates, params), dict(extra)
        if extra and how.process_set.included():
            # Line searches and plateau schedules decide by these, and all ranks must decide alike.
            combine = partial(allreduce, op=how.op, process_set=how.process_set)
            if "grad" in extra:
                extra["grad"] = reduced if extra["grad"] is updates else combine(extra["grad"])
            if "value" in extra:
                extra["value"] = combine(extra["value"])
            if "value_fn" in extra:
                extra["value_fn"] = _JoinedLoss(extra["value_fn"], combine)
        return self._inner.update(reduced, state, params, **extra)

    def _reduce(self, updates: Any, params: Any) -> Any:
        paths, structure = jax.tree_util.tree_flatten_with_path(updates)
        given = {
            jax.tree_util.keystr(path): jnp.asarray(leaf)
            for path, leaf in paths
            if getattr(leaf, "dtype", None) != jax.dtypes.float0
        }
        slots = [Slot(leaf.dtype.name, leaf.shape, name) for name, leaf in given.items()]
        if device.available():
            slots = lending.gpu_slots(self.distribution, slots)
        pipeline, weights = self.distribution.pipeline(slots, ()), []
        if not pipeline.exchange.early_check.done:
            weights = list(map(named_leaves(params).get, given))
        results, _ = reduce_gradients(pipeline, list(given.values()), weights)
        reduced = dict(zip(given, results, strict=True))
        return structure.unflatten(
            [reduced.get(jax.tree_util.keystr(path), leaf) for path, leaf in paths]
        )


def _like(tree: Any, model: Any) -> Any:
    return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, jnp.result_type(old)), tree, model)


class _JoinedLoss:
    """A rank's loss function, turned into that of the joined batches, derivative included."""

    def __init__(self, local: Callable[..., Any], combine: Callable[[Any], Any]) -> None:
        self._local, self._combine = local, combine
        self.__wrapped__ = local  # optax chooses its arguments by the signature

    def __call__(self, params: Any, **arguments: Any) -> Any:
        fixed = jax.lax.stop_gradient(params)
        local = jax.value_and_grad(self._local)(fixed, **arguments)
        value, gradient = self._combine(local)
        moves = jax.tree.map(lambda g, p, at: jnp.sum(g * (p - at)).real, gradient, params, fixed)
        return value + sum(jax.tree.leaves(moves))


def DistributedOptimizer(
    optimizer: Any,
    *,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    groups: int | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optax transformation that reduces the gradients and hands them to `optimizer`.

    All members call `update`. With `backward_passes_per_step=k` gradients add up in the state,
    and only every k-th call communicates and gives updates that are not zero.
    """
    require("optax", extra="jax")
    import optax

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"Expected an optax transformation, but got {optimizer!r}.")
    how = Distribution(
        "optimizer",
        partial(bridge.reducer_for, compression),
        op=op,
        predivide=gradient_predivide_factor,
        groups=None if groups is None else require_positive("groups", groups),
        process_set=process_set,
    )
    passes = require_positive("backward_passes_per_step", backward_passes_per_step)
    inner = optax.with_extra_args_support(optimizer)
    wrapped = _Distributed(inner, how, passes, average_aggregated_gradients)
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)
