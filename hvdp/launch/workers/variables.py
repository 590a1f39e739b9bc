"""The environment that ranks get."""

import os
import re
from collections.abc import Iterator, Mapping

from hvdp import lonely
from hvdp.control import environment
from hvdp.control.environment import STARTED_WITHOUT_MPI, Placement
from hvdp.control.net.network import Endpoint
from hvdp.control.rank import elastic_client
from hvdp.launch.messages import SetUp, Start
from hvdp.launch.plan import LaunchPlan
from hvdp.launch.workers.host import Host

# What an enclosing launcher said about the launcher's own process is false for the ranks.
_ENCLOSING = (
    "OMPI_COMM_WORLD_",
    "PMI_",
    "PMIX_RANK",
    "PMIX_NAMESPACE",
    "PMIX_SERVER_",
    "HVDP_STARTED_",
    "TORCHELASTIC_",
)
_SET_PER_RANK = (
    *(environment.SECRET, environment.OWN_ADDRESS, elastic_client.WORKER, "HOROVOD_ELASTIC"),
    *lonely.PLACE,
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
)
_THIS_HOST_ONLY = re.compile("^(BASH_FUNC_|SSH_|OLDPWD$|HOSTNAME$)|CUDA_VISIBLE_DEVICES")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_DEFAULTS = {"PYTHONUNBUFFERED": "1", "PYTHONBREAKPOINT": "hvdp.control.rank.debugger.set_trace"}


def _inherited(*, local: bool) -> dict[str, str]:
    def is_kept(name: str) -> bool:
        is_stale = name.startswith(_ENCLOSING) or name in _SET_PER_RANK
        return not is_stale and (local or not _THIS_HOST_ONLY.search(name))

    return {name: value for name, value in os.environ.items() if is_kept(name)}


def for_host(
    plan: LaunchPlan, host: Host, launcher: Endpoint, proxy_folder: str | None, listen: bool
) -> SetUp:
    env = {**_DEFAULTS, **_inherited(local=host.local), **plan.variables}
    if plan.backend != "auto":
        env["HOROVOD_CONTROLLER"] = env["HOROVOD_CPU_OPERATIONS"] = plan.backend
    if proxy_folder:
        env[environment.STARTED_BY_MPI] = "1"
    elif plan.elastic:
        env.update({STARTED_WITHOUT_MPI: str(plan.elastic.start_size), "HOROVOD_ELASTIC": "1"})
    elif plan.size > 1:
        env[STARTED_WITHOUT_MPI] = str(plan.size)
    unset = list(os.environ.keys() - _inherited(local=True))
    interfaces = plan.interfaces if listen or (plan.elastic and plan.interfaces) else None
    command = host.name, os.getcwd(), plan.command, env, unset
    timeout = plan.start_timeout / 3
    return SetUp(*command, launcher, timeout, plan.grace, proxy_folder, interfaces, listen)


def as_torchrun(plan: LaunchPlan, hosts: Mapping[str, Host]) -> Iterator[dict[str, str]]:
    """For each rank of a fixed job, what torchrun would set besides `lonely.PLACE`."""
    first, numbers = hosts[plan.hosts[0].hostname], {name: at for at, name in enumerate(hosts)}
    shared = {
        "MASTER_ADDR": plan.variables.get("MASTER_ADDR", first.address),
        "MASTER_PORT": plan.variables.get("MASTER_PORT", str(first.machine.spare_port)),
        "GROUP_WORLD_SIZE": str(len(hosts)),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": str(plan.size),
        "TORCHELASTIC_RUN_ID": os.urandom(8).hex(),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # so rank 0 opens the store, if it wants one
    }
    for rank, name in enumerate(plan.host_of_rank):
        yield {**shared, "GROUP_RANK": str(numbers[name]), "ROLE_RANK": str(rank)}


def for_rank(
    plan: LaunchPlan,
    number: int,
    place: Placement,
    host: Host,
    sharing: int,
    torchrun: Mapping[str, str],
    stdin: int | None = None,
) -> Start:
    """`sharing` is the number of workers among which the machine's cores are divided."""
    env = {
        **place.variables(),
        **environment.endpoint_variables(host.coordinator),
        "HOROVOD_HOSTNAME": host.name,
        environment.OWN_ADDRESS: host.address,
    }
    # Trainers join whichever ranks these name, so ranks that train separate models get none.
    if lonely.is_wanted({**os.environ, **plan.variables}):
        env.update(lonely.place_variables(place), **torchrun)
    if plan.elastic:
        env[elastic_client.WORKER] = str(number)
    elif plan.backend == "auto":
        # Horovod's default is mpirun, and scripts that miss these would train each on its own.
        for name in ("rank", "size", "local_rank", "local_size"):
            env[f"OMPI_COMM_WORLD_{name.upper()}"] = str(getattr(place, name))
    threads = str(max(host.machine.cores // sharing, 1))
    defaults = dict.fromkeys(_THREAD_VARIABLES, threads) if place.size > 1 or plan.elastic else {}
    if interface := host.interface:
        env["HOROVOD_GLOO_IFACE"] = defaults["GLOO_SOCKET_IFNAME"] = interface.name
        # Without "=", NCCL takes each name as a prefix, and eth1 would also select eth10.
        defaults["NCCL_SOCKET_IFNAME"] = "=" + (",".join(plan.interfaces) or interface.name)
        defaults.update(_mpi_interface(interface.name, host.machine.rdma and not plan.elastic))
    elif plan.elastic and (plan.elastic.script or len(plan.elastic.hosts) > 1):
        # NCCL reads it once, and a job that begins on one host would choose the loopback.
        defaults["NCCL_SOCKET_IFNAME"] = "^docker,lo"
    return Start(number, env, defaults, stdin)


def _mpi_interface(name: str, rdma: bool) -> dict[str, str]:
    """Only MPI's TCP is steered, so that it stays free to prefer a faster fabric."""
    excluding = "OMPI_MCA_btl_tcp_if_exclude"
    open_mpi = {} if excluding in os.environ else {"OMPI_MCA_btl_tcp_if_include": name}
    return {**open_mpi, "FI_TCP_IFACE": name, **({} if rdma else {"UCX_NET_DEVICES": name})}


def for_mpirun(plan: LaunchPlan) -> dict[str, str]:
    """MPICH copies this to every host. mpirun's own ssh may need the user's key agent."""
    keys = {name: value for name, value in os.environ.items() if name == "SSH_AUTH_SOCK"}
    return {**_inherited(local=False), **plan.variables, **keys}
