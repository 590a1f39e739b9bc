"""Starting the jobs of `troubled.py`, and reading what they say while they run."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness import horovodrun
from tests.launch.support import wait_until
from tests.launch.test_other_launchers import mpirun

SCRIPT = Path(__file__).with_name("troubled.py")
QUICK = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1"}


def launcher(kind, size):
    if kind == "mpirun":
        return mpirun(sys.executable, size)
    return horovodrun("-np", size, *kind.split()[1:])


def line_of(comment):
    """The number of the script's line that ends in this comment."""
    lines = SCRIPT.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return number


def site(comment):
    return f"{SCRIPT}:{line_of(comment)}"


class Run:
    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output
        return self.output

    def wait_for_stall(self, seconds):
        """Until a warning says that a collective has waited this long."""

        def longest():
            return max(map(int, re.findall(r"has waited (\d+) s", self.output)), default=0)

        wait_until(lambda: longest() >= seconds or self.process.poll() is not None)
        assert longest() >= seconds

    def release(self):
        (self.folder / "release").touch()

    def finish(self):
        return self.process.wait(90)

    def verdict(self):
        """The lines from the one that names the cause on; there must be just one such."""
        assert self.finish() != 0
        _, said = self.output.split(": the job failed: ")
        return said.splitlines()


@contextlib.contextmanager
def running(command, *arguments, env=QUICK, script=SCRIPT):
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w") as output:
        process = subprocess.Popen(
            list(map(str, [*command, sys.executable, script, *arguments])),
            env={**os.environ, "RELEASE": f"{name}/release", **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        run = Run(process, Path(name))
        try:
            yield run
        finally:
            process.terminate()
            process.wait()
            print(run.output)
