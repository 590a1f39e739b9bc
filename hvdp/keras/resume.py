"""Makes all ranks go on from the epoch and batch at which the root's `fit` resumes."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from hvdp.adapter import calls, runtime, who_sent
from hvdp.errors import MismatchError
from hvdp.keras import compat
from hvdp.keras.backend import package_of


class FollowRoot(compat.Callback):
    """Goes last in `fit`'s list, so that any `BackupAndRestore` has restored before it begins.

    It leaves the list at the first epoch. `send` broadcasts the weights.
    """

    def __init__(self, listed: list[Any], root: int, send: Callable[[], None]) -> None:
        super().__init__()
        self._listed, self._root, self._send = listed, root, send

    def on_train_begin(self, logs: object = None) -> None:
        listed, kind = self._listed, package_of(self.model).callbacks.BackupAndRestore
        backups = [each for each in listed if isinstance(each, kind)]
        folders = [os.path.realpath(backup.backup_dir) for backup in backups]
        everyone = calls.allgather_object(folders, "keras.backups")
        if any(everyone):
            self._send()  # a backup may have been restored since the first broadcast
        # Ranks that share a folder would write one file at the same time, so one does it for all.
        writers = sorted(range(len(everyone)), key=lambda rank: rank != self._root)
        for backup, folder in zip(backups, folders, strict=True):
            if next(rank for rank in writers if folder in everyone[rank]) != runtime.rank():
                listed.remove(backup)
        from_root = partial(calls.broadcast_object, root_rank=self._root, name="keras.counters")
        compat.begin_fit_at(self.model, from_root, [each in listed for each in backups])

    def on_epoch_begin(self, epoch: int | None, logs: object = None) -> None:
        self._listed.remove(self)
        epochs = calls.allgather_object(epoch, "keras.epoch")
        if len(set(epochs)) > 1:
            said = {rank: "none" if each is None else each for rank, each in enumerate(epochs)}
            raise MismatchError(
                f"The ranks begin fit() at different epochs: {who_sent(said)}. Pass the same "
                "initial_epoch on all ranks, such as hvd.broadcast_object(initial_epoch)."
            )

    def on_train_end(self, logs: object = None) -> None:
        self.on_epoch_begin(None)  # this rank had no epoch left to run
