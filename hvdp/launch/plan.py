"""Everything that decides how a job starts, however the user said it."""

from dataclasses import dataclass, field

from hvdp.launch.hosts import HostInfo


@dataclass
class LaunchPlan:
    command: list[str]
    hosts: list[HostInfo]  # each name once, with exactly the slots that get a rank
    backend: str = "auto"  # or "mpi" or "gloo"
    variables: dict[str, str] = field(default_factory=dict)
    interfaces: list[str] = field(default_factory=list)
    mpi_args: list[str] = field(default_factory=list)
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    start_timeout: float = 30.0
    output_directory: str | None = None
    timestamps: bool = False
    verbose: bool = False

    @property
    def size(self) -> int:
        return sum(host.slots for host in self.hosts)

    @property
    def host_of_rank(self) -> list[str]:
        return [host.hostname for host in self.hosts for _ in range(host.slots)]
