"""`batches`: each rank's part of one process's batches, from arrays or tf.data."""

from __future__ import annotations

import numbers
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hvdp.adapter.dealing import count_rows, deal, map_columns, take_rows
from hvdp.adapter.following import following
from hvdp.adapter.order import OrderCheck, is_tf_data, outline
from hvdp.core import runtime
from hvdp.gradients.arguments import require_positive
from hvdp.gradients.registry import registry


class Batches:
    """Each loop over it is an epoch, whose order depends only on the seed and on `epoch`."""

    def __init__(self, data: Any, batch_size: int, shuffle: bool, seed: int) -> None:
        self.batch_size, self.epoch = batch_size, 0
        self._data, self._length, self._seed = data, count_rows(data), seed if shuffle else None
        self.is_never_empty = False
        """Under DiLoCo a rank steps on its own mean, so one with no sample borrows the first."""
        self._done, self._is_saved = 0, False
        self._ranks: object = None
        """Who began the last loop, unless a position has been loaded since."""
        self._taken = 0
        self._marks: list[tuple[int, Counter[object]]] = []
        """The batches taken and the optimizers' steps, as their first and last loop began."""
        self._order: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return len(range(0, self._length, self.batch_size))

    def __getitem__(self, number: int) -> Any:
        """This rank's part of that batch of the present epoch. It may have no rows."""
        if self._order[0] != self.epoch:
            shuffled = self._seed is not None and np.random.default_rng([self._seed, self.epoch])
            order = shuffled.permutation(self._length) if shuffled else np.arange(self._length)
            self._order = self.epoch, order
        start = range(len(self))[number] * self.batch_size
        rows = self._order[1][start : start + self.batch_size]
        mine = rows[deal(len(rows), [1] * runtime.size())[runtime.rank()]]
        return take_rows(self._data, rows[:1] if self.is_never_empty and not len(mine) else mine)

    def __iter__(self) -> Iterator[Any]:
        # A loop that was left early ends its epoch, unless the ranks regrouped at a commit.
        is_first = self._ranks is not registry()
        if self._done and not (is_first and self._is_saved):
            self.epoch, self._done = self.epoch + 1, 0
        if is_first and self._seed is not None:  # a new rank would begin at epoch 0
            OrderCheck("batches").require_same((self.epoch, self._done))
        self._ranks, mark = registry(), (self._taken, registry().steps_taken.copy())
        self._marks = [mark if is_first else self._marks[0], mark]
        for number in range(self._done, len(self)):
            self._done, self._taken, self._is_saved = number + 1, self._taken + 1, False
            yield self[number]
        self.epoch, self._done = self.epoch + 1, 0

    def refuse_reading_ahead(self) -> None:
        """At a commit, each step so far must have had the same whole number of batches."""
        if not (self._done and self._ranks is registry()):
            return
        pairs = [
            (self._taken - taken, steps)
            for taken, before in self._marks
            for steps in (registry().steps_taken - before).values()
        ]
        if pairs and all(taken > steps and taken % steps for taken, steps in pairs):
            raise ValueError(
                f"The loop has taken {pairs[-1][0]} batches for {pairs[-1][1]} steps, so a job "
                "that resumed from this commit would lose those that were read ahead. Take each "
                "just before its pass. To prefetch or skip some, leave hvd.batches out of the "
                "state, count the position yourself, and read data[number] with data.epoch set."
            )

    def state_dict(self) -> dict[str, int]:
        self._is_saved = True
        return {"epoch": self.epoch, "samples": self._done * self.batch_size}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next loop goes on from there, on any number of ranks."""
        if state["samples"] % self.batch_size:
            raise ValueError("This position is that of another batch_size. Keep it the same.")
        self.epoch, self._done = state["epoch"], state["samples"] // self.batch_size
        self._ranks, self._is_saved = None, True

    def load_state_dicts(self, states: Sequence[Mapping[str, int]]) -> None:
        self.load_state_dict(states[0])


def batches(data: Any, batch_size: int, *, shuffle: bool = False, seed: int = 0) -> Any:
    """This rank's part of each batch of `data`, where `batch_size` is that of all ranks together.

    `data` is an array, a tuple or dict of arrays, or a `tf.data.Dataset` of single samples, for
    which the result is one too. All ranks have the whole of it. They get equally many batches,
    which hold every sample once, and so may differ in length or be empty.
    """
    batch_size = require_positive("batch_size", batch_size)
    if isinstance(data, list) or not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise ValueError(
            "batches() takes an array, a tuple or dict of arrays or a tf.data.Dataset, and a seed "
            f"of 0 or more, but got a {type(data).__name__} and seed={seed!r}."
        )
    if not is_tf_data(data):
        data = map_columns(lambda each: each if hasattr(each, "shape") else np.asarray(each), data)
        dealt: Any = Batches(data, batch_size, shuffle, seed)
        OrderCheck("batches").require_same((outline(data), batch_size, bool(shuffle) and seed))
        return dealt
    if shuffle and (length := int(data.cardinality())) < 0:
        raise ValueError(
            "batches(shuffle=True) needs a tf.data.Dataset of known length. Shuffle this one "
            "yourself, with dataset.shuffle(buffer_size, seed=...)."
        )
    data = data.shuffle(max(length, 1), seed) if shuffle else data
    OrderCheck("batches").require_same((outline(data), batch_size))
    return following(
        data, lambda: (runtime.rank(), runtime.size()), partial(_dealt, data.batch(batch_size))
    )


def _dealt(whole: Any, place: tuple[int, int]) -> Any:
    """The rows of each batch of a `tf.data.Dataset` for that rank among so many."""
    tf, mine = sys.modules["tensorflow"], slice(place[0], None, place[1])

    def part(*batch: Any) -> Any:
        return tf.nest.map_structure(lambda each: each[mine], batch if batch[1:] else batch[0])

    dealt = whole.map(part)
    dealt.is_dealt = True  # Keras's evaluate looks for this
    return dealt
