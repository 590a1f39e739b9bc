"""One NCCL communicator, on nccl4py's low-level bindings, and the thread that watches it.

It is non-blocking, which is the only kind that NCCL can abort safely. No two threads are ever
inside NCCL with it at once.
"""

from __future__ import annotations

import importlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

from hvdp.errors import HorovodInternalError, PeerError
from hvdp.log import log, notice
from hvdp.transport.base import SLICE_SECONDS
from hvdp.transport.device import Device, Event

OLDEST_VERSION = 21400  # the first with non-blocking communicators
GRACE_SECONDS = 10.0
"""How long queued work may still take after a rank has left, having done its part of it."""
_FLUSH_SECONDS = 1.0
_STALL_SECONDS = 60.0
_SPIN_SECONDS = 0.001
_POLL_SECONDS = 0.005

Call = tuple[Any, ...]
"""The name of a function of the bindings, and its arguments before communicator and stream."""


def bindings() -> Any:
    return importlib.import_module("nccl.bindings.nccl")


def version_or_problem() -> int | str:
    """NCCL's version code, or why it cannot be used.

    This loads libnccl, so import the framework first: its own copy must be the one.
    """
    try:
        version = int(bindings().get_version())
    except ImportError:
        return "nccl4py is not installed (install hvdp's `nccl` extra)"
    except Exception as error:  # the loader's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        return f"libnccl did not load (install the framework's CUDA build): {cause}"
    if version < OLDEST_VERSION:
        return f"NCCL {version_text(version)} is too old (install {version_text(OLDEST_VERSION)})"
    return version


def version_text(code: int) -> str:
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


