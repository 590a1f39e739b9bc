"""Runs the rounds of one optimizer, and acts on what the ranks decide."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from hvdp.adapter import Request
from hvdp.errors import MismatchError, PeerError
from hvdp.gradients.plan import mask_of
from hvdp.gradients.protocol import AGAIN, ALL, EXPLAIN, FAILED, RUNNING, Report
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.round import Outcome, Round
from hvdp.torch.grads.counts import ItemCount
from hvdp.torch.grads.state import GradientState
from hvdp.torch.grads.store import TensorStore

_requires_grad = attrgetter("requires_grad")
_is_sparse = attrgetter("grad.is_sparse")


class Exchange:
    """One thread at a time uses it, with tensor subclasses switched off."""

    def __init__(self, reducer: GradientReducer, params: Sequence[Tensor]) -> None:
        self.reducer, self.params = reducer, params
        self.state, self.counts = GradientState(reducer, params), ItemCount()
        self.store = TensorStore(reducer, params, self.reopen)
        self.round: Round | None = None
        """One that has been opened, and not yet awaited."""
        self._sent_edits: dict[int, int] = {}
        self._explains = self._all_were_dense = False

    @property
    def is_scattered(self) -> bool:
        return self.store.scatter is not None and self.store.scatter.is_scattered

    def reopen(self) -> None:
        factor, scatter = self.state.factor, self.store.scatter
        self.state.reopen()
        if scatter is not None and scatter.is_scattered:
            scatter.reopen(factor)

    def look(self, before_pass: bool = False, is_own: bool = False) -> bool:
        """Note what the script has done, and return whether it has cleared all gradients."""
        if was_cleared := self.state.look(before_pass, is_own):
            self.counts.cleared(self.state.has_failed, is_now=False)
        return was_cleared

    def _report(
        self, at: int, is_local: bool, order: Sequence[int], fields: dict[str, object]
    ) -> Report:
        plan = self.reducer.plan
        fields |= self.state.report(self._explains, is_local)
        fields.update(is_local=is_local, has_count=self.counts.count is not None)
        if at == RUNNING and all(map(_requires_grad, self.params)):
            fields["used"] = ALL
        elif at == RUNNING:
            fields["used"] = mask_of(
                i for i, p in enumerate(self.params) if p.requires_grad or p.grad is not None
            )
        elif not is_local and self.state.has_all_in_place and self._all_were_dense:
            fields["used"] = ALL
        else:
            fields |= self.store.describe(plan.tensors)
            new = set(order).difference(plan.order) if len(plan.order) < len(self.params) else ()
            if any(self.params[i].grad is not None and not _is_sparse(self.params[i]) for i in new):
                fields["order"] = tuple(dict.fromkeys(reversed(order)))[::-1]
        return self.reducer.report(at, self.store.values, **fields)

    def open(
        self, at: int, is_local: bool, order: Sequence[int] = (), /, **fields: object
    ) -> Request:
        """Submit a report. `order` has the gradients as they have arrived in this pass."""
        self.store.prepare(self.reducer.plan, self.counts.count is not None)
        report, opened = self._report(at, is_local, order, fields), self.reducer.round(self.store)
        opened.open(report, self.counts.count, wake=at == RUNNING)
        self.round, self._sent_edits = opened, dict(self.state.edits)
        return opened.opening

    def vote(self, at: int, is_good: bool, **fields: object) -> Request:
        """For the round that was opened when the pass began."""
        assert self.round is not None
        self.round.vote(self._report(at if is_good else FAILED, True, (), fields))
        return self.round.opening

    def wait(self, cancellable: Sequence[Request] = ()) -> Outcome | None:
        """Await the open round and install its results. None if it was cancelled."""
        opened, state = self.round, self.state
        assert opened is not None
        try:
            outcome = opened.wait(cancellable)
            self.round = None
            if outcome is None:
                return None
            self._explains = outcome.verdict.action == EXPLAIN
            if not self._explains:
                state.edits = dict(state.edits.items() - self._sent_edits.items())
            if (transfer := outcome.transfer) is not None:
                self.reopen()  # which nothing has done if no rank has any gradient
                self.store.install(outcome)
                self.counts.total = transfer.total
                self._all_were_dense = not outcome.verdict.sparse_dims
                state.reduced(transfer.divisor / len(outcome.reports))
            if outcome.verdict.action not in (EXPLAIN, AGAIN):
                self.reducer.conclude(outcome)
        except PeerError:
            self.round = None
            raise
        except MismatchError:
            if self.round is not None:
                self._drop_gradients()
            raise
        return outcome

    def _drop_gradients(self) -> None:
        """After an error that every rank has, let them all start the next step from nothing."""
        for param in self.params:
            param.grad = None
        self.reducer.hook.discard()
        self.counts.stepped()
        self.forget()

    def forget(self) -> None:
        """The ranks have changed, or have dropped their gradients."""
        self.round, self._explains = None, False
        self.reopen()
        self.state.forget()

    def divide_alone(self) -> None:
        """What a round does with a count, for a rank that has no peers."""
        if self.counts.count is not None and self.state.is_local:
            self.reopen()
            total = self.counts.total = self.counts.count or 1
            # Two parameters may have one gradient tensor, which must be divided once.
            for grad in {id(grad): grad for grad in self.state.grads()}.values():
                if grad is not None:
                    grad.data = grad.detach() / total
            self.state.reduced(total)
