"""Turns what one rank has found into the same error on all ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hvdp.adapter import Communicator, calls, name_ranks
from hvdp.errors import HorovodInternalError
from hvdp.gradients import digest

gather, sides = calls.gather, digest.sides


def raise_problems(problems: Mapping[int, str]) -> None:
    """`problems` is by global rank, and empty for a rank that has none."""
    if first := next(filter(None, problems.values()), None):
        ranks = name_ranks(rank for rank, problem in problems.items() if problem == first)
        raise ValueError(f"On {ranks}: {first}")


@contextmanager
def together(comm: Communicator, name: str) -> Iterator[None]:
    """If the block fails on any member, all raise. No collective may follow a failure inside."""
    problem, cause = "", None
    try:
        yield
    except HorovodInternalError:
        raise  # which all members have got
    except Exception as error:
        problem, cause = str(error) if type(error) is ValueError else repr(error), error
    try:
        raise_problems(gather(comm, name, problem))
    except ValueError as error:
        raise error from cause