class NcclComm:
    """The thread that makes progress opens, launches and finishes; any thread may `stop`.

    The watcher thread polls for errors, drops finished work from `_queued`, and releases NCCL.
    `_lock` guards `_comm`, `_unfinished` and the calls into NCCL that take the communicator.
    """

    def __init__(
        self,
        device: Device,
        still_waiting: Callable[[], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`still_waiting` raises to end a wait. `on_error` hears of what no caller would see."""
        self.lost: str | None = None
        """Why work was given up, whose results are therefore undefined."""
        self._nccl = bindings()
        self._device = device
        self._still_waiting, self._on_error = still_waiting, on_error
        self._comm: Any = None
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._queued: deque[tuple[Event, object, float]] = deque()
        self._unfinished = False
        self._stop: tuple[str, float] | None = None
        self._watcher = threading.Thread(target=self._watch, name="hvdp-nccl", daemon=True)

    def new_id(self) -> bytes:
        with self._failing():
            return bytes(self._nccl.get_unique_id())

    def open(self, unique_id: bytes, rank: int, size: int) -> None:
        """All ranks call, with their GPU current."""
        nccl = self._nccl
        config = nccl.Config()
        config.blocking = 0
        identifier = bytearray(unique_id)
        with self._failing():
            self._comm = nccl.comm_init_rank_config(size, identifier, rank, config.ptr)
            self._await_call()
        self._watcher.start()

    def launch(self, calls: Sequence[Call]) -> None:
        """Put `calls` on the side stream as one group. `finish` must follow the last group."""
        if not calls:
            return
        nccl = self._nccl
        with self._failing():
            with self._lock:
                self._require_open()
                self._unfinished = True
                nccl.group_start()
                try:
                    for name, *arguments in calls:
                        getattr(nccl, name)(*arguments, self._comm, self._device.stream)
                finally:
                    nccl.group_end()
            self._await_call()

    def finish(self, keep: object) -> Event:
        """An event after all that was launched. `keep` lives until the stream has passed it."""
        done = self._device.record()
        with self._lock:
            if self.lost is not None:
                raise PeerError(self.lost)
            if self._comm is not None:
                self._queued.append((done, keep, monotonic()))
                self._unfinished = False
                if len(self._queued) == 1:
                    self._wake.set()
                return done
        done.synchronize()  # nothing watches any more
        return done

    def _require_open(self) -> None:
        if self._comm is None:
            raise PeerError(self.lost or (self._stop[0] if self._stop else "NCCL was closed."))

    def _in_progress(self) -> bool:
        """Whether the last call is still on its way to the stream. Raises NCCL's errors."""
        with self._lock:
            self._require_open()
            state = self._nccl.comm_get_async_error(self._comm)
            self._nccl.check_status(state)
        return bool(state == self._nccl.Result.InProgress)

    def _await_call(self) -> None:
        start = monotonic()
        while self._in_progress():
            if monotonic() - start < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._still_waiting()
                sleep(_SPIN_SECONDS / 4)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Whatever interrupts a call leaves the communicator fit only to be aborted."""
        try:
            yield
        except self._nccl.NCCLError as error:
            raise self._give_up(error) from None
        except BaseException as error:
            self._abort(str(error) or repr(error))
            raise

    def _give_up(self, error: Exception) -> HorovodInternalError:
        detail = ""
        if isinstance(error, self._nccl.NCCLError):
            detail = self._nccl.get_last_error(self._nccl.Comm()).strip()
        reason = (
            f"NCCL failed on {self._device.name}: {f'{error} {detail}'.strip()}. "
            "NCCL_DEBUG=INFO says more, and HVDP_NO_NCCL=1 sends GPU tensors through the host."
        )
        self._abort(reason)
        return HorovodInternalError(reason)

    def _abort(self, reason: str) -> None:
        with self._lock:
            comm, self._comm = self._comm, None
            if comm is not None:
                self.lost = reason  # first, since the abort lets waiting threads go on
                with suppress(self._nccl.NCCLError):
                    self._nccl.comm_abort(comm)

    def stop(self, reason: str) -> None:
        """Let queued work end, or else abort it, and release NCCL. Returns at once."""
        self._stop = self._stop or (reason, monotonic() + GRACE_SECONDS)
        self._wake.set()

    def close(self) -> None:
        self.stop("NCCL was closed.")
        if self._watcher.is_alive():
            self._watcher.join()

    def _watch(self) -> None:
        with self._device.side():
            try:
                self._poll_until_stopped()
            except PeerError:
                pass  # a caller has aborted it, and reports why
            except Exception as error:
                self._on_error(self._give_up(error))
            # Other kernels may still be queued on the memory that was kept.
            with suppress(Exception):
                for done, _, _ in list(self._queued):
                    done.synchronize()
            self._queued.clear()

    def _poll_until_stopped(self) -> None:
        queued, reported = self._queued, -math.inf
        while True:
            self._wake.wait(_POLL_SECONDS if queued or self._stop else SLICE_SECONDS)
            self._wake.clear()
            self._in_progress()
            while queued and queued[0][0].query():
                queued.popleft()
            if self._stop is not None:
                if self._release_if_idle():
                    return
                if monotonic() > self._stop[1]:
                    log("ERROR", f"Unfinished collectives on the GPU were aborted. {self._stop[0]}")
                    self._abort(self._stop[0])
                    return
            elif queued and reported < queued[0][2] < monotonic() - _STALL_SECONDS:
                reported = queued[0][2]
                notice(
                    f"A collective that all ranks have started has been on {self._device.name} for "
                    f"{_STALL_SECONDS:.0f} s. Some rank's GPU is still busy, or NCCL's link is "
                    "stuck; run `hvdp check` with NCCL_DEBUG=INFO."
                )

    def _release_if_idle(self) -> bool:
        nccl = self._nccl
        with self._lock:
            if self._queued or self._unfinished or self._comm is None:
                return False
            comm, self._comm = self._comm, None
        # Finalizing flushes what is on its way to other hosts, but may wait for the peers.
        state, deadline = nccl.Result.InProgress, monotonic() + _FLUSH_SECONDS
        with suppress(nccl.NCCLError):
            nccl.comm_finalize(comm)
            while state == nccl.Result.InProgress and monotonic() < deadline:
                sleep(_SPIN_SECONDS)
                state = nccl.comm_get_async_error(comm)
        with suppress(nccl.NCCLError):
            (nccl.comm_destroy if state == nccl.Result.Success else nccl.comm_abort)(comm)
        return True
