"""What `optimizer.state` holds for a parameter whose state is spread over the ranks."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from hvdp.torch import compat

State = dict[str, object]


@dataclass(eq=False)
class Share:
    """The elements of one parameter that one rank updates."""

    param: Tensor
    owner: int
    span: slice | None
    """None for all of them, in their own shape."""
    pieces: list[slice | None]
    states: list[State] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)


def refuse_access() -> NoReturn:
    raise RuntimeError(
        "With shard_optimizer=True this rank holds only its share of the state. Call "
        "optimizer.consolidate_state_dict() on every rank first."
    )


class SpreadState:
    """Owns this rank's pieces, so whoever deletes or replaces the entry does so to the state.

    It can be cleared, and is a dict from then on. Every other use raises. It is no `Mapping`,
    because Lightning walks through those when it moves an optimizer to another device.
    """

    def __init__(self, shares: list[Share], number: int, place: tuple[int, int]) -> None:
        self.shares, self.shape = shares, torch.Size(shares[0].param.shape)
        self.number = number
        """The same on all ranks, which can so tell whether they hold pieces of one state."""
        self.place = place
        """This rank's index, and the number of ranks."""
        self.whole: State | None = None

    def become(self, state: State) -> None:
        self.whole, self.shares = state, []

    def clear(self) -> None:
        if self.whole is None:
            self.become({})
        self._dict().clear()

    def _dict(self) -> State:
        return refuse_access() if self.whole is None else self.whole

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_") or not hasattr(dict, name):
            raise AttributeError(name)
        return getattr(self._dict(), name)

    def __getitem__(self, key: str) -> object:
        return self._dict()[key]

    def __setitem__(self, key: str, value: object) -> None:
        self._dict()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._dict())

    def __len__(self) -> int:
        return len(self._dict())

    def __eq__(self, other: object) -> bool:
        return self is other or self._dict() == other

    def __reduce__(self) -> tuple[type, tuple[State]]:
        return dict, (self._dict(),)

    def __repr__(self) -> str:
        spread = "<spread over the ranks until consolidate_state_dict()>"
        return spread if self.whole is None else repr(self.whole)


def whole(entry: SpreadState | State | None) -> State | None:
    """An entry of `optimizer.state` as it would be without sharding, or None if it is spread."""
    return entry.whole if isinstance(entry, SpreadState) else {} if entry is None else entry


class Original:
    """A whole entry that has been spread. The script may still hold it, and write to it in vain."""

    def __init__(self, state: State) -> None:
        self._state: State | None = state
        self._items = self._identities()
        tensors = [t for t in state.values() if isinstance(t, Tensor) and not t.is_inference()]
        self._versions = [(weakref.ref(tensor), compat.version(tensor)) for tensor in tensors]

    def _identities(self) -> list[tuple[str, int]]:
        return [(key, id(value)) for key, value in (self._state or {}).items()]

    def _references(self) -> int:
        return sys.getrefcount(self._state)

    def was_written(self) -> bool:
        if self._state is not None and self._identities() != self._items:
            return True
        return any(
            (t := held()) is not None and compat.version(t) != at for held, at in self._versions
        )

    def is_held(self) -> bool:
        """Lets go of the dict once nothing else has it, since it cannot be referred to weakly."""
        if self._references() <= _UNHELD:
            self._state = None
        return self._state is not None or any(held() is not None for held, _ in self._versions)


_UNHELD = Original({})._references()
