"""Everything that decides how a job starts, however the user said it."""

from dataclasses import dataclass

from hvdp.launch.hosts.discovery import HostDiscoveryScript
from hvdp.launch.hosts.lists import HostInfo


@dataclass
class ElasticPlan:
    script: HostDiscoveryScript | None
    hosts: dict[str, int]  # the slots of each, if there is no script
    start_size: int
    min_size: int
    max_size: int
    timeout: float
    reset_limit: int | None
    cooldown: tuple[int, int] | None


@dataclass
class LaunchPlan:
    command: list[str]
    hosts: list[HostInfo]  # each name once, with exactly the slots that get a rank
    backend: str  # "auto", "mpi" or "gloo"
    variables: dict[str, str]
    interfaces: list[str]
    mpi_args: list[str]
    ssh_port: int | None
    ssh_identity_file: str | None
    start_timeout: float
    grace: float  # how long the ranks may take to end after an outside signal
    output_directory: str | None
    timestamps: bool
    verbose: bool
    elastic: ElasticPlan | None  # then `hosts` is empty

    @property
    def size(self) -> int:
        return sum(host.slots for host in self.hosts)

    @property
    def host_of_rank(self) -> list[str]:
        return [host.hostname for host in self.hosts for _ in range(host.slots)]
