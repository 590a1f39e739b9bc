"""The asking end of a connection: requests from any thread, and events from the other end."""

import itertools
import os
import queue
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from hvdp.control.messages import GroupFailed
from hvdp.control.net import network, wire
from hvdp.control.net.codec import Message, Query, Reply, T
from hvdp.errors import PeerError
from hvdp.threads import start_thread

_Handler = Callable[[Message], object]
_open_clients: "weakref.WeakSet[CoordinatorClient]" = weakref.WeakSet()


class Client:
    """Matches replies to requests. One thread of the owner's runs `receive`; any may ask."""

    def __init__(self, channel: wire.Channel) -> None:
        self.post = channel.post
        self.ended = threading.Event()
        self._receive = channel.receive
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._pending: dict[int, tuple[Query[Any], Future[Any]]] = {}
        self._closed: str | None = None

    def request(self, request: Query[T]) -> Future[T]:
        """The future raises PeerError if the request is refused, or the connection has ended."""
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                future.set_exception(PeerError(self._closed))
                return future
            request = replace(request, id=next(self._ids))
            self._pending[request.id] = request, future
        self.post(request)
        return future

    def call(self, request: Query[T]) -> T:
        return self.request(request).result()

    def receive(self, on_event: _Handler) -> OSError:
        """Passes on all but the replies. Returns the error with which the connection ends."""
        while True:
            try:
                message = self._receive()
            except OSError as error:
                return error
            if not isinstance(message, Reply):
                on_event(message)
                continue
            with self._lock:
                request, future = self._pending.pop(message.id, (None, Future()))
            if message.error:
                future.set_exception(PeerError(message.error))
            elif request:
                future.set_result(request.result_of(message))

    def end(self, reason: str) -> bool:
        """Fails the open and all later requests. Returns False if that was done before."""
        with self._lock:
            if self._closed:
                return False
            self._closed, pending, self._pending = reason, self._pending, {}
        self.ended.set()
        for _, future in pending.values():
            future.set_exception(PeerError(reason))
        return True


class CoordinatorClient(Client):
    """A rank's connection. One thread receives, and another runs the subscribers' handlers."""

    def __init__(self, endpoint: network.Endpoint) -> None:
        try:
            self.endpoint, self.channel = endpoint, endpoint.connect()
        except OSError as error:
            raise PeerError(
                f"Cannot reach the job's coordinator: {error}. Either the job has ended, or a "
                "firewall is in the way; HOROVOD_GLOO_IFACE chooses the network interface."
            ) from None
        super().__init__(self.channel)
        self._events: queue.SimpleQueue[Message | _Handler | None] = queue.SimpleQueue()
        _open_clients.add(self)
        start_thread(self._listen)
        start_thread(self._dispatch)

    def subscribe(self, kind: type[T], handler: Callable[[T], object]) -> None:
        """`handler` gets each such event in order, earlier ones included, and may make requests."""
        self._events.put(lambda event: isinstance(event, kind) and handler(event))

    def close(self) -> None:
        self.end("This rank has left the job.")
        self.channel.close()
        self._events.put(None)

    def _listen(self) -> None:
        error = self.receive(self._events.put)
        text = f"the launcher ended or cannot be reached ({error.strerror or error})."
        if self.end(text):
            self._events.put(GroupFailed(text))

    def _dispatch(self) -> None:
        past: list[Message] = []
        handlers: list[_Handler] = []
        while item := self._events.get():
            if callable(item):
                handlers.append(item)
                calls = [(item, event) for event in past]
            else:
                past.append(item)
                calls = [(handler, item) for handler in handlers]
            for handler, event in calls:
                try:
                    handler(event)
                except Exception:
                    traceback.print_exc()  # the other handlers must still hear of it

    @staticmethod
    def _after_fork() -> None:
        """A copy of the socket that stayed open in the child would hide the parent's death."""
        for client in _open_clients:
            client._lock = threading.Lock()
            client._closed = "A forked child process is not a rank of the job."
            client.channel.socket.close()


os.register_at_fork(after_in_child=CoordinatorClient._after_fork)
