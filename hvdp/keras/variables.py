"""The variables of Keras 3 and of tf-keras, as the core sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdp.adapter import dlpack
from hvdp.core import calls, runtime
from hvdp.core.arrays import Array, contiguous
from hvdp.core.collectives import Broadcast
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, VariableKey, spec_name
from hvdp.keras.flavour import is_keras_3, keras

_BROADCAST_BYTES = 256 << 20  # bounds the copies on the host


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and hasattr(value, "shape")


def is_fixed(weight: Any) -> bool:
    """tf-keras also has weights of any length, and stand-ins for vocabularies."""
    return is_variable(weight) and getattr(weight.shape, "is_fully_defined", lambda: True)()


def key_of(variable: Any) -> VariableKey:
    if not is_variable(variable):
        raise ValueError(f"Expected a variable, but got a {type(variable).__name__}.")
    return VariableKey.of(variable)


def store_for(
    options: ReducerOptions,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    on_gpu: bool = False,
    narrow: bool = False,
) -> FunctionalStore:
    specs = [
        TensorSpec(v.dtype if g is None else g.dtype.name, tuple(v.shape), spec_name(at, v.name))
        for at, (g, v) in enumerate(zip(gradients, variables, strict=True))
    ]
    keys = list(map(key_of, variables))
    return options.store(dlpack.gpu_specs(options, specs, keys, narrow) if on_gpu else specs, keys)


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
    comm = runtime.communicator()
    outs = values if runtime.rank() == root else None
    results = calls.run(comm, Broadcast(comm, values, outs, root), "broadcast_", "keras")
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
