"""The hooks on parameters. A model may have thousands, so most of them run no Python code."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import setitem
from typing import Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook


class Owner(Protocol):
    def begin_pass(self) -> None: ...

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


class _Arrivals(dict[int, Tensor]):
    """The parameters that have got a gradient, by index and in order."""

    owner: weakref.ref[Owner]


class _Expectant(_Arrivals):
    """Tells the owner of the first arrival, and turns into the class that is a plain dict."""

    def __setitem__(self, index: int, param: Tensor) -> None:
        self.__class__ = _Arrivals  # type: ignore[assignment]
        if (owner := self.owner()) is not None:
            owner.begin_pass()
        self.update({index: param})


class Hooks:
    def __init__(self, owner: Owner) -> None:
        # The garbage collector cannot see through a post-accumulate hook, so those are weak.
        self._arrivals: _Arrivals = _Expectant()
        self._owner = self._arrivals.owner = weakref.ref(owner)
        self._handles: list[RemovableHandle] = []

    def expect_pass(self) -> None:
        """Have the next gradient call `begin_pass`."""
        self._arrivals.__class__ = _Expectant

    def take_arrivals(self) -> dict[int, bool]:
        indices = list(self._arrivals)
        for index in indices:  # another device's thread may be adding to it
            del self._arrivals[index]
        return dict.fromkeys(indices, False)

    def attach(self, params: Sequence[Tensor], early: set[int], guard_all: bool) -> None:
        """Replace all hooks. The owner hears of each gradient only for the indices in `early`."""
        owner = self._owner()
        assert owner is not None
        for handle in self._handles:
            handle.remove()
        self._handles = []
        for index, param in enumerate(params):
            hook = (
                self._telling(index) if index in early else partial(setitem, self._arrivals, index)
            )
            with _trainable(param):
                self._handles.append(param.register_post_accumulate_grad_hook(hook))
                # One of these also ties the owner to the model, so that it does not end at a
                # different time on each rank.
                if index in early or guard_all or index == 0:
                    guard = unserializable_hook(partial(owner.before_accumulating, param, index))
                    self._handles.append(param.register_hook(guard))

    def _telling(self, index: int) -> Callable[[Tensor], None]:
        arrivals, reference = self._arrivals, self._owner

        def hook(param: Tensor) -> None:
            arrivals[index] = param
            if (owner := reference()) is not None:
                owner.accumulated(index, param)

        return hook
