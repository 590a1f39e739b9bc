"""Runs an optimizer's own step on this rank's pieces, which its groups show only meanwhile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat

from torch import Tensor
from torch.optim import Optimizer

from hvdp.torch.grads.state import grad_of, set_grads
from hvdp.torch.sharding.scattered import StandIn
from hvdp.torch.sharding.spread_state import Share, State


def part_of(tensor: Tensor, span: slice | None) -> Tensor:
    return tensor if span is None else tensor.reshape(-1)[span]


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    """One for each place in the groups, or None."""
    return list(map(grad_of, chain(*(group["params"] for group in optimizer.param_groups))))


class LocalStep:
    """It serves for as long as the groups, the shares and the `updated` parameters stay."""

    def __init__(
        self, optimizer: Optimizer, mine: Mapping[Tensor, Share], updated: Sequence[Tensor]
    ) -> None:
        self.updated = updated
        self._shares: list[tuple[int, Share]] = []
        """Each with the place of its parameter in the groups."""
        self._groups: list[list[Tensor]] = []
        self._state: dict[Tensor, State] = defaultdict(dict)
        first = 0
        for group in optimizer.param_groups:
            self._groups.append([])
            for at, param in enumerate(group["params"], first):
                if param.grad is not None and (share := mine.get(param)):
                    self._shares.append((at, share))
                    self._groups[-1] += share.views
                    self._state.update(zip(share.views, share.states, strict=True))
            first += len(group["params"])

    def gradients(self, optimizer: Optimizer, grads: Sequence[Tensor]) -> list[Tensor]:
        """One for each piece, from those that `gradients_of` gives."""
        # A fused step divides its gradients by this, and the rest of a whole `.grad` must follow.
        scale: Tensor | None = getattr(optimizer, "grad_scale", None)
        parts: list[Tensor] = []
        for at, share in self._shares:
            if type(grad := grads[at]) is Tensor and share.span is None and scale is None:
                parts.append(grad)
            elif isinstance(grad, StandIn):
                part = grad.owner.part(grad.number)
                parts += [part] if len(share.views) == 1 else part.split(len(share.views[0]))
            elif scale is not None:
                parts += [part_of(grad, span).clone() for span in share.pieces]
            else:
                parts += map(part_of, repeat(grad), share.pieces)
        if scale is not None:
            for grad in map(grad_of, self.updated):
                if type(grad) is Tensor:
                    grad.detach().div_(scale.to(grad.device))
        return parts

    def step(
        self, optimizer: Optimizer, local_step: Callable[[], object], parts: Sequence[Tensor]
    ) -> None:
        groups, views = optimizer.param_groups, list(chain(*self._groups))
        whole_state, whole_params = optimizer.state, [group["params"] for group in groups]
        try:
            optimizer.state = self._state  # type: ignore[assignment]
            for group, pieces in zip(groups, self._groups, strict=True):
                group["params"] = [*pieces]
            set_grads(views, parts)
            local_step()
        finally:
            optimizer.state = whole_state
            for group, params in zip(groups, whole_params, strict=True):
                group["params"] = params
            set_grads(views, repeat(None))
