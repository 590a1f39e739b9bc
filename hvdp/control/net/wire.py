"""Messages between hvdp's processes, and the handshake that proves a job's secret.

A stranger gets to send only the fixed-size handshake, so it cannot make the listener allocate.
"""

import contextlib
import hmac
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

from hvdp.control.net import codec

_HANDSHAKE_SECONDS = 10.0
_MAGIC = b"hvdp/1\r\n"
_TOKEN_BYTES = 32
_LENGTHS = struct.Struct("!IQ")
_MAX_HEADER_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20


class LinkError(ConnectionError):
    """The other end closed, or is not part of this job."""


def make_secret() -> bytes:
    return os.urandom(_TOKEN_BYTES)


def _sign(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _read_exactly(read: Callable[[int], bytes], count: int) -> bytes:
    parts = []
    while count:
        part = read(min(count, _CHUNK_BYTES))
        if not part:
            raise LinkError("the connection closed")
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


class Channel:
    """Messages over a byte stream that is already private. Any thread sends; one receives."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read, self._write = read, write
        self._send_lock = threading.Lock()

    def send(self, message: codec.Message) -> None:
        header, body = codec.encode(message)
        frame = _LENGTHS.pack(len(header), len(body)) + header
        with self._send_lock:
            self._write(b"".join((frame, body, self._seal(frame, body))))

    def post(self, message: codec.Message) -> None:
        """Sends if the other end is still there; its loss is for the receiving thread to see."""
        with contextlib.suppress(OSError):
            self.send(message)

    def receive(self) -> codec.Message:
        """Raises OSError when the stream ends or is damaged."""
        lengths = _read_exactly(self._read, _LENGTHS.size)
        header_size, body_size = _LENGTHS.unpack(lengths)
        if header_size > _MAX_HEADER_BYTES:
            raise LinkError("a message was too large")
        header = _read_exactly(self._read, header_size)
        body = _read_exactly(self._read, body_size)
        self._verify(lengths + header, body)
        try:
            return codec.decode(header, body)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise LinkError("a message was damaged") from None

    def _seal(self, frame: bytes, body: bytes) -> bytes:
        return b""

    def _verify(self, frame: bytes, body: bytes) -> None:
        pass


class SignedChannel(Channel):
    """A TCP connection whose other end proved the secret. Messages are signed, not encrypted."""

    def __init__(self, sock: socket.socket, send_key: bytes, receive_key: bytes) -> None:
        super().__init__(sock.recv, sock.sendall)
        self.socket = sock
        self.local_address: str = sock.getsockname()[0]
        self.remote_address: str = sock.getpeername()[0]
        self.is_local = self.local_address == self.remote_address
        self._send_key, self._receive_key = send_key, receive_key
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # This gives up after 30 s of silence. A kernel answers even if its process is busy.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def give_up_after(self, seconds: float) -> None:
        """Limits how long sent data may go unacknowledged, which keepalives do not cover."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            with contextlib.suppress(OSError):  # closed already
                limit = round(min(1000 * seconds, 2**31 - 1))
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)

    def close(self) -> None:
        hang_up(self.socket)
        self.socket.close()

    # Each signature is the key of the next, so a message cannot be replayed or dropped.
    def _seal(self, frame: bytes, body: bytes) -> bytes:
        signature = _sign(self._send_key, frame, body)
        self._send_key = _sign(self._send_key, signature)
        return signature

    def _verify(self, frame: bytes, body: bytes) -> None:
        signature = _read_exactly(self._read, _TOKEN_BYTES)
        if not hmac.compare_digest(signature, _sign(self._receive_key, frame, body)):
            raise LinkError("a message was altered on its way")
        self._receive_key = _sign(self._receive_key, signature)


def hang_up(sock: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _token_reader(sock: socket.socket, seconds: float) -> Callable[..., bytes]:
    """All of its reads together may take that long."""
    deadline = time.monotonic() + seconds

    def read(count: int) -> bytes:
        sock.settimeout(max(deadline - time.monotonic(), 0.001))
        return sock.recv(count)

    return lambda count=_TOKEN_BYTES: _read_exactly(read, count)


def _derive(secret: bytes, challenges: bytes) -> list[bytes]:
    purposes = (b"client proof", b"server proof", b"client key", b"server key")
    return [_sign(secret, purpose, challenges) for purpose in purposes]


def handshake_as_server(sock: socket.socket, secret: bytes) -> SignedChannel:
    read = _token_reader(sock, _HANDSHAKE_SECONDS)
    ours = os.urandom(_TOKEN_BYTES)
    sock.sendall(_MAGIC + ours)
    client_proof, server_proof, client_key, server_key = _derive(secret, ours + read())
    if not hmac.compare_digest(read(), client_proof):
        raise LinkError("wrong secret")
    sock.sendall(server_proof)
    return SignedChannel(sock, server_key, client_key)


def connect(address: str, port: int, secret: bytes, timeout: float) -> SignedChannel:
    """Raises OSError unless the listener at this address proves the same secret."""
    sock = socket.create_connection((address, port), timeout)
    try:
        read = _token_reader(sock, timeout)
        if read(len(_MAGIC)) != _MAGIC:
            raise LinkError("another program answers there")
        ours = os.urandom(_TOKEN_BYTES)
        client_proof, server_proof, client_key, server_key = _derive(secret, read() + ours)
        sock.sendall(ours + client_proof)
        with contextlib.suppress(LinkError):
            if hmac.compare_digest(read(), server_proof):
                return SignedChannel(sock, client_key, server_key)
        raise LinkError("the listener there does not share this job's secret")
    except BaseException:
        sock.close()
        raise
