"""Under `shard_gradients=True`, `.grad` shows the whole gradient, or raises."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import hvdp.torch as hvd
from hvdp.errors import MismatchError
from tests.sharding.support import HOSTS, X, counting_rounds, quietly, scattered, train_briefly
from tests.torch.loops import check, mlp, sgd

pytestmark = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("case", ["fused", "new group", "converted"])
def test_gradients_that_are_read_late(case):
    def train(world):
        model, norms = mlp(), []
        optimizer = torch.optim.SGD(model[2:].parameters(), 0.1, fused=case == "fused")
        optimizer, scaler = world.wrap(optimizer), torch.amp.GradScaler("cpu", 16)
        for step in range(4):
            model.zero_grad()
            scaler.scale(world.loss(model, step)).backward()
            if case == "new group" and step == 2:
                optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1).double())]})
                norms.append(model[4].weight.grad.norm())
            scaler.step(optimizer)
            scaler.update()
            grad = model[4].weight.grad
            norms += [grad.float().norm()] if case != "new group" and step % 3 < 2 else []
        return model, norms

    check(scattered(train), tolerance=1e-6)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("who", ["all", "one"])
def test_reading_gradients_gives_whole_ones_or_an_error(who, when):
    def train(world):
        model, norms = mlp(), []
        optimizer = train_briefly(world, model)
        optimizer.zero_grad()
        world.loss(model, 3).backward()
        if when == "after":
            optimizer.step()
        if (who, when) == ("one", "after") and world.distributed:
            with pytest.raises(MismatchError, match=r"after step\(\) on rank 1.*synchronize"):
                float(model[0].bias.grad.norm()) if 1 in world.ranks else optimizer.step()
            return model
        if who == "all" or 1 in world.ranks:
            norms = [param.grad.norm() for param in model.parameters()]
        if when == "before":
            optimizer.step()
        norms = hvd.broadcast_object(norms, 1) if world.distributed else norms
        return model if (who, when) == ("one", "after") else (model, norms)

    check(scattered(train), 3)


@pytest.mark.parametrize("way", ["tensor", "new_tensor", "tolist"])
def test_every_way_of_reading_a_gradient_gives_the_whole(way):
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        optimizer.zero_grad()
        world.loss(model, 3).backward()
        read = {"tensor": torch.tensor, "new_tensor": X.new_tensor}.get(way, lambda g: g.tolist())
        values = quietly(read, model[2].weight.grad)
        optimizer.step()
        return model, values

    check(scattered(train), 3, tolerance=1e-7, flags=HOSTS)


def test_reading_gradients_while_the_others_wait_elsewhere_is_an_error():
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        optimizer.zero_grad()
        world.loss(model, 3).backward()
        if world.ranks == [0]:
            with pytest.raises(RuntimeError, match=r"were not there to reduce it.*synchronize"):
                model[0].bias.grad.norm()
        world.average(torch.zeros(1))
        optimizer.step()
        return model

    check(scattered(train), 3)


def test_a_flat_buffer_of_gradients_holds_whole_ones():
    def train(world):
        model, norms = mlp(), []
        optimizer = world.wrap(sgd(model), model)
        flat = torch.zeros(sum(param.numel() for param in model.parameters())).double()
        parts = flat.split([param.numel() for param in model.parameters()])
        for param, part in zip(model.parameters(), parts, strict=True):
            param.grad = part.view_as(param)
        for step in range(6):
            flat.zero_()
            world.loss(model, step).backward()
            norms.append(flat.norm())
            optimizer.step()
        return model, norms

    check(scattered(train))


def test_one_rank_clears_the_old_way_and_converts_its_model():
    def train(world):
        model = mlp()
        optimizer = train_briefly(world, model)
        with counting_rounds() as rounds:
            for param in model.parameters():
                param.grad.data.zero_()
            world.loss(model, 3).backward()
            optimizer.step()
            result = copy.deepcopy(model)
            if world.ranks == [0]:
                model.cpu().float()
        assert not rounds
        return result

    check(scattered(train))


def test_a_loop_that_always_needs_whole_gradients_is_told_once(capsys):
    def train(world):
        model = mlp()
        optimizer = world.wrap(sgd(model), model)
        for step in range(8):
            optimizer.zero_grad()
            world.loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
        return model

    check(scattered(train))
    assert capsys.readouterr().out.count("optimizer.clip_grad_norm_()") == 1
