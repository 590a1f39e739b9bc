"""Steps in which the ranks' weights, and not only their gradients, are exchanged."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from hvdp.adapter import Adasum, Communicator
from hvdp.compression import Compression
from hvdp.compression.feedback import CodecHook
from hvdp.compression.int8 import Int8Hook
from hvdp.gradients.reducer import GradientReducer
from hvdp.torch import compat
from hvdp.torch.collectives import grouped_allreduce
from hvdp.torch.refusals import explain, fault
from hvdp.torch.tensors import addresses
from hvdp.torch.verdicts import gather, raise_problems

_FORM = (id, attrgetter("shape"), Tensor.stride, attrgetter("dtype"))
_is_trained = attrgetter("requires_grad")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Each parameter once, except those that no step could change in their present form."""
    listed = [param for group in optimizer.param_groups for param in group["params"]]
    params = dict(zip(map(id, listed), listed, strict=True))
    if {Parameter}.issuperset(map(type, listed)) and all(map(_is_trained, listed)):
        return list(params.values())  # the usual case, with no Python code run for each
    return [
        param
        for param in params.values()
        if not is_lazy(param)
        and (param.requires_grad or param.grad is not None or not fault(param))
        and not param.is_inference()
    ]


def describe(optimizer: Optimizer, param: Tensor) -> str:
    for number, group in enumerate(optimizer.param_groups):
        for index, member in enumerate(group["params"]):
            if member is param:
                return f"parameter {index} of group {number}, of shape {tuple(param.shape)}"
    return "a parameter that is in no group"


class Update:
    """Takes the place of an optimizer's own step, which it is handed."""

    def __init__(self, reducer: GradientReducer) -> None:
        self.reducer = reducer
        self._memory: list[object] = []

    def compare(
        self, optimizer: Optimizer, comm: Communicator, is_edited: bool, note: bytes
    ) -> tuple[bool, dict[int, bytes]]:
        """Whether any rank has moved a parameter or `is_edited`, and the ranks' notes. All call."""
        params, problem = parameters_of(optimizer), ""
        memory: list[object] = [comm, found := addresses(params)]
        memory += [list(map(read, params)) for read in (_FORM if all(found) else _FORM[:2])]
        for param in filter(fault, params if memory != self._memory else ()):
            problem = explain(f"The optimizer's {describe(optimizer, param)},", param) or ""
        mine = problem, is_edited or memory != self._memory, note
        everyone, self._memory = gather(comm, f"{self.reducer.name}.update", mine), []
        raise_problems({rank: each[0] for rank, each in everyone.items()})
        self._memory = memory
        return any(each[1] for each in everyone.values()), {r: e[2] for r, e in everyone.items()}

    def forget_parameters(self) -> None:
        """The next `compare` reports a change again, since its caller has not caught up with it."""
        self._memory = []

    def apply(
        self, optimizer: Optimizer, comm: Communicator | None, local_step: Callable[[], Any]
    ) -> None:
        raise NotImplementedError

    def wait_for_weights(self) -> None:
        """Return once the last step's weights are all in place."""

    def consolidate(self, optimizer: Optimizer) -> None:
        """Make `optimizer.state` whole. All ranks call."""

    def forget(self) -> None:
        """`optimizer.state` has been replaced."""


class AdasumUpdate(Update):
    """Each rank steps on its own gradients, and the changes to the weights are combined."""

    def __init__(self, reducer: GradientReducer, optimizer: Optimizer, compression: Any) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS needs the same gradients on all ranks; use op=Average.")
        if isinstance(reducer.hook, CodecHook | Int8Hook):
            raise ValueError(
                "op=Adasum combines whole changes to the weights, so it takes Compression.none, "
                ".fp16, .bf16 or a compress/decompress pair. For others use op=Average."
            )
        super().__init__(reducer)
        self._compression = compression or Compression.none

    def apply(
        self, optimizer: Optimizer, comm: Communicator | None, local_step: Callable[[], Any]
    ) -> None:
        if comm is None:
            local_step()
            return
        params = parameters_of(optimizer)
        # A frozen parameter is stepped too, on a rank that has set its gradient by hand.
        mine = bytes([param.requires_grad or param.grad is not None for param in params])
        _, notes = self.compare(optimizer, comm, False, mine)
        moving = map(any, zip(*notes.values(), strict=True))
        params = list(itertools.compress(params, moving))
        before = [param.detach().clone() for param in params]
        local_step()
        if not params:
            return
        with torch.no_grad():
            changes = grouped_allreduce(
                compat.foreach.sub(params, before),
                name=f"{self.reducer.name}.adasum",
                compression=self._compression,
                op=Adasum,
                process_set=self.reducer.process_set,
            )
            compat.foreach.add_(before, changes)
            compat.foreach.copy_(params, before)
