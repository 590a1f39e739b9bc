"""Decides when gradients are reduced: during `backward()` if possible, and else in `step()`."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdp.core import runtime
from hvdp.core.arrays import Array
from hvdp.core.autotune import Autotuner
from hvdp.core.buckets import Groups
from hvdp.core.gradients import GradientExchange
from hvdp.core.lane import Lane
from hvdp.core.replicas import SAMPLED, describe_difference, pack_sample
from hvdp.core.request import Request, name_ranks
from hvdp.core.settings import Autotune
from hvdp.errors import MismatchError, PeerError
from hvdp.log import notice
from hvdp.torch import backward
from hvdp.torch.buckets import slot_of
from hvdp.torch.hooks import Hooks
from hvdp.torch.in_backward import HookedGradients, SecondDerivatives
from hvdp.torch.reports import CLEARED, Report
from hvdp.torch.rounds import Rounds
from hvdp.torch.tensors import address, to_array

_HELD = -1  # in a bucket's waiting set, keeps it from starting early


class _OnDevice:
    """Values that stay on their device until NumPy asks for them, so that nothing waits for it."""

    def __init__(self, values: Tensor) -> None:
        self._copy = torch.empty_like(values).copy_(values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return to_array(self._copy)


def first_values(param: Tensor) -> Array | _OnDevice | None:
    """What the automatic check of the replicas compares."""
    if is_lazy(param) or param.layout is not torch.strided or not param.numel():
        return None
    address(param)
    values = param.detach()[(0,) * (param.ndim - 1)].reshape(-1)[:SAMPLED]
    return to_array(values) if values.is_cpu else _OnDevice(values)


def _memory_of(params: Sequence[Tensor]) -> list[object]:
    """Changes whenever a parameter is converted, moved or materialised."""
    try:
        return list(map(Tensor.data_ptr, params))
    except RuntimeError:  # a sparse parameter has no address
        return [(param.dtype, param.device, param.shape) for param in params]


class GradientSync:
    """Serves the parameters of one optimizer. Each parameter has one owner, the latest to ask.

    Autograd has a thread for each device. Those threads take the lock to begin or abandon a pass
    and to start a bucket. All else runs on one thread, while they are at rest.
    """

    # By id, since a weak reference to a parameter would stop `torch.utils.swap_tensors`.
    _owners: ClassVar[WeakValueDictionary[int, GradientSync]] = WeakValueDictionary()
    transfers: ClassVar[int] = 0
    """Changes whenever a parameter gets another owner."""

    def __init__(self, exchange: GradientExchange, groups: int | Sequence[Sequence[Tensor]] | None):
        self.exchange = exchange
        self.passes_per_step = 1
        self.passes = 0
        self.paused = 0
        """The depth of `no_sync()`."""
        self._hooks = Hooks(self)
        self._hooked = HookedGradients(self._hooks)
        self._rounds = Rounds(exchange, self._replay_hooks)
        self._fresh = self._rounds.fresh
        self._groups = groups
        self._names: dict[Tensor, str] = {}
        self._memory: list[object] | None = None
        self._layout: list[list[int]] = []
        self._bucket_of: list[int] = []
        self._waiting: list[set[int]] = []
        self._lane: Lane | None = None
        self._generation = -1
        self._pass_number = 0
        self._in_pass = self._creating_graph = False
        self._examined_in = -1
        """The task of autograd before whose first gradient the user's changes were looked for."""
        self._this_pass: set[int] = set()
        """What the present pass has sent early."""
        self._to_come: set[int] = set()
        """Under compiled autograd, the gradients that the present pass has yet to accumulate."""
        self._report = Report()
        self._announced: set[str] = set()
        self._lock = threading.RLock()

    @classmethod
    def owner(cls, param: Tensor) -> GradientSync | None:
        return cls._owners.get(id(param))

    @property
    def names(self) -> Mapping[Tensor, str]:
        return self._names

    def serve(self, names: Mapping[Tensor, str]) -> None:
        """Serve exactly these parameters from now on."""
        for other in dict.fromkeys(map(self.owner, names)):
            if other is not None and other is not self:
                other.serve({p: name for p, name in other.names.items() if p not in names})
        self.drop_round()
        for param in self._names:
            del self._owners[id(param)]
        rounds, params = self._rounds, self._rounds.params
        self.expect_pass()
        self._fresh.clear()  # `collect` finds them again
        self._names, params[:] = dict(names), names
        rounds.renumber()
        self._hooked = HookedGradients(self._hooks)
        for param in names:
            self._owners[id(param)] = self
        self.exchange.early_check.restart()
        self.exchange.early_check.read = lambda index: first_values(params[index])
        GradientSync.transfers += 1
        self._memory, self._in_pass = None, False
        self.exchange.set_slots(())
        self._bind()
        self._follow_parameters()

    def _bind(self) -> Lane | None:
        rounds = self._rounds
        if rounds.void and self._lane is not None:
            with suppress(PeerError):  # the next round reports it, unless the job has regrouped
                rounds.finish_if_void(self._lane)
        lane = self.exchange.bind()
        if lane is not self._lane or self._generation != self.exchange.generation:
            if lane is not self._lane:
                rounds.autotuner = None
                rounds.forget()
            self._lane, self._generation, self._in_pass = lane, self.exchange.generation, False
            rounds.restart()
        return lane

    def prepare(self) -> Lane | None:
        """Catch up with the engine and with the parameters, which may have moved or changed."""
        lane, rounds = self._bind(), self._rounds
        if lane is not None and not rounds.open and not rounds.finished:
            self._follow_parameters()
        if lane is not None and not self.exchange.steps:
            self.exchange.early_check.take(lane, 0, self.exchange.slots)
        return lane

    def _follow_parameters(self) -> None:
        rounds, exchange = self._rounds, self.exchange
        with torch._C.DisableTorchFunctionSubclass():  # lazy parameters refuse all calls
            memory = _memory_of(rounds.params)
            if memory != self._memory:
                self._memory = memory
                slots = [slot_of(param, name) for param, name in self._names.items()]
                if slots != exchange.slots:
                    order = [i for i, param in enumerate(rounds.params) if param.requires_grad]
                    exchange.set_slots(slots, order[::-1], self._group_indices())
            if self._layout is not exchange.buckets:
                self._follow_layout()

    def _group_indices(self) -> Groups:
        if self._groups is None or isinstance(self._groups, int):
            return self._groups
        index = {param: at for at, param in enumerate(self._rounds.params)}
        return [[index[param] for param in group if param in index] for group in self._groups]

    def _follow_layout(self) -> None:
        params = self._rounds.params
        self._layout = self.exchange.buckets
        self._bucket_of = [0] * len(params)
        for number, bucket in enumerate(self._layout):
            for index in bucket:
                self._bucket_of[index] = number
        early = {index for bucket in self._layout[:-1] for index in bucket}
        self._hooks.attach(params, early, guard_all=not self._rounds.ledger.repeatable)

    def _announce(self, text: str) -> None:
        if text not in self._announced:
            self._announced.add(text)
            notice(text)

    def before_accumulating(self, index: int) -> None:
        lane, rounds = self._lane, self._rounds
        if lane is None:
            return
        if rounds.ledger.reduced and not self._in_pass and not rounds.ledger.repeatable:
            with self._lock:
                self._examine_before_pass(())
        if rounds.params[index].grad is None:
            rounds.ledger.found_none(index)
        else:
            rounds.before_accumulating(index, self._bucket_of[index], lane.size)

    def _examine_before_pass(self, unseen: Sequence[int]) -> None:
        task, rounds = backward.current_task(), self._rounds
        if self._examined_in != task:
            self._examined_in = task
            rounds.examine(not rounds.ledger.repeatable, unseen)
            if not unseen:  # this may be `autograd.grad()`, which begins no pass
                rounds.ledger.watch()

    def begin_pass(self, first: int) -> None:
        with self._lock:
            if not self._in_pass:
                self._begin_pass()
            backward.notify_at_end(self, self._pass_number)
            # Without a callback at the end, every gradient must come here to be counted.
            if not self._to_come:
                self._hooks.pass_begun()
        self.accumulated(first)
        if first in self._to_come:
            self._to_come.remove(first)
            if not self._to_come:
                backward.finish_now(self, self._pass_number)

    def _begin_pass(self) -> None:
        rounds, params = self._rounds, self._rounds.params
        lane = self.prepare() if runtime.current() else None
        self._waiting = [{_HELD}] * len(params)
        self._hooked.begin_pass(reducing=False)
        self._to_come = set()
        if lane is None:
            return
        if backward.runs_no_callbacks():
            trained = (index for index, param in enumerate(params) if param.requires_grad)
            self._to_come = {index for index in trained if backward.will_accumulate(params[index])}
        self._in_pass, self._creating_graph = True, torch.is_grad_enabled()
        self._pass_number += 1
        arrived = self._hooks.take_arrivals()
        self._examine_before_pass(list(arrived))
        cleared = [index for index in self._fresh if params[index].grad is None]
        if cleared or rounds.ledger.were_zeroed(arrived):
            self.passes = 0  # the user has cleared them through the model
        for index in cleared:
            del self._fresh[index]
        rounds.ledger.stop_watching()
        self._fresh.update(arrived)
        if self.paused or self.passes + 1 < self.passes_per_step:
            return
        self._hooks.follow_others()
        self._hooked.begin_pass(reducing=True)
        for bucket in self._layout[:-1]:
            # Another hook on a parameter may yet read or change its gradient.
            if self._hooks.with_others.isdisjoint(bucket):
                waiting = {index for index in bucket if params[index].requires_grad}
                for index in waiting:
                    self._waiting[index] = waiting

    def accumulated(self, index: int) -> None:
        waiting = self._waiting[index]
        waiting.discard(index)
        if not waiting:
            waiting.add(_HELD)
            self._start_early(self._bucket_of[index])
        elif index in self._hooks.with_others and self._in_pass and self._lane is not None:
            with self._lock:
                self._fresh.update(self._hooks.take_arrivals())
                self._this_pass.add(index)
            with self._lane.engine.blockage.as_trainer():
                self._hooked.accumulated(self._rounds, self._lane, index)

    def _replay_hooks(self, index: int) -> None:
        self._hooked.replay(self._rounds.params, index)

    def _start_early(self, number: int) -> None:
        rounds, lane = self._rounds, self._lane
        with self._lock:
            if lane is None or rounds.void or number in rounds.open or number in rounds.finished:
                return
            self._this_pass.update(self._layout[number])
            self._fresh.update(self._hooks.take_arrivals())
            with suppress(PeerError):  # step() reports it
                rounds.start_early(lane, number)

    def expect_pass(self) -> None:
        self._fresh.update(self._hooks.take_arrivals())
        self._hooks.expect_pass()

    def abandon_pass(self, number: int) -> None:
        with self._lock:
            if number != self._pass_number:
                return
            self.expect_pass()
            if self._in_pass and self._lane is not None:
                self._in_pass, self._this_pass = False, set()
                self._hooked.catch_up(self._rounds)
                with suppress(PeerError):
                    self._rounds.fail(self._lane)
                with suppress(ValueError):  # the pass has raised because it refused a gradient
                    self._return_unreduced()

    def _return_unreduced(self) -> None:
        self._rounds.ledger.watch()
        if not self.paused:
            self._rounds.ledger.watch_waiting(self._fresh)

    def end_pass(self) -> bool:
        if not self._in_pass or self._lane is None:
            return False
        rounds = self._rounds
        self._hooked.catch_up(rounds)
        if self.paused or self.passes + 1 < self.passes_per_step:
            self._in_pass = False
            self.passes += 1
            self._return_unreduced()
            return False
        touched, self._this_pass = self._this_pass.union(self._fresh), set()
        repeating = not rounds.sent.isdisjoint(touched)
        rounds.sent |= touched
        self._report = Report(full=self._is_full(), repeating=repeating, hooked=self._hooked.mask())
        return True

    def _is_full(self) -> bool:
        params, sent = self._rounds.params, self._rounds.sent
        return len(sent) == len(params) or all(
            index in sent or not param.requires_grad for index, param in enumerate(params)
        )

    def start_round(self) -> Iterable[Request]:
        assert self._lane is not None
        with suppress(PeerError):
            self._rounds.start_rest(self._lane, self._report)
        self.passes += self._in_pass
        self._in_pass = False
        return self._rounds.open.values()

    def await_round(self, soft: Sequence[Request]) -> bool:
        lane, rounds = self._lane, self._rounds
        assert lane is not None
        try:
            with lane.engine.blockage.as_trainer():
                finished = rounds.finish(lane, soft)
        except PeerError:
            return False  # a pass on one rank may come after the others have left; step() says so
        if not finished:
            if lane.failure is None:
                self._announce(
                    f"backward() returned on rank {lane.engine.job.rank} with only its own "
                    "gradients, because the other ranks were waiting for something else. step() "
                    "reduces them; call optimizer.synchronize() first if the loop reads or clips "
                    "them. Put a pass that only some ranks run under `with optimizer.no_sync():`."
                )
            self._return_unreduced()
            return False
        if rounds.must_continue:
            return True
        self._hooked.learn(rounds.window.reports.values())
        if (ranks := rounds.window.ranks("vanished")) and not rounds.window.ranks("closing"):
            self._check_weights(lane, ranks)
        rounds.ledger.watch()
        if self._creating_graph:
            SecondDerivatives(self.exchange, lane, rounds.params).watch(rounds.ledger.reduced)
        return False

    def _check_weights(self, lane: Lane, ranks: Sequence[int]) -> None:
        """Gradients vanished inside the pass, so something may have stepped on local ones."""
        mine = pack_sample(list(map(first_values, self._rounds.params)))
        samples = lane.engine.gather(f"{self.exchange.name}.weights", mine, lane.set_id)
        sent = {rank: each for rank, each in zip(lane.ranks, samples, strict=True) if each}
        if difference := describe_difference(sent, self.exchange.slots):
            raise MismatchError(
                f"Weights were updated inside backward() on {name_ranks(ranks)}, from gradients "
                f"that were not reduced yet: {difference}. Update in step(), or in a hook from "
                "register_post_accumulate_grad_hook() that runs on all ranks in the same order."
            )

    def _close(self, lane: Lane, stepping: bool, soft: bool = False, **report: Any) -> bool:
        """Run a round outside a backward pass. False if it was `soft`, and was withdrawn."""
        rounds, ledger = self._rounds, self._rounds.ledger
        lane.engine.blockage.trainer = threading.get_ident()
        self.prepare()
        ledger.stop_watching()
        remark = None
        if ledger.edits and rounds.window.reports and not rounds.must_continue:
            index, (kind, _) = next(iter(ledger.edits.items()))
            remark = (
                f"Rank {lane.engine.job.rank} {'cleared' if kind == CLEARED else 'changed'} the "
                f"gradient of {self.exchange.slots[index].name!r} after backward() had reduced it, "
                "and other ranks did not. Do the same on all ranks; a rank's own term belongs in "
                "its loss, and a decision to skip a batch must come from hvd.allreduce()."
            )
        rounds.start_rest(lane, Report(closing=True, stepping=stepping, **report), remark)
        # If no other rank has changed anything, they will not come to this round.
        is_alone = remark and rounds.window.is_complete
        finished = rounds.finish(lane, list(rounds.open.values()) if soft or is_alone else ())
        if is_alone and not finished:
            raise MismatchError(remark)
        return finished

    def _leave_pass(self) -> None:
        """The user's code is running: after a pass, or in a hook in the middle of one."""
        if self._in_pass and backward.current_task() < 0:
            self.abandon_pass(self._pass_number)  # autograd has not yet let go of a failed pass
        self._in_pass, self.passes = False, 0
        self._hooked.catch_up(self._rounds)
        self.expect_pass()

    def synchronize(self, stepping: bool = False) -> None:
        """Reduce whatever is not reduced yet."""
        lane, rounds = self._bind(), self._rounds
        self._leave_pass()
        if lane is None:
            return
        if rounds.ledger.examine_waiting():
            self._announce(
                f"Gradients were changed on rank {lane.engine.job.rank} before they were reduced. "
                "A constant factor is fine, but call optimizer.synchronize() before clipping."
            )
        rounds.collect()
        if not rounds.took_part and self._hooks.follow_swaps() and self._fresh:
            self._announce(
                "backward() returned with only this rank's own gradients, because swap_tensors() "
                "had removed hvdp's hooks. Call optimizer.zero_grad() after swapping parameters."
            )
        while self._fresh or not rounds.took_part or rounds.must_continue:
            self._close(lane, stepping)
        if not stepping:
            # A rank that was still in backward() may have more to send when it gets here.
            while rounds.must_continue or not rounds.window.have_met:
                if not self._close(lane, stepping=False, soft=True):
                    break
            rounds.ledger.watch()

    def await_stragglers(self) -> None:
        """Before a step, take part in the rounds that other ranks may still run for this step."""
        lane, rounds = self._lane, self._rounds
        if lane is not None and rounds.window.is_irregular:
            rounds.examine()
        while lane is not None and (rounds.must_continue or not rounds.window.is_complete):
            self._close(lane, stepping=True, idle=not rounds.must_continue)

    def share_loss(self, loss: float | None) -> list[float]:
        """The losses of the ranks that have one."""
        lane, rounds = self._bind(), self._rounds
        if lane is None:
            return []
        while True:
            self._close(lane, stepping=True, loss=loss)
            reports = rounds.window.reports.values()
            if all(report.closing for report in reports) and not rounds.must_continue:
                return [report.loss for report in reports if report.loss is not None]

    def stepped(self, updated: bool = True) -> None:
        """The gradients have been used. Unless `updated`, it was for a trial inside a step."""
        lane, exchange = self._lane, self.exchange
        was_local = bool(self._fresh) and not self._rounds.took_part
        self.passes = 0
        self._fresh.clear()
        exchange.commit()
        self._rounds.stepped()
        if lane is None:
            return
        if was_local:
            exchange.early_check.excuse()
        if was_local or not updated:
            exchange.early_check.skip(exchange.steps)
        exchange.early_check.take(lane, exchange.steps, exchange.slots)
        if lane.rank == 0 and lane.engine.settings.autotune:
            self._tune(lane.engine.settings.autotune)

    def _tune(self, settings: Autotune) -> None:
        rounds, exchange = self._rounds, self.exchange
        if rounds.autotuner is None:
            total = sum(exchange.slots[index].nbytes for index in exchange.learned)
            rounds.autotuner = Autotuner(settings, exchange.bucket_bytes, total)
        rounds.autotuner.stepped(exchange.bucket_bytes)

    def clearing(self) -> None:
        self._leave_pass()
        self._hooks.follow_swaps()
        self._rounds.clearing()

    def drop_round(self) -> None:
        """Take back what a backward pass that raised has left in flight."""
        lane, rounds = self._lane, self._rounds
        self.passes = 0
        if lane is not None and rounds.open:
            for bucket in rounds.open.values():
                lane.withdraw(bucket)
            with suppress(PeerError):
                rounds.finish(lane)
            rounds.forget()
