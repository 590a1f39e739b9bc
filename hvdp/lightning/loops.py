"""What the strategy changes in Lightning's loops: stopping and resuming."""

from __future__ import annotations

import os

from hvdp.adapter.stopping import agree_to_stop
from hvdp.control.rank import preemption
from hvdp.lightning import compat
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
