"""The blocking, differentiable collectives.

Every member of the process set makes each call, and later runs its backward pass, which is a
collective too. It gives the true gradient of the sum of the ranks' losses. For scripts that make up
for Horovod's other scaling, `horovod_gradient=True` gives that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdp.adapter import Average, ProcessSet, choose_op, global_process_set
from hvdp.adapter.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from hvdp.adapter.framework import Call, Collective, Framework
from hvdp.compression import Compression
from hvdp.compression.catalogue import make_hook
from hvdp.gradients.hook import CommHook
from hvdp.torch.operations import Tensors, prepare
from hvdp.torch.refusals import fault
from hvdp.torch.tensors import never_compiled, to_array, to_tensor
from hvdp.torch.weighting import weighting

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "reducescatter",
]

Rule = Callable[[Tensors], Tensors]


class _WithGradient(torch.autograd.Function):
    """Ties results that are already computed to their inputs, with a rule for the gradients."""

    @staticmethod
    def forward(ctx: Any, results: Callable[[], Tensors], rule: Rule, *inputs: Tensor) -> Any:
        ctx.rule = rule
        return tuple(results())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *weighting.across_ranks(ctx.rule, gradients)


class PyTorch(Framework[Tensor]):
    def apply(self, call: Call, collective: Collective, tensors: Tensors) -> Tensors:
        """After the result of `Alltoall` come the splits that were received."""
        operation = prepare(collective, tensors, call.process_set)
        results = operation.run(call.kind, call.name)
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return results
        if weighting.has_stand_in:
            raise ValueError(
                f"This batch has fewer samples than there are ranks, so {call.kind}() would give "
                "the other ranks a sample twice. Give the DataLoader drop_last=True."
            )
        saved, count = collective.saved(operation.request, tensors), len(tensors)

        def rule(gradients: Tensors) -> Tensors:
            return collective.backward(self, call.backward(), dict(enumerate(gradients)), *saved)

        return [*_WithGradient.apply(lambda: results[:count], rule, *tensors), *results[count:]]

    def scale(self, tensor: Tensor, factor: float) -> Tensor:
        return tensor * factor

    def keep_if(self, condition: bool, tensor: Tensor) -> Tensor:
        return torch.where(torch.tensor(condition, device=tensor.device), tensor, 0)

    def pad_rows(self, tensor: Tensor, count: int) -> Tensor:
        return torch.cat([tensor, tensor.new_zeros(count, *tensor.shape[1:])])

    def hook_for(self, compression: Any) -> CommHook:
        return make_hook(compression, to_tensor, to_array)


FRAMEWORK = PyTorch()


def _reduce(call: Call, collective: Collective, tensors: Tensors, compression: Any) -> list[Tensor]:
    # A compressor would crash on a tensor that cannot be read, which the collective refuses.
    if compression is Compression.none or any(map(fault, tensors)):
        return list(FRAMEWORK.apply(call, collective, tensors))
    return FRAMEWORK.apply_compressed(call, collective, tensors, compression)


@never_compiled
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The reduction of `tensor` over the ranks. Only `Average` and `Sum` have a gradient."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    return _reduce(Call("allreduce", name, process_set), collective, [tensor], compression)[0]


@never_compiled
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of several tensors, as one collective."""
    collective = Allreduce(choose_op(average, op), prescale_factor, postscale_factor)
    call = Call("grouped_allreduce", name, process_set)
    return _reduce(call, collective, list(tensors), compression)


@never_compiled
def allgather(
    tensor: Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    horovod_gradient: bool = False,
) -> Tensor:
    """The ranks' tensors joined along the first dimension. The gradient is summed."""
    call = Call("allgather", name, process_set)
    return FRAMEWORK.apply(call, Allgather(horovod_gradient), [tensor])[0]


@never_compiled
def grouped_allgather(
    tensors: Sequence[Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    horovod_gradient: bool = False,
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors, as one collective."""
    call = Call("grouped_allgather", name, process_set)
    return tuple(FRAMEWORK.apply(call, Allgather(horovod_gradient), list(tensors)))


@never_compiled
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    horovod_gradient: bool = False,
) -> Tensor:
    """A copy of the root's tensor. The root gets the summed gradient, and the others zeros."""
    collective = Broadcast(root_rank, horovod_gradient=horovod_gradient)
    return FRAMEWORK.apply(Call("broadcast", name, process_set), collective, [tensor])[0]


@never_compiled
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[j]` consecutive rows to rank j; by default, equally many to each.

    Returns the received rows and, if `splits` was given, how many came from each rank.
    """
    call = Call("alltoall", name, process_set)
    result, received = FRAMEWORK.apply(call, Alltoall(splits), [tensor])
    return result if splits is None else (result, received)


@never_compiled
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    horovod_gradient: bool = False,
) -> Tensor:
    """This rank's rows of the reduced tensor. The first ranks get a row more if any are over."""
    collective = Reducescatter(op, prescale_factor, postscale_factor, horovod_gradient)
    return _reduce(Call("reducescatter", name, process_set), collective, [tensor], compression)[0]


@never_compiled
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    horovod_gradient: bool = False,
) -> list[Tensor]:
    """`reducescatter` of several tensors, as one collective."""
    collective = Reducescatter(op, prescale_factor, postscale_factor, horovod_gradient)
    call = Call("grouped_reducescatter", name, process_set)
    return _reduce(call, collective, list(tensors), compression)
