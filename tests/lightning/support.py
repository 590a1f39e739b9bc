"""Runs a test's body on pooled ranks. Only they import Lightning, which takes seconds."""

import functools
import importlib
import os
import warnings
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from itertools import chain
from unittest import mock

import torch

import hvdp.torch as hvd
from hvdp import lonely
from tests.harness import on_ranks


@contextmanager
def leaving_no_trace():
    """Trainers leave variables and a process group behind, and other tests use these ranks."""
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        os.environ.pop(lonely.SWITCH, None)
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


@contextmanager
def notices():
    """Yields a list that, at the end, has what hvdp told the user on any rank."""
    found = []
    with redirect_stderr(StringIO()) as out:
        yield found
    mine = [line for line in out.getvalue().splitlines() if " hvdp] " in line]
    found += chain(*hvd.allgather_object(mine))


def _run_body(module, name, kwargs):
    with leaving_no_trace():
        importlib.import_module(module).__dict__[name].__wrapped__(**kwargs)


def ranks(function):
    """The body runs on every rank. A parameter named `size` says how many; the default is 2."""

    @functools.wraps(function)
    def test(**kwargs):
        on_ranks(kwargs.get("size", 2), _run_body, function.__module__, function.__name__, kwargs)

    return test
