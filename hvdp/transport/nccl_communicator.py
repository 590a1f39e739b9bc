"""One NCCL communicator, on nccl4py's low-level bindings, and the thread that watches it.

No two threads are ever inside NCCL with it at once. Only the watcher destroys or aborts it, since
either call may wait until the peers have made theirs.
"""

from __future__ import annotations

import faulthandler
import importlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic, perf_counter, sleep
from typing import Any, NamedTuple

from hvdp.environ import switch
from hvdp.errors import HorovodInternalError, PeerError
from hvdp.log import notice
from hvdp.transport.base import SLICE_SECONDS, Transport
from hvdp.transport.cuda import has_passed, ignore_captures
from hvdp.transport.device import Device, Event
from hvdp.transport.staged import StagedTransport

BINDINGS_SERIES = "0.7"
"""nccl4py changes its signatures from one series to the next. setup.cfg asks for the same one."""
OLDEST_VERSION = 21400  # the first with ncclCommInitRankConfig
_NON_BLOCKING_FROM = 22700
"""Only a non-blocking communicator can be aborted while it connects. But older versions keep its
unfinished call in the calling thread's storage, and crash when that thread uses another one."""
GRACE_SECONDS = 10.0
"""After a rank has left, queued work is aborted when none of it has finished for this long."""
FROZEN_SECONDS = 480.0
"""The process ends if work is queued and the watcher has not run for this long."""
_RENEW_SECONDS = 1.0
_FLUSH_SECONDS = 1.0
_SPIN_SECONDS = 0.001
_POLL_SECONDS = 0.005

Call = tuple[Any, ...]
"""The name of a function of the bindings, and its arguments before communicator and stream."""


class StallLimits(NamedTuple):
    """After how many seconds without progress queued work is reported, and given up."""

    warning: float = math.inf
    shutdown: float = math.inf
    frozen: float = math.inf
    """As `FROZEN_SECONDS`."""


class _Deadlines:
    """Ends the process, with every thread's stack, unless each watcher renews its time.

    A kernel launch that waits behind a stuck collective may hold the GIL, and then no watcher can
    abort. The timer of `faulthandler` needs no GIL, but a process has only one.
    """

    def __init__(self) -> None:
        self._times: dict[NcclComm, float] = {}
        self._lock = threading.Lock()
        # A child would have the timer without its thread, and wait for that when it exits.
        os.register_at_fork(
            before=self._pause, after_in_parent=self._go_on, after_in_child=self._forget
        )

    def renew(self, owner: NcclComm, seconds: float) -> None:
        """`math.inf` takes the owner's deadline away."""
        self._pause()
        self._times.pop(owner, None)
        if seconds < math.inf:
            self._times[owner] = monotonic() + seconds
        self._go_on()

    def _pause(self) -> None:
        self._lock.acquire()
        if self._times:
            faulthandler.cancel_dump_traceback_later()

    def _go_on(self) -> None:
        try:
            if self._times:
                left = min(self._times.values()) - monotonic()
                faulthandler.dump_traceback_later(max(left, _RENEW_SECONDS), file=2, exit=True)
        finally:
            self._lock.release()

    def _forget(self) -> None:
        self._times.clear()
        self._lock.release()


_deadlines = _Deadlines()


def bindings() -> Any:
    return importlib.import_module("nccl.bindings.nccl")


def version_or_problem() -> int | str:
    """NCCL's version code, or why it cannot be used.

    This loads libnccl, so import the framework first: its own copy must be the one.
    """
    from importlib import metadata  # which would add a tenth to the time of importing hvdp

    remedy = f'pip install "nccl4py=={BINDINGS_SERIES}.*"'
    try:
        installed = metadata.version("nccl4py")
        if not installed.startswith(f"{BINDINGS_SERIES}."):
            return f"nccl4py {installed} does not fit this hvdp ({remedy})"
        version = int(bindings().get_version())
    except ImportError:
        return f"nccl4py is not installed ({remedy})"
    except Exception as error:  # the loader's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        return f"libnccl did not load (install the framework's CUDA build): {cause}"
    if version < OLDEST_VERSION:
        return f"NCCL {version_text(version)} is too old (install {version_text(OLDEST_VERSION)})"
    return version


