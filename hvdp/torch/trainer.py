"""The Trainer of transformers, with hvdp's compressors. Only this module imports transformers."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdp.torch import compat
from hvdp.torch.distributed.hook import CompressionHook

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """Takes `compression=` too, and keeps the error feedback in its checkpoints.

    To extend another trainer, list this class first among the bases.
    """

    def __init__(self, *args: Any, compression: object = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compression = compression
        self._comm_hook: CompressionHook | None = None
        self._hooked_optimizer: object = None
        self._hooked_model: nn.Module | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """After `evaluate()`, Accelerate would leave DDP out, and each rank would train alone."""
        needs_ddp = self.accelerator.distributed_type.name.startswith("MULTI_")
        if needs_ddp and self.model_wrapped is self.model:
            compat.forget_preparation(self.model)
        return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """Training calls this before it loads a checkpoint, also with the user's own optimizer."""
        optimizer = super().create_optimizer(*args, **kwargs)
        inner = getattr(optimizer, "optimizer", optimizer)
        if self._compression is not None and inner is not self._hooked_optimizer:
            self._comm_hook = CompressionHook(optimizer, self._compression)
            self._hooked_optimizer, self._hooked_model = inner, None
        return optimizer

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if self._comm_hook and model is not self._hooked_model and self.args.world_size > 1:
            self._comm_hook.register(model)
            self._hooked_model = model
        return super().training_step(model, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint begins with this, on all ranks. Outside training one rank may call alone."""
        is_checkpoint = self.is_in_train and self.control.should_save
        if self._comm_hook and is_checkpoint and not self.args.save_only_model:
            self._comm_hook.consolidate_state_dict(None if self.args.save_on_each_node else 0)
        super().save_model(*args, **kwargs)
