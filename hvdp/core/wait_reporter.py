"""Takes snapshots of what this rank waits for, for the job's monitor.

It only reads, from the heartbeat's thread, so the data path pays nothing for it.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from time import monotonic

from hvdp.control.process.stacks import (
    FRAMEWORKS,
    StackEntry,
    call_site,
    current_stacks,
    is_exiting,
)
from hvdp.control.stalls import CommunicatorState, RankSnapshot, WaitState
from hvdp.core.communicator import Communicator
from hvdp.core.negotiation import JOIN, LEAVING, Wait, WaitTracker
from hvdp.core.request import Request, label

# A thread that runs nothing but these has no reason to start a collective.
_BYSTANDERS = FRAMEWORKS | {"python", "hvdp", "tqdm", "tensorboard", "tensorboardX", "ray"}

Stacks = Mapping[int, list[StackEntry]]


class WaitReporter:
    def __init__(self, communicators: Mapping[int, Communicator], tracker: WaitTracker) -> None:
        self._communicators, self._tracker = communicators, tracker
        self._first_seen: weakref.WeakKeyDictionary[Request, float] = weakref.WeakKeyDictionary()
        self._cycles: dict[int, int] = {}

    def __call__(self) -> RankSnapshot | None:
        """None unless some request has been pending since the last call."""
        tracker, now = self._tracker, monotonic()
        before = set(self._first_seen)
        communicators = [self._comm(comm, now) for comm in list(self._communicators.values())]
        if all(request.done for request in before):
            return None
        waits = {t: w for t, w in tracker.by_thread.copy().items() if not w.request.done}
        stacks = current_stacks()
        where = call_site(stacks.get(tracker.training_thread, ()))
        states = []
        for thread, wait in sorted(waits.items(), key=lambda item: item[1].number):
            request, site = wait.request, call_site(stacks.get(thread, ())) or where
            states.append(WaitState(request.comm.set_id, label(request.key), wait.number, site))
        return RankSnapshot(
            communicators, states, where, *_is_blocked_and_who_could_submit(tracker, waits, stacks)
        )

    def _comm(self, comm: Communicator, now: float) -> CommunicatorState:
        cycles, executing, pending = comm.snapshot()
        moving = cycles != self._cycles.get(comm.set_id)
        self._cycles[comm.set_id] = cycles
        ages = {}
        for key, request in pending.items():
            # A rank that has joined, or is leaving, is not stalled while the others work.
            if (key == JOIN and moving) or key == LEAVING:
                self._first_seen[request] = now
            ages[label(key)] = round(now - self._first_seen.setdefault(request, now), 2)
        ranks = list(comm.ranks) if comm.set_id else None
        return CommunicatorState(comm.set_id, ranks, cycles, moving, executing, ages)


def _is_blocked_and_who_could_submit(
    tracker: WaitTracker, waits: Mapping[int, Wait], stacks: Stacks
) -> tuple[bool, list[str]]:
    """Whether the training thread is blocked, and which other threads could still submit."""
    threads = {thread.ident: thread for thread in threading.enumerate()}
    main = threading.main_thread().ident
    held = set(waits)
    # A framework runs callbacks on threads of its own, while the caller waits in the framework.
    callbacks = [stacks[t] for t in waits if stacks.get(t) and _is_foreign(t, stacks[t], main)]
    if callbacks and (training_thread := stacks.get(tracker.training_thread)):
        ordered = any(stack[0].owner == "jax" for stack in callbacks)  # later calls queue up
        if ordered or training_thread[-1].owner in FRAMEWORKS:
            held.add(tracker.training_thread)
    others = {
        thread: threads[thread].name if thread in threads else "of a framework"
        for thread, stack in stacks.items()
        if thread not in held
        and not is_exiting(stack)
        and (thread in tracker.submitters or _might_submit(threads.get(thread), stack))
    }
    blocked = bool(waits) and tracker.training_thread not in others
    if blocked and callbacks:
        ours = {tracker.native_ids.get(thread) for thread in waits}
        ours |= {each.native_id for each in threads.values() if each.name.startswith("hvdp-")}
        ours.add(threading.get_native_id())
        blocked = not _is_computing(ours)  # another branch of the graph may be on its way
    # A cancellable wait gives way by itself.
    cancellable = any(wait.cancellable for wait in waits.values())
    return blocked and not cancellable, sorted(others.values())


def _is_foreign(thread: int, stack: list[StackEntry], main: int | None) -> bool:
    return thread != main and stack[0].file != threading.__file__


def _might_submit(thread: threading.Thread | None, stack: list[StackEntry]) -> bool:
    """For a thread that has submitted nothing so far."""
    if thread is None or thread.daemon:
        return False
    if thread is threading.main_thread() or isinstance(thread, threading.Timer):
        return True
    return any(place.owner not in _BYSTANDERS for place in stack)


def _is_computing(ignored: Collection[int | None]) -> bool:
    """Whether another thread of this process wants a core. True where that cannot be told."""
    if not os.path.isdir("/proc/self/task"):
        return True
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            stat = Path("/proc/self/task", task, "stat").read_text(errors="replace")
            name, _, rest = stat.rpartition(") ")
            if rest[:1] in ("R", "D") and int(task) not in ignored and "gloo" not in name:
                return True
    return False
