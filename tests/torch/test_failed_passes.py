"""One rank's backward pass raises, as when it runs out of memory, and the loop goes on."""

import time

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.torch.loops import World, check, mlp, overlap, replicas, sgd, with_buckets

pytestmark = pytest.mark.xdist_group("torch")

CULPRIT = 1
both_ways = pytest.mark.parametrize("overlapped", [True, False], ids=["overlapped", "deferred"])
every_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


def wrap(world, model, overlapped=True, **options):
    if world.distributed:
        overlap(overlapped)
    return world.wrap(sgd(model), model, **options)


def fail(model, world, pause=0.05, reentrant=False):
    """A pass that leaves infinite gradients in the last layers, and lets their buckets run."""

    def out_of_memory(_):
        time.sleep(pause)
        raise MemoryError

    hidden = model[0](world.shard(99, CULPRIT)[0].to(model[0].weight))
    hidden.register_hook(out_of_memory)
    out = checkpoint(model[1:], hidden, use_reentrant=True) if reentrant else model[1:](hidden)
    with pytest.raises(MemoryError):
        (out.sum() * torch.inf).backward()


def loss_without(world, model, step, absent):
    def loss_of(rank):
        x, y = world.shard(step, rank)
        return None if rank == absent else (model(x) - y).square().mean()

    return world.mean(loss_of)


@both_ways
@every_op
@pytest.mark.parametrize("then", ["retry", "skip"])
@pytest.mark.parametrize("size", [2, 3])
def test_what_the_rank_threw_away_reaches_no_weight(size, then, op, overlapped):
    def loop(world):
        model = mlp()
        optimizer = wrap(world, model, overlapped, op=op)
        share = 1 / size if op == hvd.Sum and world.distributed else 1
        for step in range(4):
            optimizer.zero_grad()
            if world.ranks == [CULPRIT] and step:
                fail(model, world, reentrant=step == 3)
                (model if step == 2 else optimizer).zero_grad(set_to_none=step != 2)
            loss = loss_without(world, model, step, CULPRIT if step and then == "skip" else None)
            if loss is not None:
                (loss * share).backward()
            if then == "skip":
                optimizer.synchronize()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    check(loop, size)


def test_the_ranks_agree_to_skip_the_batch_and_backward_says_once_that_it_gave_way(capsys):
    def loop(world):
        model = mlp()
        optimizer = wrap(world, model)
        for step in range(5):
            optimizer.zero_grad()
            failed = CULPRIT in world.ranks and step in (1, 2)
            if failed:
                fail(model, world)
            else:
                world.loss(model, step).backward()
            assert failed or all(param.grad.isfinite().all() for param in model.parameters())
            if not world.average(torch.tensor(float(failed))):
                optimizer.step()
        return model

    check(loop, 3)
    assert capsys.readouterr().out.count("backward() returned on rank 0 with only its own") == 1


def test_a_retry_in_two_halves():
    def loop(world):
        model = mlp()
        optimizer = wrap(world, model)
        for step in range(3):
            optimizer.zero_grad()
            x, y = world.batch(step)
            parts = 1
            if world.ranks == [CULPRIT]:
                fail(model, world)
                optimizer.zero_grad()
                parts = 2
            for rows, targets in zip(x.chunk(parts), y.chunk(parts), strict=True):
                ((model(rows) - targets).square().mean() / parts).backward()
            optimizer.step()
        return model

    check(loop, 3)


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_a_codec_remembers_nothing_of_the_failed_pass(name):
    def loop(world, failing):
        model = mlp().float()
        codec = getattr(hvd.Compression, name)(min_elements=1, warmup_steps=0)
        optimizer = wrap(world, model, compression=codec, groups=3)
        for step in range(4):
            optimizer.zero_grad()
            if failing and world.ranks == [CULPRIT] and step % 2:
                fail(model, world)
                model.zero_grad()
            x, y = world.batch(step)
            (model(x.float()) - y).square().mean().backward()
            optimizer.step()
        return model

    disturbed, calm = (replicas(lambda w, f=f: loop(w, f), 3) for f in (True, False))
    torch.testing.assert_close(disturbed, calm, rtol=0, atol=0)


def test_a_pass_that_was_reduced_already_aborts_the_step_on_every_rank():
    def loop(world):
        model = mlp()
        optimizer = wrap(world, model)
        if world.distributed:
            with pytest.raises(hvd.StepAbortedError, match=r"failed on rank 1.*rank 1 alone"):
                world.loss(model, 9).backward()
                if world.ranks == [CULPRIT]:
                    fail(model, world)
                    optimizer.zero_grad()
                world.loss(model, 8).backward()
                optimizer.step()
        for step in range(2):
            world.loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    check(loop, 3)


def test_a_rank_may_join_after_its_last_batch_failed():
    def loop(world):
        model = mlp()
        optimizer = wrap(world, model)
        for epoch in range(2):
            if world.ranks == [CULPRIT]:
                fail(model, world)
            for step in range(2) if world.ranks != [CULPRIT] else ():
                optimizer.zero_grad()
                loss = loss_without(world, model, epoch + step, CULPRIT)
                (loss if world.distributed else loss * 3 / 2).backward()  # two ranks take part
                optimizer.step()
            if world.distributed:
                hvd.join()
            model.zero_grad()
        return model

    check(loop, 3)


def test_an_error_after_a_join_names_the_right_rank():
    def run():
        model = nn.ModuleList([mlp(), nn.Linear(1, 1)])
        world = World(3, hvd.rank())
        optimizer = wrap(world, model)
        if hvd.rank():
            world.loss(model[0], 0).backward()
            if hvd.rank() == 2:
                model[0][0].bias.grad.mul_(2)
            with pytest.raises(hvd.HorovodInternalError, match="rank 2 alone changed"):
                optimizer.step()
        hvd.join()

    on_ranks(3, with_buckets, 200, run, init=False)
