"""Eight bits for each value and a scale for each block, summed after decoding.

Each rank owns a share of a bucket's blocks. It adds the others' decoded blocks to its own exact
ones and encodes the sum, which every rank then decodes, so all get the same bits. A value is
rounded twice, however many ranks there are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from hvdp.compression.arrays import HOST, REAL_FLOATS, HostOps, Tensor, ops_for
from hvdp.gradients.hook import CommHook, GradBucket
from hvdp.transport.base import Transport, even_counts
from hvdp.transport.device import Device
from hvdp.transport.reduction import cast

BLOCK = 256
_RECORD = BLOCK + 4  # bytes: a block's codes, and its scale in float32


class Int8:
    """Sends a byte for each value and a scale for each 256. It keeps no state."""

    def __repr__(self) -> str:
        return "Int8()"

    @staticmethod
    def compress(*_: object) -> NoReturn:
        raise ValueError(
            "Compression.int8 works in an optimizer or a gradient tape, with op=Average or op=Sum. "
            "Elsewhere use Compression.fp16 or Compression.bf16."
        )

    decompress = compress


class _Piece(NamedTuple):
    """The part of one tensor that lies in a chunk, and where it begins there."""

    source: Tensor
    out: Tensor
    start: int


class _Chunk(NamedTuple):
    """Blocks of one owner that are worked on together."""

    owner: int
    rows: slice
    pieces: list[_Piece]

    def gather(self, scratch: Tensor) -> Tensor:
        blocks = scratch[: self.rows.stop - self.rows.start]
        values = blocks.reshape(-1)
        for source, _, start in self.pieces:
            end = start + len(source)
            cast(source, values[start:end])
            if end % BLOCK:
                values[end : end + -end % BLOCK] = 0
        return blocks

    def scatter(self, blocks: Tensor) -> None:
        values = blocks.reshape(-1)
        for _, out, start in self.pieces:
            cast(values[start : start + len(out)], out)


def _blocks(size: int) -> int:
    """Each tensor begins a block, since its neighbour's values may be of quite another size."""
    return -(-size // BLOCK)


def _chunks(
    pairs: Sequence[tuple[Tensor, Tensor]], shares: Sequence[int], most_rows: int
) -> Iterator[_Chunk]:
    row = at = done = 0
    for owner, share in enumerate(shares):
        for first in range(0, share, most_rows):
            rows, filled, pieces = min(most_rows, share - first), 0, []
            while filled < rows * BLOCK:
                source, out = pairs[at]
                stop = min(len(source), done + rows * BLOCK - filled)
                pieces.append(_Piece(source[done:stop], out[done:stop], filled))
                filled += _blocks(stop - done) * BLOCK
                at, done = (at + 1, 0) if stop == len(source) else (at, stop)
            yield _Chunk(owner, slice(row, row + rows), pieces)
            row += rows


class Int8Hook(CommHook):
    description = "int8"
    _ops: HostOps = HOST

    def runs_on(self, device: Device) -> bool:
        return device.xp is not None

    def reduce(self, bucket: GradBucket) -> None:
        transport, specs, sources, outs, reduction, _ = bucket
        ops = self._ops = ops_for(transport, outs[0], self._ops)
        bucket.allreduce([at for at, spec in enumerate(specs) if spec.dtype not in REAL_FLOATS])
        pairs = [
            (ops.tensor(source), ops.tensor(out))
            for spec, source, out in zip(specs, sources, outs, strict=True)
            if spec.dtype in REAL_FLOATS and spec.size
        ]
        if pairs:
            factor = reduction.prescale * reduction.postscale / reduction.divisor
            _allreduce(transport, ops, pairs, factor)


def _allreduce(
    transport: Transport, ops: HostOps, pairs: Sequence[tuple[Tensor, Tensor]], factor: float
) -> None:
    me, size = transport.rank, transport.size
    shares = even_counts(sum(_blocks(len(source)) for source, _ in pairs), size)
    most_rows = min(shares[0], ops.chunk_elements // BLOCK)
    chunks = list(_chunks(pairs, shares, most_rows))
    scratch, spare = ops.empty([2, most_rows, BLOCK])
    records = ops.empty([sum(shares), _RECORD], "uint8")
    arrived = ops.empty([size, shares[me], _RECORD], "uint8")
    counts, first = [share * _RECORD for share in shares], sum(shares[:me])

    for chunk in chunks:
        if chunk.owner != me:
            ops.quantize(chunk.gather(scratch), records[chunk.rows], spare)
    everything = ops.array(records.reshape(-1))
    transport.alltoall(everything, ops.array(arrived.reshape(-1)), [counts] * size)
    for chunk in chunks:
        if chunk.owner == me:
            total, rows = chunk.gather(scratch), chunk.rows
            for rank in range(size):
                if rank != me:
                    theirs = arrived[rank, rows.start - first : rows.stop - first]
                    total += ops.dequantize(theirs, spare)
            ops.quantize(total, records[rows], spare, factor)
    mine = ops.array(records[first : first + shares[me]].reshape(-1))
    transport.allgather(mine, everything, counts)
    for chunk in chunks:
        chunk.scatter(ops.dequantize(records[chunk.rows], scratch))
