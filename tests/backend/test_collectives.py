"""The collectives of the backend, against Gloo in the same job."""

import random
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from tests.backend import calls
from tests.backend.calls import Case
from tests.backend.support import on_group

pytestmark = pytest.mark.xdist_group("torch")


def compare(call, group, judge, **options):
    """Gloo gets contiguous tensors on the host and blocking calls, where it is always right."""

    plain = {name: options[name] for name in ("dtype", "shape") if name in options}
    got, expected = call(Case(group, **options)), call(Case(judge, **plain))
    if isinstance(expected, str):
        assert got == expected
    else:
        what = f"{call.__name__} with {options}"
        torch.testing.assert_close(
            got, expected, rtol=0, atol=0, check_device=False, msg=lambda text: f"{what}: {text}"
        )


def every_form():

    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    assert (dist.get_backend(), dist.get_backend(gloo)) == ("hvdp", "gloo")
    for call in calls.ON_TENSORS:
        for how in ("blocking", "work", "future"):
            compare(call, world, gloo, how=how, strided=how == "future")
    for call in calls.BITWISE:
        compare(call, world, gloo, dtype=torch.int32, strided=dist.get_rank() == 1)
    for call in calls.OTHER_FORMS:
        compare(call, world, gloo)

    choose = random.Random(dist.get_world_size()).choice
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8]
    for _ in range(60):
        compare(
            choose(calls.ON_TENSORS),
            world,
            gloo,
            how=choose(["blocking", "work", "future"]),
            dtype=choose(dtypes),
            shape=choose([(1,), (5, 1, 2), (3, 0), (7, 999), (70_001,)]),
            strided=dist.get_rank() == choose([0, 1, None]),
        )


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.quick), 3, 4])
def test_every_form_gives_what_gloo_gives(size):
    on_group(size, every_form)


def beyond_gloo():

    rank, size = dist.get_rank(), dist.get_world_size()
    mean = torch.tensor(3.0 * rank)
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert mean == 3
    part = torch.empty(2)
    dist.reduce_scatter_single(part, torch.arange(6.0) + rank, dist.ReduceOp.PREMUL_SUM(0.5))
    assert part.tolist() == [3 * rank + 1.5, 3 * rank + 3]
    dist.reduce_scatter_single(
        bits := torch.empty(1).int(), torch.tensor([1, 2, 4]).int() << rank, dist.ReduceOp.BOR
    )
    assert bits == 7 << rank
    flags = torch.tensor([rank == 1, False, True])
    dist.all_reduce(flags)
    assert flags.tolist() == [True, False, True]

    parts = [torch.empty(peer, 2) for peer in range(size)]
    dist.all_gather(parts, torch.full((rank, 2), 1.0 * rank))
    assert [part.tolist() for part in parts] == [[], [[1, 1]], [[2, 2], [2, 2]]]
    dist.reduce_scatter(mine := torch.empty(rank, 2), parts)
    assert torch.equal(mine, 3 * parts[rank])

    kept = torch.tensor([1.0 + rank])
    dist.reduce(kept, 1)
    assert kept == (6 if rank == 1 else 1 + rank)
    weight = torch.nn.Parameter(torch.full((2, 2), 1.0 * rank).T)
    dist.broadcast(weight, 2)
    assert (weight == 2).all()
    with torch.inference_mode():
        inferred = torch.ones(4, 2)[:, 0]
        dist.all_reduce(inferred, async_op=True).wait()
    assert inferred.tolist() == [3] * 4


def test_averages_uneven_parts_and_unusual_tensors():
    on_group(3, beyond_gloo)


def asynchrony():

    tensor, seen = torch.ones(100_000, 2)[:, 0], threading.Event()
    if hvd.rank() == 1:
        hvd.barrier()  # so the collective cannot finish while rank 0 looks at it
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future().then(lambda done: (seen.set(), done.value()[0].sum())[1])
    if hvd.rank() == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=20))
        assert not (work.is_completed() or future.done())
        hvd.barrier()
    assert seen.wait(30), "the callback must run though nobody waits"
    assert future.wait() == 200_000 and work.is_completed() and work.result()[0] is tensor

    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    chain = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    assert chain.then(reduce_again).then(reduce_again).wait()[0] == 8

    # Groups do not wait for each other, and a group's calls finish in order.
    groups, tensors = [dist.new_group(), dist.new_group()], [torch.ones(9999), torch.ones(5)]
    for at in (0, 1) if hvd.rank() else (1, 0):
        dist.all_reduce(tensors[at], group=groups[at], async_op=True)
    for group, each in zip(groups, tensors, strict=True):
        dist.barrier(group)
        assert (each == 2).all()


