"""What the tests of `shard_optimizer` and `shard_gradients` share."""

import contextlib
import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from hvdp.gradients.transfer import Transfer
from tests.torch.loops import late_gathers, sgd

HOSTS = ("-H", "localhost:2,127.0.0.1:1")


REFUSED = {
    "line_search_with_a_closure": "LBFGS cannot be sharded",
    "sparse_gradients": "Sparse gradients cannot be sharded",
    "sparse_gradients_sent_dense": "Sparse gradients cannot be sharded",
    "kept_gradients_are_not_overwritten": "kept from an earlier step",
}


X = torch.ones(1, 6).double()


def scattered(loop, seconds=0.005):
    """Runs `loop(world)` with the option on every optimizer, and with gathers that are late."""

    def run(world):
        world.options["shard_gradients"] = True
        if world.distributed:
            torch.compiler.reset()  # an earlier test's compilation would make step() wait
        with late_gathers(seconds):
            return loop(world)

    return run


@contextlib.contextmanager
def counting_rounds():
    """Yields a list with an entry for each round of all-reduces."""
    rounds, make = [], Transfer.__init__

    def counted(transfer, plan, hook, reports, verdict, sent):
        rounds.extend([1] * (not verdict.scatters))
        make(transfer, plan, hook, reports, verdict, sent)

    with mock.patch.object(Transfer, "__init__", counted):
        yield rounds


def clip(world, model, optimizer, *arguments):
    if world.distributed:
        return optimizer.clip_grad_norm_(*arguments)
    return clip_grad_norm_(model.parameters(), *arguments)


def train_briefly(world, model, steps=range(3), **options):
    optimizer = world.wrap(sgd(model), model, **options)
    for step in steps:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        optimizer.step()
    return optimizer


def quietly(function, argument):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(argument)


def network(width=260):
    """One tensor that is split, several that are not, one frozen and one unused."""
    torch.manual_seed(0)
    layers = nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 257), nn.Tanh(), nn.Linear(257, 2)
    model = nn.Sequential(*layers)
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    return model.double()


def train(world, model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        world.loss(model, step).backward()
        nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.5)
        optimizer.step()
        if scheduler:
            scheduler.step()
