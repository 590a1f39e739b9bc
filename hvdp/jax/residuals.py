"""Gives each state of one transformation a codec's residuals of its own.

Residuals differ between ranks, and a checkpoint must fit `optimizer.init(params)`, so a state can
hold neither them nor a number for them. It is recognised by checksums of itself and of its
weights. A state without arrays, such as plain SGD's, is told apart by its type.
"""

from __future__ import annotations

import itertools
import uuid
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvdp.adapter import Array
from hvdp.compression.codec import Codec
from hvdp.compression.feedback import CodecHook, Users
from hvdp.errors import MismatchError
from hvdp.gradients.functional import FunctionalStore
from hvdp.jax.bridge import Callback, is_inexact, is_traced
from hvdp.jax.compat import PyTree
from hvdp.jax.gradients import reduce_for_state
from hvdp.jax.leaves import checksum

_SUMMED = 1 << 12  # values of each leaf
_REMEMBERED_STEPS = 10_000
_IDLE_STEPS = 1_000
_OWN_OPTIMIZER = "Give each network a DistributedOptimizer of its own."


class _Marks(NamedTuple):
    """The checksums of an optimizer state and of its weights. Each is 0 if there are no arrays."""

    state: int = 0
    weights: int = 0


class _StateHook(CodecHook):
    """Saves which state its residuals belong to, since a checkpoint may hold several."""

    expected = _Marks()
    """The marks that the last step ended with, and that the next one should begin with."""
    _undo: Callable[[], None] | None = None

    def commit(self) -> None:
        self._undo = self.residuals.undo_for_commit()
        super().commit()

    def next_update(self, last_was_dropped: bool) -> None:
        """Only the next update shows whether the script has used the result of the last."""
        undo, self._undo = self._undo, None
        if undo is not None and last_was_dropped:
            undo()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._undo = None
        super().load_state_dict(state)

    def expect(self, marks: _Marks) -> None:
        self.expected = marks

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "marks": list(self.expected)}


def _has_arrays(tree: PyTree) -> bool:
    return any(is_inexact(leaf) and leaf.ndim for leaf in jax.tree.leaves(tree))


def _marks(state: PyTree, params: PyTree) -> jax.Array:
    none = jnp.uint32(0)
    weights = none if params is None else checksum(params, _SUMMED)
    return jnp.stack([checksum(state, _SUMMED) if _has_arrays(state) else none, weights])


