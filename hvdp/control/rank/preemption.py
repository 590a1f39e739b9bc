"""Turns SIGTERM into a request to stop, for as long as some part of hvdp listens for one.

The handler only takes note. The training thread acts on that at a point where all ranks can.
"""

import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from hvdp.threads import start_thread

EXIT_CODE = 128 + signal.SIGTERM
"""What a shell reports after SIGTERM. It is not 0, or a scheduler would take the job for done."""
UNWRITTEN = "The last commit could not be written"
"""A rank that says this after SIGTERM fails the job, which the launcher would call stopped."""

_asked = False
_listeners: set[Callable[[], object]] = set()


def is_asked() -> bool:
    """Whether this process has been asked to stop. That is never taken back."""
    return _asked


def ask(number: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
    """The signal's handler. Ranks also call it when they hear that another has had the signal."""
    global _asked
    _asked = True
    for listener in list(_listeners):
        listener()


def listen(listener: Callable[[], object] = is_asked) -> None:
    """`listener` runs in the handler, so it may take no lock. A script's own handler stays."""
    _listeners.add(listener)
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, ask)


def stop_listening(listener: Callable[[], object]) -> None:
    """SIGTERM is fatal again, unless one has come: a launcher passes on a second soon after."""
    _listeners.discard(listener)
    if not (_listeners or _asked) and _is_main_thread() and signal.getsignal(signal.SIGTERM) is ask:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork() -> None:
    """A child would never act on the request, so for it the signal is fatal as usual.

    The exception is a worker of PyTorch's DataLoader, whose death raises an error in the rank.
    Schedulers, mpirun and torchrun all signal those too, and the rank needs them until it stops.
    """
    if signal.getsignal(signal.SIGTERM) is not ask:
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    is_loader = any(
        frame.f_code.co_name == "__init__" and frame.f_code.co_filename.endswith("dataloader.py")
        for frame, _ in traceback.walk_stack(None)
    )
    if is_loader and hasattr(signal, "sigwaitinfo"):
        # The worker is about to install a handler of its own, which only a mask can get around.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        start_thread(_end_when_told_by, os.getppid())


def _end_when_told_by(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)  # as the worker's own handler does when its parent sends the signal


os.register_at_fork(after_in_child=_after_fork)
