"""The coordinator of an elastic job, at which workers also wait to be put into a group."""

from collections.abc import Callable
from dataclasses import dataclass

from hvdp.control import network, wire
from hvdp.control.coordinator import Coordinator, Event, _Peer


@dataclass(frozen=True)
class Question:
    """What a `Member` asks. It waits until `answer` is called, from any thread."""

    kind: str
    worker: int
    message: wire.Message
    _peer: _Peer

    def answer(self, **fields: object) -> None:
        self._peer.send({"id": self.message["id"], **fields})


class Lobby(Coordinator):
    """`ask`, like `report`, is called with the lock held and must not block."""

    def __init__(self, report: Callable[[Event], None], ask: Callable[[Question], None]) -> None:
        super().__init__(report, retire_frozen=True)
        self._ask = ask
        self._members: dict[int, _Peer] = {}
        self._outside: network.Listener | None = None
        self._handlers["ask"] = self._asked

    def outside_port(self) -> int:
        """Listens beyond loopback from now on, which a job on one machine never has to."""
        with self._lock:
            if self._outside is None:
                self._outside = network.Listener(self._secret, self._serve, outside=True)
            return self._outside.port

    def is_forming(self) -> bool:
        with self._lock:
            return bool(self._forming)

    def announce_outdated(self, group: int) -> None:
        with self._lock:
            for peer in self._members.values():
                peer.send({"event": "outdated", "group": group})

    def rank_ended(self, rank: int, text: str) -> None:
        """Also fails its group, which a rank on a host that was lost could not do itself."""
        super().rank_ended(rank, text)
        with self._lock:
            self._members.pop(rank, None)
            self._dead.pop(rank, None)
            for peer in list(self._peers):
                if peer.rank == rank:
                    self._fail(peer, "died", text)

    def close(self) -> None:
        if self._outside:
            self._outside.close()
        super().close()

    def _asked(self, peer: _Peer, message: wire.Message, body: bytes) -> None:
        question = Question(message["question"], message["worker"], message, peer)
        earlier = self._members.get(question.worker, peer)
        if earlier is not peer and earlier in self._peers:
            question.answer(
                error="another process is this worker already. If a child process (a DataLoader "
                "worker, say) imports your script again, move hvd.init() under "
                "`if __name__ == '__main__':`."
            )
            return
        self._members[question.worker] = peer
        self._ask(question)
