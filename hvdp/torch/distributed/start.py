"""Registers the backend, starts hvdp for it, and sets the variables that trainers read."""

from __future__ import annotations

import functools
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol
from urllib.parse import parse_qsl, urlparse
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from hvdp import lonely
from hvdp.adapter import broadcast_object, lending, runtime
from hvdp.control.net.network import interface_addresses
from hvdp.environ import switch
from hvdp.torch import compat
from hvdp.torch.distributed.padding import watch_fabric

if TYPE_CHECKING:
    from hvdp.torch.distributed.group import Group

NAME = "hvdp"
_OLDEST_TORCH = "2.8"

_made: WeakKeyDictionary[object, Counter[tuple[int, ...]]] = WeakKeyDictionary()
"""For each engine, how many groups there have been of the same ranks."""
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


def init_process_group(
    backend: str | None = None,
    *,
    timeout: timedelta | None = None,
    device_id: torch.device | None = None,
) -> None:
    """Start hvdp, and make torch.distributed's default group, under any launcher or none.

    The backend is "cpu:gloo,cuda:nccl" if each rank has a GPU of its own, and else "hvdp". All
    ranks call, and further calls do nothing. It sets RANK and the other variables of torchrun.
    """
    if not dist.is_available():
        raise RuntimeError("This build of PyTorch has no torch.distributed. Install one that has.")
    from hvdp.torch.distributed.group import NEVER, Group

    _require_version()
    if dist.is_initialized():
        world = dist.group.WORLD
        present = NAME if isinstance(world, Group) else dist.get_backend()
        if world not in compat.signers or backend not in (None, present):
            call = f"hvd.init_process_group({f'{backend!r}' if backend else ''})"
            raise ValueError(
                f"torch.distributed already has a default group, on {present}. Call {call} in "
                "place of what made it, and before a Trainer, its arguments or an Accelerator."
            )
        if not isinstance(world, Group) or world.is_alive():
            return runtime.init()
        dist.destroy_process_group()  # hvdp has been shut down since it was made
    runtime.init()
    watch_fabric()
    if backend is None:
        device_id = _own_gpu(device_id)
        backend = NAME if device_id is None else "cpu:gloo,cuda:nccl"
    if backend == NAME:
        timeout, device_id = timeout or NEVER, None  # hvdp's stall limits apply instead
    dist.init_process_group(backend, f"{NAME}://", timeout, device_id=device_id)
    compat.sign_objects(dist.group.WORLD, runtime.communicator().transport.signer)


def _own_gpu(chosen: torch.device | None) -> torch.device | None:
    """None on all ranks unless each has one to itself, since torch's NCCL backend needs that."""
    engine, cuda, identity = runtime.engine(), torch.cuda, None
    if cuda.is_available() and dist.is_nccl_available() and not switch("HVDP_NO_NCCL"):
        index = cuda.is_initialized() and cuda.current_device()  # the script may have set one
        chosen = chosen or torch.device(
            "cuda", index or engine.job.local_rank % cuda.device_count()
        )
        identity = f"{cuda.get_device_properties(chosen).uuid} {os.environ.get('NCCL_HOSTID')}"
    identities = set(engine.gather("init_process_group.gpu", identity)) - {None}
    return chosen if len(identities) == engine.job.size else None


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
    if interface := interface_addresses().get(job.address):  # or torch's groups choose another
        defaults["GLOO_SOCKET_IFNAME"] = interface.name
    if runtime.engine().gpu.is_on_one_host:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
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
    asked = compat.backend_asked_for()
    if any(pair.rpartition(":")[2] not in (NAME, "") for pair in asked.split(",")):
        raise ValueError(
            f"torch would give all of {asked!r} to hvdp, and leave the other backend out. Name "
            '"hvdp" alone, or call hvd.init_process_group(), which gives GPUs torch\'s own NCCL.'
        )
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
    engine, members = runtime.engine(), tuple(ranks or range(size))
    made = _made.setdefault(engine, Counter())
    made[members] += 1
    is_apart = not is_default and options.timeout != dist.default_pg_timeout
    comm = engine.communicator_among(members, made[members] if is_apart else 0)
    on_shutdown = _restore_variables if is_default else None
    return Group(
        options.store, comm, options.group_id, made[members], options.timeout, is_apart, on_shutdown
    )
