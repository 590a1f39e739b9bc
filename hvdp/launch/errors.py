"""The launcher's errors. `horovodrun` prints their text and nothing else."""


class UsageError(ValueError):
    """A flag, setting or file is wrong. Nothing was started."""


class LaunchError(RuntimeError):
    """The job could not start, or failed."""
