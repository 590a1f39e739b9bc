"""What a step on a GPU launches, waits for and holds on to, and gradients that share memory."""

import _thread
import contextlib
import dataclasses
import functools
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hvdp.torch as hvd
from hvdp.core import runtime
from hvdp.core.settings import Settings
from hvdp.errors import MismatchError
from hvdp.gradients.round import Round
from hvdp.torch.device import TorchDevice
from hvdp.torch.grads import autograd
from hvdp.torch.grads.exchange import Exchange
from hvdp.torch.grads.state import GradientState
from tests.gpu import all_loops, streams
from tests.gpu.test_torch import HOST_TRAFFIC, place, same
from tests.torch import loops

pytestmark = pytest.mark.xdist_group("gpu")

LARGE = 1 << 18  # 1 MiB, from which NCCL's transport reduces an array where it lies


def zeros(*sizes):
    return [nn.Parameter(torch.zeros(size, device=place())) for size in sizes]


def backward(params):
    """Gradients of rank + 1, as new tensors."""
    torch.autograd.backward(params, [torch.full_like(p, hvd.rank() + 1.0) for p in params])


@pytest.mark.parametrize("bucket_bytes", [1, 4 << 20], ids=["two-buckets", "one-bucket"])
def test_gradients_that_share_memory_are_divided_once(gpus, bucket_bytes):
    def run():
        all_loops.use_buckets(bucket_bytes)
        params = zeros(LARGE, LARGE)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0))

        def run_pass(pair, is_shared):
            first, second = (param.view(1, -1) for param in pair)
            total = first + (second if is_shared else 4 * second)
            (total * torch.full_like(total, hvd.rank() + 1)).sum().backward()

        run_pass(plain := zeros(LARGE, LARGE), True)
        assert plain[0].grad.data_ptr() == plain[1].grad.data_ptr()
        for is_shared in (True, hvd.rank() == 1):
            optimizer.zero_grad()
            run_pass(params, is_shared)
            optimizer.step()
        return [param.detach().cpu().unique().tolist() for param in params]

    assert gpus(3, run) == [[[-2.0 - 2], [-2.0 - (4 + 2 + 12) / 3]]] * 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": hvd.Compression.fp16},
        {"shard_optimizer": True},
        {"shard_gradients": True},
        {"shard_gradients": True, "compression": hvd.Compression.bf16},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_a_steady_step_launches_as_much_for_any_number_of_tensors(pretending, options):
    def launches(tensors):
        gc.collect()  # an earlier model is read once as it goes, for the check of the replicas
        params = zeros(*[LARGE, 5, 7] * tensors)
        with mock.patch.object(torch.optim.SGD, "step", lambda _: None):
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params), **options)
            for pause in (contextlib.nullcontext, contextlib.nullcontext, streams.paused):
                for param in params:
                    param.grad = None
                # Autograd adopts a gradient that nothing else holds, and so launches nothing.
                loss = NewGradients.apply(*params)
                ones = torch.ones_like(loss)
                streams.default.synchronize()
                streams.counts.clear()
                with (
                    pause(),
                    mock.patch.object(TorchDevice, "empty", counted_empty),
                    mock.patch("hvdp.gradients.replicas.monotonic", int),
                ):
                    loss.backward(ones)
                    optimizer.step()
        wanted = ("kernels", "ncclGroupEnd", "ncclAllReduce", HOST_TRAFFIC)
        return {name: streams.counts[name] for name in (*wanted, "buffers")}

    def run():
        return launches(1), launches(3)

    for few, many in pretending(3, run):
        assert few == many and many["kernels"] <= 10 and not many[HOST_TRAFFIC]
        is_sharded = any(name.startswith("shard") for name in options)
        assert many["ncclGroupEnd"] == 1 + is_sharded
        assert many["ncclAllReduce"] == ("shard_gradients" not in options)
        assert many["buffers"] == (len(options) == 2)  # a 16-bit share, before it is widened


class NewGradients(torch.autograd.Function):
    @staticmethod
    def forward(context, *params):
        context.shapes = [param.shape for param in params]
        return torch.zeros((), device=params[0].device)

    @staticmethod
    def backward(context, upstream):
        return tuple(upstream.new_empty(shape) for shape in context.shapes)


def counted_empty(gpu, *arguments, empty=TorchDevice.empty):
    streams.counts["buffers"] += 1
    return empty(gpu, *arguments)


def test_zero_grad_frees_gradients_while_the_gpu_is_behind(pretending):
    def run():
        all_loops.use_buckets(1)
        params = zeros(3, LARGE)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0))
        with streams.paused():
            backward(params)
            held = [weakref.ref(param.grad.untyped_storage()) for param in params]
            optimizer.step()
            optimizer.zero_grad()
            assert [each() for each in held] == [None, None]
        same(params, [torch.full((size,), -2.0) for size in (3, LARGE)])

    pretending(3, run)


