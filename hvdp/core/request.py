"""One rank's part in one collective, and the interfaces through which it sees its surroundings."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

from hvdp.core.settings import Settings
from hvdp.transport.base import Transport
from hvdp.transport.staged import DeviceState, StreamOrder

Key = tuple[str, int]
"""A name, and for unnamed calls their number (otherwise -1)."""
Signature = tuple[Any, ...]
V = TypeVar("V")
W = TypeVar("W")

KINDS: dict[str, type[Request]] = {}


def members(mask: int) -> Iterator[int]:
    """The places in a communicator, in order, of the ranks that have a bit in `mask`."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Metadata(Sequence[Any]):
    """What each rank said, or None for one in `join()`.

    Ranks that said the same mostly share one of the `groups`, each a value and a mask of ranks.
    Code that runs in every step reads those, since their number does not grow with the job.
    """

    __slots__ = ("_each", "_size", "groups", "total")

    def __init__(self, groups: list[tuple[Any, int]], size: int, total: int = 0) -> None:
        self.groups, self._size = groups, size
        self.total = total
        """The sum of the requests' `count`."""
        self._each: list[Any] | None = None

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, at: Any) -> Any:
        return self._expanded()[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._expanded())

    def _expanded(self) -> list[Any]:
        if self._each is None:
            each = [None] * self._size
            for value, ranks in self.groups:
                if not ranks & (ranks - 1):
                    each[ranks.bit_length() - 1] = value
                elif ranks.bit_count() == self._size:
                    each = [value] * self._size
                else:
                    for at in members(ranks):
                        each[at] = value
            self._each = each
        return self._each


NO_METADATA = Metadata([], 0)


class ByRank(Mapping[int, V]):
    """Values by global rank, kept as `Metadata` keeps them. Ranks in `join()` have none."""

    def __init__(self, groups: Iterable[tuple[V, int]] = (), ranks: Sequence[int] = ()) -> None:
        """`ranks` are the communicator's."""
        # Timing decides in which order the groups arrive, and must decide nothing else.
        self.groups = sorted(groups, key=lambda group: group[1] & -group[1])
        self.distinct = [value for value, _ in self.groups]
        """Each value at least once, in the order of its first rank."""
        self.mask = sum([mask for _, mask in self.groups])
        self._ranks = ranks
        self._each: dict[int, V] | None = None

    def map(self, function: Callable[[V], W]) -> ByRank[W]:
        return ByRank([(function(value), mask) for value, mask in self.groups], self._ranks)

    def where(self, test: Callable[[V], object]) -> list[int]:
        """The ranks whose value passes."""
        mask = sum([mask for value, mask in self.groups if test(value)])
        if mask.bit_count() == len(self._ranks):
            return list(self._ranks)
        return [self._ranks[at] for at in members(mask)]

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __getitem__(self, rank: int) -> V:
        return self._expanded()[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._expanded())

    def _expanded(self) -> dict[int, V]:
        if self._each is None:
            values = Metadata(self.groups, len(self._ranks))
            self._each = {self._ranks[at]: values[at] for at in members(self.mask)}
        return self._each


class Request:
    """Subclasses say what ranks must agree on, and what to do once they have all arrived.

    `signature` is the kind followed by one value for each of `fields`; it must be equal on all
    ranks. `metadata` may differ, and every rank receives that of all. Both are made of plain
    values (None, numbers, strings, bytes and tuples).

    The caller owns a request until it submits it and once it is `done`. In between, only the
    thread that makes progress on its communicator, or the sender that runs it, may touch it.
    """

    kind: ClassVar[str]
    fields: ClassVar[tuple[str, ...]] = ()
    joinable: ClassVar[bool] = False
    """Whether it goes ahead while some ranks are in `join()`."""

    signature: Signature
    metadata: Any = None
    count = 0
    """A number that is summed over the ranks on the way. It must not change once submitted."""
    fusion: Hashable = None
    """Requests that are ready together, and have the same value here, share one `run_fused`."""
    stream: StreamOrder | None = None
    """Set if it runs on the GPU. It is then `done` as soon as its work is on the side stream."""
    nbytes: int | None = None
    """What it moved, if the signature does not tell; for the timeline."""
    shown_as = ""
    """What the timeline calls it, if not its `kind`."""
    fits_in_negotiation_message = False
    """Whether `run` needs nothing but the ranks' metadata, in any sequence, and cannot fail."""
    deferred = False
    """Whether it should stay out of the background while the rank is busy computing."""
    on_done: Callable[[], None] | None = None
    """Called under the communicator's lock, so it must not communicate or raise."""
    on_slow: Callable[[float], None] | None = None
    """Called now and then by a thread that waits for it, with the seconds that it has waited."""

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
        if self.on_done:
            self.on_done()

    def run(self, transport: Transport, metadata: Metadata) -> Any:
        """Do the work.

        A `MismatchError` fails only this request, so it must be raised on all ranks or on
        none, and between collectives. Any other error ends the job.
        """
        raise NotImplementedError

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
