"""The launcher's errors. `horovodrun` prints their text and nothing else."""

import signal


class UsageError(ValueError):
    """A flag, setting or file is wrong. Nothing was started."""


class LaunchError(RuntimeError):
    """The job could not start, or failed."""


class Interrupted(LaunchError):
    def __init__(self, number: int, by_ranks: bool = False) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; all ranks were ended")
        self.number = number
        self.by_ranks = by_ranks
        """The launcher itself has had no signal."""


class JobFailed(LaunchError):
    def __init__(self, cause: str, rank: int | None) -> None:
        super().__init__(f"the job failed: {cause}")
        self.rank = rank


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')} (exit code {128 - code})"
