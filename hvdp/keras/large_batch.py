"""LARS, LAMB, and a schedule that scales the learning rate with the batch."""

from __future__ import annotations

import importlib
import sys
from types import SimpleNamespace
from typing import Any

from hvdp.adapter.large_batch import batch_scale, rate_factor, require_between
from hvdp.keras.backend import is_keras_3, keras
from hvdp.keras.compat import SelfDecayingOptimizer

__all__ = ["LAMB", "LARS", "ScaledWarmup"]


def _operations() -> Any:
    if is_keras_3(keras):
        return keras.ops
    tf = importlib.import_module("tensorflow")
    same = {name: getattr(tf, name) for name in ("cast", "maximum", "minimum", "sqrt", "where")}
    same["convert_to_tensor"] = tf.convert_to_tensor
    return SimpleNamespace(**same, sum=tf.reduce_sum, power=tf.pow)


ops = _operations()
_schedules = keras.optimizers.schedules
_serializable = keras.utils.register_keras_serializable("hvdp")


def _dense(gradient: Any) -> Any:
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(gradient, tf.IndexedSlices):
        return tf.convert_to_tensor(gradient)
    return ops.convert_to_tensor(gradient, sparse=False) if is_keras_3(keras) else gradient


def _norm(tensor: Any) -> Any:
    wide = tensor if "float64" in str(tensor.dtype) else ops.cast(tensor, "float32")
    return ops.sqrt(ops.sum(wide * wide))


class _Layerwise(SelfDecayingOptimizer):
    """Scales each variable's step by a ratio of norms.

    Variables with fewer than two axes, and those given to `exclude_from_weight_decay`, get
    neither the ratio nor weight decay.
    """

    _settings: tuple[str, ...]

    def __init__(self, learning_rate: Any, weight_decay: float | None, **kwargs: Any) -> None:
        require_between("weight_decay", weight_decay or 0)
        kwargs.setdefault("name", type(self).__name__)
        super().__init__(learning_rate, weight_decay=weight_decay, **kwargs)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any = None) -> None:
        learning_rate = learning_rate if is_keras_3(keras) else self.learning_rate
        buffers, weights = self._buffers_of(variable), ops.convert_to_tensor(variable)
        step, values = self._step(
            ops.cast(_dense(gradient), variable.dtype),
            weights,
            [ops.convert_to_tensor(buffer) for buffer in buffers],
            ops.cast(learning_rate, variable.dtype),
            exempt=len(variable.shape) < 2 or not self._decays(variable),
        )
        for target, value in zip([variable, *buffers], [weights - step, *values], strict=True):
            if is_keras_3(keras):
                self.assign(target, value)
            else:
                target.assign(value)

    def _step(self, g: Any, w: Any, buffers: list[Any], rate: Any, exempt: bool) -> Any:
        """What to subtract from the weights, and the buffers' new values."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{key: getattr(self, key) for key in self._settings}}


@_serializable
class LARS(_Layerwise):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017).

    trust = trust_coefficient * |w| / (|g| + weight_decay * |w|)
    v = momentum * v + learning_rate * trust * (g + weight_decay * w)
    w = w - v
    """

    _settings, _slot_names = ("momentum", "trust_coefficient"), ("velocity",)

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        trust_coefficient: float = 0.001,
        **kwargs: Any,
    ) -> None:
        require_between("momentum", momentum, below=1)
        require_between("trust_coefficient", trust_coefficient)
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.momentum, self.trust_coefficient = momentum, trust_coefficient

    def _step(self, g: Any, w: Any, buffers: list[Any], rate: Any, exempt: bool) -> Any:
        if not exempt:
            decay, w_norm, g_norm = self.weight_decay or 0.0, _norm(w), _norm(g)
            trust = self.trust_coefficient * w_norm / (g_norm + decay * w_norm)
            trust = ops.where(ops.minimum(w_norm, g_norm) > 0, trust, 1.0)
            g = ops.cast(trust, w.dtype) * (g + decay * w)
        velocity = self.momentum * buffers[0] + rate * g
        return velocity, [velocity]


@_serializable
class LAMB(_Layerwise):
    """Layer-wise adaptive moments (You et al., 2019), with Adam's bias-corrected `m` and `v`.

    u = m / (sqrt(v) + epsilon) + weight_decay * w
    w = w - learning_rate * |w| / |u| * u
    """

    _settings, _slot_names = ("beta_1", "beta_2", "epsilon"), ("momentum", "velocity")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_between("beta_1", beta_1, below=1)
        require_between("beta_2", beta_2, below=1)
        require_between("epsilon", epsilon)
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def _step(self, g: Any, w: Any, buffers: list[Any], rate: Any, exempt: bool) -> Any:
        mean = self.beta_1 * buffers[0] + (1 - self.beta_1) * g
        square = self.beta_2 * buffers[1] + (1 - self.beta_2) * g * g
        count = ops.cast(self.iterations + 1, "float32")
        first, second = (
            ops.cast(1 - ops.power(float(beta), count), w.dtype)
            for beta in (self.beta_1, self.beta_2)
        )
        update = mean / first / (ops.sqrt(square / second) + self.epsilon)
        if not exempt:
            update += (self.weight_decay or 0.0) * w
            w_norm, u_norm = _norm(w), _norm(update)
            ratio = ops.where(ops.minimum(w_norm, u_norm) > 0, w_norm / u_norm, 1.0)
            rate = rate * ops.cast(ratio, w.dtype)
        return rate * update, [mean, square]


@_serializable
class ScaledWarmup(_schedules.LearningRateSchedule):  # type: ignore[name-defined]
    """Raises the rate in `warmup_steps` equal steps to what suits a batch `scale` times as large.

    That is `scale` times `learning_rate` under `rule="linear"`, and its square root under
    `"sqrt"`; `scale` defaults to the number of ranks. `learning_rate` may be a schedule of your
    own, whose step 0 comes when the warm-up ends.
    """

    def __init__(
        self,
        learning_rate: Any,
        warmup_steps: int,
        scale: float | None = None,
        rule: str = "linear",
    ) -> None:
        require_between("warmup_steps", warmup_steps)
        if isinstance(learning_rate, dict):
            learning_rate = _schedules.deserialize(learning_rate)
        if not callable(learning_rate):
            require_between("learning_rate", learning_rate)
        self.learning_rate, self.warmup_steps = learning_rate, warmup_steps
        self.scale, self.rule = batch_scale(scale), rule
        self._factor = rate_factor(self.scale, rule)

    def __call__(self, step: Any) -> Any:
        step, rate = ops.cast(step, "float32"), self.learning_rate
        if callable(rate):
            rate = rate(ops.maximum(step - self.warmup_steps, 0.0))
        progress = ops.minimum(step / self.warmup_steps, 1.0) if self.warmup_steps else 1.0
        return ops.cast(rate, "float32") * (1 + (self._factor - 1) * progress)

    def get_config(self) -> dict[str, Any]:
        rate = self.learning_rate
        return {
            "learning_rate": _schedules.serialize(rate) if callable(rate) else rate,
            "warmup_steps": self.warmup_steps,
            "scale": self.scale,
            "rule": self.rule,
        }
