"""The PyTorch adapter on GPU tensors. The same code on CPU tensors is the judge."""

import contextlib
import importlib.util
import os
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.gradients.functional import ReducerOptions
from hvdp.gradients.hook import CommHook
from hvdp.torch import device
from hvdp.transport.nccl import NcclTransport
from tests.gpu import ranks, streams
from tests.torch import loops

pytestmark = pytest.mark.xdist_group("gpu")

HOST_TRAFFIC = "bytes to or from the host"


def place():
    """This rank's GPU, without telling hvdp."""
    api = getattr(torch, device.GPU_TYPE)
    return torch.device(device.GPU_TYPE, hvd.local_rank() % api.device_count())


def late(tensor):
    """An equal tensor on the GPU, whose value is still in the making on the current stream."""
    tensor = (-tensor).to(place())
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):
            torch.cuda._sleep(20_000_000)
    return tensor.neg_()


def same(actual, expected, tolerance=0.0):
    actual = [tensor.detach().cpu() for tensor in actual]
    torch.testing.assert_close(actual, list(expected), rtol=tolerance, atol=tolerance)


def every_collective(move):
    rank = hvd.rank()

    def x(*shape):
        return move(torch.arange(1.0 * torch.Size(shape).numel()).view(shape) * 3 + 3 * rank)

    splits = torch.tensor([rank, 2, 1], dtype=torch.int32)
    yield hvd.allreduce(x(4, 3))
    yield hvd.allreduce(x(4, 3).T, op=hvd.Max, prescale_factor=-1)
    yield hvd.allreduce_(x(4, 3)[:, 1], op=hvd.Sum)
    yield hvd.allreduce(x())
    yield hvd.allreduce(x(0, 2))
    yield hvd.allreduce(x(5), compression=hvd.Compression.fp16, op=hvd.Sum)
    yield from hvd.grouped_allreduce([x(2), torch.tensor([3 * rank]), x(3).long(), x(300_000)])
    yield hvd.allgather(x(rank, 2))
    yield hvd.allgather(x(2, 2).T)
    yield hvd.broadcast(x(3, 2), 1)
    yield hvd.broadcast_(x(3, 2).T, 2)
    yield from hvd.alltoall(x(6, 2), splits)
    yield hvd.reducescatter(x(6, 2))
    yield hvd.reducescatter(x(2, 2), op=hvd.Sum, prescale_factor=0.5)
    for collective in (hvd.allreduce, hvd.allgather, hvd.reducescatter):
        leaf = x(3, 2).requires_grad_()
        collective(leaf).mul_(rank + 1).sum().backward()
        yield leaf.grad
    with torch.inference_mode():
        yield hvd.allreduce_(x(3))
        handle = hvd.allreduce_async(x(3))
    yield hvd.synchronize(handle)


@pytest.mark.parametrize("no_nccl", "01", ids=["nccl", "through-the-host"])
def test_collectives_give_what_they_give_on_the_cpu(gpus, no_nccl):
    def run():
        api = getattr(torch, device.GPU_TYPE)
        expected = list(every_collective(lambda tensor: tensor))
        with mock.patch.dict(os.environ, HVDP_NO_NCCL=no_nccl), api.device(place()):
            same(every_collective(late), expected)
            with api.stream(api.Stream(place())):
                same([hvd.allreduce(late(torch.ones(3)), op=hvd.Sum)], [torch.full((3,), 3.0)])
        return ranks.transport_name() == "NCCL"

    assert gpus(3, run) == [no_nccl == "0"] * 3


def take_a_result_at_once():
    same([hvd.allreduce(late(torch.ones(4)), op=hvd.Sum)], [torch.full((4,), 3.0)])


