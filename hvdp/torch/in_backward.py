"""Reductions for the user's code that runs inside a backward pass, and cannot wait for its end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvdp.adapter import Average, Communicator, Sum, calls
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.window import Report
from hvdp.log import notice
from hvdp.torch import compat, operations
from hvdp.torch.grad_store import ParameterStore


class UserHooks(Protocol):
    with_others: set[int]
    """The parameters on which the user has a post-accumulate hook."""

    def run_others(self, index: int) -> None: ...


class HookedGradients:
    """Reduces a gradient before the user's post-accumulate hooks see it, as they may step on it.

    Hooks that only some ranks have, or whose result differs between ranks, can only be meant for
    a rank's own gradient. From the first round that shows this, they get that one.
    """

    def __init__(self, hooks: UserHooks) -> None:
        self._hooks = hooks
        self._only_here: set[int] = set()
        self._per_rank: set[int] = set()
        self._due: set[int] = set()
        self._own: dict[int, Tensor] = {}
        """This rank's own gradients, until the ranks have compared what their hooks did."""
        self._running: dict[int, tuple[Tensor, int]] = {}
        """The reduced gradients whose hooks have been let run, and their versions before that."""
        self._warned = False

    def begin_pass(self, reducing: bool) -> None:
        self._own.clear()
        hooked = self._hooks.with_others if reducing else set()
        self._due = hooked - self._only_here - self._per_rank

    def mask(self) -> int | None:
        return sum(1 << index for index in self._hooks.with_others) or None

    def learn(self, reports: Iterable[Report]) -> None:
        self._own.clear()
        if self._hooks.with_others:
            masks = [report.hooked or 0 for report in reports if not report.closing]
            self._only_here = {
                index for index in self._hooks.with_others if not all(m >> index & 1 for m in masks)
            }

    def accumulated(self, store: ParameterStore, comm: Communicator, index: int) -> None:
        param = store.params[index]
        if index not in self._due or param.grad is None:
            return
        self.catch_up(store)
        own = param.grad.detach().clone()
        if store.reduce_alone(comm, index):
            self._own[index], self._running[index] = own, (param.grad, compat.version(param.grad))
            return
        self._due = set()  # each further wait would hold this rank up for as long
        if not self._warned:
            self._warned = True
            notice(
                f"The post-accumulate hook on {store.reducer.specs[index].name!r} sees only "
                f"rank {comm.global_rank}'s own gradient, because the other ranks have no "
                "such hook or did not reach it at the same point of their backward pass."
            )

    def catch_up(self, store: ParameterStore) -> None:
        """Note what the hooks have done since `accumulated`."""
        while self._running:
            index, before = self._running.popitem()
            store.ledger.examine_after_hooks(index, *before)
            if store.params[index].grad is None:
                self._own.pop(index, None)

    def replay(self, params: Sequence[Tensor], index: int) -> None:
        self._per_rank.add(index)
        if index in self._own:
            params[index].grad = self._own.pop(index)
            with torch.no_grad():
                self._hooks.run_others(index)


class SecondDerivatives:
    """After `backward(create_graph=True)`, makes derivatives through `.grad` cover all ranks.

    `.grad` holds the reduced values, but its graph is that of this rank's batch. A second
    `backward()` is reduced as usual. `autograd.grad()` hands its results to the caller, so they
    are averaged on their way out.
    """

    def __init__(
        self, reducer: GradientReducer, comm: Communicator, params: Sequence[Tensor]
    ) -> None:
        self._reducer, self._comm, self._params = reducer, comm, params
        self._task = -1
        self._accumulating = self._gave_way = False
        self._handles: list[RemovableHandle] = []

    def watch(self, indices: Iterable[int]) -> None:
        for index in indices:
            grad = self._params[index].grad
            if grad is not None and grad.grad_fn is not None:
                grad.register_hook(compat.unserializable_hook(partial(self._entering, index)))

    def _entering(self, index: int, upstream: Tensor | None) -> Tensor | None:
        if self._task != compat.current_task():
            self._begin()
        # What is done with `.grad` may depend on a rank's own data.
        return self._average(f"upstream{index}", upstream) if self._accumulating else None

    def _begin(self) -> None:
        self._end()
        self._task, self._gave_way = compat.current_task(), False
        trained = {at: param for at, param in enumerate(self._params) if param.requires_grad}
        self._accumulating = any(map(compat.will_accumulate, trained.values()))
        if self._accumulating:
            return
        if self._reducer.op == Sum:
            self._reducer.replica_check.suspect(
                "The loop takes second derivatives through .grad. With op=Sum they cover one "
                "rank's batch, so pass them through hvd.allreduce(op=hvd.Sum)."
            )
            return
        for index, param in trained.items():
            hook = compat.unserializable_hook(partial(self._leaving, index))
            self._handles.append(param.register_hook(hook))
        compat.call_at_end(self._end)

    def _leaving(self, index: int, result: Tensor) -> Tensor | None:
        is_ours = self._task == compat.current_task()  # a pass that raised leaves its hooks
        return self._average(f"second{index}", result) if is_ours else None

    def _end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _average(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or self._gave_way or self._reducer.op == Sum:
            return None
        reducer = self._reducer
        operation = operations.allreduce([tensor.to_dense()], Average, 1, 1, reducer.process_set)
        request = calls.start(self._comm, operation.request, reducer.name, name, wake=False)
        with self._comm.waits.as_training_thread():
            self._comm.block(request, [request], yields_first=True)
        if request.cancelled:
            self._gave_way = True
            notice(
                f"A second derivative on rank {self._comm.global_rank} covers only its own "
                "batch, because the other ranks did not take it at the same point."
            )
            return None
        (mean,) = operation.finish(calls.wait(request))
        # Adding zero keeps the graph, for a third derivative, and leaves the values as they are.
        return mean + (tensor - tensor.detach()) if tensor.requires_grad else mean
