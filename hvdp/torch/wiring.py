"""Names an optimizer's parameters, and finds the syncs that serve them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdp.core.ops import Adasum
from hvdp.torch.sync import GradientSync
from hvdp.torch.updates import AdasumUpdate, Update


class Wiring:
    """Connects an optimizer's parameters, as they are now, with the syncs that own them."""

    def __init__(self, sync: GradientSync, names: dict[Tensor, str], update: Update | None) -> None:
        self.sync = sync
        self.update = update
        self.op = Adasum if isinstance(update, AdasumUpdate) else sync.exchange.op
        self.skipping = 0
        """The depth of `skip_synchronize()`."""
        self._given_names = names
        self._groups: list[list[Tensor]] = []
        self._has_scalars = False
        self._syncs: list[GradientSync] = []
        self._transfers = -1

    def _has_changed(self, optimizer: Optimizer) -> bool:
        groups = [group["params"] for group in optimizer.param_groups]
        if self._has_scalars:
            return list(map(id, chain(*groups))) != list(map(id, chain(*self._groups)))
        # Lists compare by identity first, at no cost. Only scalars could then be found equal.
        try:
            return groups != self._groups
        except (RuntimeError, ValueError):
            return True

    def syncs(self, optimizer: Optimizer) -> list[GradientSync]:
        if self._has_changed(optimizer):
            known = set(chain.from_iterable(self._groups))
            self._groups = [list(group["params"]) for group in optimizer.param_groups]
            self._has_scalars = any(
                not is_lazy(param) and param.numel() == 1 for param in chain(*self._groups)
            )
            self._given_names = parameter_names(optimizer, self._given_names)
            self.sync.serve(
                {
                    param: name
                    for param, name in self._given_names.items()
                    if param not in known or GradientSync.owner(param) in (None, self.sync)
                }
            )
        if self._transfers != GradientSync.transfers:
            self._transfers = GradientSync.transfers
            owners = dict.fromkeys(map(GradientSync.owner, chain(*self._groups)))
            self._syncs = [owner for owner in owners if owner is not None and self.op != Adasum]
        return self._syncs


def parameter_names(optimizer: Optimizer, given: dict[Tensor, str]) -> dict[Tensor, str]:
    """A name for each parameter that can have a gradient."""
    return {
        param: given.get(param, f"allreduce.noname.{number}.{index}")
        for number, group in enumerate(optimizer.param_groups)
        for index, param in enumerate(group["params"])
        if param.dtype.is_floating_point or param.dtype.is_complex
    }


def given_names(optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    names: dict[Tensor, str] = {}
    seen = set()
    for pair in named_parameters:
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise ValueError(
                "named_parameters must yield (name, parameter) pairs, as model.named_parameters() "
                f"does, but gave a {type(pair).__name__}."
            )
        name, param = pair
        if name in seen:
            raise ValueError(
                f"named_parameters has {name!r} twice. Give each model's names a prefix."
            )
        seen.add(name)
        names.setdefault(param, str(name))
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"Parameter {index} of group {number} is not in named_parameters. "
                    "Add it, or leave named_parameters out."
                )
    return names
