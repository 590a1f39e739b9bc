"""What the Keras adapter needs from a backend, on PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
from torch import Tensor

from hvdp.adapter import GPU, DeviceArray, runtime
from hvdp.adapter.stores import store_for
from hvdp.gradients.functional import ReducerOptions
from hvdp.keras.backends import KerasVariables
from hvdp.keras.replica import VariableReplica
from hvdp.torch import collectives
from hvdp.torch.aliasing import digest_of
from hvdp.torch.device import TorchDevice, copy_to, gpu_for, lies_on
from hvdp.torch.tensors import never_compiled, to_array, to_tensor, versions


class _PyTorch(KerasVariables, collectives.PyTorch):
    pass


class _Replica(VariableReplica):
    _writes = -1

    def after_update(self) -> None:
        self._writes = sum(versions(self._tensors))

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [variable.value for variable in self._own.values()]

    def left_by_last_step(self) -> dict[str, int]:
        """The names and the tensors, unlike the variables, outlive a model that is dropped."""
        if self._last or self._writes != sum(versions(self._tensors)):
            return self._last
        pairs = zip(self._keys_by_name.items(), self._tensors, strict=True)
        return {name: digest_of(tensor) for (name, key), tensor in pairs if self._shares(key)}


def after_update(options: ReducerOptions, values: object) -> None:
    replica = options.latest and options.latest.reducer.replicas.replica
    assert isinstance(replica, _Replica)
    replica.after_update()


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
    for at, spec in enumerate(() if gpu is None else store.specs):
        if spec.device != GPU and given[at] is not None:
            given[at] = np.asarray(given[at])
    replica = _Replica.of(store, variables)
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
