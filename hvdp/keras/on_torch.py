"""What the Keras adapter needs from a backend, on PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from hvdp.compression.catalogue import make_reducer
from hvdp.core.pipeline import Distribution
from hvdp.core.reducer import Reducer
from hvdp.keras.variables import is_variable, pipeline_for, tag_of
from hvdp.torch import collectives
from hvdp.torch.tensors import never_compiled as uncompiled
from hvdp.torch.tensors import to_array, to_tensor

__all__ = ["collective", "is_variable", "reduce_gradients", "reducer_for", "tag_of", "uncompiled"]


def reducer_for(compression: Any) -> Reducer:
    return make_reducer(compression, to_tensor, to_array)


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    return getattr(collectives, kind)(keras.ops.convert_to_tensor(value), **arguments)


def reduce_gradients(
    how: Distribution, gradients: Sequence[Any], variables: Sequence[Any], **settings: Any
) -> tuple[list[Any], bool]:
    given = [
        None if each is None else to_array(keras.ops.convert_to_tensor(each).to_dense())
        for each in gradients
    ]
    values = {name: keras.ops.convert_to_numpy(value).item() for name, value in settings.items()}
    reduced, due = pipeline_for(how, given, variables).run(given, **values)
    results = [
        sent if after is before else to_tensor(after).to(variable.value.device)  # type: ignore[arg-type]
        for sent, before, after, variable in zip(gradients, given, reduced, variables, strict=True)
    ]
    return results, due
