"""The `horovodrun` command, which is also `hvdp run`, and its `--check-build`."""

import importlib.machinery
import os
import subprocess
import sys
from typing import NoReturn

from hvdp import memfd
from hvdp._version import HOROVOD_VERSION, __version__
from hvdp.launch.elastic.driver import driver_for
from hvdp.launch.errors import Interrupted, LaunchError, UsageError
from hvdp.launch.mpirun import find_mpirun
from hvdp.launch.options.flags import parse_args
from hvdp.launch.options.resolve import make_plan
from hvdp.launch.output import fill_closed_streams, lost, say
from hvdp.threads import in_background

# Each runs in a process of its own, since a broken installation can crash the one that imports it.
_TRIALS = {
    "TensorFlow": "import hvdp.tensorflow",
    "PyTorch": "import hvdp.torch",
    "JAX": "import hvdp.jax",
    "Gloo": "import torch.distributed as d; assert d.is_gloo_available(), 'torch lacks Gloo'",
    "NCCL": "import hvdp.adapter.capabilities as c; assert c.nccl_built(), 'no library found'",
}
_LISTS = {
    "Frameworks": ("TensorFlow", "PyTorch", "MXNet", "JAX"),
    "Controllers": ("MPI", "Gloo"),
    "Tensor Operations": ("NCCL", "DDL", "CCL", "MPI", "Gloo", "Shared memory"),
}


def _problem(name: str) -> str | None:
    if name == "MPI":
        try:
            find_mpirun()
        except LaunchError as error:
            return str(error)
        return None
    trial = subprocess.run(
        [sys.executable, "-c", _TRIALS[name]], capture_output=True, text=True, errors="replace"
    )
    if trial.returncode == 0:
        return None
    return (trial.stderr.strip().splitlines() or [f"exit code {trial.returncode}"])[-1]


def _describe_build(verbose: bool) -> str:
    trials = {name: in_background("hvdp-trial", _problem, name) for name in (*_TRIALS, "MPI")}
    problems = {name: trial.result() for name, trial in trials.items()}
    problems["Shared memory"] = memfd.problem()
    lines = [f"Horovod v{HOROVOD_VERSION}:"]
    for title, entries in _LISTS.items():
        lines += ["", f"Available {title}:"]
        for name in entries:
            problem = problems.get(name, "not offered")
            reason = f"  ({problem})" if problem and verbose else ""
            lines.append(f"    [{' ' if problem else 'X'}] {name}{reason}")
    if problems["MPI"] and not verbose:
        lines += ["", f"For --mpi, {problems['MPI']}."]
    return "\n".join([*lines, "", f"Provided by hvdp {__version__}."])


def _shadowing_problem() -> str | None:
    """A package outranks a module of the same name, so a real Horovod hides hvdp's alias."""
    spec = importlib.machinery.PathFinder.find_spec("horovod")
    if spec is None or os.path.basename(spec.origin or "") != "__init__.py":
        return None
    return (
        f"`import horovod` loads another package, at {os.path.dirname(spec.origin or '')}, which "
        "cannot join this launcher's jobs. Either `import hvdp` instead, or `pip uninstall "
        "horovod` and then reinstall hvdp, since both own the horovodrun command"
    )


def main(argv: list[str], prog: str = "hvdp run") -> int:
    """Returns 0, 1 for a failed job, 2 for a wrong request, or 128 + the signal that ended it."""
    fill_closed_streams()
    try:
        options = parse_args(argv, prog)
        if problem := _shadowing_problem():
            say(f"warning: {problem}")
        if options.check_build:
            print(_describe_build(options.verbose))
        else:
            driver_for(make_plan(options)).run()
    except (UsageError, LaunchError) as error:
        say(str(error))
        if isinstance(error, Interrupted):
            return 128 + error.number
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:  # before any rank was started
        return 130
    for stream, reason in lost.items():
        say(f"every rank succeeded, but some of their {stream} was lost: {reason}")
    return 1 if lost else 0


def horovodrun() -> NoReturn:
    sys.exit(main(sys.argv[1:], "horovodrun"))
