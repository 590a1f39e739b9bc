"""Shows torch tensors to the core as NumPy arrays, and back, without copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import ParamSpec, TypeVar

import torch

from hvdp.adapter import Array, DType, dtype_named, register_cast_kernel, view_at
from hvdp.torch import compat

P = ParamSpec("P")
R = TypeVar("R")

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_IN_NUMPY = ("bool", *_INTEGERS, "float16", "float32", "float64", "complex64", "complex128")
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_IN_ML_DTYPES = ("bfloat16", "complex32", *_FLOAT8)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name in _IN_NUMPY or name in _IN_ML_DTYPES:
        with suppress(TypeError):  # an older ml_dtypes lacks some
            return dtype_named(name)
    raise ValueError(f"Collectives do not take {dtype}; convert the tensor first.")


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.cache
def _needs_ml_dtypes(dtype: DType) -> bool:
    return dtype.name in _IN_ML_DTYPES


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the core can work on the tensor's own memory."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(
            f"A collective takes a torch.Tensor, not {type(tensor).__name__}. "
            "Use torch.tensor(value), or broadcast_object or allgather_object."
        )
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"This collective takes dense tensors, not {tensor.layout}. "
            "Use to_dense(), or sparse_allreduce_async."
        )
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu or tensor.is_meta:
        address(tensor)  # torch's own kernels would read freed storage without looking
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from the first to the last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def address(tensor: torch.Tensor) -> int:
    """Where a dense tensor's elements begin. Raises unless its storage really holds them all."""
    try:
        start, storage = tensor.data_ptr(), tensor.untyped_storage()
        base = storage.data_ptr()
    except RuntimeError:  # this is how tensors inside vmap and wrapper subclasses answer
        start = base = 0
    if not tensor.numel():
        return start
    nbytes = tensor.nbytes if tensor.is_contiguous() else span(tensor) * tensor.itemsize
    if not base or start - base + nbytes > storage.nbytes():
        raise ValueError(
            f"A {type(tensor).__name__} has no memory of its own to send: it wraps other tensors, "
            "or its storage was freed. Pass a plain tensor, such as a DTensor's to_local()."
        )
    return start


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Unchecked, and 0 for a tensor that has none. Usually no Python code runs for each."""
    try:
        return list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:
        return [0] if len(tensors) == 1 else [addresses([tensor])[0] for tensor in tensors]


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(compat.version, tensors))
    except RuntimeError:  # tensors made in inference mode have none
        return [0 if tensor.is_inference() else compat.version(tensor) for tensor in tensors]


def view(tensor: torch.Tensor) -> Array:
    """An array on the memory of a plain tensor, which it keeps alive.

    `Tensor.numpy()` would forbid resizing the tensor for good.
    """
    dtype, start = numpy_dtype(tensor.dtype), address(tensor)
    return view_at(start, tensor.untyped_storage() if start else None, dtype, tensor.shape)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """Another tensor on the same memory. On the host, torch does not count it as a user of that."""
    if not tensor.is_cpu or not tensor.numel():
        return tensor.data
    dtype, storage = numpy_dtype(tensor.dtype), tensor.untyped_storage()
    with torch.inference_mode(False):
        memory = to_tensor(view_at(address(tensor), storage, dtype, span(tensor)))
        return memory.as_strided(tensor.shape, tensor.stride()).data


def to_array(tensor: torch.Tensor) -> Array:
    """A view of the tensor if it is plain, else of a copy."""
    return view(tensor if is_plain(tensor) else plain_copy(tensor))


def to_tensor(array: Array) -> torch.Tensor:
    if not array.flags.writeable:
        array = array.copy()
    if _needs_ml_dtypes(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
    return torch.from_numpy(array)


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Keep `torch.compile` out of `function`, without loading it for those who do not use it."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def _cast(source: Array, out: Array) -> None:
    to_tensor(out).copy_(to_tensor(source))


register_cast_kernel(_cast)
