"""Which arrays travel together, and that they come back as they went."""

import numpy as np
import pytest

from hvdp.gradients.buckets import TensorSpec
from hvdp.transport.base import FusionBuffer, SoloTransport, fusion_groups
from hvdp.transport.reduction import Reduction


def test_small_items_of_one_kind_fill_a_group_in_order():
    items = [("a", 4), ("b", 4), ("a", 0), ("a", 9), ("a", 6), ("a", 1), ("b", 2)]
    assert list(fusion_groups(items, alone_from=9, capacity=10)) == [[3], [0, 4], [1, 6], [5]]


@pytest.mark.parametrize("dtypes", [("f2", "f2"), ("f4", "f4"), ("f2", "f8")], ids="-".join)
def test_parts_are_cast_on_the_way_in_and_out(dtypes):
    parts = [np.arange(3, dtype=dtypes[0]), np.arange(3, 2000, dtype=dtypes[1])]
    buffer, outs = FusionBuffer(np.empty(2000, "f2")), list(map(np.empty_like, parts))
    buffer.pack(parts)
    buffer.unpack(outs)
    assert buffer.array.tolist() == np.concatenate(outs).tolist() == list(range(2000))


def test_tensors_are_reduced_by_address_and_only_at_the_given_positions():
    kinds = [(3, "f4"), (0, "f4"), (20_000, "f4"), (5, "f8"), (7, "f4")]
    arrays = [np.ones(*kind) for kind in kinds]
    specs = [TensorSpec(array.dtype.name, array.shape, "") for array in arrays]
    located, transport, cache = ([a.ctypes.data for a in arrays], arrays), SoloTransport(), {}
    for positions in ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [2, 4]):
        transport.allreduce_at(specs, positions, located, Reduction(postscale=2.0), cache)
    assert [set(array.tolist()) for array in arrays] == [{4}, set(), {8}, {4}, {8}]
