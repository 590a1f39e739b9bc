"""Starts collectives under their full names, and the calls that involve no tensors."""

from __future__ import annotations

import threading
from contextlib import suppress
from time import sleep
from typing import Any, TypeVar

import numpy as np

from hvdp.core import runtime
from hvdp.core.collectives import Allgather, Broadcast, Gather, root_index
from hvdp.core.communicator import Communicator
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.request import Request
from hvdp.core.serving import Collect
from hvdp.errors import MismatchError, PeerError
from hvdp.transport.base import split

R = TypeVar("R", bound=Request)
T = TypeVar("T")
_RETRY_SECONDS = 0.005


def start(comm: Communicator, request: R, kind: str, name: str | None, wake: bool = True) -> R:
    """Submit as `<kind>.<name>`. Unnamed calls are numbered for each kind and process set."""
    comm.submit(request, f"{kind}.{'noname' if name is None else name}", name is None, wake)
    return request


def wait(request: Request) -> Any:
    return request.comm.wait(request)


def run(comm: Communicator, request: Request, kind: str, name: str | None) -> Any:
    """Submit and wait."""
    comm.submit(request, f"{kind}.{'noname' if name is None else name}", name is None, False)
    return comm.wait(request)


def gather(comm: Communicator, kind: str, value: T) -> dict[int, T]:
    """The members' plain values by global rank, without those in `join()`. All members call."""
    values = run(comm, Gather(value), kind, None)
    return {rank: each for rank, each in zip(comm.ranks, values, strict=True) if each is not None}


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return when every member has called this, or `join()`."""
    run(runtime.communicator(process_set), Gather(), "barrier", None)


def collect(comm: Communicator, name: str) -> list[Any] | None:
    """What each member offers under `name`, or None if they cannot be asked. One rank may call."""
    thread = threading.get_ident()
    if thread == comm.waits.training_thread and not (thread in comm.waits.by_thread or comm.forked):
        with suppress(PeerError):
            while name in comm.parts.offers:
                comm.submit(request := Collect(comm.parts, asks=True), name, wake=False)
                if (parts := comm.wait(request)) is not None:
                    return [comm.transport.signer.loads(part.data) for part in parts]
                sleep(_RETRY_SECONDS)
    return None


def _serialise(comm: Communicator, obj: Any) -> tuple[bytes | memoryview, Exception | None]:
    """A failure is sent as no bytes, so that the other ranks are not left waiting."""
    try:
        return comm.transport.signer.dumps(obj), None
    except Exception as error:
        return b"", error


def _unpicklable(kind: str, rank: int) -> MismatchError:
    return MismatchError(f"{kind} failed, because rank {rank} could not pickle its object.")


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's `obj`, on every member. All members call; the root gets its own object back."""
    comm = runtime.communicator(process_set)
    is_root = root_index(comm, root_rank) == comm.rank
    data, error = _serialise(comm, obj) if is_root else (b"", None)
    length = np.array(len(data))
    run(comm, Broadcast(comm, [length], [length], root_rank), "broadcast_object.size", name)
    if not length:
        raise error or _unpicklable("broadcast_object", root_rank)
    payload = np.frombuffer(data, np.uint8) if is_root else np.empty(int(length), np.uint8)
    run(comm, Broadcast(comm, [payload], [payload], root_rank), "broadcast_object", name)
    return obj if is_root else comm.transport.signer.loads(payload.data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Every member's `obj`, in rank order. All members call."""
    comm = runtime.communicator(process_set)
    data, error = _serialise(comm, obj)
    request = Allgather([np.frombuffer(data, np.uint8)])
    (joined,) = run(comm, request, "allgather_object", name)
    lengths = request.rows[0]
    if 0 in lengths:
        raise error or _unpicklable("allgather_object", comm.ranks[lengths.index(0)])
    return [comm.transport.signer.loads(part.data) for part in split(joined, lengths)]
