"""torch.distributed's object collectives open only what the job has signed."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from hvdp.errors import HorovodInternalError
from hvdp.transport.signing import Signer
from tests.backend.support import on_group
from tests.core.test_transports import Opened

pytestmark = pytest.mark.xdist_group("torch")


def with_a_stranger():
    rank, signer = dist.get_rank(), dist.group.WORLD.comm.transport.signer
    refused = partial(pytest.raises, HorovodInternalError, match="lacks this job's signature")
    stranger = Signer(b"another job's secret")
    for group in (None, dist.new_group(), dist.new_group(backend="gloo")):
        forging = mock.patch.multiple(signer, signature=stranger.signature)
        with forging if rank == 1 else nullcontext():
            with nullcontext() if rank == 1 else refused():
                dist.broadcast_object_list([Opened()], 1, group)
            with refused():
                dist.all_gather_object([None] * 3, Opened() if rank == 1 else None, group)
            with refused() if rank == 0 else nullcontext():
                mine = Opened() if rank == 1 else None
                dist.gather_object(mine, None if rank else [None] * 3, 0, group)
            with nullcontext() if rank == 1 else refused():
                dist.scatter_object_list([None], [Opened(), None, Opened()], 1, group)
        dist.all_gather_object(found := [None] * 3, "x" * rank, group)
        dist.broadcast_object_list(pair := [rank, [rank]], 2, group)
        assert (found, pair) == (["", "x", "xx"], [2, [2]])


def test_on_hvdps_groups_and_on_other_backends_beneath_it():
    on_group(3, with_a_stranger)
