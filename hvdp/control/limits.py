"""How long a job bears with a rank that is late or silent."""

import math
import os
from dataclasses import dataclass

from hvdp.log import notice

WARNING_SECONDS = 30.0
_WARNING = "HOROVOD_STALL_CHECK_TIME_SECONDS"
_SHUTDOWN = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


def number(variable: str, default: float) -> float:
    """The value of an environment variable that must be a number of 0 or more."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{variable}={text!r} is not a number of 0 or more. Correct or unset it.")
    return value


def switch(variable: str) -> bool:
    """Whether an environment variable is an integer above 0, or says so in words."""
    text = os.environ.get(variable, "").strip().lower()
    return text in ("true", "yes", "on") or (text.isdigit() and int(text) > 0)


@dataclass(frozen=True)
class Limits:
    """In seconds. A job follows those of its first rank."""

    check: bool = True
    """Whether stalls and deadlocks are looked for."""
    warning: float = WARNING_SECONDS
    shutdown: float = 0.0
    """0 is never."""
    silence: float = 20.0
    """After this a host is given up, and in an elastic job a frozen rank too."""

    @classmethod
    def from_environment(cls) -> "Limits":
        shutdown = number(_SHUTDOWN, cls.shutdown)
        warning = number(_WARNING, min(cls.warning, shutdown / 2 or math.inf))
        if 0 < shutdown < warning:
            notice(f"{_SHUTDOWN} is ignored, since it is below {_WARNING}.")
            shutdown = 0.0
        silence = number("HVDP_SILENCE_SECONDS", cls.silence) or cls.silence
        return cls(not switch("HOROVOD_STALL_CHECK_DISABLE"), warning, shutdown, silence)

    @property
    def pulse(self) -> float:
        """The time between a rank's signs of life."""
        return max(min(1.0, self.warning / 4, self.silence / 10), 0.1)
