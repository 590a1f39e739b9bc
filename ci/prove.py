"""Proves a machine with one or more NVIDIA GPUs, prints a table, and saves a report."""

# This is ci/gpu. It imports only the standard library, since the rest may come from --wheels.

import argparse
import contextlib
import ctypes
import importlib.metadata
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = (
    *("torch", "nccl4py", "cuda-pathfinder"),
    *("cloudpickle", "ml_dtypes", "numpy", "psutil", "PyYAML", "xxhash"),
    *("pytest", "pytest-timeout", "scikit-learn", "tqdm"),
)
TESTS = ("tests/backend/test_gpu.py", "tests/gpu/test_transport.py")
"""These run first, and then all other files with a test that takes one of `_FIXTURES`."""
_FIXTURES = r"^def test_\w+\([^)]*\b(gpus|real|on_nccl|on_device)\b"
NOT_RUN = "not run"
SECONDS = 570
"""For everything. The stages' limits grow in proportion if it is raised."""
ENDING_SECONDS = 8
"""For a stage that is interrupted to say where it was."""
_LONGEST_LOG = 1_000_000
_ON_NCCL = r"uses for \w+:\d+ .*: NCCL\."


def results(log):
    return "; ".join(re.findall(r"RESULT: (.*)", log))


def link_figures(log):
    figures = re.findall(r"latency +(\S+ us)|bandwidth +(\S+ MB/s)", log)
    return "on the GPU: " + ", ".join(map("".join, figures[2:])) if figures[2:] else ""


def accuracy(log):
    return "".join(re.findall(r"Test accuracy.*%", log))


def tally(log):
    counts = Counter(re.findall(r"^tests/\S+::.* (PASSED|FAILED|ERROR|SKIPPED)\b", log, re.M))
    for selected in re.findall(r"(\d+) selected", log)[:1]:
        counts["not reached"] = int(selected) - counts.total()
    return ", ".join(f"{count} {outcome.lower()}" for outcome, count in (+counts).items())


class Stage(NamedTuple):
    name: str
    command: list[str]
    seconds: float
    summary: Callable[[str], str] = results
    proofs: tuple[str, ...] = ()
    """Patterns that its output must hold, besides an exit code of 0."""
    nccl_debug: str = "WARN"
    needs: str = "torch"
    """A package without which it is not run."""


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float = 0.0
    log: str = ""
    why_not: str = ""

    def row(self):
        details = "; ".join(filter(None, [self.why_not, self.stage.summary(self.log)]))
        return f"{self.stage.name:<9} {self.verdict:<12} {self.seconds:4.0f} s  {details}".rstrip()


