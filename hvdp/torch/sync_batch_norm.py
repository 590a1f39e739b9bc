"""Batch normalisation whose statistics cover the batches of all ranks."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from hvdp.core import runtime
from hvdp.core.ops import Sum
from hvdp.core.process_sets import global_process_set
from hvdp.torch.collectives import reduce_all
from hvdp.torch.tensors import never_compiled

__all__ = ["SyncBatchNorm"]


@never_compiled
def _statistics(x: Tensor) -> tuple[float, Tensor, Tensor]:
    """The count, mean and biased variance of each channel over all ranks."""
    axes = [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    if count:
        variance, mean = torch.var_mean(x, axes, correction=0)
    else:
        variance = mean = x.sum(axes)  # zeros that keep this rank in the backward pass
    # In float64 the sum of squares survives a mean that is far from zero.
    variance, mean = variance.double(), mean.double()
    moments = count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    (moments,) = reduce_all([moments], "sync_batch_norm", None, global_process_set, Sum)
    total = moments[0, 0].item()
    mean = moments[1] / total
    variance = (moments[2] / total - mean * mean).clamp(min=0)
    return total, mean.to(x.dtype), variance.to(x.dtype)


class SyncBatchNorm(_BatchNorm):
    """Like `BatchNorm1d`, `2d` or `3d` on the joined batches, which may differ in size.

    In training, every rank must run the forward and the backward pass.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expects shape (batch, {self.num_features}, ...), "
                f"but got {tuple(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if (not self.training and self.running_mean is not None) or runtime.size() == 1:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(x)
        if count < 2:
            raise ValueError("SyncBatchNorm needs 2 or more values per channel over all ranks.")
        if self.training and self.track_running_stats:
            self._track(mean, variance * (count / (count - 1)))
        shape = (-1,) + (1,) * (x.ndim - 2)
        factor = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            factor = factor * self.weight
        out = (x - mean.view(shape)) * factor.view(shape)
        return (out if self.bias is None else out + self.bias.view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(new.to(running.dtype), weight)
