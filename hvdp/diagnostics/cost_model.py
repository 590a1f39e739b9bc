"""Predicts the time of a step from the size of a model and the speed of a link."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hvdp.compression import Compression
from hvdp.compression.int8 import BLOCK
from hvdp.gradients.autotune import BUCKET_SIZES

_CODECS = {
    "onebit": Compression.onebit(),
    "topk": Compression.topk(0.01),
    "powersgd": Compression.powersgd(rank=2),
}
_ITEMSIZES = {"fp16": 2, "int8": 1 + 4 / BLOCK}
_NARROWING_COST = 1.5  # in processor time, over that of sending the values as they are; measured
COMPRESSORS = ("none", "fp16", "int8", *_CODECS)
SHARDINGS = ("shard_optimizer", "shard_gradients")


class CostModel(NamedTuple):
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
        itemsize = min(self.itemsize, _ITEMSIZES.get(compressor, math.inf))
        return 2 * (ranks - 1) / ranks * self.parameters * itemsize

    def wire_seconds(self, compressor: str, ranks: int) -> float:
        return self.bytes_sent(compressor, ranks) / self.bandwidth

    def step(self, option: str, ranks: int) -> float:
        """`option` is one of `COMPRESSORS` or of `SHARDINGS`."""
        return min(self._step(option, ranks, size) for size in self.bucket_sizes)

    def diloco_step(self, compressor: str, ranks: int, every: int, hidden_steps: int = 0) -> float:
        """`hidden_steps` is the number of fragments times their delay."""
        hops = 2 * (ranks - 1) * self.latency / math.ceil(math.log2(ranks))
        waited = self.wire_seconds(compressor, ranks) + hops - hidden_steps * self.step_seconds
        taken = self.bytes_sent("none", ranks) * self.processor_seconds_per_byte
        return self.step_seconds + (max(waited, 0) + taken) / every

    def _step(self, option: str, ranks: int, bucket_bytes: float) -> float:
        buckets = math.ceil(self.parameters * self.itemsize / bucket_bytes)
        compressor = "none" if option in SHARDINGS else option
        # Each half of an all-reduce goes around a ring, whose hops wait for their bytes or for the
        # latency. Several buckets are under way at once.
        hops = buckets * (ranks - 1) * self.latency / math.ceil(math.log2(ranks)) / 2
        half = max(self.wire_seconds(compressor, ranks) / 2, hops)
        handled = self.bytes_sent(compressor, ranks)
        if compressor in _ITEMSIZES:
            handled = _NARROWING_COST * self.bytes_sent("none", ranks)
        taken = handled * self.processor_seconds_per_byte
        backward = self.backward_share * self.step_seconds
        forward = self.step_seconds - backward

        def beside(work: float, transfer: float, parts: int) -> float:
            """Buckets follow each other evenly, and the first or the last overlaps with nothing."""
            exposed = max(transfer / parts, transfer - work * (1 - 1 / parts))
            return work + self.latency + exposed

        if option == "shard_gradients":
            return sum(beside(work + taken / 2, half, buckets) for work in (backward, forward))
        step = forward + beside(backward + taken, 2 * half, buckets)
        return step + max(half, taken / 2) if option == "shard_optimizer" else step
