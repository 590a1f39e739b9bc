"""`DistributedOptimizer` with the order of arguments that `horovod.tensorflow.keras` has."""

from __future__ import annotations

from typing import Any

from hvdp.compression import Compression
from hvdp.core.ops import Average
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.keras import optimizer as shared


def DistributedOptimizer(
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
    """Make `optimizer` reduce the gradients that it is given, and return it."""
    return shared.DistributedOptimizer(**locals())
