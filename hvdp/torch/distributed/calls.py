"""What each collective of torch.distributed moves, and what the ranks must agree on for it.

Each function takes the arguments with which torch calls the group's method, from Python or from
C++. It checks them and gives a `Call`, without communicating.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hvdp.adapter import Average, Communicator, Max, Min, Product, Sum, ordered
from hvdp.torch.device import TorchDevice
from hvdp.torch.distributed import buckets
from hvdp.torch.distributed.staging import Call, Tensors, counts, layout

Lists = Sequence[Tensors]
Options = object
"""One of torch's classes of options, or just the op or the root."""
Given = Tensors | Tensor
Wholes = Sequence[Given] | Tensor

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product, "PREMUL_SUM": Sum}
# An op's hash is its number. Asking for its name takes longer than all else that a call checks.
_OP_NAMES = {hash(op): name for name, op in ReduceOp.RedOpType.__members__.items()}


class _Op(NamedTuple):
    text: str
    """How a mismatch shows it."""
    code: int | str
    """What `ordered` calls it."""
    factor: float = 1.0


def _op(opts: Options, tensors: Tensors) -> _Op:
    op = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
    name = _OP_NAMES[hash(op)]
    for tensor in () if name in _OPS else tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(f"ReduceOp.{name} takes integers or booleans, not {tensor.dtype}.")
    if name == "PREMUL_SUM":
        factor = float(op.__getstate__()[1])  # type: ignore[index]
        return _Op(f"{name}({factor})", Sum, factor)
    return _Op(name, _OPS.get(name, name))


def _root(comm: Communicator, opts: Options) -> int:
    root = opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)
    if not 0 <= root < comm.size:
        raise ValueError(f"The root is rank {root}, but the group has {comm.size} ranks.")
    return root


def _one_each(comm: Communicator, tensors: Tensors, what: str) -> list[int]:
    """Their numbers of elements."""
    if len(tensors) != comm.size:
        raise ValueError(
            f"{what} must have a tensor for each of the group's {comm.size} ranks, but has "
            f"{len(tensors)}."
        )
    return counts(tensors)


def _listed(tensors: Given) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def barrier(comm: Communicator, opts: Options = None) -> Call:
    """As under NCCL, it holds the host until every rank's GPU has come this far."""
    if isinstance(gpu := comm.gpu.device, TorchDevice):
        gpu.record().synchronize()
        with gpu.side():
            gpu.record().synchronize()
    elif torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return Call(comm, "barrier", ()).does(ordered.barrier(), ())


def broadcast(comm: Communicator, given: Given, opts: Options = None) -> Call:
    tensors, root = _listed(given), _root(comm, opts)
    call = Call(comm, "dist.broadcast", tensors)
    stage = call.source if root == comm.rank else call.target
    arrays = [stage([tensor], tensor.dtype) for tensor in tensors]
    return call.does(ordered.broadcast(arrays, root), layout(tensors), root=root)


def allreduce(comm: Communicator, given: Given, opts: Options = None) -> Call:
    tensors = _listed(given)
    op = _op(opts, tensors)
    if len(tensors) == 1 and tensors[0].is_sparse:  # as DDP sends that of a sparse embedding
        return _sparse(comm, tensors[0], op.text)
    call = Call(comm, "all_reduce", tensors)
    if len(tensors) == 1 and (home := buckets.home_of(comm, tensors[0])):
        plan = home.plan(tensors[0], ordered.reduction(op.code, comm.size, op.factor))
    else:
        arrays = list(map(call.in_place, tensors))
        plan = ordered.allreduce(comm, arrays, arrays, op.code, op.factor)
    return call.does(plan, layout(tensors), op.text)


def _sparse(comm: Communicator, term: Tensor, op: str) -> Call:
    if op not in ("SUM", "AVG"):
        raise ValueError(f"A sparse tensor takes ReduceOp.SUM or AVG, not {op}.")
    call = Call(comm, "all_reduce", ())
    call.on_gloo = lambda gloo: gloo.allreduce([term.div_(comm.size) if op == "AVG" else term])
    return call.does(ordered.barrier(), layout([term]), f"{op} of a sparse tensor")


def reduce(comm: Communicator, tensors: Tensors, opts: Options) -> Call:
    call, op, root = Call(comm, "reduce", tensors), _op(opts, tensors), _root(comm, opts)
    if root == comm.rank:
        arrays = outs = list(map(call.in_place, tensors))
    else:
        arrays = [call.source([each], each.dtype) for each in tensors]
        outs = [call.array(call.empty(each.numel(), each.dtype)) for each in tensors]
    plan = ordered.allreduce(comm, arrays, outs, op.code, op.factor)
    return call.does(plan, layout(tensors), op.text, root)


