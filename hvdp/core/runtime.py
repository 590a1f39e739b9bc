"""The default engine behind `init()`, and the calls that every adapter exports unchanged."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from hvdp import lonely
from hvdp.control.environment import is_mpi_offered
from hvdp.control.mpi import is_communicator
from hvdp.control.process.exits import error_in_flight
from hvdp.control.rank.elastic_client import until_joined
from hvdp.control.rank.job import join_job
from hvdp.core.communicator import Communicator
from hvdp.core.engine import Engine
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.settings import Settings
from hvdp.core.tracer import Tracer
from hvdp.errors import MismatchError, NotInitializedError
from hvdp.log import fatal

_engine: Engine | None = None
_forked = False
_registered: list[ProcessSet] = []
_arguments: tuple[Any, Any] = (None, None)
_before_shutdown: list[Callable[[], None]] = []
_lock = threading.RLock()


def engine() -> Engine:
    if _engine is None:
        raise NotInitializedError
    return _engine


def current() -> Engine | None:
    """The default engine, if this process may communicate through it."""
    return None if _forked else _engine


def communicator(process_set: ProcessSet = global_process_set) -> Communicator:
    """The communicator of a set that this rank is in."""
    running = _engine or engine()
    set_id = getattr(process_set, "process_set_id", None)
    if set_id in running.communicators:
        return running.communicators[set_id]
    if set_id in running.sets:
        raise ValueError(
            f"Rank {running.job.rank} is not in {process_set}, so it cannot take part in its "
            "collectives. Check process_set.included() first."
        )
    raise ValueError(
        f"{process_set!r} is not a registered process set. "
        "Pass it to init(process_sets=[...]) or to add_process_set()."
    )


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job. All ranks call, and further calls do nothing.

    `comm` is a list of ranks or an mpi4py communicator that becomes the whole world.
    `process_sets` is the same list of sets on all ranks, or "dynamic" to allow `add_process_set`.
    """
    global _arguments
    with _lock:
        if _engine is None:
            _arguments = (comm, process_sets)
            until_joined(lambda: _start(comm, process_sets))


def restart() -> None:
    """Leave the job and join it again, with the arguments of the last `init()`."""
    shutdown()
    init(*_arguments)


def _start(comm: Any, process_sets: Sequence[ProcessSet] | str | None) -> None:
    global _engine
    settings = Settings.from_environment()
    static = _static_sets(process_sets, comm)
    if isinstance(process_sets, str):
        settings = replace(settings, dynamic_process_sets=True)
    _engine = Engine(join_job(comm), settings)
    # Registered last so that it runs first, before MPI and the job's link go away.
    atexit.unregister(_shutdown_at_exit)
    atexit.register(_shutdown_at_exit)
    lonely.joined(_engine.job)
    try:
        global_process_set._register(0, _engine.sets[0], _engine.job.rank)
        global_process_set._set_mpi_comm(comm if is_communicator(comm) else None)
        _engine.require_equal("The number of process sets given to init()", len(static))
        for process_set in static:
            _add(_engine, process_set)
    except BaseException:
        shutdown()
        raise


def _static_sets(process_sets: Sequence[ProcessSet] | str | None, comm: Any) -> list[ProcessSet]:
    if process_sets is None or (
        isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    ):
        return []
    static = list(process_sets) if isinstance(process_sets, Iterable) else [process_sets]
    if not all(isinstance(process_set, ProcessSet) for process_set in static):
        raise ValueError(
            f'process_sets must be a list of ProcessSet objects or "dynamic", not {process_sets!r}.'
        )
    sets = [process_set for process_set in static if isinstance(process_set, ProcessSet)]
    if not is_communicator(comm) and any(each.mpi_comm is not None for each in sets):
        raise NotImplementedError(
            "A ProcessSet made from a communicator needs the world's too: "
            "init(comm=MPI.COMM_WORLD, process_sets=[...])."
        )
    return sets


