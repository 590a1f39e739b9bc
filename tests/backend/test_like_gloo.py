"""What Gloo does besides collectives: send and recv, timeouts, torch's operators and threads."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hvdp.torch as hvd
from hvdp.errors import MismatchError, PeerError
from tests.backend.support import Net, batch, on_group, same_weights, sgd, train
from tests.backend.test_ddp import alone
from tests.harness import on_ranks

pytestmark = pytest.mark.xdist_group("torch")

SHORT = timedelta(seconds=0.3)


def point_to_point():
    rank, size = dist.get_rank(), dist.get_world_size()
    before, after = (rank - 1) % size, (rank + 1) % size
    # Tags and groups keep messages apart, and a collective may come between a send and its receive.
    other, got = dist.new_group(), torch.zeros(3, 70_000)
    ways = [{"tag": 7}, {"tag": 8}, {"tag": 7, "group": other}]
    sends = [dist.isend(got[0] + 10 * at + rank, after, **way) for at, way in enumerate(ways)]
    dist.barrier()
    for at in (2, 1, 0):
        assert dist.recv(got[at], before, **ways[at]) == before
        assert (got[at] == 10 * at + before).all()
    assert all(send.wait() for send in sends)

    mine, theirs = torch.tensor([rank]), torch.tensor([-1])
    ring = [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, theirs, before)]
    assert all(work.wait() for work in dist.batch_isend_irecv(ring)) and theirs == before

    if rank:
        dist.send(mine, 0, tag=1)
    else:
        senders = {dist.recv(theirs, tag=1): theirs.item() for _ in range(1, size)}
        assert senders == {peer: peer for peer in range(1, size)}

    pair = dist.new_group([2, 1], sort_ranks=False)
    if rank == 2:
        dist.send_object_list([{"from": 2}], 1, pair)
    elif rank == 1:
        assert dist.recv_object_list(objects := [None], 2, pair) == 2
        assert objects == [{"from": 2}]
    with pytest.raises(ValueError, match="meta tensor"):
        dist.send(mine.to("meta"), after)


@pytest.mark.parametrize("size", [3, 4])
def test_send_and_recv_in_all_their_forms(size):
    on_group(size, point_to_point)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss(output, rows):
        return (output - rows).square().mean()

    rank, layers = dist.get_rank(), Net().layers
    mine = [layers[:1], layers[1:]][rank]
    part = torch.nn.Sequential(*(each for layer in mine for each in (layer, torch.nn.Tanh())))
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, loss)
    optimizer = sgd(part.parameters())
    for step in range(3):
        optimizer.zero_grad()
        rows = batch(step, everyone=True)
        schedule.step(target=rows) if rank else schedule.step(rows)
        optimizer.step()
    expected = alone(range(3)).layers
    same_weights(part, [expected[:1], expected[1:]][rank])


def test_a_pipeline_of_two_stages_trains_as_one_process():
    on_group(2, pipeline)


def monitored():
    dist.monitored_barrier()
    group = dist.new_group()
    dist.monitored_barrier(group, wait_all_ranks=True)
    assert dist.get_backend() == dist.distributed_c10d.get_backend(group) == "hvdp"
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
            dist.monitored_barrier(group, SHORT)
    dist.barrier()


def test_monitored_barrier_names_the_late_rank():
    on_group(3, monitored)


def late_in_a_subgroup(how):
    group, tensor = dist.new_group(timeout=timedelta(seconds=3)), torch.ones(70_000)
    seconds = 3 if how == "call" else SHORT.total_seconds()
    if how != "call":  # connecting needs the longer limit, and one case may wait for that
        dist.distributed_c10d._set_pg_timeout(SHORT, group)
    calls = {
        "call": lambda: dist.all_reduce(tensor, group=group),
        "future": lambda: dist.all_reduce(tensor, group=group, async_op=True).get_future().wait(),
        "recv": lambda: dist.recv(tensor, 1, group),
    }
    if dist.get_rank() != 1:
        with pytest.raises(RuntimeError, match=rf"timeout of {seconds} s|Timed out|closed"):
            calls[how]()
        dist.send(tensor, 1)
    else:
        dist.recv(tensor), dist.recv(tensor)
    dist.destroy_process_group(group)
    for each in (None, dist.new_group(timeout=timedelta(minutes=5))):
        dist.all_reduce(total := tensor.clone(), group=each)
        assert (total == 3).all()


@pytest.mark.parametrize("how", ["call", "future", "recv"])
def test_a_subgroups_timeout_fails_that_group_alone(how):
    on_group(3, late_in_a_subgroup, how)


def late_in_the_default_group(on_the_call, told):
    hvd.init_process_group(timeout=timedelta(minutes=5))
    try:
        if hvd.rank() == 1:
            while not told.exists():
                threading.Event().wait(0.02)
        elif not on_the_call:
            dist.distributed_c10d._set_pg_timeout(SHORT)
        with pytest.raises(PeerError, match=r"timeout of 0.3 s"):
            for _ in range(2):  # the late rank may still finish the call that the other gave up
                dist.barrier(timeout=SHORT if on_the_call and not hvd.rank() else None)
    finally:
        told.touch()
        dist.destroy_process_group()


@pytest.mark.parametrize("on_the_call", [False, True])
def test_the_default_groups_timeout_is_told_to_all_ranks(on_the_call, tmp_path):
    on_ranks(2, late_in_the_default_group, on_the_call, tmp_path / "told")


def with_no_timeout():
    world = dist.group.WORLD
    assert world.gloo_timeout() == dist.default_pg_timeout
    world._end_if_late(None, 2 * dist.default_pg_timeout.total_seconds())
    dist.barrier()


def test_with_no_timeout_only_the_waits_in_gloo_have_one():
    on_group(2, with_no_timeout)


def sparse_mismatches():
    mine = torch.ones(3).to_sparse()
    for odd, words in [(torch.ones(3), "sparse"), (torch.ones(4).to_sparse(), r"\(4,\)")]:
        with pytest.raises(MismatchError, match=words):
            dist.all_reduce(odd if hvd.rank() == 2 else mine)
    dist.all_reduce(mine, dist.ReduceOp.AVG)
    torch.testing.assert_close(mine.to_dense(), torch.ones(3))


def test_a_mismatch_of_sparse_tensors_is_named():
    on_group(3, sparse_mismatches)


def operators():
    functional, world = torch.ops._c10d_functional, dist.group.WORLD
    mine, out = torch.tensor([1.0 + world.rank()]), torch.empty(3)
    functional.wait_tensor(
        functional.all_gather_into_tensor_out(mine, 3, world.group_name, out=out)
    )
    assert out.tolist() == [1, 2, 3]
    functional.reduce_scatter_tensor_out(out, "sum", 3, world.group_name, out=mine)
    assert functional.wait_tensor(mine) == 3 + 3 * world.rank()
    dist.Work.unbox(torch.ops.c10d.broadcast_([mine], world.boxed(), 2, 0)[1]).wait()
    assert mine == 9


def test_the_operators_that_pass_a_group_in_python_by():
    on_group(3, operators)


def sharded_net():
    from torch.distributed.fsdp import fully_shard

    model = Net()
    for part in (*model.layers, model):
        fully_shard(part)
    return model, sgd(model.parameters())


def compiled_fsdp2(backend):
    model, optimizer = sharded_net()
    train(torch.compile(model, backend=backend), optimizer, range(3))
    whole = [param.full_tensor() for param in model.parameters()]
    torch.testing.assert_close(whole, list(alone(range(3)).parameters()))


def test_compiled_fsdp2_trains_as_one_process():
    on_group(2, compiled_fsdp2, "aot_eager")


def saving_while_training(folder):
    import torch.distributed.checkpoint as dcp

    class Late(dcp.DefaultSavePlanner):
        """Rank 0 makes the save's collectives before the next step's, and the others after."""

        def create_local_plan(self):
            assert not hvd.rank() or has_trained.wait(60)
            return super().create_local_plan()

    (model, optimizer), has_trained = sharded_net(), threading.Event()
    train(model, optimizer, range(2))
    saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, planner=Late())
    train(model, optimizer, range(2, 4))
    has_trained.set()
    saving.result()
    whole = [param.full_tensor() for param in model.parameters()]
    torch.testing.assert_close(whole, list(alone(range(4)).parameters()))
    dcp.load(saved := Net(seed=1).state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(saved, alone(range(2)).state_dict())


def test_async_save_runs_beside_training(tmp_path):
    on_group(3, saving_while_training, tmp_path)


def two_threads():
    def call(count):
        with pytest.raises(MismatchError) as caught:
            dist.all_reduce(torch.ones(count))
        errors.append(str(caught.value))

    errors, logger = [], threading.Thread(target=call, args=(1,), name="logger")
    in_turn = [lambda: (logger.start(), logger.join()), lambda: call(2)]
    for step in in_turn if hvd.rank() else reversed(in_turn):
        step()
    assert "threads MainThread and logger share" in errors[1] and "new_group()" in errors[1]


def test_a_mismatch_names_the_threads_that_share_the_group():
    on_group(2, two_threads)


def announced_apart():
    """Rank 0 has announced the first call by the time that rank 1 announces both."""
    tensor, comm = torch.full((70_000,), 1.0 + hvd.rank()), dist.group.WORLD.comm
    if hvd.rank() == 0:
        dist.all_reduce(tensor, async_op=True)
    hvd.barrier()
    with comm._lock:
        comm._wake_thread, wake = lambda: None, comm._wake_thread
    if hvd.rank() == 1:
        dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, dist.ReduceOp.PRODUCT)
    comm._wake_thread = wake
    dist.barrier()
    assert (tensor == 9).all()


def test_calls_run_in_their_order_however_they_were_announced():
    on_group(2, announced_apart)
