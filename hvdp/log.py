"""Messages to the user, through the logger "hvdp", in the form that Horovod's log readers expect.

The logger has its own handler and does not propagate, so configuring the root logger changes
nothing. A level that is set on it outranks HOROVOD_LOG_LEVEL.
"""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable
from datetime import datetime
from typing import NoReturn

from hvdp.environ import switch

LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARNING": 30, "ERROR": 40, "FATAL": 50}
# What a terminal obeys rather than shows, marks that reorder a line, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, lines: bool = False) -> str:
    """The text with escapes for its control characters. `lines` keeps line feeds and tabs."""
    kept = "\n\t" if lines else ""
    return _CONTROL.sub(lambda m: m[0] if m[0] in kept else ascii(m[0])[1:-1], text)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', or 'ranks 0-2, 5'."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:12])
    if more := sum(high - low + 1 for low, high in runs[12:]):
        text += f" and {more} more"
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


class _Console(logging.Handler):
    """Looks up the stream for each record, since scripts and notebooks replace the streams."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno <= logging.INFO else sys.stderr
        # A stream that is closed, absent or full must not make a message fatal.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.write(f"{self.format(record)}\n")
            stream.flush()


class _HorovodFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if getattr(record, "plain", False):
            return f"hvdp: {record.message}"
        time = f"{datetime.fromtimestamp(record.created):%Y-%m-%d %H:%M:%S.%f}: "
        stamp = "" if switch("HOROVOD_LOG_HIDE_TIME") else time
        return f"[{stamp}{record.levelname[0]} hvdp] {record.message}"


logger = logging.getLogger("hvdp")
if not logger.handlers:  # the user may have routed it before importing hvdp
    logger.addHandler(_Console())
    logger.handlers[0].setFormatter(_HorovodFormat())
logger.propagate = False


def _emit(level: str, text: str, plain: bool = False) -> None:
    text = printable(text, lines=True)
    record = logger.makeRecord(logger.name, LEVELS[level], "", 0, text, (), None)
    record.levelname, record.plain = level, plain
    # Not `handle`: any dictConfig() disables existing loggers, and would hide that replicas differ.
    if logger.filter(record):
        logger.callHandlers(record)


def log(level: str, text: str) -> None:
    wanted = LEVELS.get(os.environ.get("HOROVOD_LOG_LEVEL", "").upper(), logging.WARNING)
    if LEVELS[level] >= (logger.level or wanted):
        _emit(level, text)


def notice(text: str) -> None:
    log("WARNING", text)


def fatal(text: str) -> NoReturn:
    """End the process with status 1, from a thread or an exit handler, where raising would not."""
    try:
        log("FATAL", text)
        sys.stdout.flush()
    finally:
        os._exit(1)


def announce(text: str) -> None:
    """Says what horovodrun would, under another launcher. No log level hides it."""
    with contextlib.suppress(OSError):
        _emit("WARNING", text, plain=True)


def deprecated(text: str) -> None:
    """Warn at the user's line, however deep inside hvdp the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hvdp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, DeprecationWarning, stacklevel=level)
