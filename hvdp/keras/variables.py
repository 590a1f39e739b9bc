"""The variables of Keras 3 and of tf-keras, as the core sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdp.core import calls, lending, runtime
from hvdp.core.arrays import Array, contiguous
from hvdp.core.buckets import Slot
from hvdp.core.collectives import Broadcast
from hvdp.core.pipeline import Distribution, Pipeline, Tag, slot_name
from hvdp.keras.flavour import is_keras_3, keras

_BROADCAST_BYTES = 256 << 20  # bounds the copies on the host


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and hasattr(value, "shape")


def is_fixed(weight: Any) -> bool:
    """tf-keras also has weights of any length, and stand-ins for vocabularies."""
    return is_variable(weight) and getattr(weight.shape, "is_fully_defined", lambda: True)()


def tag_of(variable: Any) -> Tag:
    if not is_variable(variable):
        raise ValueError(f"Expected a variable, but got a {type(variable).__name__}.")
    return Tag.of(variable)


def pipeline_for(
    how: Distribution,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    on_gpu: bool = False,
    narrow: bool = False,
) -> Pipeline:
    slots = [
        Slot(v.dtype if g is None else g.dtype.name, tuple(v.shape), slot_name(at, v.name))
        for at, (g, v) in enumerate(zip(gradients, variables, strict=True))
    ]
    tags = list(map(tag_of, variables))
    return how.pipeline(lending.gpu_slots(how, slots, tags, narrow) if on_gpu else slots, tags)


def read(variables: Sequence[Any], package: Any = keras) -> list[Array]:
    if is_keras_3(package):
        # Recent Keras cannot convert its own variables under NumPy 1.
        values = [each.value if isinstance(each, package.Variable) else each for each in variables]
        return [contiguous(package.ops.convert_to_numpy(value)) for value in values]
    return list(map(contiguous, package.backend.batch_get_value(variables)))


def write(variables: Sequence[Any], values: Sequence[Any], package: Any = keras) -> None:
    pairs = list(zip(variables, values, strict=True))
    if is_keras_3(package):
        for variable, value in pairs:
            variable.assign(value)
    else:
        package.backend.batch_set_value(pairs)


def _broadcast_batch(
    variables: Sequence[Any], values: list[Array], root: int, package: Any
) -> None:
    lane = runtime.lane()
    outs = values if runtime.rank() == root else None
    results = calls.run(lane, Broadcast(lane, values, outs, root), "broadcast_", "keras")
    if runtime.rank() != root:
        write(variables, results, package)


def broadcast_variables(variables: Sequence[Any], root_rank: int, package: Any = keras) -> None:
    """Overwrite the variables with the root's, at once. All ranks call."""
    batch, values, nbytes = [], [], 0
    for variable in variables:
        (value,) = read([variable], package)
        batch.append(variable)
        values.append(value)
        nbytes += value.nbytes
        if nbytes >= _BROADCAST_BYTES:
            _broadcast_batch(batch, values, root_rank, package)
            batch, values, nbytes = [], [], 0
    _broadcast_batch(batch, values, root_rank, package)
