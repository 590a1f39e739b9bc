"""Every form of collective in torch.distributed, as a function that returns what it received.

Each takes a `Case`, so that the same calls can run on hvdp and on Gloo.
"""

import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

# ci/gpu runs these on older versions of PyTorch too, which have other names for them.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class Case:
    group: dist.ProcessGroup
    how: str = "blocking"
    dtype: torch.dtype = torch.float32
    shape: tuple = (2, 3)
    strided: bool = False
    device: str = "cpu"

    def __post_init__(self):
        self.rank, self.size = self.group.rank(), self.group.size()
        self.last = dist.get_global_rank(self.group, self.size - 1)
        self._random = torch.Generator().manual_seed(dist.get_rank())

    def tensor(self, rows=1):
        """Small whole numbers, whose sums are exact in any order."""
        shape = (self.shape[0] * rows, *self.shape[1:])
        values = torch.randint(0, 4, shape, generator=self._random).to(self.device, self.dtype)
        return torch.stack([values, values], -1)[..., 0] if self.strided else values

    def tensors(self):
        return [self.tensor() for _ in range(self.size)]

    def call(self, collective, *args, **kwargs):
        work = collective(*args, **kwargs, group=self.group, async_op=self.how != "blocking")
        if self.how == "blocking":
            assert work is None
        elif self.how == "future" or not hasattr(work, "get_future"):
            (work.get_future() if hasattr(work, "get_future") else work).wait()
        else:
            assert work.wait()


def reducing(op):
    def all_reduce(case):
        case.call(dist.all_reduce, tensor := case.tensor(), op)
        return tensor

    all_reduce.__name__ += f"_{op.name}"
    return all_reduce


def broadcast(case):
    case.call(dist.broadcast, tensor := case.tensor(), case.last)
    return tensor


def reduce(case):
    case.call(dist.reduce, tensor := case.tensor(), case.last, ReduceOp.MAX)
    return tensor if case.rank == case.size - 1 else None


def all_gather(case):
    case.call(dist.all_gather, outputs := case.tensors(), case.tensor())
    return outputs


def all_gather_single(case):
    case.call(_ALL_GATHER, output := case.tensor(case.size), case.tensor())
    return output


def all_gather_in_place(case):
    output = case.tensor(case.size)
    case.call(_ALL_GATHER, output, output.tensor_split(case.size)[case.rank])
    return output


def gather(case):
    outputs = case.tensors() if case.rank == case.size - 1 else None
    case.call(dist.gather, case.tensor(), outputs, case.last)
    return outputs


def scatter(case):
    inputs = case.tensors() if case.rank == case.size - 1 else None
    case.call(dist.scatter, output := case.tensor(), inputs, case.last)
    return output


def reduce_scatter(case):
    case.call(dist.reduce_scatter, output := case.tensor(), case.tensors(), ReduceOp.MIN)
    return output


def reduce_scatter_single(case):
    case.call(_REDUCE_SCATTER, output := case.tensor(), case.tensor(case.size))
    return output


def reduce_scatter_in_place(case):
    tensor = case.tensor(case.size)
    case.call(_REDUCE_SCATTER, mine := tensor.tensor_split(case.size)[case.rank], tensor)
    return mine


def all_to_all_single(case):
    case.call(dist.all_to_all_single, output := case.tensor(case.size), case.tensor(case.size))
    return output


def all_to_all_uneven(case):
    """Rank i sends (i + 2j) % 3 parts to rank j."""
    sent = [(case.rank + 2 * peer) % 3 for peer in range(case.size)]
    expected = [(peer + 2 * case.rank) % 3 for peer in range(case.size)]
    output, tensor, rows = case.tensor(sum(expected)), case.tensor(sum(sent)), case.shape[0]
    splits = [[count * rows for count in counts] for counts in (expected, sent)]
    case.call(dist.all_to_all_single, output, tensor, *splits)
    return output


def all_to_all(case):
    case.call(dist.all_to_all, outputs := case.tensors(), case.tensors())
    return outputs


def coalesced(case):
    tensors = [case.tensor(), case.tensor(2)]
    outputs = [[case.tensor(), case.tensor(2)] for _ in range(case.size)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        case.call(dist.all_gather_coalesced, outputs, tensors)
        case.call(dist.all_reduce_coalesced, tensors)
    return tensors, outputs


def barrier(case):
    case.call(dist.barrier)


ON_TENSORS = [
    *map(reducing, (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT)),
    broadcast,
    reduce,
    all_gather,
    all_gather_single,
    all_gather_in_place,
    gather,
    scatter,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_in_place,
    all_to_all_single,
    all_to_all_uneven,
    all_to_all,
    coalesced,
    barrier,
]
BITWISE = list(map(reducing, (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)))


def objects(case):
    group, size, is_root = case.group, case.size, case.rank == case.size - 1
    mine = {"rank": case.rank, "text": "x" * 1000 * case.rank}
    everyone, sent, scattered = [None] * size, [mine, case.rank], [None]
    at_root = [None] * size if is_root else None
    dist.all_gather_object(everyone, mine, group)
    dist.broadcast_object_list(sent, case.last, group)
    dist.gather_object(mine, at_root, case.last, group)
    dist.scatter_object_list(scattered, everyone[::-1] if is_root else None, case.last, group)
    return repr((everyone, sent, at_root, scattered))


def functional_forms(case):
    group, size = case.group, case.size
    pair = [case.tensor(size), case.tensor(2 * size)]
    results = [
        functional.all_reduce(case.tensor(), "sum", group),
        functional.broadcast(case.tensor(), size - 1, group),
        functional.all_gather_single(case.tensor(), 1, group),
        functional.reduce_scatter_single(case.tensor(size), "max", 0, group),
        functional.all_to_all_single(case.tensor(size), None, None, group),
        functional.permute_tensor(case.tensor().flatten(), [*range(1, size), 0], group),
        *functional.all_reduce_coalesced(pair, "sum", group),
        *functional.all_gather_single_coalesced(pair, group),
        *functional.reduce_scatter_single_coalesced(pair, "sum", [0, 0], group),
    ]
    return [result + 0 for result in results]


def with_gradients(case):
    import torch.distributed.nn.functional as differentiable

    tensor = case.tensor().requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        total = differentiable.all_reduce(tensor * tensor, group=case.group)
        parts = differentiable.all_gather(total * tensor, group=case.group)
    loss = sum((part * case.tensor()).sum() for part in parts)
    return torch.autograd.grad(loss, tensor)


def coalescing_manager(case):
    tensors = [case.tensor(), case.tensor(3)]
    with dist._coalescing_manager(case.group):
        for tensor in tensors:
            dist.all_reduce(tensor, group=case.group)
    return tensors


def sparse(case):
    tensor = (case.tensor(3) * (case.rank != 1)).to_sparse(1)
    dist.all_reduce(tensor, group=case.group)
    return tensor.to_dense()


OTHER_FORMS = [objects, functional_forms, with_gradients, coalescing_manager, sparse]
