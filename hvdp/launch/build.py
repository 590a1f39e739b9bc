"""What works on this host, found by trying it: `--check-build`."""

import importlib.machinery
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from hvdp import memfd
from hvdp._version import HOROVOD_VERSION, __version__
from hvdp.launch.errors import LaunchError
from hvdp.launch.mpirun import find_mpirun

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


def describe_build(verbose: bool = False) -> str:
    names = [*_TRIALS, "MPI"]
    with ThreadPoolExecutor(len(names)) as pool:
        problems = dict(zip(names, pool.map(_problem, names), strict=True))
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


def shadowing_problem() -> str | None:
    """A package outranks a module of the same name, so a real Horovod hides hvdp's alias."""
    spec = importlib.machinery.PathFinder.find_spec("horovod")
    if spec is None or os.path.basename(spec.origin or "") != "__init__.py":
        return None
    return (
        f"`import horovod` loads another package, at {os.path.dirname(spec.origin or '')}, which "
        "cannot join this launcher's jobs. Either `import hvdp` instead, or `pip uninstall "
        "horovod` and then reinstall hvdp, since both own the horovodrun command"
    )