def stages(scratch, pytest_arguments=()):
    program = [sys.executable, "-m", "ci.prove_ranks"]

    def ranks(count, *words, flags=()):
        launcher = [sys.executable, "-m", "hvdp", "run", "-np", str(count), *flags]
        return [*launcher, "--log-level", "INFO", *program, *map(str, words)]

    def elastic(name, moment):
        command = ranks(3, "elastic", moment, flags=("--min-np", "2"))
        return Stage(name, command, 60, proofs=("RESULT",))

    found = (
        p for p in ROOT.glob("tests/**/test_*.py") if re.search(_FIXTURES, p.read_text(), re.M)
    )
    files = [*TESTS, *sorted(str(path.relative_to(ROOT)) for path in found)]
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--durations=15"]
    pytest += ["--color=no", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    pytest += ["-p", "pytest_timeout", *dict.fromkeys(files), *pytest_arguments]
    learned = r"Test accuracy with 2 rank\(s\): (9\d|100)\."
    return [
        # The most telling come first, since a slow machine does not reach them all.
        Stage("machine", [*program, "machine"], 90),
        Stage("control", ranks(2, "control", scratch), 60, nccl_debug="INFO"),
        Stage("check", ranks(3, "check", "torch"), 50, link_figures, (_ON_NCCL,), "INFO"),
        Stage("loops", ranks(3, "loops"), 70, proofs=(_ON_NCCL,)),
        Stage("backend", ranks(2, "backend"), 70),
        Stage("death", [*program, "death", "saving", str(scratch)], 80),
        elastic("elastic", "backward"),
        Stage("resume", ranks(3, "resume", scratch), 50, proofs=(_ON_NCCL,)),
        Stage("fast", ranks(2, "fast"), 100),
        elastic("commit", "commit"),
        Stage("frozen", [*program, "death", "compiled", str(scratch)], 110),
        Stage("lightning", ranks(2, "lightning"), 60, needs="lightning"),
        Stage("driver", ranks(3, "check", "driver"), 40, link_figures, (_ON_NCCL,)),
        Stage("digits", ranks(2, "digits", scratch), 60, accuracy, (_ON_NCCL, learned)),
        Stage("step", ranks(2, "step", scratch), 70, proofs=(_ON_NCCL,)),
        # Last, since they take the longest, and every one that has run counts.
        Stage("tests", pytest, float("inf"), tally, ("PASSED",)),
    ]


def _end(process):
    """Interrupts the stage's own process group, and then kills what is left of it."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(ENDING_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _lacks(package):
    return not list(importlib.metadata.distributions(name=package))


def run(stage, seconds_left):
    seconds, start = min(stage.seconds, seconds_left - ENDING_SECONDS), time.monotonic()
    if seconds < 1:
        return Outcome(stage, NOT_RUN, why_not="no time was left")
    if _lacks(stage.needs):
        return Outcome(stage, NOT_RUN, why_not=f"{stage.needs} is not installed")
    env = {"NCCL_DEBUG": stage.nccl_debug, **os.environ, "HVDP_TEST_SECONDS": str(seconds)}
    # A file and not a pipe, which a process that is stuck in the driver would keep open.
    with tempfile.TemporaryFile() as file:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            verdict = NOT_RUN
        except KeyboardInterrupt:
            verdict = "INTERRUPTED"
        _end(process)
        file.seek(0)
        log = file.read().decode(errors="replace")
    for proof in stage.proofs:
        if verdict == "ok" and not re.search(proof, log):
            verdict, log = "FAILED", f"{log}\nci/gpu: no line matches {proof}\n"
    if verdict == NOT_RUN and re.search(r"^tests/\S+::.* (FAILED|ERROR)\b", log, re.M):
        verdict = "FAILED"  # what the tests found before their time was up still counts
    why_not = "out of time" if verdict == NOT_RUN else ""
    return Outcome(stage, verdict, time.monotonic() - start, log, why_not)


def report(title, outcomes):
    parts = [title, "", *(outcome.row() for outcome in outcomes)]
    for stage, verdict, _, log, _ in outcomes:
        if len(log) > 2 * _LONGEST_LOG:
            log = f"{log[:_LONGEST_LOG]}\n(cut)\n{log[-_LONGEST_LOG:]}"
        parts += ["", f"===== {stage.name}: {verdict} =====", f"$ {shlex.join(stage.command)}", log]
    return "\n".join(parts)


def prove(chosen, title, output, deadline):
    """Runs every stage, whatever became of the others. The report is whole after each."""
    print(title, flush=True)
    outcomes = []
    for stage in chosen:
        outcomes.append(run(stage, deadline - time.monotonic()))
        output.write_text(report(title, outcomes), encoding="utf-8")
        print(outcomes[-1].row(), flush=True)
        if outcomes[-1].verdict == "INTERRUPTED":
            break
    failed = [outcome.stage.name for outcome in outcomes if outcome.verdict == "FAILED"]
    passed = [outcome.stage.name for outcome in outcomes if outcome.verdict == "ok"]
    rest = [stage.name for stage in chosen if stage.name not in failed + passed]
    ending = (
        f"Failed: {', '.join(failed)}." if failed else "None failed." if rest else "All passed."
    )
    if "control" in failed:
        ending += " The control is PyTorch's own NCCL, so look at the machine before hvdp."
    if rest:
        ending += f" Not run: {', '.join(rest)}. Repeat them with --only and more --seconds."
    print(f"{ending} The report is {output}.")
    return 1 if failed else 2 if rest else 0


def _require_gpu():
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        cause = "its driver, libcuda.so.1, is not installed"
    else:
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        cause = f"the driver finds none (status {status})"
    if not count.value:
        sys.exit(f"ci/gpu: this machine has no NVIDIA GPU: {cause}.")


def _install(wheels, site):
    files = sorted(wheels.resolve().glob("*.whl"))
    if not files:
        sys.exit(f"ci/gpu: --wheels names {wheels}, which holds no .whl file.")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    if subprocess.call([*pip, "--target", site, *files], env={**os.environ, **quiet}):
        sys.exit(f"ci/gpu: pip could not install the wheels in {wheels}; see above.")


def _prepare(options, scratch):
    """Puts this checkout, and the wheels, before the environment's packages in all stages."""
    site = scratch / "site"
    if options.wheels:
        _install(options.wheels, site)
    sys.path[:0] = paths = [str(ROOT), str(site)]
    missing = list(filter(_lacks, PACKAGES))
    if missing:
        sys.exit(
            f"ci/gpu: {sys.executable} lacks {', '.join(missing)}. Install them, or put their "
            "wheels in a folder and pass it as --wheels; docs/gpu-proof.md has the command."
        )
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
    )
    if options.rehearse:
        from tests.gpu import cards, stand_in

        stand_in.build(scratch)
        os.environ[cards.STAND_IN] = str(scratch)


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    add, names = parser.add_argument, [stage.name for stage in stages("")]
    add("--wheels", type=Path, metavar="FOLDER", help="packages to use for this run only")
    add("--output", type=Path, default="gpu-report.txt", metavar="FILE", help="(%(default)s)")
    add("--only", nargs="+", choices=names, default=names, metavar="STAGE", help=", ".join(names))
    add("--seconds", type=float, default=SECONDS, metavar="N", help="for everything (%(default)s)")
    add("--rehearse", action="store_true", help="use the tests' stand-in for a GPU; needs gcc")
    add("-k", metavar="EXPRESSION", help="pytest's choice of tests")
    options = parser.parse_args()
    if not options.rehearse:
        _require_gpu()
    # Also when started in the background, where the stages would inherit an ignored SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _prepare(options, Path(scratch))
        try:
            options.output.open("a").close()
        except OSError as error:
            sys.exit(f"ci/gpu: cannot write {options.output}: {error.strerror}.")
        title = "A REHEARSAL on the stand-in, with no GPU" if options.rehearse else "hvdp on a GPU"
        title += time.strftime(", %Y-%m-%d %H:%M UTC", time.gmtime())
        every = stages(scratch, ["-k", options.k] if options.k else [])
        factor = max(options.seconds / SECONDS, 1)
        chosen = [s._replace(seconds=s.seconds * factor) for s in every if s.name in options.only]
        return prove(chosen, title, options.output, start + options.seconds)


if __name__ == "__main__":
    sys.exit(main())
