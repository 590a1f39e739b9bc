"""What the driver and a host's agent say to each other."""

from hvdp.control.net.codec import Message, Query
from hvdp.control.net.network import Endpoint, Interface


class Machine(Message):
    cores: int
    rdma: bool
    addresses: dict[str, Interface]
    port: int
    spare_port: int  # kept free for torch.distributed's store


class SetUp(Query[Machine]):
    cwd: str
    command: list[str]
    env: dict[str, str]
    unset: list[str]
    proxy_folder: str | None
    grace: float  # how long the ranks may take to end after an outside signal
    interfaces: list[str] | None = None  # whose addresses to list; all if empty, none if None
    secret: bytes | None = None  # if given, other hosts may try those until a rank starts


class Reach(Query[str]):
    """Asks which of the endpoint's addresses works."""

    endpoint: Endpoint
    timeout: float
    hold: bool  # losing that connection later ends the host's ranks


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


class FindStopped(Query[list[int]]):
    """Asks which ranks a signal or a debugger holds."""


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
    text: str
    lost: bool = False  # the agent is gone, and so are its ranks


class ProxyLost(Message):
    """mpirun has ended the proxy of a rank that still runs."""
