"""One rank's part in one collective, and the interfaces through which it sees its surroundings."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Protocol

from hvdp.core.settings import Settings
from hvdp.transport.base import Transport
from hvdp.transport.staged import DeviceState, StreamOrder

Key = tuple[str, int]
"""A name, and for unnamed calls their number (otherwise -1)."""
Signature = tuple[Any, ...]

KINDS: dict[str, type[Request]] = {}


class Request:
    """Subclasses say what ranks must agree on, and what to do once they have all arrived.

    `signature` is the kind followed by one value for each of `fields`; it must be equal on all
    ranks. `metadata` may differ, and every rank receives that of all. Both are made of plain
    values (None, numbers, strings, bytes and tuples).

    The caller owns a request until it submits it and once it is `done`. In between, only the
    thread that makes progress on its communicator, or one of that thread's pool, may touch it.
    """

    kind: ClassVar[str]
    fields: ClassVar[tuple[str, ...]] = ()
    joinable: ClassVar[bool] = False
    """Whether it goes ahead while some ranks are in `join()`."""

    signature: Signature
    metadata: Any = None
    fusion: Hashable = None
    """Requests that are ready together, and have the same value here, share one `run_fused`."""
    stream: StreamOrder | None = None
    """Set if it runs on the GPU. It is then `done` as soon as its work is on the side stream."""
    nbytes: int | None = None
    """What it moved, if the signature does not tell; for the timeline."""
    deferred = False
    """Whether it should stay out of the background while the rank is busy computing."""

    # The rest is its status, as in MPI. The communicator sets it by the next three methods.
    comm: Context
    key: Key
    done = False
    cancelled = False
    absent: Sequence[int] = ()
    """If it was cancelled, the global ranks that had not submitted it."""
    result: Any = None
    error: BaseException | None = None

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def attach(self, comm: Context, key: Key) -> None:
        self.comm, self.key = comm, key

    def mark_cancelled(self, absent: Sequence[int]) -> None:
        self.cancelled, self.absent = True, absent

    def mark_done(self, result: Any, error: BaseException | None) -> None:
        self.result, self.error, self.done = result, error, True

    def run(self, transport: Transport, metadata: Sequence[Any]) -> Any:
        """Do the work. `metadata` has an entry for each rank, which is None if that has joined.

        A `MismatchError` fails only this request, so it must be raised on all ranks or on
        none, and between collectives. Any other error ends the job.
        """
        raise NotImplementedError

    def can_overlap(self, metadata: Sequence[Any]) -> bool:
        """Whether to run it in the pool, so that the request expected next can start meanwhile.

        All ranks must give the same answer.
        """
        return False

    @classmethod
    def run_fused(cls, transport: Transport, requests: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    @classmethod
    def shadow(cls, comm: Context, key: Key, signature: Signature) -> Request:
        """What a joined rank runs in place of the request that it never made."""
        raise NotImplementedError


class Context(Protocol):
    """What a request and the layers below the communicator may use of it."""

    set_id: int
    ranks: list[int]
    rank: int
    size: int
    global_rank: int
    settings: Settings
    transport: Transport
    """For host arrays."""
    gpu: DeviceState
    observer: Observer | None
    cycles: int
    executing: bool
    failure: str | None

    def wait(self, request: Request) -> Any: ...

    def cancel(self, request: Request) -> None: ...

    def fail(self, reason: str) -> None: ...

    def abandon(self, error: BaseException) -> None: ...


class Observer(Protocol):
    """Is told what the communicators do. Any thread may call it."""

    def submitted(self, request: Request) -> None: ...

    def ran(self, request: Request, began: float, ended: float) -> None: ...

    def waited(self, request: Request, seconds: float) -> None: ...

    def stepped(self, name: str) -> None: ...

    def outgoing(self, comm: Context) -> object:
        """Plain values to add to this rank's next message."""

    def incoming(self, comm: Context, sent: float, traces: Sequence[Any]) -> None:
        """Takes every rank's `outgoing`, and the time at which this rank sent its own."""


def label(key: Key) -> str:
    name, number = key
    return name if number < 0 else f"{name}.{number}"


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', or 'ranks 0-2, 5'."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"
