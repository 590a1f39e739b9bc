"""Threads that do not keep the process from ending, as an executor's would."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_thread(
    target: Callable[..., object], *args: object, name: str = "hvdp-control"
) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    return thread


def in_background(name: str, call: Callable[..., T], *args: object) -> Future[T]:
    """For a call that may never return, such as connecting to a peer that has died."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call(*args))
        except Exception as error:
            outcome.set_exception(error)

    start_thread(attempt, name=name)
    return outcome
