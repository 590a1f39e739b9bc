"""Threads that run collectives with no negotiation, each on a transport of its own.

They keep a network busy beside the backward pass, while other collectives go on. All ranks must
hand the same work to the same threads in the same order. So threads are leased and given back
only by a negotiated request as it runs, which happens in one order on all ranks.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import numpy as np

from hvdp.core.request import Context
from hvdp.errors import MismatchError, PeerError
from hvdp.threads import in_background
from hvdp.transport.base import SLICE_SECONDS, Transport
from hvdp.transport.scheduling import take_short_turns

Work = Callable[[Transport], None]


class Sender:
    def __init__(self, comm: Context, name: str, transport: Transport) -> None:
        self._comm, self._transport = comm, transport
        self._inbox: queue.SimpleQueue[tuple[Work, Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"hvdp-{name}", daemon=True)
        self._thread.start()

    def send(self, work: Work) -> Future[None]:
        sent: Future[None] = Future()
        self._inbox.put((work, sent))
        return sent

    def _serve(self) -> None:
        take_short_turns()
        self._transport.set_spinning(False)
        while work := self._inbox.get():
            self._run(*work)
            del work  # an idle thread must not keep gradients alive

    def _run(self, work: Work, sent: Future[None]) -> None:
        comm = self._comm
        try:
            if comm.failure is not None:
                raise PeerError(comm.failure)
            with np.errstate(all="ignore"):
                work(self._transport)
        except Exception as error:
            # The thread that makes progress may be in an exchange that the peers will never enter.
            if isinstance(error, PeerError):
                comm.fail(str(error))
            elif not isinstance(error, MismatchError):
                comm.abandon(error)
            sent.set_exception(PeerError(comm.failure) if comm.failure else error)
        else:
            sent.set_result(None)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()


class Senders:
    """Belongs to the thread that makes progress on `comm`."""

    def __init__(self, comm: Context, connect: Callable[[str], Transport]) -> None:
        """`connect(name)` is a collective that opens one more transport."""
        self._comm, self._connect = comm, connect
        self._all: list[Sender] = []
        self._free: list[Sender] = []

    def lease(self, count: int) -> list[Sender]:
        while len(self._free) < count:
            name = f"sender-{len(self._all)}"
            transport = self._connect_unless_failed(name)
            self._comm.transport.adopt(name, transport)
            self._all.append(Sender(self._comm, name, transport))
            self._free.append(self._all[-1])
        leased, self._free = self._free[:count], self._free[count:]
        return leased

    def finish(self, leased: Sequence[Sender], sent: Sequence[Future[None]]) -> None:
        """Wait for all that these threads were given, and take them back."""
        try:
            while wait(sent, SLICE_SECONDS).not_done:
                self._comm.transport.still_waiting()
        except BaseException as error:
            if not isinstance(error, PeerError):
                self._comm.abandon(error)
            wait(sent)  # The job has failed, so this is quick, and no thread writes after it.
            raise
        self._free[:0] = leased
        for each in sent:
            each.result()

    def _connect_unless_failed(self, name: str) -> Transport:
        """Connecting waits for ever for a peer that has given up, so another thread does it."""
        outcome = in_background("hvdp-connect", lambda: self._connect(name))
        while not wait([outcome], SLICE_SECONDS).done:
            if self._comm.failure is not None:
                outcome.add_done_callback(_close_if_connected)
                raise PeerError(self._comm.failure)
        return outcome.result()

    def close(self) -> None:
        """End the threads, which is quick once the communicator has failed."""
        while self._all:
            self._all.pop().close()


def _close_if_connected(outcome: Future[Transport]) -> None:
    if outcome.exception() is None:
        outcome.result().close()
