"""Hints to Linux's scheduler for threads that feed a network beside busy training threads.

They need no privilege and take no larger share of a core. Threads inherit them from their maker.
"""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys
from contextlib import suppress

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # neither Python nor older glibcs wrap it
_SLICE_NANOSECONDS = 100_000  # the least allowed; kernels before 6.12 ignore it


def take_short_turns(preempt: bool = True) -> None:
    """Let this thread run soon after it wakes; without `preempt`, never by displacing its waker."""
    number = _SCHED_SETATTR.get(platform.machine())
    if sys.platform != "linux" or number is None:
        return
    with suppress(OSError):
        if os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH):
            policy = os.SCHED_OTHER if preempt else os.SCHED_BATCH
            nice = os.getpriority(os.PRIO_PROCESS, 0)
            attributes = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, _SLICE_NANOSECONDS, 0, 0)
            ctypes.CDLL(None).syscall(number, 0, attributes, 0)
