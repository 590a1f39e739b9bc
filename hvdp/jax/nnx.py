"""Layers for Flax NNX."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx

from hvdp.adapter import ProcessSet, global_process_set
from hvdp.jax.batch_norm import batch_moments, normalise

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(nnx.BatchNorm):
    """`BatchNorm` over all members' batches, with the same arguments and variables.

    All members call it, unless it uses the running averages.
    """

    def __init__(
        self, num_features: int, *, process_set: ProcessSet | None = None, **options: Any
    ) -> None:
        super().__init__(num_features, **options)
        if self.axis_name is not None:
            raise ValueError("SyncBatchNorm takes no axis_name. Give it this rank's whole batch.")
        self.process_set = process_set

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        running = self.use_running_average if use_running_average is None else use_running_average
        if running or running is None:  # Flax says what to do about None
            return super().__call__(x, running, mask=mask)
        members = self.process_set or global_process_set
        moments = batch_moments(x, self.axis, mask=mask, process_set=members)
        for average, new in zip((self.mean, self.var), jax.lax.stop_gradient(moments), strict=True):
            moved = self.momentum * average[...] + (1 - self.momentum) * new
            average[...] = moved.astype(average[...].dtype)
        scale, bias = (None if each is None else each[...] for each in (self.scale, self.bias))
        return normalise(x, moments, scale, bias, self.axis, self.epsilon, self.dtype)
