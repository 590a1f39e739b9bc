"""A warning that comes even while this process waits with the GIL held, as in MPI_Init."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from hvdp.control import mpi
from hvdp.control.environment import Launcher
from hvdp.control.process import signals
from hvdp.control.timeouts import Timeouts

_PROGRAM = """
import select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr)
"""


@contextlib.contextmanager
def init_timer(launcher: Launcher, ranks: list[int], timeouts: Timeouts) -> Iterator[None]:
    """These launchers make ranks wait before a coordinator exists that could name the late ones."""
    speaks = timeouts.check and launcher.rank in (ranks[0], ranks[-1])
    if not speaks or launcher.kind not in ("mpirun", "torchrun") or mpi.loaded_module():
        yield
        return
    text = (
        f"hvdp: rank {launcher.rank} has waited {timeouts.warning:g} s for other ranks to reach "
        "hvd.init(); still waiting."
    )
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(timeouts.warning), text]
    with signals.start_helper(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()
