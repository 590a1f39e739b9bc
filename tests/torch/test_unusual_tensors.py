"""Collectives give the right values for tensors of any kind, or fail on every rank."""

import time

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import hvdp.torch as hvd
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")


def same(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=0, atol=0)


def mine(count, where):
    return (torch.arange(count, dtype=torch.float64) + hvd.rank()).to(where)


def total(count):
    return sum(torch.arange(count, dtype=torch.float64) + rank for rank in range(hvd.size()))


def memory_that_is_given_twice_is_reduced_once(where):
    def later(tensors, **options):
        return hvd.synchronize(hvd.grouped_allreduce_async_(tensors, **options))

    for count in (8, 300_000):
        for reduce in (hvd.grouped_allreduce_, later):
            for views in (
                lambda t: [t, t],
                lambda t: [t[:6], t[2:]],
                lambda t: [t[::2], t, t.view(2, -1).T],
                lambda t: [t, t if hvd.rank() == 1 else t.clone()],
            ):
                reduce(views(tensor := mine(count, where)), op=hvd.Sum)
                same(tensor, total(count))
        tensor = mine(count, where)
        for handle in [hvd.allreduce_async_(tensor, op=hvd.Sum) for _ in range(2)]:
            hvd.synchronize(handle)
        same(tensor, total(count))
    pair = [tensor, tensor if hvd.rank() == 1 else tensor + 1]
    if hvd.rank() == 1:
        with pytest.raises(ValueError, match="Tensor 1 of this collective cannot hold its result"):
            hvd.grouped_allreduce_(pair)
    else:
        hvd.grouped_allreduce_(pair)


def views_of_every_kind_are_written_in_place(where):
    base = mine(4, where)
    same(hvd.allreduce_(base.expand(3, 4), op=hvd.Sum), total(4).expand(3, 4))
    same(base, total(4))
    base = mine(4, where)
    hvd.allreduce_(base.expand(3, 4) if hvd.rank() else base.repeat(3, 1), op=hvd.Sum)
    same(base, total(4) if hvd.rank() else mine(4, "cpu"))
    same(
        hvd.broadcast_(mine(6, where).as_strided((4, 3), (1, 1)), 1)[0],
        torch.arange(1.0, 4).double(),
    )
    with torch.inference_mode():
        frozen = mine(8, where)
    hvd.allreduce_(frozen[::2], op=hvd.Sum)
    hvd.allreduce_(frozen[1:2], op=hvd.Sum)
    same(frozen[:3], total(3))


def conjugates_and_subclasses_keep_their_meaning(where):
    class Tagged(torch.Tensor):
        pass

    number = torch.complex(mine(3, where), mine(3, where))
    hvd.allreduce_(number.conj() if hvd.rank() else number.conj_physical_(), op=hvd.Sum)
    same(number, torch.complex(total(3), total(3) if hvd.rank() else -total(3)))
    number = torch.complex(mine(3, where), mine(3, where))
    same(hvd.allreduce_(number.conj().imag, op=hvd.Sum), -total(3))
    same(number.imag, total(3))
    tagged, param = mine(3, where).as_subclass(Tagged), torch.nn.Parameter(mine(3, where))
    for reduce in (hvd.allreduce, lambda t: hvd.synchronize(hvd.allreduce_async(t))):
        assert type(reduce(tagged)) is Tagged and type(reduce(param)) is torch.Tensor
    assert hvd.allreduce_(tagged, op=hvd.Sum) is tagged
    same(tagged.as_subclass(torch.Tensor), total(3))
    matrix = torch.eye(3) * (hvd.rank() + 1)
    for sparse in (matrix.to_sparse_csr(), matrix.to_sparse_csc() if hvd.rank() else matrix):
        summed = hvd.sparse_allreduce_async(sparse, "sparse", hvd.Sum)()
        same(summed.to_dense(), torch.eye(3) * sum(range(hvd.size() + 1)))


