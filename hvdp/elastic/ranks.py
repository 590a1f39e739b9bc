"""State that may differ between ranks, such as a reader's position or a random generator.

Commits and checkpoints keep it as a list by rank, in which all that is equal is one object.
"""

from __future__ import annotations

import copy
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from hvdp.core import calls, runtime
from hvdp.elastic.handlers import StateHandler
from hvdp.gradients.digest import Digest

RANKS, OBJECTS, RANDOM = "_ranks", "_objects", "_random"
"""The keys in a file for these lists, for the names of the objects, and for the generators."""
stand_ins: dict[type, Callable[[Any], object]] = {}
"""What to compare in place of a framework's tensor, whose pickle holds its address."""


class _Fingerprinter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value is not repr:
            return repr, (value.__qualname__,)  # pickle could not name a local one
        for kind, stand_in in stand_ins.items():
            if isinstance(value, kind):
                return repr, (stand_in(value),)
        return NotImplemented


def fingerprint(value: object, has_cycle: bool = False) -> int:
    whole = Digest()
    pickler = _Fingerprinter(SimpleNamespace(write=whole.update), 4)
    pickler.fast = not has_cycle  # or the pickle would show which equal strings are one object
    try:
        pickler.dump(value)
    except (ValueError, RecursionError):
        if has_cycle:
            raise
        return fingerprint(value, True)
    return whole.intdigest()


def are_equal(states: Sequence[object]) -> bool:
    distinct = {id(state): state for state in states}.values()
    return len(distinct) < 2 or len(set(map(fingerprint, distinct))) == 1


def is_counter(value: object) -> bool:
    """Whether a plain value is small, and could be a position in the data."""
    if isinstance(value, tuple | list | dict) and len(value) < 9:
        return all(map(is_counter, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) or (isinstance(value, str) and len(value) < 256)


def outline(state: object) -> tuple[int, list[int]]:
    """The fingerprints of a state's keys, if it has any, and of its parts."""
    if isinstance(state, dict):
        return fingerprint(list(state)), list(map(fingerprint, state.values()))
    return 0, [fingerprint(state)]


def collect(
    mine: Any, outlined: tuple[int, list[int]], portable: Callable[[Any], Any] = copy.copy
) -> dict[int, Any]:
    """The states of the ranks that are not in `join()`. All call, and only differences travel."""
    comm = runtime.communicator()
    everyone = calls.gather(comm, "states", outlined)
    if all(each == outlined for each in everyone.values()):
        return dict.fromkeys(everyone, mine)
    is_split = isinstance(mine, dict) and all(keys == outlined[0] for keys, _ in everyone.values())
    if is_split:
        columns = zip(mine, *(parts for _, parts in everyone.values()), strict=True)
        sent = {key: mine[key] for key, *parts in columns if len(set(parts)) > 1}
    data = bytes(comm.transport.signer.dumps(portable(sent if is_split else mine)))
    states = {}
    for rank, each in calls.gather(comm, "states.own", data).items():
        states[rank] = theirs = comm.transport.signer.loads(each)
        if is_split:
            states[rank] = copy.copy(mine)  # a module's state dict has attributes
            states[rank].update(theirs)
    return states


def loading(
    value: Any, name: str, states: Sequence[Any], fresh: Callable[[Any], Any] = copy.deepcopy
) -> Callable[[], object]:
    """The call that gives `value` this rank's state. It raises at once if there is none."""
    if len(states) == runtime.size():
        return lambda: value.load_state_dict(fresh(states[runtime.rank()]))
    if hasattr(value, "load_state_dicts"):
        return lambda: value.load_state_dicts(list(map(fresh, states)))
    if are_equal(states):
        return lambda: value.load_state_dict(fresh(states[0]))
    raise ValueError(
        f"The state of {name!r} differs between the {len(states)} ranks that saved it, and there "
        f"are now {runtime.size()}. Go on with {len(states)} ranks, or give "
        f"{type(value).__name__} a method load_state_dicts(states), which gets all their states "
        "and takes this rank's part."
    )


class Generator:
    """Gives a random generator a state dict, from the functions that read, set and seed it."""

    kinds: ClassVar[dict[type, Callable[[Any], Generator]]] = {
        random.Random: lambda g: of_python(g),
        np.random.RandomState: lambda g: Generator(g.get_state, g.set_state, g.seed),
        np.random.Generator: lambda g: _bits(g.bit_generator),
    }

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], object], seed: Callable[[int], object]
    ) -> None:
        self.state_dict, self._write, self._seed = read, write, seed

    @classmethod
    def of(cls, value: object) -> Generator | None:
        return next(
            (new(value) for kind, new in cls.kinds.items() if isinstance(value, kind)), None
        )

    def load_state_dict(self, state: Any) -> None:
        older = Generator.of(state)  # a commit in format 1 holds the generator itself
        self._write(older.state_dict() if older else state)

    def load_state_dicts(self, states: Sequence[Any]) -> None:
        """Generators that were in step on all ranks stay so. A further rank's gets a new seed."""
        rank = runtime.rank()
        if rank < len(states) or (len(states) > 1 and are_equal(states)):
            self.load_state_dict(states[rank % len(states)])
        else:
            self._seed(fingerprint((states[0], rank)) % 2**32)


