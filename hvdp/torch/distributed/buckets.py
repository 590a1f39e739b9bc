"""Moves DDP's buckets into memory that the ranks of one host share, and reduces them there."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hvdp.adapter import Array, Communicator, Reduction, SharedMemoryTransport, Transport
from hvdp.adapter.ordered import Plan
from hvdp.torch import compat
from hvdp.torch.tensors import numpy_dtype, to_tensor, view

SMALLEST_BYTES = 256 << 10
"""A smaller bucket passes through the outboxes in one piece anyway."""
_MOST_HOMES = 128  # each mapping takes a file descriptor
_homes: weakref.WeakSet[_Home] = weakref.WeakSet()


@dataclass(eq=False)
class _Home:
    """It is an attribute of the bucket's storage, and so lasts as long as that."""

    comm: Communicator
    name: bytes = field(default_factory=lambda: os.urandom(8))
    rows: list[Array] | None = None
    """Each rank's bucket. It is empty if the ranks could not share memory."""
    address: int = 0
    """That of this rank's row, once the bucket has moved there."""

    def plan(self, tensor: Tensor, reduction: Reduction) -> Plan:
        """The ranks fall back on copies together, as while DDP's join() stands in for one."""
        dtype = numpy_dtype(tensor.dtype)
        rows = [row.view(dtype) for row in self.rows or ()]
        mine = [rows[self.comm.rank] if rows else view(tensor).ravel()]

        def run(transport: Transport, metadata: Sequence) -> None:
            assert isinstance(transport, SharedMemoryTransport)
            if rows and len(set(metadata)) == 1:
                return transport.allreduce_shared(rows, reduction)
            transport.allreduce(mine, mine, reduction)
            if all(each and not each[0] for each in metadata):
                self.name, self.rows = metadata[0][1], transport.share(mine[0].nbytes)

        return Plan(run, (bool(rows), self.name))


def home_of(comm: Communicator, tensor: Tensor) -> _Home | None:
    """Call before taking the tensor's address. DDP drops its first buckets, so those stay put."""
    if tensor.nbytes < SMALLEST_BYTES or not isinstance(comm.transport, SharedMemoryTransport):
        return None
    storage = tensor.untyped_storage()
    if not (tensor.is_cpu and tensor.nbytes == storage.nbytes() and compat.is_bucket()):
        return None
    if (home := vars(storage).get("hvdp")) is None or home.comm is not comm:
        if len(_homes) < _MOST_HOMES:
            _homes.add(home := _Home(comm))
            vars(storage)["hvdp"] = home
        return None
    if home.rows and storage.resizable():  # it is not once it has moved, or NumPy has a view of it
        shared = to_tensor(home.rows[comm.rank]).untyped_storage().copy_(storage)
        home.address = shared.data_ptr()
        compat.swap_memory(storage, shared)
    return home if home.rows is None or storage.data_ptr() == home.address else None
