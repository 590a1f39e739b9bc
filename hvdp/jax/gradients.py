"""Takes gradients through a pipeline of the core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.core import runtime
from hvdp.core.arrays import GPU, Array
from hvdp.core.pipeline import Pipeline
from hvdp.core.replicas import SAMPLED
from hvdp.errors import MismatchError
from hvdp.jax.bridge import Shape, host_call, shape_of

_MOST_SAMPLES = 16  # they stay in the compiled step for good


def _samples(pipeline: Pipeline, weights: Sequence[Any]) -> tuple[list[int], list[jax.Array]]:
    """For the check of the replicas: some positions, and one array with a row for each."""
    if pipeline.exchange.early_check.done or runtime.size() == 1:
        return [], []
    usable = [at for at, each in enumerate(weights) if getattr(each, "size", 0)]
    # Biases and scales tend to start equal anyway.
    usable = [at for at in usable if weights[at].ndim > 1] or usable
    chosen = usable[:: -(-len(usable) // _MOST_SAMPLES) or 1]
    rows = []
    for at in chosen:
        weight = jnp.atleast_1d(jax.lax.stop_gradient(weights[at]))
        head = weight[(0,) * (weight.ndim - 1)][:SAMPLED].real.astype(jnp.float32)
        rows.append(jnp.pad(head, (0, SAMPLED - len(head))))
    return chosen, [jnp.stack(rows)] if rows else []


def reduce_gradients(
    pipeline: Pipeline,
    gradients: Sequence[jax.Array | None],
    weights: Sequence[Any] = (),
    **settings: Any,
) -> tuple[list[Any], jax.Array]:
    """The reduced gradients, and whether an update is due. `settings` go to `Pipeline.begin`."""
    given = {at: jnp.asarray(each) for at, each in enumerate(gradients) if each is not None}
    names, positions, count = list(settings), list(given), len(gradients)
    on_gpu, slots = any(pipeline.exchange.on_gpu), pipeline.slots
    dtypes = [each.dtype for each in given.values()]
    if on_gpu:
        given = {at: each.astype(slots[at].dtype) for at, each in given.items()}

    sampled, samples = _samples(pipeline, weights)

    def host(*arrays: Array) -> list[Any]:
        if sampled:
            rows, arrays = arrays[-1], arrays[:-1]
            pipeline.show_weights(
                lambda at: np.asarray(rows)[sampled.index(at)] if at in sampled else None
            )
        values = {
            name: np.asarray(array).item() for name, array in zip(names, arrays, strict=False)
        }
        local = dict(zip(positions, arrays[len(names) :], strict=True))
        if on_gpu:
            local = {at: a if slots[at].device == GPU else np.asarray(a) for at, a in local.items()}
        results, due = pipeline.run(list(map(local.get, range(count))), **values)
        for at, result in enumerate(results):
            if result is not None and at not in local:
                raise MismatchError(
                    f"The gradient {pipeline.slots[at].name!r} is None here but not on every "
                    "rank. Pass zeros instead."
                )
        return [np.bool_(due), *(results[at] for at in positions)]

    inputs = [*map(jnp.asarray, settings.values()), *given.values(), *samples]
    due, *outs = host_call(
        host, inputs, lambda: [Shape((), np.bool_), *map(shape_of, given.values())], on_gpu
    )
    if on_gpu:
        outs = [out.astype(dtype) for out, dtype in zip(outs, dtypes, strict=True)]
    return list(map(dict(zip(positions, outs, strict=True)).get, range(count))), due
