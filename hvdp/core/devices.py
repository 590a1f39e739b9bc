"""A rank's GPU: which transport each process set uses for it, and in which order they launch."""

from __future__ import annotations

import json
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import sleep
from typing import Any

from hvdp.control.rank import elastic_client
from hvdp.control.timeouts import Timeouts
from hvdp.core.arrays import GPU
from hvdp.core.request import Context, Request
from hvdp.environ import switch
from hvdp.log import fatal, log, name_ranks, notice
from hvdp.transport.base import Transport
from hvdp.transport.device import Device
from hvdp.transport.nccl import NcclTransport
from hvdp.transport.nccl_communicator import (
    FROZEN_SECONDS,
    GRACE_SECONDS,
    StallLimits,
    version_or_problem,
    version_text,
)
from hvdp.transport.staged import DeviceState, StagedTransport, StreamOrder

_TURN_SECONDS = 0.002
_backoff = random.Random()  # not the global generator, which users seed
before_ending: set[Callable[[], None]] = set()
"""What must still be done, without NCCL, when unfinished work on the GPU ends the process."""


def synchronize(gpu: DeviceState, communicators: Sequence[Context]) -> None:
    """Wait for the collectives that are queued on the GPU, and raise if any was aborted."""
    if gpu.device is None:
        return
    # These will have passed too. Querying them would break another thread's capture of a graph.
    earlier = [(link, event) for link in links(communicators) for event in list(link.kept)]
    with gpu.device.side():
        done = gpu.device.record()
    done.synchronize()
    for link in links(communicators):
        link.check()
    for link, event in earlier:
        link.kept.pop(event, None)  # the watcher may sleep through several steps


def links(communicators: Iterable[Context]) -> list[StagedTransport]:
    """The transports for device arrays that have been opened so far."""
    found = (comm.transport.children.get(GPU) for comm in communicators)
    return [link for link in found if isinstance(link, StagedTransport)]


def note_adasum(comm: Context) -> None:
    """Call when Adasum meets GPU tensors, which Horovod first averages within each host."""
    if comm.gpu.ranks_share_hosts and comm.rank == 0 and comm.gpu.is_news("adasum"):
        notice(
            "Adasum combines all ranks here, while Horovod with NCCL first averages each host's. "
            "If this script multiplies its learning rate by hvd.local_size() for Adasum, as "
            "Horovod's examples do when hvd.nccl_built(), take that factor out."
        )


@contextmanager
def launching(request: Request, stream: StreamOrder) -> Iterator[Transport]:
    """The set's transport for device arrays, with the side stream current. All members enter.

    A joined rank that has no GPU gets the host's transport, and makes the same calls on that.
    """
    comm, device = request.comm, stream.device
    with _in_launch_order(comm):
        if device is None:
            _obstacle(comm, None)
            yield comm.transport
            return
        with device.side():
            link = comm.transport.children.get(GPU)
            link = link if isinstance(link, StagedTransport) else _connect(comm, device)
            with stream.launching(link, request):
                yield link


@contextmanager
def _in_launch_order(comm: Context) -> Iterator[None]:
    """NCCL can deadlock unless all GPUs meet their communicators' work in the same order.

    The world's launches are in order already. Another set launches only while all its members
    hold their lock and have seen equally many of the world's.
    """
    gpu = comm.gpu
    if comm.set_id == 0:
        with gpu.launch_lock:
            gpu.world_launches += 1
            yield
        return
    while True:
        held = gpu.launch_lock.acquire(timeout=_TURN_SECONDS)
        try:
            votes = comm.transport.exchange(b"%d" % gpu.world_launches if held else b"")
            if held and len(set(votes)) == 1:
                yield
                return
        finally:
            if held:
                gpu.launch_lock.release()
        sleep(_backoff.uniform(0, _TURN_SECONDS))


