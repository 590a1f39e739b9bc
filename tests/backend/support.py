"""Runs functions on ranks that have torch.distributed's default group on hvdp."""

import functools

from tests.harness import on_ranks


def in_group(function):
    """The processes serve other tests too, so the group and its variables are removed again."""

    @functools.wraps(function)
    def run(*args):
        import torch.distributed as dist

        import hvdp.torch as hvd

        hvd.init_process_group()
        try:
            return function(*args)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    return run


def on_group(size, function, *args, **options):
    return on_ranks(size, in_group(function), *args, **options)
