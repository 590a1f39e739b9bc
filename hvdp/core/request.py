"""One rank's part in one collective, from submission to result."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from hvdp.transport.base import Transport

if TYPE_CHECKING:
    from hvdp.core.lane import Lane

Key = tuple[str, int]
"""A name, and for unnamed calls their number (otherwise -1)."""
Signature = tuple[Any, ...]

KINDS: dict[str, type[Request]] = {}


class Request:
    """Subclasses say what ranks must agree on, and what to do once they have all arrived.

    `signature` is the kind followed by one value for each of `fields`; it must be equal on all
    ranks. `note` may differ, and every rank receives all the notes. Both are made of plain
    values (None, numbers, strings, bytes and tuples).
    """

    kind: ClassVar[str]
    fields: ClassVar[tuple[str, ...]] = ()
    joinable: ClassVar[bool] = False
    """Whether it goes ahead while some ranks are in `join()`."""

    lane: Lane
    key: Key
    signature: Signature
    note: Any = None
    fusion: Hashable = None
    """Requests that are ready together, and have the same value here, share one `run_fused`."""
    nbytes: int | None = None
    """What it moved, if the signature does not tell; for the timeline."""
    patient = False
    """Whether it should stay out of the background while the rank is busy computing."""
    done = False
    withdrawn = False
    absent: Sequence[int] = ()
    """The global ranks that had not submitted it, when a soft wait gave it up."""
    result: Any = None
    error: BaseException | None = None

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def run(self, transport: Transport, notes: Sequence[Any]) -> Any:
        """Do the work. A joined rank's note is None.

        A `MismatchError` fails only this request, so it must be raised on all ranks or on
        none, and between collectives. Any other error ends the job.
        """
        raise NotImplementedError

    def is_followed(self, notes: Sequence[Any]) -> bool:
        """Whether more is about to come, and may run beside it. All ranks must answer alike."""
        return False

    @classmethod
    def run_fused(cls, transport: Transport, requests: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    @classmethod
    def stand_in(cls, lane: Lane, key: Key, signature: Signature) -> Request:
        """What a joined rank runs in place of the request that it never made."""
        raise NotImplementedError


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
