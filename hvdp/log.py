"""Messages to the user from inside a rank, in the form that Horovod's log readers expect."""

from __future__ import annotations

import os
import sys
import warnings
from datetime import datetime

from hvdp.environ import switch

LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


def log(level: str, text: str) -> None:
    wanted = os.environ.get("HOROVOD_LOG_LEVEL", "WARNING").upper()
    if LEVELS.index(level) < LEVELS.index(wanted if wanted in LEVELS else "WARNING"):
        return
    hidden = switch("HOROVOD_LOG_HIDE_TIME")
    stamp = "" if hidden else f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}: "
    stream = sys.stdout if LEVELS.index(level) <= LEVELS.index("INFO") else sys.stderr
    stream.write(f"[{stamp}{level[0]} hvdp] {text}\n")
    stream.flush()


def notice(text: str) -> None:
    log("WARNING", text)


def deprecated(text: str) -> None:
    """Warn at the user's line, however deep inside hvdp the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hvdp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, DeprecationWarning, stacklevel=level)
