"""What launchers tell a rank through its environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdp.control.network import Endpoint

ADDRESSES = "HOROVOD_GLOO_RENDEZVOUS_ADDR"
PORT = "HOROVOD_GLOO_RENDEZVOUS_PORT"
SECRET = "HOROVOD_SECRET_KEY"
OWN_ADDRESS = "HVDP_ADDRESS"
STARTED_BY_MPI = "HVDP_STARTED_BY_MPI"

MPI_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))


@dataclass(frozen=True)
class Placement:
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


@dataclass(frozen=True)
class Launcher:
    kind: str  # "horovodrun", "torchrun", "mpirun", "srun", or "" for none
    rank: int
    size: int


def read_pair(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(
            f"{rank_name}={rank!r} and {size_name}={size!r} are not a rank and a size. "
            "Leave both to the launcher."
        )
    return int(rank), int(size)


def get_env_rank_and_size() -> tuple[int, int]:
    """The rank and size that a launcher announced, before `init()`; (0, 1) without one."""
    for names in (("HOROVOD_RANK", "HOROVOD_SIZE"), *MPI_VARIABLES):
        if any(name in os.environ for name in names):
            try:
                return read_pair(*names)
            except ValueError as error:
                raise RuntimeError(str(error)) from None
    return 0, 1


def detect_launcher() -> Launcher | None:
    """The innermost launcher: each of these may itself run inside the ones after it."""
    env = os.environ
    if SECRET in env and PORT in env:
        return Launcher("horovodrun", *read_pair("HOROVOD_RANK", "HOROVOD_SIZE"))
    if "TORCHELASTIC_RUN_ID" in env:
        return Launcher("torchrun", *read_pair("RANK", "WORLD_SIZE"))
    # A batch script has SLURM_PROCID too, but only a task started by srun has this.
    in_step = "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env
    for rank_name, size_name in MPI_VARIABLES:
        if size_name in env:
            return Launcher("mpirun", *read_pair(rank_name, size_name))
    if in_step:
        return Launcher("srun", *read_pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    if env.get("HOROVOD_SIZE", "1") != "1" and "PMIX_RANK" not in env:
        raise ValueError(
            f"HOROVOD_SIZE is {env['HOROVOD_SIZE']}, but hvdp's launcher did not start this "
            "process. Use the horovodrun that hvdp installs (`python -m hvdp run`)."
        )
    return None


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


def interface_names() -> list[str]:
    return os.environ.get("HOROVOD_GLOO_IFACE", "").replace(",", " ").split()


def python_command(module: str, executable: str | None = None) -> list[str]:
    """Runs `main()` of one of hvdp's modules, safe from a user's `queue.py` in the folder."""
    root = str(Path(__file__).parents[2])
    path = f"import sys; sys.path[:] = [*filter(None, sys.path), {root!r}]"
    return [executable or sys.executable, "-c", f"{path}; import {module} as m; m.main()"]
