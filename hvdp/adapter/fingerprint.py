"""The digest of any state, such as a reader's position or a layer's extra state."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from hvdp.gradients import digest

stand_ins: dict[type, Callable[[Any], object]] = {}
"""What to compare in place of a framework's object, such as a tensor, whose pickle varies."""
_PLAIN = {int, float, bool, str, bytes, tuple, list, dict, type(None)}


class _Fingerprinter(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """Replaces all whose pickle may differ between processes in which it is equal."""
        if type(value) in _PLAIN:
            return None
        if isinstance(value, np.ndarray) and value.dtype.itemsize and not value.dtype.hasobject:
            return f"{value.dtype.name} {value.shape} {digest.of_array(np.asarray(value))}"
        if isinstance(value, set | frozenset):
            return str(sorted(map(fingerprint, value)))
        for kind, stand_in in stand_ins.items():
            if isinstance(value, kind):
                return str(stand_in(value))
        return getattr(value, "__qualname__", None) if callable(value) else None


def fingerprint(value: object, has_cycle: bool = False) -> int:
    """Equal for equal values on all ranks. It raises what pickling them would."""
    whole = digest.Digest()
    pickler = _Fingerprinter(SimpleNamespace(write=whole.update), 4)
    pickler.fast = not has_cycle  # or the pickle would show which equal strings are one object
    try:
        pickler.dump(value)
    except (ValueError, RecursionError, pickle.PicklingError):
        if has_cycle:
            raise
        return fingerprint(value, True)
    return whole.intdigest()
