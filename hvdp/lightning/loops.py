"""What the strategy changes in Lightning's loops: stopping, resuming, and evaluation's batches."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sized
from typing import cast

from hvdp.lightning import compat  # isort: split

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from hvdp.adapter.stopping import agree_to_stop
from hvdp.control.rank import preemption
from hvdp.log import notice


class Preemption(compat.Callback):
    """After SIGTERM to any rank, all save a checkpoint at the next update, and exit."""

    def __init__(self, callbacks: list[compat.Callback]) -> None:
        self._step, self._callbacks = 0, callbacks
        callbacks.append(self)
        preemption.listen(self._on_signal)

    def _on_signal(self) -> None:
        """Nothing can be done before the update."""

    def close(self) -> None:
        preemption.stop_listening(self._on_signal)
        self._callbacks[:] = [each for each in self._callbacks if each is not self]

    def on_train_start(self, trainer: compat.Trainer, *_: object) -> None:
        self._step = trainer.global_step
        compat.skip_finished_batches(trainer)

    def on_train_batch_end(self, trainer: compat.Trainer, *_: object, **__: object) -> None:
        # Gradients that are being added up are in no checkpoint.
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if not (has_stepped and agree_to_stop()):
            return
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        path = os.path.join(folder, "last-sigterm.ckpt")  # which ckpt_path="last" finds
        trainer.save_checkpoint(path)  # it ends in a barrier
        if trainer.is_global_zero:
            notice(f"After SIGTERM, the checkpoint is in {path}.")
        raise SystemExit(preemption.EXIT_CODE)


class _EvenBatches(BatchSampler):
    """A rank that has one sample fewer splits a batch, so that all take equally many steps."""

    steps: int

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(super().__iter__())
        if len(batches) < self.steps:
            batches[-1:] = batches[-1][:-1], batches[-1][-1:]
        return iter(batches)


def without_padding(loader: DataLoader[object]) -> DataLoader[object]:
    """A like loader, without the samples that its `DistributedSampler` repeats."""
    padded, batches = loader.sampler, copy.copy(loader.batch_sampler)
    if not isinstance(padded, DistributedSampler):
        padded = getattr(batches, "sampler", padded)
    if not isinstance(padded, DistributedSampler) or padded.drop_last:
        return loader
    count, size = len(cast(Sized, padded.dataset)), padded.num_replicas
    if padded.total_size == count:
        return loader
    if count < size:
        raise ValueError(
            f"The evaluation has {count} sample(s) for {size} ranks, and Lightning needs a batch "
            "on each. Use more samples, or pass use_distributed_sampler=False to have every rank "
            "evaluate them all."
        )
    sampler = copy.copy(padded)
    sampler.total_size, sampler.num_samples = count, len(range(padded.rank, count, size))
    if type(batches) is BatchSampler and batches.batch_size > 1 and not batches.drop_last:
        steps, batches = len(batches), _EvenBatches(sampler, batches.batch_size, False)
        batches.steps = steps
    elif batches is not None:
        vars(batches)["sampler"] = sampler
    loader = copy.copy(loader)
    vars(loader).update(sampler=sampler, batch_sampler=batches)  # it forbids assigning them
    return loader
