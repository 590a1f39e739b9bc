"""Calls that run at once, after any compiled function that is still communicating."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from typing import Any

from hvdp.adapter import ProcessSet, calls, global_process_set, runtime
from hvdp.gradients import join as joining
from hvdp.jax.bridge import wait_for_effects


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job. All ranks call, and further calls do nothing."""
    runtime.init(comm, process_sets)
    atexit.unregister(shutdown)
    atexit.register(shutdown)


def shutdown() -> None:
    """Leave the job, once this rank's compiled functions have finished."""
    wait_for_effects()
    runtime.shutdown()


def join() -> int:
    """Serve the others' reductions until all ranks have called this. Returns the last to call."""
    wait_for_effects()
    return joining.join()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return when every member has called this."""
    wait_for_effects()
    calls.barrier(process_set)
