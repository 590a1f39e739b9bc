"""Signs and a scale for each row, in two legs so that a rank's traffic does not grow with N."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from hvdp.compression.arrays import HostOps, Tensor
from hvdp.compression.codec import Codec, Gradient, matrix_shape
from hvdp.compression.group import Group

_NARROWEST, _WIDEST = 32, 1024


@cache
def _row_width(shape: tuple[int, ...]) -> int:
    """The tensor's own rows where they suit, so that an unused embedding row stays zero."""
    rows, columns = matrix_shape(shape)
    whole = columns if columns >= _NARROWEST else rows * columns
    return next((n for n in range(_WIDEST, _NARROWEST - 1, -1) if whole % n == 0), whole)


class _Rows(NamedTuple):
    value: Tensor
    out: Tensor


def _share_out(gradients: list[Gradient], ranks: int) -> list[list[_Rows]]:
    """Cut the bucket's rows into one run of about equal size for each rank."""
    total = sum(math.prod(gradient.value.shape) for gradient in gradients)
    shares: list[list[_Rows]] = [[] for _ in range(ranks)]
    done = 0
    for gradient in gradients:
        width = _row_width(tuple(gradient.value.shape))
        value, out = gradient.value.reshape(-1, width), gradient.out.reshape(-1, width)
        start = 0
        while start < len(value):
            owner = (done + start * width) * ranks // total
            stop = -((done * ranks - (owner + 1) * total) // (width * ranks))
            shares[owner].append(_Rows(value[start:stop], out[start:stop]))
            start = stop
        done += len(value) * width
    return shares


def _encode(ops: HostOps, share: list[_Rows]) -> list[Tensor]:
    """Bits and scales in turn. What they stand for moves from `value` to `out`."""
    message = []
    for value, out in share:
        bits, scales = ops.pack_signs(value), ops.mean_magnitudes(value, out)
        ops.unpack_signs(bits, scales, out)
        value -= out
        message += [bits, scales]
    return message


def _blank(ops: HostOps, share: list[_Rows]) -> list[Tensor]:
    message = []
    for value, _ in share:
        rows, width = value.shape
        message += [ops.empty([rows, -(-width // 8)], "uint8"), ops.empty([rows])]
    return message


class OneBit(Codec):
    """Sends one bit for each element. Each rank sums a share of the rows and encodes the sum."""

    on_device = True

    def exchange(self, gradients: list[Gradient], group: Group) -> None:
        ops, me = group.ops, group.rank
        shares = _share_out(gradients, group.size)
        # An owner adds its own rows exactly, so their residual is that of encoding the sum.
        messages = [(_blank if r == me else _encode)(ops, share) for r, share in enumerate(shares)]
        arrived = group.alltoall(messages)
        del arrived[me]
        for at, (value, out) in enumerate(shares[me]):
            for message in arrived:
                ops.unpack_signs(message[2 * at], message[2 * at + 1], out)
                value += out
        sums = group.allgather(_encode(ops, shares[me]), like=messages)
        for share, message in zip(shares, sums, strict=True):
            for at, (_, out) in enumerate(share):
                ops.unpack_signs(message[2 * at], message[2 * at + 1] / group.size, out)

    def bytes_sent(self, shape: tuple[int, ...], ranks: int) -> float:
        width = _row_width(shape)
        return 2 * (ranks - 1) / ranks * (math.prod(shape) // width) * (-(-width // 8) + 4)
