"""State that may differ between ranks, such as a reader's position or a random generator.

Commits and checkpoints keep it as a list by rank, in which all that is equal is one object.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hvdp.adapter.batches import Batches
from hvdp.adapter.diloco import OuterLoop
from hvdp.adapter.fingerprint import fingerprint
from hvdp.core import calls, runtime
from hvdp.elastic.handlers import StateHandler

RANKS, OBJECTS, RANDOM = "_ranks", "_objects", "_random"
"""The keys in a file for these lists, for the names of the objects, and for the generators."""


def are_equal(states: Sequence[object]) -> bool:
    distinct = {id(state): state for state in states}.values()
    return len(distinct) < 2 or len(set(map(fingerprint, distinct))) == 1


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
    value: Any,
    name: str,
    states: Sequence[Any],
    fresh: Callable[[Any], Any],
    load: Callable[[Any], object] | None = None,
) -> Callable[[], object]:
    """The call that gives `value` this rank's state. It raises at once if there is none."""
    if hasattr(value, "load_state_dicts"):
        known = [state for state in states if state is not None]
        if not len(known) == len(states) == runtime.size():
            return lambda: value.load_state_dicts(list(map(fresh, known)))
    if len(states) == runtime.size() or are_equal(states):
        mine = states[runtime.rank() % len(states)]
        return lambda: (load or value.load_state_dict)(fresh(mine))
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


class _Copy(NamedTuple):
    """What one rank holds of a commit."""

    shared: list[Any]
    """The states by rank, as the ranks last sent them. One that was not sent is None."""
    rank: int
    own: list[Any]
    """This rank's state, if the others lack it."""


class RankHandler(StateHandler):
    """For anything with a state dict that hvdp does not know to be the same on all ranks.

    Every rank keeps all ranks' states, since any may die. DiLoCo's are too large for its link, so
    they travel only in `share` and `sync`, and a rank that dies takes its own with it.

    It never reads back a state that it has loaded, because some data loaders then count their
    batches twice.
    """

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(value)
        self._name, self._copy = name, _Copy([], 0, [])
        self._next: _Copy | None = None
        """What `gather` or `sync` has found, until `save` takes it."""
        self._aborted: _Copy | None = None
        """The same, if a death came in between. Other ranks may have finished that commit."""
        self.is_behind = False
        """During a sync, whether this rank lacks rank 0's commit."""
        self.save()

    @staticmethod
    def kept(state: Any) -> Any:
        """A copy that any rank can hold."""
        return copy.deepcopy(state)

    @staticmethod
    def fresh(state: Any) -> Any:
        """A copy of such a one for this rank's object, which may keep it."""
        return copy.deepcopy(state)

    @property
    def states(self) -> list[Any]:
        shared, rank, own = self._copy
        return [*shared[:rank], *own, *shared[rank + len(own) :]]

    @property
    def saved(self) -> Any:
        return (self._copy.own or self._copy.shared)[0]

    @property
    def _target(self) -> Any:
        return Generator.of(self.value) or self.value

    @property
    def _drifts(self) -> bool:
        return isinstance(getattr(self.value, "_diloco", self.value), OuterLoop)

    def fingerprint(self) -> int:
        return fingerprint(self._target.state_dict())

    def gather(self) -> None:
        if isinstance(self.value, Batches):
            self.value.refuse_reading_ahead()
        mine, rank, size = self.kept(self._target.state_dict()), runtime.rank(), runtime.size()
        if self._drifts and size > 1:
            self._next = _Copy([None] * size, rank, [mine])
            calls.barrier()  # so when any rank has finished this commit, all have their part
        else:
            now = collect(mine, outline(mine))
            self._next = _Copy(_merged(self._copy.shared, now, size), rank, [])

    def share(self) -> bool:
        """Send what the last commit has left on each rank, and say if there was any. All call."""
        if not (self._drifts and any(state is None for state in self._copy.shared)):
            return False
        self._copy = self._copy._replace(
            shared=[*collect(self.saved, outline(self.saved)).values()]
        )
        return True

    def save(self) -> None:
        self._copy = self._next or self._copy._replace(own=[self.kept(self._target.state_dict())])
        self._next = self._aborted = None

    def restore(self) -> None:
        self._next, self._aborted = None, self._next or self._aborted
        if self._copy.own:
            self._target.load_state_dict(self.fresh(self.saved))
        else:
            loading(self._target, self._name, self.states, self.fresh)()

    def take(self, states: list[Any]) -> None:
        self._copy = _Copy(states, 0, [])

    def sync(self) -> None:
        if not (states := calls.broadcast_object(self._copy.shared, 0, "elastic.states")):
            if self._copy.own and fingerprint(self.saved) != self.fingerprint():
                self.restore()  # it holds this rank's own weights, and the model was just synced
            return self.gather()
        mine = self._aborted if self.is_behind and self._drifts else self._copy
        is_placed = mine and len(mine.shared) == len(states)
        offered = {mine.rank: mine.own[0]} if mine and mine.own and is_placed else {}
        newer = {
            at: state for each in calls.allgather_object(offered) for at, state in each.items()
        }
        if self._drifts:
            states = [newer.get(at, state) for at, state in enumerate(states)]
        elif newer:
            states = _merged(states, newer, len(states))
        loading(self._target, self._name, states, self.fresh)()
        if self._drifts or (
            len(states) != runtime.size() and hasattr(self._target, "load_state_dicts")
        ):
            return self.gather()
        states = states if len(states) == runtime.size() else states[:1] * runtime.size()
        self._next = _Copy(states, runtime.rank(), [])

    def set_value(self, value: Any) -> None:
        self._next = None
        super().set_value(value)


def _merged(earlier: list[Any], now: Mapping[int, Any], size: int) -> list[Any]:
    """A rank that is absent keeps its earlier state, unless all ranks move in step."""
    if len(now) < size and are_equal(earlier) and are_equal([*now.values()]):
        return [now[min(now)]] * size
    known = {**dict(enumerate(earlier if len(earlier) == size else ())), **now}
    return [known[rank] for rank in sorted(known)]
