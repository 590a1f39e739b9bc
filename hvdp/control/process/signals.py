"""Keeps the signals that are meant for the ranks away from hvdp's own processes.

A scheduler may send them to every process of a job, and ranks that then save their work still need
the agents, the coordinator and mpirun. Each of those ends when its connections close. The signals
are blocked rather than ignored, since that also holds in a program that installs its own handlers.
"""

import signal
import subprocess
from typing import Any

_FOR_THE_RANKS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def block() -> None:
    """For a helper process that another program has started. Call it before any thread starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_RANKS)


def start_helper(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Takes Popen's options. The process inherits this thread's mask, so it is safe at once.

    It gets a session of its own, so that what a terminal sends does not reach it either.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_RANKS)
    try:
        return subprocess.Popen(command, start_new_session=True, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
