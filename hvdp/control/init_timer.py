"""A warning that comes even while this process waits with the GIL held, as in MPI_Init."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

_PROGRAM = """
import select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr)
"""


@contextlib.contextmanager
def remind_after(seconds: float, text: str) -> Iterator[None]:
    """Prints `text` if the block lasts that long."""
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(seconds), text]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()