def drop_tensors_that_other_streams_need():
    other, ones = streams.Stream(), torch.ones(4)
    handle = hvd.allgather_async(late(ones))
    with torch.pretend.stream(other):
        gathered = hvd.synchronize(handle)  # the input is dropped here
        doubled = gathered * 2
        del gathered
    streams.default.synchronize()
    side = streams.streams[ranks.torch_gpu().stream]
    side.synchronize()
    while runtime.communicator().transport.children["gpu"]._queued:
        time.sleep(0.005)
    side.synchronize()
    with torch.pretend.stream(other):
        same([doubled], [torch.full((12,), 2.0)])


def leaving_out(safeguard):
    wait, finish = device.TorchDevice.wait, NcclTransport.finish

    def wait_unless(on_side):
        def sometimes(gpu, *arguments):
            if (streams.current_stream().cuda_stream == gpu.stream) != on_side:
                wait(gpu, *arguments)

        return mock.patch.object(device.TorchDevice, "wait", sometimes)

    return {
        "the wait for inputs": wait_unless(on_side=True),
        "the wait for results": wait_unless(on_side=False),
        "keeping inputs": mock.patch.object(NcclTransport, "finish", lambda t, _: finish(t, None)),
        "keeping results": mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
    }[safeguard]


@pytest.mark.parametrize(
    ("safeguard", "scenario"),
    [
        ("the wait for inputs", take_a_result_at_once),
        ("the wait for results", take_a_result_at_once),
        ("keeping inputs", drop_tensors_that_other_streams_need),
        ("keeping results", drop_tensors_that_other_streams_need),
    ],
)
def test_results_are_right_with_each_safeguard_and_wrong_without(pretending, safeguard, scenario):
    def run():
        with mock.patch.object(streams, "PATIENCE_SECONDS", 1000):
            scenario()
            with leaving_out(safeguard), pytest.raises(AssertionError, match="not equal"):
                scenario()
        hvd.barrier()

    pretending(3, run)


class Branching(nn.Module):
    """With a strided weight, a branch that one rank takes, and one that none does."""

    def __init__(self):
        super().__init__()
        self.trunk = loops.mlp()
        self.trunk[2].weight.data = self.trunk[2].weight.data.T.contiguous().T
        self.rare, self.never = (nn.Linear(2, 2).double() for _ in range(2))

    def forward(self, x, rank):
        out = self.trunk(x)
        return self.rare(out.to(self.rare.weight.device)) if rank == 1 else out


def train(world, where, passes=1, offload=False, **options):
    model = Branching().to(where)
    model.rare.to("cpu" if offload else where)
    optimizer = world.wrap(loops.sgd(model), model, backward_passes_per_step=passes, **options)
    total = world.size if options.get("op") == hvd.Sum and not world.distributed else 1

    def loss(step, rank):
        x, y = world.shard(step, rank)
        out = model(x.to(where), rank)
        return (out - y.to(out.device)).square().mean().to(where) * total

    for step in range(3):
        optimizer.zero_grad()
        for number in range(2 if options.get("op") == hvd.Sum else passes):
            world.mean(lambda rank, at=10 * step + number: loss(at, rank)).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=False)
        optimizer.step()
    assert model.never.weight.grad is None
    return [param.detach() for param in model.parameters()]


def with_small_buckets(function):
    def run():
        hvd.shutdown()
        return loops.with_buckets(200, function)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"op": hvd.Sum},
        {"passes": 2, "gradient_predivide_factor": 4.0},
        {"offload": True},
        {"shard_optimizer": True},
        {"compression": hvd.Compression.fp16},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_training_equals_one_process(gpus, options):
    expected = train(loops.World(3), "cpu", **options)
    tolerance = 1e-3 if "compression" in options else 1e-10

    def run():
        same(train(loops.World(3, hvd.rank()), place(), **options), expected, tolerance)

    gpus(3, with_small_buckets(run))


class Halves:
    @staticmethod
    def compress(tensor):
        return tensor / 2, None

    @staticmethod
    def decompress(tensor, _):
        return tensor * 2


