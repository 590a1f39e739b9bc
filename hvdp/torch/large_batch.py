"""LARS, LAMB, and a scheduler that scales the learning rate with the batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hvdp.adapter.large_batch import batch_scale, rate_factor, require_between
from hvdp.torch import compat

__all__ = ["LAMB", "LARS", "ScaledWarmup"]

Group = dict[str, Any]


class _Layerwise(Optimizer):
    """Scales each tensor's step by a ratio of norms.

    Biases and norms, which is everything with fewer than two axes, get neither the ratio nor
    weight decay. A group's `"exempt": True` or `False` decides for all its tensors instead.
    """

    def _is_exempt(self, group: Group, param: Tensor) -> bool:
        return param.ndim < 2 if group["exempt"] is None else bool(group["exempt"])

    def _norms(self, tensors: Sequence[Tensor]) -> list[float]:
        """The L2 norm of each whole tensor."""
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        return torch.stack(compat.foreach.norm(list(tensors), 2, dtype=wide)).tolist()

    def _update(self, group: Group, params: list[Tensor], exempt: bool) -> None:
        """Step on parameters of one device and dtype."""
        raise NotImplementedError

    def _buffers(self, params: list[Tensor], key: str) -> list[Tensor]:
        for param in params:
            if key not in self.state[param]:
                self.state[param][key] = torch.zeros_like(param)
        return [self.state[param][key] for param in params]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        batches = defaultdict(list)
        for number, group in enumerate(self.param_groups):
            for index, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                if param.grad.is_sparse or param.is_complex():
                    raise ValueError(
                        f"{type(self).__name__} needs real, dense gradients, but parameter {index} "
                        f"of group {number} has a sparse or complex one. Build embeddings with "
                        "sparse=False, or give that parameter to another optimizer."
                    )
                key = number, self._is_exempt(group, param), param.device, param.dtype
                batches[key].append(param)
        for (number, exempt, *_), params in batches.items():
            self._update(self.param_groups[number], params, exempt)
        return loss


def _grads(params: list[Tensor]) -> list[Any]:
    return [param.grad for param in params]


class LARS(_Layerwise):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017).

        trust = trust_coefficient * |w| / (|g| + weight_decay * |w|)
        v = momentum * v + lr * trust * (g + weight_decay * w)
        w = w - v

    Tensors with fewer than two axes take plain momentum SGD at the rate `lr`, without decay,
    unless their group sets `"exempt": False`.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 0.001,
    ) -> None:
        options = {"lr": lr, "weight_decay": weight_decay, "trust_coefficient": trust_coefficient}
        for name, value in options.items():
            require_between(name, value)
        require_between("momentum", momentum, below=1)
        super().__init__(params, {**options, "momentum": momentum, "exempt": None})

    def _update(self, group: Group, params: list[Tensor], exempt: bool) -> None:
        grads, lr, decay = _grads(params), float(group["lr"]), group["weight_decay"]
        velocities = self._buffers(params, "velocity")
        compat.foreach.mul_(velocities, group["momentum"])
        if exempt:
            compat.foreach.add_(velocities, grads, alpha=lr)
        else:
            norms = self._norms(params + grads)
            rates = [
                lr * group["trust_coefficient"] * w / (g + decay * w) if w and g else lr
                for w, g in zip(norms, norms[len(params) :], strict=False)
            ]
            steps = compat.foreach.add(grads, params, alpha=decay)
            compat.foreach.mul_(steps, rates)
            compat.foreach.add_(velocities, steps)
        compat.foreach.sub_(params, velocities)


class LAMB(_Layerwise):
    """Layer-wise adaptive moments (You et al., 2019), with Adam's bias-corrected `m` and `v`.

        u = m / (sqrt(v) + eps) + weight_decay * w
        w = w - lr * |w| / |u| * u

    Tensors with fewer than two axes take plain Adam at the rate `lr`, without decay, unless
    their group sets `"exempt": False`.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        options = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in options.items():
            require_between(name, value)
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}.")
        for beta in betas:
            require_between("Each of betas", beta, below=1)
        super().__init__(params, {**options, "betas": tuple(betas), "exempt": None})

    def _update(self, group: Group, params: list[Tensor], exempt: bool) -> None:
        grads, lr, (beta1, beta2) = _grads(params), float(group["lr"]), group["betas"]
        means, squares = self._buffers(params, "exp_avg"), self._buffers(params, "exp_avg_sq")
        states = [self.state[param] for param in params]
        for state in states:
            state["step"] = int(state.get("step", 0)) + 1
        compat.foreach.lerp_(means, grads, 1 - beta1)
        compat.foreach.mul_(squares, beta2)
        compat.foreach.addcmul_(squares, grads, grads, 1 - beta2)

        # One temporary serves as the denominator and then as u, with both corrections folded in.
        roots = [(1 - beta2 ** state["step"]) ** 0.5 for state in states]
        updates = compat.foreach.sqrt(squares)
        compat.foreach.add_(updates, [group["eps"] * root for root in roots])
        compat.foreach.reciprocal_(updates)
        compat.foreach.mul_(updates, means)
        compat.foreach.mul_(
            updates,
            [root / (1 - beta1 ** s["step"]) for root, s in zip(roots, states, strict=True)],
        )
        if not exempt:
            if group["weight_decay"]:
                compat.foreach.add_(updates, params, alpha=group["weight_decay"])
            norms = self._norms([*params, *updates])
            pairs = zip(norms, norms[len(params) :], strict=False)
            compat.foreach.mul_(updates, [w / u if w and u else 1.0 for w, u in pairs])
        compat.foreach.add_(params, updates, alpha=-lr)


class ScaledWarmup(LRScheduler):
    """Raises the rate in `warmup_steps` equal steps to what suits a batch `scale` times as large.

    That is `scale` times the optimizer's rate under `rule="linear"`, and its square root under
    `"sqrt"`; `scale` defaults to the number of ranks. Create this before your own scheduler,
    which then starts from the scaled rate, and join the two with `SequentialLR` or
    `ChainedScheduler`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        scale: float | None = None,
        rule: str = "linear",
    ) -> None:
        require_between("warmup_steps", warmup_steps)
        self.warmup_steps = warmup_steps
        self.factor = rate_factor(batch_scale(scale), rule)
        groups = optimizer.param_groups
        if any("initial_lr" in group and "unscaled_lr" not in group for group in groups):
            raise ValueError(
                "This optimizer already has a scheduler, which would go on from the unscaled rate. "
                "Create ScaledWarmup first. If the optimizer was loaded from a run with another "
                "schedule, delete 'initial_lr' from each of its param_groups."
            )
        for group in groups:
            # An optimizer that was loaded from a checkpoint has been scaled already.
            base = group.setdefault("unscaled_lr", float(group.get("initial_lr", group["lr"])))
            group["initial_lr"] = base * self.factor
        super().__init__(optimizer)

    def _fraction(self, step: int) -> float:
        """Of the scaled rate."""
        progress = 1.0 if step >= self.warmup_steps else step / self.warmup_steps
        return progress + (1 - progress) / self.factor

    def get_lr(self) -> list[Any]:
        if self.last_epoch <= 0:
            return self._get_closed_form_lr()
        growth = self._fraction(self.last_epoch) / self._fraction(self.last_epoch - 1)
        return [group["lr"] * growth for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[Any]:
        return [base * self._fraction(self.last_epoch) for base in self.base_lrs]
