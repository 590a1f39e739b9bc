"""Lightning's classes, from the package that the script uses.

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
    from lightning.pytorch.plugins.environments import ClusterEnvironment
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities import rank_zero_only
else:
    DDPStrategy = importlib.import_module(f"{PACKAGE}.strategies").DDPStrategy
    ClusterEnvironment = importlib.import_module(
        f"{PACKAGE}.plugins.environments"
    ).ClusterEnvironment
    rank_zero_only = importlib.import_module(f"{PACKAGE}.utilities").rank_zero_only
