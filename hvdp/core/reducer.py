"""How the dense gradients of a bucket are combined. Compression plugs in here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hvdp.core.arrays import Array
from hvdp.core.buckets import Slot
from hvdp.transport.base import Transport
from hvdp.transport.reduction import Reduction


class Reducer:
    """The plain allreduce. One instance serves one optimizer or tape."""

    description = "none"
    """Must be equal on all ranks."""
    lossless = True
    """Whether averaging values that all ranks share leaves them as they are."""
    bucket_factor = 1
    """How many times larger than usual a bucket may be, since less of it travels."""

    @property
    def reentrant(self) -> bool:
        """Whether several threads may be in `reduce` at once, each with its own transport."""
        return type(self) is Reducer

    def runs_on(self, device: Any) -> bool:
        """Whether `reduce` takes this GPU's arrays. If not, it gets copies on the host."""
        return type(self) is Reducer

    def loss_scale(self) -> float:
        """What the gradients are multiplied by at present. An adapter that knows replaces this."""
        return 1.0

    def bytes_sent(self, slot: Slot, ranks: int) -> float:
        """What one of `ranks` ranks sends for `slot` in a step, without the network's headers."""
        return 2 * (ranks - 1) / ranks * slot.nbytes

    def note(self) -> Any:
        """A few plain values that travel with this rank's request for a bucket."""
        return None

    def agree(self, notes: Sequence[Any], joined: bool) -> None:
        """Called before `reduce` with the notes of the ranks that have not joined."""

    def reduce(
        self,
        transport: Transport,
        slots: Sequence[Slot],
        sources: Sequence[Array],
        outs: Sequence[Array],
        how: Reduction,
    ) -> None:
        """Reduce flat `sources` into `outs`, with any number of the transport's collectives.

        All ranks are here with the same slots. A source may be its out; if not, it is read-only.
        """
        transport.allreduce(sources, outs, how)

    def commit(self) -> None:
        """The optimizer has stepped on the results since the last commit or discard."""

    def discard(self) -> None:
        """Those results were thrown away."""

    def forget(self, names: Iterable[str]) -> None:
        """The results for these gradients were thrown away."""

    def undo(self, names: Iterable[str]) -> None:
        """The last reduction of these gradients will be repeated, as if it had not happened."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's committed state as host arrays and plain values; empty if it keeps none."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take any rank's `state_dict()`, from a job of any size. Involves no other rank."""
