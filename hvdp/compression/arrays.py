"""The array operations that codecs need beyond those which NumPy and torch spell alike.

A "tensor" is what codecs compute on: a NumPy array on the host, a torch tensor on a GPU. An
"array" is what the transport takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from hvdp.transport.base import Transport, split

Tensor = Any
REAL_FLOATS = ("float16", "bfloat16", "float32", "float64")

_SIGNS = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)
_BIT_VALUES = np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8)
_SAMPLE_HITS = 64  # sampled entries expected above the threshold; sets the estimate's noise
_CACHED_ELEMENTS = 1 << 16
_MATRIX_VECTOR_RANK = 3  # up to here, BLAS is faster with one product for each vector
_LEAST_SCALE = float(np.finfo(np.float32).tiny)  # the smallest whose inverse is finite


class HostOps:
    xp: Any = np
    chunk_elements = _CACHED_ELEMENTS
    """How many values to take through several operations at a time."""

    def tensor(self, array: Any) -> Tensor:
        return array

    def array(self, tensor: Tensor) -> Any:
        return tensor

    def adopt(self, value: Any) -> Any:
        """A value from a checkpoint, as a tensor if it is an array."""
        return value

    def to_host(self, value: Any) -> Any:
        return value

    def empty(self, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        return np.empty(shape, dtype)

    def fill_where(self, flags: Tensor, tensors: Sequence[Tensor], value: float) -> None:
        """Fill each tensor whose flag is set."""
        for index in np.flatnonzero(flags).tolist():
            tensors[index][...] = value

    def all_finite(self, tensors: Sequence[Tensor]) -> Tensor:
        return all(np.isfinite(tensor).all() for tensor in tensors)

    def take_out(self, vector: Tensor, indices: Tensor) -> Tensor:
        """The entries at `indices`, which become zeros."""
        taken = vector[indices]
        vector[indices] = 0
        return taken

    def sum_entries(
        self, messages: Sequence[Sequence[Tensor]], counts: Sequence[int], outs: Sequence[Tensor]
    ) -> None:
        """Fill the flat `outs` with the sum, in order, of messages of indices and values.

        Each message has `counts` entries for the outs in turn, and no index twice for one out.
        """
        for out in outs:
            out[...] = 0
        for indices, values in messages:
            for out, at, part in zip(
                outs, split(indices, counts), split(values, counts), strict=True
            ):
                out[at] += part

    def pack_signs(self, matrix: Tensor) -> Tensor:
        """A set bit for each negative entry, with every row padded to whole bytes."""
        return np.packbits(matrix < 0, axis=1)

    def unpack_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        """Fill `out` with each row's scale, negated where its bit is set."""
        if out.shape[1] % 8:
            signs = _SIGNS.take(bits, axis=0).reshape(len(out), -1)[:, : out.shape[1]]
        else:
            signs = out
            _SIGNS.take(bits, axis=0, out=out.reshape(*bits.shape, 8), mode="clip")
        np.multiply(signs, scales[:, None], out=out)

    def quantize(self, rows: Tensor, records: Tensor, scratch: Tensor, factor: float = 1) -> None:
        """Write `factor` times each row as int8 codes and then a float32 scale. Spoils `rows`.

        A row with a value that is not finite gets such a scale, and so decodes to such values.
        """
        # Magnitudes sort as their bits do, with NaN last, and integers are compared faster.
        bits = np.abs(rows, out=scratch[: len(rows)]).view(np.int32).reshape(-1)
        largest = np.maximum.reduceat(bits, np.arange(0, len(bits), rows.shape[1]))
        scales = np.maximum(largest.view(np.float32) / 127, _LEAST_SCALE)
        rows *= (1 / scales)[:, None]
        np.copyto(records[:, :-4].view(np.int8), np.rint(rows, out=rows), "unsafe")
        records[:, -4:].view(np.float32)[:, 0] = scales * factor

    def dequantize(self, records: Tensor, scratch: Tensor) -> Tensor:
        """The rows that `quantize` has written, at the start of `scratch`."""
        rows = scratch[: len(records)]
        rows[...] = records[:, :-4].view(self.xp.int8)
        rows *= records[:, -4:].view(self.xp.float32)
        return rows

    def mean_magnitudes(self, matrix: Tensor, scratch: Tensor) -> Tensor:
        width = matrix.shape[1]
        return np.abs(matrix, out=scratch) @ np.full(width, 1 / width, np.float32)

    def largest(self, vector: Tensor, count: int, scratch: Tensor) -> Tensor:
        """The int32 indices of the `count` largest magnitudes, in any order."""
        magnitudes = np.abs(vector, out=scratch)
        # Partitioning everything is slow. A sample gives a threshold that a few too many pass.
        stride = count // _SAMPLE_HITS | 1
        while len(vector) % stride == 0 and stride > 1:
            stride += 2  # or the sample might follow a few columns
        sample = np.sort(magnitudes[::stride])
        depth = count // stride * 3 // 2 + 1
        while True:
            threshold = sample[-depth] if depth < len(sample) else 0
            found = np.flatnonzero(magnitudes > threshold)
            if len(found) >= count or threshold == 0:
                break
            depth *= 2
        if len(found) < count:
            zeros = np.flatnonzero(magnitudes[:count] == 0)
            found = np.concatenate([found, zeros[: count - len(found)]])
        else:
            found = found[np.argpartition(magnitudes[found], -count)[-count:]]
        return found.astype(np.int32)

    def times(self, vectors: Tensor, matrix: Tensor) -> Tensor:
        """`vectors @ matrix`, for a few vectors."""
        if len(vectors) > _MATRIX_VECTOR_RANK:
            return vectors @ matrix
        return np.array([vector @ matrix for vector in vectors])

    def subtract_product(self, matrix: Tensor, left: Tensor, right: Tensor) -> None:
        """`matrix -= left.T @ right`, in pieces that stay in the cache."""
        rows = max(1, _CACHED_ELEMENTS // matrix.shape[1])
        for start in range(0, len(matrix), rows):
            matrix[start : start + rows] -= left.T[start : start + rows] @ right

    def orthonormal(self, vectors: Tensor) -> Tensor:
        """Orthonormal rows that span at least what the rows of `vectors` span."""
        return np.ascontiguousarray(np.linalg.qr(vectors.T)[0].T)


class DeviceOps(HostOps):
    """The same through `device.xp`, which is torch. Nothing here waits for the device."""

    chunk_elements = 1 << 23

    def __init__(self, device: Any, place: Any) -> None:
        """`place` is torch's name for `device`."""
        self.xp, self._device, self._place = device.xp, device, place
        self._signs, self._bit_values = self.adopt(_SIGNS), self.adopt(_BIT_VALUES)

    def tensor(self, array: Any) -> Tensor:
        return self._device.tensor(array)

    def array(self, tensor: Tensor) -> Any:
        return self._device.array(tensor)

    def adopt(self, value: Any) -> Any:
        return self.xp.tensor(value, device=self._place) if isinstance(value, np.ndarray) else value

    def to_host(self, value: Any) -> Any:
        if not isinstance(value, self.xp.Tensor):
            return value
        with self._device.side():
            return value.cpu().numpy()

    def empty(self, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        return self.xp.empty(tuple(shape), dtype=getattr(self.xp, dtype), device=self._place)

    def fill_where(self, flags: Tensor, tensors: Sequence[Tensor], value: float) -> None:
        for flag, tensor in zip(flags.unbind(), tensors, strict=True):
            tensor.masked_fill_(flag, value)

    def all_finite(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.xp.isfinite(self.xp.cat([tensor.reshape(-1) for tensor in tensors])).all()

    def take_out(self, vector: Tensor, indices: Tensor) -> Tensor:
        taken = vector.index_select(0, indices)
        vector.index_fill_(0, indices.long(), 0)  # assigning a number would copy it from the host
        return taken

    def sum_entries(
        self, messages: Sequence[Sequence[Tensor]], counts: Sequence[int], outs: Sequence[Tensor]
    ) -> None:
        # One array for all tensors, so that each rank's message costs two launches.
        sizes = list(map(len, outs))
        total = self.xp.zeros(sum(sizes), dtype=self.xp.float32, device=self._place)
        starts = self.empty([sum(counts)], "int64")
        for part, end, size in zip(starts.split(counts), accumulate(sizes), sizes, strict=True):
            part.fill_(end - size)
        for indices, values in messages:
            total.index_add_(0, starts + indices, values)
        for out, part in zip(outs, total.split(sizes), strict=True):
            out.copy_(part)

    def pack_signs(self, matrix: Tensor) -> Tensor:
        negative = (matrix < 0).view(self.xp.uint8)
        padded = self.xp.nn.functional.pad(negative, (0, -matrix.shape[1] % 8))
        return (padded.reshape(len(matrix), -1, 8) * self._bit_values).sum(2, dtype=self.xp.uint8)

    def unpack_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        signs = self._signs[bits.int()].reshape(len(out), -1)[:, : out.shape[1]]
        self.xp.mul(signs, scales[:, None], out=out)

    def quantize(self, rows: Tensor, records: Tensor, scratch: Tensor, factor: float = 1) -> None:
        largest = self.xp.abs(rows, out=scratch[: len(rows)]).amax(1, keepdim=True)
        scales = (largest / 127).clamp_(min=_LEAST_SCALE)
        records[:, :-4].view(self.xp.int8).copy_(rows.mul_(1 / scales).round_())
        records[:, -4:].view(self.xp.float32).copy_(scales * factor)

    def mean_magnitudes(self, matrix: Tensor, scratch: Tensor) -> Tensor:
        return self.xp.abs(matrix, out=scratch).mean(1)

    def largest(self, vector: Tensor, count: int, scratch: Tensor) -> Tensor:
        return self.xp.abs(vector, out=scratch).topk(count, sorted=False).indices.int()

    def times(self, vectors: Tensor, matrix: Tensor) -> Tensor:
        return vectors @ matrix

    def subtract_product(self, matrix: Tensor, left: Tensor, right: Tensor) -> None:
        matrix.addmm_(left.T, right, alpha=-1)

    def orthonormal(self, vectors: Tensor) -> Tensor:
        return self.xp.linalg.qr(vectors.T)[0].T.contiguous()


HOST = HostOps()


def ops_for(transport: Transport, array: Any, last: HostOps = HOST) -> HostOps:
    """The operations for a transport and one of its arrays; `last`, if that still fits."""
    device = getattr(transport, "device", None)
    if device is None:
        return HOST
    if isinstance(last, DeviceOps) and last._device is device:
        return last
    return DeviceOps(device, device.tensor(array).device)