def _shares(comm: Communicator, whole: Given, own: Tensor, what: str) -> tuple[list[int], Tensors]:
    """How many elements each rank has in `whole`, and the tensors whose shapes all ranks know.

    `whole` is one tensor, or a list with one for each rank. Those may differ in size.
    """
    if isinstance(whole, Tensor):
        sizes, checked, count = [own.numel()] * comm.size, whole, own.numel() * comm.size
    else:
        sizes, checked, count = _one_each(comm, whole, f"The {what}"), whole[comm.rank], own.numel()
        what = f"{what}'s entry for this rank"
    if checked.numel() != count:
        raise ValueError(
            f"The {what} must have {count} elements to fit the other arguments, but has shape "
            f"{tuple(checked.shape)}."
        )
    return sizes, [own] if len(set(sizes)) == 1 else _listed(whole)


def allgather(comm: Communicator, wholes: Wholes, given: Given, opts: Options = None) -> Call:
    """Each input has an output, which is a tensor or a list."""
    outputs, inputs = [wholes] if isinstance(wholes, Tensor) else wholes, _listed(given)
    call = Call(comm, "all_gather", [part for whole in outputs for part in _listed(whole)])
    plans, agreed = [], list[Tensor]()
    for whole, own in zip(outputs, inputs, strict=True):
        sizes, known = _shares(comm, whole, own, "output")
        source, out = call.source([own], own.dtype), call.target(_listed(whole), own.dtype)
        plans.append(ordered.allgather(source, out, sizes))
        agreed += known
    return call.does(ordered.each(plans), layout(agreed))


def allgather_coalesced(
    comm: Communicator, outputs: Lists, inputs: Tensors, opts: Options = None
) -> Call:
    """`outputs[r][i]` gets rank r's input i."""
    return allgather(comm, list(zip(*outputs, strict=True)), inputs)


def reduce_scatter(comm: Communicator, given: Given, wholes: Wholes, opts: Options = None) -> Call:
    """Each output has an input, which is a tensor or a list."""
    outputs, inputs = _listed(given), [wholes] if isinstance(wholes, Tensor) else wholes
    call, op = Call(comm, "reduce_scatter", outputs), _op(opts, outputs)
    how, plans, agreed = ordered.reduction(op.code, comm.size, op.factor), [], list[Tensor]()
    for whole, own in zip(inputs, outputs, strict=True):
        sizes, known = _shares(comm, whole, own, "input")
        source = call.source(_listed(whole), own.dtype)
        out = call.target([own], own.dtype, apart=source)
        plans.append(ordered.reducescatter(source, out, sizes, how))
        agreed += known
    return call.does(ordered.each(plans), layout(agreed), op.text)


def gather(comm: Communicator, outputs: Lists, inputs: Tensors, opts: Options) -> Call:
    root, (tensor,) = _root(comm, opts), inputs
    parts = outputs[0] if root == comm.rank else []
    expected = _one_each(comm, parts, "gather_list") if root == comm.rank else [0] * comm.size
    sent = [tensor.numel() * (rank == root) for rank in range(comm.size)]
    return _exchange(Call(comm, "dist.gather", parts, tensor), inputs, expected, sent, root)


def scatter(comm: Communicator, outputs: Tensors, inputs: Lists, opts: Options) -> Call:
    root, (output,) = _root(comm, opts), outputs
    parts = inputs[0] if root == comm.rank else []
    sent = _one_each(comm, parts, "scatter_list") if root == comm.rank else [0] * comm.size
    expected = [output.numel() * (rank == root) for rank in range(comm.size)]
    return _exchange(Call(comm, "scatter", outputs), parts, expected, sent, root)


def alltoall(comm: Communicator, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Call:
    expected = _one_each(comm, outputs, "The output list")
    sent = _one_each(comm, inputs, "The input list")
    return _exchange(Call(comm, "all_to_all", outputs), inputs, expected, sent)


def alltoall_single(
    comm: Communicator,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    opts: Options = None,
) -> Call:
    expected, sent = _split(comm, output, output_splits), _split(comm, tensor, input_splits)
    return _exchange(Call(comm, "all_to_all", [output]), [tensor], expected, sent)


def _split(comm: Communicator, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    rows = list(map(int, splits)) or [len(tensor) // comm.size] * comm.size
    if len(rows) != comm.size or sum(rows) != len(tensor) or min(rows) < 0:
        how = f"as {rows}" if len(splits) else "evenly"
        raise ValueError(
            f"all_to_all_single cannot divide {len(tensor)} rows {how} among {comm.size} ranks. "
            "Pass split sizes, one for each rank, that add up to the rows."
        )
    return [count * math.prod(tensor.shape[1:]) for count in rows]


def _exchange(
    call: Call, inputs: Tensors, expected: list[int], sent: list[int], root: int | None = None
) -> Call:
    first = (*inputs, *call.outputs)[0]
    source = call.source(inputs, first.dtype)
    out = call.target(call.outputs, first.dtype, apart=source)
    plan = ordered.alltoall(call.comm, source, out, sent, expected)
    return call.does(plan, ((layout([first])[0][0], ("any",)),), root=root)
