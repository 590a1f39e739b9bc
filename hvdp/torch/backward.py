"""Tells when the user's `backward()` call ends. Autograd's private calls are all used here."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch.autograd.graph import Node

from hvdp.core.request import Request
from hvdp.torch.hooks import uncompiled

current_task: Callable[[], int] = torch._C._current_graph_task_id


class Listener(Protocol):
    def expect_pass(self) -> None:
        """Autograd has returned, if only from a nested pass."""

    def end_pass(self) -> bool:
        """The user's call is about to return. Returns whether there is a round to run."""

    def start_round(self) -> Iterable[Request]:
        """Start what is left to start, and return the requests in flight."""

    def await_round(self, soft: Sequence[Request]) -> bool:
        """Returns whether another round must follow."""

    def abandon_pass(self, number: int) -> None:
        """The pass with this number has raised."""


def _abandon(listeners: Mapping[Listener, int]) -> None:
    for listener, number in listeners.items():
        listener.abandon_pass(number)


class _Pass:
    """Autograd holds it through its callback, and drops it unfinished if the pass raises."""

    def __init__(self) -> None:
        self.listeners: dict[Listener, int] = {}
        self._on_failure = weakref.finalize(self, uncompiled(_abandon), self.listeners)
        self._on_failure.atexit = False

    def finish(self) -> None:
        for listener in self.listeners:
            listener.expect_pass()
        # A reentrant checkpoint runs a backward pass of its own inside a node of the outer one.
        node = torch._C._current_autograd_node()
        outer = [] if node is None else [edge for edge, _ in node.next_functions if edge]
        try:
            if outer:
                self._hand_over(outer)
            else:
                self._run_rounds()
        except BaseException:
            self._on_failure()
            raise
        self._on_failure.detach()

    def _run_rounds(self) -> None:
        due = [listener for listener in self.listeners if listener.end_pass()]
        while due:
            # All start before any waits, since ranks may have met the optimizers in any order.
            soft = [request for listener in due for request in listener.start_round()]
            due = [listener for listener in due if listener.await_round(soft)]

    def _hand_over(self, nodes: Sequence[Node]) -> None:
        def in_outer_pass(_: object) -> None:
            for handle in handles:
                handle.remove()
            for listener, number in self.listeners.items():
                notify_at_end(listener, number)

        hook = torch.compiler.disable(in_outer_pass)
        handles = [node.register_prehook(hook) for node in nodes]


_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # autograd has a thread for each device


def call_at_end(function: Callable[[], None]) -> None:
    """Called during a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def notify_at_end(listener: Listener, number: int) -> None:
    """Called during a backward pass, to which the listener has given a number."""
    task = current_task()
    with _lock:
        running = _passes.get(task)
        if running is None:
            running = _passes[task] = _Pass()
            call_at_end(partial(uncompiled(_Pass.finish), running))
        running.listeners[listener] = number


def runs_no_callbacks() -> bool:
    """Whether this pass runs under compiled autograd, which never calls what is queued."""
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def finish_now(listener: Listener, number: int) -> None:
    """For such a pass, once it has accumulated the listener's last gradient."""
    ending = _Pass()
    ending.listeners[listener] = number
    ending.finish()


def will_accumulate(param: torch.Tensor) -> bool:
    """In a hook on `param`: whether this is `backward()`, rather than `autograd.grad()`."""
    node = torch.autograd.graph.get_gradient_edge(param).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # how it answers for a leaf under autograd.grad()
        return False


def shares_memory(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor lies on the storage."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # `storage` itself counts too
