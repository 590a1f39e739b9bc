"""No job that has trained on differing replicas ends well, and no other is blamed."""

import contextlib
import copy
import gc
import io
import os
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from hvdp.gradients import replicas
from tests.harness import horovodrun, on_ranks, run_command
from tests.torch.loops import World, check, mlp, sgd

pytestmark = pytest.mark.xdist_group("torch")


def started(model=None, steps=3, **options):
    world, model = World(hvd.size(), hvd.rank()), model or mlp()
    optimizer = world.wrap(sgd(model), model, **options)
    hvd.broadcast_parameters(model.state_dict(), 0)

    def train(count=1):
        for step in range(count):
            model.zero_grad()
            world.loss(model, step).backward()
            optimizer.step()

    train(steps)
    return model, optimizer, train


def with_extras():
    model = mlp()
    model[0].weight.requires_grad_(False)
    model.register_buffer("table", torch.ones(5))
    return model


def hidden(tensor):
    """A change that neither a version nor the ends of the tensor show."""
    tensor.data.view(-1)[tensor.numel() // 2] += 1e-15 * 2**20


DEEDS = {
    "'lr' of group 0": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.3),
    "'2.weight'": lambda model, _: model[2].weight.detach()[3, 3].neg_(),
    "'2.bias'": lambda model, _: model[2].bias.data.div_(2),
    "'0.weight'": lambda model, _: model[0].weight.neg_(),
    "'table'": lambda model, _: model.table[2].zero_(),
}


@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True}], ids=["plain", "sharded"])
@pytest.mark.parametrize("what", DEEDS)
def test_a_change_on_one_rank_fails_the_next_step(what, options):
    def run():
        model, optimizer, train = started(with_extras(), **options)
        if hvd.rank() == 1:
            DEEDS[what](model, optimizer)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(hvd.HorovodInternalError) as caught:
            train()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        return str(caught.value)

    for text in on_ranks(3, run):
        assert what in text and "rank 1" in text and "Broadcast the weights" not in text


def test_a_change_that_nothing_shows_is_found_in_its_turn():
    def run():
        model, _, train = started()
        if hvd.rank() == 2:
            hidden(model[2].weight)
        later = replicas.monotonic() + 3600
        with (
            mock.patch.object(replicas, "monotonic", lambda: later),
            pytest.raises(hvd.HorovodInternalError, match=r"'2.weight' differs .* and rank 2"),
        ):
            train()

    on_ranks(3, run)


def test_a_forward_pass_that_changes_weights_is_named():
    def run():
        torch.manual_seed(0)
        model = nn.Embedding(9, 4, padding_idx=0, max_norm=0.5)
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
        with pytest.raises(hvd.HorovodInternalError, match=r"'weight' differs.*max_norm"):
            for _ in range(2):
                model(torch.tensor([3 + hvd.rank()])).sum().backward()
                optimizer.step()

    on_ranks(3, run)


@pytest.mark.parametrize("then", ["nothing", "dropped", "rank 0 loads", "rank 0 copies to data"])
def test_replicas_that_part_in_the_last_step_fail_a_rank_as_it_leaves(then):
    def run():
        hvd.init()
        model, optimizer, train = started()
        if hvd.rank() == 2:
            hidden(optimizer.state[model[2].weight]["momentum_buffer"])
        with mock.patch.object(replicas, "monotonic", lambda: 0):
            train()
        if then == "dropped":
            del model, optimizer, train
            gc.collect()
        elif then == "rank 0 loads" and hvd.rank() == 0:
            model.load_state_dict(mlp(1).state_dict())
        elif hvd.rank() == 0 and then != "nothing":
            model[4].bias.data.copy_(mlp(1)[4].bias)
        try:
            hvd.shutdown()
        except hvd.HorovodInternalError as error:
            return str(error)

    errors = list(filter(None, on_ranks(3, run, init=False)))
    assert errors and all("'2.weight' differs" in text and "rank 2" in text for text in errors)


def test_what_one_rank_does_after_the_last_step_is_no_fault():
    def run():
        hvd.init()
        first, *_ = started()
        second, *_ = started(mlp(1))
        if hvd.rank() == 0:
            first.load_state_dict(mlp(2).state_dict())
            for param in second.parameters():
                param.data.copy_(param.data / 2)
        third, *_ = started(mlp(3))  # as in the next fold of a cross-validation
        hvd.check_replicas(third)
        hvd.shutdown()

    on_ranks(3, run, init=False)


LAST_STEP = """
import torch, hvdp.torch as hvd
hvd.init()
weight = torch.nn.Parameter(torch.zeros(9))
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.1), [("w", weight)])
weight.data[4] = hvd.rank()
weight.sum().backward()
optimizer.step()
"""


def test_the_job_fails_although_the_script_has_ended():
    job = run_command(horovodrun("-np", "2", sys.executable, "-c", LAST_STEP))
    assert job.returncode == 1 and "'w' differs between rank" in job.stderr


