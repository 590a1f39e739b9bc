"""Pickles a commit's tensors without holding up the training thread.

PyTorch's own way copies each tensor twice with the GIL held, and keeps one copy until the whole
pickle is done. A NumPy array goes from where it lies to the file. The pickle names only public
functions of PyTorch, so it needs nothing of this file to be opened.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import NamedTuple

import torch

_SMALL_ELEMENTS = 1 << 14


class _Call(NamedTuple):
    """Is unpickled as the function's result."""

    function: Callable[..., object]
    argument: object

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object]]:
        return self.function, (self.argument,)


def reduce_tensor(tensor: torch.Tensor) -> object:
    is_plain = (
        tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor))
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > _SMALL_ELEMENTS
        and tensor.is_contiguous()
    )
    if not is_plain:
        return tensor.__reduce_ex__(5)
    call = _Call(torch.from_dlpack, tensor.cpu().view(-1).view(torch.uint8).numpy())
    call = _Call(methodcaller("view", tensor.dtype), call)
    call = _Call(methodcaller("view", tuple(tensor.shape)), call)
    return methodcaller("to", tensor.device), (call,)
