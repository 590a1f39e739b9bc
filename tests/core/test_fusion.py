"""Which arrays travel together, and that they come back as they went."""

import numpy as np
import pytest

from hvdp.transport.base import fusion_groups, pack, unpack


def test_small_items_of_one_kind_fill_a_group_in_order():
    items = [("a", 4), ("b", 4), ("a", 0), ("a", 9), ("a", 6), ("a", 1), ("b", 2)]
    assert list(fusion_groups(items, alone_from=9, capacity=10)) == [[3], [0, 4], [1, 6], [5]]


@pytest.mark.parametrize("dtypes", [("f2", "f2"), ("f4", "f4"), ("f2", "f8")], ids="-".join)
def test_parts_are_cast_on_the_way_in_and_out(dtypes):
    parts = [np.arange(3, dtype=dtypes[0]), np.arange(3, 2000, dtype=dtypes[1])]
    buffer, outs = np.empty(2000, "f2"), list(map(np.empty_like, parts))
    pack(parts, buffer)
    unpack(buffer, outs)
    assert buffer.tolist() == np.concatenate(outs).tolist() == list(range(2000))
