"""Finds the model behind parameters or a state dict, which is all that most scripts hand over."""

from __future__ import annotations

import gc
import sys

from torch import nn

from hvdp.torch import compat

_FROZEN_BY_PYTHON = 5000  # at most; importing torch alone makes many times more objects
_when_unused: dict[frozenset[int], int] = {}
"""For the ids of some classes, the fewest references that they had while there was no instance."""


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, type.__subclasses__(kind)))


def live(*kinds: type[nn.Module]) -> list[nn.Module]:
    """Every module of these classes. That takes a pass over all objects, so it is for set-up."""
    family: set[type] = set().union(*map(_family, kinds))
    # Each instance refers to its class, so classes without a new reference have no new instance.
    key, references = frozenset(map(id, family)), sum(map(sys.getrefcount, family))
    if _when_unused.get(key) == references:
        return []
    # The collector does not show frozen objects, and scripts freeze them to spare forked workers.
    if was_frozen := gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        gc.unfreeze()
    try:
        objects = gc.get_objects() if nn.Module in kinds else gc.get_referrers(*family)
    finally:
        if was_frozen:
            gc.freeze()
    found = [each for each in objects if type(each) in family]
    if not found:
        _when_unused[key] = min(references, _when_unused.get(key, references))
    return [each for each in found if compat.is_built(each)]
