"""Finds weights that differ between ranks, which no collective would ever complain about."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hvdp.core import runtime
from hvdp.core.arrays import GPU, Array, contiguous, flat
from hvdp.core.mismatch import who_sent
from hvdp.core.process_sets import ProcessSet
from hvdp.environ import switch
from hvdp.errors import MismatchError
from hvdp.gradients.buckets import TensorSpec
from hvdp.log import log, name_ranks, notice
from hvdp.transport.base import as_bytes

SAMPLED = 4
"""How many values of each weight the automatic check compares."""
_AFTER_STEPS = 2  # scripts may broadcast after the first
_LONGEST_INTERVAL = 128
_TOLERANCE = 1e-3
_GPU_TOLERANCE = 1e-2  # a GPU may round an update differently on each rank, even to bfloat16
_MOST_NAMED = 20
_REMEDY = (
    "Broadcast the weights from one rank at the start, after loading a checkpoint and after "
    "join(): broadcast_parameters, broadcast_variables or BroadcastGlobalVariablesCallback."
)
_USUAL_CAUSES = (
    "Something changes them on each rank's own data or random numbers: a gradient changed after it "
    "was reduced, an update outside step(), a learning rate or optimizer state that differs, or a "
    "checkpoint loaded on one rank and not broadcast."
)


def compare(named: Iterable[tuple[str, Array]], process_set: ProcessSet) -> None:
    """Raises `MismatchError` on all members unless their arrays are the same, bit for bit."""
    comm = runtime.communicator(process_set)
    mine = [(name, _digest(array)) for name, array in named]
    if not mine:
        raise ValueError("check_replicas found no weights. Build the model first.")
    whole = hashlib.sha256(b"".join(digest for _, digest in mine)).digest()[:16]
    if len(set(comm.gather("check_replicas", whole).values())) == 1:
        return
    everyone = comm.gather("check_replicas.details", tuple(mine))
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


def _between(sides: Iterable[Sequence[int]]) -> str:
    return " and ".join(map(name_ranks, sides))


def describe_difference(samples: Mapping[int, bytes], specs: Sequence[TensorSpec]) -> str:
    """Which weights differ between which ranks, if any do. `samples` is by global rank."""
    if {len(each) for each in samples.values()} != {4 * SAMPLED * len(specs)}:
        return ""  # the buckets report models that differ in form
    rows = np.stack([np.frombuffer(each, np.float32) for each in samples.values()])
    values = rows.reshape(len(samples), len(specs), SAMPLED)
    is_coarse = [spec.device == GPU or spec.dtype.endswith("16") for spec in specs]
    tolerance = np.where(is_coarse, _GPU_TOLERANCE, _TOLERANCE)[:, None]
    with np.errstate(all="ignore"):
        size = np.fmax.reduce(np.abs(values), axis=(0, 2), keepdims=True)
        apart = (np.abs(values - values[0]) > tolerance * size).any(axis=2)
    names = [spec.name for spec, odd in zip(specs, apart.any(axis=0), strict=True) if odd]
    if not names:
        return ""
    ranks = [rank for rank, odd in zip(samples, apart.any(axis=1), strict=True) if odd]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    sides = _between([[min(samples)], ranks])
    return f"{', '.join(map(repr, names[:3]))}{more} differ between {sides}"


def pack_sample(weights: Sequence[Any]) -> bytes:
    """The first values of each weight, which is None or something that NumPy can read."""
    values = np.full((len(weights), SAMPLED), np.nan, np.float32)
    for row, weight in zip(values, weights, strict=True):
        if weight is not None:
            head = np.real(np.asarray(weight).flat[:SAMPLED])
            row[: len(head)] = head
    return values.tobytes()


class ReplicaCheck:
    """Compares a few values of an optimizer's weights, after steps 2, 4, ... 128, 256, 384, ...

    They travel in the metadata of one bucket, so no collective is added. Replicas that were never
    equal lack a broadcast, and get a warning. Replicas that were equal and part get an error.
    `judge` runs on the thread that runs that bucket, while the training thread leaves this alone.
    """

    def __init__(self) -> None:
        self._read: Callable[[int], Any] | None = None
        self._suspect = ""
        self._warned = False
        self.restart()

    def read_with(self, read: Callable[[int], Any]) -> None:
        """`read` gives at least the first `SAMPLED` values of the weight at an index, or None."""
        self._read = read

    def suspect(self, cause: str) -> None:
        """Say what the loop has done that is likely to be the cause, if the replicas part."""
        self._suspect = cause

    def restart(self) -> None:
        """Forget what was seen, since the ranks or the weights are no longer the same ones."""
        self.next_step = 0
        """No sample is due before so many steps."""
        self.has_samples = False
        """Whether there are any to send. The first ones wait, since they only tell the cause."""
        self.failure = ""
        self._samples: list[list[Any]] = []
        self._was_equal = False

    def excuse(self) -> None:
        """The ranks have stepped on their own gradients on purpose, as in local SGD."""
        self.restart()
        self._warned = True

    def take(self, steps: int, count: int, skip: bool = False) -> None:
        """Sample `count` weights as they are after so many steps, unless they may differ now."""
        if steps < self.next_step or self._read is None:
            return
        doubled = 1 << steps.bit_length()
        self.next_step = min(doubled, (steps // _LONGEST_INTERVAL + 1) * _LONGEST_INTERVAL)
        if skip or (steps & (steps - 1) and steps % _LONGEST_INTERVAL):
            return
        try:
            weights = list(map(self._read, range(count)))
        except Exception as error:  # a check must never be what stops the training
            log("INFO", f"The replicas are not compared, since a weight is unreadable: {error}")
            return
        # An array may be a view of the weight, which is about to change.
        self._samples.append([w.copy() if isinstance(w, np.ndarray) else w for w in weights])
        self.has_samples = steps >= _AFTER_STEPS

    def outgoing(self) -> tuple[bytes, ...]:
        return tuple(map(pack_sample, self._samples))

    def judge(
        self, rank: int, sent: Mapping[int, Sequence[bytes]], specs: Sequence[TensorSpec]
    ) -> None:
        """`sent` has each `outgoing` by global rank, of which `rank` is this one."""
        self._samples, self.has_samples = [], False
        if len(sent) < 2 or len(set(map(len, sent.values()))) > 1:
            return
        *earlier, latest = (
            describe_difference(dict(zip(sent, samples, strict=True)), specs)
            for samples in zip(*sent.values(), strict=True)
        )
        parted = self._was_equal or not all(earlier)
        self._was_equal = not latest
        if not latest:
            return
        if parted:
            text = f"The replicas were equal, and have diverged: {latest}. "
            text += self._suspect or _USUAL_CAUSES
            if not switch("HVDP_ALLOW_DIVERGENCE"):
                self.failure = f"{text} If that is intended, set HVDP_ALLOW_DIVERGENCE=1."
                self._warned = True
                return
        else:
            text = f"The ranks are training different models: {latest}. {_REMEDY}"
        if not self._warned and min(sent) == rank:
            notice(f"{text} hvd.check_replicas(model) compares every value.")
        self._warned = True

    def take_failure(self) -> str:
        failure, self.failure = self.failure, ""
        return failure
