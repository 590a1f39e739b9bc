"""Hears from autograd when a backward pass begins, gives a gradient, ends or raises."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import repeat
from types import MethodType
from typing import ParamSpec, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from hvdp.adapter import Request
from hvdp.errors import MismatchError
from hvdp.gradients.plan import mask_of
from hvdp.torch import compat

P = ParamSpec("P")
_KEY = -1  # in a parameter's table of hooks, where torch's own keys count up from 0
_SWAP_WATCH = "_hooks_need_attaching"
_compiled_autograd = cache(compat.compiled_autograd)


class Pass(Protocol):
    """One optimizer's part in one call of `backward()`."""

    def pause(self) -> None:
        """Autograd has returned, if only from a nested pass."""

    def start_round(self) -> Request | None:
        """The call is about to return. Gives the report that it will wait for, if any."""

    def await_round(self, cancellable: Sequence[Request]) -> bool:
        """Returns whether another round must follow."""

    def abandon(self) -> None:
        """The call has raised."""


class Listener(Protocol):
    def before_accumulating(self, index: int, grad: Tensor | None) -> bool:
        """Returns whether autograd will add it to `.grad`, which `autograd.grad()` does not."""

    def accumulated(self, index: int, is_before_others: bool) -> None: ...


@cache
def uncompiled(function: Callable[P, None]) -> Callable[P, None]:
    """Keeps `torch.compile` out of what autograd calls while a compiled function runs.

    It is applied on first use, since it loads the compiler, as making an optimizer does too.
    """
    return torch.compiler.disable(function)


def is_autograd_compiled() -> bool:
    compiler, is_compiled = _compiled_autograd()
    return is_compiled(compiler)


def _abandon(passes: Collection[Pass]) -> None:
    for each in passes:
        each.abandon()


def _run_rounds(passes: Collection[Pass]) -> None:
    """An error of one optimizer waits until the others' rounds are over, and use no `.grad`."""
    due, errors = list(passes), list[Exception]()
    while due:
        # All start before any waits, since ranks may have met the optimizers in any order.
        started = {}
        for each in due:
            with _collecting(errors):
                if (request := each.start_round()) is not None:
                    started[each] = request
        due = []
        for each in started:
            with _collecting(errors):
                due += [each] * each.await_round(list(started.values()))
    if errors:
        raise errors.pop(0)


@contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except (MismatchError, ValueError) as error:
        errors.append(error)


class _BackwardCall:
    """One call of `backward()`, which may serve several optimizers.

    Autograd holds it through its callback, and drops it unfinished if the pass raises. Compiled
    autograd always does so as it returns, so there that is taken for the end of the pass.
    """

    def __init__(self) -> None:
        self.passes: dict[Pass, None] = {}
        end = _run_rounds if is_autograd_compiled() else _abandon
        self._when_dropped = weakref.finalize(self, uncompiled(end), self.passes)
        self._when_dropped.atexit = False

    def finish(self) -> None:
        for each in self.passes:
            each.pause()
        # A reentrant checkpoint runs a backward pass of its own inside a node of the outer one.
        node = compat.current_node()
        outer = [] if node is None else [edge for edge, _ in node.next_functions if edge]
        self._when_dropped.detach()
        try:
            self._hand_over(outer) if outer else _run_rounds(self.passes)
        except BaseException:
            _abandon(self.passes)
            raise

    def _hand_over(self, nodes: Sequence[Node]) -> None:
        def in_outer_pass(_: object) -> None:
            for handle in handles:
                handle.remove()
            for each in self.passes:
                notify_at_end(each)

        hook = torch.compiler.disable(in_outer_pass)
        handles = [node.register_prehook(hook) for node in nodes]


_calls: weakref.WeakValueDictionary[int, _BackwardCall] = weakref.WeakValueDictionary()
_calls_lock = threading.Lock()  # autograd has a thread for each device


def notify_at_end(current: Pass) -> None:
    """Called during a backward pass."""
    task = compat.current_task()
    with _calls_lock:
        running = _calls.get(task)
        if running is None:
            running = _calls[task] = _BackwardCall()
            compat.call_at_end(partial(uncompiled(_BackwardCall.finish), running))
        running.passes[current] = None


def _before(
    listener: Listener, indices: dict[object, int], counter: Iterator[None], grad: Tensor | None
) -> None:
    if listener.before_accumulating(indices[counter], grad):
        next(counter)


def _after(listener: weakref.ref[Listener], index: int, is_first: bool, _: Tensor) -> None:
    if (alive := listener()) is not None:
        alive.accumulated(index, is_first)


