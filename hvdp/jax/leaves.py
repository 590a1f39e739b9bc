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
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    some = [each.ravel()[:: (each.size // most) | 1].real.astype(jnp.float32) for each in arrays]
    return fold(jax.lax.stop_gradient(jnp.concatenate([jnp.ones(1, jnp.float32), *some])), 1)[0]


@partial(jax.jit, static_argnums=1)
def fold(array: jax.Array, width: int = 256) -> jax.Array:
    """At most `width` words that depend on every bit and on its place."""
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.dtype.itemsize, 4)}").ravel()
    if words.size <= width:
        return words.astype(jnp.uint32)
    rows = jnp.pad(words, (0, -words.size % width)).reshape(-1, width).astype(jnp.uint32)
    # Round numbers differ only in their high bits, which a product would push out.
    rows = (rows ^ rows >> 16) * jnp.arange(1, 2 * len(rows), 2, dtype=jnp.uint32)[:, None]
    return (rows ^ rows >> 13).sum(0, dtype=jnp.uint32)
