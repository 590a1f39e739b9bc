"""The hooks on parameters. A model may have thousands, so most of them run no Python code."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter, setitem
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

_identity = attrgetter("_cdata")
_SWAP_WATCH = "_hooks_need_attaching"


class Owner(Protocol):
    def begin_pass(self, first: int) -> None: ...

    def accumulated(self, index: int) -> None: ...

    def before_accumulating(self, index: int) -> None: ...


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
    """The parameters that have got a gradient, by index and in order.

    A hook stores into it straight from C. Between passes it has the class of `_expectant()`.
    """

    owner: weakref.ref[Owner]


def _first_arrival(arrivals: _Arrivals, index: int, param: Tensor) -> None:
    # Another device's thread must find the class unchanged until the pass has been set up.
    arrivals.update({index: param})
    if (owner := arrivals.owner()) is not None:
        owner.begin_pass(index)


def _tell(arrivals: _Arrivals, index: int, param: Tensor) -> None:
    if type(arrivals) is not _Arrivals:
        _first_arrival(arrivals, index, param)
    elif (owner := arrivals.owner()) is not None:
        arrivals[index] = param
        owner.accumulated(index)


def _guard(owner: Owner, index: int, _: Tensor) -> None:
    owner.before_accumulating(index)


@cache
def uncompiled(function: Callable[..., None]) -> Callable[..., None]:
    """Keeps `torch.compile` out of what autograd calls while a compiled function runs.

    It is applied on first use, since it loads the compiler, as making an optimizer does too.
    """
    return torch.compiler.disable(function)


@cache
def _expectant() -> type[_Arrivals]:
    return type("_Expectant", (_Arrivals,), {"__setitem__": uncompiled(_first_arrival)})


class _SwapWatch:
    """Lies among a parameter's attributes, which `swap_tensors` discards along with its hooks."""

    def __init__(self, hooks: Hooks, index: int) -> None:
        self._hooks, self._index = weakref.ref(hooks), index

    def __del__(self) -> None:
        if (hooks := self._hooks()) is not None:
            hooks.follow_swap(self._index)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()  # a pickle must open without hvdp


class Hooks:
    def __init__(self, owner: Owner) -> None:
        self.with_others: set[int] = set()
        """The parameters that have a post-accumulate hook besides ours."""
        # The garbage collector cannot see through a post-accumulate hook, so those are weak.
        self._arrivals = _expectant()()
        self._arrivals.owner = weakref.ref(owner)
        self._params: list[Tensor] = []
        self._identities: list[int] = []
        self._handles: list[list[RemovableHandle]] = []
        self._tables: list[dict[int, Callable[[Tensor], None]]] = []
        """Each parameter's post-accumulate hooks."""
        self._counts: list[int] = []
        self._early: set[int] = set()
        self._guard_all = False

    def expect_pass(self) -> None:
        """Have the next gradient call `begin_pass`."""
        self._arrivals.__class__ = _expectant()

    def pass_begun(self) -> None:
        self._arrivals.__class__ = _Arrivals

    def take_arrivals(self) -> dict[int, bool]:
        indices = list(self._arrivals)
        for index in indices:  # another device's thread may be adding to it
            self._arrivals.pop(index, None)
        return dict.fromkeys(indices, False)

    def attach(self, params: Sequence[Tensor], early: set[int], guard_all: bool) -> None:
        """Replace all hooks. The owner hears of each gradient only for the indices in `early`."""
        self.follow_swaps()
        for handles in self._handles:
            for handle in handles:
                handle.remove()
        self._params, self._early, self._guard_all = list(params), early, guard_all
        self._identities = list(map(_identity, params))
        self._handles, self._tables = [[] for _ in params], [{} for _ in params]
        self._counts, self.with_others = [0] * len(params), set()
        for index in range(len(params)):
            self._attach(index)

    def _attach(self, index: int) -> None:
        param, handles, owner = self._params[index], self._handles[index], self._arrivals.owner()
        while handles:
            handles.pop().remove()
        others = list(param._post_accumulate_grad_hooks or ())
        self.with_others.discard(index)
        self.with_others.update([index] if others else ())
        tell = uncompiled(_tell) if others or index in self._early else setitem
        with _trainable(param):
            hook = partial(tell, self._arrivals, index)
            handles.append(param.register_post_accumulate_grad_hook(hook))
            # One of these also ties the owner to the model, so that it does not end at a
            # different time on each rank.
            if index in self._early or self._guard_all or index == 0:
                guard = unserializable_hook(partial(uncompiled(_guard), owner, index))
                handles.append(param.register_hook(guard))
        table = self._tables[index] = param._post_accumulate_grad_hooks
        for key in others:  # hooks run in the order of insertion, and ours must be first
            table[key] = table.pop(key)
        self._counts[index] = len(table)
        if torch.__future__.get_swap_module_params_on_conversion():
            vars(param)[_SWAP_WATCH] = _SwapWatch(self, index)

    def follow_others(self) -> None:
        """Catch up with hooks that the user has added or removed."""
        counts = list(map(len, self._tables))
        if counts != self._counts:
            for index, count in enumerate(counts):
                if count != self._counts[index]:
                    self._attach(index)

    def run_others(self, index: int) -> None:
        for hook in list(self._tables[index].values())[1:]:
            hook(self._params[index])

    def follow_swaps(self) -> bool:
        """Hook the parameters again that `swap_tensors` has given new contents, if any."""
        if list(map(_identity, self._params)) == self._identities:
            return False
        for index in range(len(self._params)):
            self.follow_swap(index)
        return True

    def follow_swap(self, index: int) -> None:
        if index < len(self._params) and _identity(self._params[index]) != self._identities[index]:
            param = self._params[index]
            self._identities[index] = _identity(param)
            # The old tables stay on the Python object, but autograd no longer reads them.
            param._post_accumulate_grad_hooks, param._backward_hooks = OrderedDict(), OrderedDict()
            self._attach(index)
