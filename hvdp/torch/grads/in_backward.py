"""Reductions for the user's code that runs inside a backward pass, and cannot wait for its end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvdp.adapter import Average, Sum, calls, members
from hvdp.errors import MismatchError
from hvdp.gradients.protocol import ENDED, Report
from hvdp.gradients.reducer import GradientReducer
from hvdp.torch import compat, operations
from hvdp.torch.grads.exchange import Exchange
from hvdp.torch.grads.snapshot import UNREAD, Snapshot, exact_digest
from hvdp.torch.grads.state import make_terms
from hvdp.torch.grads.store import TensorStore


class HookedGradients:
    """Reduces a gradient before the script's post-accumulate hooks see it, as they may step on it.

    A hook that only some ranks have sees the rank's own gradient, and must only read it.
    """

    def __init__(self, exchange: Exchange) -> None:
        self.indices: list[int] = []
        """The parameters that have such hooks."""
        self.reduced: set[int] = set()
        """Those whose gradients were reduced for them in this pass."""
        self._exchange = exchange
        self._hooked = self._only_here = self._due = 0
        self._running: tuple[int, Snapshot, float | None] | None = None
        """A gradient whose hooks have been let run, and its factor if it was reduced for them."""

    def begin_pass(self, hooked: int) -> bool:
        self._hooked, self._due = hooked, hooked & ~self._only_here
        self.indices, self.reduced = list(members(hooked)), set()
        return bool(hooked)

    def learn(self, reports: Iterable[Report]) -> None:
        self._only_here = 0
        for report in reports if self._hooked else ():
            self._only_here |= ~report.hooked if report.at == ENDED else 0

    def _snapshot(self, index: int) -> Snapshot:
        exchange = self._exchange
        return Snapshot([exchange.params[index].grad], [exchange.reducer.plan.tensors[index]], None)

    def before(self, index: int) -> None:
        self.after()
        if self._hooked >> index & 1 and self._exchange.params[index].grad is not None:
            factor = self._reduce(index) if self._due >> index & 1 else None
            self._running = index, self._snapshot(index), factor

    def _reduce(self, index: int) -> float | None:
        """None if the other ranks are all waiting for something else."""
        reducer, count = self._exchange.reducer, self._exchange.counts.count
        store = TensorStore(reducer, [self._exchange.params[index]], lambda: None)
        alone = reducer.round(store, only=index)
        store.prepare(alone.plan, count is not None)
        fields = store.describe(alone.plan.tensors)
        alone.open(
            reducer.report(
                ENDED, store.values, is_local=True, has_count=count is not None, **fields
            ),
            count,
        )
        with alone.comm.waits.as_training_thread():
            outcome = alone.wait([alone.opening], is_first=True)
        if outcome is None or outcome.transfer is None:
            self._due = 0  # each further wait would hold this rank up for as long
            return None
        store.install(outcome)
        self.reduced.add(index)
        return outcome.transfer.divisor / len(outcome.reports)

    def after(self) -> None:
        """Note what the hooks have done since `before`. The ranks compare it as the pass ends."""
        running, self._running = self._running, None
        if running is None or (grad := self._exchange.params[running[0]].grad) is None:
            return
        (index, before, factor), state = running, self._exchange.state
        is_changed = bool(self._snapshot(index).changes_since(before)[0])
        if factor is None:
            if is_changed:
                state.changed_early(index)
            return
        if is_changed:
            spec = self._exchange.reducer.plan.tensors[index]
            state.edits[index] = exact_digest(grad, spec) if grad.is_cpu else UNREAD
        state.shared.add(index)
        if factor != 1:
            make_terms([self._exchange.params[index]], factor)


class SecondDerivatives:
    """After `backward(create_graph=True)`, makes derivatives through `.grad` cover all ranks.

    `.grad` holds the reduced values, but its graph is that of this rank's batch. A second
    `backward()` is reduced as usual. `autograd.grad()` hands its results to the caller, so they
    are averaged on their way out.
    """

    def __init__(self, reducer: GradientReducer, params: Sequence[Tensor]) -> None:
        assert reducer.comm is not None
        self._reducer, self._comm, self._params = reducer, reducer.comm, params
        self._task, self._accumulating = -1, False
        self._handles: list[RemovableHandle] = []

    def watch(self) -> None:
        for index, param in enumerate(self._params):
            grad = param.grad
            if grad is not None and grad.grad_fn is not None:
                grad.register_hook(compat.unserializable_hook(partial(self._entering, index)))

    def _entering(self, index: int, upstream: Tensor | None) -> Tensor | None:
        if self._task != compat.current_task():
            self._begin()
        # What is done with `.grad` may depend on a rank's own data.
        return self._average(f"upstream{index}", upstream) if self._accumulating else None

    def _begin(self) -> None:
        self._end()
        self._task = compat.current_task()
        trained = {at: param for at, param in enumerate(self._params) if param.requires_grad}
        self._accumulating = any(map(compat.will_accumulate, trained.values()))
        if self._accumulating:
            return
        if self._reducer.op == Sum:
            self._reducer.replicas.cause = (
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
        if tensor is None or self._reducer.op == Sum:
            return None
        reducer = self._reducer
        operation = operations.allreduce([tensor.to_dense()], Average, 1, 1, reducer.process_set)
        request = calls.start(self._comm, operation.request, reducer.name, name, wake=False)
        with self._comm.waits.as_training_thread():
            self._comm.block(request, [request], is_cancelled_first=True)
        if request.cancelled:
            raise MismatchError(
                f"Rank {self._comm.global_rank} has taken a second derivative through .grad, and "
                "the other ranks have not. Take it on all ranks at the same point or, for one "
                "rank's batch alone, run the first backward pass under `with optimizer.no_sync():`."
            )
        (mean,) = operation.finish(calls.wait(request))
        # Adding zero keeps the graph, for a third derivative, and leaves the values as they are.
        return mean + (tensor - tensor.detach()) if tensor.requires_grad else mean
