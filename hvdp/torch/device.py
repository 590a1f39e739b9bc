"""The core's `Device` for a GPU, with PyTorch's allocator, streams, events and kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from hvdp.elastic.loop import await_results_in_training
from hvdp.torch import compat
from hvdp.torch.tensors import is_plain, numpy_dtype, to_tensor, torch_dtype

GPU_TYPE = "cuda"
"""Tensors on other accelerators are copied to the host by the caller's thread."""

# CUDA's kernel for lists raises on the wider unsigned types, and in some versions on 8-bit floats.
_NUMBERS = "int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_COPIED_AS_LISTS = {getattr(torch, name) for name in ("bool", "uint8", *_NUMBERS.split())}


class TorchDevice(Device):
    xp = torch

    def __init__(self, where: torch.device) -> None:
        self.where, self._kind = where, where.type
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
        with self._api.device(self.where), self._api.stream(self._side), ExitStack() as modes:
            if torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(False))
            if torch.is_autocast_enabled(self._kind):
                modes.enter_context(torch.autocast(self._kind, enabled=False))
            if torch.is_grad_enabled():
                modes.enter_context(torch.set_grad_enabled(False))
            yield

    def refuse_capture(self) -> None:
        if self._api.is_current_stream_capturing():
            raise ValueError(
                "A collective, or the reduction in backward(), cannot be captured in a CUDA graph, "
                "since the ranks agree on each one on the host. Call collectives and step() "
                "outside the capture, and capture a backward pass under `optimizer.no_sync()`."
            )

    def record(self) -> Any:
        self.refuse_capture()  # every request begins here, on its caller's stream
        return self._api.current_stream(self.where).record_event()

    def current_stream(self) -> int:
        return int(self._api.current_stream(self.where).cuda_stream)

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
        if owner.dtype == dtype and owner.numel() == array.size and not owner.is_inference():
            return owner if array.ndim == 1 else owner.view(array.shape)
        storage = owner.untyped_storage()
        offset = (array.pointer - storage.data_ptr()) // dtype.itemsize if array.size else 0
        return owner.new_empty(0, dtype=dtype).set_(storage, offset, array.shape)  # type: ignore[call-overload]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.array(torch.empty(shape, dtype=torch_dtype(dtype), device=self.where))

    def download(self, array: DeviceArray, out: Array) -> None:
        to_tensor(out).copy_(self.tensor(array))

    def upload(self, source: Array, array: DeviceArray) -> None:
        self.tensor(array).copy_(to_tensor(source))

    def copy(self, source: DeviceArray, out: DeviceArray) -> None:
        self.tensor(out).copy_(self.tensor(source))

    def zero(self, data: DeviceArray) -> None:
        self.tensor(data).zero_()

    def copy_parts(self, parts: Sequence[DeviceArray], whole: DeviceArray, packs: bool) -> None:
        tensors = list(map(self.tensor, parts))
        pieces = self.tensor(whole).split(list(map(len, parts)))
        copy_all(*((pieces, tensors) if packs else (tensors, pieces)))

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


def copy_all(outs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy and cast. It is one launch if each list has one dtype, and the strides are equal."""
    if outs and {outs[0].dtype, sources[0].dtype} <= _COPIED_AS_LISTS:
        compat.foreach.copy_(outs, sources)
    else:
        for out, source in zip(outs, sources, strict=True):
            out.copy_(source)


def _divide(tensor: Tensor, divisor: int) -> Tensor:
    """By a plain number, CUDA would multiply with the reciprocal, and 1/3 is inexact."""
    return tensor.div_(tensor.new_full((), divisor))


@cache
def _watch_saving() -> None:
    """`torch.save` asks these functions where each storage lies, before it reads any."""
    torch.serialization.register_package(1, await_results_in_training, lambda *_: None)


@cache
def _device(where: torch.device) -> TorchDevice:
    _watch_saving()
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


def wait_for_gpus(tensors: Iterable[Tensor]) -> bool:
    """After this any thread may read them, under any stream. False while a graph is captured."""
    api = getattr(torch, GPU_TYPE)
    for gpu in {tensor.device for tensor in tensors if tensor.device.type == GPU_TYPE}:
        if api.is_current_stream_capturing():
            return False
        api.synchronize(gpu)
    return True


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
