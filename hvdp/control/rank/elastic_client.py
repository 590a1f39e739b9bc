"""A worker's place in an elastic job, which outlasts the groups of ranks that it is in.

The launcher numbers its workers once and for all. It decides which of them make up each group.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent import futures

from hvdp.control import environment
from hvdp.control.client import CoordinatorClient
from hvdp.control.messages import GroupOutdated, Progress, Ready
from hvdp.control.net.codec import Query, T
from hvdp.control.rank import preemption
from hvdp.errors import HorovodInternalError, PeerError

WORKER = "HVDP_WORKER"
NO_STATE = -1
"""The commit number of a worker that has not been given the state yet."""
ATTEMPTS = 3
"""How often the same ranks may fail at the same point before that counts as a bug."""
_POLL_SECONDS = 0.2


class JobEnded(HorovodInternalError):
    """The launcher will form no further group, or is gone."""


class ElasticClient:
    """The script's thread makes the requests. The client's thread only sets `_outdated`."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.workers: list[int] = []
        """The present group, in rank order."""
        self.commit = NO_STATE
        self.writes_last_commit = False
        """The job is ending, and the launcher has chosen this worker to do that."""
        self._has_told_of_signal = False
        self._group = self._outdated = 0
        self._client = CoordinatorClient(environment.read_endpoint())
        self._client.subscribe(GroupOutdated, self._on_outdated)

    def holds_commit(self, number: int) -> None:
        self.commit = number

    def _on_outdated(self, event: GroupOutdated) -> None:
        self._outdated = event.number

    def _ask(self, request: Query[T]) -> T:
        """The launcher also hears of SIGTERM, before the request or while this worker waits."""
        try:
            self._tell_of_signal()
            answer = self._client.request(request)
            while not futures.wait([answer], _POLL_SECONDS).done:
                self._tell_of_signal()
            return answer.result()
        except PeerError as error:
            raise JobEnded(f"The elastic job cannot go on: {error}") from None

    def _tell_of_signal(self) -> None:
        if preemption.is_asked() and not self._has_told_of_signal:
            self._has_told_of_signal = True
            self._client.request(Progress(self.worker, "pre-empted"))

    def next_group(self) -> environment.Placement:
        """Waits for the launcher to form one. Exits if this worker is not needed any more."""
        answer = self._ask(Ready(self.worker, self.commit))
        if answer.place is None:
            self.writes_last_commit = answer.writes_last_commit
            raise SystemExit(preemption.EXIT_CODE if preemption.is_asked() else 0)
        self.workers, self._group = answer.workers, answer.number
        os.environ.update(answer.place.variables())
        return answer.place

    def is_outdated(self) -> bool:
        """Whether the launcher wants other workers in the group. This costs no message."""
        return self._outdated >= self._group > 0

    def synced(self) -> None:
        """From now on the job fails rather than go on without a rank that has the state."""
        self._ask(Progress(self.worker, "synced"))

    def finish(self) -> None:
        """Returns on every rank or on none, which no collective can promise."""
        if not self._ask(Progress(self.worker, "finished")):
            raise PeerError("A rank failed before all had finished.")

    def give_up(self) -> None:
        """This worker is about to raise an error that other ranks would only run into again."""
        with contextlib.suppress(JobEnded):
            self._ask(Progress(self.worker, "giving up"))


@functools.cache
def current() -> ElasticClient | None:
    """None unless this process is a worker of an elastic job."""
    worker = os.environ.get(WORKER, "")
    is_worker = worker.isdecimal() and environment.SECRET in os.environ
    return ElasticClient(int(worker)) if is_worker else None


def until_joined(join: Callable[[], None]) -> None:
    """Calls `join`; in an elastic job again whenever a rank dies in the middle of it."""
    client, groups = current(), []
    while True:
        try:
            return join()
        except PeerError:
            if client is None:
                raise
            groups.append(client.workers)
            if groups.count(client.workers) == ATTEMPTS:
                client.give_up()
                raise
