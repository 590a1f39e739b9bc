"""Adasum: a sum that counts what the ranks' tensors have in common only once.

Up a binary tree, `a, b -> (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b`. Every node is a
weighted sum of the ranks' tensors, so the whole tree follows from their dot products, and the
result is one ordinary allreduce. That works for any number of ranks.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hvdp.core.arrays import Array
from hvdp.transport.base import Transport, even_counts
from hvdp.transport.reduction import Reduction, scale

_PIECE_ELEMENTS = 1 << 20


def _partial_products(transport: Transport, source: Array) -> Array:
    """All ranks' dot products with each other, over this rank's share of the elements."""
    size = transport.size
    products = np.zeros((size, size))
    for start in range(0, len(source), _PIECE_ELEMENTS):
        piece = source[start : start + _PIECE_ELEMENTS]
        counts = even_counts(len(piece), size)
        shares = np.empty((size, counts[transport.rank]), source.dtype)
        transport.alltoall(piece, shares.ravel(), [counts] * size)
        wide = shares.astype(np.complex128 if source.dtype.kind == "c" else np.float64)
        products += (wide @ wide.conj().T).real
    return products


def _kept(node: Array, shared: float, products: Array) -> float:
    """All of a node whose tensors have cancelled, since its norm is then only rounding error."""
    norm = node @ products @ node
    if norm <= 1e-12 * (abs(node) @ abs(products) @ abs(node)):
        return 1.0
    return float(1 - shared / (2 * norm))


def _weights(products: Array) -> Array:
    """Each rank's weight in the result. A node without a partner moves up unchanged."""
    nodes = list(np.eye(len(products)))
    while len(nodes) > 1:
        merged = []
        for a, b in zip(nodes[::2], nodes[1::2], strict=False):
            shared = float(a @ products @ b)
            merged.append(_kept(a, shared, products) * a + _kept(b, shared, products) * b)
        nodes = merged + nodes[2 * len(merged) :]
    return nodes[0]


def allreduce(
    transport: Transport, sources: Sequence[Array], outs: Sequence[Array], reduction: Reduction
) -> None:
    """Combine each flat source separately into its out, which may be the same array."""
    products = [_partial_products(transport, source).ravel() for source in sources]
    transport.allreduce(products, products, Reduction())
    for source, out, total in zip(sources, outs, products, strict=True):
        weight = _weights(total.reshape(transport.size, -1))[transport.rank]
        out[...] = source
        scale(out, float(weight) * reduction.prescale * reduction.postscale)
    transport.allreduce(outs, outs, Reduction(), ordered=True)
