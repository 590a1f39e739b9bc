"""Both kinds of sharding give one process's weights, on the host and on GPUs."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim

from hvdp.torch.sharding import shares
from tests.gpu import all_loops
from tests.gpu.conftest import pretending, real  # noqa: F401
from tests.sharding.support import HOSTS, clip, counting_rounds
from tests.torch.loops import check, late_gathers, mlp, sgd


@pytest.fixture(
    params=[
        pytest.param("host", marks=pytest.mark.xdist_group("torch")),
        pytest.param("pretending", marks=pytest.mark.xdist_group("gpu")),
        pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.xdist_group("gpu")]),
    ]
)
def on_device(request):
    """Checks a loop on 3 ranks against one process, with these options on every optimizer."""

    def on_hosts(loop, **options):
        def run(world):
            world.options = options
            with late_gathers():
                return loop(world)

        check(run, 3, flags=HOSTS, bucket_bytes=2000)

    if request.param == "host":
        return on_hosts
    return partial(all_loops.check, request.getfixturevalue(request.param), 3, bucket_bytes=2000)


@pytest.mark.parametrize("option", ["shard_optimizer", "shard_gradients"])
def test_cut_tensors_clipping_and_a_loss_scale(on_device, option):
    def train(world):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 90), nn.Tanh(), nn.Linear(90, 2), nn.Linear(2, 2))
        model, norms = model.double().to(world.device), []
        model[2].weight.data = model[2].weight.data.T.contiguous().T
        optimizer = world.wrap(torch.optim.Adam(model.parameters(), 0.01, eps=1e-2), model)
        scaler = torch.amp.GradScaler(world.device.type, 16)
        with (
            mock.patch.object(shares, "_SPLIT_FROM_ELEMENTS", 100),
            mock.patch.object(shares, "_TENSOR_COST_ELEMENTS", 1),
            counting_rounds() as rounds,
        ):
            for step in range(4):
                optimizer.zero_grad()
                loss = world.loss(model, step)
                if step == 3 and 1 in world.ranks:  # which only one owner's share shows
                    loss = loss + model[3].bias[0] * torch.inf
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                kind = [2, 2, torch.inf, 1][step]
                norms.append(clip(world, model, optimizer, 0.5, kind))
                stale = model[2].weight.square().sum()
                scaler.step(optimizer)
                scaler.update()
                if step == 1:
                    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                        stale.grad_fn.next_functions[0][0]._saved_self  # noqa: B018
        if world.distributed:
            assert len(rounds) == (1 if option == "shard_gradients" else 4)
            # On a GPU a tensor is cut only as far as an even load needs.
            cuts = 3 if world.device.type == "cpu" else 2
            assert len(optimizer.state[model[0].weight].shares) == cuts
            optimizer.consolidate_state_dict()
        moments = [optimizer.state[param]["exp_avg"] for param in model.parameters()]
        return model, moments, norms[:3], scaler.get_scale()

    on_device(train, **{option: True})


@pytest.mark.parametrize("option", ["shard_optimizer", "shard_gradients"])
def test_an_overflow_on_one_rank_makes_all_skip(on_device, option):
    def train(world):
        model = mlp().to(world.device)
        optimizer, scaler = (
            world.wrap(sgd(model), model),
            torch.amp.GradScaler(world.device.type, 256),
        )
        for step in range(6):
            optimizer.zero_grad()
            loss = world.loss(model, step)
            if step == 2 and 1 in world.ranks:  # which only one owner's share shows
                loss = loss + model[4].bias[0] * torch.inf
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, scaler.get_scale()

    on_device(train, **{option: True})


@pytest.mark.parametrize("option", ["shard_optimizer", "shard_gradients"])
def test_a_parameter_may_move_to_another_group_between_steps(on_device, option):
    def train(world):
        model = mlp().to(world.device)
        first, second = list(model[0].parameters()), list(model[2:].parameters())
        plain = optim.SGD([{"params": first, "lr": 0.3}, {"params": second}], 0.1, momentum=0.9)
        optimizer = world.wrap(plain, model)
        for step in range(6):
            if step == 3:  # which leaves the order of all parameters as it was
                groups = optimizer.param_groups
                groups[0]["params"].append(groups[1]["params"].pop(0))
            optimizer.zero_grad()
            world.loss(model, step).backward()
            optimizer.step()
        return model

    on_device(train, **{option: True})
