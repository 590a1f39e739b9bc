"""What ranks and the coordinator say to each other."""

from typing import Literal

from hvdp.control.environment import Placement
from hvdp.control.net.codec import Message, Query
from hvdp.control.stalls import RankSnapshot, Waited
from hvdp.control.timeouts import Timeouts


class Coordinate(Message):
    """The orders of a coordinator that is a process of its own."""

    size: int
    secret: bytes
    outside: bool
    if_late: str  # if given, late ranks are not waited for, and this says why


class Welcome(Message):
    hosts: list[str]
    address: str  # at which the coordinator sees this rank's host


class Join(Query[Welcome]):
    """Every version of hvdp knows this name, so that it can name a rank of another version."""

    ranks: tuple[int, ...]  # the whole group; these and `rank` are the launcher's numbers
    rank: int
    host: str
    pid: int
    version: str
    timeouts: Timeouts = Timeouts()
    machine: str = ""  # if given, this tells the hosts apart, whatever their names


class Put(Query[bytes]):
    key: str
    body: bytes
    only_if_first: bool = False  # the answer is then the value that the key has


class Get(Query[bytes]):
    key: str
    source: int | None = None  # the rank that would put it


class RankError(Message):
    text: str  # goes after the rank's name, as in "raised KeyError: 'x'"
    where: str = ""
    after_peer: bool = False  # another rank's end caused it


class Loss(Message):
    """A call that a rank could not finish, because another rank had ended."""

    peer: int | None = None  # that rank, if it is known
    collective: str = ""


class Goodbye(Message):
    reason: str
    cycles: dict[str, int]  # how many it finished, for each of its communicators
    causes: dict[str, str]  # why some of those had failed already


class Leave(Query[None]):
    error: RankError | None  # the exception that is being handled, if any
    fatal: bool = False  # the process ends with it, so this is a death and no goodbye
    loss: Loss | None = None
    goodbye: Goodbye | None = None


class GroupFailed(Message):
    text: str


class RankLeft(Message):
    rank: int
    goodbye: Goodbye | None


class StackDump(Message):
    """How to get the stack of a rank that holds the GIL."""

    descriptor: int
    name: str
    receiver: int  # the kernel's id of the thread to signal
    thread: int  # Python's id of the thread whose stack is wanted


class HeartbeatReply(Message):
    wants_stack: bool = False
    warnings: tuple[str, ...] = ()
    start_probe_on: str = ""


class Heartbeat(Query[HeartbeatReply]):
    address: str
    dump: StackDump | None
    snapshot: RankSnapshot | None
    unanswered: list[str] | None  # addresses that ignore its packets; None if it did not look
    stack: list[str] | None
    held_up_by: tuple[str, ...] = ()  # the threads that keep it alive after the script's exit
    waited: Waited | None = None


class ProbeReady(Message):
    host: str


class ProcessState(Message):
    state: str  # psutil's name for it, or "gone"
    stack: list[str] | None = None
    out_of_memory: bool = False


class Inspect(Query[ProcessState]):
    pid: int | None  # None asks only whether memory ran out
    dump: StackDump | None = None


class Prompt(Message):
    """A rank's debugger asks the launcher for a line."""

    place: str  # names the rank and its breakpoint
    text: str  # all that it has written since the last line


class Typed(Message):
    line: str | None  # None if the launcher has no input
    interrupted: bool = False  # by Ctrl-C


class NextGroup(Message):
    number: int
    workers: list[int]
    place: Placement | None  # None dismisses the worker
    writes_last_commit: bool = False


class Ready(Query[NextGroup]):
    worker: int
    commit: int


class Progress(Query[bool]):
    worker: int
    stage: Literal["synced", "finished", "giving up", "pre-empted"]


class GroupOutdated(Message):
    number: int