def test_buckets_on_a_gpu_are_large_wherever_the_ranks_are(pretending):
    def sizes(**variables):
        with mock.patch.dict("os.environ", variables):
            settings = Settings.from_environment()
        engine = runtime.engine()
        engine.settings = dataclasses.replace(settings, local_bucket_bytes=0)  # as between hosts
        models = nn.Linear(2, 2), nn.Linear(2, 2).to(place())
        optimizers = [hvd.DistributedOptimizer(loops.sgd(model)) for model in models]
        for optimizer in optimizers:
            optimizer.synchronize()
        return tuple(optimizer._hvdp.sync.reducer.plan.bucket_bytes for optimizer in optimizers)

    def run():
        return sizes(), sizes(HOROVOD_ELASTIC="1"), sizes(HOROVOD_FUSION_THRESHOLD="1000")

    usual = (4 << 20, 25 << 20)
    assert pretending(3, run) == [(usual, usual, (1000, 1000))] * 3


@pytest.mark.parametrize("kind", ["int8", "onebit", "topk", "powersgd"])
def test_a_codec_reads_nothing_from_the_gpu_before_the_step(pretending, kind):
    def run():
        all_loops.use_buckets(1)
        params = zeros((70, 70), 3, (80, 80))
        compression = getattr(hvd.Compression, kind)(
            **{"warmup_steps": 0} if kind != "int8" else {}
        )
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0), compression=compression)
        history = []
        for step in range(3):
            optimizer.zero_grad()
            streams.counts.clear()
            factor = torch.inf if (step, hvd.rank()) == (1, 2) else 1.0
            torch.autograd.backward(params, [torch.full_like(p, factor) for p in params])
            traffic = streams.counts[HOST_TRAFFIC]
            history.append(all(param.grad.cpu().isfinite().all() for param in params))
            if history[-1]:
                optimizer.step()
        return traffic, history

    assert pretending(3, run) == [(0, [True, False, True])] * 3


def test_a_collective_inside_a_graph_capture_is_refused_and_the_job_goes_on(pretending):
    def run():
        params, ones = zeros(2), torch.ones(2, device=place())
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0))
        with optimizer.no_sync():
            backward(params)
        with streams.capturing():
            for call in (optimizer.step, lambda: hvd.allreduce(ones)) if hvd.rank() == 1 else ():
                with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
                    call()
        optimizer.step()
        same([hvd.allreduce(ones), *params], [torch.ones(2), torch.full((2,), -2.0)])

    pretending(3, run)


def test_wide_unsigned_tensors_travel_together(gpus):
    def run():
        for dtype in (torch.uint16, torch.uint32, torch.uint64):
            tensors = [torch.full((size,), 7, dtype=dtype).to(place()) for size in (2, 3)]
            expected = [torch.full((size,), 21, dtype=dtype) for size in (2, 3)]
            same(hvd.grouped_allreduce(tensors, op=hvd.Sum), expected)

    gpus(3, run)


def test_sync_batch_norm_reads_its_count_only_on_a_rank_with_too_few_values(gpus):
    def train(world):
        norm = (hvd.SyncBatchNorm if world.distributed else nn.BatchNorm1d)(6)
        norm = norm.double().to(world.device)
        x = torch.cat([world.shard(0, rank)[0][: rank + 1] for rank in world.ranks])
        streams.counts.clear()
        norm(x)
        assert not streams.counts[HOST_TRAFFIC] or world.ranks == [0]
        if world.distributed:
            with pytest.raises(ValueError, match="2 or more values"):
                norm(x[: world.ranks == [1]])
        return norm.running_mean, norm.running_var

    all_loops.check(gpus, 3, train)


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_a_nested_pass_on_one_rank_adds_to_a_gradient_that_has_left(gpus, compression):
    def train(world):
        model = loops.mlp().to(world.device)
        made = getattr(hvd.Compression, compression)
        optimizer = world.wrap(loops.sgd(model), model, compression=made)

        def loss(step, rank):
            x, y = world.shard(step, rank)
            x = model[0](x)
            for _ in range(2):
                is_nested = rank == 1 and step > 1
                x = checkpoint(model[1:3], x, use_reentrant=True) if is_nested else model[1:3](x)
            return (model[3:](x) - y).square().mean()

        for step in range(3):
            optimizer.zero_grad()
            world.mean(functools.partial(loss, step)).backward()
            optimizer.step()
        return model

    all_loops.check(gpus, 3, train, 1e-10 if compression == "none" else 1e-3)


