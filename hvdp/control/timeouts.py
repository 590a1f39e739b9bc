"""How long a job bears with a rank that is late or silent."""

import math
from dataclasses import dataclass

from hvdp.environ import number, switch
from hvdp.log import notice

WARNING_SECONDS = 30.0
_WARNING = "HOROVOD_STALL_CHECK_TIME_SECONDS"
_SHUTDOWN = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


@dataclass(frozen=True)
class Timeouts:
    """In seconds. A job follows those of its first rank."""

    check: bool = True
    """Whether stalls and deadlocks are looked for."""
    warning: float = WARNING_SECONDS
    shutdown: float = 0.0
    """0 is never."""
    silence: float = 20.0
    """After this a host is given up, and in an elastic job a frozen rank too."""

    @classmethod
    def from_environment(cls) -> "Timeouts":
        shutdown = number(_SHUTDOWN, cls.shutdown)
        warning = number(_WARNING, min(cls.warning, shutdown / 2 or math.inf))
        if 0 < shutdown < warning:
            notice(f"{_SHUTDOWN} is ignored, since it is below {_WARNING}.")
            shutdown = 0.0
        silence = number("HVDP_SILENCE_SECONDS", cls.silence) or cls.silence
        return cls(not switch("HOROVOD_STALL_CHECK_DISABLE"), warning, shutdown, silence)

    @property
    def heartbeat(self) -> float:
        """The time between a rank's heartbeats."""
        return max(min(1.0, self.warning / 4, self.silence / 10), 0.1)