def _likeness(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(0 != a == b for a, b in zip(one, other, strict=False))


def _is_record(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


@cache
def _labelled_type(base: type, label: int) -> type:
    """JAX, Flax and Orbax see the same named tuple, but `jit` traces each such type anew."""

    def reduce(record: tuple[PyTree, ...]) -> tuple[object, ...]:
        return _labelled_record, (base, label, tuple(record))

    members = {"__slots__": (), "__reduce__": reduce, "_hvdp_label": label}
    return type(base.__name__, (base,), members)


def _labelled_record(base: type, label: int, fields: Sequence[PyTree]) -> PyTree:
    return (_labelled_type(base, label) if label else base)(*fields)


def _relabelled(state: PyTree, label: int) -> tuple[PyTree, int]:
    """`state` with `label` on its first named tuple, and the label that it had. 0 is none."""
    nodes, structure = jax.tree.flatten(state, _is_record)
    for at, node in enumerate(nodes):
        if _is_record(node):
            old = getattr(node, "_hvdp_label", 0)
            base = type(node).__bases__[0] if old else type(node)
            nodes[at] = _labelled_record(base, label, node)
            return structure.unflatten(nodes), old
    return state, 0


@dataclass(eq=False)
class _Track:
    """Follows one optimizer state from step to step, and holds the hook with its residuals."""

    number: int
    hook: _StateHook
    place: tuple[FunctionalStore, int]
    """The store, and the index under `vmap`."""
    label: int = 0
    used: int = 0
    given: deque[_Marks] = field(default_factory=partial(deque, maxlen=_REMEMBERED_STEPS))
    """The marks that its steps began with, by which a return to an earlier step is recognised."""
    abandoned: _Marks | None = None
    """The marks that were expected when `_guess` gave this track to a state with other ones.

    If they turn up after all, the guess was wrong, and two networks have shared the residuals.
    """

    def has_produced(self, part: int, marks: _Marks) -> bool:
        """Whether its last step changed the state (part 0) or the weights (1) to these `marks`."""
        return self.given[-1][part] != self.hook.expected[part] == marks[part]

    def restart(self) -> None:
        if self.hook.residuals.size:  # if not, the script has just loaded residuals
            self.hook.load_state_dict({})


class Residuals:
    """Belongs to one optimizer that has a codec. Each rank decides alone, and all decide alike."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._tracks: list[_Track] = []
        self._numbers = itertools.count()
        self._steps = 0
        self._labelling = False
        self._unused: Counter[tuple[int, _Marks]] = Counter()
        self._initial: set[int] = set()
        self._states: Counter[int] = Counter()
        """How many `init` has made, by label."""

    def init(self, state: PyTree, params: PyTree) -> PyTree:
        """Takes note of a new state. The first one stays exactly as it is, as do traced ones."""
        if not jax.tree.leaves(params):
            return state  # optax.tree_map_params only wants to see its structure
        label = 0
        if not is_traced(()):  # a traced reset must give the type of the state that it replaces
            if self._labelling and not _has_arrays(state):
                state, _ = _relabelled(state, uuid.uuid4().int)
                _, label = _relabelled(state, 0)
            self._labelling = True

        def note(values: Array) -> None:
            marks = _Marks(*values.tolist())
            self._unused[label, marks] += 1
            self._states[label] += 1
            self._initial |= {marks.state} - {0}

        Callback(note)(_marks(state, params))
        return state

    def reduce(
        self,
        store: FunctionalStore,
        gradients: Sequence[jax.Array],
        weights: Mapping[str, jax.Array],
        state: PyTree,
        params: PyTree,
        **settings: jax.typing.ArrayLike,
    ) -> tuple[list[jax.Array | None], jax.Array]:
        """The reduced gradients, and a number for `finish`."""
        choose = partial(self._choose, store, _relabelled(state, 0)[1])
        return reduce_for_state(
            store, gradients, weights, _marks(state, params), choose, **settings
        )

    def finish(self, number: jax.Array, old: PyTree, new: PyTree, params: PyTree) -> PyTree:
        """Takes note of the state and the weights after a step, and returns that state."""

        def note(number: Array, values: Array) -> None:
            track = next(each for each in self._tracks if each.number == number)
            track.hook.expect(_Marks(*values.tolist()))

        Callback(note)(number, _marks(new, params))
        return _relabelled(new, _relabelled(old, 0)[1])[0]

    def _choose(self, store: FunctionalStore, label: int, values: Sequence[int], index: int) -> int:
        marks = _Marks(*values)
        track = self._find((store, index), label, marks)
        if track.given and track.hook is not store.reducer.hook:
            store.reducer.refuse_join(
                f"join() cannot serve several states of one compressed optimizer. {_OWN_OPTIMIZER}"
            )
        is_repeated = bool(track.given) and track.given[-1] == marks != track.hook.expected
        track.hook.next_update(last_was_dropped=is_repeated)
        store.reducer.use_hook(track.hook)
        self._steps += 1
        track.label, track.used = label, self._steps
        track.given.append(marks)
        patience = _IDLE_STEPS + sum(len(each.given) > 1 for each in self._tracks)
        self._tracks = [each for each in self._tracks if self._steps - each.used < patience]
        return track.number

    def _find(self, place: tuple[FunctionalStore, int], label: int, marks: _Marks) -> _Track:
        """The track of the state that has these marks, trying the surest evidence first."""
        here = [track for track in self._tracks if track.place == place]
        kin = [track for track in here if track.label == label]
        if self._unused[label, marks]:
            self._unused -= Counter([(label, marks)])
            return self._start(here, place, marks)
        for track in kin:
            if track.hook.expected == marks:
                return track
        for track in kin:
            if track.has_produced(0, marks):
                return track  # the script has changed the weights
        if not kin or marks.state in self._initial:
            return self._start(here, place, marks)
        for track in kin:
            if track.has_produced(1, marks):
                return track  # the script has changed the state
        if any(track.abandoned == marks for track in kin):
            raise MismatchError(
                "One compressed optimizer is updating several networks whose states it could not "
                "tell apart, so it has mixed their error feedback. Call optimizer.init() once for "
                f"each network, even if its state is then restored. Or: {_OWN_OPTIMIZER}"
            )
        return self._guess(kin, place, marks)

    def _guess(
        self, kin: list[_Track], place: tuple[FunctionalStore, int], marks: _Marks
    ) -> _Track:
        """For a state that was restored, or whose last step was not applied as it was given."""
        track = next((each for each in kin if each.given[-1] == marks), None)
        if track is None:
            for each in kin:
                if marks in each.given:
                    each.restart()  # what it owes comes from steps that were taken back
                    return each
            label = kin[0].label
            known = sum(each.label == label for each in self._tracks)
            if known < self._states[label] or not all(each.hook.residuals.size for each in kin):
                return self._start(kin, place, marks)
            track = min(kin, key=lambda each: each.used)
        track.abandoned = track.hook.expected
        return track

    def _start(
        self, known: list[_Track], place: tuple[FunctionalStore, int], marks: _Marks
    ) -> _Track:
        """The track for a new state.

        It reuses one whose weights the state carries on with, or one whose residuals the script
        has just loaded. Otherwise a new hook takes the saved residuals with the likeliest marks.
        """
        reset = [track for track in known if track.has_produced(1, marks)]
        loaded = [track for track in known if not track.hook.residuals.size]
        for track in reset or loaded:
            track.restart()
            return track
        pending = Users.of(self._codec).pending
        pending.sort(key=lambda saved: -_likeness(saved.get("marks", ()), marks))
        self._tracks.append(_Track(next(self._numbers), _StateHook(self._codec), place))
        return self._tracks[-1]
