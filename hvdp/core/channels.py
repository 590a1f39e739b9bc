"""Keeps a network busy: while one bucket is packed or negotiated, another is on the wire.

A channel is a thread with a transport of its own. All ranks hand the same requests to the same
channels in the same order.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdp.core.request import Request
from hvdp.core.tracer import clock
from hvdp.errors import MismatchError, PeerError
from hvdp.transport.background import in_background
from hvdp.transport.base import SLICE_SECONDS, Transport
from hvdp.transport.scheduling import take_short_turns

if TYPE_CHECKING:
    from hvdp.core.lane import Lane

_COUNT = 2


@dataclass
class Transfer:
    request: Request
    notes: Sequence[Any]
    began: float = 0.0
    ended: float = 0.0
    """0 until it has stopped touching the request's arrays."""
    result: Any = None
    error: BaseException | None = None


def _close_if_connected(outcome: Future[Transport]) -> None:
    if outcome.exception() is None:
        outcome.result().close()


class Channels:
    """Used by the thread that drives `lane`. They connect when they are first needed."""

    def __init__(
        self, lane: Lane, connect: Callable[[str], Transport], on_end: Callable[[], None]
    ) -> None:
        self.transfers: list[Transfer] = []
        """All that were started since the list was last cleared."""
        self._lane, self._connect, self._on_end = lane, connect, on_end
        self._queues: list[queue.SimpleQueue[Transfer | None]] = []
        self._threads: list[threading.Thread] = []

    def start(self, request: Request, notes: Sequence[Any]) -> None:
        number = len(self.transfers) % _COUNT
        if number == len(self._queues):
            self._open(f"channel-{number}")
        self.transfers.append(Transfer(request, notes))
        self._queues[number].put(self.transfers[-1])

    def are_idle(self) -> bool:
        return all(transfer.ended for transfer in self.transfers[-_COUNT:])

    def _open(self, name: str) -> None:
        lane, transport = self._lane, self._connect_unless_failed(name)
        transport.urgent = False
        lane.transport.companions[name] = transport
        if lane.failure is not None:
            transport.abort(lane.failure)
        self._queues.append(queue.SimpleQueue())
        work = (transport, self._queues[-1])
        thread = threading.Thread(target=self._serve, args=work, name=f"hvdp-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _connect_unless_failed(self, name: str) -> Transport:
        """Connecting waits for ever for a peer that has given up, so another thread does it."""
        outcome = in_background("hvdp-connect", lambda: self._connect(name))
        while not wait([outcome], SLICE_SECONDS).done:
            if self._lane.failure is not None:
                outcome.add_done_callback(_close_if_connected)
                raise PeerError(self._lane.failure)
        return outcome.result()

    def _serve(self, transport: Transport, inbox: queue.SimpleQueue[Transfer | None]) -> None:
        take_short_turns()
        while transfer := inbox.get():
            self._run(transport, transfer)
            del transfer  # an idle thread must not keep gradients alive
            self._on_end()

    def _run(self, transport: Transport, transfer: Transfer) -> None:
        transfer.began = clock()
        try:
            if self._lane.failure is not None:
                raise PeerError(self._lane.failure)
            with np.errstate(all="ignore"):
                transfer.result = transfer.request.run(transport, transfer.notes)
        except Exception as error:
            transfer.error = error
            # The driver may be in an exchange that peers who wait for this will never enter.
            if isinstance(error, PeerError):
                self._lane.fail(str(error))
            elif not isinstance(error, MismatchError):
                self._lane.engine.abandon(error)
        finally:
            transfer.ended = clock()

    def close(self) -> None:
        """End the threads, which is quick once the lane has failed."""
        threads, self._threads = self._threads, []
        for inbox in self._queues:
            inbox.put(None)
        for thread in threads:
            thread.join()
        self.transfers.clear()