@contextmanager
def trainable(param: Tensor) -> Iterator[None]:
    """A frozen parameter takes no hooks, but keeps those it has for when it is unfrozen."""
    was = param.requires_grad
    param.requires_grad = True
    try:
        yield
    finally:
        param.requires_grad = was


class _SwapWatch:
    """Lies among a parameter's attributes, which `swap_tensors` discards along with its hooks."""

    def __init__(self, hooks: ParameterHooks) -> None:
        self._hooks = weakref.ref(hooks)

    def __del__(self) -> None:
        if (hooks := self._hooks()) is not None:
            hooks.follow_swaps()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()  # a pickle must open without hvdp


class ParameterHooks:
    """The hooks on the parameters. A model may have thousands, so most run no Python code.

    Each parameter's hook calls `_switch`. Between passes that tells the listener, before autograd
    adds to the gradient. The first call of a pass sets it to a builtin that only counts.
    """

    def __init__(self, listener: Listener, params: Sequence[Tensor]) -> None:
        self.arrivals: list[int] = []
        """The gradients that autograd has come to."""
        self._listener, self._params = listener, params
        self._identities: list[int] = []
        self._tables: list[dict[int, object]] = []
        self._indices: dict[object, int] = {}
        """Of each hook's counter, which is an iterator whose every step notes an arrival."""
        # This ties the listener to the model, so it does not end at another time on each rank.
        self._tell = partial(uncompiled(_before), listener, self._indices)
        self._switch = compat.unserializable_hook(partial(next))
        self._after: dict[int, list[RemovableHandle]] = {}
        self.listen()

    def attach(self) -> None:
        """Hook the parameters that have been added."""
        for index in range(len(self._tables), len(self._params)):
            self._tables.append({})
            self._identities.append(0)
            self._attach(index)

    def _attach(self, index: int) -> None:
        param = self._params[index]
        with trainable(param):
            param.register_hook(print).remove()  # which makes the table
        self._tables[index], self._identities[index] = (
            compat.tensor_hooks(param),
            compat.identity(param),
        )
        counter = map(self.arrivals.append, repeat(index))
        self._indices[counter] = index
        self._tables[index][_KEY] = MethodType(self._switch, counter)
        if torch.__future__.get_swap_module_params_on_conversion():
            vars(param)[_SWAP_WATCH] = _SwapWatch(self)

    def detach(self) -> None:
        for table in self._tables:
            table.pop(_KEY, None)
        self.tell_after(())
        self._identities, self._tables = [], []
        self._indices.clear()

    def listen(self) -> None:
        self._switch.__setstate__((self._tell, (), None, vars(self._switch)))

    def go_quiet(self) -> None:
        """Autograd gives `next` the gradient as its default, so nothing keeps that."""
        if not is_autograd_compiled():  # which would trace the builtin
            self._switch.__setstate__((next, (), None, vars(self._switch)))

    def with_others(self) -> int:
        """A bit for each parameter on which the script has a post-accumulate hook."""
        counts = list(map(compat.post_accumulate_hooks, self._params))
        if sum(map(len, filter(None, counts))) == sum(map(len, self._after.values())):
            return 0
        return mask_of(
            i for i, each in enumerate(counts) if len(each or ()) > len(self._after.get(i, ()))
        )

    def tell_after(self, indices: Collection[int], around_others: bool = False) -> None:
        """Have `accumulated` called for these, and for no others."""
        if not around_others and self._after.keys() == set(indices):
            return
        while self._after:
            for handle in self._after.popitem()[1]:
                handle.remove()
        # The garbage collector cannot see through a post-accumulate hook, so these are weak.
        tell = partial(uncompiled(_after), weakref.ref(self._listener))
        for index in indices:
            with trainable(param := self._params[index]):
                register = param.register_post_accumulate_grad_hook
                others = list(compat.post_accumulate_hooks(param) or ())
                self._after[index] = [register(partial(tell, index, True))]
                if around_others:
                    table = compat.post_accumulate_hooks(param)
                    for key in others:  # hooks run in the order of insertion
                        table[key] = table.pop(key)
                    self._after[index].append(register(partial(tell, index, False)))

    def follow_swaps(self) -> bool:
        """Hook the parameters again that `swap_tensors` has given new contents, if any."""
        with compat.without_subclasses():
            now = list(map(compat.identity, self._params[: len(self._identities)]))
            if now == self._identities:
                return False
            self.tell_after(())
            for index, before in enumerate(self._identities):
                if now[index] != before:
                    compat.forget_hooks(self._params[index], OrderedDict)
                    self._attach(index)
        return True
