"""Makes all ranks go on from the epoch and batch at which the root's `fit` resumes."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from hvdp.adapter import calls, runtime, who_sent
from hvdp.errors import MismatchError
from hvdp.keras import compat
from hvdp.keras.backend import is_keras_3, package_of


def follow_root(
    model: compat.Layer, callbacks: list[Any], root: int, send: Callable[[], None]
) -> None:
    """All ranks call, once each of `fit`'s `callbacks` has begun. `send` broadcasts the weights."""
    package = package_of(model)
    backups = [each for each in callbacks if isinstance(each, package.callbacks.BackupAndRestore)]
    folders = [os.path.realpath(backup.backup_dir) for backup in backups]
    mine = (folders, compat.restored_epoch(model, bool(backups)))
    everyone = calls.allgather_object(mine, "keras.backups")
    if any(theirs for theirs, _ in everyone):
        send()  # a backup may have been restored since the first broadcast
    # Ranks that share a folder would write one file at the same time, so one does it for all.
    writers = sorted(range(len(everyone)), key=lambda rank: rank != root)
    for backup, folder in zip(backups, folders, strict=True):
        if next(rank for rank in writers if folder in everyone[rank][0]) != runtime.rank():
            callbacks.remove(backup)

    def from_root(counters: object) -> object:
        return calls.broadcast_object(counters, root, "keras.counters")

    if is_keras_3(package):
        compat.begin_at_epoch(model, everyone[root][1])
    else:
        all_removed = bool(backups) and not any(backup in callbacks for backup in backups)
        compat.begin_at_counters(model, from_root, end_backup=all_removed)


def require_one_epoch(epoch: int | None) -> None:
    """All ranks call with the first epoch of `fit`, or with None if it has none left to run."""
    epochs = calls.allgather_object(epoch, "keras.epoch")
    if len(set(epochs)) > 1:
        said = {rank: "none" if each is None else each for rank, each in enumerate(epochs)}
        raise MismatchError(
            f"The ranks begin fit() at different epochs: {who_sent(said)}. Pass the same "
            "initial_epoch on all ranks, such as hvd.broadcast_object(initial_epoch)."
        )