def version_text(code: int) -> str:
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


class NcclComm(StagedTransport):
    """The thread that makes progress opens, launches and finishes; any thread may `abort`.

    The watcher thread polls for errors, drops finished work from `_queued`, and releases NCCL.
    `_lock` guards `_closed`, `_unfinished`, `_renewed` and NCCL's calls on the communicator.
    """

    def __init__(
        self,
        host: Transport,
        device: Device,
        on_error: Callable[[BaseException], None],
        limits: StallLimits,
        before_abort: Callable[[str], None],
    ) -> None:
        """`on_error` hears of what no caller would see.

        `before_abort` is given the reason if queued work is about to be left unfinished.
        """
        super().__init__(host, device)
        self.name, self._nccl, self._limits = "NCCL", bindings(), limits
        self._on_error, self._before_abort = on_error, before_abort
        self.last_launch = -math.inf
        """When NCCL was last given work, by `time.perf_counter`."""
        self._renewed: float | None = None
        """When this communicator's deadline was set, if it has one."""
        self._comm: Any = None
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._queued: deque[Event] = deque()
        self._unfinished = False
        self._last_progress = monotonic()
        self._stopping: str | None = None
        self._closed: str | None = None
        self._watcher = threading.Thread(target=self._watch, name="hvdp-nccl", daemon=True)

    def open(self) -> None:
        """All ranks call, inside `device.side()`."""
        nccl = self._nccl
        with self._failing():
            unique_id = b"" if self.rank else bytes(nccl.get_unique_id())
        shared_id = bytearray(self.host.exchange(unique_id)[0])
        config = nccl.Config()
        is_old = nccl.get_version() < _NON_BLOCKING_FROM
        config.blocking = int(is_old or switch("HVDP_NCCL_BLOCKING"))
        try:
            with self._failing():
                self._comm = nccl.comm_init_rank_config(self.size, shared_id, self.rank, config.ptr)
                self._await_call()
        finally:
            if self._comm is not None:
                self._watcher.start()

    def _launch(self, calls: Sequence[Call]) -> None:
        """Put `calls` on the side stream as one group. `finish` must follow the last group."""
        if not calls:
            return
        nccl, self.last_launch = self._nccl, perf_counter()
        with self._failing():
            with self._lock:
                self._require_open()
                if not self._queued:
                    self._last_progress = monotonic()
                self._unfinished = True
                if self._renewed is None:
                    self._set_deadline(True)
                nccl.group_start()
                try:
                    for name, *arguments in calls:
                        getattr(nccl, name)(*arguments, self._comm, self.device.stream)
                finally:
                    nccl.group_end()
            self._await_call()

    def finish(self, keep: object) -> Event:
        done = self.device.record()
        with self._lock:
            if not self._queued:
                self._last_progress = monotonic()
            self.kept[done] = keep
            self._queued.append(done)
            self._unfinished = False
            is_watched = self._closed is None
        self.check()
        if not is_watched:
            done.synchronize()
        return done

    def _set_deadline(self, is_busy: bool) -> None:
        self._renewed = monotonic() if is_busy else None
        _deadlines.renew(self, self._limits.frozen if is_busy else math.inf)

    def _require_open(self) -> None:
        if reason := self.lost or self._closed:
            raise PeerError(reason)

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
                self.host.still_waiting()
                sleep(_SPIN_SECONDS / 4)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Whatever interrupts a call leaves the communicator fit only to be aborted."""
        try:
            yield
        except self._nccl.NCCLError as error:
            raise self._give_up(error) from None
        except BaseException as error:
            if self._closed is None:
                self._lose(str(error) or repr(error))
            raise

    def _give_up(self, error: Exception) -> HorovodInternalError:
        detail = ""
        if isinstance(error, self._nccl.NCCLError):
            detail = self._nccl.get_last_error(self._nccl.Comm()).strip()
        reason = (
            f"NCCL failed on {self.device.name}: {f'{error} {detail}'.strip()}. "
            "NCCL_DEBUG=INFO says more, and HVDP_NO_NCCL=1 sends GPU tensors through the host."
        )
        self._lose(reason)
        return HorovodInternalError(reason)

    def _lose(self, reason: str) -> None:
        """Have the watcher abort the communicator."""
        self.lost = self.lost or reason
        self._wake.set()

    def abort(self, reason: str) -> None:
        """Let queued work end, or else abort it, and release NCCL. Returns at once."""
        if self._stopping is None:
            self._last_progress, self._stopping = monotonic(), reason
        self._wake.set()

    def close(self) -> None:
        self.abort("NCCL was closed.")
        super().close()

    def await_release(self) -> None:
        while self._watcher.is_alive():
            if monotonic() > self._last_progress + 2 * GRACE_SECONDS:
                notice(
                    f"NCCL has not released {self.device.name} in {2 * GRACE_SECONDS:.0f} s, "
                    "probably because another rank is stuck. This rank goes on without waiting."
                )
                return
            self._watcher.join(SLICE_SECONDS)

    def _watch(self) -> None:
        with self.device.side():
            try:
                ignore_captures()
                self._poll_until_stopped()
            except PeerError:
                pass  # a caller has given it up, and reports why
            except Exception as error:
                # This comes before the abort, which may wait for the peers to hear of it, or
                # stand behind a kernel of this rank's other communicators.
                self._on_error(self._give_up(error))
            with self._lock:
                self._closed = self._closed or self.lost
            if self.lost is not None and self._is_behind():
                self._before_abort(self.lost)
            is_flushed = self.lost is None and self._flush()
            with suppress(self._nccl.NCCLError):
                (self._nccl.comm_destroy if is_flushed else self._nccl.comm_abort)(self._comm)
            # Other kernels may still be queued on the memory that was kept.
            with suppress(Exception):
                for done in list(self._queued):
                    done.synchronize()
                    self.kept.pop(done, None)
            self._set_deadline(False)

    def _is_behind(self) -> bool:
        with suppress(HorovodInternalError):
            return not all(map(has_passed, list(self._queued)))
        return True

    def _poll_until_stopped(self) -> None:
        queued, reported = self._queued, -math.inf
        while True:
            self._wake.wait(_POLL_SECONDS if queued or self._stopping else SLICE_SECONDS)
            self._wake.clear()
            self._in_progress()
            while queued and has_passed(queued[0]):
                self.kept.pop(queued.popleft(), None)
                self._last_progress = monotonic()
            with self._lock:
                stopping = self._stopping
                if self._renewed is not None and monotonic() > self._renewed + _RENEW_SECONDS:
                    self._set_deadline(bool(queued or self._unfinished))
                if not (queued or self._unfinished):
                    self._closed = stopping
                    if stopping:
                        return
                    continue
            stalled = monotonic() - self._last_progress
            if stopping and stalled > GRACE_SECONDS:
                self._lose(stopping)
            elif stalled > self._limits.shutdown:
                raise TimeoutError(
                    f"a collective has not finished in {self._limits.shutdown:g} s, which is "
                    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"
                )
            elif stalled > self._limits.warning and reported < self._last_progress:
                reported = self._last_progress
                notice(
                    f"A collective that all ranks have started has been on {self.device.name} for "
                    f"{self._limits.warning:g} s. Some rank's GPU is still busy, or NCCL's link is "
                    "stuck; run `hvdp check` with NCCL_DEBUG=INFO."
                )

    def _flush(self) -> bool:
        """Send what is on its way to other hosts. False if that fails, or waits for the peers."""
        nccl = self._nccl
        state, deadline = nccl.Result.InProgress, monotonic() + _FLUSH_SECONDS
        with suppress(nccl.NCCLError):
            nccl.comm_finalize(self._comm)
            while state == nccl.Result.InProgress and monotonic() < deadline:
                sleep(_SPIN_SECONDS)
                state = nccl.comm_get_async_error(self._comm)
        return bool(state == nccl.Result.Success)
