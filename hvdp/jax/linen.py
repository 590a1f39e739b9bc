"""Layers for Flax Linen."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import linen

from hvdp.adapter import ProcessSet, global_process_set
from hvdp.jax.batch_norm import batch_moments, feature_shape, normalise

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(linen.BatchNorm):
    """`BatchNorm` over all members' batches, with the same arguments and variables.

    All members apply it, unless it uses the running averages. `init` involves no other rank.
    """

    process_set: ProcessSet | None = None

    @linen.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        if self.axis_name is not None:
            raise ValueError("SyncBatchNorm takes no axis_name. Give it this rank's whole batch.")
        running = linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = feature_shape(x, self.axis)
        dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, dtype)
        moments = mean.value, var.value
        if not running and not self.is_initializing():
            members = self.process_set or global_process_set
            moments = batch_moments(x, self.axis, mask=mask, process_set=members)
            for average, new in zip((mean, var), moments, strict=True):
                moved = self.momentum * average.value + (1 - self.momentum) * new
                average.value = moved.astype(average.value.dtype)
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        return normalise(x, moments, scale, bias, self.axis, self.epsilon, self.dtype)
