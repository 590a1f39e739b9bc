"""Finds the model behind parameters or a state dict, which is all that most scripts hand over."""

from __future__ import annotations

import gc

from torch import nn


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, type.__subclasses__(kind)))


def live(*kinds: type[nn.Module]) -> list[nn.Module]:
    """Every module of these classes. That takes a pass over all objects, so it is for set-up."""
    # The collector does not show frozen objects, and scripts freeze them to spare forked workers.
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    try:
        # Each instance refers to its class, and for a few classes that search is the quicker.
        family = set().union(*map(_family, kinds))
        objects = gc.get_objects() if nn.Module in kinds else gc.get_referrers(*family)
    finally:
        if was_frozen:
            gc.freeze()
    return [each for each in objects if type(each) in family and "_modules" in vars(each)]
