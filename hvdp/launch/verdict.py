"""Which of a failed job's many symptoms was the cause."""

import signal
from dataclasses import dataclass

from hvdp.control import hints
from hvdp.control.memory import OUT_OF_MEMORY

# Lower is more telling. Among equals the earliest wins.
KILLED = 0  # no peer causes this, though a peer may notice it before the agent does
OWN_FAULT = 1
LEFT_EARLY = 2
INDIRECT = 3
AFTER_PEER = 4


@dataclass
class Symptom:
    weight: int
    text: str
    rank: int | None = None


class Verdict:
    def __init__(self) -> None:
        self._symptoms: dict[object, Symptom] = {}
        self._exceptions: dict[int, Symptom] = {}

    def __bool__(self) -> bool:
        return bool(self._symptoms)

    def add(self, weight: int, text: str, rank: int | None = None) -> None:
        self._symptoms[text] = Symptom(weight, text, rank)

    def rank_raised(self, rank: int, text: str, *, after_peer: bool) -> None:
        symptom = Symptom(AFTER_PEER if after_peer else OWN_FAULT, text, rank)
        self._exceptions[rank] = self._symptoms[rank] = symptom

    def rank_failed(
        self, rank: int, host: str, code: int, last_words: str, out_of_memory: bool = False
    ) -> None:
        if rank in self._exceptions:
            return
        text = f"rank {rank} on {host} {describe_exit(code)}"
        if out_of_memory:
            text += f"; {OUT_OF_MEMORY}"
        elif code > 0 and last_words:
            text += f"; its last words: {last_words}{hints.for_message(last_words)}"
        own = AFTER_PEER if "PeerError: " in last_words else OWN_FAULT
        self._symptoms[rank] = Symptom(KILLED if code < 0 or out_of_memory else own, text, rank)

    def cause(self) -> Symptom:
        return min(self._symptoms.values(), key=lambda symptom: symptom.weight)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name} (exit code {128 - code})"
