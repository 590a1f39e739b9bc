"""Pickles a commit's tensors without holding up the training thread.

PyTorch's own way copies each tensor twice with the GIL held, and keeps one copy until the whole
pickle is done. A NumPy array goes from where it lies to the file. The pickle names only public
functions of PyTorch, so it needs nothing of this file to be opened.
"""

from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import NamedTuple

import torch

from hvdp.torch import device

_SMALL_ELEMENTS = 1 << 14


class _Call(NamedTuple):
    """Is unpickled as the function's result."""

    function: Callable[..., object]
    argument: object

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object]]:
        return self.function, (self.argument,)


@cache
def _stream(gpu: torch.device) -> torch.cuda.Stream:
    stream: torch.cuda.Stream = getattr(torch, gpu.type).Stream(gpu)
    return stream


def reduce_tensor(tensor: torch.Tensor) -> object:
    is_bare = not (tensor.requires_grad or vars(tensor))
    if is_bare and tensor.device.type == device.GPU_TYPE:
        # On the default stream, which is training's, steps would queue behind each copy.
        with getattr(torch, device.GPU_TYPE).stream(_stream(tensor.device)):
            return methodcaller("to", tensor.device), (tensor.cpu(),)
    is_plain = (
        is_bare
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > _SMALL_ELEMENTS
        and tensor.is_contiguous()
    )
    if not is_plain:
        return tensor.__reduce_ex__(5)
    call = _Call(torch.from_dlpack, tensor.view(-1).view(torch.uint8).numpy())
    call = _Call(methodcaller("view", tensor.dtype), call)
    return methodcaller("view", tuple(tensor.shape)), (call,)
