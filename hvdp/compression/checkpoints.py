"""Brings all ranks' residuals into one checkpoint."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from hvdp.compression.feedback import CodecReducer
from hvdp.core import calls
from hvdp.core.collectives import Alltoall, root_index
from hvdp.core.gradients import GradientExchange
from hvdp.transport.base import split


def consolidate(exchange: GradientExchange, to: int | None = 0) -> None:
    """Until the next step, `state_dict()` on rank `to` has every rank's state. All members call.

    With `to=None` every rank's has.
    """
    reducer = exchange.reducer
    if not isinstance(reducer, CodecReducer) or (lane := exchange.bind()) is None:
        return
    mine = reducer.memory.save(alone=True)
    saved: list[Any]
    if to is None:
        saved = calls.allgather_object(mine, exchange.name, exchange.process_set)
    else:
        root = root_index(lane, to)
        data = np.frombuffer(pickle.dumps(mine, 5), np.uint8)
        splits = [len(data) * (rank == root) for rank in range(lane.size)]
        joined, lengths = calls.run(
            lane, Alltoall(lane, data, splits), "consolidate", exchange.name
        )
        if lane.rank != root:
            return
        saved = [pickle.loads(part.data) for part in split(joined, lengths.tolist())]
    reducer.memory.hold_all(saved)
