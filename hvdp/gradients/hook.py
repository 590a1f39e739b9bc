"""How the dense gradients of a bucket are combined, like DDP's comm hook. Compression is one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hvdp.core.arrays import Array
from hvdp.gradients.buckets import TensorSpec
from hvdp.transport.base import Transport
from hvdp.transport.device import Device
from hvdp.transport.reduction import DType, Reduction

WIDE = ("float32", "float64")
"""The types that 16-bit compression narrows."""


class CommHook:
    """The plain allreduce. One instance serves one optimizer or tape."""

    description = "none"
    """Must be equal on all ranks."""
    keeps_state = False
    """Whether it has `metadata` to send and anything to `commit`."""
    bucket_factor = 1
    """How many times larger than usual a bucket may be, since less of it travels."""
    wire_dtype: DType | None = None
    """Set if all that it does is to send float32 and float64 in this type."""

    @property
    def is_elementwise(self) -> bool:
        """Whether it takes a bucket as one array, and on several threads at once."""
        return type(self) is CommHook or self.wire_dtype is not None

    def runs_on(self, device: Device) -> bool:
        """Whether `reduce` takes this GPU's arrays. If not, it gets copies on the host."""
        return type(self) is CommHook

    def use_loss_scale(self, read: Callable[[], float]) -> None:
        """`read` gives what the gradients are multiplied by at present."""

    def metadata(self) -> object:
        """A few plain values that travel with this rank's request for a bucket."""
        return None

    def reduce(
        self,
        transport: Transport,
        specs: Sequence[TensorSpec],
        sources: Sequence[Array],
        outs: Sequence[Array],
        reduction: Reduction,
        metadata: Sequence[Any],
    ) -> None:
        """Reduce flat `sources` into `outs`, with any number of the transport's collectives.

        All ranks are here with the same specs. A source may be its out; if not, it is read-only.
        `metadata` has each rank's, or None for a rank in `join()`.
        """
        transport.allreduce(sources, outs, reduction)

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
