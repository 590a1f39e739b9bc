"""`--check-finite`: names the rank and the tensor in which gradients first turn NaN or infinite.

After a reduction all ranks have the NaN. So each looks at its own gradients before they leave, and
says what it found in its report, which costs no further message.
"""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from hvdp.core.request import ByRank
from hvdp.gradients.buckets import Sparse
from hvdp.gradients.plan import Plan
from hvdp.gradients.protocol import Report
from hvdp.log import name_ranks, notice
from hvdp.transport.device import DeviceArray
from hvdp.transport.reduction import DType

_FLOAT16_LIMIT = 65520  # the least that rounds to infinity
_SCALER_PATIENCE = 200  # rounds; a scaler halves its scale in each step that overflows
_SCALERS = (
    "torch.amp.GradScaler",
    "keras.optimizers.LossScaleOptimizer",
    "tf_keras.mixed_precision.LossScaleOptimizer",
    "flax.training.dynamic_scale.DynamicScale",
)


class _Fault(NamedTuple):
    name: str
    problem: str
    rank: int


class FiniteCheck:
    def __init__(self) -> None:
        self._rounds = 0
        """How many in a row have had faults."""
        self._beginning = ""
        """Where those began, until that has been said."""
        self._scaler: weakref.ref[object] | None = None

    def find(self, gradients: Sequence[Any], wire: DType | None) -> tuple[tuple[int, str], ...]:
        """Takes arrays and PyTorch's tensors, and waits for the GPU if that is where they are."""
        faults = []
        for index, gradient in enumerate(gradients):
            values = gradient.values if isinstance(gradient, Sparse) else gradient
            if values is None or 0 in values.shape:
                continue
            with np.errstate(all="ignore"):
                values = np.asarray(values) if isinstance(values, DeviceArray) else values
                largest = abs(values).max().item()
            if not math.isfinite(largest):
                faults.append((index, "NaN" if math.isnan(largest) else "infinite"))
            elif (
                wire == np.float16
                and largest >= _FLOAT16_LIMIT
                and not isinstance(gradient, Sparse)
            ):
                faults.append((index, "too large for fp16 compression"))
        return tuple(faults)

    def judge(self, plan: Plan, reports: ByRank[Report], step: int, me: int) -> None:
        """Gradients have been reduced. The first rank that took part speaks."""
        if not any(each.used for each in reports.distinct):
            return
        faults = {
            _Fault(plan.tensors[index].name, problem, rank)
            for rank in reports.where(lambda each: each.faults)
            for index, problem in reports[rank].faults
        }
        self._rounds = self._rounds + 1 if faults else 0
        if self._rounds == 1 and me == min(reports):
            order = (plan.tensors[index].name for index in plan.order)
            self._beginning = _describe(faults, step, order, len(reports))
            if not self._is_scaling():
                notice(self._beginning)
                self._beginning = ""
        elif self._rounds == _SCALER_PATIENCE and self._beginning:
            notice(
                f"{self._beginning} Loss scaling has not cured that in {self._rounds} reductions."
            )

    def _is_scaling(self) -> bool:
        """No script hands hvdp its loss scaler, and a tape does not even see the optimizer."""
        if self._scaler is None or self._scaler() is None:
            self._scaler = next(map(weakref.ref, _scalers()), None)
        return self._scaler is not None


def _scalers() -> list[object]:
    """The loss scalers that this process has switched on."""
    kinds: list[type] = []
    for package, *names in (each.split(".") for each in _SCALERS):
        kind = reduce(lambda at, name: getattr(at, name, None), names, sys.modules.get(package))
        kinds += [kind] if isinstance(kind, type) else []
    if not kinds:
        return []
    gc.collect()  # a scaler that was dropped has no say
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, tuple(kinds))}
    found = [each for each in everything if type(each) in wanted]
    return [each for each in found if getattr(each, "is_enabled", lambda: True)()]


def _describe(faults: set[_Fault], step: int, order: Iterable[str], size: int) -> str:
    names, sources = {fault.name for fault in faults}, {fault.rank for fault in faults}
    name = next((each for each in order if each in names), min(names))
    problem = min(fault.problem for fault in faults if fault.name == name)
    alike = [fault.rank for fault in faults if (fault.name, fault.problem) == (name, problem)]
    more = f", and {len(names) - 1} more followed" if len(names) > 1 else ""
    remedy = (
        "The other ranks' were finite, so look at the batch and the loss there."
        if len(sources) < size
        else "That is every rank, so look at the weights, the learning rate and the loss."
    )
    return (
        f"Gradients stopped being finite in step {step}, on {name_ranks(sources)}. The first is "
        f"that of {name!r}, which is {problem} on {name_ranks(alike)}{more}. {remedy}"
    )
