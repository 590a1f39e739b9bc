"""What the transports need from the job in order to find each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hvdp.errors import PeerError


class Membership(Protocol):
    rank: int
    hosts: list[str]
    backend: str
    mpi_comm: Any
    address: str
    secret: bytes

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str, source: int | None = None) -> bytes:
        """Wait for `key`. Raises `PeerError` if the rank `source` leaves without putting it."""

    def on_failure(self, callback: Callable[[str], None]) -> None: ...


def roll_call(job: Membership, ranks: Sequence[int], key: str, problem: str = "") -> str:
    """Wait for all of `ranks`, and return one of their problems if any has one.

    The first rank collects the answers, so that the store gets three requests for each rank.
    """
    if job.rank != ranks[0]:
        job.put(f"{key}/{job.rank}", problem.encode())
        failure, _, problem = job.get(key, ranks[0]).decode().partition("\0")
        if failure:
            raise PeerError(failure)
        return problem
    try:
        problem = max([problem, *(job.get(f"{key}/{rank}", rank).decode() for rank in ranks[1:])])
    except PeerError as error:
        job.put(key, str(error).encode())
        raise
    job.put(key, f"\0{problem}".encode())
    return problem
