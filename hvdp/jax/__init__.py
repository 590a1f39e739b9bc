"""hvdp for JAX."""

from hvdp.frameworks import require

require("jax", extra="jax")

from hvdp.adapter.basics import (
    Adasum,
    Average,
    HorovodInternalError,
    Max,
    Min,
    ProcessSet,
    Product,
    Sum,
    add_process_set,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    remove_process_set,
    rocm_built,
    size,
    start_timeline,
    stop_timeline,
)
from hvdp.adapter.evaluation import average_metrics, shard
from hvdp.compression import Compression
from hvdp.compression.checkpoints import compression_state, load_compression_state
from hvdp.core.calls import allgather_object, broadcast_object
from hvdp.errors import StepAbortedError
from hvdp.jax import elastic
from hvdp.jax.batch_norm import batch_moments, sync_batch_norm
from hvdp.jax.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    reducescatter,
)
from hvdp.jax.functions import barrier, init, join, shutdown
from hvdp.jax.optimizer import DistributedOptimizer
from hvdp.jax.replicas import broadcast_parameters, check_replicas

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "StepAbortedError",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "average_metrics",
    "barrier",
    "batch_moments",
    "broadcast",
    "broadcast_object",
    "broadcast_parameters",
    "ccl_built",
    "check_replicas",
    "compression_state",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "load_compression_state",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "remove_process_set",
    "rocm_built",
    "shard",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "sync_batch_norm",
]
