"""What a script does to the state, the options and the weights between sharded or Adasum steps."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.sharding.support import network, train
from tests.torch.loops import World, check

pytestmark = pytest.mark.xdist_group("torch")


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def replace(model, optimizer):
    optimizer.state = defaultdict(dict)


def set_one(model, optimizer):
    weight = model[2].weight
    ones = torch.ones_like(weight).cumsum(0)
    optimizer.state[weight] = {"step": torch.tensor(5.0), "exp_avg": ones, "exp_avg_sq": ones * 9}


def put_back(model, optimizer):
    saved = dict(optimizer.state)
    optimizer.state.clear()
    optimizer.step()
    optimizer.state.update(saved)


def scale_when_whole(model, optimizer):
    getattr(optimizer, "consolidate_state_dict", lambda: None)()
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)


def restride(model, optimizer):
    model[2].weight.data = model[2].weight.data.T.contiguous().T


def swap_data(model, optimizer):
    for param in model.parameters():
        param.data = param.data * 0.9


def swap_tensors(model, optimizer):
    optimizer.zero_grad()
    torch.utils.swap_tensors(model[2].weight, nn.Parameter(model[2].weight.detach() * 0.9))


def broadcast_state(model, optimizer):
    if hasattr(optimizer, "_hvdp"):
        hvd.broadcast_optimizer_state(optimizer, 1)


EDITS = {
    "clear": lambda _, optimizer: optimizer.state.clear(),
    "delete one": lambda model, optimizer: optimizer.state.__delitem__(model[2].weight),
    "clear one": lambda model, optimizer: optimizer.state[model[4].weight].clear(),
    "clear each": lambda _, optimizer: [state.clear() for state in optimizer.state.values()],
    "empty one": lambda model, optimizer: optimizer.state.update({model[2].weight: {}}),
    "look at an unused one": lambda model, optimizer: optimizer.state[model.unused].get("step"),
    **{
        edit.__name__: edit
        for edit in (
            *(replace, set_one, put_back, scale_when_whole, broadcast_state),
            *(restride, swap_data, swap_tensors),
        )
    },
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_the_unsharded_weights(edit):
    def loop(world):
        model = network()
        optimizer = world.wrap(adam(model), model, shard_optimizer=True)
        for steps in (range(2), range(2, 3), range(3, 5)):
            train(world, model, optimizer, steps)
            EDITS[edit](model, optimizer)
        return model

    check(loop, 3)


def test_one_rank_may_restride_a_parameter_before_the_step():
    def loop(world):
        model = network()
        optimizer = world.wrap(adam(model), model, shard_optimizer=True)
        train(world, model, optimizer, range(2))
        world.loss(model, 2).backward()
        if 1 in world.ranks:
            optimizer.register_step_pre_hook(lambda *_: restride(model, optimizer))
        optimizer.step()
        return model

    check(loop, 3)


@pytest.mark.parametrize("offset", [0, 40_000])
def test_two_parameters_on_one_memory_add_their_updates(offset):
    def loop(world):
        memory = torch.linspace(0, 1, 70_000 + offset, dtype=torch.float64)
        params = nn.ParameterList([memory[:70_000], memory[offset:]])
        optimizer = torch.optim.SGD(params, 0.1, momentum=0.9)
        optimizer = world.wrap(optimizer, shard_optimizer=True)
        for step in range(3):
            optimizer.zero_grad()
            (params[0].sin() * params[1] * world.batch(step)[0].mean()).sum().backward()
            optimizer.step()
        return memory

    check(loop, 3)


def started(**options):
    world, model = World(hvd.size(), hvd.rank()), network()
    optimizer = world.wrap(adam(model), model, **options)
    train(world, model, optimizer, range(2))
    return world, model, optimizer


def test_reading_or_writing_spread_state_names_the_remedy():
    def run():
        world, model, optimizer = started(shard_optimizer=True)
        state = optimizer.state[model[2].weight]
        for use in (
            lambda: state["exp_avg"].mul_(0.5),
            lambda: state.get("step"),
            lambda: state.update(step=0),
            lambda: state.__setitem__("step", 0),
            lambda: state.__delitem__("step"),
            lambda: "step" in state,
            lambda: bool(state),
            lambda: [list(each.values()) for each in optimizer.state.values()],
            lambda: copy.deepcopy(optimizer.state),
        ):
            with pytest.raises(RuntimeError, match="consolidate_state_dict"):
                use()
        optimizer.consolidate_state_dict()
        held = state["exp_avg"]
        assert held is optimizer.state[model[2].weight]["exp_avg"]
        for late_edit in (lambda _: held.zero_(), dict.clear):
            train(world, model, optimizer, [2])
            if hvd.rank() == 1:
                late_edit(state)
            with pytest.raises(RuntimeError, match=r"Rank 1 has changed .*consolidate_state_dict"):
                optimizer.step()
            optimizer.consolidate_state_dict()
            state = optimizer.state[model[2].weight]

    on_ranks(3, run)


def scale(model, optimizer):
    optimizer.state[model[2].weight]["exp_avg"].mul_(0.5)


@pytest.mark.parametrize("edit", [EDITS["clear"], EDITS["delete one"], replace, set_one, scale])
def test_an_edit_of_the_state_on_one_rank_fails_on_all(edit):
    def run():
        world, model, optimizer = started(shard_optimizer=True)
        if edit is scale:
            optimizer.consolidate_state_dict()
        if hvd.rank() == 1:
            edit(model, optimizer)
        before = copy.deepcopy(model.state_dict())
        calls = [optimizer.step] * 2 + [optimizer.consolidate_state_dict] * (edit is not scale)
        for call in calls:
            with pytest.raises(hvd.HorovodInternalError, match=r"and rank 1.*consolidate_state_d"):
                call()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        optimizer.state.clear()
        train(world, model, optimizer, [3])
        hvd.check_replicas(model)

    on_ranks(3, run)


@pytest.mark.parametrize("options", [{"shard_optimizer": True}, {"op": hvd.Adasum}], ids=str)
def test_other_options_or_weights_on_one_rank_fail_on_all(options):
    def run():
        world, model, optimizer = started(**options)
        group, weight, is_odd = optimizer.param_groups[0], model[2].weight, hvd.rank() == 2
        group["lr"] = 0.5 if is_odd else 0.01
        with pytest.raises(hvd.HorovodInternalError, match=r"'lr' of group 0: .*rank 2 sent 0\.5"):
            optimizer.step()
        group["lr"] = 0.01
        for edit in (lambda: weight.data.mul_(2), lambda: weight.detach()[7, 9].add_(1)):
            train(world, model, optimizer, [2])
            if is_odd:
                edit()
            with pytest.raises(hvd.HorovodInternalError, match=r"'2.weight'.* and rank 2"):
                optimizer.step()
            hvd.broadcast_parameters(model, 0)
        train(world, model, optimizer, [3])
        if is_odd:
            weight.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=r"On rank 2: .* too little storage"):
            optimizer.step()

    on_ranks(3, run)


def test_adasum_keeps_replicas_equal_whatever_one_rank_does_to_its_own_state():
    def run():
        _, model, optimizer = started(op=hvd.Adasum)
        if hvd.rank() == 1:
            optimizer.state.clear()
            model[0].bias.grad = torch.ones_like(model[0].bias)  # which is frozen
        optimizer.step()
        hvd.check_replicas(model)
        assert not torch.equal(model[0].bias, network()[0].bias)

    on_ranks(3, run)


@pytest.mark.parametrize("options", [{"shard_optimizer": True}, {"op": hvd.Adasum}], ids=str)
def test_a_script_may_broadcast_after_its_first_step(options):
    def run():
        world, model = World(hvd.size(), hvd.rank()), network()
        model[2].weight.data.add_(hvd.rank())
        optimizer = world.wrap(adam(model), model, **options)
        optimizer.param_groups[0]["lr"] *= 1 + hvd.rank()
        train(world, model, optimizer, range(1))
        hvd.broadcast_parameters(model, 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(world, model, optimizer, range(1, 4))
        hvd.check_replicas(model)

    on_ranks(3, run)