def autograd_learns_of_a_change_in_place(where):
    for change in (
        hvd.allreduce_,
        lambda t: hvd.broadcast_(t, 0),
        lambda t: hvd.grouped_allreduce_([t[::2]]),
        lambda t: hvd.synchronize(hvd.allreduce_async_(t)),
        lambda t: hvd.broadcast_parameters([t], 0),
    ):
        factor, leaf = mine(4, where), mine(4, where).requires_grad_()
        loss = (leaf * factor).sum()
        change(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    loss = (leaf * factor).sum()
    hvd.broadcast_parameters([factor], 0)  # which now changes nothing
    loss.backward()
    same(leaf.grad, torch.arange(4.0).double())


def freed(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


def what_has_no_values_is_refused_on_every_rank(where):
    rows = hvd.size()
    good = torch.ones(rows, 4)
    with FakeTensorMode():
        fake = torch.ones(rows, 4)
    odd = [
        ("no or too little storage", freed(good.clone())),
        ("no or too little storage", freed(torch.ones(4, 100_000 * rows).T, 16)),
        ("meta tensor", good.to("meta")),
        ("subclass without memory", fake),
        ("subclass without memory", TwoTensor(good.T, good.T)),
        ("nested tensor", torch.nested.nested_tensor([good[0], good[0, :2]])),
        ("nested tensor", torch.nested.nested_tensor([good[0], good[0, :2]], layout=torch.jagged)),
        ("quantized tensor", torch.quantize_per_tensor(good, 0.1, 0, torch.qint8)),
        ("lazy tensor", torch.nn.UninitializedParameter()),
        ("dense", good.to_sparse_csr()),
        ("no tensor|not NoneType", None),
    ]
    good = good.to(where)
    for words, tensor in odd:
        for call in (
            hvd.allreduce_,
            lambda t: hvd.allreduce(t, compression=hvd.Compression.fp16),
            lambda t: hvd.grouped_allreduce_([good.clone(), t]),
            lambda t: hvd.synchronize(hvd.broadcast_async(t, 0, "name")),
            hvd.allgather,
            hvd.alltoall,
            hvd.reducescatter,
        ):
            with pytest.raises(ValueError, match=words):
                call(tensor)
            if hvd.rank() == 1:
                with pytest.raises(ValueError, match=words):
                    call(tensor)
            else:
                with pytest.raises(hvd.HorovodInternalError, match=f"rank 1 sent .*({words})"):
                    call(good.clone())
            call(good.clone())


def memory_may_be_freed_while_a_handle_is_in_flight(where):
    count = 1_200_000  # enough for the allocator to unmap it

    def in_flight(start, free):
        time.sleep(0.02 * (hvd.rank() != 1))
        handle = start(tensor := mine(count, where))
        if hvd.rank() == 1:
            free(tensor)
        return handle

    for free in (freed, torch.Tensor.set_):
        same(
            hvd.synchronize(in_flight(lambda t: hvd.allreduce_async(t, op=hvd.Sum), free)),
            total(count),
        )
        gathered = hvd.synchronize(in_flight(hvd.allgather_async, free))
        same(gathered.view(hvd.size(), -1).sum(0), total(count))
        handle = in_flight(hvd.allreduce_async_, free)
        if hvd.rank() == 1:
            with pytest.raises(ValueError, match="alone until synchronize"):
                hvd.synchronize(handle)
        else:
            hvd.synchronize(handle)
    handle = hvd.allreduce_async_(tensor := mine(4, where), op=hvd.Sum)
    while not hvd.poll(handle):
        pass
    same(tensor, total(4))
    assert hvd.synchronize(handle) is tensor


ON_ANY_DEVICE = [
    memory_that_is_given_twice_is_reduced_once,
    views_of_every_kind_are_written_in_place,
    autograd_learns_of_a_change_in_place,
    what_has_no_values_is_refused_on_every_rank,
]
ON_THE_HOST = [
    conjugates_and_subclasses_keep_their_meaning,
    memory_may_be_freed_while_a_handle_is_in_flight,
]


@pytest.mark.parametrize("check", ON_ANY_DEVICE + ON_THE_HOST, ids=lambda check: check.__name__)
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.quick), 3])
def test_on_ranks(size, check):
    on_ranks(size, check, "cpu")
