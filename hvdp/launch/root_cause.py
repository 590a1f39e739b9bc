"""Which of a job's many failures was the cause."""

import enum
from typing import NamedTuple

from hvdp.control.coordinator.server import RankEvent
from hvdp.control.process import hints
from hvdp.control.process.cgroups import OUT_OF_MEMORY
from hvdp.launch.errors import describe_exit
from hvdp.launch.messages import Exited


class Blame(enum.IntEnum):
    """The lowest is taken for the root cause, and among equals the earliest."""

    KILLED = 0  # no peer causes this, though a peer may notice it before the agent does
    OWN_FAULT = 1
    LEFT_EARLY = 2
    INDIRECT = 3
    AFTER_PEER = 4


# A death is left to the rank's agent, which reports it with the exit code.
_BLAMES = {
    **dict.fromkeys(("stuck", "frozen", "cut"), Blame.KILLED),
    **dict.fromkeys(("raised", "stranded", "bug"), Blame.OWN_FAULT),
    "left-early": Blame.LEFT_EARLY,
    "raised-after-peer": Blame.AFTER_PEER,
}


class Failure(NamedTuple):
    blame: Blame
    text: str
    rank: int | None = None


class Failures(dict[object, Failure]):
    def add(self, blame: Blame, text: str, rank: int | None = None) -> None:
        self[text] = Failure(blame, text, rank)

    def add_report(self, event: RankEvent) -> None:
        if event.kind in _BLAMES:
            rank = None if event.kind in ("cut", "stranded", "bug") else event.rank
            failure = Failure(_BLAMES[event.kind], event.text, rank)
            self[rank if event.detail else event.text] = failure

    def root_cause(self) -> Failure | None:
        return min(self.values(), key=lambda failure: failure.blame, default=None)


def exit_failure(name: str, event: Exited, last_words: str, is_victim: bool = False) -> Failure:
    """For a process that reported no exception. `last_words` is its last line on stderr."""
    text = f"{name} {describe_exit(event.code)}"
    if event.out_of_memory:
        text += f"; {OUT_OF_MEMORY}"
    elif event.code > 0 and last_words:
        text += f"; its last words: {last_words}{hints.for_message(last_words)}"
    blame = Blame.AFTER_PEER if is_victim else Blame.OWN_FAULT
    killed = event.code < 0 or event.out_of_memory
    return Failure(Blame.KILLED if killed else blame, text, event.rank)
