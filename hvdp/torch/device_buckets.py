"""A bucket of `.grad` tensors of which some are on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hvdp.core.device_requests import DeviceBucket
from hvdp.core.engine import Engine
from hvdp.core.gradients import GradientExchange
from hvdp.torch.backward import shares_memory
from hvdp.torch.buckets import GradBucket
from hvdp.torch.device import TorchDevice, gpu_for, lies_on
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
        GradBucket.__init__(self, exchange, number, params, *arguments)
        gpu = gpu_for(engine, params)
        if gpu is None:
            raise ValueError(
                "Another framework has sent GPU tensors since init(), and only one can. "
                "Call shutdown() and init() in between."
            )
        self.device = gpu
        # Now, and not in `load`: autograd may let go of a tensor while its kernels still read it.
        self._arrays = {
            at: self._array(at, grad)
            for at, grad in enumerate(self.gradients)
            if grad is not None and at not in self.sparse
        }
        self._zeros: list[DeviceArray] = []
        self._begin(gpu)

    def _array(self, at: int, grad: Tensor) -> DeviceArray:
        slot = self.slots[at]
        shared = self._guarded and shares_memory(grad)
        laid = grad if slot.axes is None else grad.permute(slot.axes)
        if shared or not lies_on(laid, self.device) or laid.nbytes != slot.nbytes:
            return self._in_copy(at, grad.detach())
        return self.device.array(laid).ravel()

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

    def load(self, positions: Sequence[int]) -> tuple[list[Any], list[Any]]:
        known = self._arrays
        arrays = [known[at] if at in known else self._in_copy(at, None) for at in positions]
        for at, array in zip(positions, arrays, strict=True) if self.shares else ():
            if at in self.shares and array.size:
                self.device.scale(array, self.shares[at])
        return arrays, arrays

    def hand_over(self, made: Sequence[DeviceArray] = ()) -> None:
        super().hand_over(
            [*self._zeros, *(self._arrays[at] for at in self.staged.keys() & self._arrays)]
        )
