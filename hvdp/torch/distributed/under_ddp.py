"""Notices that DDP reduces the gradients of a wrapped optimizer too."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from hvdp.adapter import runtime
from hvdp.log import notice
from hvdp.torch.live_modules import live


class DdpWatch:
    """Both would work on the same gradients at once, so hvdp must stay out of the backward pass.

    The optimizer's `step()` then reduces what DDP has averaged, which changes nothing.
    """

    def __init__(self) -> None:
        self._models: weakref.WeakSet[Module] = weakref.WeakSet()
        self._counts: set[int] = set()
        self._is_paused = self._has_spoken = False

    def pause_levels(self, params: Sequence[Tensor]) -> int:
        """At the start of a pass: 1 if a DDP has taken any of `params`, -1 if it is gone, or 0."""
        # Each instance refers to its class, so the search is repeated only when that count is new.
        kinds = (DistributedDataParallel, *DistributedDataParallel.__subclasses__())
        if (count := sum(map(sys.getrefcount, kinds))) not in self._counts:
            self._counts.add(count)
            ours = set(params)
            models = live(DistributedDataParallel)
            self._models.update(each for each in models if not ours.isdisjoint(each.parameters()))
        was_paused, self._is_paused = self._is_paused, bool(self._models)
        if was_paused and not self._is_paused:
            self._counts.clear()
        if self._is_paused and not self._has_spoken and runtime.rank() == 0:
            self._has_spoken = True
            notice(
                "This model is in DistributedDataParallel and its optimizer in "
                "hvd.DistributedOptimizer, so every gradient is reduced twice. The weights are "
                "right, but a step takes longer: leave one of the two out. To compress under DDP, "
                "use hvd.register_comm_hook(model, optimizer, compression)."
            )
        return self._is_paused - was_paused
