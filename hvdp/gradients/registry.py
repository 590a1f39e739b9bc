"""What the gradient reducers of one engine share: their names, and the state of the training."""

from __future__ import annotations

import weakref
from typing import Protocol

from hvdp.core import runtime
from hvdp.core.engine import Engine
from hvdp.gradients.hook import CommHook


class Member(Protocol):
    hook: CommHook
    join_refusal: str


class Registry:
    """The training thread writes to it. The one exception is `saw_shadow`."""

    def __init__(self) -> None:
        self.generation = 0
        """Grows after each `join()` in which some rank sat out steps."""
        self.members: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()
        """The reducers of the global set by name, which are those that `join()` serves."""
        self.broadcast_to_come = False
        self.in_elastic_run = False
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
        """A bucket has run without some rank. Every rank sees that before its `join()` ends."""
        self._saw_shadow = True

    def joined(self) -> None:
        self.generation += self._saw_shadow
        self._saw_shadow = False


_registries: weakref.WeakKeyDictionary[Engine, Registry] = weakref.WeakKeyDictionary()


def registry(engine: Engine | None = None) -> Registry:
    engine = engine or runtime.engine()
    return _registries.get(engine) or _registries.setdefault(engine, Registry())
