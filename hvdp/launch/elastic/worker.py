"""What the launcher knows of one worker of an elastic job."""

import math
import time
from dataclasses import dataclass
from typing import Any

from hvdp.control.coordinator.server import Peer
from hvdp.control.messages import NextGroup
from hvdp.control.net.codec import Query
from hvdp.control.rank.elastic_client import NO_STATE


@dataclass(eq=False)
class Worker:
    number: int
    host: str
    slot: int
    commit: int = NO_STATE
    seniority: int | None = None  # how many workers joined a group before it; None until it has
    first_local_rank: int | None = None  # by which its script may have chosen a GPU
    preempted: bool = False  # it has had SIGTERM, and so leaves at the next regrouping
    gone: bool = False  # it has failed or was dismissed, although its process may still run
    dismissed: bool = False  # the launcher told it to leave, so no exit of it is a failure
    cause: str | None = None  # why it failed, if that is known before its exit
    kill_at: float = math.inf
    times_seen_stopped: int = 0
    peer: Peer | None = None
    request: Query[Any] | None = None  # the latest on that connection

    def answer(self, result: NextGroup | bool) -> None:
        assert self.peer and self.request
        self.peer.send(self.request.reply(result))

    def retire(self, grace: float) -> None:
        """Nobody waits for it any more, and it is killed unless it ends in time."""
        if not self.gone:
            self.gone, self.kill_at = True, time.monotonic() + grace
