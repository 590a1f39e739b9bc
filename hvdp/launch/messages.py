"""What the driver and a host's agent say to each other."""

from hvdp.control.net.codec import Message
from hvdp.control.net.network import Endpoint, Interface

GREETING = b"hvdp agent "
"""Begins the line with which an agent of any version gives its version and its Python."""
KILL_SECONDS = 5.0
"""The time from SIGTERM to SIGKILL, unless an outside signal has ended the job."""


class SetUp(Message):
    """The first message. The agent answers with a `Machine`."""

    host: str
    cwd: str
    command: list[str]
    env: dict[str, str]
    unset: list[str]
    launcher: Endpoint  # losing this connection ends the host's ranks
    timeout: float  # for trying an address
    grace: float  # how long the ranks may take to end after an outside signal
    proxy_folder: str | None
    interfaces: list[str] | None  # whose addresses to list; all if empty, none if None
    listen: bool  # other hosts may try those addresses until a rank starts


class Machine(Message):
    launcher: str  # the address at which it has reached the launcher
    cores: int
    rdma: bool
    addresses: dict[str, Interface]
    port: int
    spare_port: int  # kept free for torch.distributed's store


class Reach(Message):
    """Has the agent try another host's addresses. It answers with `Reached`."""

    host: str
    endpoint: Endpoint


class Reached(Message):
    host: str
    address: str


class Start(Message):
    rank: int
    env: dict[str, str]
    defaults: dict[str, str]  # these apply only where the user set nothing
    stdin: int | None


class Signal(Message):
    name: str
    rank: int | None = None


class StopRanks(Message):
    """Passes on a signal that asks the whole job to end."""

    name: str
    joined: list[int]  # the ids of the host's processes that have called init()


class Stopped(Message):
    """The ranks that a signal or a debugger holds. The driver asks by sending an empty one."""

    ranks: list[int]


class Quit(Message):
    sweep: bool  # also end descendants that made sessions of their own


class Started(Message):
    rank: int
    pid: int


class Output(Message):
    rank: int
    stream: str
    body: bytes


class Exited(Message):
    rank: int
    code: int
    out_of_memory: bool


class HostFailed(Message):
    text: str  # which names the host
    unreached: bool = False  # it did not answer, so it may only be late


class HostLost(Message):
    """The agent is gone, and so are its ranks."""

    reason: str


class ProxyLost(Message):
    """mpirun has ended the proxy of a rank that still runs."""
