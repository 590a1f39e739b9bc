"""The hooks on parameters. A model may have thousands, so most of them run no Python code."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import setitem
from typing import Any, Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from hvdp.torch.backward import current_task


class Owner(Protocol):
    def enter_task(self) -> dict[int, bool]:
        """A backward pass has reached a parameter. Returns where to note which ones it reaches."""

    def accumulated(self, index: int, param: Tensor) -> None: ...

    def before_accumulating(self, param: Tensor, index: int, _: Tensor) -> None: ...


@contextmanager
def _trainable(param: Tensor) -> Iterator[None]:
    """A frozen parameter takes no hooks, but keeps those it has for when it is unfrozen."""
    was = param.requires_grad
    param.requires_grad = True
    try:
        yield
    finally:
        param.requires_grad = was


class _Tasks(dict[int, dict[int, bool]]):
    """Calls the owner when a backward pass is first looked up."""

    def __init__(self, owner: weakref.ref[Owner]) -> None:
        self._owner = owner

    def __missing__(self, task: int) -> dict[int, bool]:
        owner = self._owner()
        reached = {} if owner is None else owner.enter_task()
        self.clear()
        self[task] = reached
        return reached


class Hooks:
    def __init__(self, owner: Owner) -> None:
        # The garbage collector cannot see through a post-accumulate hook, so those are weak.
        self._owner = weakref.ref(owner)
        self._tasks = _Tasks(self._owner)
        self._handles: list[RemovableHandle] = []

    def attach(self, params: Sequence[Tensor], early: set[int], guard_all: bool) -> None:
        """Replace all hooks. The owner hears of each gradient only for the indices in `early`."""
        owner = self._owner()
        assert owner is not None
        for handle in self._handles:
            handle.remove()
        self._handles = []
        for index, param in enumerate(params):
            hook = self._telling(index) if index in early else self._noting(index)
            with _trainable(param):
                self._handles.append(param.register_post_accumulate_grad_hook(hook))
                # One of these also ties the owner to the model, so that it does not end at a
                # different time on each rank.
                if index in early or guard_all or index == 0:
                    guard = unserializable_hook(partial(owner.before_accumulating, param, index))
                    self._handles.append(param.register_hook(guard))

    def _noting(self, index: int) -> Callable[[Tensor], Any]:
        """`tasks[current_task()][index] = False`, made of built-ins, which halves its cost."""
        reached = map(self._tasks.__getitem__, iter(current_task, None))
        return partial(next, map(setitem, reached, repeat(index), repeat(False)))

    def _telling(self, index: int) -> Callable[[Tensor], None]:
        tasks, reference = self._tasks, self._owner

        def hook(param: Tensor) -> None:
            tasks[current_task()][index] = False
            if (owner := reference()) is not None:
                owner.accumulated(index, param)

        return hook