@pytest.mark.parametrize("kind", ["pair", "int8", "onebit", "topk", "powersgd"])
def test_compressors_give_what_they_give_on_the_cpu(gpus, kind):
    def run():
        def trained(where):
            torch.manual_seed(0)
            model = nn.Linear(200, 200).to(where)
            stateless = {"pair": Halves, "int8": hvd.Compression.int8()}
            made = stateless.get(kind) or getattr(hvd.Compression, kind)(warmup_steps=1)
            optimizer = hvd.DistributedOptimizer(loops.sgd(model), compression=made)
            for step in range(3):
                optimizer.zero_grad()
                x = loops.World(3).shard(step, hvd.rank(), 200)[0].float()
                model(x.to(where)).square().mean().backward()
                optimizer.step()
            return [param.detach() for param in model.parameters()]

        same(trained(place()), trained("cpu"), 1e-4)

    gpus(3, run)


def test_a_step_copies_nothing_to_the_host_and_waits_for_nothing(pretending):
    def run():
        model = loops.mlp().to(place())
        optimizer = hvd.DistributedOptimizer(loops.sgd(model), compression=hvd.Compression.bf16)
        x = loops.World(3).shard(0, hvd.rank())[0].to(place())

        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        # The check of the replicas reads the weights in the second step, and later by the clock.
        with mock.patch("hvdp.gradients.replicas.monotonic", return_value=0.0):
            streams.counts.clear()
            with streams.paused():
                step()
            first = streams.counts[HOST_TRAFFIC]
            step()
            streams.counts.clear()
            with streams.paused():
                step(), step()
        traffic, launches = streams.counts[HOST_TRAFFIC], streams.counts["ncclAllReduce"]
        return first + traffic, launches > 2, model[0].weight.detach().cpu().tolist()

    results = pretending(3, with_small_buckets(run))
    assert results[0][:2] == (0, True)
    assert results == results[:1] * 3


@pytest.mark.parametrize("device_given", [True, False])
def test_ranks_that_joined_do_not_count_and_catch_up(gpus, device_given):
    def loop(world, where):
        model = loops.mlp().to(where)
        optimizer = world.wrap(loops.sgd(model), model)

        def loss(step, rank):
            x, y = (part.to(where) for part in world.shard(step, rank))
            return (model(x) - y).square().mean() if step < rank else None

        for step in range(world.ranks[-1]):
            optimizer.zero_grad()
            # One process has the mean over all three ranks, of which some have no batch.
            factor = 3 / (2 - step) if len(world.ranks) > 1 else 1
            (world.mean(lambda rank, step=step: loss(step, rank)) * factor).backward()
            optimizer.step()
        return model

    expected = [param.detach() for param in loop(loops.World(3), "cpu").parameters()]

    def run():
        model = loop(loops.World(3, hvd.rank()), place())
        connected = "gpu" in runtime.communicator().transport.children
        hvd.join(place().index if device_given else -1)
        same(model.parameters(), expected, 1e-10)
        return connected

    assert gpus(3, with_small_buckets(run)) == [False, device_given, device_given]


def test_optimizer_state_is_broadcast_to_where_it_belongs(gpus):
    def run():
        model = loops.mlp(hvd.rank()).to(place())
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        if hvd.rank() == 0:
            model(torch.ones(1, 6, dtype=torch.float64, device=place())).sum().backward()
            optimizer.step()
        hvd.broadcast_optimizer_state(optimizer, 0)
        state = optimizer.state[model[0].weight]
        return {name: (value.is_cpu, value.cpu().tolist()) for name, value in state.items()}

    results = gpus(3, run)
    assert results[0]["step"] == (True, 1) and not results[0]["exp_avg"][0]
    assert results == results[:1] * 3


