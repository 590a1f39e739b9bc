"""Collectives on numbers, lists, NumPy arrays and the backend's tensors. All ranks call each."""

from __future__ import annotations

from itertools import chain
from typing import Any

from hvdp.adapter import Average, ProcessSet, choose_op, global_process_set
from hvdp.compression import Compression
from hvdp.gradients import replicas
from hvdp.keras import layer_state, variables
from hvdp.keras.backend import backend, is_keras_3, keras, package_of
from hvdp.keras.compat import is_vocabulary, layers_of, owners, session

__all__ = [
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "check_replicas",
    "reducescatter",
]


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The ranks' values combined by `op`; by default, averaged."""
    return backend().collective(
        "allreduce",
        value,
        name=name,
        op=choose_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None, *, horovod_gradient: bool = False) -> Any:
    """The ranks' values joined along the first dimension."""
    return backend().collective("allgather", value, name=name, horovod_gradient=horovod_gradient)


def broadcast(
    value: Any, root_rank: int, name: str | None = None, *, horovod_gradient: bool = False
) -> Any:
    """The root's value."""
    return backend().collective(
        "broadcast", value, root_rank=root_rank, name=name, horovod_gradient=horovod_gradient
    )


def reducescatter(
    value: Any, name: str | None = None, op: int = Average, *, horovod_gradient: bool = False
) -> Any:
    """This rank's rows of the reduced value."""
    return backend().collective(
        "reducescatter", value, name=name, op=op, horovod_gradient=horovod_gradient
    )


def check_replicas(model: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raise, naming weights and ranks, unless they are equal on all members, bit for bit.

    Takes a model or a list of weights. A model's vocabularies and derived state count too, but
    not what follows each rank's own data, such as the statistics of a plain `BatchNormalization`.
    """
    if isinstance(model, list | tuple):
        weights, layers, package = list(model), owners(model), keras
    else:
        weights, layers = layer_state.compared_weights(model), layers_of(model)
        package = package_of(model)
    arrays = (
        (getattr(weight, "path", weight.name), variables.read([weight], package)[0])
        for weight in weights
        if not is_vocabulary(weight)
    )
    replicas.compare(chain(arrays, layer_state.named_digests(layers)), process_set)


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcast the global variables of the v1 graph, in the session of tf-keras."""
    if is_keras_3(keras):
        raise RuntimeError(
            "Keras 3 has no global variables. Use callbacks.BroadcastGlobalVariablesCallback."
        )
    operation = backend().broadcast_global_variables(root_rank)
    session().run(operation)
