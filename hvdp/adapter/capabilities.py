"""Horovod's `*_built` calls. Nothing is built here, so they say what is installed and usable."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from functools import cache

from hvdp.control.mpi import loaded_module, why_missing
from hvdp.transport.nccl_communicator import version_or_problem

_LOAD_MPI = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"


@cache
def mpi_built(verbose: bool = False) -> bool:
    """Whether mpi4py is installed and finds an MPI library. `verbose` says what is missing."""
    if loaded_module():
        return True
    # In another process, so that this one is still free to start MPI in its own way.
    output = None if verbose else subprocess.DEVNULL
    command = [sys.executable, "-c", _LOAD_MPI]
    found = subprocess.run(command, stdout=output, stderr=output, check=False).returncode == 0
    if verbose and not found:
        print(f"MPI is not available: {why_missing()}.")
    return found


def gloo_built(verbose: bool = False) -> bool:
    """Whether PyTorch, which brings Gloo, is installed."""
    return importlib.util.find_spec("torch") is not None


def nccl_built(verbose: bool = False) -> int:
    """NCCL's version code, or 0."""
    found = version_or_problem()
    if isinstance(found, str) and verbose:
        print(f"NCCL is not available: {found}.")
    return found if isinstance(found, int) else 0


def cuda_built(verbose: bool = False) -> bool:
    """Whether a framework that is loaded was built for CUDA."""
    return _built_for("cuda")


def rocm_built(verbose: bool = False) -> bool:
    """Whether a framework that is loaded was built for ROCm."""
    return _built_for("rocm")


def _built_for(platform: str) -> bool:
    torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch is not None and getattr(torch.version, "hip" if platform == "rocm" else platform):
        return True
    return tensorflow is not None and bool(getattr(tensorflow.test, f"is_built_with_{platform}")())


def ddl_built(verbose: bool = False) -> bool:
    """IBM's DDL is not offered."""
    return False


def ccl_built(verbose: bool = False) -> bool:
    """Intel's oneCCL is not offered."""
    return False
