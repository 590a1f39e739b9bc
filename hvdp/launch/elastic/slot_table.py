"""Who works in an elastic job: which slots are free, and which workers form the next group."""

import collections
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hvdp.control.coordinator.server import Peer
from hvdp.control.environment import Placement, place_ranks
from hvdp.control.messages import NextGroup, Progress, Ready
from hvdp.control.net.codec import Reply
from hvdp.control.rank.elastic_client import NO_STATE

Slot = tuple[str, int]
_BOOT_COOLDOWN = (5, 300)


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
    request: Ready | Progress | None = None  # the latest on that connection

    def answer(self, result: NextGroup | bool) -> None:
        assert self.peer and self.request
        self.peer.send(Reply(self.request.id, result))


def ban_seconds(failures: int, cooldown: tuple[int, int] | None) -> float:
    if cooldown is None:
        return math.inf
    low, high = cooldown
    return min(low * 2.0 ** min(failures, 32) + random.uniform(0, low), high)


class SlotTable:
    def __init__(self, max_size: int, cooldown: tuple[int, int] | None) -> None:
        self.offered: dict[str, int] = {}
        self.workers: dict[int, Worker] = {}
        """Those whose process runs, by number."""
        self._max_size, self._cooldown = max_size, cooldown
        self._failures: collections.Counter[Slot] = collections.Counter()
        self._banned_until: dict[Slot, float] = {}
        self._numbers, self._seniorities = itertools.count(), itertools.count()

    @property
    def present(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.gone]

    def is_leaving(self, worker: Worker) -> bool:
        return worker.preempted or worker.slot >= self.offered.get(worker.host, 0)

    def usable_slots(self, now: float) -> list[Slot]:
        slots = ((host, slot) for host, count in self.offered.items() for slot in range(count))
        return [slot for slot in slots if self._banned_until.get(slot, -math.inf) <= now]

    def vacancies(self, now: float) -> list[Slot]:
        """The slots on which to start a worker."""
        room = self._max_size - sum(not self.is_leaving(worker) for worker in self.present)
        taken = {(worker.host, worker.slot) for worker in self.workers.values()}
        return [slot for slot in self.usable_slots(now) if slot not in taken][: max(room, 0)]

    def add(self, slot: Slot) -> Worker:
        worker = Worker(next(self._numbers), *slot)
        self.workers[worker.number] = worker
        return worker

    def ban(self, slot: Slot, now: float, unreached: bool = False) -> float:
        """Returns for how long. An `unreached` host may be booting, so its ban always ends."""
        self._failures[slot] += 1
        cooldown = self._cooldown or (_BOOT_COOLDOWN if unreached else None)
        seconds = ban_seconds(self._failures[slot], cooldown)
        self._banned_until[slot] = now + seconds
        return seconds

    def choose(self, ready: Sequence[Worker]) -> list[Worker]:
        """The next group in rank order, which begins with a holder of the newest commit."""

        def precedence(worker: Worker) -> tuple[float, ...]:
            seniority = math.inf if worker.seniority is None else worker.seniority
            return -worker.commit, self.is_leaving(worker), seniority, worker.number

        ordered = sorted(ready, key=precedence)
        staying = [worker for worker in ordered if not self.is_leaving(worker)]
        chosen = staying[: self._max_size]
        if ordered and ordered[0].commit != NO_STATE and ordered[0] not in chosen:
            # Only workers that are to leave have the state, so one stays to hand it over.
            chosen = [ordered[0], *staying[: max(self._max_size - 1, 1)]]
        hosts = {host: at for at, host in enumerate(dict.fromkeys(w.host for w in chosen))}
        return sorted(chosen, key=lambda worker: hosts[worker.host])

    def admit(self, group: Sequence[Worker]) -> list[Placement]:
        """Places the group. A script chooses its GPU by the first local rank that it gets.

        So a newcomer gets a local rank that no worker on its host began with.
        """
        used: dict[str, list[int]] = collections.defaultdict(list)
        for worker in sorted(group, key=lambda worker: worker.first_local_rank is None):
            taken = used[worker.host]
            if worker.first_local_rank is None:
                worker.first_local_rank = min(set(range(len(taken) + 1)).difference(taken))
                worker.seniority = next(self._seniorities)
            taken.append(worker.first_local_rank)
        in_order = {host: iter(sorted(taken)) for host, taken in used.items()}
        hosts = [worker.host for worker in group]
        places = {
            (host, next(in_order[host])): place
            for host, place in zip(hosts, place_ranks(hosts), strict=True)
        }
        return [
            replace(places[worker.host, worker.first_local_rank or 0], rank=rank)
            for rank, worker in enumerate(group)
        ]