def _add(running: Engine, process_set: ProcessSet) -> None:
    me = running.job.rank
    if process_set.mpi_comm is None:
        ranks = process_set.ranks or []
        process_set._register(running.add_set(ranks), ranks, me)
    else:
        # Each rank holds its own piece of a split, and every piece becomes a set.
        mine = sorted(process_set.mpi_comm.allgather(me)) if process_set.mpi_comm else []
        pieces = {tuple(piece) for piece in running.gather("process_set.pieces", mine) if piece}
        for piece in map(list, sorted(pieces)):
            known = [set_id for set_id, ranks in running.sets.items() if ranks == piece]
            set_id = known[0] if known else running.add_set(piece)
            if piece == mine:
                process_set._register(set_id, mine, me)
    _registered.append(process_set)


def shutdown() -> None:
    """Leave the job. `init()` may follow.

    It waits for the other ranks only if they may ask for its part of an optimizer's state.
    """
    with _lock:
        if _engine is None or _forked:
            return
        with ExitStack() as steps:  # which all run, the last first, even if one raises
            for step in (_leave, *_before_shutdown):
                steps.callback(step)


def _shutdown_at_exit() -> None:
    try:
        shutdown()
    except MismatchError as error:
        fatal(str(error))


def before_shutdown(finish: Callable[[], None]) -> None:
    """For work that is under way in the background, and whose results outlive the job."""
    _before_shutdown.append(finish)


def _leave() -> None:
    global _engine
    if _engine is not None:
        closing, _engine = _engine, None
        for process_set in _registered:
            process_set._register(None, process_set.ranks, None)
        _registered.clear()
        global_process_set._register(0, [], None)
        try:
            if error_in_flight(None) is None:
                closing.wait_for_askers()
        finally:
            closing.close()


def _after_fork() -> None:
    global _forked, _lock
    _forked, _lock = _engine is not None, threading.RLock()
    for inherited in _engine.communicators.values() if _engine else ():
        inherited.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _dynamic_engine() -> Engine:
    running = engine()
    if not running.settings.dynamic_process_sets:
        raise ValueError(
            'Adding or removing a process set needs init(process_sets="dynamic") '
            "or HOROVOD_DYNAMIC_PROCESS_SETS=1."
        )
    return running


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Register a set. All ranks call, members or not, in the same order."""
    running = _dynamic_engine()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError(
            "A ProcessSet made from a communicator can only be given to init(). Pass its ranks."
        )
    _add(running, process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call. False for the global set, or for one that is not registered."""
    running = _dynamic_engine()
    set_id = process_set.process_set_id
    if not set_id or set_id not in running.sets:
        return False
    running.remove_set(set_id)
    process_set._register(None, process_set.ranks, None)
    return True


def _tracer() -> Tracer:
    tracer = engine().tracer
    if tracer is None:
        raise ValueError(
            "A timeline must be allowed before init(): set HOROVOD_TIMELINE=DYNAMIC, or start the "
            "job with `--timeline-filename DYNAMIC`."
        )
    return tracer


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Have rank 0 write a timeline of all ranks to `file_path`. Other ranks need not call."""
    _tracer().start(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    if tracer := engine().tracer:
        tracer.stop()


def is_initialized() -> bool:
    return _engine is not None


def rank() -> int:
    return engine().job.rank


def size() -> int:
    return engine().job.size


def local_rank() -> int:
    """This rank's index on its host."""
    return engine().job.local_rank


def local_size() -> int:
    return engine().job.local_size


def cross_rank() -> int:
    """This host's index among the hosts that have a process with this local rank."""
    return engine().job.cross_rank


def cross_size() -> int:
    return engine().job.cross_size


def is_homogeneous() -> bool:
    """Whether all hosts run equally many ranks."""
    hosts = engine().job.hosts
    return len({hosts.count(host) for host in set(hosts)}) == 1


def mpi_enabled() -> bool:
    """Whether MPI started this job."""
    return _engine is not None and _engine.job.mpi_comm is not None


def gloo_enabled() -> bool:
    """Whether this job runs without MPI, which is what the name means in Horovod."""
    return _engine is not None and _engine.job.mpi_comm is None


def mpi_threads_supported() -> bool:
    # A Slurm step of one task starts MPI only when asked, and scripts ask in this way.
    if engine().job.mpi_comm is None and not (size() == 1 and is_mpi_offered()):
        raise ValueError("This job does not use MPI. Start it with `horovodrun --mpi` or mpirun.")
    from hvdp.transport.mpi import threads_supported

    return threads_supported()
