"""DDP and FSDP2 on the backend, against one process that trains on the joined batches."""

import copy
import gc
import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.errors import MismatchError
from hvdp.transport import shm
from tests.backend.support import Net, batch, loss_of, on_group, same_weights, sgd, train

pytestmark = pytest.mark.xdist_group("torch")


def alone(steps, model=None, make=sgd):
    model = model or Net()
    train(model, make(model.parameters()), steps, everyone=True)
    return model


def ddp_options():
    expected = alone(range(4))
    options = [
        {},
        {"bucket_cap_mb": 0.01, "gradient_as_bucket_view": True},
        {"bucket_cap_mb": 0.01, "static_graph": True},
    ]
    for spare_core, chosen in itertools.product((False, True), options):
        runtime.engine().oversubscribed = not spare_core
        model = DDP(Net(seed=hvd.rank()), process_group=dist.new_group(), **chosen)
        train(model, sgd(model.parameters()), range(4))
        same_weights(model, expected)


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.quick), 3, 4])
def test_ddp_trains_as_one_process(size):
    on_group(size, ddp_options)


def wide_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 8001), nn.Tanh(), nn.Linear(8001, 70))


def buckets_in_shared_memory():
    def trained(**options):
        model = DDP(wide_net(), bucket_cap_mb=2, **options)
        train(model, torch.optim.SGD(model.parameters(), 0.01), range(6))
        return model

    transport = runtime.communicator().transport
    expected = alone(range(6), wide_net(), lambda params: torch.optim.SGD(params, 0.01))
    with mock.patch.object(transport, "allreduce_shared", wraps=transport.allreduce_shared) as spy:
        with (
            mock.patch.object(shm, "Segment", side_effect=OSError)
            if hvd.rank() == 1
            else nullcontext()
        ):
            copied = trained()
        assert not spy.called
        same_weights(copied, expected, 1e-5)
        for view in (False, True):
            spy.reset_mock()
            same_weights(model := trained(gradient_as_bucket_view=view), copied, 0)
            assert spy.call_count == 2 * 3, "two buckets, from the fourth step on"

    # A rank in join() sends zeros from other memory, and a wrapped optimizer follows the move.
    with model.join():
        train(model, torch.optim.SGD(model.parameters(), 0.01), range(1 + hvd.rank()))
    with copied.join():
        train(copied, torch.optim.SGD(copied.parameters(), 0.01), range(1 + hvd.rank()))
    same_weights(model, copied, 0)
    model = DDP(wide_net(), bucket_cap_mb=2, gradient_as_bucket_view=True)
    train(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01)), range(6))
    same_weights(model, expected, 1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_large_buckets_are_reduced_where_they_lie_to_the_same_bits(size):
    on_group(size, buckets_in_shared_memory)


def evaluate_save_and_resume(path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def start():
        model = DDP(Net(), bucket_cap_mb=0.01)
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)

    model, optimizer = start()
    train(model, optimizer, range(2))
    optimizer.consolidate_state_dict()
    if hvd.rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], path)
    dist.barrier()
    model, optimizer = start()
    for part, state in zip((model, optimizer), torch.load(path), strict=True):
        part.load_state_dict(state)
    train(model, optimizer, range(2, 4))
    expected = alone(range(4), make=lambda params: torch.optim.Adam(params, lr=0.01))
    same_weights(model, expected, 1e-4)
    with torch.no_grad():
        dist.all_reduce(loss := loss_of(model, batch(9)), dist.ReduceOp.AVG)
        torch.testing.assert_close(loss, loss_of(expected, batch(9, everyone=True)))


def test_ddp_with_zero_evaluates_saves_and_resumes(tmp_path):
    on_group(3, evaluate_save_and_resume, tmp_path / "checkpoint.pt")


