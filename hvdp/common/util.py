"""Small helpers that libraries import from Horovod."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import TypeVar

from hvdp.adapter import even_counts
from hvdp.adapter.capabilities import ccl_built, ddl_built, gloo_built, mpi_built, nccl_built
from hvdp.frameworks import require

__all__ = [
    "ccl_built",
    "check_extension",
    "ddl_built",
    "env",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
    "num_rank_is_power_2",
    "split_list",
]

T = TypeVar("T")

_SEES_A_GPU = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
    "jax": "import jax; assert jax.devices('gpu')",
}


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether hvdp has an adapter for this framework, and the framework is installed."""
    return ext_base_name in _SEES_A_GPU and importlib.util.find_spec(ext_base_name) is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether the framework sees a GPU. Another process looks, so that this one takes none."""
    if not extension_available(ext_base_name):
        return False
    command = [sys.executable, "-c", _SEES_A_GPU[ext_base_name]]
    return subprocess.run(command, capture_output=not verbose, check=False).returncode == 0


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Raise `ImportError` unless an adapter such as "horovod.torch" can be used."""
    framework = ext_name.removeprefix("horovod.").removeprefix("hvdp.").partition(".")[0]
    if framework not in (*_SEES_A_GPU, "keras"):
        raise ImportError(f"hvdp has no adapter named {ext_name}.")
    require(framework, extra=framework)


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741  (Horovod's keyword)
    """`n` consecutive parts; the earlier ones are one longer when it does not divide."""
    counts = even_counts(len(l), n)
    return [l[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)]


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank & (num_rank - 1) == 0


@contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set environment variables for a while. Those given as None are left alone."""
    values = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
