"""Tells the kinds of leaves apart, and sums them up in a few bits."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.jax.compat import PyTree

_SUMMED = 1 << 16  # the first so many values of each leaf


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_float0(leaf: object) -> bool:
    """Whether this is what `jax.grad(..., allow_int=True)` gives for an integer or a key."""
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def is_sparse(node: object) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(node, sparse.JAXSparse)


def named_leaves(
    tree: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> list[tuple[str, PyTree]]:
    paths, _ = jax.tree_util.tree_flatten_with_path(tree, is_leaf)
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in paths]


def checksum(tree: PyTree) -> jax.Array:
    """A uint32 that is the same for trees whose arrays begin with the same values."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray))
    return _checksum([leaf for leaf in arrays if not is_float0(leaf) and not is_key(leaf)])


@jax.jit
def _checksum(arrays: Sequence[jax.Array]) -> jax.Array:
    total = jnp.uint32(1)
    for array in arrays:
        head = jax.lax.stop_gradient(array).reshape(-1)[:_SUMMED].real.astype(jnp.float32)
        bits = jax.lax.bitcast_convert_type(head, jnp.uint32)
        # Round numbers differ only in their high bits, which a product would push out.
        bits ^= bits >> 15
        odd = jnp.arange(1, 2 * len(bits), 2, dtype=jnp.uint32)
        total = total * 1_000_003 + jnp.sum(bits * odd, dtype=jnp.uint32)
    return total
