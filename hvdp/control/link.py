"""A worker's connection to the coordinator."""

import itertools
import os
import queue
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from hvdp.control import network, wire
from hvdp.errors import PeerError

Reply = tuple[wire.Message, bytes]
EventHandler = Callable[[wire.Message], None]

_open_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    """Requests from any thread, and events for subscribers. It costs nothing while idle."""

    def __init__(self, endpoint: network.Endpoint) -> None:
        try:
            self._channel = endpoint.connect()
        except OSError as error:
            raise PeerError(
                f"Cannot reach the job's coordinator: {error}. Either the job has ended, or a "
                "firewall is in the way; HOROVOD_GLOO_IFACE chooses the network interface."
            ) from None
        self.endpoint = endpoint
        self.ended = threading.Event()
        self.give_up_after = self._channel.give_up_after
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._pending: dict[int, Future[Reply]] = {}
        self._closed: str | None = None
        self._events: queue.SimpleQueue[wire.Message | EventHandler | None] = queue.SimpleQueue()
        _open_links.add(self)
        network.start_thread(self._receive)
        # Handlers get their own thread, so that they may make requests themselves.
        network.start_thread(self._dispatch)

    def submit(self, op: str, body: bytes = b"", **fields: object) -> Future[Reply]:
        reply: Future[Reply] = Future()
        with self._lock:
            if self._closed:
                raise PeerError(self._closed)
            request = next(self._ids)
            self._pending[request] = reply
        self._channel.post({"op": op, "id": request, **fields}, body)
        return reply

    def put(self, key: str, value: bytes) -> None:
        self.submit("put", value, key=key).result()

    def get(self, key: str, source: int | None = None) -> bytes:
        return self.submit("get", key=key, source=source).result()[1]

    def subscribe(self, handler: EventHandler) -> None:
        """`handler` gets every event in order, earlier ones included, on a background thread."""
        self._events.put(handler)

    def close(self) -> None:
        self._end("This rank has left the job.")
        self._channel.close()
        self._events.put(None)

    def _end(self, reason: str) -> bool:
        with self._lock:
            if self._closed:
                return False
            self._closed = reason
            pending, self._pending = self._pending, {}
        self.ended.set()
        for reply in pending.values():
            reply.set_exception(PeerError(reason))
        return True

    def _receive(self) -> None:
        try:
            while True:
                message, body = self._channel.receive()
                if "event" in message:
                    self._events.put(message)
                    continue
                with self._lock:
                    reply = self._pending.pop(message["id"], None)
                if reply and "error" in message:
                    reply.set_exception(PeerError(message["error"]))
                elif reply:
                    reply.set_result((message, body))
        except OSError as error:
            text = f"the launcher ended or cannot be reached ({error.strerror or error})."
            if self._end(text):
                self._events.put({"event": "failure", "text": text})

    def _dispatch(self) -> None:
        past: list[wire.Message] = []
        handlers: list[EventHandler] = []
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

    def _disown(self) -> None:
        """In a forked child: a copy of the socket left open would hide the parent's death."""
        self._lock = threading.Lock()
        self._closed = "A forked child process is not a rank of the job."
        self._channel.socket.close()


def _disown_links() -> None:
    for link in _open_links:
        link._disown()


os.register_at_fork(after_in_child=_disown_links)
