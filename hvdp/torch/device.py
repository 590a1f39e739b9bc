"""The core's `Device` for a GPU, with PyTorch's allocator, streams, events and kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hvdp.adapter import (
    Array,
    Device,
    DeviceArray,
    DeviceState,
    DType,
    driver_device,
    is_full_float,
    is_integral,
)
from hvdp.torch import compat
from hvdp.torch.tensors import is_plain, numpy_dtype, to_tensor, torch_dtype

GPU_TYPE = "cuda"
"""Tensors on other accelerators are copied to the host by the caller's thread."""


class TorchDevice(Device):
    xp = torch

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._api = getattr(torch, where.type)
        properties = self._api.get_device_properties(where)
        self.name = f"{where} ({properties.name})"
        self.speaks_nccl = torch.version.hip is None
        self.uuid = str(getattr(properties, "uuid", ""))
        if self.speaks_nccl and not self.uuid:  # PyTorch reports it only from 2.5 on
            self.uuid = driver_device(where.index).uuid
        # A high priority, so that a reduction does not queue behind the backward pass.
        self._side = self._api.Stream(where, priority=-1)
        self.stream = self._side.cuda_stream

    @contextmanager
    def side(self) -> Iterator[None]:
        # The user's own thread may run this, so inference mode and autocast are switched off.
        with (
            self._api.device(self.where),
            self._api.stream(self._side),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.where.type, enabled=False),
        ):
            yield

    def record(self) -> Any:
        return self._api.current_stream(self.where).record_event()

    def wait(self, event: Any, arrays: Sequence[DeviceArray] = ()) -> None:
        stream = self._api.current_stream(self.where)
        stream.wait_event(event)
        for array in arrays:
            array.owner.record_stream(stream)

    def array(self, tensor: Tensor) -> DeviceArray:
        # Writes through `data` leave alone the version that autograd checks.
        owner, dtype = tensor.data.view(-1), numpy_dtype(tensor.dtype)
        return DeviceArray(self, owner, tensor.data_ptr(), tuple(tensor.shape), dtype)

    def tensor(self, array: DeviceArray) -> Tensor:
        owner: Tensor = array.owner
        dtype = torch_dtype(array.dtype)
        if owner.dtype == dtype and len(owner) == array.size and not owner.is_inference():
            return owner if array.ndim == 1 else owner.view(array.shape)
        storage = owner.untyped_storage()
        offset = (array.pointer - storage.data_ptr()) // array.itemsize if array.size else 0
        return owner.new_empty(0, dtype=dtype).set_(storage, offset, array.shape)  # type: ignore[call-overload]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.array(torch.empty(shape, dtype=torch_dtype(dtype), device=self.where))

    def download(self, array: DeviceArray, out: Array) -> None:
        to_tensor(out).copy_(self.tensor(array))

    def upload(self, source: Array, array: DeviceArray) -> None:
        self.tensor(array).copy_(to_tensor(source))

    def copy(self, source: DeviceArray, out: DeviceArray) -> None:
        self.tensor(out).copy_(self.tensor(source))

    def pack(self, parts: Sequence[DeviceArray], out: DeviceArray) -> None:
        pieces = self.tensor(out).split([len(part) for part in parts])
        compat.foreach.copy_(pieces, [self.tensor(part) for part in parts])

    def unpack(self, source: DeviceArray, parts: Sequence[DeviceArray]) -> None:
        pieces = self.tensor(source).split([len(part) for part in parts])
        compat.foreach.copy_([self.tensor(part) for part in parts], pieces)

    def fill(self, array: DeviceArray, value: Any) -> None:
        if value == 0:
            self.tensor(array.view("uint8")).zero_()
        else:
            super().fill(array, value)  # only a joined rank's Min, Max and Product

    def scale(self, array: DeviceArray, factor: float, divisor: int = 1) -> None:
        tensor = self.tensor(array)
        if is_full_float(array.dtype) or tensor.dtype in (torch.float16, torch.bfloat16):
            if factor == 1.0 and divisor & (divisor - 1) and is_full_float(array.dtype):
                _divide(tensor, divisor)
            else:
                tensor.mul_(factor / divisor)
        elif not is_integral(array.dtype) or tensor.dtype == torch.uint64:
            super().scale(array, factor, divisor)  # torch has no arithmetic for these
        elif float(factor).is_integer():
            tensor.copy_(torch.div(tensor.long() * int(factor), divisor, rounding_mode="trunc"))
        else:
            tensor.copy_(_divide(tensor.double() * factor, divisor).long())


def _divide(tensor: Tensor, divisor: int) -> Tensor:
    """By a plain number, CUDA would multiply with the reciprocal, and 1/3 is inexact."""
    return tensor.div_(tensor.new_full((), divisor))


@cache
def _device(where: torch.device) -> TorchDevice:
    return TorchDevice(where)


def claim(state: DeviceState, where: torch.device) -> TorchDevice | None:
    """The rank's GPU, which `where` becomes if there is none. None if another framework has it."""
    device = state.device or state.claim(_device(where))
    return device if isinstance(device, TorchDevice) else None


def gpu_for(state: DeviceState, tensors: Sequence[Tensor]) -> TorchDevice | None:
    """The rank's GPU, if any of `tensors` is on a GPU."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.device.type == GPU_TYPE:
            return claim(state, tensor.device)
    return None


def claim_index(state: DeviceState, index: int) -> None:
    """Claim a GPU by its number. Scripts pass their local rank even where there is none."""
    api = getattr(torch, GPU_TYPE)
    if api.is_available() and 0 <= index < api.device_count():
        claim(state, torch.device(GPU_TYPE, index))


def lies_on(tensor: Tensor, device: TorchDevice) -> bool:
    """Whether the core can work on the tensor's own memory."""
    is_plain(tensor)  # refuses what is no dense tensor
    return (
        tensor.device == device.where
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def copy_to(tensor: Tensor, device: TorchDevice) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device.where).copy_(tensor.detach())


def claim_local(state: DeviceState) -> TorchDevice | None:
    """Claim the GPU that a script would choose by its local rank, if there is any."""
    api = getattr(torch, GPU_TYPE)
    if not api.is_available():
        return None
    return claim(state, torch.device(GPU_TYPE, state.local_rank % api.device_count()))
