"""Reads, writes and broadcasts the variables of Keras 3 and of tf-keras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdp.adapter import Array, Broadcast, calls, contiguous, runtime
from hvdp.keras.backend import is_keras_3, keras, package_of
from hvdp.keras.backends import is_variable
from hvdp.keras.compat import Optimizer, settings_of

_BROADCAST_BYTES = 256 << 20  # bounds the copies on the host


def is_fixed(weight: Any) -> bool:
    """Whether it is a variable of fixed shape. In tf-keras, not every weight is."""
    return is_variable(weight) and getattr(weight.shape, "is_fully_defined", lambda: True)()


def of_optimizer(optimizer: Optimizer | None) -> list[Any]:
    """All the variables that the optimizer's next update depends on."""
    found = getattr(optimizer, "variables", [])
    found = list(found() if callable(found) else found)
    if optimizer is not None and not is_keras_3(package_of(optimizer)):
        found += filter(is_variable, settings_of(optimizer))
    return found


def read(variables: Sequence[Any], package: Any = keras) -> list[Array]:
    if is_keras_3(package):
        # Recent Keras cannot convert its own variables under NumPy 1.
        values = [each.value if isinstance(each, package.Variable) else each for each in variables]
        return [contiguous(package.ops.convert_to_numpy(value)) for value in values]
    return list(map(contiguous, package.backend.batch_get_value(variables)))


def assign(variable: Any, value: Any) -> None:
    """It also takes a buffer of a `TorchModuleWrapper`."""
    if hasattr(variable, "assign"):
        variable.assign(value)
    else:
        variable.data.copy_(keras.ops.convert_to_tensor(value))


def write(variables: Sequence[Any], values: Sequence[Any], package: Any = keras) -> None:
    pairs = list(zip(variables, values, strict=True))
    if is_keras_3(package):
        for variable, value in pairs:
            assign(variable, value)
    else:
        package.backend.batch_set_value(pairs)


def broadcast_variables(variables: Sequence[Any], root_rank: int, package: Any = keras) -> None:
    """Overwrite the variables with the root's, at once. All ranks call."""
    comm, is_root = runtime.communicator(), runtime.rank() == root_rank
    rest, is_full = iter(variables), True
    while is_full:
        batch, values, nbytes = [], [], 0
        for variable in rest:
            batch.append(variable)
            values += read([variable], package)
            if (nbytes := nbytes + values[-1].nbytes) >= _BROADCAST_BYTES:
                break
        is_full = nbytes >= _BROADCAST_BYTES
        request = Broadcast(comm, values, values if is_root else None, root_rank)
        results = calls.run(comm, request, "broadcast_", "keras")
        if not is_root:
            write(batch, results, package)
