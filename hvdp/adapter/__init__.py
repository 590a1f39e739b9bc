"""What all adapters share, and their only way to the layers below. It knows no framework.

An adapter takes from here whatever it needs of `hvdp.core` and `hvdp.transport`, and imports
neither. `runtime` finds the job and its communicators, and `calls` submits requests to them.

`framework` has the protocol that an adapter implements, `collectives` the five collectives with
their gradient rules, `ordered` the collectives as torch.distributed has them, `stores` the way to
the gradient reducer, and `basics` the public names.
"""

# ruff: noqa: F401
from hvdp.control.rank.rendezvous import lending
from hvdp.core import calls, runtime
from hvdp.core.arrays import (
    FIRST_ADDRESS,
    GPU,
    MEMORY,
    Array,
    contiguous,
    dtype_name,
    dtype_named,
    view_at,
)
from hvdp.core.calls import allgather_object, barrier, broadcast_object
from hvdp.core.collectives import Broadcast, Gather, root_index
from hvdp.core.communicator import Communicator
from hvdp.core.mismatch import who_sent
from hvdp.core.ops import OP_NAMES, Adasum, Average, Max, Min, Product, Sum, choose_op
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.request import KINDS, Metadata, Request, members
from hvdp.log import name_ranks
from hvdp.transport.base import Flat, Transport, even_counts, split
from hvdp.transport.cuda import DriverDevice, driver_device, gpu_count
from hvdp.transport.device import Device, DeviceArray, DType
from hvdp.transport.reduction import Reduction, is_full_float, is_integral, register_cast_kernel
from hvdp.transport.shm import SharedMemoryTransport
from hvdp.transport.staged import DeviceState, StreamOrder