@pytest.mark.parametrize("broadcast", ["never", "after the first step", "resumed"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_ranks_that_never_agreed(broadcast, is_sharded):
    def run():
        world, model = World(3, hvd.rank()), mlp(hvd.rank())
        optimizer = world.wrap(sgd(model), model, shard_optimizer=is_sharded)
        if broadcast == "resumed" and hvd.rank() == 0:
            optimizer.state[model[0].bias]["momentum_buffer"] = torch.ones(8).double()
        for step in range(3):
            optimizer.zero_grad()
            world.loss(model, step).backward()
            try:
                optimizer.step()
            except hvd.HorovodInternalError as error:
                return step, str(error)
            if step == 0 and broadcast != "never":
                hvd.broadcast_parameters(model, 0)
                hvd.broadcast_optimizer_state(optimizer, 0)
        return None, ""

    when, words = {
        "never": (1, "broadcast_parameters"),
        "after the first step": (None, ""),
        "resumed": (0, "before the first step"),
    }[broadcast]
    assert all(step == when and words in text for step, text in on_ranks(3, run))


@pytest.mark.parametrize("where", ["in the model", "in another model"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_weights_that_no_wrapped_optimizer_trains(where, is_declared):
    def run():
        world, body, head = World(3, hvd.rank()), mlp(out=6), mlp(1)
        model = nn.Sequential(body, head)
        for shown in [model] if where == "in the model" else [body, head]:
            hvd.broadcast_parameters(shown.state_dict(), 0)
        if is_declared:
            hvd.keep_local(head)
        optimizers = [hvd.DistributedOptimizer(sgd(body)), sgd(head)]
        raises = pytest.raises(hvd.HorovodInternalError, match=r"0\.weight.*wrapped optimizer")
        with contextlib.nullcontext() if is_declared else raises:
            for step in range(3):
                model.zero_grad()
                world.loss(model, step).backward()
                for optimizer in optimizers:
                    optimizer.step()

    on_ranks(3, run)


def test_divergence_may_be_allowed():
    def run():
        with (
            mock.patch.dict(os.environ, HVDP_ALLOW_DIVERGENCE="1"),
            contextlib.redirect_stderr(io.StringIO()) as said,
        ):
            model, optimizer, train = started()
            with optimizer.no_sync(), optimizer.skip_synchronize():
                train(5)
            hvd.shutdown()
        return said.getvalue().count("have diverged"), model[0].bias.sum().item()

    counts, sums = zip(*on_ranks(3, run), strict=True)
    assert counts == (1, 0, 0) and len(set(sums)) == 3


def test_a_rank_may_climb_on_its_own_gradient_if_it_comes_back():
    def run():
        world, (model, optimizer, _) = World(3, hvd.rank()), started()
        params = [param.data for param in model.parameters()]
        for step in range(4):
            before = [param.clone() for param in params]
            optimizer.zero_grad()
            with optimizer.no_sync():
                world.loss(model, step).backward()
            torch._foreach_add_(params, [param.grad for param in model.parameters()])
            optimizer.zero_grad()
            world.loss(model, step).backward()
            torch._foreach_copy_(params, before)
            optimizer.step()
        hvd.check_replicas(model)

    on_ranks(3, run)


@pytest.mark.parametrize("shown_by", ["named_parameters", "broadcast"])
def test_all_ranks_have_the_first_ones_running_statistics(shown_by):
    def run():
        torch.manual_seed(0)
        world, norms = World(3, hvd.rank()), [nn.BatchNorm1d(6).double() for _ in range(3)]
        model = nn.Sequential(norms[0], norms[1], mlp())
        hvd.keep_local(norms[1])
        optimizer = world.wrap(sgd(model), model if shown_by == "named_parameters" else None)
        if shown_by == "broadcast":
            hvd.broadcast_parameters(model.state_dict(), 0)
        for step in range(3):
            world.loss(model, step).backward()
            optimizer.step()
            norms[2](world.shard(step, 0)[0])
        assert norms[0].running_var.equal(norms[2].running_var)
        return norms[1].running_mean.sum().item()

    assert len(set(on_ranks(3, run))) == 3


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
@pytest.mark.parametrize("size", [2, 4])
def test_steps_keep_their_size_after_ranks_have_joined_and_all_end_alike(size, compression):
    def loop(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model, compression=compression)
        for epoch in range(2):
            batches = {rank: (rank + 1) % size * 2 + epoch for rank in world.ranks}
            for step in range(max(batches.values())):
                shards = [world.shard(step, rank) for rank in batches if step < batches[rank]]
                x, y = map(torch.cat, zip(*shards, strict=True))
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
            if world.distributed:
                assert hvd.join() == size - 2
        return model, world.average(torch.ones(1))

    check(loop, size, tolerance=1e-10 if compression is hvd.Compression.none else 3e-3)
