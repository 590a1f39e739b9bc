"""Moves DDP's buckets into memory that the ranks of one host share, and reduces them there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hvdp.adapter import Array, Communicator, Reduction, SharedMemoryTransport, Transport
from hvdp.adapter.ordered import Plan
from hvdp.torch import compat
from hvdp.torch.tensors import numpy_dtype, to_tensor

SMALLEST_BYTES = 2 << 20
"""A smaller bucket gains little, and each mapping takes a file descriptor."""


@dataclass
class _Home:
    """It is an attribute of the bucket's storage, and so lasts as long as that."""

    comm: Communicator
    name: bytes = field(default_factory=lambda: os.urandom(8))
    rows: list[Array] | None = None
    """Each rank's bucket. It is empty if the ranks could not share memory."""


def home_of(comm: Communicator, tensor: Tensor) -> _Home | None:
    """Call before taking the tensor's address. DDP drops its first buckets, so those stay put."""
    is_whole = (
        tensor.is_cpu and SMALLEST_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes()
    )
    if not (is_whole and isinstance(comm.transport, SharedMemoryTransport) and compat.is_bucket()):
        return None
    storage = tensor.untyped_storage()
    if (home := vars(storage).get("hvdp")) is None or home.comm is not comm:
        vars(storage)["hvdp"] = _Home(comm)
        return None
    if home.rows and storage.resizable():  # it is not once it has moved, or NumPy has a view of it
        compat.swap_memory(
            storage, to_tensor(home.rows[comm.rank]).untyped_storage().copy_(storage)
        )
    is_there = home.rows and storage.data_ptr() == home.rows[comm.rank].ctypes.data
    return home if is_there or home.rows is None else None


def in_place(home: _Home, tensor: Tensor, reduction: Reduction, ordinary: Plan) -> Plan:
    """The ranks fall back on `ordinary` together, as while DDP's join() stands in for one."""

    def run(transport: Transport, metadata: Sequence) -> None:
        assert isinstance(transport, SharedMemoryTransport)
        if home.rows and len(set(metadata)) == 1:
            dtype = numpy_dtype(tensor.dtype)
            return transport.allreduce_shared([row.view(dtype) for row in home.rows], reduction)
        ordinary.run(transport, metadata)
        if all(each and not each[0] for each in metadata):
            home.name, home.rows = metadata[0][1], transport.share(tensor.nbytes)

    return Plan(run, (bool(home.rows), home.name))
