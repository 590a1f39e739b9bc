"""Registers the backend, starts hvdp for it, and sets the variables that trainers read."""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from hvdp import lonely
from hvdp.adapter import broadcast_object, lending, runtime
from hvdp.log import notice
from hvdp.torch import compat

if TYPE_CHECKING:
    from hvdp.torch.distributed.group import Group

NAME = "hvdp"
_OLDEST_TORCH = "2.8"

_replaced: dict[str, str | None] = {}
"""The variables that were set for the default group, with the values that they had before."""


class _GroupOptions(Protocol):
    store: dist.Store
    group_rank: int
    group_size: int
    group_id: str
    global_ranks_in_group: list[int]
    timeout: timedelta


@functools.cache
def register_backend() -> None:
    """Make the names "hvdp" and "hvdp://" known to torch.distributed. Importing hvdp.torch does."""
    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        dist.register_rendezvous_handler(NAME, _rendezvous)


def init_process_group() -> None:
    """Start hvdp, and make torch.distributed's default group on it, under any launcher or none.

    All ranks call, and further calls do nothing. It sets RANK, WORLD_SIZE, LOCAL_RANK and the other
    variables of torchrun, until `torch.distributed.destroy_process_group()`.
    """
    if not dist.is_available():
        raise RuntimeError("This build of PyTorch has no torch.distributed. Install one that has.")
    from hvdp.torch.distributed.group import Group

    if dist.is_initialized():
        if not isinstance(world := dist.group.WORLD, Group):
            raise ValueError(
                f"torch.distributed already has a default group, on {dist.get_backend()}. Call "
                "hvd.init_process_group() in place of dist.init_process_group(), and before a "
                "Trainer, its arguments or an Accelerator is made."
            )
        if world.is_alive():
            return
        dist.destroy_process_group()  # hvdp has been shut down since it was made
    dist.init_process_group(NAME, init_method=f"{NAME}://")


def _require_version() -> None:
    """With older versions the store cannot be kept on one address, and with some DDP hangs."""
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(
            f"The hvdp backend needs PyTorch {_OLDEST_TORCH} or later, and this is "
            f"{torch.__version__}. Upgrade it, or use hvd.init() and hvd.DistributedOptimizer."
        )


def _rendezvous(url: str, timeout: timedelta) -> Iterator[tuple[dist.Store, int, int]]:
    _require_version()
    runtime.init()
    job = runtime.engine().job
    given = dict(parse_qsl(urlparse(url).query))
    _require_place(int(given.get("rank", job.rank)), int(given.get("world_size", job.size)))
    store = _open_store(timeout)
    variables: dict[str, object] = {
        **lonely.place_variables(job),
        "GROUP_RANK": list(dict.fromkeys(job.hosts)).index(job.hosts[job.rank]),
    }
    defaults: dict[str, object] = {"MASTER_ADDR": store.host, "MASTER_PORT": store.port}
    if not torch.accelerator.is_available():  # or Accelerate and the Trainer run each rank alone
        defaults["ACCELERATE_USE_CPU"] = "true"
    _set({name: value for name, value in defaults.items() if name not in os.environ} | variables)
    yield store, job.rank, job.size


def _open_store(timeout: timedelta) -> dist.TCPStore:
    """hvdp needs none, but other backends' subgroups do. On one host it listens on loopback."""
    job = runtime.engine().job
    if job.rank:
        host, port = broadcast_object(None, name="init_process_group")
        store = dist.TCPStore(host, port, timeout=timeout)
    else:
        family = socket.AF_INET6 if ":" in job.address else socket.AF_INET
        listener = socket.create_server((job.address, 0), family=family)
        host, port = job.address, listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
        broadcast_object((host, port), name="init_process_group")
    runtime.engine().gather("init_process_group", 1)  # rank 0 must stay until all have connected
    return store


def _set(variables: Mapping[str, object]) -> None:
    for name, value in variables.items():
        if os.environ.get(name) != str(value):  # else it is the launcher's, which may update it
            _replaced.setdefault(name, os.environ.get(name))
            os.environ[name] = str(value)


def _restore_variables() -> None:
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _require_place(rank: int, size: int) -> None:
    if (rank, size) != (runtime.rank(), runtime.size()):
        raise ValueError(
            f"torch.distributed has this process as rank {rank} of {size}, but hvdp as rank "
            f"{runtime.rank()} of {runtime.size()}. Call hvd.init_process_group(), which takes "
            "both from the launcher, or call dist.init_process_group() before hvd.init()."
        )


def _create(options: _GroupOptions, _: object) -> Group:
    """What torch.distributed calls, on a new group's members alone."""
    from hvdp.torch.distributed.group import Group

    _require_version()
    compat.keep_from_flight_recorder(NAME)
    ranks, is_default = options.global_ranks_in_group, not options.global_ranks_in_group
    if is_default:
        rank, size = options.group_rank, options.group_size
    else:
        rank, size = dist.get_rank(), dist.get_world_size()
    if not runtime.is_initialized():
        if options.group_size < size:
            raise ValueError(
                f"Ranks {ranks} cannot start hvdp without the others. Call hvd.init() on all "
                "ranks before making this group."
            )
        with lending(options.store, rank, size):
            runtime.init()
    _require_place(rank, size)
    if is_default and rank == 0 and options.timeout != dist.default_pg_timeout:
        notice(
            "The hvdp backend ignores `timeout`. It reports a dead rank or a deadlock at once; to "
            "limit other waits, set HOROVOD_STALL_SHUTDOWN_TIME_SECONDS."
        )
    comm = runtime.engine().communicator_among(ranks or range(size))
    return Group(options.store, comm, options.group_id, _restore_variables if is_default else None)
