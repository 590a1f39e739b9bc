"""Decides when gradients are reduced: during `backward()` if possible, and else in `step()`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from hvdp.core import runtime
from hvdp.core.autotune import Autotuner
from hvdp.core.buckets import Groups
from hvdp.core.gradients import GradientExchange
from hvdp.core.lane import Lane
from hvdp.core.ops import Sum
from hvdp.core.replicas import SAMPLED
from hvdp.core.settings import Autotune
from hvdp.errors import PeerError
from hvdp.torch import backward
from hvdp.torch.buckets import slot_of
from hvdp.torch.hooks import Hooks
from hvdp.torch.rounds import Report, Rounds
from hvdp.torch.tensors import to_array

_HELD = -1  # in a bucket's waiting set, keeps it from starting early


def first_values(param: Tensor) -> Any:
    """What the automatic check of the replicas compares."""
    if is_lazy(param) or param.layout is not torch.strided or not param.numel():
        return None
    row = param.detach()[(0,) * (param.ndim - 1)]
    return to_array(row.reshape(-1)[:SAMPLED])


class GradientSync:
    """Serves the parameters of one optimizer. Each parameter has one owner, the latest to ask."""

    _owners: ClassVar[WeakIdKeyDictionary] = WeakIdKeyDictionary()
    transfers: ClassVar[int] = 0
    """Changes whenever a parameter gets another owner."""

    def __init__(self, exchange: GradientExchange, groups: int | Sequence[Sequence[Tensor]] | None):
        self.exchange = exchange
        self.passes_per_step = 1
        self.passes = 0
        self.paused = 0
        """The depth of `no_sync()`."""
        self._rounds = Rounds(exchange)
        self._fresh = self._rounds.fresh
        self._groups = groups
        self._names: dict[Tensor, str] = {}
        self._hooks = Hooks(self)
        self._addresses: list[int] = []
        self._layout: list[list[int]] = []
        self._bucket_of: list[int] = []
        self._waiting: list[set[int]] = []
        self._lane: Lane | None = None
        self._in_pass = False
        self._this_pass: set[int] = set()
        """What the present pass has sent early."""
        self._due = False
        self._lock = threading.Lock()  # autograd has a thread for each device

    @classmethod
    def owner(cls, param: Tensor) -> GradientSync | None:
        reference = cls._owners.get(param)
        return None if reference is None else reference()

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
            del self._owners[param]
        rounds = self._rounds
        self.expect_pass()
        self._fresh.clear()  # `collect` finds them again
        self._names, rounds.params = dict(names), list(names)
        rounds.new_window(stepped=False)
        rounds.sent.clear()
        for param in names:
            self._owners[param] = weakref.ref(self)
        if not self.exchange.early_check.done:
            params = rounds.params
            self.exchange.early_check.read = lambda index: first_values(params[index])
        GradientSync.transfers += 1
        self._addresses, self._in_pass = [-1], False
        self.exchange.set_slots(())
        self._bind()
        self._follow_parameters()

    def _bind(self) -> Lane | None:
        lane, rounds = self.exchange.bind(), self._rounds
        if lane is not self._lane:
            self._lane, self._in_pass = lane, False
            rounds.autotuner = None
            rounds.forget()
            rounds.new_window(stepped=True)
        return lane

    def prepare(self) -> Lane | None:
        """Catch up with the engine and with the parameters, which may have moved or changed."""
        lane, rounds = self._bind(), self._rounds
        if lane is not None and not rounds.open and not rounds.finished:
            self._follow_parameters()
        return lane

    def _follow_parameters(self) -> None:
        rounds, exchange = self._rounds, self.exchange
        with torch._C.DisableTorchFunctionSubclass():  # lazy parameters refuse all calls
            addresses = list(map(Tensor.data_ptr, rounds.params))
            if addresses != self._addresses:
                self._addresses = addresses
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
        self._hooks.attach(params, early, guard_all=self.exchange.op == Sum)

    def before_accumulating(self, param: Tensor, index: int, _: Tensor) -> None:
        if param.grad is not None and self._lane is not None:
            self._rounds.before_accumulating(index, self._bucket_of[index], self._lane.size)

    def accumulated(self, index: int, param: Tensor) -> None:
        waiting = self._waiting[index]
        waiting.discard(index)
        if not waiting:
            waiting.add(_HELD)
            self._start_early(self._bucket_of[index], param)

    def begin_pass(self) -> None:
        with self._lock:
            if not self._in_pass:
                self._begin_pass()
            backward.notify_at_end(self)

    def expect_pass(self) -> None:
        self._fresh.update(self._hooks.take_arrivals())
        self._hooks.expect_pass()

    def _begin_pass(self) -> None:
        params = self._rounds.params
        held = {_HELD}
        lane = self.prepare() if runtime.current() else None
        self._waiting = [held] * len(params)
        if lane is None:
            return
        self._in_pass = True
        if self.passes and any(params[index].grad is None for index in self._fresh):
            self.passes = 0  # cleared through the model
        if self.paused or self.passes + 1 < self.passes_per_step:
            return
        for bucket in self._layout[:-1]:
            waiting = {index for index in bucket if params[index].requires_grad}
            for index in waiting:
                self._waiting[index] = waiting

    def _start_early(self, number: int, param: Tensor) -> None:
        rounds = self._rounds
        # Another hook on this parameter may yet read or change its gradient.
        alone = len(param._post_accumulate_grad_hooks) == 1
        if alone and number not in rounds.open and number not in rounds.finished and self._lane:
            self._this_pass.update(self._layout[number])
            self._fresh.update(self._hooks.take_arrivals())
            with suppress(PeerError):  # step() reports it
                rounds.start(self._lane, number)

    def end_pass(self) -> Iterable[Any]:
        if not self._in_pass or self._lane is None:
            return ()
        self._in_pass = False
        self.passes += 1
        rounds = self._rounds
        if self.paused or self.passes < self.passes_per_step:
            return ()
        touched, self._this_pass = self._this_pass.union(self._fresh), set()
        repeating = not rounds.sent.isdisjoint(touched)
        rounds.sent |= touched
        self._due = True
        with suppress(PeerError):
            rounds.start_rest(self._lane, Report(full=self._is_full(), repeating=repeating))
        return rounds.open.values()

    def _is_full(self) -> bool:
        params, sent = self._rounds.params, self._rounds.sent
        return len(sent) == len(params) or all(
            index in sent or not param.requires_grad for index, param in enumerate(params)
        )

    def await_pass(self, soft: list[Any]) -> None:
        lane, rounds = self._lane, self._rounds
        due, self._due = self._due, False
        if not due or lane is None:
            return
        blockage = lane.engine.blockage
        trainer, blockage.trainer = blockage.trainer, threading.get_ident()
        try:
            # A pass on one rank may come after the others have left; step() reports that.
            with suppress(PeerError):
                while rounds.finish(lane, soft) and rounds.must_continue:
                    rounds.start_rest(lane, Report(full=self._is_full()))
                    soft = soft + list(rounds.open.values())
        finally:
            blockage.trainer = trainer

    def _close(self, lane: Lane, **report: Any) -> None:
        lane.engine.blockage.trainer = threading.get_ident()
        self.prepare()
        self._rounds.start_rest(lane, Report(closing=True, **report))
        self._rounds.finish(lane)

    def synchronize(self) -> None:
        """Reduce whatever is not reduced yet."""
        lane, rounds = self._bind(), self._rounds
        self._in_pass, self.passes = False, 0
        self.expect_pass()
        if lane is None:
            return
        rounds.collect()
        while self._fresh or not rounds.took_part or rounds.must_continue:
            self._close(lane)

    def await_stragglers(self) -> None:
        """Before a step, serve ranks whose next backward pass has the parameters they left out."""
        lane, rounds = self._lane, self._rounds
        while lane is not None and (rounds.must_continue or not rounds.is_complete):
            self._close(lane, idle=not rounds.must_continue)

    def share_loss(self, loss: float | None) -> list[float]:
        """The losses of the ranks that have one."""
        lane, rounds = self._bind(), self._rounds
        if lane is None:
            return []
        while True:
            self._close(lane, loss=loss)
            if all(report.closing and not report.leftovers for report in rounds.reports):
                return [report.loss for report in rounds.reports if report.loss is not None]

    def stepped(self) -> None:
        self.passes = 0
        self._fresh.clear()
        self.exchange.commit()
        self._rounds.new_window(stepped=True)
        lane = self._lane
        if lane is not None and lane.rank == 0 and lane.engine.settings.autotune:
            self._tune(lane.engine.settings.autotune)

    def _tune(self, settings: Autotune) -> None:
        rounds, exchange = self._rounds, self.exchange
        if rounds.autotuner is None:
            total = sum(exchange.slots[index].nbytes for index in exchange.learned)
            rounds.autotuner = Autotuner(settings, exchange.bucket_bytes, total)
        rounds.autotuner.stepped(exchange.bucket_bytes)

    def clearing(self) -> None:
        self.passes, self._in_pass = 0, False
        self.expect_pass()
        if self._rounds.took_part:
            self.exchange.reducer.discard()
        self._rounds.new_window(stepped=False)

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
