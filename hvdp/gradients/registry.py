"""What the gradient reducers of one engine share: their names, and the state of the training."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Protocol

from hvdp.core import runtime
from hvdp.core.engine import Engine
from hvdp.gradients.hook import CommHook


class JoinPart:
    """What `join()` needs of an optimizer. An adapter replaces this one, which does nothing."""

    refusal = ""
    """Why `join()` cannot be used with it, if it cannot."""

    def before(self) -> None:
        """Finish any round that a failed pass has left open."""

    def catch_up(self, root_rank: int) -> None:
        """All ranks call. Some have sat out steps, and take the model and state of the root."""


class Member(Protocol):
    hook: CommHook
    joining: JoinPart

    @property
    def steps(self) -> int: ...


standing_members: dict[str, Member] = {}
"""Those that the default engine's `join()` always serves, also on a rank that took no step."""


class LastCheck(Protocol):
    def finish(self) -> None: ...


class Registry:
    """The training thread writes to it. The one exception is `saw_shadow`."""

    def __init__(self) -> None:
        self.generation = 0
        """Grows after each `join()` in which some rank sat out steps."""
        self.members: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()
        """The reducers of the global set by name, which are those that `join()` serves."""
        self.last_checks: weakref.WeakValueDictionary[int, LastCheck] = (
            weakref.WeakValueDictionary()
        )
        self.last_digests: dict[str, tuple[dict[str, int], str]] = {}
        """What those have found, and what to say if another rank has found something else."""
        self.steps_taken = Counter[object]()
        """By optimizer, since `init()`. The position in the data must keep up with them."""
        self.broadcast_to_come = self.in_elastic_run = False
        self.is_resuming = False
        """Whether an elastic state is handing out what the ranks have committed."""
        self._names: set[tuple[int | None, str]] = set()
        self._saw_shadow = False

    def expect_broadcast(self, is_to_come: bool) -> None:
        """Say that the weights will be made equal after some batches, or that they have been."""
        self.broadcast_to_come = is_to_come

    def enter_elastic_run(self) -> None:
        """The script's set-up, which every rank of an elastic job has run, is over."""
        self.in_elastic_run = True

    def register(self, member: Member, set_id: int | None, stem: str, wanted: str) -> str:
        """Returns the name `wanted` if that is free, and else the first free one on `stem`."""
        name, copy = wanted, 1
        while not name or (set_id, name) in self._names:
            name = stem + (f"#{copy}" if copy > 1 else "")
            copy += 1
        self._names.add((set_id, name))
        if set_id == 0:
            self.members[name] = member
        return name

    def saw_shadow(self) -> None:
        """A round has run without some rank. Every rank sees that before its `join()` ends."""
        self._saw_shadow = True

    def joined(self) -> bool:
        """Returns whether some rank has sat out a round."""
        was_uneven, self._saw_shadow = self._saw_shadow, False
        self.generation += was_uneven
        return was_uneven


_registries: weakref.WeakKeyDictionary[Engine, Registry] = weakref.WeakKeyDictionary()


def registry(engine: Engine | None = None) -> Registry:
    engine = engine or runtime.engine()
    return _registries.get(engine) or _registries.setdefault(engine, Registry())
