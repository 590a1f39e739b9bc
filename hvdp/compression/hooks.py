"""Comm hooks that change how values are written, and keep no state."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdp.core import runtime
from hvdp.core.arrays import GPU, Array, dtype_named, flat
from hvdp.core.mismatch import who_sent
from hvdp.errors import MismatchError
from hvdp.gradients.hook import WIDE, CommHook, GradBucket
from hvdp.transport.base import fusion_groups, pack, unpack
from hvdp.transport.device import Device

_PACK_ELEMENTS = 2 << 20


class CastHook(CommHook):
    """Sends float32 and float64 in a 16-bit type. Sums are taken in float32."""

    def __init__(self, dtype: str) -> None:
        self.description = dtype
        self._dtype = self.wire_dtype = dtype_named(dtype)

    def runs_on(self, device: Device) -> bool:
        return True

    def reduce(self, bucket: GradBucket) -> None:
        transport, specs, sources, outs, reduction, _ = bucket
        bucket.allreduce([at for at, spec in enumerate(specs) if spec.dtype not in WIDE])
        # On the host, pieces stay in the cache. On a GPU each would cost launches.
        most = sys.maxsize if any(s.device == GPU for s in specs) else _PACK_ELEMENTS
        pieces = [
            (source[start : start + most], out[start : start + most])
            for spec, source, out in zip(specs, sources, outs, strict=True)
            if spec.dtype in WIDE
            for start in range(0, len(source), most)
        ]
        sizes = [(self._dtype, len(source)) for source, _ in pieces]
        for group in fusion_groups(sizes, math.inf, most):
            parts, targets = zip(*[pieces[index] for index in group], strict=True)
            buffer = transport.fusion_buffer(parts, self._dtype)
            pack(parts, buffer)
            transport.allreduce([buffer], [buffer], reduction)
            unpack(buffer, targets)


class PairHook(CommHook):
    """Runs a user's `compress` and `decompress` around the allreduce."""

    def __init__(
        self, pair: Any, to_tensor: Callable[[Array], Any], to_array: Callable[[Any], Array]
    ) -> None:
        self.description = (pair if isinstance(pair, type) else type(pair)).__name__
        self._pair, self._to_tensor, self._to_array = pair, to_tensor, to_array

    def reduce(self, bucket: GradBucket) -> None:
        transport, specs, sources, outs, reduction, _ = bucket
        arrays, contexts = [], []
        for spec, source in zip(specs, sources, strict=True):
            tensor, context = self._pair.compress(self._to_tensor(source.reshape(spec.shape)))
            arrays.append(np.array(self._to_array(tensor), order="C"))
            contexts.append(context)
        layouts = transport.exchange(str([(a.dtype.name, a.shape) for a in arrays]).encode())
        if len(set(layouts)) > 1:
            # A transport counts the members of its process set from 0.
            ranks = map(int, transport.exchange(str(runtime.rank()).encode()))
            raise MismatchError(
                f"{self.description}.compress must give the same dtype and shape on all ranks, "
                f"but for {[spec.name for spec in specs]} "
                f"{who_sent(dict(zip(ranks, map(bytes.decode, layouts), strict=True)))}."
            )
        flats = [flat(array) for array in arrays]
        transport.allreduce(flats, flats, reduction)
        for array, context, out in zip(arrays, contexts, outs, strict=True):
            out[...] = flat(self._to_array(self._pair.decompress(self._to_tensor(array), context)))
