"""Handlers save, restore and send the values of a state that must be changed in place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdp.compression.checkpoints import compression_state, load_compression_state
from hvdp.compression.feedback import Users
from hvdp.compression.residuals import VERSION
from hvdp.core import calls, runtime
from hvdp.gradients.functional import FunctionalStore

FROZEN_BYTES = 4096
"""A smaller array is copied and written again, even if it has not changed."""


def _is_repeated(new: object, old: object) -> bool:
    if not (isinstance(new, np.ndarray) and isinstance(old, np.ndarray)) or new.dtype.hasobject:
        return False
    if new.nbytes < FROZEN_BYTES or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    first, second = new.ravel().view(np.uint8), old.ravel().view(np.uint8)
    return all(np.array_equal(first[:end], second[:end]) for end in (FROZEN_BYTES, None))


class StateHandler:
    """Looks after one value. Subclasses supply `save`, `restore` and `sync`.

    One that keeps its copy in `saved` can also be committed to a folder.
    """

    saved: Any
    frozen: Sequence[object] = ()
    """Objects in `saved` that it took over from the copy before. A folder writes them once."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def gather(self) -> None:
        """Collect what is spread over the ranks. All ranks call it, before any handler saves."""

    def is_accumulating(self) -> bool:
        """Whether gradients for the value are adding up, which its copy would lack."""
        return False

    def save(self) -> None:
        """Keep a copy, without communicating."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the copy, without communicating."""
        raise NotImplementedError

    def sync(self) -> None:
        """Take over rank 0's value. All ranks call."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()

    def take(self, states: list[Any]) -> None:
        """Make the ranks' copies, which come from a file, what `restore` goes back to."""
        self.saved = states[0]


class CopyingHandler(StateHandler):
    """For a value whose content can be read out as something that pickles, and written back."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def read(self) -> Any:
        """A copy that later training does not change."""
        raise NotImplementedError

    def write(self, content: Any) -> None:
        """Must leave `content` as it is, now and later."""
        raise NotImplementedError

    def save(self) -> None:
        before, self.saved, self.frozen = getattr(self, "saved", None), self.read(), []
        if type(before) is type(self.saved) is list:  # the variables of TensorFlow and Keras
            for at, (new, old) in enumerate(zip(self.saved, before, strict=False)):
                if _is_repeated(new, old):
                    self.saved[at] = old
                    self.frozen.append(old)

    def restore(self) -> None:
        self.write(self.saved)

    def sync(self) -> None:
        mine = self.read() if runtime.rank() == 0 else None
        self.write(calls.broadcast_object(mine, 0, "elastic.state"))


class CompressionHandler(CopyingHandler):
    """The residuals of error feedback, in the optimizers and tapes that use a compressor."""

    def gather(self) -> None:
        # Every rank then holds all ranks' residuals, until its next step.
        whole = compression_state(self.value, to=None)
        assert whole is not None
        for hook, state in zip(Users.of(self.value).live(), whole["users"], strict=False):
            hook.residuals.hold_all([state])

    def read(self) -> Any:
        users = Users.of(self.value)
        states = [hook.state_dict() for hook in users.live()]
        return {"version": VERSION, "users": states + users.pending}

    def write(self, content: Any) -> None:
        load_compression_state(self.value, content)


def holds_sums(store: FunctionalStore) -> bool:
    """Whether it has added up backward passes for an update that is still to come."""
    if store._passes and runtime.current():
        store.reducer.bind()  # sums from before the ranks regrouped are void
    return store._passes > 0 and store._generation == store.reducer.generation


def require_shapes(what: str, arrays: Sequence[Any], variables: Sequence[Any]) -> None:
    """A commit may come from a folder that another model wrote."""
    got, have = [a.shape for a in arrays], [tuple(variable.shape) for variable in variables]
    if got != have:
        pairs = itertools.zip_longest(got, have)
        at, (theirs, mine) = next((at, pair) for at, pair in enumerate(pairs) if len(set(pair)) > 1)
        raise ValueError(
            f"The commit does not fit this {what}: variable {at} has shape {theirs} there and "
            f"{mine} here. Build the same model and optimizer before making the state."
        )
