"""Brings all ranks' residuals into one checkpoint, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from hvdp.compression.codec import Codec
from hvdp.compression.feedback import CodecHook, Users, check_version
from hvdp.compression.residuals import VERSION
from hvdp.core import calls, runtime
from hvdp.core.collectives import Alltoall, root_index
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.gradients.reducer import GradientReducer
from hvdp.transport.base import split

__all__ = ["compression_state", "load_compression_state"]


def _gather(value: Any, to: int | None, process_set: ProcessSet) -> list[Any]:
    """Every member's value on rank `to`, or on all; elsewhere nothing."""
    if to is None:
        return calls.allgather_object(value, "compression_state", process_set)
    comm = runtime.communicator(process_set)
    root, signer = root_index(comm, to), comm.transport.signer
    data = np.frombuffer(signer.dumps(value), np.uint8)
    splits = [len(data) * (rank == root) for rank in range(comm.size)]
    joined, lengths = calls.run(comm, Alltoall(comm, data, splits), "compression_state", None)
    return [signer.loads(part.data) for part in split(joined, lengths.tolist()) if len(part)]


def consolidate(reducer: GradientReducer, to: int | None = 0) -> None:
    """Until the next step, `state_dict()` on rank `to` has every rank's state. All members call.

    With `to=None` every rank's has.
    """
    hook = reducer.hook
    if isinstance(hook, CodecHook) and reducer.bind() is not None:
        saved = _gather(hook.residuals.save(alone=True), to, reducer.process_set)
        hook.residuals.hold_all(saved)


def _users(compression: Any) -> Users:
    if isinstance(compression, Codec):
        return Users.of(compression)
    is_class = isinstance(compression, type) and issubclass(compression, Codec)
    if is_class or not (compression is None or hasattr(compression, "decompress")):
        raise ValueError(
            "Pass the very object that was given as `compression=`, such as the result of "
            f"Compression.topk(), not {compression!r}."
        )
    return Users()  # it keeps no state


def compression_state(
    compression: Any, to: int | None = 0, process_set: ProcessSet = global_process_set
) -> dict[str, Any] | None:
    """All ranks' state in the optimizers and tapes that use `compression`. All members call.

    Rank `to` (None: every rank) gets NumPy arrays and plain values, and the others None.
    """
    users = _users(compression)
    ranks = _gather([hook.state_dict() for hook in users.live()], to, process_set)
    if not ranks:
        return None
    states = [
        {**each[0], "ranks": {rank: part for one in each for rank, part in one["ranks"].items()}}
        for each in zip(*ranks, strict=False)
    ]
    return {"version": VERSION, "users": states + users.pending}


def load_compression_state(compression: Any, state: dict[str, Any]) -> None:
    """Restore `compression_state`, on one rank or on all, before or after wrapping.

    The number of ranks may have changed. Optimizers and tapes are told apart by the order in which
    they first reduce.
    """
    users = _users(compression)
    if not (isinstance(state, dict) and "users" in state):
        raise ValueError(f"Expected a result of compression_state, not a {type(state).__name__}.")
    check_version(state)
    users.load(state["users"])
