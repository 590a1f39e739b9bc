"""Runs the requests that all ranks have agreed on: at once, fused, or in a pool of threads.

The pool keeps a network busy: while one bucket is packed or negotiated, another is on the wire.
Each of its threads has a transport of its own, and all ranks hand the same requests to the same
threads in the same order.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from hvdp.core import devices
from hvdp.core.request import Context, Metadata, Request
from hvdp.errors import MismatchError, PeerError
from hvdp.threads import in_background
from hvdp.transport.base import SLICE_SECONDS, Transport
from hvdp.transport.scheduling import take_short_turns

_POOL_THREADS = 2


@dataclass(slots=True)
class Execution:
    request: Request
    metadata: Metadata
    began: float = 0.0
    ended: float = 0.0
    """0 until it has stopped touching the request's arrays."""
    result: Any = None
    error: BaseException | None = None

    def run(self, transport: Transport) -> None:
        request, began = self.request, perf_counter()
        try:
            if request.stream is None:
                result = request.run(transport, self.metadata)
            else:
                with devices.launching(request, request.stream) as link:
                    result = request.run(link, self.metadata)
        except MismatchError as error:
            self.end(began, None, error)
        else:
            self.end(began, result)

    def end(self, began: float, result: Any, error: BaseException | None = None) -> None:
        self.began, self.result, self.error = began, result, error
        self.ended = perf_counter()  # last, since another thread watches it


class Executor:
    """Belongs to the thread that makes progress on `comm`.

    A thread of the pool touches only the `Execution` that it was handed.
    """

    def __init__(
        self,
        comm: Context,
        connect: Callable[[str], Transport],
        complete: Callable[[Execution], None],
        on_pool_progress: Callable[[], None],
    ) -> None:
        self.pooled: list[Execution] = []
        """All that went to the pool since `complete_pooled`."""
        self._comm, self._connect = comm, connect
        self._complete, self._on_pool_progress = complete, on_pool_progress
        self._queues: list[queue.SimpleQueue[Execution | None]] = []
        self._threads: list[threading.Thread] = []

    def run(self, executions: Iterable[Execution]) -> None:
        """Each is complete on return, unless it went to the pool."""
        transport = self._comm.transport
        fused: dict[Hashable, list[Execution]] = {}
        with np.errstate(all="ignore"):  # an overflow is the user's result, not our warning
            for each in executions:
                if transport.wants_pool and each.request.can_overlap(each.metadata):
                    self._hand_to_pool(each)
                elif each.request.fusion is not None:
                    fused.setdefault(each.request.fusion, []).append(each)
                else:
                    each.run(transport)
                    self._complete(each)
            for group in fused.values():
                self._run_fused(group)

    def _run_fused(self, group: Sequence[Execution]) -> None:
        requests, began = [each.request for each in group], perf_counter()
        results = requests[0].run_fused(self._comm.transport, requests)
        for each, result in zip(group, results, strict=True):
            each.end(began, result)
            self._complete(each)

    def is_pool_idle(self) -> bool:
        return all(each.ended for each in self.pooled[-_POOL_THREADS:])

    def complete_pooled(self) -> None:
        """Call once the pool is idle."""
        for each in self.pooled:
            self._complete(each)
        self.pooled.clear()

    def _hand_to_pool(self, execution: Execution) -> None:
        number = len(self.pooled) % _POOL_THREADS
        if number == len(self._queues):
            self._add_thread(f"pool-{number}")
        self.pooled.append(execution)
        self._queues[number].put(execution)

    def _add_thread(self, name: str) -> None:
        transport = self._connect_unless_failed(name)
        self._comm.transport.adopt(name, transport)
        transport.set_spinning(False)
        self._queues.append(queue.SimpleQueue())
        work = (transport, self._queues[-1])
        thread = threading.Thread(target=self._serve, args=work, name=f"hvdp-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _connect_unless_failed(self, name: str) -> Transport:
        """Connecting waits for ever for a peer that has given up, so another thread does it."""
        outcome = in_background("hvdp-connect", lambda: self._connect(name))
        while not wait([outcome], SLICE_SECONDS).done:
            if self._comm.failure is not None:
                outcome.add_done_callback(_close_if_connected)
                raise PeerError(self._comm.failure)
        return outcome.result()

    def _serve(self, transport: Transport, inbox: queue.SimpleQueue[Execution | None]) -> None:
        take_short_turns()
        while execution := inbox.get():
            try:
                if self._comm.failure is not None:
                    raise PeerError(self._comm.failure)
                with np.errstate(all="ignore"):
                    execution.run(transport)
            except Exception as error:
                # The progress thread may be in an exchange that the peers will never enter.
                if isinstance(error, PeerError):
                    self._comm.fail(str(error))
                else:
                    self._comm.abandon(error)
                execution.end(0.0, None, error)
            del execution  # an idle thread must not keep gradients alive
            self._on_pool_progress()

    def close(self) -> None:
        """End the pool's threads, which is quick once the communicator has failed."""
        threads, self._threads = self._threads, []
        for inbox in self._queues:
            inbox.put(None)
        for thread in threads:
            thread.join()
        self.pooled.clear()


def _close_if_connected(outcome: Future[Transport]) -> None:
    if outcome.exception() is None:
        outcome.result().close()
