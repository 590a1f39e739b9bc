"""hvdp for Keras 3 on TensorFlow, PyTorch or JAX, and for tf-keras."""

from hvdp.adapter import allgather_object, basics, broadcast_object
from hvdp.adapter.basics import *
from hvdp.compression.checkpoints import compression_state, load_compression_state
from hvdp.keras import callbacks, catch_up, elastic, functions  # noqa: F401 (it extends join())
from hvdp.keras.diloco import DiLoCo
from hvdp.keras.functions import *
from hvdp.keras.large_batch import LAMB, LARS, ScaledWarmup
from hvdp.keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from hvdp.keras.sync_batch_norm import SyncBatchNormalization
from hvdp.keras.train_function import init as init

__all__ = [
    "LAMB",
    "LARS",
    "DiLoCo",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "ScaledWarmup",
    "SyncBatchNormalization",
    "allgather_object",
    "broadcast_object",
    "callbacks",
    "compression_state",
    "elastic",
    "load_compression_state",
    "load_model",
]
__all__ += basics.__all__
__all__ += functions.__all__
