"""Steps in which the ranks' weights, and not only their gradients, are exchanged."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from hvdp.adapter import Adasum, Communicator
from hvdp.compression import Compression
from hvdp.compression.feedback import CodecHook
from hvdp.compression.int8 import Int8Hook
from hvdp.gradients.reducer import GradientReducer
from hvdp.torch import compat
from hvdp.torch.collectives import grouped_allreduce
from hvdp.torch.update_check import UpdateCheck, parameters_of


class Update:
    """Takes the place of an optimizer's own step, which it is handed."""

    def __init__(self, reducer: GradientReducer) -> None:
        self.reducer = reducer
        self.check = UpdateCheck()

    def apply(
        self, optimizer: Optimizer, comm: Communicator | None, local_step: Callable[[], Any]
    ) -> None:
        raise NotImplementedError

    def wait_for_weights(self) -> None:
        """Return once the last step's weights are all in place."""

    def consolidate(self, optimizer: Optimizer) -> None:
        """Make `optimizer.state` whole. All ranks call."""

    def require_whole(self, optimizer: Optimizer) -> None:
        """Raise unless `optimizer.state` is whole."""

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
        _, notes = self.check.run(optimizer, comm, self.reducer.name, False, mine)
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
        self.check.updated()
