"""LARS and LAMB against optax and timm, and the warm-up beside torch's own schedulers."""

import copy
import importlib
import importlib.util
import math
import sys
import types

import pytest
import torch
from torch.optim import lr_scheduler

import hvdp.torch as hvd
from tests.harness import on_ranks
from tests.large_batch import oracles
from tests.torch.loops import check, mlp

pytestmark = pytest.mark.xdist_group("torch")


def timm_module(name):
    """timm's own `__init__` needs torchvision, which its optimizers do not."""
    package = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    package.__path__ = [importlib.util.find_spec("timm").submodule_search_locations[0] + "/optim"]
    return importlib.import_module(f"timm_optim.{name}")


def train(make, schedule=True, reload_at=None):
    params = {name: torch.tensor(value) for name, value in oracles.weights().items()}
    optimizer = make(list(params.values()))
    for step in range(oracles.STEPS):
        if step == reload_at:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), make(list(params.values()))
            optimizer.load_state_dict(state)
        for name, gradient in oracles.gradients(step).items():
            params[name].grad = torch.tensor(gradient)
        for group in optimizer.param_groups if schedule else ():
            group["lr"] = oracles.rate(step)
        optimizer.step()
    return {name: param.numpy() for name, param in params.items()}


def group(params, exempt):
    return params if exempt else [{"params": params, "exempt": False}]


def without_decay_for_vectors(params):
    vectors = {"params": [p for p in params if p.ndim < 2], "weight_decay": 0}
    return [{"params": [p for p in params if p.ndim > 1]}, vectors]


@pytest.mark.parametrize("exempt", [True, False])
def test_lars_under_a_schedule_is_optaxs(exempt):
    actual = train(lambda ps: hvd.LARS(group(ps, exempt), 1, trust_coefficient=0.02), reload_at=3)
    oracles.assert_same(actual, oracles.optax_lars(exempt))


@pytest.mark.parametrize("exempt", [True, False])
def test_lamb_is_optaxs(exempt):
    actual = train(lambda ps: hvd.LAMB(group(ps, exempt), weight_decay=0.1), reload_at=3)
    oracles.assert_same(actual, oracles.optax_lamb(exempt))


def test_lars_with_decay_is_timms():
    def theirs(params):
        options = {"momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 0.02, "eps": 0}
        return timm_module("lars").Lars(without_decay_for_vectors(params), 0.3, **options)

    actual = train(lambda params: hvd.LARS(params, 0.3, 0.9, 0.1, 0.02), schedule=False)
    oracles.assert_same(actual, train(theirs, schedule=False))


def test_lamb_is_timms():
    def theirs(params):
        options = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": None}
        return timm_module("lamb").Lamb(without_decay_for_vectors(params), **options)

    oracles.assert_same(train(lambda ps: hvd.LAMB(ps, 1, (0.8, 0.95), 1e-3, 0.1)), train(theirs))


@pytest.mark.parametrize("kind", [hvd.LARS, hvd.LAMB])
def test_ranks_train_as_one_process(kind):
    def loop(world):
        model = mlp()
        model[0].bias.requires_grad_(False)
        optimizer = world.wrap(kind(model.parameters(), 0.02, weight_decay=0.01), model)
        warmup = hvd.ScaledWarmup(optimizer, 3, None if world.distributed else world.size, "sqrt")
        for step in range(5):
            optimizer.zero_grad()
            optimizer.step(lambda step=step: world.loss(model, step).backward())
            warmup.step()
        return model, warmup.get_last_lr()

    check(loop, size=3)


@pytest.mark.parametrize("kind", [hvd.LARS, hvd.LAMB])
def test_norms_of_half_precision_weights_do_not_overflow(kind):
    param = torch.full((300, 300), 400.0, dtype=torch.float16)
    param.grad = torch.ones_like(param)
    options = {"trust_coefficient": 1} if kind is hvd.LARS else {}
    kind([param], 0.25, **options).step()
    torch.testing.assert_close(param, torch.full_like(param, 300))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda ps: hvd.LARS(ps, -1), "lr must be"),
        (lambda ps: hvd.LARS(ps, 1, momentum=1), "momentum .* below 1"),
        (lambda ps: hvd.LAMB(ps, "1e-3"), "lr must be"),
        (lambda ps: hvd.LAMB(ps, betas=0.9), "pair"),
        (lambda ps: hvd.LAMB(ps, weight_decay=math.nan), "weight_decay"),
        (lambda ps: hvd.LAMB(ps).step(), "parameter 0 of group 0 has a sparse"),
        (lambda ps: hvd.ScaledWarmup(hvd.LAMB(ps), -1, 2), "warmup_steps"),
        (lambda ps: hvd.ScaledWarmup(hvd.LAMB(ps), 5, 0), "cannot be 0"),
        (lambda ps: hvd.ScaledWarmup(hvd.LAMB(ps), 5, 2, "root"), '"linear" or "sqrt"'),
    ],
)
def test_bad_input_is_named(make, message):
    param = torch.ones(2, 2)
    param.grad = torch.eye(2).to_sparse()
    with pytest.raises(ValueError, match=message):
        make([param])


