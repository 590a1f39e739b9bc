"""Tells the kinds of leaves apart, and sums them up in a few bits."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.jax.compat import PyTree


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_float0(leaf: object) -> bool:
    """Whether this is what `jax.grad(..., allow_int=True)` gives for an integer or a key."""
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def is_sparse(node: object) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(node, sparse.JAXSparse)


def is_nnx(node: object, *kinds: str) -> bool:
    """Whether this is one of those classes of Flax NNX, which hvdp does not depend on."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, tuple(getattr(nnx, kind) for kind in kinds))


def named_leaves(
    tree: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> list[tuple[str, PyTree]]:
    paths, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf)
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in paths]


def checksum(tree: PyTree, most: int = sys.maxsize) -> jax.Array:
    """A uint32 that tells trees apart by their arrays, or by about `most` values of each."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray))
    return _checksum([leaf for leaf in arrays if not is_float0(leaf) and not is_key(leaf)], most)


@partial(jax.jit, static_argnums=1)
def _checksum(arrays: Sequence[jax.Array], most: int) -> jax.Array:
    total = jnp.uint32(1)
    for array in arrays:
        # An odd stride does not stay in one column of a matrix whose width is a power of two.
        some = jax.lax.stop_gradient(array).reshape(-1)[:: (array.size // most) | 1]
        bits = jax.lax.bitcast_convert_type(some.real.astype(jnp.float32), jnp.uint32)
        # Round numbers differ only in their high bits, which a product would push out.
        bits ^= bits >> 15
        odd = jnp.arange(1, 2 * len(bits), 2, dtype=jnp.uint32)
        total = total * 1_000_003 + jnp.sum(bits * odd, dtype=jnp.uint32)
    return total


@jax.jit
def fold(array: jax.Array) -> jax.Array:
    """Up to 256 words that depend on every bit and on its place, for a digest on the host."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.dtype.itemsize, 4)}").ravel()
    if words.size <= 256:
        return words.astype(jnp.uint32)
    rows = jnp.pad(words, (0, -words.size % 256)).reshape(-1, 256).astype(jnp.uint32)
    rows = (rows ^ rows >> 16) * jnp.arange(1, 2 * len(rows), 2, dtype=jnp.uint32)[:, None]
    return (rows ^ rows >> 13).sum(0, dtype=jnp.uint32)
