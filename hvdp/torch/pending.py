"""The handles of asynchronous collectives, and what becomes of those that nobody waits for.

A dropped handle's collective still runs, and its memory is freed when it has. If it is in place,
the thread that finishes it writes the result, and an error is raised by a later call.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hvdp.adapter import Request, calls, runtime
from hvdp.control.rank import elastic_client
from hvdp.errors import HorovodInternalError, PeerError
from hvdp.log import fatal
from hvdp.torch.tensors import never_compiled


class _Pending:
    def __init__(self, request: Request, deliver: Callable[[], object], in_place: bool) -> None:
        self.request, self.in_place = request, in_place
        self._deliver, self._delivered = deliver, list[object]()

    def result(self) -> object:
        """Waits, and delivers once."""
        if not self._delivered:
            self._delivered.append(self._deliver())
        return self._delivered[0]

    def settle(self) -> None:
        """Deliver the result of a finished request that no caller is going to ask for."""
        try:
            if self.in_place:
                self.result()
        except Exception as error:
            # An elastic job goes back to a commit after a rank's death, and repeats this call.
            if not (isinstance(error, PeerError) and elastic_client.current()):
                _unseen[:] = _unseen or [error]


_held: dict[int, _Pending] = {}
_dropped: dict[int, _Pending] = {}
"""Those that have not finished yet. Whichever thread takes one out settles it."""
_unseen: list[Exception] = []
_numbers = itertools.count(1)


class _Handle(int):
    """A number, as in Horovod, that notices when the script has let go of it."""

    def __del__(self) -> None:
        # This may run on any thread and under any lock, so it takes none and never waits.
        if (entry := _held.pop(number := int(self), None)) is not None:
            _dropped[number] = entry
            entry.request.on_done = partial(_settle, number)
            if entry.request.done:
                _settle(number)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # a copy must not speak for the handle when it is dropped


def _settle(number: int) -> None:
    if (entry := _dropped.pop(number, None)) is not None:
        entry.settle()


def track(request: Request, deliver: Callable[[], object], in_place: bool) -> int:
    """The handle for a submitted request. `deliver` waits for it and makes its result."""
    number = next(_numbers)
    _held[number] = _Pending(request, deliver, in_place)
    return _Handle(number)


@never_compiled
def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return at once."""
    if handle not in _held:
        raise ValueError(f"Handle {handle!r} is unknown, or synchronize() has consumed it.")
    entry = _held[handle]
    if not entry.request.done:
        return False
    # A script may read an in-place result from now on, except on a GPU, whose stream must wait.
    if entry.request.stream is None:
        with suppress(HorovodInternalError, ValueError):  # synchronize() raises it
            entry.result()
    return True


@never_compiled
def synchronize(handle: int) -> Any:
    """Wait for the result and consume the handle. An unknown or consumed handle gives None."""
    entry = _held.pop(handle, None)
    return None if entry is None else entry.result()


def raise_unseen_error() -> None:
    if not _unseen:
        return
    error = _unseen.pop()
    text = (
        "An in-place collective whose handle was never given to synchronize() has failed, so its "
        f"tensor lacks the result. {error}"
    )
    if not threading.main_thread().is_alive():
        fatal(text)
    raise HorovodInternalError(text) from error


def _finish_all() -> None:
    for number, entry in list(_dropped.items()):
        with suppress(HorovodInternalError):
            calls.wait(entry.request)
        _settle(number)
    for entry in list(_held.values()):
        if entry.in_place and entry.request.done:
            with suppress(HorovodInternalError, ValueError):  # synchronize() raises it
                entry.result()
    raise_unseen_error()


runtime.before_shutdown(_finish_all)
