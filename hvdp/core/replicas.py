"""Finds weights that differ between ranks, which no collective would ever complain about."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hvdp.core import runtime
from hvdp.core.arrays import Array, contiguous, flat
from hvdp.core.buckets import Slot
from hvdp.core.lane import Lane
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import name_ranks
from hvdp.errors import MismatchError
from hvdp.log import log, notice
from hvdp.transport.base import as_bytes

SAMPLED = 4
"""How many values of each weight the automatic check compares."""
_AFTER_STEPS = 2  # scripts may broadcast after the first
_TOLERANCE = 1e-2  # a GPU may round an update differently on each rank, even to bfloat16
_MOST_NAMED = 20
_REMEDY = (
    "Broadcast the weights from one rank at the start, after loading a checkpoint and after "
    "join(): broadcast_parameters, broadcast_variables or BroadcastGlobalVariablesCallback."
)


def compare(named: Iterable[tuple[str, Array]], process_set: ProcessSet) -> None:
    """Raises `MismatchError` on all members unless their arrays are the same, bit for bit."""
    lane = runtime.lane(process_set)
    mine = [(name, _digest(array)) for name, array in named]
    if not mine:
        raise ValueError("check_replicas found no weights. Build the model first.")
    whole = hashlib.sha256(b"".join(digest for _, digest in mine)).digest()[:16]
    if len(set(_gather(lane, "check_replicas", whole).values())) == 1:
        return
    everyone = _gather(lane, "check_replicas.details", tuple(mine))
    counts = {rank: len(each) for rank, each in everyone.items()}
    if len(set(counts.values())) > 1:
        raise MismatchError(f"The replicas have different numbers of weights: {who_sent(counts)}.")
    lines = []
    for at, (name, _) in enumerate(next(iter(everyone.values()))):
        sides: dict[bytes, list[int]] = {}
        for rank, each in everyone.items():
            sides.setdefault(each[at][1], []).append(rank)
        if len(sides) > 1:
            lines.append(f"  {name!r} differs between {_between(sides.values())}")
    head = f"The replicas differ in {len(lines)} of {len(mine)} weights:"
    more = [f"  and {len(lines) - _MOST_NAMED} more"] if len(lines) > _MOST_NAMED else []
    raise MismatchError("\n".join([head, *lines[:_MOST_NAMED], *more, _REMEDY]))


def _digest(array: Array) -> bytes:
    array = contiguous(array)
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    digest.update(as_bytes(flat(array)).data)
    return digest.digest()[:8]


def _gather(lane: Lane, name: str, value: Any) -> dict[int, Any]:
    """By global rank, without the ranks that are in `join()`."""
    values = zip(lane.ranks, lane.engine.gather(name, value, lane.set_id), strict=True)
    return {rank: each for rank, each in values if each is not None}


def _between(sides: Iterable[Sequence[int]]) -> str:
    return " and ".join(map(name_ranks, sides))


class EarlyCheck:
    """Warns, once, if an optimizer's weights differ between ranks early in training.

    A few values of each weight travel in the note of one bucket, so no collective is added.
    """

    def __init__(self) -> None:
        self.read: Callable[[int], Any] | None = None
        """Gives at least the first `SAMPLED` values of a slot's weight, or None."""
        self.done = False

    def sample(self, lane: Lane, steps: int, slots: Sequence[Slot]) -> bytes | None:
        if self.read is None or steps < _AFTER_STEPS or lane.engine.broadcast_to_come:
            return None
        values = np.full((len(slots), SAMPLED), np.nan, np.float32)
        try:
            for index, row in enumerate(values):
                if (weight := self.read(index)) is not None:
                    head = np.real(np.asarray(weight).flat[:SAMPLED])
                    row[: len(head)] = head
        except Exception as error:  # advice must never stop the training
            log("INFO", f"The replicas are not compared, since a weight is unreadable: {error}")
            self._finish()
            return None
        return values.tobytes()

    def judge(self, lane: Lane, samples: Mapping[int, bytes], slots: Sequence[Slot]) -> None:
        """`samples` is by global rank, from those ranks that sent one. The first of them warns."""
        self._finish()
        if min(samples) != lane.engine.job.rank or len(set(map(len, samples.values()))) > 1:
            return
        rows = np.stack([np.frombuffer(each, np.float32) for each in samples.values()])
        values = rows.reshape(len(samples), -1, SAMPLED)
        with np.errstate(all="ignore"):
            size = np.fmax.reduce(np.abs(values), axis=(0, 2), keepdims=True)
            apart = (np.abs(values - values[0]) > _TOLERANCE * size).any(axis=2)
        names = [slot.name for slot, odd in zip(slots, apart.any(axis=0), strict=False) if odd]
        if names:
            ranks = [rank for rank, odd in zip(samples, apart.any(axis=1), strict=True) if odd]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            notice(
                f"The ranks are training different models: {', '.join(map(repr, names[:3]))}{more} "
                f"differ between {_between([[min(samples)], ranks])}. {_REMEDY} "
                "hvd.check_replicas(model) compares every value."
            )

    def _finish(self) -> None:
        self.done, self.read = True, None
