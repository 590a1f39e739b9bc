"""Tells when the user's `backward()` call ends. Autograd's private calls are all used here."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

current_task: Callable[[], int] = torch._C._current_graph_task_id


class Listener(Protocol):
    def expect_pass(self) -> None:
        """Autograd has returned, if only from a nested pass, or has raised."""

    def end_pass(self) -> Iterable[Any]:
        """Start what is left to start, and return the requests in flight."""

    def await_pass(self, soft: list[Any]) -> None: ...


def _release(listeners: Iterable[Listener]) -> None:
    for listener in listeners:
        listener.expect_pass()


class _Pass:
    def __init__(self) -> None:
        self.listeners: dict[Listener, None] = {}
        self._release = weakref.finalize(self, _release, self.listeners)
        self._release.atexit = False

    def finish(self) -> None:
        self._release()
        # A reentrant checkpoint runs a backward pass of its own inside a node of the outer one.
        node = torch._C._current_autograd_node()
        outer = [] if node is None else [edge for edge, _ in node.next_functions if edge]
        if outer:
            self._hand_over(outer)
            return
        # All start before any waits, since ranks may have met the optimizers in different orders.
        soft = [request for listener in self.listeners for request in listener.end_pass()]
        for listener in self.listeners:
            listener.await_pass(soft)

    def _hand_over(self, nodes: list[Any]) -> None:
        def in_outer_pass(_: Any) -> None:
            for handle in handles:
                handle.remove()
            for listener in self.listeners:
                notify_at_end(listener)

        handles = [node.register_prehook(in_outer_pass) for node in nodes]


# Autograd holds a pass through its callback, so one that raises disappears from here.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def notify_at_end(listener: Listener) -> None:
    """Called during a backward pass."""
    task = current_task()
    running = _passes.get(task)
    if running is None:
        running = _passes[task] = _Pass()
        torch.autograd.Variable._execution_engine.queue_callback(running.finish)
    running.listeners[listener] = None


def will_accumulate(param: torch.Tensor) -> bool:
    """In a hook on `param`: whether this is `backward()`, rather than `autograd.grad()`."""
    node = torch.autograd.graph.get_gradient_edge(param).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # how it answers for a leaf under autograd.grad()
        return False


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor lies on the same storage."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # `tensor` and `storage` are two
