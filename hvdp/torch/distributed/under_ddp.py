"""Notices that DDP reduces the gradients of a wrapped optimizer too."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from hvdp.adapter import runtime
from hvdp.log import notice
from hvdp.torch.live_modules import live


@functools.cache
def _newcomers() -> weakref.WeakSet[Module]:
    """Every DDP that is made from now on. Searching for them in each pass would take too long."""
    made: weakref.WeakSet[Module] = weakref.WeakSet()

    def note(parent: Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            made.add(parent)

    register_module_module_registration_hook(torch.compiler.disable(note))
    return made


class DdpWatch:
    """Both would work on the same gradients at once, so hvdp must stay out of the backward pass.

    The optimizer's `step()` then reduces what DDP has averaged, which changes nothing.
    """

    def __init__(self) -> None:
        self._takes_ours: weakref.WeakKeyDictionary[Module, bool] = weakref.WeakKeyDictionary()
        self._has_searched = self._has_spoken = False

    def has_taken(self, params: Sequence[Tensor]) -> bool:
        """Whether a DDP reduces the gradients of any of `params`."""
        if not (dist.is_available() and dist.is_initialized()):
            return False
        older = [] if self._has_searched else live(DistributedDataParallel)
        self._has_searched = True
        for model in (*older, *_newcomers()):
            if model not in self._takes_ours:
                self._takes_ours[model] = not set(params).isdisjoint(model.parameters())
        has_taken = any(self._takes_ours.values())
        if has_taken and not self._has_spoken and runtime.rank() == 0:
            self._has_spoken = True
            notice(
                "This model is in DistributedDataParallel and its optimizer in "
                "hvd.DistributedOptimizer, so every gradient is reduced twice. The weights are "
                "right, but a step takes longer: leave one of the two out. To compress under DDP, "
                "use hvd.register_comm_hook(model, optimizer, compression)."
            )
        return has_taken
