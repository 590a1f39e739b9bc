"""What launchers tell a rank through its environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdp.control.net.codec import Message
from hvdp.control.net.network import Endpoint
from hvdp.environ import count

ADDRESSES = "HOROVOD_GLOO_RENDEZVOUS_ADDR"
PORT = "HOROVOD_GLOO_RENDEZVOUS_PORT"
SECRET = "HOROVOD_SECRET_KEY"
OWN_ADDRESS = "HVDP_ADDRESS"
STARTED_BY_MPI = "HVDP_STARTED_BY_MPI"
STARTED_WITHOUT_MPI = "HVDP_STARTED_WITHOUT_MPI"

MAIN_GUARD_ADVICE = (
    "If a child process (a DataLoader worker, say) imports your script again, move hvd.init() "
    "under `if __name__ == '__main__':`."
)

ENV_LAUNCHER = "env://"
"""Whatever sets PyTorch's four variables and no more, such as Kubeflow's PyTorchJob."""

MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE"),
    ("MPIRUN_RANK", "MPIRUN_NPROCS"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
)
MPI_RANK_VARIABLES = ("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_ID")
"""These launchers do not say how many ranks there are, so only MPI can."""

_ENV_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_RANKS = (
    *("HOROVOD_RANK", "RANK", "SLURM_PROCID"),
    *MPI_RANK_VARIABLES,
    *(rank for rank, _ in MPI_VARIABLES),
)
_SIZES = ("HOROVOD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PALS_LOCAL_SIZE")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers batch scripts and salloc's shells from here


class Placement(Message):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

    def variables(self) -> dict[str, str]:
        return {f"HOROVOD_{name.upper()}": str(value) for name, value in vars(self).items()}


def place_ranks(hosts: Sequence[str]) -> list[Placement]:
    """Every rank's numbers, given every rank's host."""
    on_host: dict[str, int] = {}
    with_local_rank: dict[int, int] = {}
    places = []
    for host in hosts:
        local_rank = on_host.get(host, 0)
        cross_rank = with_local_rank.get(local_rank, 0)
        on_host[host], with_local_rank[local_rank] = local_rank + 1, cross_rank + 1
        places.append((host, local_rank, cross_rank))
    return [
        Placement(rank, len(hosts), local, on_host[host], cross, with_local_rank[local])
        for rank, (host, local, cross) in enumerate(places)
    ]


class Launcher(NamedTuple):
    kind: str  # "horovodrun", "torchrun", "mpirun", "srun", ENV_LAUNCHER, or "" for none
    rank: int
    size: int


def _read_pair(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(
            f"{rank_name}={rank!r} and {size_name}={size!r} are not a rank and a size. "
            "Leave both to the launcher."
        )
    return int(rank), int(size)


def get_env_rank_and_size() -> tuple[int, int]:
    """The rank and size that a launcher announced, before `init()`; (0, 1) without one."""
    try:
        for names in (("HOROVOD_RANK", "HOROVOD_SIZE"), *MPI_VARIABLES):
            if any(name in os.environ for name in names):
                return _read_pair(*names)
        launcher = detect_launcher()
    except ValueError as error:
        raise RuntimeError(str(error)) from None
    return (launcher.rank, launcher.size) if launcher else (0, 1)


def detect_launcher() -> Launcher | None:
    """The innermost launcher: each of these may itself run inside the ones after it."""
    env = os.environ
    if SECRET in env and PORT in env:
        return Launcher("horovodrun", *_read_pair("HOROVOD_RANK", "HOROVOD_SIZE"))
    if "TORCHELASTIC_RUN_ID" in env:
        return Launcher("torchrun", *_read_pair("RANK", "WORLD_SIZE"))
    launcher = _mpirun_or_srun()
    if launcher and launcher.size > 1:
        return launcher
    if launcher is None and "PMIX_RANK" in env:
        return None
    if launcher is None and env.get("HOROVOD_SIZE", "1") != "1":
        raise ValueError(
            f"HOROVOD_SIZE is {env['HOROVOD_SIZE']}, but hvdp's launcher did not start this "
            "process. Use the horovodrun that hvdp installs (`python -m hvdp run`)."
        )
    # A single task may be a shell or a script that has started several ranks by itself.
    return _env_launcher() or launcher


def _mpirun_or_srun() -> Launcher | None:
    for rank_name, size_name in MPI_VARIABLES:
        if size_name in os.environ:
            return Launcher("mpirun", *_read_pair(rank_name, size_name))
    # A batch script has SLURM_PROCID too, but only a task started by srun has both.
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PROCID" in os.environ:
        return Launcher("srun", *_read_pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    return None


def is_mpi_offered() -> bool:
    return "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ


def is_slurm_task(launcher: Launcher) -> bool:
    """`srun --mpi=pmi2` sets the variables of MPICH's mpiexec, and PMI_JOBID besides."""
    if launcher.kind != "mpirun" or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return launcher.kind == "srun"
    return "PMI_JOBID" in os.environ and launcher.size == count("SLURM_STEP_NUM_TASKS")


