"""Calls that run at once, after any compiled function that is still communicating."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from typing import Any

from hvdp.core import calls, runtime
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.gradients import join as joining
from hvdp.jax.bridge import settle


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job. All ranks call, and further calls do nothing."""
    runtime.init(comm, process_sets)
    atexit.unregister(shutdown)
    atexit.register(shutdown)


def shutdown() -> None:
    """Leave the job, once this rank's compiled functions have finished."""
    settle()
    runtime.shutdown()


def join() -> int:
    """Serve the others' reductions until all ranks have called this. Returns the last to call."""
    settle()
    return joining.join()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return when every member has called this."""
    settle()
    calls.barrier(process_set)
