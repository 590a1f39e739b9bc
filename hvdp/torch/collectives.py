"""The blocking, differentiable collectives.

Every member of the process set makes each call, and later runs its backward pass, which is a
collective too. Gradients are scaled as in Horovod.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdp.compression import Compression
from hvdp.core import runtime
from hvdp.core.collectives import Allgather
from hvdp.core.ops import Average, Sum, choose_op
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.torch import operations
from hvdp.torch.operations import Tensors
from hvdp.torch.refusals import fault
from hvdp.torch.tensors import never_compiled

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


class _Collective(torch.autograd.Function):
    """Ties results that are already computed to their inputs, with a rule for the gradients."""

    @staticmethod
    def forward(ctx: Any, results: Callable[[], Tensors], rule: Rule, *inputs: Tensor) -> Any:
        ctx.rule = rule
        return tuple(results())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.rule(gradients)


def _differentiable(inputs: Tensors, results: Tensors, rule: Rule) -> Tensors:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _Collective.apply(lambda: results, rule, *inputs)
    return results


def _compressed(tensors: Tensors, compression: Any, collective: Rule) -> list[Tensor]:
    # A compressor would crash on a tensor that cannot be read, which the collective refuses.
    if compression is Compression.none or any(map(fault, tensors)):
        return list(collective(tensors))
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = collective([tensor for tensor, _ in pairs])
    return [compression.decompress(out, ctx) for out, (_, ctx) in zip(results, pairs, strict=True)]


def reduce_all(
    tensors: Tensors,
    kind: str,
    name: str | None,
    process_set: ProcessSet,
    op: int = Average,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Tensors:
    results = operations.allreduce(tensors, op, prescale, postscale, process_set).run(kind, name)
    return _differentiable(
        tensors,
        results,
        lambda grads: reduce_all(grads, kind + ".grad", name, process_set, op, prescale, postscale),
    )


def _gather_all(tensors: Tensors, kind: str, name: str | None, process_set: ProcessSet) -> Tensors:
    operation = operations.allgather(tensors, process_set)
    results = operation.run(kind, name)
    assert isinstance(operation.request, Allgather)
    rank, all_rows = operation.comm.rank, operation.request.rows

    def rule(grads: Tensors) -> Tensors:
        grads = reduce_all(grads, kind + ".grad", name, process_set)
        return [grad.split(rows)[rank] for grad, rows in zip(grads, all_rows, strict=True)]

    return _differentiable(tensors, results, rule)


def _scatter_all(
    tensors: Tensors,
    kind: str,
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
) -> Tensors:
    operation = operations.reducescatter(tensors, op, prescale, postscale, process_set)
    factor = prescale * postscale * (operation.comm.size if op == Sum else 1)

    def rule(grads: Tensors) -> Tensors:
        return _gather_all([grad * factor for grad in grads], kind + ".grad", name, process_set)

    return _differentiable(tensors, operation.run(kind, name), rule)


def _exchange_rows(
    tensor: Tensor, splits: Any, kind: str, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, Tensor]:
    result, received = operations.alltoall(tensor, splits, process_set).run(kind, name)
    rows, returning = len(tensor), received.tolist()

    def rule(grads: Tensors) -> Tensors:
        grad, _ = _exchange_rows(grads[0], returning, kind + ".grad", name, process_set)
        unsent = grad.new_zeros(rows - len(grad), *grad.shape[1:])
        return [torch.cat([grad, unsent])]

    return _differentiable([tensor], [result], rule)[0], received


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
    """The reduction of `tensor` over the ranks. Its gradient is the same reduction."""
    how = (process_set, choose_op(average, op), prescale_factor, postscale_factor)
    return _compressed([tensor], compression, lambda ts: reduce_all(ts, "allreduce", name, *how))[0]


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
    how = (process_set, choose_op(average, op), prescale_factor, postscale_factor)
    return _compressed(
        list(tensors), compression, lambda ts: reduce_all(ts, "grouped_allreduce", name, *how)
    )


@never_compiled
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """The ranks' tensors joined along the first dimension. The gradient is averaged."""
    return _gather_all([tensor], "allgather", name, process_set)[0]


@never_compiled
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors, as one collective."""
    return tuple(_gather_all(list(tensors), "grouped_allgather", name, process_set))


@never_compiled
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """A copy of the root's tensor. The root gets the averaged gradient, and the others zeros."""
    results = operations.broadcast([tensor], root_rank, process_set).run("broadcast", name)
    is_root = runtime.rank() == root_rank

    def rule(grads: Tensors) -> Tensors:
        (grad,) = reduce_all(grads, "broadcast.grad", name, process_set)
        # Selecting keeps the graph, so that all ranks take part in a second derivative.
        return [torch.where(torch.tensor(is_root, device=grad.device), grad, 0)]

    return _differentiable([tensor], results, rule)[0]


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
    result, received = _exchange_rows(tensor, splits, "alltoall", name, process_set)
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
) -> Tensor:
    """This rank's rows of the reduced tensor. The first ranks get a row more if any are over."""
    how = (process_set, op, prescale_factor, postscale_factor)
    return _compressed(
        [tensor], compression, lambda ts: _scatter_all(ts, "reducescatter", name, *how)
    )[0]


@never_compiled
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors, as one collective."""
    how = (process_set, op, prescale_factor, postscale_factor)
    return _compressed(
        list(tensors), compression, lambda ts: _scatter_all(ts, "grouped_reducescatter", name, *how)
    )
