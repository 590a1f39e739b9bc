"""The reduce ops. They are plain integers with Horovod's values."""

from __future__ import annotations

from hvdp.log import deprecated
from hvdp.transport.reduction import Reduction

__all__ = ["Adasum", "Average", "Max", "Min", "Product", "Sum"]

Average, Sum, Adasum, Min, Max, Product = range(6)

OP_NAMES = dict(enumerate(("Average", "Sum", "Adasum", "Min", "Max", "Product")))
_COMBINE = {
    Average: "sum",
    Sum: "sum",
    Adasum: "adasum",
    Min: "min",
    Max: "max",
    Product: "product",
}


def choose_op(average: bool | None, op: int | None) -> int:
    """Resolve `op` and its old spelling `average`."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("Both `average` and `op` were given. Pass `op` alone.")
    deprecated("`average` is deprecated; pass op=hvd.Average or op=hvd.Sum.")
    return Average if average else Sum


def reduction(op: int, size: int, prescale: float = 1.0, postscale: float = 1.0) -> Reduction:
    if op not in _COMBINE:
        raise ValueError(f"op={op!r} is not one of hvd.Average, Sum, Adasum, Min, Max, Product.")
    return Reduction(_COMBINE[op], prescale, postscale, size if op == Average else 1)
