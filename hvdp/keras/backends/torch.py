"""What the Keras adapter needs from a backend, on PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from hvdp.adapter import DeviceArray, runtime
from hvdp.adapter.stores import placed, store_for
from hvdp.gradients.functional import ReducerOptions
from hvdp.keras.backends import KerasVariables
from hvdp.keras.replica import VariableReplica
from hvdp.torch import collectives
from hvdp.torch.device import TorchDevice, copy_to, gpu_for, lies_on
from hvdp.torch.tensors import never_compiled, to_array, to_tensor


class _PyTorch(KerasVariables, collectives.PyTorch):
    pass


FRAMEWORK, uncompiled = _PyTorch(), never_compiled


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    return getattr(collectives, kind)(keras.ops.convert_to_tensor(value), **arguments)


def reduce_gradients(
    options: ReducerOptions, gradients: Sequence[Any], variables: Sequence[Any], **settings: Any
) -> tuple[list[Any], bool]:
    tensors = [None if g is None else keras.ops.convert_to_tensor(g).to_dense() for g in gradients]
    gpu = gpu_for(runtime.engine().gpu, [variable.value for variable in variables])
    given: list[Any] = [None if each is None else _array(each, gpu) for each in tensors]
    if gpu is not None:
        computed = gpu.record()
        with gpu.side():  # where gradients are read, if they add up on the host
            gpu.wait(computed)
    values = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in settings.items()}
    store = store_for(FRAMEWORK, options, given, variables, on_gpu=gpu is not None, narrow=False)
    given = given if gpu is None else placed(store, given)
    replica = VariableReplica.of(store, variables)
    reduced, due = store.run(given, **values)
    if due:
        replica.average_statistics()
    results = [
        sent if after is before else _tensor(after).to(variable.value.device)
        for sent, before, after, variable in zip(gradients, given, reduced, variables, strict=True)
    ]
    return results, due


def _array(tensor: Any, gpu: TorchDevice | None) -> Any:
    if gpu is None:
        return to_array(tensor)
    return gpu.array(tensor if lies_on(tensor, gpu) else copy_to(tensor, gpu))


def _tensor(array: Any) -> Any:
    return array.device.tensor(array) if isinstance(array, DeviceArray) else to_tensor(array)
