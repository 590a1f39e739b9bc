"""Notices a failing `sys.exit()`, whose code Python shows to no exit handler.

Under MPI the process would otherwise sit in MPI_Finalize, and no launcher would see it fail.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import NoReturn


class _Witness:
    """Travels with a SystemExit, and is freed with it."""

    def __init__(self, status: object, report: Callable[[object], None]) -> None:
        self._status = status
        self._report = report

    def __del__(self) -> None:
        # With no Python code beneath, nothing caught the exception, so Python is exiting.
        if not sys.is_finalizing() and sys._getframe().f_back is None:
            self._report(self._status)


def on_failing_exit(report: Callable[[object], None]) -> None:
    """Calls `report` with the argument of a `sys.exit()` that ends the process with an error."""
    original = sys.exit

    @functools.wraps(original)
    def exit_and_tell(status: object = None, /) -> NoReturn:
        try:
            original(status)  # type: ignore[arg-type]
        except SystemExit as error:
            if status not in (None, 0) and threading.current_thread() is threading.main_thread():
                vars(error)["_hvdp_witness"] = _Witness(status, report)
            raise

    sys.exit = exit_and_tell
