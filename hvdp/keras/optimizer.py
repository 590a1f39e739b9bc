"""`DistributedOptimizer` and `load_model`."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

from hvdp.adapter import Average, ProcessSet, global_process_set
from hvdp.adapter.stores import reducer_options
from hvdp.compression import Compression
from hvdp.compression.catalogue import warn_if_slow
from hvdp.gradients.functional import ReducerOptions, weights_of
from hvdp.keras.backend import backend, is_keras_3, keras, package_of
from hvdp.keras.compat import Optimizer, innermost
from hvdp.keras.fitting import take_batches
from hvdp.keras.train_function import extend_models


def _package(optimizer: Any) -> Any:
    package = package_of(optimizer)
    if package is None or not hasattr(optimizer, "apply_gradients"):
        raise ValueError(
            f"Expected an optimizer such as keras.optimizers.Adam(), but got {optimizer!r}."
        )
    return package


def distribute(optimizer: Optimizer, options: ReducerOptions) -> Optimizer:
    """Make `optimizer` reduce as `options` says, in place of any earlier options.

    Every way of wrapping a Keras optimizer ends here.
    """
    package, inner = _package(optimizer), innermost(optimizer)
    module = "hvdp.keras.apply" if is_keras_3(package) else "hvdp.keras.apply_legacy"
    importlib.import_module(module).install(inner, options)
    extend_models(package)
    take_batches(package)
    warn_if_slow(options.compression, adaptive=hasattr(inner, "epsilon"))

    def register_local_var(var: Any) -> None:
        """Leave this variable's gradient unreduced."""
        options.keep_local(backend(package).FRAMEWORK.key_of(var))

    for each in (inner, optimizer):
        vars(each).update(register_local_var=register_local_var)
    return optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    weight_by_batch_size: bool = False,
) -> Optimizer:
    """Make `optimizer` reduce the gradients that it is given, and return it.

    It keeps its class and its state. All members of the process set must apply equally often.
    With `weight_by_batch_size`, a step of `fit` takes the mean over the samples of all ranks and
    passes, however many each batch has.
    """
    options = reducer_options(
        backend(_package(optimizer)).FRAMEWORK,
        "optimizer",
        compression,
        num_groups,
        groups,
        op=op,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
        scale_local=scale_local_gradients,
        passes=backward_passes_per_step,
        average_passes=average_aggregated_gradients,
        weight_by_batch_size=weight_by_batch_size,
    )
    return distribute(optimizer, options)


def PartialDistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    *,
    weight_by_batch_size: bool = False,
) -> Optimizer:
    """`DistributedOptimizer`, except that the gradients of `local_layers` stay local."""
    arguments = dict(locals())
    local = weights_of(arguments.pop("local_layers"))
    DistributedOptimizer(**arguments)
    for variable in local:
        optimizer.register_local_var(variable)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a model whose optimizer has its saved state and reduces again."""
    classes = list(custom_optimizers or ())
    if legacy_opts and not is_keras_3(keras):
        base, known = keras.optimizers.legacy.Optimizer, vars(keras.optimizers.legacy).values()
        classes[:0] = [each for each in known if isinstance(each, type) and issubclass(each, base)]
    objects = {each.__name__: each for each in classes} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model
