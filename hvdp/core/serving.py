"""Lets one rank collect a part of some state from every rank, whose scripts do not call.

It is what makes `if hvd.rank() == 0: torch.save(optimizer.state_dict(), path)` work when the state
is spread over the ranks. The others answer while they wait, in any collective or as they exit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hvdp.core.negotiation import SERVED, WaitTracker
from hvdp.core.request import Key, Metadata, Request
from hvdp.transport.base import Transport, split


class Parts:
    """What this rank has on offer to the members of one communicator."""

    def __init__(self, waits: WaitTracker) -> None:
        self._waits = waits
        self.offers: dict[str, Callable[[], object]] = {}
        self.orphans: dict[str, set[Key]] = {}
        """Offers whose owner was dropped, each with the requests that were pending then."""

    def met(self, key: Key) -> None:
        """All ranks have come to this request, so they have also passed any drop before it."""
        for name in [name for name, earlier in self.orphans.copy().items() if key not in earlier]:
            del self.orphans[name]
            self.offers.pop(name, None)

    def is_script_waiting(self) -> bool:
        wait = self._waits.by_thread.get(self._waits.training_thread)
        return wait is not None and not wait.request.done


class Collect(Request):
    """Runs on all ranks as soon as one submits it. It yields None if some script is running."""

    kind, joinable, shown_as = SERVED, True, "allgather"
    signature = (SERVED,)

    def __init__(self, parts: Parts, asks: bool) -> None:
        self._parts, self.metadata = parts, asks

    def run(self, transport: Transport, metadata: Metadata) -> Any:
        if not all(transport.exchange(b"." * self._parts.is_script_waiting())):
            return None
        offer = self._parts.offers.get(self.key[0])
        mine = np.frombuffer(transport.signer.dumps(offer and offer()), np.uint8)
        lengths = list(map(int, transport.exchange(b"%d" % len(mine))))
        askers = [bool(each) for each in metadata]
        received = np.empty(sum(lengths) * self.metadata, np.uint8)
        counts = [[length * asks for asks in askers] for length in lengths]
        transport.alltoall(np.tile(mine, sum(askers)), received, counts)
        self.nbytes = sum(lengths)
        return split(received, lengths) if self.metadata else None