def test_a_model_on_the_cpu_does_not_match_one_on_a_gpu(pretending):
    def run():
        where = place() if hvd.rank() else "cpu"
        model = nn.Linear(2, 1, bias=False).to(where)
        optimizer = hvd.DistributedOptimizer(loops.sgd(model), model.named_parameters())
        with pytest.raises(RuntimeError, match=r"device of 'weight'.*rank 0 sent cpu"):
            optimizer.step()

    pretending(3, run)


def test_keras_gradients_on_torch_stay_on_the_gpu(pretending):
    def run():
        # Keras is slow to import and cannot use this device; only two of its calls are needed.
        operations = SimpleNamespace(convert_to_tensor=lambda value: value)
        chosen = SimpleNamespace(keras=None, is_keras_3=None)
        package = importlib.util.module_from_spec(importlib.util.find_spec("hvdp.keras"))
        modules = {"hvdp.keras": package, "hvdp.keras.backend": chosen}
        unchecked = type("Replica", (), {"of": classmethod(lambda *_: mock.Mock())})
        modules["hvdp.keras.replica"] = SimpleNamespace(VariableReplica=unchecked)
        with mock.patch.dict("sys.modules", modules, keras=SimpleNamespace(ops=operations)):
            backend = importlib.import_module("hvdp.keras.backends.torch")
        value = torch.zeros(2, 3, device=place())
        variables = [SimpleNamespace(value=value, shape=(2, 3), name="w", assign=None)]
        for passes in (1, 2):
            how = ReducerOptions(f"keras{passes}", CommHook, passes=passes)
            for _ in range(passes):
                gradient = late(torch.full((3, 2), 3.0 * hvd.rank())).T
                results, _ = backend.reduce_gradients(how, [gradient], variables)
            assert results[0].device == place()
            same(results, [torch.full((2, 3), 3.0 * passes)])
        return ranks.transport_name()

    assert pretending(3, run) == ["NCCL"] * 3


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
def test_a_pass_that_raises_on_one_rank_is_taken_back(gpus, op):
    def run_out_of_memory(model, x):
        def hook(_):
            time.sleep(0.2)
            raise MemoryError

        hidden = model[0](x).detach().requires_grad_() * 1
        hidden.register_hook(hook)
        with contextlib.suppress(MemoryError):
            model[1:](hidden).sum().backward()

    def loop(world, where):
        model = loops.mlp().to(where)
        optimizer = world.wrap(loops.sgd(model), model, op=op)
        share = 1 / 3 if op == hvd.Sum and world.distributed else 1
        for step in range(3):
            x, y = (part.to(where) for part in world.batch(step))
            optimizer.zero_grad()
            if world.ranks == [1]:
                run_out_of_memory(model, x)
                model.zero_grad(set_to_none=step == 1)
            ((model(x) - y).square().mean() * share).backward()
            optimizer.step()
        return [param.detach() for param in model.parameters()]

    expected = loop(loops.World(3), "cpu")

    def run():
        same(loop(loops.World(3, hvd.rank()), place()), expected, 1e-10)

    gpus(3, with_small_buckets(run))


def test_prepare_chooses_the_gpu_and_weights_uneven_parts_there(gpus):
    def train(prepare, where):
        torch.manual_seed(0)
        model = nn.Linear(3, 1).double().to(where)
        loader = torch.utils.data.DataLoader(torch.randn(9, 3).double(), 7, shuffle=True)
        model, optimizer, loader = prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        for x in loader:
            optimizer.zero_grad()
            model(x.to(model.weight.device)).square().mean().backward()
            optimizer.step()
        return [param.detach() for param in model.parameters()]

    def run():
        api = getattr(torch, device.GPU_TYPE)
        choose = mock.Mock(wraps=getattr(api, "set_device", None))
        with mock.patch.object(api, "set_device", choose, create=True):
            weights = train(hvd.prepare, torch.device(device.GPU_TYPE, 0))
        choose.assert_any_call(place())
        assert weights[0].device == place()
        same(weights, train(lambda *objects: objects, "cpu"), 1e-10)

    gpus(3, run)
