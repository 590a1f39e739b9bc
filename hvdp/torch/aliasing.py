"""Finds tensors that share memory, and writes results into tensors of any kind."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import filterfalse

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from hvdp.gradients import digest
from hvdp.torch.refusals import explain, start_of
from hvdp.torch.tensors import span, to_array

_TAKES_LISTS = torch.__version__ >= "2.6"


def overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The indices of each set of two or more tensors whose ranges of memory are connected."""
    sets: list[list[int]] = []
    end = 0
    for start, at in sorted([(start_of(tensor), at) for at, tensor in enumerate(tensors)]):
        if start and (length := span(tensors[at]) * tensors[at].itemsize):
            if start >= end:
                sets.append([])
            sets[-1].append(at)
            end = max(end, start + length)
    return sorted(sorted(members) for members in sets if len(members) > 1)


def shared(tensors: Sequence[Tensor]) -> set[int]:
    return {at for members in overlapping(tensors) for at in members}


def identity(tensor: Tensor) -> tuple[object, ...]:
    """Equal for two tensors that show the same values from the same memory."""
    place = start_of(tensor) or id(tensor)
    return place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def digest_of(tensor: Tensor) -> int:
    """Of a dense tensor's values, in whatever layout and on whatever device."""
    return digest.of_array(to_array(tensor.detach()))


def mark_changed(tensors: Iterable[Tensor]) -> None:
    """Have autograd refuse a graph that saved the old values, as after any in-place operation."""
    if _TAKES_LISTS:
        increment_version(list(tensors))
    else:
        for tensor in filterfalse(Tensor.is_inference, tensors):
            increment_version(tensor)


def _agree(held: Tensor, result: Tensor) -> bool:
    """Equal up to rounding, since the order of a sum may depend on its place in the message."""
    held, result = held.detach().cpu(), result.cpu()
    if not (result.is_floating_point() or result.is_complex()):
        return torch.equal(held, result)
    wide = torch.complex128 if result.is_complex() else torch.float64
    slack, result = 4 * torch.finfo(result.dtype).eps, result.to(wide)
    largest = float(result.abs().nan_to_num(0, 0).max())
    return torch.allclose(held.to(wide), result, 0, slack * largest, equal_nan=True)


def write_back(staged: Sequence[tuple[int, Tensor, Tensor]], overlaps: Collection[int]) -> None:
    """Copy results into tensors. `staged` holds (index in the call, tensor, result) for each.

    `overlaps` has the indices of tensors that share memory with others. If two elements lie at
    one address, their results must agree, or this raises.
    """
    doubtful = []
    for at, tensor, result in staged:
        what = f"Tensor {at + 1} of this collective"
        problem = explain(what, tensor)
        if not problem and (tensor.shape, tensor.dtype) != (result.shape, result.dtype):
            problem = f"{what} has changed its shape or dtype."
        if problem:
            raise ValueError(f"{problem} Leave a tensor alone until synchronize() has returned.")
        if not result.numel():
            continue
        # torch refuses to write to an expanded tensor, so each element is written only once.
        once = tuple(slice(None if step else 1) for step in tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.data[once].copy_(result[once])
        if (
            at in overlaps
            or span(tensor) < tensor.numel()
            or tensor.data[once].shape != result.shape
        ):
            doubtful.append((what, tensor, result))
    for what, tensor, result in doubtful:
        if not _agree(tensor, result):
            raise ValueError(
                f"{what} cannot hold its result, since elements that share memory on this rank "
                "got different values. Tie or expand tensors alike on all ranks, or clone() them."
            )
