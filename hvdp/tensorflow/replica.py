"""Reads TensorFlow's variables for the check of the replicas, even while a graph is running."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from hvdp.adapter import Array, runtime
from hvdp.adapter.stores import StoreReplica
from hvdp.gradients import digest
from hvdp.gradients.functional import FunctionalStore
from hvdp.keras.replica import VariableReplica, count_step, declared_local
from hvdp.tensorflow import bridge, compat
from hvdp.tensorflow.variables import is_variable, native


def values_of(variables: Iterable[Any]) -> list[tf.Tensor]:
    """Without any cast for mixed precision, and unseen by tapes."""
    read = tf.raw_ops.ReadVariableOp
    return [read(resource=each.handle, dtype=each.dtype) for each in map(native, variables)]


class _Watch:
    """Finds what the last step has left in one variable, although a tape never sees an update.

    TensorFlow has no version counter, so this counts the calls that write to the variable. In a
    `tf.function` a step makes none. A call beyond those that every step makes, as in loading a
    checkpoint, is no part of the step, so the digest is taken just before it.
    """

    def __init__(self, variable: tf.Variable, clock: list[int]) -> None:
        self._read = partial(tf.raw_ops.ReadVariableOp, dtype=variable.dtype)
        self._handle, self._clock, self._step, self._writes = variable.handle, clock, 0, 0
        self._usual: int | None = None
        self._digest: int | None = None
        self.was_written = False
        if "_hvdp_watches" not in vars(variable):
            watches = vars(variable)["_hvdp_watches"] = weakref.WeakSet[_Watch]()
            for name in compat.WRITERS:
                vars(variable)[name] = _watched(weakref.ref(variable), name, watches)
        vars(variable)["_hvdp_watches"].add(self)
        self._end = weakref.ref(variable, partial(_Watch._outlive, weakref.ref(self)))

    @staticmethod
    def _outlive(reference: Callable[[], _Watch | None], _: object) -> None:
        if (watch := reference()) is not None:
            watch.left_by_last_step()
            watch._handle = None

    def _follow_clock(self) -> None:
        if (now := self._clock[0]) != self._step:
            if now > 2:  # the broadcast after the first step is not usual
                writes = self._writes if now == self._step + 1 else 0
                self._usual = writes if self._usual is None else min(writes, self._usual)
            self._step, self._writes, self._digest = now, 0, None

    def before_write(self) -> None:
        self.left_by_last_step()
        self._writes, self.was_written = self._writes + 1, True

    def left_by_last_step(self) -> int | None:
        self._follow_clock()
        is_due = self._step and self._writes == (self._usual or 0) and self._digest is None
        if is_due and self._handle is not None and runtime.current():
            with compat.eager_mode():
                self._digest = digest.of_array(bridge.to_array(self._read(resource=self._handle)))
        return self._digest


def _watched(variable: Callable[[], Any], name: str, watches: Iterable[_Watch]) -> Any:
    def write(*args: Any, **kwargs: Any) -> Any:
        for watch in list(watches):
            watch.before_write()
        return getattr(type(variable()), name)(variable(), *args, **kwargs)

    return bridge.unconverted(write)


class TensorFlowReplica(VariableReplica):
    glance: list[int] | None = None
    """The summary, if a graph has read the variables for it."""

    def __init__(self, store: FunctionalStore, given: Sequence[Any]) -> None:
        super().__init__(store, given)
        self._clock = [0]
        self._watches = {name: _Watch(native(v), self._clock) for name, v in self._own.items()}

    def stepped(self) -> None:
        super().stepped()
        self._clock[0] += 1

    def left_by_last_step(self) -> dict[str, int]:
        """One gradient of variables that nothing updates is no training."""
        found = (
            (name, watch.left_by_last_step())
            for name, watch in self._watches.items()
            if self._shares(self._keys_by_name[name]) and (watch.was_written or self._steps > 1)
        )
        return self._last or {name: value for name, value in found if value is not None}

    def summary(self) -> object:
        return self.glance or super().summary()

    def can_read(self, variable: Any) -> bool:
        """Not if it is of another backend of Keras, or of a v1 graph."""
        return is_variable(variable) and hasattr(getattr(native(variable), "handle", 0), "numpy")

    def read(self, variable: Any) -> Array:
        with compat.eager_mode():
            return bridge.to_array(*values_of([variable]))

    def read_in_graph(self) -> list[Any]:
        """What a pass in this graph may compare. It captures no model that the graph leaves out."""
        used = {id(handle) for graph in bridge.graphs() for handle in graph.external_captures}
        others = [*self.others(related=True).values(), *self.others(related=False).values()]
        return [*self.always_read(), *(each for each in others if id(native(each).handle) in used)]


class SessionReplica(StoreReplica):
    """Only a session can read the variables of a v1 graph, so the graph makes digests in each step.

    A wrapped optimizer makes them after its update. Otherwise a pass makes them as it begins.
    """

    def __init__(self, store: FunctionalStore) -> None:
        super().__init__(store)
        local = {*store.options.local, *declared_local}
        self._names = {
            at: store.specs[at].name for at, k in enumerate(store.keys) if k not in local
        }
        self._is_fresh = False

    def needs_digests(self) -> bool:
        """A broadcast may have followed the first update."""
        return not self._is_fresh or self._store.reducer.steps < 2

    def fingerprints(self, variables: Sequence[tf.Variable]) -> tf.Tensor:
        rows = [tf.reshape(variables[at].read_value(), [1, -1]) for at in self._names]
        prints = [tf.bitcast(tf.fingerprint(row), tf.int64) for row in rows]
        return tf.concat([tf.zeros([0], tf.int64), *prints], 0)

    def take(self, fingerprints: Array) -> int:
        if len(fingerprints):
            unsigned = fingerprints.view("u8").tolist()
            self._last = dict(zip(self._names.values(), unsigned, strict=True))
            self._is_fresh = True
        return 0

    def stepped(self) -> None:
        super().stepped()
        self._is_fresh = False
        count_step(self._store)

    def digests(self) -> dict[str, int]:
        return self._last

    def summary(self) -> object:
        return list(self._last.values())
