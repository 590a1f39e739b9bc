"""Lightning's classes, from the package that the script uses, and its private names.

The same code is published as `lightning.pytorch` and as `pytorch_lightning`. A Trainer accepts only
strategies that derive from the classes of its own package.
"""

from __future__ import annotations

import importlib
import sys
from importlib import metadata, util
from typing import TYPE_CHECKING

from hvdp.frameworks import require


def _has_version_2(distribution: str) -> bool:
    try:
        return int(metadata.version(distribution).partition(".")[0]) >= 2
    except metadata.PackageNotFoundError:
        return False


def choose_package() -> str:
    """`pytorch_lightning` if only that has been imported, or only that is installed."""
    if "lightning" not in sys.modules:
        is_used = "pytorch_lightning" in sys.modules
        if (is_used or not util.find_spec("lightning")) and _has_version_2("pytorch-lightning"):
            return "pytorch_lightning"
    require("lightning", extra="lightning")
    return "lightning.pytorch"


def advice_on_packages() -> str:
    """What to do if the script's Trainer may come from the other package."""
    if PACKAGE == "pytorch_lightning":
        other, first = "lightning", "lightning"
    elif _has_version_2("pytorch-lightning"):
        other, first = "pytorch_lightning", "pytorch_lightning, and not lightning,"
    else:
        is_old = "pytorch_lightning" in sys.modules
        return 'for the Trainer of pytorch_lightning 1, use strategy="horovod"' if is_old else ""
    advice = f"for the Trainer of {other}, import {first} before hvdp.lightning"
    return advice if other in sys.modules else ""


PACKAGE = choose_package()

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy
else:
    Callback = importlib.import_module(PACKAGE).Callback
    Trainer = importlib.import_module(PACKAGE).Trainer
    DDPStrategy = importlib.import_module(f"{PACKAGE}.strategies").DDPStrategy
    _environments = importlib.import_module(f"{PACKAGE}.plugins.environments")
    LightningEnvironment = _environments.LightningEnvironment


def _nothing() -> None:
    pass


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handler runs a collective on the rank that has the signal, and exits with 0.

    Before each batch it also asks whether rank 0 has had one.
    """
    vars(trainer._signal_connector)["register_signal_handlers"] = _nothing
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = _nothing


def skip_finished_batches(trainer: Trainer) -> None:
    """Lightning resumes an epoch at the right batch's number, but with the first batch's data."""
    loop = trainer.fit_loop
    fetcher, done = loop._data_fetcher, loop.epoch_loop.batch_progress.current.processed
    loaders = loop._combined_loader.flattened if loop._combined_loader else []
    if (
        not loop.restarting
        or fetcher is None
        or any(hasattr(each, "state_dict") for each in loaders)
    ):
        return
    for loader in loaders:
        for owner in (loader, getattr(loader, "batch_sampler", None)):
            if hasattr(sampler := getattr(owner, "sampler", None), "set_epoch"):
                sampler.set_epoch(trainer.current_epoch)  # type: ignore[union-attr]
    iter(fetcher)
    if not loop.epoch_loop.batch_progress.is_last_batch and done < trainer.num_training_batches:
        for _ in range(done):
            next(fetcher, None)
        fetcher.fetched = max(fetcher.fetched - done, 0)  # Lightning adds them itself
