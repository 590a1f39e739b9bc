"""The Trainer of transformers, with hvdp's compressors. Only this module imports transformers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.trainer_pt_utils import find_batch_size

from hvdp.control.rank import preemption
from hvdp.log import notice
from hvdp.torch import compat
from hvdp.torch.distributed.hook import CompressionHook

__all__ = ["Trainer"]


@contextmanager
def _setting(owner: object, name: str, value: bool) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class _Preemption(transformers.TrainerCallback):
    """After SIGTERM to any rank, all save a checkpoint at the next update, and exit."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._accelerator, self._is_stopping = trainer.accelerator, False

    def on_signal(self) -> None:
        """Nothing can be done before the update."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        asked = torch.tensor(float(preemption.is_asked()), device=args.device)
        if self._accelerator.reduce(asked, "sum") and not control.should_training_stop:
            preemption.ask()
            self._is_stopping, control.should_save, control.should_evaluate = True, True, False

    def on_save(self, args: Any, state: Any, control: Any, **_: object) -> None:
        if self._is_stopping:
            self._accelerator.wait_for_everyone()  # a launcher may kill all once one has exited
            if state.is_world_process_zero:
                notice(f"After SIGTERM, checkpoint-{state.global_step} is in {args.output_dir}.")
            raise SystemExit(preemption.EXIT_CODE)


def _first_rows(inputs: dict[str, Any], rows: int, wanted: int) -> dict[str, Any]:
    tensors = {key: each for key, each in inputs.items() if isinstance(each, Tensor) and each.ndim}
    if "labels" in tensors and any(len(each) != rows for each in tensors.values()):
        # Some inputs, such as the patches of images, do not lie in rows, so the labels are hidden.
        labels = inputs["labels"].clone()
        labels[wanted:] = -100
        return {**inputs, "labels": labels}
    return {**inputs, **{key: each[:wanted] for key, each in tensors.items()}}


class Trainer(transformers.Trainer):
    """Gives one process's loss, takes `compression=`, and keeps the error feedback in checkpoints.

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
        if needs_ddp and compat.without_compiler(self.model_wrapped) is self.model:
            self.model_wrapped = self.model
            compat.forget_preparation(self.model)
        self.add_callback(stopper := _Preemption(self))
        preemption.listen(stopper.on_signal)
        try:
            output = super().train(*args, **kwargs)
        finally:
            preemption.stop_listening(stopper.on_signal)
            self.pop_callback(stopper)
        return output._replace(training_loss=output.metrics["train_loss"])

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """In its summary, transformers counts only this rank's loss since the last logging step."""
        if self.is_in_train and {"train_loss", "train_runtime"} <= logs.keys():
            mine = torch.tensor(logs["train_loss"], device=self.args.device)
            logs["train_loss"] = self.accelerator.reduce(mine, "mean").item()
        super().log(logs, *args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """This batch's mean loss, weighted by its share of the labels. All ranks call.

        transformers gives a model the number of labels in all ranks' accumulated batches, and takes
        it that the model divides by that. Many, such as BERT's classifiers, return a plain mean
        instead. Both kinds return the mean when they are given the number in this batch alone.
        """
        compute: Any = super().compute_loss
        total = num_items_in_batch
        # Another trainer that asks for no count may average over something other than labels.
        is_foreign = total is None and compute.__func__ is not transformers.Trainer.compute_loss
        splits_batches = self.args.n_gpu > 1 or getattr(self.accelerator, "parallelism_config", 0)
        count = None if is_foreign or splits_batches else self._count(inputs, everywhere=False)
        if count is None:
            return compute(model, inputs, return_outputs, total)
        given = None if total is None else count.clamp(min=1)
        is_shared = self.args.average_tokens_across_devices
        if total is None or getattr(self, "loss_is_scaled_for_ga", None) is False:
            total = self._count(inputs, is_shared)  # training_step divides by the passes itself
        with _setting(self.args, "average_tokens_across_devices", False):
            result = compute(model, inputs, return_outputs, given)
        loss = result[0] if return_outputs else result
        count = count.to(torch.promote_types(loss.dtype, torch.float32))
        ranks = self.args.world_size if is_shared else 1  # DDP divides by them
        share = ranks * count / torch.as_tensor(total).clamp(min=1)
        loss = torch.where(count > 0, loss * share, 0)  # the mean of no labels is NaN
        return (loss, *result[1:]) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Accelerate fills the last batch with repeated samples. Its loss is found without them."""
        step, state = super().prediction_step, self.accelerator.gradient_state
        loss, *rest = step(model, dict(inputs), *args, **kwargs)
        if loss is None or self.args.world_size == 1 or not state.end_of_dataloader:
            return loss, *rest
        rows = find_batch_size(inputs) or 0
        if 0 < state.remainder < rows * self.args.world_size:
            real = min(max(state.remainder - rows * self.args.process_index, 0), rows)
            inputs = _first_rows(inputs, rows, max(real, 1))  # a sharded model needs every rank
            count = self._count(inputs, everywhere=False)
            weight = real if count is None or not real else int(count)
            with _setting(self.args, "average_tokens_across_devices", False):
                own: Any = step(model, inputs, True)[0]
            mine = torch.tensor([weight * float(own) if weight else 0, weight], dtype=torch.float64)
            total, weights = self.accelerator.reduce(mine.to(loss.device), "sum")
            loss = (total / weights).to(loss.dtype)
        return loss, *rest

    def _count(self, inputs: dict[str, Any], everywhere: bool) -> Tensor | None:
        """The labels in one batch, as transformers counts them, or None if it cannot."""
        with (
            _setting(self, "model_accepts_loss_kwargs", True),
            _setting(self.args, "average_tokens_across_devices", everywhere),
        ):
            _, count = super().get_batch_samples(iter([inputs]), 1, self.args.device)
        return None if count is None else torch.as_tensor(count)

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
