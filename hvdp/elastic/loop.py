"""`@run`: calls the training function again, from the last commit, whenever the ranks change."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from hvdp.adapter.dlpack import await_results
from hvdp.adapter.evaluation import follow_ranks
from hvdp.control.rank import elastic_client
from hvdp.core import runtime
from hvdp.elastic.state import State
from hvdp.errors import (
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    NotInitializedError,
    PeerError,
    causes,
    is_from_graph,
)
from hvdp.gradients.registry import registry
from hvdp.log import log

T = TypeVar("T")
_training: set[tuple[int, int]] = set()
"""The process and thread that are in the training function of an elastic job, if any."""


def await_results_in_training(*_: object) -> None:
    """Call before the script gets to save anything that may come from a collective on the GPU.

    In an elastic job the rank outlives an abort, whose undefined values must reach no file.
    """
    if (os.getpid(), threading.get_ident()) in _training:
        await_results()


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates `func(state, ...)`, which all ranks call, so that it survives changes of ranks.

    The state is synced from rank 0 and `func` is called. When a rank dies, the others restore
    their last commit, regroup, sync and call `func` again; likewise when ranks join or leave. New
    ranks run the script from its top, so no collective may come before this function.
    """
    return run_fn(func, runtime.restart)


def run_fn(func: Callable[..., T], reset: Callable[[], Any]) -> Callable[..., T]:
    """`run`, with a `reset` of the caller's that shuts hvdp down and initialises it again."""

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> T:
        if not isinstance(state, State):
            raise ValueError(
                f"The first argument of a function under @hvd.elastic.run must be its state, "
                f"such as an ObjectState, not a {type(state).__name__}."
            )
        with state._training():
            return _Attempts(state, reset).run(lambda: func(state, *args, **kwargs))

    return wrapper


class _Attempts:
    """One call of a function under `@run`, with all the attempts that it takes."""

    def __init__(self, state: State, reset: Callable[[], Any]) -> None:
        self._state, self._reset = state, reset
        self._client = elastic_client.current()
        self._failures: list[tuple[list[int], int]] = []

    def run(self, train: Callable[[], T]) -> T:
        first, keep_values, skip_sync = True, True, False
        while True:
            try:
                if self._client:
                    registry().enter_elastic_run()
                    follow_ranks()
                self._resume(first, keep_values, skip_sync)
                result = self._guarded(train) if self._client else train()
                if failure := self._state._finish():
                    self._give_up()
                    raise OSError(failure)
                if self._client:
                    self._client.finish()
                return result
            except HostsUpdatedInterrupt as interrupt:
                keep_values, skip_sync = True, interrupt.skip_sync
            except Exception as error:
                if not self._may_recover_from(error):
                    raise
                keep_values = skip_sync = False
            first = False
            # Not in the handler, where the traceback still holds the failed step's tensors.
            self._reset()

    def _resume(self, first: bool, keep_values: bool, skip_sync: bool) -> None:
        known = registry()
        known.is_resuming = True
        try:
            self._state._resume(first, keep_values, skip_sync)
        finally:
            known.is_resuming = False

    def _guarded(self, train: Callable[[], T]) -> T:
        _training.add(here := (os.getpid(), threading.get_ident()))
        try:
            result = train()
        finally:
            _training.discard(here)
        await_results()  # the script may save what it has trained once this returns
        return result

    def _give_up(self) -> None:
        if self._client:
            self._client.give_up()

    def _may_recover_from(self, error: Exception) -> bool:
        if _is_caused_by(error, MismatchError):
            self._give_up()
            return False
        if self._state._is_stopping() and not isinstance(error, elastic_client.JobEnded):
            # The signal may well have killed what feeds this rank its data, or another rank.
            level = "INFO" if _is_caused_by(error, PeerError) else "WARNING"
            log(level, f"Stopping at the last commit. After SIGTERM, training raised {error!r}")
            if self._client is None:
                self._state._stop_alone()
            return True
        if _is_caused_by(error, PeerError):
            if self._client is None:
                return False
        elif not isinstance(error, HorovodInternalError) or isinstance(
            error, NotInitializedError | elastic_client.JobEnded
        ):
            return False
        point = (self._client.workers if self._client else [], self._state._commit_number)
        self._failures = [*self._failures[1 - elastic_client.ATTEMPTS :], point]
        if self._failures.count(point) == elastic_client.ATTEMPTS:
            log(
                "ERROR",
                f"The same ranks failed {elastic_client.ATTEMPTS} times at the same commit.",
            )
            self._give_up()
            return False
        # The launcher reports each death itself, so the ranks do not warn of one too.
        level = "INFO" if _is_caused_by(error, PeerError) else "WARNING"
        log(level, f"Going back to the last commit after: {error}")
        return True


def _is_caused_by(error: Exception, kind: type[Exception]) -> bool:
    names = [f"{each.__name__}: " for each in (kind, *kind.__subclasses__())]
    for link in causes(error):
        if isinstance(link, kind) or (is_from_graph(link) and any(n in str(link) for n in names)):
            return True
    return False
