"""Runs functions on ranks that have torch.distributed's default group on hvdp."""

import functools
import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import hvdp.torch as hvd
from hvdp import lonely
from tests.harness import on_ranks


def gloo_on_loopback():
    return mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo")


@contextmanager
def training_separately():
    """The variables of a rank that horovodrun has started with the switch."""
    with mock.patch.dict(os.environ, {lonely.SWITCH: "0"}):
        for name in (*lonely.PLACE, "MASTER_ADDR", "TORCHELASTIC_RUN_ID"):
            del os.environ[name]
        yield


def in_group(function):
    """The processes serve other tests too, so the group and its variables are removed again."""

    @functools.wraps(function)
    def run(*args):
        with gloo_on_loopback():
            hvd.init_process_group("hvdp")
            try:
                return function(*args)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()

    return run


def on_group(size, function, *args, **options):
    return on_ranks(size, in_group(function), *args, **options)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in [(70, 64), (64, 65), (65, 70)])

    def forward(self, values):
        for layer in self.layers:
            values = layer(values).tanh()
        return values


def batch(step, everyone=False):
    """This rank's rows of the step's batch, or all ranks' rows."""
    rows = torch.randn(hvd.size(), 4, 70, generator=torch.Generator().manual_seed(step))
    return rows.flatten(0, 1) if everyone else rows[hvd.rank()]


def loss_of(model, rows):
    return (model(rows) - rows).square().mean()


def sgd(params):
    return torch.optim.SGD(params, 0.5, momentum=0.9)


def train(model, optimizer, steps, everyone=False, clip=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch(step, everyone).to(next(model.parameters()).device)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def same_weights(model, expected, tolerance=1e-6):
    got, wanted = ([p.detach().cpu() for p in each.parameters()] for each in (model, expected))
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)
