"""`hvdp.keras`, under the name that scripts for `tf.keras` import."""

from typing import Any

from hvdp import keras as _keras
from hvdp.adapter import Average, ProcessSet, global_process_set
from hvdp.compression import Compression
from hvdp.keras import *

__all__: list[str] = []
__all__ += _keras.__all__


def DistributedOptimizer(  # type: ignore[no-redef]
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """That of `hvdp.keras`, with the order of arguments that `horovod.tensorflow.keras` has."""
    return _keras.DistributedOptimizer(**locals())
