"""Takes gradients through a `FunctionalStore`, at once or from a traced function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import Array, runtime
from hvdp.adapter.packs import Pack, plan_packs
from hvdp.adapter.stores import placed
from hvdp.errors import MismatchError
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, require_shape
from hvdp.jax import device
from hvdp.jax.bridge import Arrays, Axes, HostCall, Shape
from hvdp.jax.operations import reduction
from hvdp.jax.weights import Weights


def mean_count(options: ReducerOptions, count: jax.typing.ArrayLike) -> jax.Array:
    """What turns the mean of the members' sums into the mean over their items. All members call."""
    mean = jax.lax.stop_gradient(jnp.asarray(count, float))
    if options.process_set.included():
        (mean,) = reduction("count", options.process_set)(mean)
    return jnp.where(mean > 0, mean, 1)


@dataclass(eq=False)
class _Pass(HostCall):
    """One pass through the store. It returns the gradients, and whether an update is due.

    Its inputs are the gradients at `positions`, a tensor for each of `packs`, a value for each of
    `settings`, and the weights that are `named`, for the check of the replicas.
    """

    store: FunctionalStore
    positions: Sequence[int]
    packs: Sequence[Pack]
    settings: Sequence[str]
    named: Sequence[str]

    def __post_init__(self) -> None:
        self.on_gpu, self.in_place = self.store.on_gpu, len(self.positions) + len(self.packs)

    def serve(self, inputs: Sequence[Any], view: device.View) -> list[Array]:
        store, count = self.store, self.in_place
        end = count + len(self.settings)
        values = (np.asarray(array).tolist() for array in view(inputs[count:end]))
        settings, gradients = dict(zip(self.settings, values, strict=True)), list(inputs[:count])
        with Weights.of(store).showing(self.named, inputs[end:], view):
            is_ours = 0 < count == len(store.specs) and isinstance(inputs[0], np.ndarray)
            if is_ours and inputs[0].flags.writeable and store.run_in_place(gradients, **settings):
                return [*gradients, np.array(True)]
            return self._one_by_one(view(gradients), settings)

    def _one_by_one(self, arrays: Sequence[Array], settings: dict[str, float]) -> list[Array]:
        store = self.store
        specs, local = store.specs, dict(zip(self.positions, arrays, strict=False))
        for pack, flat in zip(self.packs, arrays[len(self.positions) :], strict=False):
            local |= pack.split(flat)
        given = list(map(local.get, range(len(specs))))
        results, due = store.run(placed(store, given) if self.on_gpu else given, **settings)
        for at, result in enumerate(results):
            if result is not None and at not in local:
                raise MismatchError(
                    f"The gradient {specs[at].name!r} is None here but not on every rank. "
                    "Pass zeros instead."
                )
        flats = [pack.join(results, runtime.engine().gpu.device) for pack in self.packs]
        return [*(results[at] for at in self.positions), *flats, np.array(due)]

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        return [*inputs[: self.in_place], Shape((), np.bool_)]

    def jvp(self, inputs: Arrays, tangents: dict[int, jax.Array]) -> dict[int, jax.Array]:
        """For a derivative through the update. Compression counts as exact in it."""
        options = self.store.options
        reduce = reduction("gradients", options.process_set, options.op)
        own = {at: each for at, each in tangents.items() if at < self.in_place}
        if "count" in self.settings:
            count = inputs[self.in_place + self.settings.index("count")]
            divisor = mean_count(options, count)
            own = {at: (each / divisor).astype(each.dtype) for at, each in own.items()}
        return reduce.jvp(inputs, own) if own and options.process_set.included() else own


@dataclass(eq=False)
class _PassOfState(_Pass):
    """Also takes a state's marks and its index under `vmap`, and gives what `choose` returns."""

    choose: Callable[[Sequence[int], int], int]

    def serve(self, inputs: Sequence[object], view: device.View) -> list[Array]:
        marks, index = (np.asarray(each).tolist() for each in view(inputs[-2:]))
        chosen = np.array(self.choose(marks, index), np.int32)
        return [*super().serve(inputs[:-2], view), chosen]

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        return [*super().shapes(inputs), Shape((), np.int32)]

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        size = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
        index = inputs[-1] * size + jnp.arange(size)
        return super().vmap([*inputs[:-1], index], [*axes[:-1], 0])


def _reduce(
    store: FunctionalStore,
    gradients: Sequence[jax.Array | None],
    weights: Mapping[str, jax.Array],
    settings: dict[str, jax.typing.ArrayLike],
    make: Callable[..., _Pass],
    more: Arrays = (),
) -> tuple[list[jax.Array | None], Arrays]:
    given = {at: jnp.asarray(each) for at, each in enumerate(gradients) if each is not None}
    for at, gradient in given.items():
        if gradient.shape != (spec := store.specs[at]).shape:
            require_shape(spec, gradient.shape)
            given[at] = gradient.reshape(spec.shape)
    packs = plan_packs(store, {at: g.dtype.name for at, g in given.items() if store.on_gpu})
    flats = [device.concatenate(pack, list(map(given.pop, pack.positions))) for pack in packs]
    call = make(store, list(given), packs, list(settings), list(weights))
    outs = iter(call(*given.values(), *flats, *settings.values(), *weights.values(), *more))
    reduced = {at: next(outs) for at in given}
    for pack in packs:
        reduced |= device.split(pack, next(outs))
    return list(map(reduced.get, range(len(gradients)))), list(outs)


def reduce_gradients(
    store: FunctionalStore,
    gradients: Sequence[jax.Array | None],
    weights: Mapping[str, jax.Array],
    **settings: jax.typing.ArrayLike,
) -> tuple[list[jax.Array | None], jax.Array]:
    """The reduced gradients, and whether an update is due. `settings` go to the store's `begin`."""
    reduced, (due,) = _reduce(store, gradients, weights, settings, _Pass)
    return reduced, due


def reduce_for_state(
    store: FunctionalStore,
    gradients: Sequence[jax.Array | None],
    weights: Mapping[str, jax.Array],
    marks: jax.Array,
    choose: Callable[[Sequence[int], int], int],
    **settings: jax.typing.ArrayLike,
) -> tuple[list[jax.Array | None], jax.Array]:
    """The reduced gradients, and the result of `choose(marks, index)`, which runs just before."""
    make = partial(_PassOfState, choose=choose)
    reduced, (_, chosen) = _reduce(store, gradients, weights, settings, make, [marks, jnp.int32(0)])
    return reduced, chosen
