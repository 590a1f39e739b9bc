"""Reductions for the user's code that runs inside a backward pass, and cannot wait for its end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from hvdp.core import calls
from hvdp.core.gradients import GradientExchange
from hvdp.core.lane import Lane
from hvdp.core.ops import Average, Sum
from hvdp.log import notice
from hvdp.torch import backward, operations
from hvdp.torch.hooks import Hooks
from hvdp.torch.reports import Report
from hvdp.torch.rounds import Rounds


class HookedGradients:
    """Reduces a gradient before the user's post-accumulate hooks see it, as they may step on it.

    Hooks that only some ranks have, or whose result differs between ranks, can only be meant for
    a rank's own gradient. From the first round that shows this, they get that one.
    """

    def __init__(self, hooks: Hooks) -> None:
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

    def accumulated(self, rounds: Rounds, lane: Lane, index: int) -> None:
        param = rounds.params[index]
        if index not in self._due or param.grad is None:
            return
        self.catch_up(rounds)
        own = param.grad.detach().clone()
        if rounds.reduce_alone(lane, index):
            self._own[index], self._running[index] = own, (param.grad, param.grad._version)
            return
        self._due = set()  # each further wait would hold this rank up for as long
        if not self._warned:
            self._warned = True
            notice(
                f"The post-accumulate hook on {rounds.exchange.slots[index].name!r} sees only "
                f"rank {lane.engine.job.rank}'s own gradient, because the other ranks have no "
                "such hook or did not reach it at the same point of their backward pass."
            )

    def catch_up(self, rounds: Rounds) -> None:
        """Note what the hooks have done since `accumulated`."""
        while self._running:
            index, before = self._running.popitem()
            rounds.ledger.examine_after_hooks(index, *before)
            if rounds.params[index].grad is None:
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

    def __init__(self, exchange: GradientExchange, lane: Lane, params: Sequence[Tensor]) -> None:
        self._exchange, self._lane, self._params = exchange, lane, params
        self._task = -1
        self._accumulating = self._gave_way = False
        self._handles: list[RemovableHandle] = []

    def watch(self, indices: Iterable[int]) -> None:
        for index in indices:
            grad = self._params[index].grad
            if grad is not None and grad.grad_fn is not None:
                grad.register_hook(unserializable_hook(partial(self._entering, index)))

    def _entering(self, index: int, upstream: Tensor | None) -> Tensor | None:
        if self._task != backward.current_task():
            self._begin()
        # What is done with `.grad` may depend on a rank's own data.
        return self._average(f"upstream{index}", upstream) if self._accumulating else None

    def _begin(self) -> None:
        self._end()
        self._task, self._gave_way = backward.current_task(), False
        trained = {at: param for at, param in enumerate(self._params) if param.requires_grad}
        self._accumulating = any(map(backward.will_accumulate, trained.values()))
        if self._accumulating:
            return
        if self._exchange.op == Sum:
            self._exchange.early_check.suspect = (
                "The loop takes second derivatives through .grad. With op=Sum they cover one "
                "rank's batch, so pass them through hvd.allreduce(op=hvd.Sum)."
            )
            return
        for index, param in trained.items():
            hook = unserializable_hook(partial(self._leaving, index))
            self._handles.append(param.register_hook(hook))
        backward.call_at_end(self._end)

    def _leaving(self, index: int, result: Tensor) -> Tensor | None:
        is_ours = self._task == backward.current_task()  # a pass that raised leaves its hooks
        return self._average(f"second{index}", result) if is_ours else None

    def _end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _average(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or self._gave_way or self._exchange.op == Sum:
            return None
        exchange = self._exchange
        operation = operations.allreduce([tensor.to_dense()], Average, 1, 1, exchange.process_set)
        request = calls.start(self._lane, operation.request, exchange.name, name, wake=False)
        with self._lane.engine.blockage.as_trainer():
            self._lane.engine.blockage.wait(request, [request], yields_first=True)
        if request.withdrawn:
            self._gave_way = True
            notice(
                f"A second derivative on rank {self._lane.engine.job.rank} covers only its own "
                "batch, because the other ranks did not take it at the same point."
            )
            return None
        (mean,) = operation.finish(calls.wait(request))
        # Adding zero keeps the graph, for a third derivative, and leaves the values as they are.
        return mean + (tensor - tensor.detach()) if tensor.requires_grad else mean
