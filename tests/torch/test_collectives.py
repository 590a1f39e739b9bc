from functools import partial

import pytest
import torch

import hvdp.torch as hvd
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)
same = torch.testing.assert_close


def data(rank, shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 5, shape, generator=generator).to(dtype)


def everyone(shape, dtype=torch.float64):
    return [data(rank, shape, dtype) for rank in range(hvd.size())]


def every_dtype_and_layout():
    rank = hvd.rank()
    for dtype in DTYPES:
        for shape in ((), (0, 2), (6, 2), (300, 200)):
            for turn in (lambda t: t, lambda t: t.t(), lambda t: t[::2] if t.ndim else t):
                tensors = [turn(tensor) for tensor in everyone(shape, dtype)]
                mine, total = tensors[rank], torch.stack(tensors).sum(0).to(dtype)
                same(hvd.allreduce(mine, op=hvd.Sum), total, rtol=0, atol=0)
                same(hvd.broadcast(mine, 1), tensors[1], rtol=0, atol=0)
                if shape:
                    same(hvd.allgather(mine), torch.cat(tensors), rtol=0, atol=0)
                    part = total.tensor_split(hvd.size())[rank]
                    same(hvd.reducescatter(mine, op=hvd.Sum), part, rtol=0, atol=0)
                strides = mine.stride()
                assert hvd.allreduce_(mine, op=hvd.Sum) is mine and mine.stride() == strides
                same(mine, total, rtol=0, atol=0)
    tensor = torch.full((2,), 1 + 2j).conj()
    same(hvd.allreduce(tensor), tensor)
    same(hvd.allreduce(torch.ones(1).expand(4)), torch.ones(4))
    hvd.broadcast_(tensor := torch.ones(2), 0).resize_(1000)


def every_spelling_returns_what_horovod_does():
    rank, size = hvd.rank(), hvd.size()
    tensors = everyone((2 * size, 2))
    mine, mean, joined = tensors[rank], sum(tensors) / size, torch.cat(tensors)
    part, swapped = mean.chunk(size)[rank], torch.cat([t.chunk(size)[rank] for t in tensors])
    twos = torch.full((size,), 2, dtype=torch.int32)
    handles = [
        (hvd.allreduce_async(mine), mean),
        (hvd.allreduce_async_(mine.clone(), name="a"), mean),
        (hvd.grouped_allreduce_async([mine, mine]), (mean, mean)),
        (hvd.grouped_allreduce_async_([mine.clone()], name="a"), (mean,)),
        (hvd.allgather_async(mine, "a"), joined),
        (hvd.grouped_allgather_async([mine]), (joined,)),
        (hvd.broadcast_async(mine, 1, "a"), tensors[1]),
        (hvd.broadcast_async_(mine.clone(), 0), tensors[0]),
        (hvd.alltoall_async(mine), (swapped, twos)),
        (hvd.reducescatter_async(mine), part),
        (hvd.grouped_reducescatter_async([mine]), (part,)),
    ]
    while not hvd.poll(handles[0][0]):
        pass
    results = [(hvd.synchronize(handle), expected) for handle, expected in reversed(handles)]
    results += [
        (hvd.grouped_allreduce([mine, mine]), [mean, mean]),
        (hvd.grouped_allreduce([]), []),
        (hvd.grouped_allreduce_([mine.clone()]), (mean,)),
        (hvd.grouped_allgather([mine]), (joined,)),
        (hvd.grouped_reducescatter([mine]), [part]),
        (hvd.alltoall(mine), swapped),
        (hvd.alltoall(mine, twos), (swapped, twos)),
        (hvd.alltoall(mine, [2] * size), (swapped, twos)),
        (hvd.allreduce(mine, None, "b", hvd.Compression.fp16, hvd.Sum, 0.5, 4), 2 * sum(tensors)),
        (hvd.allreduce_(torch.nn.Parameter(mine.clone())).data, mean),
    ]
    for result, expected in results:
        assert type(result) is type(expected)
        same(result, expected)
    assert hvd.synchronize(handles[0][0]) is None
    with pytest.raises(ValueError, match="unknown"):
        hvd.poll(handles[0][0])
    sparse = hvd.sparse_allreduce_async(mine.to_sparse(), "s", hvd.Average)()
    assert sparse.is_sparse
    same(sparse.to_dense(), mean)


def gradients_are_the_true_ones_or_horovods():
    rank, size = hvd.rank(), hvd.size()

    def gradient(collective, rows=2 * size):
        x = torch.ones(rows, 2, dtype=torch.float64, requires_grad=True)
        out = collective(x)
        return torch.autograd.grad(out, x, data(rank, out.shape))[0]

    ups, parts = everyone((2 * size, 2)), everyone((2, 2))
    same(gradient(hvd.allreduce), sum(ups) / size)
    same(gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=3)), 3 * sum(ups))
    same(
        gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16, op=hvd.Sum)), sum(ups)
    )
    same(gradient(lambda x: hvd.grouped_allreduce([x, torch.ones(1), x])[2]), sum(ups) / size)
    same(gradient(hvd.alltoall), torch.cat([up.chunk(size)[rank] for up in ups]))
    returned = torch.stack([up[rank] for up in everyone((size, 2))])
    unsent = torch.zeros_like(returned)
    same(gradient(lambda x: hvd.alltoall(x, [1] * size)[0]), torch.cat([returned, unsent]))
    rows = list(range(size))
    own = sum(everyone((sum(rows), 2))).split(rows)[rank]
    for collective, count, true, factor in [
        (hvd.allgather, rank, own, 1 / size),
        (lambda x, **how: hvd.grouped_allgather([x], **how)[0], rank, own, 1 / size),
        (partial(hvd.broadcast, root_rank=1), 2 * size, sum(ups) * (rank == 1), 1 / size),
        (hvd.reducescatter, 2 * size, torch.cat(parts) / size, size),
        (
            lambda x, **how: hvd.grouped_reducescatter([x], op=hvd.Sum, **how)[0],
            2 * size,
            torch.cat(parts),
            size,
        ),
    ]:
        same(gradient(collective, count), true)
        same(gradient(partial(collective, horovod_gradient=True), count), true * factor)
    for op in (hvd.Min, hvd.Max, hvd.Product, hvd.Adasum):
        with pytest.raises(ValueError, match=r"has no derivative.*detach"):
            gradient(partial(hvd.allreduce, op=op))

    x = torch.ones(3, requires_grad=True)
    (slope,) = torch.autograd.grad(hvd.allreduce(x).mul_(1).pow(3).sum(), x, create_graph=True)
    same(torch.autograd.grad(slope.sum(), x)[0], torch.full((3,), 6.0))


