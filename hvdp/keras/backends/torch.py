"""What the Keras adapter needs from a backend, on PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch import Tensor

from hvdp.adapter import GPU, DeviceArray, runtime
from hvdp.adapter.packs import Pack, plan_packs
from hvdp.adapter.stores import store_for
from hvdp.gradients.buffers import Piece
from hvdp.gradients.functional import FunctionalStore, ReducerOptions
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
    made_for: object = None
    """What the store was last chosen for. Choosing it takes microseconds for each variable."""
    packs: Sequence[Pack] = ()

    def __init__(self, store: FunctionalStore, given: Sequence[Any]) -> None:
        super().__init__(store, given)
        self.variables = list(given)
        self._tensors = {name: variable.value for name, variable in self._own.items()}

    def after_update(self) -> None:
        self._writes = sum(versions([*self._tensors.values()]))

    def left_by_last_step(self) -> dict[str, int]:
        if self._last or self._writes != sum(versions([*self._tensors.values()])):
            return self._last
        tensors = self._tensors.items()
        return {name: digest_of(t) for name, t in tensors if self._shares(self._keys_by_name[name])}


def after_update(options: ReducerOptions, values: object) -> None:
    replica = options.latest and options.latest.reducer.replicas.replica
    assert isinstance(replica, _Replica)
    replica.after_update()


FRAMEWORK, uncompiled = _PyTorch(), never_compiled


def collective(kind: str, value: Any, **arguments: Any) -> Any:
    return getattr(collectives, kind)(keras.ops.convert_to_tensor(value), **arguments)


def _store(
    options: ReducerOptions, tensors: Sequence[Tensor | None], variables: Sequence[Any]
) -> tuple[FunctionalStore, _Replica]:
    forms = [None if each is None else (each.dtype, each.shape) for each in tensors]
    call = (list(map(id, variables)), forms, len(options.local))
    replica = options.latest and options.latest.reducer.replicas.replica
    if options.latest and isinstance(replica, _Replica) and replica.made_for == call:
        return options.latest, replica
    on_gpu = gpu_for(runtime.engine().gpu, [variable.value for variable in variables]) is not None
    arrays = [
        None if each is None else to_array(each.new_empty(0, device="cpu")) for each in tensors
    ]
    store = store_for(FRAMEWORK, options, arrays, variables, on_gpu=on_gpu, narrow=False)
    fits = (at for at, form in enumerate(forms) if form and form[1] == store.specs[at].shape)
    replica = _Replica.of(store, variables)
    replica.made_for = call
    replica.packs = (
        [] if on_gpu else plan_packs(store, {at: store.specs[at].dtype for at in fits}, True)
    )
    return store, replica


def reduce_gradients(
    options: ReducerOptions, gradients: Sequence[Any], variables: Sequence[Any], **settings: Any
) -> tuple[list[Any], bool]:
    tensors = [g if g is None or _is_dense(g) else _dense(g) for g in gradients]
    store, replica = _store(options, tensors, variables)
    gpu = gpu_for(runtime.engine().gpu, [v.value for v in variables]) if store.on_gpu else None
    alone, given = dict(enumerate(tensors)), dict[Piece, Any]()
    for pack in replica.packs:
        parts = [
            each if each.ndim == 1 else each.flatten() for each in map(alone.pop, pack.positions)
        ]
        given[pack.positions] = to_array(torch.cat(parts))
    owned = set(given)
    given |= {at: None if each is None else _array(each, gpu) for at, each in alone.items()}
    if gpu is not None:
        computed = gpu.record()
        with gpu.side():  # where gradients are read, if they add up on the host
            gpu.wait(computed)
        on_host = (at for at in alone if given[at] is not None and store.specs[at].device != GPU)
        given |= {at: np.asarray(given[at]) for at in on_host}
    store.begin(**{name: v.tolist() if hasattr(v, "tolist") else v for name, v in settings.items()})
    store.start(given, early=False, owned=owned)
    reduced, due = store.finish()
    if due:
        replica.average_statistics()
    results = list(gradients)
    for at in (at for at in alone if reduced[at] is not given[at]):
        results[at] = _tensor(reduced[at]).to(variables[at].value.device)
    for pack in replica.packs:
        flat = to_tensor(reduced[pack.positions]).to(variables[pack.positions[0]].value.device)
        for at, spec, part in zip(pack.positions, pack.specs, flat.split(pack.sizes), strict=True):
            results[at] = part if len(spec.shape) == 1 else part.view(spec.shape)
    return results, due


def _is_dense(gradient: object) -> bool:
    return isinstance(gradient, Tensor) and gradient.layout is torch.strided


def _dense(gradient: object) -> Tensor:
    return keras.ops.convert_to_tensor(gradient).to_dense()


def _array(tensor: Any, gpu: TorchDevice | None) -> Any:
    if gpu is None:
        return to_array(tensor)
    return gpu.array(tensor if lies_on(tensor, gpu) else copy_to(tensor, gpu))


def _tensor(array: Any) -> Any:
    return array.device.tensor(array) if isinstance(array, DeviceArray) else to_tensor(array)
