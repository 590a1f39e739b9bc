"""The `Work` of a collective, and the thread that completes futures for which nobody waits."""

from __future__ import annotations

import atexit
import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from time import monotonic, sleep

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from hvdp.adapter import Request
from hvdp.errors import MismatchError
from hvdp.torch import compat
from hvdp.torch.distributed.staging import Call
from hvdp.torch.tensors import never_compiled

_LOOK_SECONDS = 0.05
_POLL_SECONDS = 0.001
_NAMED_ADVICE = "Make them equal, or give different collectives different names."


class _Callbacks(threading.local):
    """What a thread knows while it runs the callbacks of a future."""

    are_running = False
    prefix = ""
    """If set, their collectives are matched under this name, apart from the group's others."""
    count = 0

    @contextmanager
    def running(self, prefix: str) -> Iterator[None]:
        before = self.are_running, self.prefix, self.count
        self.are_running, self.prefix, self.count = True, prefix, 0
        try:
            yield
        finally:
            self.are_running, self.prefix, self.count = before


_callbacks = _Callbacks()


class Work(dist.Work):
    """Any thread may wait for it. `_delivery` lets only one of them complete the future."""

    def __init__(
        self, call: Call, request: Request, courier: Courier, callers: Collection[threading.Thread]
    ) -> None:
        """`callers` are the threads whose calls are numbered together with this one."""
        super().__init__()
        self._call, self._comm, self.request = call, call.comm, request
        self._courier, self._callers = courier, callers
        self._future: Future | None = None
        self._trigger: Future | None = None
        self._delivery = threading.Lock()
        self._asked_in_backward = False

    def submit(self, name: str, wake: bool) -> None:
        """Submit as the next collective under `name`, or of the callback that is running.

        A comm hook's callbacks run beside the backward pass, so no order holds between the two.
        """
        if prefix := _callbacks.prefix:
            _callbacks.count += 1
            name = f"{prefix}.then.{_callbacks.count}"
        self._comm.submit(self.request, name, not prefix, wake)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU it returns once the current stream has been ordered after the result."""
        if timeout:
            self._poll(timeout.total_seconds())
        self.settle(raising=True)
        if self.request.stream is not None:
            self.request.stream.wait()
        return True

    def _poll(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        while not self.is_completed():
            if monotonic() > deadline:
                raise dist.DistBackendError(
                    f"A collective timed out after {seconds:g} s. It is still pending, and can be "
                    "waited for again."
                )
            sleep(_POLL_SECONDS)

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not self.request.done:
            self._comm.wake()
            return False
        return self._call.finished is None or bool(self._call.finished.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        error = self.request.error if self.request.done else None
        if not isinstance(error, MismatchError):
            return error
        advice = "All members of a group must make the same calls, in the same order."
        if len(names := sorted(thread.name for thread in self._callers)) > 1:
            advice += (
                f" Here the threads {' and '.join(names)} share the group, so timing decides that "
                "order. Give each thread a group of its own, from dist.new_group()."
            )
        return type(error)(str(error).replace(_NAMED_ADVICE, advice))

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._call.outputs)

    @never_compiled
    def get_future(self) -> Future:
        if self._future is not None:
            return self._future
        gpu = self._call.gpu
        is_cuda = gpu is not None and gpu.where.type == "cuda"
        trigger: Future = Future(devices=[gpu.where] if gpu and is_cuda else [])
        # Only a callback that raises gives a future an error that torch's C++ code can see.
        self._future, self._trigger = trigger.then(_unwrap), trigger
        if gpu is not None:
            if not is_cuda and self._call.finished is not None:
                self._call.finished.synchronize()
            with gpu.side():  # a future on CUDA notes the current stream, which is after the result
                self.settle()
        elif _callbacks.are_running:
            self.settle()  # the caller may wait for it, and be the courier
        elif compat.current_task() >= 0:
            # DDP waits in C++, after this callback. Waiting here instead gives the script hvdp's
            # own errors, and shows the job's monitor that the rank is blocked.
            self._asked_in_backward = True
            compat.call_at_end(self.synchronize)
            self._courier.watch(self)  # a comm hook may wait for the future before then
        else:
            self._courier.take(self.settle)
        return self._future

    def settle(self, raising: bool = False) -> None:
        """Wait on the host, which on a GPU is only until the work is queued."""
        if not self.request.done:
            self._comm.block(self.request)
        if self._trigger is not None:
            self._deliver()
        if raising and (error := self.exception()):
            raise error

    def nudge(self) -> bool:
        """Move it along without waiting. Returns whether it needs no more of that."""
        if is_done := self.is_completed():
            self.settle()
        return is_done

    def _deliver(self) -> None:
        if not self._delivery.acquire(blocking=False):
            return
        trigger, self._trigger = self._trigger, None
        assert trigger is not None
        name, number = self.request.key
        prefix = f"{name}.{number}" if self._asked_in_backward else _callbacks.prefix
        with _callbacks.running(prefix) if self._asked_in_backward or not prefix else nullcontext():
            trigger.set_result(self.exception() or list(self._call.outputs))


def _unwrap(trigger: Future) -> list[Tensor]:
    value = trigger.value()
    if isinstance(value, BaseException):
        raise value
    return value


class Courier:
    """A thread that completes futures, and looks after the work that a backward pass has begun.

    Any thread may call. Waking this one costs a busy training thread more than a small collective
    does, so while passes follow each other it looks at intervals and is not woken.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._watched: deque[tuple[float, Work]] = deque()
        self._is_looking = False
        self._thread = threading.Thread(target=self._serve, name="hvdp-futures", daemon=True)
        self._started = threading.Lock()

    def take(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        if self._started.acquire(blocking=False):
            self._thread.start()
            atexit.register(self.close)  # a thread that is inside torch as Python ends would abort

    def watch(self, work: Work) -> None:
        """Nudge it from a moment from now, by when the end of the pass has usually finished it."""
        self._watched.append((monotonic() + _LOOK_SECONDS, work))
        if not self._is_looking:
            self.take(self._look)

    @torch.no_grad()
    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_LOOK_SECONDS if self._is_looking else None)
            except queue.Empty:
                task = self._look
            if task is None:
                return
            task()
            del task  # an idle thread must not keep tensors alive

    def _look(self) -> None:
        self._is_looking = False  # first, so that no call of `watch` goes unnoticed
        if watched := self._watched:
            self._is_looking = True
        while watched and watched[0][0] <= monotonic() and watched[0][1].nudge():
            watched.popleft()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._tasks.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout=5)
