"""Process sets as users hold them. The engine knows them only by id."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from hvdp.control.mpi import is_communicator
from hvdp.errors import NotInitializedError

__all__ = ["ProcessSet", "global_process_set"]


class ProcessSet:
    """Some ranks that run collectives among themselves, given as ranks or as a communicator.

    Register it with `init(process_sets=[...])` or `add_process_set`.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        self._global_rank: int | None = None
        if is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"A ProcessSet takes ranks or an mpi4py communicator, not {ranks_or_comm!r}."
            ) from None

    def _register(self, set_id: int | None, ranks: list[int] | None, rank: int | None) -> None:
        self.process_set_id, self.ranks, self._global_rank = set_id, ranks, rank

    def _set_mpi_comm(self, mpi_comm: object) -> None:
        self.mpi_comm = mpi_comm

    def size(self) -> int | None:
        """The number of members, or None if it is not registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This rank's index among the members, or None if it is not registered."""
        if self.process_set_id is None or self.ranks is None:
            return None
        if self._global_rank not in self.ranks:
            raise ValueError(
                f"Rank {self._global_rank} is not in {self}. Check process_set.included() first."
            )
        return self.ranks.index(self._global_rank)

    def included(self) -> bool | None:
        """Whether this rank is a member, or None while the members are unknown."""
        if not self.ranks:
            return None
        if global_process_set._global_rank is None:
            raise NotInitializedError
        return global_process_set._global_rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> ProcessSet:
        return self  # sets are compared by identity

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self is global_process_set:
            return "global_process_set"
        return super().__reduce_ex__(protocol)


global_process_set = ProcessSet([])
global_process_set._register(0, [], None)
