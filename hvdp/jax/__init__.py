"""hvdp for JAX."""

from hvdp.frameworks import require

require("jax", extra="jax")

from hvdp.adapter import allgather_object, basics, broadcast_object
from hvdp.adapter.basics import *
from hvdp.compression.checkpoints import compression_state, load_compression_state
from hvdp.jax import elastic
from hvdp.jax.batch_norm import batch_moments, sync_batch_norm
from hvdp.jax.collectives import allgather, allreduce, alltoall, broadcast, reducescatter
from hvdp.jax.diloco import DiLoCo
from hvdp.jax.functions import barrier, init, join, shutdown  # noqa: F401 (they replace the basics)
from hvdp.jax.optimizer import DistributedOptimizer
from hvdp.jax.replicas import broadcast_parameters, check_replicas

__all__ = [
    "DiLoCo",
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "batch_moments",
    "broadcast",
    "broadcast_object",
    "broadcast_parameters",
    "check_replicas",
    "compression_state",
    "elastic",
    "join",
    "load_compression_state",
    "reducescatter",
    "sync_batch_norm",
]
__all__ += basics.__all__