def _env_launcher() -> Launcher | None:
    size = os.environ.get("WORLD_SIZE", "")
    if size in ("", "-1", "0", "1"):
        return None
    if missing := [name for name in _ENV_VARIABLES if not os.environ.get(name)]:
        raise ValueError(
            f"WORLD_SIZE is {size}, but the ranks cannot meet without {' and '.join(missing)}. "
            f"Set {', '.join(_ENV_VARIABLES)} on every rank, or unset WORLD_SIZE to run alone."
        )
    return Launcher(ENV_LAUNCHER, *_read_pair("RANK", "WORLD_SIZE"))


def require_alone() -> None:
    """For a process that is about to be a job of one: raises if a launcher has said otherwise."""
    sizes = list(_SIZES)
    steps = [count(name) for name in ("SLURM_STEP_ID", "SLURM_STEPID") if name in os.environ]
    if "SLURM_STEP_NUM_TASKS" not in os.environ and steps and steps[0] < _FIRST_SPECIAL_STEP:
        sizes.append("SLURM_NTASKS")
    names = [name for name in sizes if count(name) > 1] + list(filter(count, _RANKS))
    if names:
        said = " and ".join(f"{name}={os.environ[name]}" for name in names)
        raise ValueError(
            f"With {said}, this process is one of several ranks, but it cannot find the others "
            "and would train alone. Start the job with horovodrun, torchrun, srun or the mpirun "
            f"of the library that mpi4py loads, or set {', '.join(_ENV_VARIABLES)} on every "
            f"rank. To run alone, unset {' and '.join(names)}."
        )


def endpoint_variables(endpoint: Endpoint) -> dict[str, str]:
    return {
        ADDRESSES: ",".join(endpoint.addresses),
        PORT: str(endpoint.port),
        SECRET: endpoint.secret.hex(),
    }


def read_endpoint() -> Endpoint:
    env = os.environ
    return Endpoint(tuple(env[ADDRESSES].split(",")), int(env[PORT]), bytes.fromhex(env[SECRET]))


def read_backend(env: Mapping[str, str] = os.environ) -> str:
    choices = set()
    for name in ("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"):
        value = env.get(name, "").strip().lower()
        if value not in ("", "mpi", "gloo", "ccl"):
            raise ValueError(f"{name} is {env[name]!r}; it must be mpi or gloo, or unset.")
        choices.add(value)
    return next((name for name in ("mpi", "gloo") if name in choices), "auto")


def python_command(module: str, executable: str | None = None) -> list[str]:
    """Runs `main()` of one of hvdp's modules, safe from a user's `queue.py` in the folder."""
    root = str(Path(__file__).parents[2])
    path = f"import sys; sys.path[:] = [*filter(None, sys.path), {root!r}]"
    return [executable or sys.executable, "-c", f"{path}; import {module} as m; m.main()"]