def test_buckets_leave_during_the_backward_pass(pretending):
    def run():
        all_loops.use_buckets(600)
        model, started = loops.mlp().to(place()), []
        optimizer = hvd.DistributedOptimizer(loops.sgd(model))
        released, release = [], Round.release

        def noted(opened, number, **named):
            released.append(sorted(opened.plan.buckets[number][0].indices))
            release(opened, number, **named)

        model(torch.ones(1, 6, dtype=torch.float64, device=place())).sum().backward()
        optimizer.step()
        hidden = model[0](torch.ones(1, 6, dtype=torch.float64, device=place()))
        hidden.register_hook(lambda _: started.extend(released))
        with mock.patch.object(Round, "release", noted):
            model[1:](hidden).sum().backward()
        return started, released

    assert pretending(3, run) == [([[3, 4, 5]], [[3, 4, 5], [1, 2], [0]])] * 3


def test_clearing_is_noticed_although_the_failed_pass_is_let_go_of_later(gpus):
    def run():
        model, held = loops.mlp().to(place()), []
        optimizer = hvd.DistributedOptimizer(loops.sgd(model), op=hvd.Sum)
        x = torch.ones(1, 6, dtype=torch.float64, device=place())

        def fail(_):
            held.extend(autograd._calls.values())  # as autograd's thread does for a moment
            raise MemoryError

        model(x).sum().backward()
        hidden = model[0](x)
        if hvd.rank() == 1:
            hidden.register_hook(fail)
        with pytest.raises(hvd.StepAbortedError, match="rank 1"):
            try:
                model[1:](hidden).sum().backward()
            except MemoryError:
                model.zero_grad(set_to_none=False)
                held.clear()
            optimizer.step()

    gpus(3, run)


def test_a_step_waits_for_the_thread_that_abandons_a_failed_pass(pretending):
    def run():
        all_loops.use_buckets(1)
        model, held, began = loops.mlp().to(place()), [], threading.Event()
        optimizer = hvd.DistributedOptimizer(loops.sgd(model))
        overlaps, collecting, abandon, look = [], threading.Event(), Round.abandon, Exchange.look
        x = torch.ones(1, 6, dtype=torch.float64, device=place())
        model(x).sum().backward()
        optimizer.step()

        def fail(_):
            held.extend(autograd._calls.values())
            raise MemoryError

        def slowly(opened):
            began.set()
            overlaps.append(collecting.wait(0.2))
            abandon(opened)

        def looking(*arguments, **named):
            collecting.set()
            return look(*arguments, **named)

        hidden = model[0](x)
        hidden.register_hook(fail)
        with pytest.raises(MemoryError):
            model[1:](hidden).sum().backward()
        with (
            mock.patch.object(Round, "abandon", slowly),
            mock.patch.object(Exchange, "look", looking),
        ):
            threading.Thread(target=held.clear).start()
            assert began.wait(60)
            optimizer.step()
        return overlaps

    assert pretending(3, run) == [[False]] * 3


def test_autograds_thread_leaves_the_gradients_of_a_failed_pass_to_the_script(pretending):
    def train(world):
        model, held, readers = loops.mlp().to(world.device), [], set()
        optimizer = world.wrap(loops.sgd(model), model, backward_passes_per_step=2)
        grads = GradientState.grads

        def fail(_):
            held.extend(autograd._calls.values())
            raise MemoryError

        def noted(state):
            readers.add(threading.get_ident())
            return grads(state)

        def let_go(done):
            held.clear()
            done.set()

        for step in range(3):
            optimizer.zero_grad()
            if world.ranks == [1]:
                world.loss(model, step).backward()
                hidden = model[0](world.shard(step, 1)[0])
                hidden.register_hook(fail)
                with pytest.raises(MemoryError):
                    model[1:](hidden).sum().backward()
                with mock.patch.object(GradientState, "grads", noted):
                    _thread.start_new_thread(let_go, (done := threading.Event(),))
                    assert done.wait(60) and not readers
                model.zero_grad(set_to_none=bool(step))
            world.loss(model, step).backward()
            world.loss(model, step + 5).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    all_loops.check(pretending, 3, train)


def test_a_ranks_own_values_in_the_last_steps_sum_are_refused(gpus):
    def run():
        params = zeros(2)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0), op=hvd.Sum)
        backward(params)
        optimizer.step()
        optimizer.step()
        same(params, [torch.full((2,), -12.0)])
        params[0].grad.data.fill_(hvd.rank() + 1)
        with pytest.raises(MismatchError, match=r"call optimizer.zero_grad\(\) before setting"):
            optimizer.step()

    gpus(3, run)
