"""What the coordinator reports about a rank, and how likely that is to be a root cause."""

import enum
from dataclasses import dataclass
from typing import Literal

EventKind = Literal[
    "late",  # only a warning
    "stuck",  # a deadlock, or the stall limit
    "frozen",  # its process is stopped, or cannot exit
    "cut",  # its host cannot be reached
    "died",
    "unreachable",  # its connection timed out
    "raised",
    "raised-after-peer",  # another rank's end caused the exception
    "left",
    "left-early",  # its exit made another rank fail
    "left-early-but-caught",  # the same, but that rank's script may yet recover
    "stranded",  # others wait for it in init(), and it has ended
    "bug",  # in the coordinator itself
]


class Blame(enum.IntEnum):
    """The lowest is taken for the root cause, and among equals the earliest."""

    KILLED = 0  # no peer causes this, though a peer may notice it before the agent does
    OWN_FAULT = 1
    LEFT_EARLY = 2
    INDIRECT = 3
    AFTER_PEER = 4


@dataclass(frozen=True)
class RankEvent:
    kind: EventKind
    rank: int  # as the launcher numbers them
    text: str
    detail: str = ""  # for an exception: `text` without the rank's name

    @property
    def blame(self) -> Blame | None:
        """None if this is no failure."""
        if self.kind in ("raised", "stranded", "bug"):
            return Blame.OWN_FAULT
        if self.kind in ("left-early", "left-early-but-caught"):
            return Blame.LEFT_EARLY
        if self.kind == "raised-after-peer":
            return Blame.AFTER_PEER
        return None if self.kind in ("late", "left") else Blame.KILLED
