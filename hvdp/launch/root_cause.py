"""Which of a job's many failures was the cause."""

import signal
from dataclasses import dataclass

from hvdp.control.coordinator.events import Blame, RankEvent
from hvdp.control.process import hints
from hvdp.control.process.oom import OUT_OF_MEMORY
from hvdp.launch.messages import Exited


@dataclass
class Failure:
    blame: Blame
    text: str
    rank: int | None = None


class Failures(dict[object, Failure]):
    def add(self, blame: Blame, text: str, rank: int | None = None) -> None:
        self[text] = Failure(blame, text, rank)

    def add_report(self, event: RankEvent) -> None:
        """A death is left to the rank's agent, which reports it with the exit code."""
        if event.blame is None or event.kind in ("died", "unreachable", "left-early-but-caught"):
            return
        rank = None if event.kind in ("cut", "stranded", "bug") else event.rank
        self[rank if event.detail else event.text] = Failure(event.blame, event.text, rank)

    def add_exit(self, failure: Failure) -> None:
        """A rank's exception says more than its exit, whichever of them is reported first."""
        self.setdefault(failure.rank, failure)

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


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')} (exit code {128 - code})"
