"""Decides when an optimizer's gradients are reduced.

That is in the last of `backward_passes_per_step` passes, before `backward()` returns. Whatever that
leaves, such as gradients set by hand, is reduced in `synchronize()` or `step()`.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from hvdp.adapter import Communicator, runtime
from hvdp.errors import PeerError
from hvdp.gradients.protocol import AFTER_STEP, AGAIN, EXPLAIN, STEP
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.round import Outcome
from hvdp.torch import compat
from hvdp.torch.distributed.under_ddp import DdpWatch
from hvdp.torch.grads.autograd import ParameterHooks, notify_at_end
from hvdp.torch.grads.backward import BackwardPass
from hvdp.torch.grads.early import Schedule
from hvdp.torch.grads.exchange import Exchange
from hvdp.torch.grads.in_backward import HookedGradients
from hvdp.torch.grads.parameters import Ownership, Parameters, TensorGroups
from hvdp.torch.grads.snapshot import has_values
from hvdp.torch.grads.state import REDUCED, SPENT

owners: Ownership[GradientSync] = Ownership()


class GradientSync:
    """The script's thread uses it between passes, and autograd's threads under `_lock` in one."""

    def __init__(self, reducer: GradientReducer, groups: TensorGroups, is_passive: bool) -> None:
        """With `is_passive` it reduces nothing, and only keeps other optimizers away."""
        self.reducer, self.params = reducer, Parameters(reducer, groups)
        self.exchange = Exchange(reducer, self.params.tensors)
        self.passes_per_step, self.passes = 1, 0
        self._paused, self.is_passive, self._ddp = 0, is_passive, DdpWatch()
        self._hooks = ParameterHooks(self, self.params.tensors)
        self._hooked = HookedGradients(self.exchange)
        self._pass: BackwardPass | None = None
        self._schedule: Schedule | None = None
        self._generation, self._is_under_ddp = 0, False
        self._lock = threading.RLock()

    def serve(self, names: Mapping[Tensor, str]) -> None:
        """Serve exactly these parameters from now on."""
        with compat.without_subclasses():
            self.settle()
            self.exchange.look()
            self.exchange.forget()
            self._hooks.detach()
            owners.give(self.params.tensors, None)
            self.params.clear()
            self.passes = 0
        self.serve_also(names)

    def serve_also(self, names: Mapping[Tensor, str]) -> None:
        """It takes time for these parameters alone, since a script may add thousands in turn."""
        for other in dict.fromkeys(map(owners.of, names)):
            if other is not None:
                other.serve({p: name for p, name in other.params.names.items() if p not in names})
        with compat.without_subclasses():
            self.settle()
            self.params.add(names)
            owners.give(list(names), self)
            if not self.is_passive:
                self._hooks.attach()

    def _prepare(self, is_for_pass: bool = False) -> Communicator | None:
        """Catch up with the job and with the parameters, which may have moved or changed."""
        comm = self.reducer.bind()
        self._is_under_ddp = comm is not None and self._ddp.has_taken(self.params.tensors)
        # What DDP has averaged is a valid term, whatever the script has done to it since.
        if self._generation != self.reducer.generation or self._is_under_ddp:
            self._generation = self.reducer.generation
            self.exchange.forget()
        if self.exchange.state.is_local or is_for_pass or self.params.have_changed:
            self.params.follow()
        return comm

    def leave_pass(self) -> None:
        """The script is running: after a pass, or in a hook in the middle of one."""
        with self._lock:  # a GPU's thread may be abandoning a failed pass at this moment
            current, self._pass = self._pass, None
            if current is not None and not current.has_left:
                self._hooks.listen()
                if compat.current_task() < 0 or self.exchange.round is not None:
                    current.abandon()  # autograd has not yet let go of it
                current.leave()

    def settle(self) -> None:
        """Leave any pass, and await the round that a failed one has left open."""
        self.leave_pass()
        if (opened := self.exchange.round) is not None:
            with suppress(PeerError), opened.comm.waits.as_training_thread():
                self.exchange.wait([opened.opening])

    def before_accumulating(self, index: int, grad: Tensor | None) -> bool:
        with self._lock, compat.without_subclasses():
            if self._pass is None or self._pass.is_over:
                if not compat.will_accumulate(self.params.tensors[index]):
                    self.exchange.state.handed_out(index, grad)
                    return False
                self._begin_pass()
            assert self._pass is not None
            notify_at_end(self._pass)
            self._hooks.go_quiet()
        return True

    def _begin_pass(self) -> None:
        exchange, counts = self.exchange, self.exchange.counts
        self.settle()
        if self.reducer.is_bound or runtime.current():
            self._prepare(is_for_pass=True)
        if exchange.look(before_pass=True, is_own=bool(self._paused)):
            self.passes = 0  # the script has cleared them through the model
        if counts.pending is not None:
            self._refuse_what_counts_cannot_do()
        counts.begin_pass()
        exchange.state.compare_kept_sums()
        exchange.reopen()
        self._pass = BackwardPass(exchange, self._hooks, self._hooked, self._lock, self._count_pass)
        notify_at_end(self._pass)
        is_due = not self._paused and self.passes + 1 >= self.passes_per_step
        if not self._is_under_ddp:
            self._pass.begin(is_due, self._current_schedule)

    def _refuse_what_counts_cannot_do(self) -> None:
        state, params = self.exchange.state, self.params.tensors
        leftovers = (params[index].grad for index in state.shared if state.phase == SPENT)
        if any(grad is not None and has_values(grad) for grad in leftovers):
            raise ValueError(
                "The gradients still hold the last step's means, to which a pass after add_count() "
                "cannot add its sums. Call optimizer.zero_grad() after each step."
            )
        if torch.is_grad_enabled():
            raise ValueError(
                "backward(create_graph=True) does not go with add_count(), since second "
                "derivatives would miss the divisor. Divide the loss by hvd.allreduce(count)."
            )

    def _count_pass(self) -> None:
        self.passes += 1

    def _current_schedule(self) -> Schedule:
        if self._schedule is None or self._schedule.plan is not self.reducer.plan:
            self._schedule = Schedule(self.reducer.plan)
        return self._schedule

    def accumulated(self, index: int, is_before_others: bool) -> None:
        if (current := self._pass) is not None and not current.is_over:
            with compat.without_subclasses():
                current.accumulated(index, is_before_others)

    def pause(self, levels: int) -> None:
        """Backward passes only accumulate until the calls of this add up to 0 again."""
        with compat.without_subclasses():
            if self.exchange.round is None and self.exchange.look(True, bool(self._paused)):
                self.passes = 0
        self._paused += levels

    def close(
        self, at: int, whole: bool = False, as_is: bool = False, loss: float | None = None
    ) -> Outcome | None:
        """Reduce what is not reduced yet, and return once all ranks have come as far as `at`.

        With `whole`, shares will not do. With `as_is`, this rank asks for no reduction. The result
        is None for a rank that is alone, or that gave way to ranks which were waiting elsewhere.
        """
        exchange, state = self.exchange, self.exchange.state
        with compat.without_subclasses():
            self.settle()
            comm, had_passes, self.passes = self._prepare(), self.passes, 0
            exchange.look(is_own=bool(self._paused))
            if exchange.counts.pending is not None:
                grads = [grad for grad in state.grads() if grad is not None]
                exchange.counts.begin_closing(state.phase == REDUCED, any(map(has_values, grads)))
            if comm is None:
                exchange.divide_alone()
                return None
            if state.is_local and not had_passes and self._hooks.follow_swaps():
                raise RuntimeError(
                    "swap_tensors() has removed hvdp's hooks, so backward() has left only this "
                    "rank's own gradients. Call optimizer.zero_grad() after swapping parameters."
                )
            comm.waits.train_on_this_thread()
            state.compare_kept_sums()
            return self._meet(at, whole, as_is or self.is_passive, loss)

    def _meet(self, at: int, whole: bool, as_is: bool, loss: float | None) -> Outcome | None:
        exchange, state = self.exchange, self.exchange.state
        while True:
            is_local = not as_is and (state.is_local or (whole and exchange.is_scattered))
            opening = exchange.open(at, is_local, loss=loss)
            # The other ranks need not come here, unless this one has something to send.
            gives_way = at == AFTER_STEP or (at != STEP and not state.is_local)
            outcome = exchange.wait([opening] if gives_way else ())
            if outcome is None or (
                outcome.verdict.action not in (EXPLAIN, AGAIN)
                and all(report.at >= at for report in outcome.reports.distinct)
            ):
                return outcome

    def stepped(self) -> None:
        """The gradients have been used."""
        exchange = self.exchange
        with compat.without_subclasses():
            self.reducer.commit()
            exchange.state.stepped(is_counted=exchange.counts.count is not None)
            exchange.counts.stepped()

    def cleared(self, is_all: bool) -> None:
        """`optimizer.zero_grad()` has run, perhaps for only some of the parameters."""
        exchange = self.exchange
        with compat.without_subclasses():
            self.leave_pass()
            self._hooks.follow_swaps()
            if is_all:
                exchange.state.cleared()
            if is_all or exchange.look(before_pass=True):
                exchange.counts.cleared(exchange.state.has_failed, is_now=True)
                self.passes = 0