def mistakes_raise_horovods_types_and_leave_the_job_usable():
    ones, failed = torch.ones(hvd.size() + 1), hvd.HorovodInternalError
    for error, words, call in (
        (failed, "0-d", lambda: hvd.allgather(torch.ones(()))),
        (failed, "0-d", lambda: hvd.alltoall(torch.ones(()))),
        (failed, "0-d", lambda: hvd.reducescatter(torch.ones(()))),
        (failed, "not Max", lambda: hvd.reducescatter(ones, op=hvd.Max)),
        (failed, r"'allreduce\.w'", lambda: hvd.allreduce(torch.ones(hvd.rank()), name="w")),
        (ValueError, "root_rank=9", lambda: hvd.broadcast(ones, 9)),
        (ValueError, "evenly", lambda: hvd.alltoall(ones)),
        (ValueError, "one for each rank", lambda: hvd.alltoall(ones, [1])),
        (ValueError, "add up", lambda: hvd.alltoall(ones, [9] * hvd.size())),
        (ValueError, "int32", lambda: hvd.alltoall(ones, torch.ones(hvd.size()).long())),
        (ValueError, "Both", lambda: hvd.allreduce(ones, average=True, op=hvd.Sum)),
        (ValueError, "op=17", lambda: hvd.allreduce(ones, op=17)),
        (ValueError, "not float", lambda: hvd.allreduce(1.0)),
        (ValueError, "to_dense", lambda: hvd.allreduce(ones.to_sparse())),
        (ValueError, "state_dict", lambda: hvd.broadcast_parameters(ones, 0)),
        (failed, "rank 1 sent b", lambda: hvd.broadcast_parameters({"abc"[hvd.rank()]: ones}, 0)),
    ):
        with pytest.raises(error, match=words):
            call()
        same(hvd.allreduce(ones), ones)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(ones, name="twice")
        with pytest.raises(ValueError, match="already in flight"):
            hvd.allreduce_async(ones, name="twice")
    hvd.barrier()
    same(hvd.allreduce(ones, name="twice") if hvd.rank() else hvd.synchronize(handle), ones)


def objects_and_parameters_travel():
    rank, mine = hvd.rank(), {"function": lambda: "root", "big": "x" * 3_000_000}
    received = hvd.broadcast_object(mine if rank == 1 else None, 1)
    assert received["function"]() == "root" and (received is mine) == (rank == 1)
    assert hvd.allgather_object([rank] * rank) == [[r] * r for r in range(hvd.size())]
    unpicklable = (n for n in ())
    for call in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(hvd.HorovodInternalError if rank else TypeError, match="pickle"):
            call(None if rank else unpicklable)
    for form in (
        lambda m: m.state_dict(),
        lambda m: dict(list(m.state_dict().items())[:: 1 - 2 * (rank % 2)]),
        lambda m: m.named_parameters(),
        lambda m: list(m.parameters()),
    ):
        torch.manual_seed(rank)
        model = torch.nn.Linear(3, 2)
        hvd.broadcast_parameters(form(model), root_rank=1)
        torch.manual_seed(1)
        same(model.state_dict(), torch.nn.Linear(3, 2).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        every_dtype_and_layout,
        every_spelling_returns_what_horovod_does,
        gradients_are_the_true_ones_or_horovods,
        mistakes_raise_horovods_types_and_leave_the_job_usable,
        objects_and_parameters_travel,
    ],
    ids=lambda function: function.__name__,
)
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.quick), 3])
def test_on_ranks(size, function):
    on_ranks(size, function)


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_data_loader_workers_come_and_go(context):
    def run():
        dataset = torch.utils.data.TensorDataset(torch.arange(8.0) + hvd.rank())
        loader = torch.utils.data.DataLoader(
            dataset,
            4,
            num_workers=2,
            multiprocessing_context=context,
            persistent_workers=context != "fork",
        )
        return [hvd.allreduce(batch.sum()).item() for _ in range(3) for (batch,) in loader]

    assert on_ranks(2, run) == [[8, 24] * 3] * 2


def test_a_collective_in_a_forked_worker_is_refused():
    def run():
        loader = torch.utils.data.DataLoader(
            [1], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: hvd.barrier()
        )
        with pytest.raises(RuntimeError, match="forked child"):
            list(loader)
        hvd.barrier()

    on_ranks(2, run)