def test_work_and_futures_are_asynchronous():
    on_group(2, asynchrony)


def subgroups():

    rank = dist.get_rank()
    for ranks, options in [([1, 3], {}), ([2], {}), ([3, 0, 2], {"sort_ranks": False})]:
        groups = [dist.new_group(ranks, backend=name, **options) for name in ("hvdp", "gloo")]
        if rank in ranks:
            for call in (*calls.ON_TENSORS, calls.objects, calls.functional_forms):
                compare(call, *groups)
    if rank < 2:  # the others never hear of this one
        pair = dist.new_group([0, 1], use_local_synchronization=True)
        dist.all_reduce(total := torch.tensor([1 + rank]), group=pair)
        assert total == 3
        dist.destroy_process_group(pair)
    assert hvd.allreduce(torch.tensor(2.0 * rank)) == 3


def meshes():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    assert [dist.get_backend(group) for group in mesh.get_all_groups()] == ["hvdp"] * 2
    torch.manual_seed(0)
    left, right = torch.randn(5, 7), torch.randn(7, 3)
    product = distribute_tensor(left, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(
        right, mesh, [Replicate(), Shard(0)]
    )
    moved = product.redistribute(placements=[Shard(1), Shard(0)])
    torch.testing.assert_close(moved.full_tensor(), left @ right)


@pytest.mark.parametrize("check", [subgroups, meshes])
def test_subgroups_and_device_meshes(check):
    on_group(4, check)


def mistakes():

    rank = dist.get_rank()
    odd, x, ops = rank == 1, torch.ones(3), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)

    def fails(words, call, own=None):
        """`own` is the error of the rank that is at fault, if it can tell by itself."""
        kind, text = own if odd and own else (MismatchError, words)
        with pytest.raises(kind, match=text):
            call()
        dist.all_reduce(total := torch.tensor(rank))
        assert total == 3, "the group must be in step again"

    fails(
        r"shape in 'torch.distributed.noname.\d+': ranks 0, 2 sent \(3,\); rank 1 sent "
        r"\(4,\).*same order",
        lambda: dist.all_reduce(torch.ones(3 + odd)),
    )
    fails("rank 1 sent int64", lambda: dist.broadcast(x.long() if odd else x, 0))
    fails("root rank.*rank 1 sent 2", lambda: dist.broadcast(x, 2 * odd))
    fails("op .*rank 1 sent MAX", lambda: dist.all_reduce(x, ops[odd]))
    fails("all_reduce; rank 1 sent barrier", dist.barrier if odd else lambda: dist.all_reduce(x))
    fails(
        "rank 0 sends 1 elements to rank 1, which expects 2",
        lambda: dist.all_to_all_single(torch.empty(3 + 3 * odd), x),
    )
    fails(
        "rank 1 sends 4 elements to rank 0, which expects 3",
        lambda: dist.gather(torch.ones(3 + odd), None if rank else [x.clone() for _ in x], 0),
    )
    fails(
        "rank 1 sent a call with invalid arguments",
        lambda: dist.all_gather_single(torch.empty(9 - odd), x),
        (ValueError, "must have 9 elements"),
    )
    fails(
        "rank 1 sent a meta tensor",
        lambda: dist.all_reduce(x.to("meta") if odd else x),
        (ValueError, "meta tensor"),
    )
    future = dist.all_reduce(torch.ones(3 + odd), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="disagree on the shape"):
        torch.futures.wait_all([future])

    with pytest.raises(ValueError, match="takes integers or booleans"):
        dist.all_reduce(x, dist.ReduceOp.BAND)


def test_a_mistake_on_one_rank_is_named_on_all_and_the_group_goes_on():
    on_group(3, mistakes)
