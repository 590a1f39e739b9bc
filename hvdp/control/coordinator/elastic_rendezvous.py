"""Where the workers of an elastic job wait for the driver's answers. `ElasticClient` asks."""

from typing import Any

from hvdp.control.coordinator.server import Peer
from hvdp.control.environment import MAIN_GUARD_ADVICE
from hvdp.control.messages import GroupOutdated, Progress, Ready, Verdict
from hvdp.control.net.codec import Query


class ElasticRendezvous:
    """Keeps each worker's connection and latest request. Only the driver's thread uses it."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[Peer, Query[Any]]] = {}

    def accept(self, peer: Peer, request: Ready | Progress, *, wanted: bool) -> bool:
        """Either refuses the request, or keeps it for `answer`."""
        earlier, _ = self._latest.get(request.worker, (peer, None))
        if earlier is not peer and earlier.is_open:
            refusal = f"another process is this worker already. {MAIN_GUARD_ADVICE}"
        elif not wanted:
            refusal = "the launcher has given up on this worker."
        else:
            self._latest[request.worker] = peer, request
            return True
        peer.send(request.refuse(refusal))
        return False

    def answer(self, worker: int, result: Verdict | bool) -> None:
        peer, request = self._latest[worker]
        peer.send(request.reply(result))

    def announce_outdated(self, group: int) -> None:
        for peer, _ in self._latest.values():
            if peer.is_open:
                peer.send(GroupOutdated(group))
