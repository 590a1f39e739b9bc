"""Finds out why a rank's process is ending."""

import atexit
import contextlib
import dis
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import NoReturn

from hvdp.control.messages import Loss, RankError
from hvdp.control.process import hints, stacks
from hvdp.errors import PeerError, causes, is_from_graph
from hvdp.threads import start_thread

# After a failing exit, the script's other threads get this long to end by themselves.
THREAD_SECONDS = 2.0
_script: list[FrameType] = []  # the main thread's outermost frame, once it is known


def exit_code(error: BaseException) -> int:
    return error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1


def describe(error: BaseException, loss: Loss | None) -> RankError:
    """`loss` is this rank's first collective that failed because another rank had ended."""
    if isinstance(error, SystemExit):
        words = "" if isinstance(error.code, int) else f"; its last words: {error.code}"
        return RankError(f"exited with code {exit_code(error)}{words}")
    text = "".join(traceback.format_exception_only(error)).strip()
    if len(text) > 2000:  # frameworks put the original error last
        text = f"{text[:1000]} ... {text[-1000:]}"
    text = f"raised {text}{hints.for_error(error)}"
    frames = traceback.extract_tb(error.__traceback__)
    where = stacks.call_site(stacks.StackEntry(f.filename, f.lineno or 0, f.name) for f in frames)
    after_peer = any(
        isinstance(link, PeerError) or (loss is not None and is_from_graph(link))
        for link in causes(error, with_context=True)
    )
    return RankError(text, where, after_peer)


def error_in_flight(loss: Loss | None) -> RankError | None:
    """Under `finally: shutdown()`, or another library's excepthook, ours comes late or never."""
    is_exiting = not threading.main_thread().is_alive()
    error = getattr(sys, "last_value", None) if is_exiting else sys.exc_info()[1]
    return describe(error, loss) if isinstance(error, Exception) else None


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


class _ExitWatcher:
    """Is attached to a SystemExit, and tells from where it is freed whether that was caught."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __del__(self) -> None:
        # With no Python code beneath, nothing caught the exception, so Python is exiting.
        if not sys.is_finalizing() and sys._getframe().f_back is None:
            self._report()


def _lingering_threads() -> list[threading.Thread]:
    """The threads for which Python waits before it runs the exit handlers."""
    return [t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread()]


def threads_holding_up_exit() -> list[str]:
    """Their names, if the script has raised SystemExit. Call it on another thread than the main.

    This sees every way to raise it, but no exit code. A script that has merely reached its last
    line does not count, since it may have left the training to a thread.
    """
    names, frames = [thread.name for thread in _lingering_threads()], list(_script)
    if not names or not frames:
        return []
    is_over = stacks.is_exiting(stacks.current_stacks().get(threading.main_thread().ident or 0, ()))
    last_instruction = dis.opname[frames[0].f_code.co_code[frames[0].f_lasti]]
    return names if is_over and not last_instruction.startswith("RETURN") else []


def on_failure(report: Callable[[BaseException], None], *, at_once: bool) -> None:
    """Calls `report` with an uncaught exception, or a `sys.exit()` that has an error code.

    Python shows that code to no exit handler. Under MPI the process would sit in MPI_Finalize, and
    no launcher would see it fail. Unless `at_once`, only an exit that threads hold up counts.
    """
    pid, original_exit, original_hook = os.getpid(), sys.exit, sys.excepthook
    if threading.current_thread() is threading.main_thread():
        _script.append([frame for frame, _ in traceback.walk_stack(sys._getframe())][-1])
        atexit.register(_script.clear)  # the frame would keep the script's open files alive

    def is_ending() -> bool:
        return os.getpid() == pid and not (hasattr(sys, "ps1") or sys.flags.inspect)

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        original_hook(kind, error, trace)
        if is_ending():
            report(error)

    def report_if_held_up(status: object) -> None:
        time.sleep(THREAD_SECONDS)
        if _lingering_threads():
            report(SystemExit(status))

    def on_exit(status: object) -> None:
        if is_ending() and at_once:
            report(SystemExit(status))
        elif is_ending() and _lingering_threads():
            start_thread(report_if_held_up, status)

    @functools.wraps(original_exit)
    def exit_and_tell(status: object = None, /) -> NoReturn:
        try:
            original_exit(status)  # type: ignore[arg-type]
        except SystemExit as error:
            if status not in (None, 0) and threading.current_thread() is threading.main_thread():
                vars(error)["_hvdp_exit_watcher"] = _ExitWatcher(lambda: on_exit(status))
            raise

    sys.exit, sys.excepthook = exit_and_tell, hook
