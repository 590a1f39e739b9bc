"""A bucket of `.grad` tensors of which some are on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hvdp.core.buckets import Slot
from hvdp.core.device_requests import DeviceBucket
from hvdp.core.engine import Engine
from hvdp.core.gradients import GradientExchange
from hvdp.torch.backward import shares_memory
from hvdp.torch.buckets import GradBucket, lies_as
from hvdp.torch.device import TorchDevice, gpu_for
from hvdp.transport.base import Transport
from hvdp.transport.device import DeviceArray


class DeviceGradBucket(DeviceBucket, GradBucket):
    device: TorchDevice

    def __init__(
        self,
        engine: Engine,
        exchange: GradientExchange,
        number: int,
        params: Sequence[Tensor],
        *arguments: Any,
    ) -> None:
        gpu = gpu_for(engine, params)
        if gpu is None:
            raise ValueError(
                "Another framework has sent GPU tensors since init(), and only one can. "
                "Call shutdown() and init() in between."
            )
        self.device = gpu
        GradBucket.__init__(self, exchange, number, params, *arguments)
        # Now, and not in `load`: autograd may let go of a tensor while its kernels still read it.
        self._arrays = {
            at: self._array(at, grad)
            for at, grad in enumerate(self.gradients)
            if grad is not None and at not in self.sparse
        }
        self._zeros: list[DeviceArray] = []
        self._begin(gpu)

    def _is_usable(self, grad: Tensor, slot: Slot) -> bool:
        return grad.device == self.device.where and lies_as(grad, slot)

    def _array(self, at: int, grad: Tensor) -> DeviceArray:
        if at in self._to_stage or (self._guarded and shares_memory(self._storages[at])):
            return self._in_copy(at, grad.detach())
        axes = self.slots[at].axes
        return self.device.array(grad if axes is None else grad.permute(axes)).ravel()

    def _in_copy(self, at: int, grad: Tensor | None) -> DeviceArray:
        slot = self.slots[at]
        array = self.device.empty((math.prod(slot.shape),), np.dtype(slot.dtype))
        staged = self.device.tensor(array).view(slot.shape)
        if slot.axes is not None:
            staged = staged.permute(np.argsort(slot.axes).tolist())
        self.staged[at] = staged.data
        if grad is None:
            array[...] = 0
            self._zeros.append(array)
        else:
            staged.copy_(grad)
        return array

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        with self._lock:
            return super().run(transport, notes)

    def keep_sources(self, positions: Sequence[int]) -> None:
        by_dtype: dict[Any, list[DeviceArray]] = {}
        for at in () if self.abandoned else positions:
            if at not in self.staged and at in self._arrays and self._arrays[at].size:
                by_dtype.setdefault(self._arrays[at].dtype, []).append(self._arrays[at])
        self._kept = []
        for dtype, parts in by_dtype.items():
            kept = self.device.empty((sum(map(len, parts)),), dtype)
            self.device.pack(parts, kept)
            self._kept.append((kept, parts))

    def _restore_sources(self) -> None:
        with self.device.side():
            for kept, parts in self._kept:
                self.device.unpack(kept, parts)
            restored = self.device.record()
        self.device.wait(restored, list(self._arrays.values()))

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        known = {} if self.abandoned else self._arrays
        arrays = [known[at] if at in known else self._in_copy(at, None) for at in positions]
        for at, array in zip(positions, arrays, strict=True) if self.shares else ():
            if at in self.shares and array.size:
                self.device.scale(array, self.shares[at])
        return arrays, arrays

    def hand_over(self, made: Sequence[DeviceArray] = ()) -> None:
        super().hand_over(
            [*self._zeros, *(self._arrays[at] for at in self.staged.keys() & self._arrays)]
        )
