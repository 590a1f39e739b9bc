"""A rank's GPU: which transport each process set uses for it, and whose turn it is."""

from __future__ import annotations

import json
import os
import random
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from time import sleep
from typing import TYPE_CHECKING, Any

from hvdp.control.limits import switch
from hvdp.control.network import LOOPBACK
from hvdp.core.arrays import GPU
from hvdp.core.request import name_ranks
from hvdp.log import log, notice
from hvdp.transport.device import Device
from hvdp.transport.nccl import NcclTransport
from hvdp.transport.nccl_communicator import version_or_problem, version_text
from hvdp.transport.staged import LoneTransport, StagedTransport

if TYPE_CHECKING:
    from hvdp.core.engine import Engine
    from hvdp.core.lane import Lane

_TURN_SECONDS = 0.002
_backoff = random.Random()  # not the global generator, which users seed


class _Seat:
    def __init__(self) -> None:
        self.device: Device | None = None
        self.turn = threading.Lock()
        self.world_launches = 0
        self.notices: set[str] = set()


_seats: weakref.WeakKeyDictionary[Engine, _Seat] = weakref.WeakKeyDictionary()


def _seat(engine: Engine) -> _Seat:
    return _seats.get(engine) or _seats.setdefault(engine, _Seat())


def claimed(engine: Engine) -> Device | None:
    """The one GPU through which this rank communicates, if it has one yet."""
    return _seat(engine).device


def claim(engine: Engine, device: Device) -> Device:
    """Offer `device` for that role, and return the first that was offered."""
    seat = _seat(engine)
    seat.device = seat.device or device
    return seat.device


def settle(engine: Engine) -> None:
    """Wait for the collectives that are queued on the GPU, and raise if any was aborted."""
    device = claimed(engine)
    if device is None:
        return
    with device.side():
        done = device.record()
    done.synchronize()
    for lane in list(engine.lanes.values()):
        transport = lane.transport.companions.get(GPU)
        if isinstance(transport, StagedTransport):
            transport.check()


@contextmanager
def launching(lane: Lane, device: Device | None) -> Iterator[StagedTransport | None]:
    """The set's transport for device arrays, with the side stream current. All members enter.

    It is None on a joined rank that has no GPU, which makes the same calls on host arrays.
    """
    with _turn(lane):
        if device is None:
            _obstacle(lane, None)
            yield None
            return
        with device.side():
            transport = lane.transport.companions.get(GPU)
            yield transport if isinstance(transport, StagedTransport) else _connect(lane, device)


@contextmanager
def _turn(lane: Lane) -> Iterator[None]:
    """NCCL can deadlock unless all GPUs meet their communicators' work in the same order.

    The world's launches are in order already. Another set launches only while all its members
    hold their turn and have seen equally many of the world's.
    """
    seat = _seat(lane.engine)
    if lane.set_id == 0:
        with seat.turn:
            seat.world_launches += 1
            yield
        return
    while True:
        held = seat.turn.acquire(timeout=_TURN_SECONDS)
        try:
            votes = lane.transport.exchange(b"%d" % seat.world_launches if held else b"")
            if held and len(set(votes)) == 1:
                yield
                return
        finally:
            if held:
                seat.turn.release()
        sleep(_backoff.uniform(0, _TURN_SECONDS))


def _connect(lane: Lane, device: Device) -> StagedTransport:
    host = lane.transport
    if lane.size == 1:
        transport: StagedTransport = LoneTransport(host, device)
    else:
        obstacle, lasting = _obstacle(lane, device)
        if not lasting:
            return StagedTransport(host, device)
        if obstacle:
            transport = StagedTransport(host, device)
        else:
            if lane.engine.job.address == LOOPBACK:
                # Or NCCL would listen on an outside address, even on one host.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            transport = NcclTransport(host, device, lane.engine.abandon)
            transport.open()
    host.companions[GPU] = transport
    if lane.failure is not None:
        transport.abort(lane.failure)
    log("INFO", f"Rank {lane.engine.job.rank} uses for {device.name}: {transport.name}.")
    return transport


def _offer(device: Device | None) -> dict[str, Any] | None:
    if device is None:
        return None
    if switch("HVDP_NO_NCCL"):
        nccl: int | str = "HVDP_NO_NCCL is set"
    else:
        nccl = version_or_problem() if device.speaks_nccl else "the GPU is not NVIDIA's"
    return {"uuid": device.uuid, "nccl": nccl}


def _obstacle(lane: Lane, device: Device | None) -> tuple[str, bool]:
    """What keeps the set from using NCCL, if anything, and whether that answer is final."""
    answers = lane.transport.exchange(json.dumps(_offer(device)).encode())
    offers = dict(zip(lane.ranks, map(json.loads, answers), strict=True))
    absent = [rank for rank, offer in offers.items() if offer is None]
    if absent:
        obstacle = f"{name_ranks(absent)} joined before using a GPU (call hvd.join(device=...))"
    else:
        obstacle = _disagreement(offers)
    seat = _seat(lane.engine)
    if obstacle and lane.rank == 0 and obstacle not in seat.notices:
        seat.notices.add(obstacle)
        notice(f"GPU tensors pass through the host, which is slower than NCCL, because {obstacle}.")
    return obstacle, not absent


def _disagreement(offers: dict[int, dict[str, Any]]) -> str:
    libraries: dict[Any, list[int]] = {}
    gpus: dict[str, list[int]] = {}
    for rank, offer in offers.items():
        libraries.setdefault(offer["nccl"], []).append(rank)
        gpus.setdefault(offer["uuid"], []).append(rank)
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
