"""One optimizer's part in one backward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from hvdp.adapter import Request
from hvdp.errors import PeerError
from hvdp.gradients.protocol import ENDED, RUNNING
from hvdp.gradients.round import Outcome
from hvdp.log import notice
from hvdp.torch import compat
from hvdp.torch.grads.autograd import ParameterHooks, is_autograd_compiled
from hvdp.torch.grads.early import EarlyBuckets, Schedule
from hvdp.torch.grads.exchange import Exchange
from hvdp.torch.grads.in_backward import HookedGradients, SecondDerivatives


class BackwardPass:
    """Autograd has a thread for each device. They take `lock` to begin, release and abandon."""

    def __init__(
        self,
        exchange: Exchange,
        hooks: ParameterHooks,
        hooked: HookedGradients,
        lock: threading.RLock,
        on_end: Callable[[], None],
    ) -> None:
        """`on_end` is called if the pass ends without an error."""
        self.is_over = self.has_left = False
        self._exchange, self._hooks, self._hooked = exchange, hooks, hooked
        self._lock, self._on_end = lock, on_end
        self._is_due = self._has_ended = False
        self._creates_graph = torch.is_grad_enabled()
        self._early: EarlyBuckets | None = None
        self._fields: dict[str, object] = {}
        """What its reports say besides the usual."""

    def begin(self, is_due: bool, schedule: Callable[[], Schedule]) -> None:
        """Unless `is_due`, it only accumulates."""
        exchange, hooks, reducer = self._exchange, self._hooks, self._exchange.reducer
        self._is_due, comm = is_due, reducer.comm if reducer.is_bound else None
        hooks.arrivals.clear()
        self._hooked.begin_pass(0)
        if comm is None:
            return
        store, with_others = exchange.store, hooks.with_others()
        is_plain = not (with_others or self._creates_graph)
        may_lend = is_plain and not (reducer.overlaps or is_autograd_compiled())
        store.begin_pass(may_lend)
        store.may_replace &= is_plain
        if not is_due:
            return
        if store.scatter and store.may_replace:
            self._fields["shares"] = store.scatter.digest()
        if self._hooked.begin_pass(with_others):
            self._fields["hooked"] = with_others
            hooks.tell_after(self._hooked.indices, around_others=True)
        elif reducer.overlaps:
            hooks.tell_after(schedule().closers)
            with suppress(PeerError):  # step() reports it
                exchange.open(RUNNING, True, (), **self._fields)
                assert exchange.round is not None
                self._early = EarlyBuckets(schedule(), exchange.round, exchange.params)
        else:
            hooks.tell_after(())

    def accumulated(self, index: int, is_before_others: bool) -> None:
        if self._early is None:
            self._hooked.before(index) if is_before_others else self._hooked.after()
            return
        # A gradient that cannot be read, or a rank that has left, is reported when the pass ends.
        with self._lock, suppress(PeerError, ValueError):
            self._early.release_full(self._hooks.arrivals)

    def pause(self) -> None:
        self._hooks.listen()

    def start_round(self) -> Request | None:
        exchange, reducer = self._exchange, self._exchange.reducer
        if self.is_over:
            return None
        with compat.without_subclasses(), suppress(PeerError):
            if not self._has_ended:
                self._has_ended = True
                self._hooks.listen()
                exchange.store.end_pass()
                self._on_end()
                if exchange.store.scatter:
                    exchange.store.scatter.trained(self._hooks.arrivals)
            if self._is_due and reducer.comm is None:
                exchange.divide_alone()
            elif self._is_due and reducer.is_bound:
                return self._report()
        self.leave()
        return None

    def _report(self) -> Request:
        exchange, early, self._early = self._exchange, self._early, None
        fields = dict(self._fields)
        if not exchange.reducer.steps and self._has_lost_gradients():
            exchange.reducer.replicas.cause = (
                "Weights were updated inside backward(), from gradients that were not reduced yet. "
                "Update in step(), or in a hook from register_post_accumulate_grad_hook() that "
                "runs on all ranks in the same order."
            )
            fields["compares"] = True
        if early is not None:
            return exchange.vote(ENDED, early.are_current(), **fields)
        return exchange.open(ENDED, True, self._hooks.arrivals, **fields)

    def _has_lost_gradients(self) -> bool:
        """Whether something in the pass has taken gradients away before they were reduced."""
        return compat.current_task() >= 0 and any(
            param.grad is None and param.requires_grad and compat.will_accumulate(param)
            for index, param in enumerate(self._exchange.params)
            if index not in self._hooked.reduced and not param.is_sparse
        )

    def await_round(self, cancellable: Sequence[Request]) -> bool:
        exchange, comm, outcome = self._exchange, self._exchange.reducer.comm, None
        assert comm is not None
        # A pass on one rank may come after the others have left. step() says so.
        with compat.without_subclasses(), comm.waits.as_training_thread(), suppress(PeerError):
            if (outcome := exchange.wait(cancellable)) is None:
                _say_once(
                    f"backward() returned on rank {comm.global_rank} with only its own gradients, "
                    "because the other ranks were waiting for something else. step() reduces them; "
                    "call optimizer.synchronize() first if the loop reads or clips them. Put a "
                    "pass that only some ranks run under `with optimizer.no_sync():`."
                )
            elif outcome.transfer is None:
                return True
        self.leave(outcome)
        return False

    def leave(self, outcome: Outcome | None = None) -> None:
        """The script runs next."""
        exchange = self._exchange
        self.is_over, self.has_left, exchange.store.may_replace = True, True, False
        with compat.without_subclasses():
            exchange.store.end_pass()
            self._hooked.after()
            if outcome is not None:
                self._hooked.learn(outcome.reports.distinct)
                if self._creates_graph:
                    SecondDerivatives(exchange.reducer, exchange.params).watch()
            elif exchange.state.is_local and (exchange.reducer.comm or exchange.counts.count):
                exchange.state.watch()

    def abandon(self) -> None:
        """It leaves `.grad` as one process would, and does not wait."""
        with self._lock, compat.without_subclasses():
            if self.is_over:
                return
            self._hooks.listen()
            self._early = None
            if self._exchange.round is not None:
                self._exchange.round.abandon()
            self.is_over = True
            self._exchange.state.failed()
            # A GPU's autograd thread may hear of the failure while the script already runs on, and
            # torch crashes if one thread reads a `.grad` that another is clearing.
            if not threading.current_thread().name.startswith("Dummy-"):
                self.leave()


_said: set[str] = set()


def _say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        notice(text)
