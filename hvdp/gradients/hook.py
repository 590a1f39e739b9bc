"""How the dense gradients of a bucket are combined, like DDP's comm hook. Compression is one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hvdp.gradients.buckets import TensorSpec
from hvdp.transport.base import Flats, Transport
from hvdp.transport.device import Device, on_host
from hvdp.transport.reduction import DType, Reduction
from hvdp.transport.staged import StagedTransport

WIDE = ("float32", "float64")
"""The types that 16-bit compression narrows."""


class GradBucket(NamedTuple):
    """Flat gradients to reduce. A source may be its out; if not, it is read-only."""

    transport: Transport
    specs: Sequence[TensorSpec]
    sources: Flats
    outs: Flats
    reduction: Reduction
    metadata: Sequence[Any]
    """Each rank's, or None for a rank in `join()`."""

    def allreduce(self, positions: Sequence[int]) -> None:
        """Reduce these gradients as they are."""
        sources, outs = [self.sources[at] for at in positions], [self.outs[at] for at in positions]
        self.transport.allreduce(sources, outs, self.reduction)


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

    def run(self, bucket: GradBucket) -> None:
        """`reduce`, through the host unless it runs on the bucket's GPU."""
        link = bucket.transport
        if isinstance(link, StagedTransport) and not self.runs_on(link.device):
            with on_host(bucket.sources, bucket.outs) as (sources, outs):
                self.reduce(bucket._replace(transport=link.host, sources=sources, outs=outs))
        else:
            self.reduce(bucket)

    def reduce(self, bucket: GradBucket) -> None:
        """Fill the outs, with any number of collectives. All ranks are here with the same specs."""
        bucket.transport.allreduce(bucket.sources, bucket.outs, bucket.reduction)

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
