"""The largest entries of each tensor, with their indices."""

from __future__ import annotations

import math
import numbers
from typing import Any

from hvdp.compression.codec import Codec, Gradient
from hvdp.compression.group import Group


class TopK(Codec):
    """Sends the fraction `density` of each tensor. A rank's traffic grows with N."""

    on_device = True

    def __init__(self, density: float = 0.01, **options: Any) -> None:
        if not (isinstance(density, numbers.Real) and 0 < density <= 1):
            raise ValueError(
                "topk takes the fraction of entries to send, above 0 and at most 1, such as "
                f"0.01; not {density!r}."
            )
        self.density: float = float(density)
        super().__init__(**options)

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        return super().accepts(name, shape) and math.prod(shape) < 1 << 31  # indices are int32

    def _count(self, elements: int) -> int:
        return max(1, round(elements * self.density))

    def exchange(self, gradients: list[Gradient], group: Group) -> None:
        message = []
        for gradient in gradients:
            value, out = gradient.value.reshape(-1), gradient.out.reshape(-1)
            indices = group.ops.largest(value, self._count(len(value)), out)
            message += [indices, value[indices] / group.size]
            value[indices] = 0
            out[...] = 0
        for theirs in group.allgather(message):
            for at, gradient in enumerate(gradients):
                gradient.out.reshape(-1)[theirs[2 * at]] += theirs[2 * at + 1]

    def bytes_sent(self, shape: tuple[int, ...], ranks: int) -> float:
        return (ranks - 1) * 8 * self._count(math.prod(shape))
