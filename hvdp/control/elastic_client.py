"""A worker's place in an elastic job, which outlasts the groups of ranks that it is in.

The launcher numbers its workers once and for all. It decides which of them make up each group.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from hvdp.control import environment, wire
from hvdp.control.link import Link
from hvdp.errors import HorovodInternalError, PeerError

WORKER = "HVDP_WORKER"
NO_STATE = -1
"""The commit number of a worker that has not been given the state yet."""
ATTEMPTS = 3
"""How often the same ranks may fail at the same point before that counts as a bug."""


class JobEnded(HorovodInternalError):
    """The launcher will form no further group, or is gone."""


class Member:
    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.workers: list[int] = []
        """The present group, in rank order."""
        self.commit = NO_STATE
        self._group = self._outdated = 0
        self._link = Link(environment.read_endpoint())
        self._link.subscribe(self._heard)

    def _heard(self, event: wire.Message) -> None:
        if event["event"] == "outdated":
            self._outdated = event["group"]

    def _ask(self, question: str, **fields: Any) -> wire.Message:
        try:
            asked = self._link.submit("ask", question=question, worker=self.worker, **fields)
            return asked.result()[0]
        except PeerError as error:
            raise JobEnded(f"The elastic job cannot go on: {error}") from None

    def next_group(self) -> environment.Placement:
        """Waits for the launcher to form one. Exits if this worker is not needed any more."""
        answer = self._ask("ready", commit=self.commit)
        if "workers" not in answer:
            raise SystemExit(0)
        self.workers, self._group = answer["workers"], answer["group"]
        place = environment.Placement(**answer["place"])
        os.environ.update(place.variables())
        return place

    def is_outdated(self) -> bool:
        """Whether the launcher wants other workers in the group. This costs no message."""
        return self._outdated >= self._group > 0

    def synced(self) -> None:
        """From now on the job fails rather than go on without a rank that has the state."""
        self._ask("synced")

    def finish(self) -> None:
        """Returns on every rank or on none, which no collective can promise."""
        if not self._ask("finish")["granted"]:
            raise PeerError("A rank failed before all had finished.")

    def give_up(self) -> None:
        """This worker is about to raise an error that other ranks would only run into again."""
        with contextlib.suppress(JobEnded):
            self._ask("give_up")


@functools.cache
def current() -> Member | None:
    """None unless this process is a worker of an elastic job."""
    worker = os.environ.get(WORKER, "")
    return Member(int(worker)) if worker.isdecimal() and environment.SECRET in os.environ else None


def until_joined(join: Callable[[], None]) -> None:
    """Calls `join`; in an elastic job again whenever a rank dies in the middle of it."""
    member, groups = current(), []
    while True:
        try:
            return join()
        except PeerError:
            if member is None:
                raise
            groups.append(member.workers)
            if groups.count(member.workers) == ATTEMPTS:
                member.give_up()
                raise
