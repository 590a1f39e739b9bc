"""hvdp for PyTorch."""

from hvdp.frameworks import require

require("torch", extra="torch")

from hvdp.adapter import barrier, basics
from hvdp.adapter.basics import *
from hvdp.torch import collectives, elastic, handles
from hvdp.torch import compression as compression
from hvdp.torch import mpi_ops as mpi_ops
from hvdp.torch.checkpoint import load, save
from hvdp.torch.collectives import *
from hvdp.torch.compiling import compile_backend
from hvdp.torch.diloco import DiLoCo
from hvdp.torch.distributed import init_process_group, register_backend, register_comm_hook
from hvdp.torch.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
    check_replicas,
)
from hvdp.torch.handles import *
from hvdp.torch.large_batch import LAMB, LARS, ScaledWarmup
from hvdp.torch.model_state import keep_local
from hvdp.torch.optimizer import DistributedOptimizer, clip_grad_norm_
from hvdp.torch.preparation import prepare
from hvdp.torch.sync_batch_norm import SyncBatchNorm

register_backend()

__all__ = [
    "LAMB",
    "LARS",
    "DiLoCo",
    "DistributedOptimizer",
    "ScaledWarmup",
    "SyncBatchNorm",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "check_replicas",
    "clip_grad_norm_",
    "compile_backend",
    "elastic",
    "init_process_group",
    "keep_local",
    "load",
    "prepare",
    "register_comm_hook",
    "save",
]
__all__ += basics.__all__
__all__ += collectives.__all__
__all__ += handles.__all__