def _connect(comm: Context, device: Device) -> StagedTransport:
    host = comm.transport
    transport = StagedTransport(host, device)
    if comm.size > 1:
        obstacle, is_final = _obstacle(comm, device)
        if not is_final:
            return transport
        if not obstacle:
            if comm.gpu.is_on_one_host:
                # Or NCCL would listen on an outside address, even on one host.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            before_abort = partial(_before_abort, device)
            transport = NcclTransport(host, device, comm.abandon, _stall_limits(), before_abort)
    host.adopt(GPU, transport)  # first, so that one that fails to open is released too
    if isinstance(transport, NcclTransport):
        transport.open()
    log("INFO", f"Rank {comm.global_rank} uses for {device.name}: {transport.name}.")
    return transport


def _before_abort(device: Device, reason: str) -> None:
    """End the process, if the script could otherwise go on with what an abort leaves undefined.

    PyTorch queues its own kernels behind a collective, so a checkpoint that waits for the GPU would
    be written from them. TensorFlow and JAX wait on the host, and an elastic job restores a commit.
    """
    log("ERROR", f"Unfinished collectives on the GPU are aborted. {reason}")
    if not device.computes or elastic_client.current() or switch("HVDP_SURVIVE_NCCL_ABORT"):
        return
    for finish in list(before_ending):
        with suppress(ValueError):
            finish()
    fatal(
        f"Collectives on {device.name} cannot finish, so this process ends before it can use or "
        "save their undefined results. Restart from the last checkpoint."
    )


def _stall_limits() -> StallLimits:
    timeouts = Timeouts.from_environment()
    if not timeouts.check:
        return StallLimits()
    shutdown = timeouts.shutdown or math.inf
    frozen = min(FROZEN_SECONDS, shutdown + 2 * GRACE_SECONDS)
    return StallLimits(timeouts.warning, shutdown, frozen)


def _offer(device: Device | None) -> dict[str, Any] | None:
    if device is None:
        return None
    if switch("HVDP_NO_NCCL"):
        nccl: int | str = "HVDP_NO_NCCL is set"
    else:
        nccl = version_or_problem() if device.speaks_nccl else "the GPU is not NVIDIA's"
    # NCCL lets ranks share a GPU if this variable tells it that they are on different hosts.
    return {"gpu": f"{device.uuid} {os.environ.get('NCCL_HOSTID', '')}", "nccl": nccl}


def _obstacle(comm: Context, device: Device | None) -> tuple[str, bool]:
    """What keeps the set from using NCCL, if anything, and whether that answer is final."""
    answers = comm.transport.exchange(json.dumps(_offer(device)).encode())
    offers = dict(zip(comm.ranks, map(json.loads, answers), strict=True))
    absent = [rank for rank, offer in offers.items() if offer is None]
    if absent:
        obstacle = f"{name_ranks(absent)} joined before using a GPU (call hvd.join(device=...))"
    else:
        obstacle = _disagreement(offers)
    if obstacle and comm.rank == 0 and comm.gpu.is_news(obstacle):
        notice(f"GPU tensors pass through the host, which is slower than NCCL, because {obstacle}.")
    return obstacle, not absent


def _disagreement(offers: dict[int, dict[str, Any]]) -> str:
    libraries: dict[Any, list[int]] = {}
    gpus: dict[str, list[int]] = {}
    for rank, offer in offers.items():
        libraries.setdefault(offer["nccl"], []).append(rank)
        gpus.setdefault(offer["gpu"], []).append(rank)
    for problem, ranks in libraries.items():
        if isinstance(problem, str):
            return f"on {name_ranks(ranks)} {problem}"
    if len(libraries) > 1:
        found = [f"{version_text(code)} on {name_ranks(on)}" for code, on in libraries.items()]
        return f"NCCL's versions differ ({'; '.join(found)})"
    for ranks in gpus.values():
        if len(ranks) > 1:
            return f"{name_ranks(ranks)} share one GPU (give each its own, by hvd.local_rank())"
    return ""
