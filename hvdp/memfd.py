"""Files in memory that have no name, and that other processes on the host open through /proc."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(label: str) -> int:
    """Returns a descriptor. Raises OSError where there are no such files, as on macOS."""
    try:
        # Python has os.memfd_create only if it was built against a recent libc, unlike conda's.
        memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
    except AttributeError:
        raise OSError("it needs Linux with glibc 2.27 or later") from None
    descriptor: int = memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"memfd_create failed: {os.strerror(number)}")
    if not os.path.exists(path(os.getpid(), descriptor)):
        os.close(descriptor)
        raise OSError("it needs /proc, which is not mounted")
    return descriptor


def path(pid: int, descriptor: int) -> str:
    return f"/proc/{pid}/fd/{descriptor}"


def problem() -> str | None:
    """Why the ranks on this host could not share memory, if they could not."""
    try:
        os.close(create("hvdp"))
    except OSError as error:
        return str(error)
    return None
