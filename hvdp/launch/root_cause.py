"""Which of a job's many failures was the cause."""

import enum
import signal
from dataclasses import dataclass

from hvdp.control.process import hints
from hvdp.control.process.oom import OUT_OF_MEMORY
from hvdp.launch.messages import Exited


class Precedence(enum.IntEnum):
    """The lowest is taken for the root cause, and among equals the earliest."""

    KILLED = 0  # no peer causes this, though a peer may notice it before the agent does
    OWN_FAULT = 1
    LEFT_EARLY = 2
    INDIRECT = 3
    AFTER_PEER = 4


@dataclass
class Failure:
    precedence: Precedence
    text: str
    rank: int | None = None


class Failures(dict[object, Failure]):
    def add(self, precedence: Precedence, text: str, rank: int | None = None) -> None:
        self[text] = Failure(precedence, text, rank)

    def add_for_rank(self, failure: Failure, *, raised: bool = False) -> None:
        """A rank's exception says more than its exit, whichever of them is reported first."""
        if raised or failure.rank not in self:
            self[failure.rank] = failure

    def root_cause(self) -> Failure | None:
        return min(self.values(), key=lambda failure: failure.precedence, default=None)


def exit_failure(name: str, event: Exited, last_words: str, is_victim: bool = False) -> Failure:
    """For a process that reported no exception. `last_words` is its last line on stderr."""
    text = f"{name} {describe_exit(event.code)}"
    if event.out_of_memory:
        text += f"; {OUT_OF_MEMORY}"
    elif event.code > 0 and last_words:
        text += f"; its last words: {last_words}{hints.for_message(last_words)}"
    precedence = Precedence.AFTER_PEER if is_victim else Precedence.OWN_FAULT
    killed = event.code < 0 or event.out_of_memory
    return Failure(Precedence.KILLED if killed else precedence, text, event.rank)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')} (exit code {128 - code})"
