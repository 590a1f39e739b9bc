"""A loop that is right in one process gives the same weights on N ranks."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

import hvdp.torch as hvd
from tests.torch.catalogue import LOOPS, STEPS, a_head_for_each_rank_and_one_for_nobody, gan, start
from tests.torch.loops import check, mlp, replicas, sgd

pytestmark = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
@pytest.mark.parametrize(("size", "bucket_bytes"), [(2, 200), (3, 1 << 20)])
def test_loop_matches_one_process(function, op, size, bucket_bytes):
    check(lambda world: function(world, op), size, bucket_bytes=bucket_bytes)


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_loop_matches_one_process_with_several_buckets_on_the_network_at_once(function):
    hosts = ("-H", "localhost:2,127.0.0.1:1")
    check(lambda world: function(world, hvd.Average), 3, bucket_bytes=200, flags=hosts)


def test_gradients_on_one_memory_are_reduced_side_by_side():
    def train(world):
        params = [nn.Parameter(torch.zeros(1 << 15).double()) for _ in range(2)]
        optimizer = world.wrap(torch.optim.SGD(params, 1.0))
        for step in range(3):
            optimizer.zero_grad()
            total = params[0].view(1, -1) + params[1].view(1, -1)
            (total * torch.full_like(total, world.batch(step)[0].mean())).sum().backward()
            optimizer.step()
        return params

    check(train, 3, flags=("-H", "localhost:2,127.0.0.1:1"))
    check(train, 3, bucket_bytes=1 << 20)


@pytest.mark.parametrize("flags", [(), ("--mpi",)], ids=["shm", "mpi"])
def test_four_ranks_match_and_runs_repeat_bit_for_bit(flags):
    def train(world):
        return a_head_for_each_rank_and_one_for_nobody(world, hvd.Average), gan(world, hvd.Sum)

    check(train, 4, flags=flags)
    first, second = (replicas(train, 4, flags=flags) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"groups": 4}, {"groups": 100}, {"gradient_predivide_factor": 8.0, "groups": 2}],
    ids=str,
)
def test_options_change_no_value(options):
    def train(world):
        model, optimizer, _ = start(world, hvd.Average, **options)
        for step in STEPS:
            optimizer.zero_grad()
            world.loss(model, step).backward()
            optimizer.step()
        return model

    check(train)


@pytest.mark.parametrize("recipe", [False, True])
@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
def test_an_overflow_on_one_rank_makes_all_skip(recipe, compression):
    def train(world):
        model, optimizer, _ = start(world, hvd.Average, mlp().float(), compression=compression)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
        scales = []
        for step in range(6):
            optimizer.zero_grad()
            x, y = (tensor.float() for tensor in world.batch(step))
            loss = (model(x) - y).square().mean()
            scaler.scale(loss * (torch.inf if step == 2 and 1 in world.ranks else 1)).backward()
            if recipe:
                optimizer.synchronize()
                scaler.unscale_(optimizer)
            with optimizer.skip_synchronize() if recipe else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales[2] == scales[1] / 2
        return model, scales

    check(train, tolerance=1e-6 if compression is hvd.Compression.none else 1e-3)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=10),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


@pytest.mark.parametrize("before", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_made_before_or_after_wrapping(kind, before):
    def train(world):
        model, rates = mlp(), []
        optimizer = sgd(model)
        scheduler = SCHEDULERS[kind](optimizer) if before else None
        optimizer = world.wrap(optimizer, model, backward_passes_per_step=2)
        scheduler = scheduler or SCHEDULERS[kind](optimizer)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(8):
                optimizer.zero_grad()
                loss = world.loss(model, step)
                loss.backward()
                optimizer.step()  # a short window, so only the wrapper's step() reduces
                scheduler.step(*[world.average(loss)] * (kind == "plateau"))
                rates.append(optimizer.param_groups[0]["lr"])
                if step == 3:
                    optimizer.load_state_dict(optimizer.state_dict())
                    scheduler.load_state_dict(scheduler.state_dict())
        return model, rates

    check(train)


def test_a_compiled_model_with_collectives_inside():
    def train(world):
        model, optimizer, _ = start(world, hvd.Average)

        @torch.compile(backend="aot_eager")
        def forward(x, y):
            loss = (model(x) - y).square().mean()
            return loss, world.average(loss)

        losses = []
        for step in STEPS:
            optimizer.zero_grad()
            loss, average = forward(*world.batch(step))
            loss.backward()
            optimizer.step()
            losses.append(average)
        return model, losses

    check(train)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_parameter_replaced_by_an_equal_one_inside_its_group(rows):
    def train(world):
        optimizer = world.wrap(torch.optim.SGD([nn.Parameter(torch.ones(rows).double())], 0.1))
        params = optimizer.param_groups[0]["params"]
        for step in STEPS:
            params[0] = nn.Parameter(params[0].detach().clone())
            optimizer.zero_grad()
            (world.batch(step)[0][:, :rows] @ params[0]).square().mean().backward()
            clip_grad_norm_(params, 0.05)
            optimizer.step()
        return params

    check(train)
