"""Brings tensors into the forms in which they go to other ranks and to files.

A commit's are pickled without holding up the training thread. PyTorch's own way copies each tensor
twice with the GIL held, whereas a NumPy array goes from where it lies to the file. The pickle names
only public functions of PyTorch, so it needs nothing of this file to be opened.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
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


def mapped(leaf: Callable[[object], object], value: Any) -> Any:
    """`value` with `leaf` applied to all that lies in its dicts, lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(mapped(leaf, each) for each in value)
    if type(value) not in (dict, OrderedDict):
        return leaf(value)
    result = copy.copy(value)
    for part in (result, getattr(result, "__dict__", {})):  # a module's state dict has attributes
        part.update({key: mapped(leaf, each) for key, each in part.items()})
    return result


def to_host(value: object) -> object:
    """A pickle would put a tensor on the GPU with its sender's number, so it gets a mark."""
    if isinstance(value, torch.Tensor) and value.device.type == device.GPU_TYPE:
        vars(value := value.detach().cpu())["was_on_gpu"] = True
    return value.detach() if isinstance(value, torch.Tensor) and not value.is_leaf else value


def from_host(value: object) -> object:
    if isinstance(value, torch.Tensor) and "was_on_gpu" in vars(value):
        has_gpu = getattr(torch, device.GPU_TYPE).is_available()
        return value.detach().to(device.GPU_TYPE if has_gpu else "cpu")
    return value


def to_plain(value: object) -> object:
    """What `torch.load(weights_only=True)` accepts. A tensor notes if it stands for an array."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        dtype = value.dtype.name  # torch cannot unpickle the wider unsigned types
        value = torch.from_numpy(value.astype(dtype).view(dtype.replace("uint", "int")))
        vars(value)["numpy_dtype"] = dtype
    return value.item() if isinstance(value, np.generic) else value


def from_plain(value: object) -> object:
    if isinstance(value, torch.Tensor) and "numpy_dtype" in vars(value):
        return value.cpu().numpy().view(vars(value)["numpy_dtype"])
    return value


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
