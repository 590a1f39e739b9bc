"""Tells error feedback what only PyTorch knows, and puts its state into the optimizer's."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hvdp.compression.catalogue import warn_if_slow
from hvdp.compression.feedback import CodecHook
from hvdp.gradients.hook import CommHook
from hvdp.torch import compat
from hvdp.torch.tensors import never_compiled, to_array, to_tensor

KEY = "hvdp_compression"
"""Beside "state" and "param_groups", where a plain optimizer ignores it."""

_attached: weakref.WeakKeyDictionary[Optimizer, list[RemovableHandle]] = weakref.WeakKeyDictionary()


def convert(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: convert(item, kind, function) for key, item in value.items()}
    return function(value) if isinstance(value, kind) else value


class _LossScale:
    """The scale of the `GradScaler` that steps the optimizer, which the user never hands over."""

    _seen: ClassVar[weakref.WeakSet[GradScaler]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._scaler: GradScaler | None = None
        self._older: set[GradScaler] | None = None
        """While the scaler is to be searched for: those that belong to earlier training."""
        self._pass, self._scale = -1, 1.0

    def stepping(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not GradScaler.step.__code__:
            frame = frame.f_back
        self._scaler, self._older = None, None
        if frame is not None:
            self._scaler = frame.f_locals[compat.SCALER_LOCAL]
            self._seen.add(self._scaler)

    def resumed(self) -> None:
        """Scaled residuals were loaded, and are needed before a step has shown the scaler."""
        self._older = set(self._seen) if self._scaler is None else None

    def __call__(self) -> float:
        if self._older is not None:
            scalers = [each for each in gc.get_objects() if issubclass(type(each), GradScaler)]
            used = [
                scaler
                for scaler in scalers
                if compat.has_scale(scaler) and scaler not in self._older
            ]
            if len({scaler.get_scale() for scaler in used}) == 1:
                self._scaler = used[0]
            self._older = None
        task = compat.current_task()
        if task < 0 or task != self._pass:  # reading the scale waits for a GPU
            self._pass, self._scale = task, self._scaler.get_scale() if self._scaler else 1.0
        return self._scale


class _Attachment:
    def __init__(self, hook: CodecHook) -> None:
        self._hook = hook
        self._scale = _LossScale()
        hook.use_loss_scale(self._scale)

    @never_compiled
    def stepping(self, *_: Any) -> None:
        self._scale.stepping()

    def saving(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        # As tensors, since torch.load refuses NumPy's arrays by default.
        state_dict[KEY] = convert(self._hook.state_dict(), np.ndarray, to_tensor)

    def loading(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        self._hook.load_state_dict(convert(state_dict.get(KEY, {}), Tensor, to_array))
        if self._hook.residuals.is_scaled():
            self._scale.resumed()


def attach(optimizer: Optimizer, hook: CommHook) -> None:
    """Call once for each wrapping."""
    if isinstance(hook, CodecHook) and isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"LBFGS does not converge with {type(hook.codec).__name__}, since it estimates "
            "curvature from differences of exact gradients. Leave `compression` out."
        )
    for handle in _attached.pop(optimizer, ()):
        handle.remove()
    if isinstance(hook, CodecHook):
        warn_if_slow(hook.codec, adaptive="eps" in optimizer.defaults)
        attachment = _Attachment(hook)
        _attached[optimizer] = [
            optimizer.register_step_pre_hook(attachment.stepping),
            optimizer.register_state_dict_post_hook(attachment.saving),
            optimizer.register_load_state_dict_pre_hook(attachment.loading),
        ]
