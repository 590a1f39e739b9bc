"""Refuses what a collective cannot take, in such a way that every rank hears of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdp.adapter import KINDS, Request, Transport
from hvdp.torch.tensors import address, is_plain, numpy_dtype

_NO_TENSOR = "a value that is no tensor"
_SPARSE = "a tensor that is not dense"
_LAZY = "a lazy tensor"
_NESTED = "a nested tensor"
_QUANTIZED = "a quantized tensor"
_META = "a meta tensor"
_WRAPPER = "a tensor subclass without memory of its own"
_NO_MEMORY = "a tensor with no or too little storage"
_DTYPE = "a tensor of a dtype that collectives do not take"
_REMEDIES = {
    _NO_TENSOR: "Use torch.tensor(value), or broadcast_object or allgather_object.",
    _SPARSE: "Use to_dense(), or sparse_allreduce_async.",
    _LAZY: "It has no shape yet. Run one forward pass first.",
    _NESTED: "Pass the parts that unbind() gives.",
    _QUANTIZED: "Pass dequantize() or int_repr(), or use broadcast_object.",
    _META: "It has no values. Give it memory first, as with module.to_empty().",
    _WRAPPER: "Pass the plain tensor that it stands for, such as a DTensor's to_local().",
    _NO_MEMORY: "Restore its storage if that was freed, and communicate outside torch.func.",
    _DTYPE: "Convert the tensor first.",
}


def fault(value: object) -> str | None:
    """What `value` is, if its elements cannot be read. Even torch's own copy may crash on it."""
    if not isinstance(value, Tensor):
        return _NO_TENSOR
    if is_lazy(value):
        return _LAZY
    if value.is_nested:
        return _NESTED
    if value.layout is not torch.strided:
        return _SPARSE
    if value.is_quantized:
        return _QUANTIZED
    if value.is_meta:
        return _META
    try:
        numpy_dtype(value.dtype)
    except ValueError:
        return _DTYPE
    try:
        start_of(value)
    except (ValueError, RuntimeError):
        is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return _WRAPPER if is_wrapper else _NO_MEMORY
    return None


def start_of(tensor: Tensor) -> int:
    """The checked address. XLA's tensors have none and still copy well, so they count as 0."""
    return address(tensor) if tensor.is_cpu or tensor.device.type != "xla" else 0


def explain(what: str, value: object) -> str | None:
    """Sentences that say why `value`, called `what`, cannot be sent, and what to do instead."""
    if (cause := fault(value)) is None:
        return None
    return f"{what} is {cause} ({type(value).__name__}). {_REMEDIES[cause]}"


def readable(tensor: Tensor) -> Tensor:
    if problem := explain("An argument of this collective", tensor):
        raise ValueError(problem)
    return tensor


class Refusal(Request):
    """Takes the place of the request that this rank cannot make, and fails with the reason.

    It gives the cause as its kind of collective, so the other ranks get a mismatch that names the
    cause. If this rank only raised, their call would be matched with its next one.
    """

    def __init__(self, cause: str, reason: Exception) -> None:
        self.signature, self._reason = (cause,), reason

    @property
    def error(self) -> BaseException | None:
        return self._reason

    @error.setter
    def error(self, _: BaseException | None) -> None:
        """However the negotiation ends, the reason is the more useful error here."""

    def run(self, transport: Transport, metadata: Sequence[object]) -> None:
        """All ranks have refused alike."""


KINDS.update(dict.fromkeys(_REMEDIES, Refusal))


def refusal(values: Iterable[Tensor], error: Exception) -> Refusal:
    """The request for a call whose preparation raised `error`. Raises if no tensor is at fault."""
    for value in values:
        if cause := fault(value):
            try:
                if cause in (_NO_TENSOR, _SPARSE, _DTYPE):  # these checks have more exact messages
                    is_plain(value)
                    numpy_dtype(value.dtype)
                readable(value)
            except ValueError as reason:
                return Refusal(cause, reason)
    raise error
