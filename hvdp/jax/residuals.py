"""Keeps a codec's residuals in step with the optimizer's state.

Residuals differ between ranks, and a checkpoint must fit `optimizer.init(params)`, so the state
cannot hold them. Checksums of the state and the weights show whether an update goes on from the
last one. Residuals serve one state, so states that take turns are an error.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from hvdp.adapter import Array
from hvdp.compression.codec import Codec
from hvdp.compression.feedback import CodecHook
from hvdp.errors import MismatchError
from hvdp.jax.bridge import Callback, is_inexact
from hvdp.jax.compat import PyTree
from hvdp.jax.leaves import checksum

_SUMMED = 1 << 12  # values of each leaf
_REMEMBERED_STEPS = 10_000

Marks = tuple[int, ...]
"""The checksums of an optimizer state and of its weights. Each is 0 if there are no arrays."""


def tell(listener: Callable[[Marks], None], state: PyTree, params: PyTree) -> None:
    """Call `listener` with the marks, when the step runs."""

    def call(marks: Array) -> None:
        listener(tuple(marks.tolist()))

    has_arrays = any(is_inexact(leaf) and leaf.ndim for leaf in jax.tree.leaves(state))
    trees = (state if has_arrays else None, params)
    marks = [jnp.uint32(0) if tree is None else checksum(tree, _SUMMED) for tree in trees]
    Callback(call)(jnp.stack(marks))


def refuse_several_states() -> NoReturn:
    raise MismatchError(
        "An optimizer with a codec is updating several states, or cannot tell whether it is, "
        "and would mix their error feedback. Give each network a DistributedOptimizer of its "
        "own, call its init() once, and pass params to update(). In place of vmap, update the "
        "stacked weights."
    )


class Inits:
    """The states that one optimizer's `init` has made."""

    def __init__(self) -> None:
        self.count, self.unused, self.states = 0, Counter[Marks](), set[int]()

    def note(self, marks: Marks) -> None:
        self.count += 1
        self.unused[marks] += 1
        self.states |= {marks[0]} - {0}


class StateHook(CodecHook):
    """The optimizer calls `before` and `after` around each update."""

    def __init__(self, codec: Codec, inits: Inits) -> None:
        super().__init__(codec)
        self._inits, self._strangers = inits, 0
        self._expected: Marks = (0, 0)
        self._given: deque[Marks] = deque(maxlen=_REMEMBERED_STEPS)
        self._abandoned: deque[Marks] = deque(maxlen=_REMEMBERED_STEPS)
        """What updates have led to, from which the next update did not go on."""
        self._undo: Callable[[], None] | None = None

    def before(self, marks: Marks) -> None:
        inits, undo, self._undo = self._inits, self._undo, None
        is_new, is_next = inits.unused[marks] > 0, any(marks) and marks == self._expected
        is_stranger, is_old = False, any(marks) and not is_new
        if is_next and is_old:
            pass
        elif is_old and marks in self._abandoned:
            refuse_several_states()
        elif is_old and self._given and marks == self._given[-1]:
            if undo is not None:  # the script has dropped the result of the last update
                undo()
        elif is_new or marks[0] in inits.states or (is_old and marks in self._given):
            inits.unused -= Counter([marks])
            if self.residuals.size:  # if not, the script has just loaded residuals
                self.load_state_dict({})
        else:
            is_stranger = inits.count > 1 and not 0 != marks[0] == self._expected[0]
        # A restored state is unknown once. One that stays unknown might be any of those made.
        self._strangers = is_stranger and self._strangers + 1
        if self._strangers > 1:
            refuse_several_states()
        if not is_next:
            self._abandoned.append(self._expected)
        self._given.append(marks)

    def after(self, marks: Marks) -> None:
        self._expected = marks

    def commit(self) -> None:
        self._undo = self.residuals.undo_for_commit()
        super().commit()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._undo = None
        super().load_state_dict(state)
