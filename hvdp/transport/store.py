"""What the transports need from the job in order to find each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Membership(Protocol):
    rank: int
    hosts: list[str]
    backend: str
    mpi_comm: Any
    address: str

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str, source: int | None = None) -> bytes:
        """Wait for `key`. Raises `PeerError` if the rank `source` leaves without putting it."""

    def on_failure(self, callback: Callable[[str], None]) -> None: ...