def rates(make, steps=8, state=None):
    """The rate of each step, and the states after the last."""
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.5)
    scheduler, seen = make(optimizer), []
    if state:
        scheduler.load_state_dict(state[1])
        optimizer.load_state_dict(state[0])
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen, (optimizer.state_dict(), scheduler.state_dict())


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ((4, 9), [0.5, 1.5, 2.5, 3.5, 4.5, 4.5]),
        ((2, 9, "sqrt"), [0.5, 1, 1.5, 1.5]),
        ((0, 4), [2, 2]),
        ((2, 0.5), [0.5, 0.375, 0.25, 0.25]),
    ],
)
def test_the_rate_rises_evenly_to_the_scaled_one(arguments, expected):
    seen, _ = rates(lambda optimizer: hvd.ScaledWarmup(optimizer, *arguments), len(expected))
    assert seen == pytest.approx(expected)


def then(make):
    return lambda o: lr_scheduler.SequentialLR(o, [hvd.ScaledWarmup(o, 3, 4), make(o)], [3])


def chained(o):
    return lr_scheduler.ChainedScheduler(
        [hvd.ScaledWarmup(o, 3, 4), lr_scheduler.StepLR(o, 2, 0.5)]
    )


@pytest.mark.parametrize(
    "make, expected",
    [
        (then(lambda o: lr_scheduler.CosineAnnealingLR(o, 3)), [0.5, 1, 1.5, 2, 1.5, 0.5]),
        (then(lambda o: lr_scheduler.LambdaLR(o, lambda s: 0.5**s)), [0.5, 1, 1.5, 2, 1, 0.5]),
        (chained, [0.5, 1, 0.75, 1, 0.5, 0.5]),
    ],
)
def test_it_composes_and_resumes(make, expected):
    assert rates(make, 6)[0] == pytest.approx(expected)
    assert rates(make, 4, rates(make, 2)[1])[0] == pytest.approx(expected[2:])


def test_a_scheduler_that_came_first_is_refused():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.5)
    lr_scheduler.CosineAnnealingLR(optimizer, 3)
    with pytest.raises(ValueError, match="Create ScaledWarmup first"):
        hvd.ScaledWarmup(optimizer, 3, 4)


def test_an_optimizer_that_was_loaded_first_is_not_scaled_twice():
    _, (state, _) = rates(lambda optimizer: hvd.ScaledWarmup(optimizer, 2, 4))

    def make(optimizer):
        optimizer.load_state_dict(state)
        return hvd.ScaledWarmup(optimizer, 0, 8)

    assert rates(make, 1)[0] == [4]


@pytest.mark.parametrize("count", [2, 10])
def test_evaluation_counts_each_sample_once(count):
    def evaluate():
        data = torch.utils.data.TensorDataset(torch.arange(count, dtype=torch.float64) ** 2)
        batches = [x for (x,) in torch.utils.data.DataLoader(hvd.shard(data), batch_size=3)]
        values = torch.cat(batches) if batches else torch.empty(0)
        return hvd.average_metrics({"mean": values.mean()}, weight=len(values))

    expected = {"mean": pytest.approx(sum(n**2 for n in range(count)) / count)}
    assert on_ranks(3, evaluate) == [expected] * 3
