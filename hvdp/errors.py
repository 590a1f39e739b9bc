"""The exceptions that every layer shares. The names are Horovod's, because scripts catch them."""

from collections.abc import Iterator

__all__ = [
    "HorovodInternalError",
    "HorovodVersionMismatchError",
    "HostsUpdatedInterrupt",
    "StepAbortedError",
]


class HorovodInternalError(RuntimeError):
    """A collective failed."""


class MismatchError(HorovodInternalError):
    """The ranks asked for different things. Only this collective failed; the job stays usable."""


class StepAbortedError(MismatchError):
    """A rank's backward pass failed, and the step cannot be repaired.

    Every rank gets it. No weight has changed, so all may go on with another batch.
    """


class PeerError(HorovodInternalError):
    """A rank left or died, or a link broke. Every later collective fails too."""


class NotInitializedError(HorovodInternalError, ValueError):
    """`init()` has not run. Horovod raises either base class here, depending on the call."""

    def __init__(self, message: str = "hvdp is not initialised: call hvd.init() first.") -> None:
        super().__init__(message)


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job changed."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, since hvdp is built against no framework. Scripts may still catch it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} {version} is installed, but {installed_version} was expected.")
        self.name = name
        self.version = version
        self.installed_version = installed_version


def causes(error: BaseException | None, *, with_context: bool = False) -> Iterator[BaseException]:
    """The error and those it was raised from; `with_context` adds those it was raised during."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if with_context else None)


def is_from_graph(error: BaseException) -> bool:
    """TensorFlow and JAX drop a callback's exception, and raise one of their own with its text.

    Under jit's fast dispatch that is a plain ValueError.
    """
    is_theirs = type(error).__module__.startswith(("tensorflow", "jax"))
    return is_theirs or (type(error) is ValueError and "Traceback (most recent" in str(error))
