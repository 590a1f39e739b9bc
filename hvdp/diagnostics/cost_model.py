"""Predicts the time of a step from the size of a model and the speed of a link."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hvdp.compression import Compression
from hvdp.gradients.autotune import BUCKET_SIZES

_CODECS = {
    "onebit": Compression.onebit(),
    "topk": Compression.topk(0.01),
    "powersgd": Compression.powersgd(rank=2),
}
COMPRESSORS = ("none", "fp16", *_CODECS)
SHARDINGS = ("shard_optimizer", "shard_gradients")


@dataclass(frozen=True)
class CostModel:
    parameters: float
    step_seconds: float
    """Of one rank alone."""
    bandwidth: float
    """Bytes per second that each rank can send."""
    latency: float = 100e-6
    processor_seconds_per_byte: float = 0.0
    """What sending takes from training, on a host with no spare core."""
    itemsize: int = 4
    backward_share: float = 2 / 3
    """The part of a step that communication can hide behind."""
    bucket_sizes: Sequence[float] = BUCKET_SIZES
    """The best of these is taken."""

    def bytes_sent(self, compressor: str, ranks: int) -> float:
        """By each rank in a step."""
        if compressor in _CODECS:
            # As square matrices, about as wide as those of a transformer of this size.
            width = max(2, round(2 * self.parameters ** (1 / 3)))
            each = _CODECS[compressor].bytes_sent((width, width), ranks)
            return each * self.parameters / width**2
        itemsize = min(self.itemsize, 2) if compressor == "fp16" else self.itemsize
        return 2 * (ranks - 1) / ranks * self.parameters * itemsize

    def wire_seconds(self, compressor: str, ranks: int) -> float:
        return self.bytes_sent(compressor, ranks) / self.bandwidth

    def step(self, option: str, ranks: int) -> float:
        """`option` is one of `COMPRESSORS` or of `SHARDINGS`."""
        return min(self._step(option, ranks, size) for size in self.bucket_sizes)

    def _step(self, option: str, ranks: int, bucket_bytes: float) -> float:
        buckets = math.ceil(self.parameters * self.itemsize / bucket_bytes)
        compressor = "none" if option in SHARDINGS else option
        # A bucket is negotiated up and down a tree, and each half of its all-reduce goes around a
        # ring. Two buckets are under way at once, so one's hops hide behind the other's.
        negotiation = buckets * self.latency * math.ceil(math.log2(ranks))
        half = self.wire_seconds(compressor, ranks) / 2 + buckets * self.latency * (ranks - 1) / 2
        # Casting to fp16 and back costs about what sending half as much saves.
        handled = self.bytes_sent("none" if compressor == "fp16" else compressor, ranks)
        taken = handled * self.processor_seconds_per_byte
        backward = self.backward_share * self.step_seconds
        forward = self.step_seconds - backward

        def beside(work: float, transfer: float) -> float:
            """Buckets follow each other evenly, and the first or the last overlaps with nothing."""
            return work + max(transfer / buckets, transfer - work * (1 - 1 / buckets))

        if option == "shard_gradients":
            scatter = beside(backward + taken / 2, negotiation + half)
            return scatter + beside(forward + taken / 2, half)
        step = forward + beside(backward + taken, negotiation + 2 * half)
        return step + max(half, taken / 2) if option == "shard_optimizer" else step
