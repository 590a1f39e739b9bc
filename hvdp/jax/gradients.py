"""Takes gradients through a `FunctionalStore`, at once or from a traced function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.adapter import Array
from hvdp.adapter.packs import plan_packs
from hvdp.errors import MismatchError
from hvdp.gradients.buffers import Piece
from hvdp.gradients.functional import FunctionalStore, ReducerOptions
from hvdp.gradients.values import require_shape
from hvdp.jax import device
from hvdp.jax.bridge import Arrays, Axes, HostCall, Shape, is_traced
from hvdp.jax.operations import reduction
from hvdp.jax.residuals import StateHook, refuse_several_states


def mean_count(options: ReducerOptions, count: jax.typing.ArrayLike) -> jax.Array:
    """What turns the mean of the members' sums into the mean over their items. All members call."""
    mean = jax.lax.stop_gradient(jnp.asarray(count, float))
    if options.process_set.included():
        (mean,) = reduction("count", options.process_set)(mean)
    return jnp.where(mean > 0, mean, 1)


@dataclass(eq=False)
class _Pass(HostCall):
    """One pass through the store. It returns the gradients, and whether an update is due.

    Its inputs are an array for each of `pieces`, and a value for each of `settings`.
    """

    store: FunctionalStore
    pieces: Sequence[Piece]
    settings: Sequence[str]
    is_step = True

    def __post_init__(self) -> None:
        self.on_gpu, self.in_place = self.store.on_gpu, len(self.pieces)

    def serve(self, inputs: Sequence[Any], view: device.View) -> list[Array]:
        self._begin(inputs[self.in_place :], view)
        given = dict(zip(self.pieces, view(inputs[: self.in_place]), strict=True))
        if self.on_gpu:  # whatever is in no pack is reduced on the host
            given |= {at: np.asarray(each) for at, each in given.items() if isinstance(at, int)}
        is_ours = bool(given) and isinstance(inputs[0], np.ndarray)
        self.store.start(given, early=False, owned=given if is_ours else ())
        return self._finish()

    def _begin(self, values: Sequence[object], view: device.View) -> list[Array]:
        pairs = zip(self.settings, view(values), strict=True)
        self.store.begin(**{name: np.asarray(value).tolist() for name, value in pairs})
        return []

    def _start(
        self, pieces: Sequence[Piece], inputs: Sequence[object], view: device.View
    ) -> list[Array]:
        # XLA reuses the buffers as soon as the callback returns, so what leaves later is a copy.
        given = zip(pieces, view(inputs), strict=True)
        copies = {piece: self.store.copy(piece, array) for piece, array in given}
        self.store.start(copies, owned=copies)
        return []

    def _finish(self, *_: object) -> list[Array]:
        results, due = self.store.finish()
        mine = list(map(results.pop, self.pieces))
        for at in (at for at in results if isinstance(at, int)):
            raise MismatchError(
                f"The gradient {self.store.specs[at].name!r} is None here but not on every rank. "
                "Pass zeros instead."
            )
        return [*mine, np.array(due)]

    def in_chain(self, inputs: Arrays, shapes: Sequence[Shape], on_cpu: bool) -> Arrays:
        """Between hosts each part has a callback of its own, which XLA runs once it is computed."""
        store, comm = self.store, self.store.reducer.comm
        overlaps = comm is not None and comm.transport.overlaps and len(store.parts) > 1
        if self.on_gpu or not (on_cpu and overlaps):
            return super().in_chain(inputs, shapes, on_cpu)

        def call(function: device.Function, arrays: Arrays, outs: Sequence[Shape]) -> Arrays:
            return device.call_traced(self.noted(function), arrays, outs, False, 0)

        given = dict(zip(self.pieces, inputs, strict=False))
        token = call(self._begin, inputs[self.in_place :], [device.TOKEN])
        for part in map(set, store.parts):
            pieces = [each for each in given if np.ravel(each)[0] in part]
            arrays = [given[each] for each in pieces]
            token = call(partial(self._start, pieces), [*arrays, *token], [device.TOKEN])
        return call(self._finish, token, shapes)

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        return [*inputs[: self.in_place], Shape((), np.bool_)]

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        if isinstance(self.store.reducer.hook, StateHook):
            refuse_several_states()
        return super().vmap(inputs, axes)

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


def reduce_gradients(
    store: FunctionalStore, gradients: Sequence[jax.Array | None], **settings: jax.typing.ArrayLike
) -> tuple[list[jax.Array | None], jax.Array]:
    """The reduced gradients, and whether an update is due. `settings` go to the store's `begin`."""
    given = {at: jnp.asarray(each) for at, each in enumerate(gradients) if each is not None}
    for at, gradient in given.items():
        if gradient.shape != (spec := store.specs[at]).shape:
            require_shape(spec, gradient.shape)
            given[at] = gradient.reshape(spec.shape)
    dtypes = {at: gradient.dtype.name for at, gradient in given.items()}
    packs = plan_packs(store, dtypes, on_host=is_traced(gradients))
    flats = [device.concatenate(pack, list(map(given.pop, pack.positions))) for pack in packs]
    call = _Pass(store, [*given, *(pack.positions for pack in packs)], list(settings))
    outs = iter(call(*given.values(), *flats, *settings.values()))
    reduced = {at: next(outs) for at in given}
    for pack in packs:
        reduced |= device.split(pack, next(outs))
    return list(map(reduced.get, range(len(gradients)))), next(outs)
