"""Uneven batches, and what one process makes of them."""

import numpy as np

from hvdp.core import runtime
from tests.adapters import support

ROWS = [[1, 6, 2, 3], [4, 0, 1, 1], [2, 2, 7, 0], [5, 1, 3, 2]]
"""The size of each batch, by pass and then by rank."""


def batch(number, rank, rows=ROWS):
    data = (
        np.random.default_rng([number, rank])
        .normal(size=(rows[number][rank], 6))
        .astype(np.float32)
    )
    return data[:, :4], data[:, 4:]


def my_batches(rows=ROWS):
    return [batch(number, runtime.rank(), rows) for number in range(len(ROWS))]


def padded(x, y):
    """With a mask, so that one trace serves all sizes."""
    widths = (0, 8 - len(x)), (0, 0)
    return np.pad(x, widths), np.pad(y, widths), np.float32(np.arange(8) < len(x))


def one_process(passes=1, ranks=None, rows=ROWS, present=lambda number, rank: True, **options):
    """Each step is on the mean over all rows of its passes."""
    ranks = range(runtime.size()) if ranks is None else ranks
    steps = [
        [
            batch(number, rank, rows)
            for number in range(first, first + passes)
            for rank in ranks
            if present(number, rank)
        ]
        for first in range(0, len(ROWS), passes)
    ]
    joined = [tuple(map(np.concatenate, zip(*step, strict=True))) for step in steps]
    return support.one_process(len(joined), batches=joined, **options)
