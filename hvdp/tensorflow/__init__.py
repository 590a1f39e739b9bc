"""hvdp for TensorFlow."""

from hvdp.frameworks import require

require("tensorflow", extra="tensorflow")

from hvdp.adapter import basics
from hvdp.adapter.basics import *
from hvdp.compression.checkpoints import compression_state, load_compression_state
from hvdp.keras.train_function import init as init
from hvdp.tensorflow import collectives, elastic, functions
from hvdp.tensorflow import compression as compression
from hvdp.tensorflow import mpi_ops as mpi_ops
from hvdp.tensorflow.collectives import *
from hvdp.tensorflow.functions import *
from hvdp.tensorflow.optimizer import DistributedOptimizer
from hvdp.tensorflow.sync_batch_norm import SyncBatchNormalization
from hvdp.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape

__all__ = [
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "compression_state",
    "elastic",
    "load_compression_state",
]
__all__ += basics.__all__
__all__ += collectives.__all__
__all__ += functions.__all__
