"""How the dense gradients of a bucket are combined. Compression plugs in here."""

from __future__ import annotations

from collections.abc import Sequence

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
