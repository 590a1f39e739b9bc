"""A low-rank approximation by one step of power iteration, carried on from step to step."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from hvdp.compression.codec import Codec, Gradient, matrix_shape, whole_number
from hvdp.compression.group import Group


class PowerSGD(Codec):
    """Sends `rank` vectors for each side of a matrix, if that at least halves its size."""

    on_device = True

    def __init__(self, rank: int = 2, **options: Any) -> None:
        self.rank = whole_number("powersgd's rank", rank, 1)
        super().__init__(**options)

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        pays = 2 * self.rank * sum(matrix_shape(shape)) <= math.prod(shape)
        return pays and super().accepts(name, shape)

    def _start(self, name: str, columns: int) -> Any:
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        return generator.standard_normal((self.rank, columns), np.float32)

    def exchange(self, gradients: list[Gradient], group: Group) -> None:
        ops = group.ops
        matrices = [each.value.reshape(matrix_shape(each.value.shape)) for each in gradients]
        lefts = []
        for gradient, matrix in zip(gradients, matrices, strict=True):
            if "right" not in gradient.state:
                gradient.state["right"] = ops.adopt(self._start(gradient.name, matrix.shape[1]))
            lefts.append(ops.times(gradient.state["right"], matrix.T))
        lefts = [ops.orthonormal(left) for left in group.average(lefts)]
        rights = []
        for matrix, left in zip(matrices, lefts, strict=True):
            rights.append(ops.times(left, matrix))
            # Taking away this rank's own projection keeps the ranks' residuals from drifting apart.
            ops.subtract_product(matrix, left, rights[-1])
        for gradient, left, right in zip(gradients, lefts, group.average(rights), strict=True):
            ops.xp.matmul(left.T, right, out=gradient.out.reshape(left.shape[1], -1))
            # Unit vectors cannot overflow the next product. One that vanished keeps its old value.
            norms = ops.xp.sqrt((right * right).sum(1))[:, None]
            gradient.state["right"] = ops.xp.where(
                norms > 0, right / norms, gradient.state["right"]
            )

    def bytes_sent(self, shape: tuple[int, ...], ranks: int) -> float:
        return 2 * (ranks - 1) / ranks * 4 * self.rank * sum(matrix_shape(shape))
