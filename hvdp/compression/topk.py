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
        ops, indices, values = group.ops, [], []
        outs = [gradient.out.reshape(-1) for gradient in gradients]
        for gradient, out in zip(gradients, outs, strict=True):
            value = gradient.value.reshape(-1)
            indices.append(ops.largest(value, self._count(len(value)), out))
            values.append(ops.take_out(value, indices[-1]))
        message = [ops.xp.concatenate(indices), ops.xp.concatenate(values) / group.size]
        ops.sum_entries(group.allgather(message), list(map(len, indices)), outs)

    def bytes_sent(self, shape: tuple[int, ...], ranks: int) -> float:
        return (ranks - 1) * 8 * self._count(math.prod(shape))