def of_python(generator: Any) -> Generator:
    """Its 625 numbers are copied and sent far faster as an array."""

    def read() -> object:
        version, words, normal = generator.getstate()
        return version, np.array(words, np.uint32), normal

    def write(state: Any) -> None:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))

    return Generator(read, write, generator.seed)


def _bits(bits: np.random.BitGenerator) -> Generator:
    def write(state: Any) -> None:
        bits.state = state

    return Generator(lambda: bits.state, write, lambda seed: write(type(bits)(seed).state))


class RankHandler(StateHandler):
    """For anything with a state dict that hvdp does not know to be the same on all ranks.

    Every rank keeps all ranks' states, since any may die. It never reads back a state that it has
    loaded, because some data loaders then count their batches twice.
    """

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(value)
        self._name = name
        self.states: list[Any] = []
        self._place: tuple[int, int] | None = None
        """This rank's number, and the number of ranks, when they last agreed on `states`."""
        self._next: tuple[list[Any], tuple[int, int]] | None = None
        """Those two as `gather` or `sync` has found them, until `save` takes them."""
        self._outline: object = None
        self._newer: list[Any] = []
        """This rank's state, if it has saved one since that the others do not have."""
        self.save()

    @property
    def saved(self) -> Any:
        return (self._newer or self.states)[0]

    def _target(self) -> Any:
        return Generator.of(self.value) or self.value

    def _kept(self, state: Any) -> Any:
        """A copy that any rank can hold."""
        return copy.deepcopy(state)

    def _fresh(self, state: Any) -> Any:
        """A copy of such a one for this rank's object, which may keep it."""
        return copy.deepcopy(state)

    def _merged(self, earlier: list[Any], now: Mapping[int, Any], size: int) -> list[Any]:
        """A rank that is absent keeps its earlier state, unless all ranks move in step."""
        if len(now) < size and are_equal(earlier) and are_equal([*now.values()]):
            return [now[min(now)]] * size
        known = {**dict(enumerate(earlier if len(earlier) == size else ())), **now}
        return [known[rank] for rank in sorted(known)]

    def _agree(self, states: list[Any]) -> None:
        self._next = states, (runtime.rank(), runtime.size())

    def gather(self) -> None:
        mine = self._kept(self._target().state_dict())
        self._outline = outlined = outline(mine)
        self._agree(self._merged(self.states, collect(mine, outlined), runtime.size()))

    def mark(self) -> None:
        """The next `save` keeps only what has changed from now on."""
        self._outline = None if self._newer else outline(self._target().state_dict())

    def save(self) -> None:
        if self._next:
            (self.states, self._place), self._next, self._newer = self._next, None, []
            return
        mine = self._target().state_dict()
        is_known = self._outline is not None and outline(mine) == self._outline
        self._newer = [] if is_known else [self._kept(mine)]

    def restore(self) -> None:
        self._next = None
        if self._newer:
            self._target().load_state_dict(self._fresh(self._newer[0]))
        else:
            loading(self._target(), self._name, self.states, self._fresh)()

    def take(self, states: list[Any]) -> None:
        self.states, self._newer, self._outline = states, [], None

    def sync(self) -> None:
        if not (states := calls.broadcast_object(self.states, 0, "elastic.states")):
            if self._newer and outline(self._newer[0]) != outline(self._target().state_dict()):
                self.restore()  # it holds this rank's own weights, and the model was just synced
            return self.gather()
        is_placed = self._place is not None and self._place[1] == len(states)
        mine = {self._place[0]: self._newer[0]} if self._place and is_placed and self._newer else {}
        if newer := {at: s for each in calls.allgather_object(mine) for at, s in each.items()}:
            states = self._merged(states, newer, len(states))
        loading(self._target(), self._name, states, self._fresh)()
        self._outline = None
        if len(states) == runtime.size():
            self._agree(states)
        elif hasattr(self._target(), "load_state_dicts"):
            self.gather()
        else:
            self._agree(states[:1] * runtime.size())

    def set_value(self, value: Any) -> None:
        self._next = None
        super().set_value(value)
