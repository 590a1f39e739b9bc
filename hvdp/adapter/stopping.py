"""Lets any training loop stop on all ranks at the same step."""

from hvdp.control.rank import preemption
from hvdp.core import runtime


def stop_requested(here: bool = False) -> bool:
    """Whether any rank has had SIGTERM, or passes a true `here`. All ranks call, and agree.

    From the first call on, SIGTERM no longer ends the process, so make one before the loop.
    A handler that the script has installed is left alone; pass its flag as `here`.
    """
    preemption.listen()
    return agree_to_stop(bool(here))


def agree_to_stop(here: bool = False) -> bool:
    """The collective of `stop_requested`, for a caller that listens only for a while."""
    answers = runtime.communicator().gather("stop_requested", (preemption.is_asked(), here))
    if any(signalled for signalled, _ in answers.values()):
        preemption.ask()
    return any(map(any, answers.values()))
