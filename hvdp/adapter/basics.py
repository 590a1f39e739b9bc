"""The public names that all adapters share.

An adapter imports `*` from here, and adds this module's `__all__` to its own.
"""

from hvdp.adapter.batches import batches
from hvdp.adapter.capabilities import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    mpi_built,
    nccl_built,
    rocm_built,
)
from hvdp.adapter.evaluation import average_metrics, shard
from hvdp.adapter.stopping import stop_requested
from hvdp.compression import Compression
from hvdp.core.ops import Adasum, Average, Max, Min, Product, Sum
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.core.runtime import (
    add_process_set,
    cross_rank,
    cross_size,
    gloo_enabled,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_enabled,
    mpi_threads_supported,
    rank,
    remove_process_set,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from hvdp.errors import HorovodInternalError, StepAbortedError

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "StepAbortedError",
    "Sum",
    "add_process_set",
    "average_metrics",
    "batches",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shard",
    "shutdown",
    "size",
    "start_timeline",
    "stop_requested",
    "stop_timeline",
]
