"""The variables of Keras 3, for the backends whose own adapters know no variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdp.adapter import dlpack
from hvdp.gradients.buckets import TensorSpec
from hvdp.gradients.functional import FunctionalStore, ReducerOptions, VariableKey, spec_name


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign") and hasattr(value, "shape")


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
