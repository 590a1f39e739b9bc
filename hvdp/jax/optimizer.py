"""`DistributedOptimizer`, which wraps any optax transformation."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp

from hvdp.adapter import Array, Average, ProcessSet, global_process_set, runtime
from hvdp.adapter.stores import reducer_options, store_for
from hvdp.compression import Compression
from hvdp.compression.feedback import CodecHook
from hvdp.frameworks import require
from hvdp.gradients.arguments import checked_count, require_positive
from hvdp.gradients.functional import ReducerOptions
from hvdp.gradients.hook import CommHook
from hvdp.gradients.registry import registry
from hvdp.jax import bridge, compat, device, losses
from hvdp.jax.collectives import require_same_indices, with_values
from hvdp.jax.compat import PyTree
from hvdp.jax.gradients import reduce_gradients
from hvdp.jax.leaves import is_float0, is_key, is_sparse, named_leaves
from hvdp.jax.operations import FRAMEWORK
from hvdp.jax.residuals import Inits, StateHook, tell
from hvdp.jax.weights import Unshown, Weights, floating_leaves

if TYPE_CHECKING:
    import optax

Update = tuple[PyTree, PyTree]
"""The changes to the parameters, and the next state."""
Count: TypeAlias = jax.typing.ArrayLike | None


class AccumulationState(NamedTuple):
    """The state with `backward_passes_per_step` above 1. Each rank has its own `total`."""

    passes: jax.Array
    """The passes of this step so far. If they had counts it is -(passes + k * their sum), since a
    further leaf would change the structure of checkpoints."""
    total: PyTree
    inner: PyTree


def _checked(count: Count) -> Count:
    """The value of an array is checked when the step runs."""
    if count is None or (isinstance(count, jax.Array) and not count.ndim):
        return count
    return checked_count(count)


class _Distributed:
    def __init__(
        self, inner: optax.GradientTransformationExtraArgs, options: ReducerOptions
    ) -> None:
        self._initial, self._inits = Unshown(), None
        self._joins = registry().generation if runtime.current() else 0
        if isinstance(hook := options.make_hook(), CodecHook):
            self._inits = Inits()
            options = replace(options, make_hook=partial(StateHook, hook.codec, self._inits))
        self._inner, self.options = inner, options

    def init(self, params: PyTree) -> PyTree:
        self._initial.note(params)
        state = self._inner.init(params)
        if self._inits and jax.tree.leaves(params):  # optax.tree_map_params only wants a structure
            tell(self._inits.note, state, params)
        return state

    def update(
        self,
        updates: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        count: Count = None,
        **extra: PyTree,
    ) -> Update:
        count = _checked(count)
        return self.step(updates, state, params, count, losses.per_item(self.options, extra, count))

    def step(
        self, updates: PyTree, state: PyTree, params: PyTree, count: Count, extra: dict[str, PyTree]
    ) -> Update:
        self._check(extra)
        reduced, hook = self._reduce(updates, state, params, count)
        unshown = self._initial if params is None else None
        weights = Weights.of_latest(self.options, unshown, self._joins)
        if extra and self.options.process_set.included():
            # Line searches and plateau schedules decide by these, and all ranks must decide alike.
            extra = losses.join(self.options, extra, updates, reduced)
        changes, new = self._inner.update(reduced, state, params, **extra)
        applied = _applied(params, changes, is_exact=isinstance(hook, StateHook))
        if isinstance(hook, StateHook):
            tell(hook.after, new, applied)
        shown = ("updates", changes) if params is None else ("params", applied)
        weights.compare_after_step(floating_leaves(*shown))
        return changes, new

    def _check(self, extra: dict[str, PyTree]) -> None:
        if "value_fn" in extra and self._inits:
            raise ValueError(
                "A line search needs exact gradients, so it cannot converge with this "
                "compression. Use Compression.none, or do not pass value_fn."
            )
        if names := compat.vmap_axis_names():
            raise ValueError(
                f"The optimizer runs under vmap(axis_name={names[0]!r}). lax.pmean and BatchNorm "
                "over that axis would see only this rank's data. Drop the axis_name, and use "
                "hvd.allreduce and hvd.sync_batch_norm, or SyncBatchNorm from hvdp.jax.linen or "
                "hvdp.jax.nnx."
            )

    def _reduce(
        self, updates: PyTree, state: PyTree, params: PyTree, count: Count
    ) -> tuple[PyTree, CommHook]:
        named, known = named_leaves(updates, is_sparse), dict(named_leaves(params, is_sparse))
        given = {
            at: self._dense(name, leaf, known.get(name))
            for at, (name, leaf) in enumerate(named)
            if not is_float0(leaf) and not is_key(leaf)
        }
        gradients, names = list(given.values()), [named[at][0] for at in given]
        how = {"on_gpu": device.available(), "narrow": count is None}
        order = compat.order_of(gradients)
        store = store_for(FRAMEWORK, self.options, gradients, (), names, order=order, **how)
        if isinstance(hook := store.reducer.hook, StateHook):
            tell(hook.before, state, params)
        results, _ = reduce_gradients(store, gradients, **{} if count is None else {"count": count})
        leaves = [leaf for _, leaf in named]
        for at, result in zip(given, results, strict=True):
            leaves[at] = _in_form_of(leaves[at], result, known.get(named[at][0]))
        return jax.tree.structure(updates, is_sparse).unflatten(leaves), hook

    def _dense(self, name: str, gradient: PyTree, weight: PyTree) -> jax.Array:
        if not is_sparse(gradient):
            return jnp.asarray(gradient)
        if _is_dense(weight):
            return gradient.todense()
        if weight is None and self.options.process_set.included():
            require_same_indices(name, gradient, self.options.process_set)
        return gradient.data


def _is_dense(weight: PyTree) -> bool:
    return weight is not None and not is_sparse(weight)


def _in_form_of(gradient: PyTree, result: jax.Array, weight: PyTree) -> PyTree:
    if not is_sparse(gradient):
        return result
    if _is_dense(weight):
        return type(gradient).fromdense(result, nse=result.size)  # any entry may be set now
    return with_values(gradient, result)


def _applied(params: PyTree, changes: PyTree, is_exact: bool) -> PyTree:
    """The weights that `optax.apply_updates` will give."""
    if params is None:
        return None
    moves = {name: each for name, each in named_leaves(changes) if bridge.is_inexact(each)}
    # XLA might fuse the sum with the learning rate, and round it in another way. And it adds the
    # weight into a scatter that is a function's only result, as if nothing else used that.
    if is_exact or len(moves) == 1:
        moves = jax.lax.optimization_barrier(jax.lax.stop_gradient(moves))
    leaves = [
        (leaf + moves[name]).astype(leaf.dtype)  # as there, so that XLA computes it only once
        if name in moves and bridge.is_inexact(leaf) and leaf.shape == moves[name].shape
        else leaf
        for name, leaf in named_leaves(params)
    ]
    return jax.tree.structure(params).unflatten(leaves)


class _Accumulating:
    def __init__(self, inner: _Distributed, passes: int, average: bool) -> None:
        self._inner, self._passes, self._divisor = inner, passes, passes if average else 1

    def init(self, params: PyTree) -> AccumulationState:
        zeros = jax.tree.map(jnp.zeros_like, params)
        return AccumulationState(jnp.zeros((), jnp.int32), zeros, self._inner.init(params))

    def update(
        self,
        updates: PyTree,
        state: AccumulationState,
        params: PyTree = None,
        *,
        count: Count = None,
        **extra: PyTree,
    ) -> Update:
        total = jax.tree.map(_added, state.total, updates, is_leaf=is_sparse)
        zeros = jax.tree.map(jnp.zeros_like, total)
        count, passes = _checked(count), state.passes + 1
        position, items = passes, None
        if count is not None:
            (passes,) = bridge.Callback(self._counted)(state.passes, count)
            position = -state.passes % self._passes + 1
            items = (-passes - position) // self._passes

        def step() -> Update:
            gradient = partial(_gradient, self._divisor if count is None else 1)
            gradients = jax.tree.map(gradient, total, updates, is_leaf=is_sparse)
            if count is None:
                bridge.Callback(_require_uncounted)(state.passes)
            more = losses.per_item(self._inner.options, extra, count)
            stepped = self._inner.step(gradients, state.inner, params, items, more)
            changes, inner = jax.tree.map(_like, stepped, (zeros, state.inner))
            return changes, AccumulationState(jnp.zeros_like(state.passes), zeros, inner)

        def wait() -> Update:
            return zeros, AccumulationState(passes, total, state.inner)

        due = (position >= self._passes) | (count is None and state.passes < 0)
        if bridge.is_traced([due]):
            return jax.lax.cond(_unmapped(due), step, wait)
        return step() if due else wait()

    def _counted(self, passes: Array, count: Array) -> int:
        """`AccumulationState.passes` after one more pass with this count."""
        _require_uncounted(-passes)
        items = checked_count(count.tolist())
        after = int(passes) - 1 - self._passes * items
        if items % 1 or after <= -(1 << 31):
            raise ValueError(
                "With backward_passes_per_step=k, counts must be whole numbers whose sum over a "
                f"rank's passes is below 2**31 / k, but this one is {items}. Scale the counts and "
                "the loss alike."
            )
        return int(after)


def _require_uncounted(passes: Array) -> None:
    if passes < 0:
        raise ValueError(
            "Only some backward passes of this step have a count. Give one to each, or to none."
        )


def _gradient(divisor: int, total: PyTree, last: PyTree) -> PyTree:
    if is_sparse(total):
        return with_values(last, total.data / divisor)
    if is_float0(last) or is_key(last):
        return last
    return _in_form_of(last, total / divisor, total)


def _added(total: PyTree, gradient: PyTree) -> PyTree:
    if is_float0(gradient) or is_key(gradient) or gradient is None:
        return total
    if is_sparse(total):
        return with_values(total, _added(total.data, gradient.data))
    return (total + (gradient.todense() if is_sparse(gradient) else gradient)).astype(total.dtype)


def _like(new: PyTree, old: PyTree) -> PyTree:
    """Both branches of a `cond` need the same dtypes."""
    if is_float0(new):
        return old
    return new if is_key(new) else jnp.asarray(new, jnp.result_type(old))


@jax.custom_batching.custom_vmap
def _unmapped(due: jax.Array) -> jax.Array:
    return due


@_unmapped.def_vmap
def _refuse_vmap(*_: object) -> NoReturn:
    raise ValueError(
        "backward_passes_per_step does not work under vmap, which cannot map a branch that "
        "communicates. Use jax.lax.map, or wrap optax.MultiSteps in the DistributedOptimizer."
    )


def DistributedOptimizer(
    optimizer: optax.GradientTransformation,
    *,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    groups: int | None = None,
    process_set: ProcessSet = global_process_set,
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation that reduces the gradients and hands them to `optimizer`.

    All members call `update`. With `backward_passes_per_step=k` gradients add up in the state,
    and only every k-th call communicates and gives updates that are not zero. With
    `update(..., count=n)` the gradients are sums over n items, and `optimizer` gets their mean over
    the items of all ranks and passes.
    """
    require("optax", extra="jax")
    import optax

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"Expected an optax transformation, but got {optimizer!r}.")
    options = reducer_options(
        FRAMEWORK,
        "optimizer",
        compression,
        op=op,
        predivide=gradient_predivide_factor,
        groups=None if groups is None else require_positive("groups", groups),
        process_set=process_set,
    )
    passes = require_positive("backward_passes_per_step", backward_passes_per_step)
    each = _Distributed(optax.with_extra_args_support(optimizer), options)
    wrapped = each if passes == 1 else _Accumulating(each, passes, average_aggregated_gradients)
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)