class Odd(nn.Module):
    """A sparse gradient, a buffer, and a layer that only one rank uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.rare = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, rank, step):
        values = self.table(torch.tensor([rank, step, 8])) + self.shift
        return (self.rare(values) if rank == 1 else values).square().mean()


def odd_loops():
    rank, size, expected = hvd.rank(), hvd.size(), Odd()
    model = DDP(Odd(), find_unused_parameters=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, expected)]
    with model.join():
        for step in range(2 + rank):
            optimizers[0].zero_grad()
            with model.no_sync():
                model(rank, step + 1).backward()
            model(rank, step).backward()
            optimizers[0].step()
    for step in range(1 + size):
        optimizers[1].zero_grad()
        for peer in range(max(step - 1, 0), size):
            ((expected(peer, step + 1) + expected(peer, step)) / size).backward()
        optimizers[1].step()
    same_weights(model, expected)


def test_accumulation_unused_and_sparse_parameters_and_join():
    on_group(3, odd_loops)


def compiled():
    model = DDP(Net())
    traced = torch.compile(model, backend="aot_eager")
    optimizer = sgd(model.parameters())
    hvd.register_comm_hook(traced, optimizer, hvd.Compression.none)
    train(traced, optimizer, range(3))
    same_weights(model, alone(range(3)))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(values):
        dist.all_reduce(values := 2 * values)
        return values

    assert doubled_sum(torch.tensor([1.0 + hvd.rank()])) == 6


def test_torch_compile_traces_ddp_and_collectives():
    on_group(2, compiled)


def torchs_own_hooks():
    def waiting(_, bucket):
        future = default_hooks.allreduce_hook(None, bucket)
        future.wait()
        return future

    runtime.engine().oversubscribed = True  # so that nothing runs until somebody waits

    def trained(group, hook, state=None, **options):
        model = DDP(Net(), process_group=group, **options)
        model.register_comm_hook(state or group, hook)
        train(model, sgd(model.parameters()), range(4))
        return model

    def low_rank(group, **options):
        state = powerSGD_hook.PowerSGDState(group, 64, 2, min_compression_rate=0)
        return trained(group, powerSGD_hook.powerSGD_hook, state, **options)

    world, gloo, small = dist.new_group(), dist.new_group(backend="gloo"), {"bucket_cap_mb": 0.01}
    same_weights(trained(world, waiting, **small), alone(range(4)))
    halves = [trained(group, default_hooks.fp16_compress_hook, **small) for group in (world, gloo)]
    same_weights(*halves)
    # At full rank it loses little. Its callbacks make collectives while the next bucket starts.
    same_weights(low_rank(world, **small), alone(range(4)), 1e-2)


def test_torchs_own_comm_hooks():
    on_group(2, torchs_own_hooks)


def ddp_mistakes():
    with pytest.raises(RuntimeError, match="DDP expects same model"):
        DDP(nn.Linear(3, 3, bias=hvd.rank() != 1))
    model = DDP(Net())
    loss = loss_of(model, batch(0))
    with pytest.raises(MismatchError, match="ranks 0, 2 sent all_reduce; rank 1 sent barrier"):
        dist.barrier() if hvd.rank() == 1 else loss.backward()


def test_a_rank_that_skips_backward_is_named():
    on_group(3, ddp_mistakes)


def wrapped_optimizers():
    expected, gloo = alone(range(4)), dist.new_group(backend="gloo")
    for view, group, wrap_first in itertools.product((False, True), (None, gloo), (False, True)):
        runtime.engine().oversubscribed = wrap_first
        net = Net()
        optimizer = hvd.DistributedOptimizer(sgd(net.parameters()), groups=3)
        if wrap_first:
            train(net, optimizer, range(1))
        model = DDP(net, process_group=group, gradient_as_bucket_view=view, bucket_cap_mb=0.01)
        train(model, optimizer, range(wrap_first, 4))
        same_weights(model, expected)

    del model
    gc.collect()
    optimizer.zero_grad()
    loss_of(net, batch(4)).backward()
    judge = copy.deepcopy(net)
    judge.zero_grad()
    loss_of(judge, batch(4, everyone=True)).backward()
    for param, other in zip(net.parameters(), judge.parameters(), strict=True):
        torch.testing.assert_close(param.grad, other.grad)  # without DDP, backward() reduces again


def test_a_wrapped_optimizer_under_ddp_stays_right_and_says_so_once(capsys):
    on_group(3, wrapped_optimizers)
    assert capsys.readouterr().out.count("reduced twice") == 8  # once for each optimizer


def sharded(shape, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])

    def start():
        model = Net()
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh)
        return model, sgd(model.parameters())

    model, optimizer = start()
    train(model, optimizer, range(2), clip=0.1)
    checkpoint.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    model, optimizer = start()
    state = dict(enumerate(get_state_dict(model, optimizer)))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    train(model, optimizer, range(2, 4), clip=0.1)

    expected = Net()
    train(expected, sgd(expected.parameters()), range(4), everyone=True, clip=0.1)
    whole = [param.full_tensor() for param in model.parameters()]
    torch.testing.assert_close(whole, list(expected.parameters()))
    with torch.no_grad():
        dist.all_reduce(loss := loss_of(model, batch(9)), dist.ReduceOp.AVG)
        torch.testing.assert_close(loss, loss_of(expected, batch(9, everyone=True)))


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["sharded", "hybrid"])
def test_fsdp2_trains_evaluates_saves_and_resumes(shape, tmp_path):
    on_group(3 if shape == (3,) else 4, sharded, shape, tmp_path)
