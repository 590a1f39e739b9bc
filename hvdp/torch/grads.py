"""Hooks into autograd, and decides when gradients are reduced.

A bucket starts as soon as autograd has filled it, and `backward()` waits for all before it
returns. Whatever that leaves, such as gradients set by hand, is reduced in `step()`.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import repeat
from operator import setitem
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from hvdp.adapter import Array, Communicator, Request, name_ranks, runtime
from hvdp.errors import MismatchError, PeerError
from hvdp.gradients.buckets import Groups
from hvdp.gradients.reducer import BucketLayout, GradientReducer
from hvdp.gradients.replicas import SAMPLED, describe_difference, pack_sample
from hvdp.gradients.window import CLEARED, Report
from hvdp.log import notice
from hvdp.torch import compat
from hvdp.torch.distributed.under_ddp import DdpWatch
from hvdp.torch.grad_store import ParameterStore, spec_of
from hvdp.torch.in_backward import HookedGradients, SecondDerivatives
from hvdp.torch.late_weights import LateWeights
from hvdp.torch.scattering import GradientScatter
from hvdp.torch.tensors import address, to_array

_HELD = -1  # in a bucket's waiting set, keeps it from starting early
_SWAP_WATCH = "_hooks_need_attaching"
_compiled_autograd = cache(compat.compiled_autograd)


class GradHooks:
    """Follows the gradients of one optimizer. Each parameter has one owner, the latest to ask.

    Autograd has a thread for each device. Those threads take the lock to begin or abandon a pass
    and to start a bucket. All else runs on one thread, while they are at rest.
    """

    # By id, since a weak reference to a parameter would stop `torch.utils.swap_tensors`.
    _owners: ClassVar[WeakValueDictionary[int, GradHooks]] = WeakValueDictionary()
    transfers: ClassVar[int] = 0
    """Changes whenever a parameter gets another owner."""

    def __init__(self, reducer: GradientReducer, groups: int | Sequence[Sequence[Tensor]] | None):
        self.reducer = reducer
        self.passes_per_step = 1
        self.passes = 0
        self.paused = 0
        self._hooks = ParameterHooks(self)
        self._hooked: HookedGradients | None = None
        """Made once the user has a post-accumulate hook."""
        self._store = ParameterStore(reducer, self._replay_hooks)
        self.scatter: GradientScatter | None = None
        self._is_scattered = False
        """Whether the present pass is left to `scatter`, and its gradients stay local."""
        self._ddp = DdpWatch()
        self._groups = groups
        self._names: dict[Tensor, str] = {}
        self._memory: list[object] | None = None
        self._layout: list[BucketLayout] = []
        self._bucket_of: list[int] = []
        self._waiting: list[set[int]] = []
        self._closers: set[int] = set()
        """For each early bucket on a GPU, the gradient that comes last. Only its hook runs Python
        code, since a GPU's backward pass is often bound by the host."""
        self._unfilled: dict[int, set[int]] = {}
        """For those buckets, what has not been seen to arrive in this pass."""
        self._filled: list[int] = []
        self._had_stray_round = False
        """Whether an error has left buckets in flight, so that a later pass could add to them."""
        self._comm: Communicator | None = None
        self._generation = -1
        self._pass_number = 0
        self._in_pass = self._creating_graph = False
        self._counted_in = self._examined_in = -1
        """The task of autograd before whose first gradient the user's changes were looked for."""
        self._this_pass: set[int] = set()
        """What the present pass has sent early."""
        self._to_come: set[int] = set()
        """Under compiled autograd, the gradients that the present pass has yet to accumulate."""
        self._report = Report()
        self._announced: set[str] = set()
        self._lock = threading.RLock()

    @classmethod
    def owner(cls, param: Tensor) -> GradHooks | None:
        return cls._owners.get(id(param))

    @property
    def names(self) -> Mapping[Tensor, str]:
        return self._names

    def scatter_gradients(self, weights: LateWeights) -> GradientScatter:
        self.reducer.plan_for_scattering()
        self.scatter = GradientScatter(self._store, weights, self._reduce_whole, self.synchronize)
        return self.scatter

    def _reduce_whole(self) -> None:
        store, comm = self._store, self._comm
        assert comm is not None
        store.ledger.stop_watching()
        report, is_first = store.pass_ended(set(), None), True
        while is_first or store.must_continue:
            store.start_rest(comm, report)
            with comm.waits.as_training_thread():
                store.finish(comm)
            is_first = False
        self._watch()

    def serve(self, names: Mapping[Tensor, str]) -> None:
        """Serve exactly these parameters from now on."""
        for other in dict.fromkeys(map(self.owner, names)):
            if other is not None and other is not self:
                other.serve({p: name for p, name in other.names.items() if p not in names})
        self.drop_round()
        if self.scatter:
            self.scatter.keep(names)
        for param in self._names:
            del self._owners[id(param)]
        self.expect_pass()
        self._store.serve(names)
        self._names, self._hooked, params = dict(names), None, self._store.params
        for param in names:
            self._owners[id(param)] = self
        self.reducer.replica_check.restart()
        self.reducer.replica_check.read_with(lambda index: first_values(params[index]))
        GradHooks.transfers += 1
        self._memory, self._in_pass = None, False
        self.reducer.set_specs(())
        self._bind()
        self._follow_parameters()

    def _bind(self) -> Communicator | None:
        store, round_ = self._store, self._store.round
        with self._lock:
            is_over = round_.void and round_.open and all(b.done for b in round_.open.values())
        if is_over and self._comm is not None:
            with suppress(PeerError):  # the next round reports it, unless the job has regrouped
                store.finish(self._comm)
        comm = self.reducer.bind()
        if comm is not self._comm or self._generation != self.reducer.generation:
            if comm is not self._comm:
                store.forget()
                if self.scatter:
                    self.scatter.forget()
            self._comm, self._generation, self._in_pass = comm, self.reducer.generation, False
            store.restart()
        return comm

    def prepare(self) -> Communicator | None:
        """Catch up with the engine and with the parameters, which may have moved or changed."""
        comm, store = self._bind(), self._store
        if comm is not None and not store.round.is_under_way:
            self._follow_parameters()
        if comm is not None and not self.reducer.steps:
            self.reducer.sample_weights()
        return comm

    def _follow_parameters(self) -> None:
        store, reducer = self._store, self.reducer
        with compat.without_subclasses():  # lazy parameters refuse all calls
            memory = _memory_of(store.params)
            if memory != self._memory:
                self._memory = memory
                specs = [spec_of(param, name) for param, name in self._names.items()]
                if specs != reducer.specs:
                    order = [i for i, param in enumerate(store.params) if param.requires_grad]
                    reducer.set_specs(specs, order[::-1], self._group_indices())
            if self._layout is not reducer.buckets:
                self._follow_layout()

    def _group_indices(self) -> Groups:
        if self._groups is None or isinstance(self._groups, int):
            return self._groups
        index = {param: at for at, param in enumerate(self._store.params)}
        return [[index[param] for param in group if param in index] for group in self._groups]

    def _follow_layout(self) -> None:
        params = self._store.params
        self._layout = self.reducer.buckets
        self._bucket_of = [0] * len(params)
        for number, bucket in enumerate(self._layout):
            for index in bucket.indices:
                self._bucket_of[index] = number
        store, told = self._store, set()
        position = {index: at for at, index in enumerate(self.reducer.learned)}
        self._closers = set()
        for bucket in self._layout[:-1]:
            if bucket.on_gpu:
                self._closers.add(max(bucket.indices[::-1], key=lambda i: position.get(i, -1)))
            else:
                told.update(bucket.indices)
        # A bucket on a GPU is a copy, so its gradients need no guard while it is in flight.
        on_gpu = {index for bucket in self._layout if bucket.on_gpu for index in bucket.indices}
        guarded, resting = {0, *told}, set[int]()
        if store.ledger.summing or store.counts:
            guarded.update(range(len(params)))
        elif not store.ledger.repeatable:
            guarded.update(range(len(params)))
            resting = set() if self._had_stray_round else on_gpu - {0}
        elif self._had_stray_round:
            guarded.update(on_gpu)
        self._hooks.attach(params, told | self._closers, guarded, resting)

    def _note_arrivals(self) -> None:
        arrived = self._hooks.take_arrivals()
        self._store.arrived(arrived)
        if self._unfilled:
            self._fill(arrived)

    def _fill(self, arrived: Sequence[int]) -> None:
        for number in sorted(self._unfilled.keys() & map(self._bucket_of.__getitem__, arrived)):
            self._unfilled[number].difference_update(arrived)
            if not self._unfilled[number]:
                del self._unfilled[number]
                self._filled.append(number)

    def _watch(self) -> None:
        """The user's code runs next."""
        self._store.watch()
        if not self._store.ledger.repeatable:
            self._hooks.wake_guards()

    def add_count(self, count: float) -> None:
        is_first = self._store.counts is None
        self._store.add_count(count)
        if is_first:
            with compat.without_subclasses():
                self._follow_layout()

    @property
    def pending_count(self) -> float | None:
        return self._store.counts.pending if self._store.counts else None

    @property
    def total_count(self) -> float | None:
        if self.scatter and self.scatter.is_open:
            return self.scatter.total
        return self._store.counts.total if self._store.counts else None

    def count_passes_anew(self, passes_per_step: int) -> None:
        self.passes_per_step, self.passes = passes_per_step, 0

    def pause(self, levels: int) -> None:
        """Backward passes only accumulate until the calls of this add up to 0 again."""
        self.paused += levels

    def _announce(self, text: str) -> None:
        if text not in self._announced:
            self._announced.add(text)
            notice(text)

    def before_accumulating(self, index: int) -> None:
        comm, store = self._comm, self._store
        if store.counts and not self._in_pass and self._counted_in != compat.current_task():
            self._begin_counted_pass(index)
        if comm is None:
            return
        if store.ledger.reduced and not self._in_pass and not store.ledger.repeatable:
            with self._lock:
                self._examine_before_pass(())
        if store.params[index].grad is None:
            store.ledger.found_none(index)
        else:
            store.before_accumulating(index, self._bucket_of[index], comm.size)

    def _begin_counted_pass(self, first: int) -> None:
        store = self._store
        with self._lock:
            self._counted_in = compat.current_task()
            if store.counts and compat.will_accumulate(store.params[first]):
                if self.scatter:
                    self.scatter.begin_pass()
                self._examine_before_pass(())
                store.send_again(store.counts.begin_pass())
                if torch.is_grad_enabled() and self.reducer.count is not None:
                    raise ValueError(
                        "backward(create_graph=True) does not go with add_count(), since second "
                        "derivatives would miss the divisor. Divide the loss by "
                        "hvd.allreduce(count) instead."
                    )

    def _examine_before_pass(self, unseen: Sequence[int]) -> None:
        task, store = compat.current_task(), self._store
        if self._examined_in != task:
            self._examined_in = task
            store.examine(not store.ledger.repeatable, unseen)
            if not unseen:  # this may be `autograd.grad()`, which begins no pass
                store.watch_gradients()

    def begin_pass(self, first: int) -> None:
        with self._lock:
            if not self._in_pass:
                self._begin_pass()
            notify_at_end(self, self._pass_number)
            # Without a callback at the end, every gradient must come here to be counted.
            if not self._to_come:
                self._hooks.pass_begun()
        self.accumulated(first)
        if first in self._to_come:
            self._to_come.remove(first)
            if not self._to_come:
                _BackwardCall({self: self._pass_number}).finish()

    def _begin_pass(self) -> None:
        store, params = self._store, self._store.params
        self._is_scattered = False
        if self.scatter:
            self.scatter.begin_pass()
        comm = self.prepare() if self.reducer.is_bound or runtime.current() else None
        self._waiting, self._unfilled, self._filled = [{_HELD}] * len(params), {}, []
        if self._hooked:
            self._hooked.begin_pass(reducing=False)
        self._to_come = set()
        if comm is None:
            return
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.pause(self._ddp.pause_levels(params))
        compiler, is_compiled = _compiled_autograd()
        if is_compiled(compiler):  # which never calls what is queued for the end of the pass
            trained = (index for index, param in enumerate(params) if param.requires_grad)
            self._to_come = {index for index in trained if compat.will_accumulate(params[index])}
        self._in_pass, self._creating_graph = True, torch.is_grad_enabled()
        self._pass_number += 1
        arrived = self._hooks.take_arrivals()
        self._examine_before_pass(arrived)
        if store.drop_cleared() or store.ledger.were_zeroed(arrived):
            self.passes = 0  # the user has cleared them through the model
        store.ledger.stop_watching()
        if self._layout[-1].on_gpu:
            store.ledger.watch_through_pass()
        store.arrived(arrived)
        if self.paused or self.passes + 1 < self.passes_per_step:
            return
        self._hooks.follow_others()
        if self.scatter:
            needs_whole = bool(self._hooks.with_others) or self._creating_graph
            with suppress(PeerError):  # step() reports it
                self._is_scattered = self.scatter.take_pass(needs_whole)
        if self._hooks.with_others:
            self._hooked = self._hooked or HookedGradients(self._hooks)
            self._hooked.begin_pass(reducing=True)
        for number, bucket in enumerate(self._layout[:-1]):
            # Another hook on a parameter may yet read or change its gradient.
            if self._hooks.with_others.isdisjoint(bucket.indices):
                waiting = {index for index in bucket.indices if params[index].requires_grad}
                if bucket.on_gpu:
                    self._unfilled[number] = waiting
                for index in () if bucket.on_gpu else waiting:
                    self._waiting[index] = waiting
        if self._unfilled:
            self._fill(arrived)

    def accumulated(self, index: int) -> None:
        if index in self._closers and self._in_pass:
            with self._lock:
                self._note_arrivals()
                while self._filled:
                    self._start_early(self._filled.pop(0))
        waiting = self._waiting[index]
        waiting.discard(index)
        if not waiting:
            waiting.add(_HELD)
            self._start_early(self._bucket_of[index])
        elif self._hooked and index in self._hooks.with_others and self._in_pass and self._comm:
            with self._lock:
                self._note_arrivals()
                self._this_pass.add(index)
            with self._comm.waits.as_training_thread():
                self._hooked.accumulated(self._store, self._comm, index)

    def _catch_up_with_user_hooks(self) -> None:
        if self._hooked:
            self._hooked.catch_up(self._store)

    def _replay_hooks(self, index: int) -> None:
        if self._hooked:
            self._hooked.replay(self._store.params, index)

    def _start_early(self, number: int) -> None:
        store, comm = self._store, self._comm
        with self._lock:
            if self.scatter and self._is_scattered:
                with suppress(PeerError):
                    self.scatter.start(number)
                return
            if comm is None or not store.round.can_start(number):
                return
            self._this_pass.update(self._layout[number].indices)
            self._note_arrivals()
            with suppress(PeerError):  # step() reports it
                store.round.start_early(comm, number)

    def expect_pass(self) -> None:
        """Autograd has returned, if only from a nested pass."""
        self._note_arrivals()
        self._hooks.expect_pass()

    def abandon_pass(self, number: int) -> None:
        """The pass with this number has raised."""
        with self._lock:
            if number != self._pass_number:
                return
            self.expect_pass()
            if self._in_pass and self._comm is not None:
                self._in_pass, self._this_pass, sent = False, set(), self._this_pass
                self._catch_up_with_user_hooks()
                with suppress(PeerError):
                    self._store.fail(self._comm)
                with suppress(ValueError):  # the pass has raised because it refused a gradient
                    self._store.examine_after_failure(sent)
                    self._return_unreduced()
            elif any(b.layout.on_gpu and not b.abandoned for b in self._store.round.open.values()):
                self._had_stray_round = True
                with compat.without_subclasses():
                    self._follow_layout()

    def _return_unreduced(self) -> None:
        self._watch()
        if not self.paused:
            self._store.ledger.watch_waiting(self._store.local)
        if self.scatter:
            self.scatter.resume()

    def end_pass(self) -> bool:
        """The user's call is about to return. Returns whether there is a round to run."""
        store = self._store
        if self._comm is None and store.counts:
            self.passes += 1
            if not self.paused and self.passes >= self.passes_per_step:
                store.counts.divide_alone()
            store.counts.watch()
        if not self._in_pass or self._comm is None:
            return False
        self._catch_up_with_user_hooks()
        if self.scatter:
            names = self.reducer.specs
            trained = ((store.params[i], names[i].name) for i in (*store.local, *self._this_pass))
            self.scatter.weights.check_uses(trained)
            if self._is_scattered:
                return True
        if self.paused or self.passes + 1 < self.passes_per_step:
            self._in_pass = False
            self.passes += 1
            self._return_unreduced()
            return False
        if self._closers and not self._this_pass.isdisjoint(store.local):
            with suppress(PeerError):
                store.void_if_overtaken(self._comm)
        self._report = store.pass_ended(
            self._this_pass, self._hooked.mask() if self._hooked else None
        )
        self._this_pass = set()
        return True

    def start_round(self) -> Iterable[Request]:
        """Start what is left to start, and return the requests in flight."""
        assert self._comm is not None
        requests: Iterable[Request] = ()
        with suppress(PeerError):
            if self.scatter and self._is_scattered:
                requests = self.scatter.start_rest()
            else:
                self._store.start_rest(self._comm, self._report)
        self.passes += self._in_pass
        self._in_pass = False
        return requests or self._store.round.open.values()

    def _end_scattered_pass(self, scatter: GradientScatter, cancellable: Sequence[Request]) -> bool:
        self._is_scattered = False
        self._watch()
        self._store.ledger.watch_waiting(self._store.local)
        return scatter.end_pass(cancellable)

    def await_round(self, cancellable: Sequence[Request]) -> bool:
        """Returns whether another round must follow."""
        comm, store = self._comm, self._store
        assert comm is not None
        try:
            with comm.waits.as_training_thread():
                if not (self.scatter and self._is_scattered):
                    finished = store.finish(comm, cancellable)
                elif finished := self._end_scattered_pass(self.scatter, cancellable):
                    return False
        except PeerError:
            return False  # a pass on one rank may come after the others have left; step() says so
        if not finished:
            if comm.failure is None:
                self._announce(
                    f"backward() returned on rank {comm.global_rank} with only its own "
                    "gradients, because the other ranks were waiting for something else. step() "
                    "reduces them; call optimizer.synchronize() first if the loop reads or clips "
                    "them. Put a pass that only some ranks run under `with optimizer.no_sync():`."
                )
            with compat.without_subclasses():
                self._return_unreduced()
            return False
        if store.must_continue:
            return True
        if self._hooked:
            self._hooked.learn(store.window.reports.distinct)
        if (ranks := store.window.ranks("vanished")) and not store.window.ranks("closing"):
            self._check_weights(comm, ranks)
        self._watch()
        if self._creating_graph:
            SecondDerivatives(self.reducer, comm, store.params).watch(store.ledger.reduced)
        return False

    def _check_weights(self, comm: Communicator, ranks: Sequence[int]) -> None:
        """Gradients vanished inside the pass, so something may have stepped on local ones."""
        mine = pack_sample(list(map(first_values, self._store.params)))
        sent = comm.gather(f"{self.reducer.name}.weights", mine)
        if difference := describe_difference(sent, self.reducer.specs):
            raise MismatchError(
                f"Weights were updated inside backward() on {name_ranks(ranks)}, from gradients "
                f"that were not reduced yet: {difference}. Update in step(), or in a hook from "
                "register_post_accumulate_grad_hook() that runs on all ranks in the same order."
            )

    def _close(
        self, comm: Communicator, stepping: bool, cancellable: bool = False, **report: Any
    ) -> bool:
        """Run a round outside a backward pass. False if it was `cancellable`, and was cancelled."""
        store, ledger = self._store, self._store.ledger
        comm.waits.train_on_this_thread()
        self.prepare()
        ledger.stop_watching()
        remark = None
        if ledger.edits and store.window.reports and not store.must_continue:
            index, (kind, _) = next(iter(ledger.edits.items()))
            remark = (
                f"Rank {comm.global_rank} {'cleared' if kind == CLEARED else 'changed'} the "
                f"gradient of {self.reducer.specs[index].name!r} after backward() had reduced it, "
                "and other ranks did not. Do the same on all ranks; a rank's own term belongs in "
                "its loss, and a decision to skip a batch must come from hvd.allreduce()."
            )
        store.start_rest(comm, Report(closing=True, stepping=stepping, **report), remark)
        # If no other rank has changed anything, they will not come to this round.
        is_alone = remark and store.window.is_complete
        finished = store.finish(
            comm, list(store.round.open.values()) if cancellable or is_alone else ()
        )
        if is_alone and not finished:
            raise MismatchError(remark)
        return finished

    def _leave_pass(self) -> None:
        """The user's code is running: after a pass, or in a hook in the middle of one."""
        with self._lock:  # a GPU's thread may be abandoning a failed pass at this moment
            if self._in_pass and compat.current_task() < 0:
                self.abandon_pass(self._pass_number)  # autograd has not yet let go of it
                self._pass_number += 1  # so nothing more happens when it does
            self._in_pass, self.passes = False, 0
        self._catch_up_with_user_hooks()
        self.expect_pass()

    def synchronize(self, stepping: bool = False) -> None:
        """Reduce whatever is not reduced yet."""
        comm, store = self._bind(), self._store
        self._leave_pass()
        if self.scatter:
            self.scatter.synchronize()
        if store.counts:
            store.counts.begin_closing(was_reduced=store.took_part and not store.local)
            if comm is None:
                store.counts.divide_alone()
                store.counts.watch()
        if comm is None:
            return
        if store.ledger.examine_waiting():
            self._announce(
                f"Gradients were changed on rank {comm.global_rank} before they were reduced. "
                "A constant factor is fine, but call optimizer.synchronize() before clipping."
            )
        store.collect()
        if not store.took_part and self._hooks.follow_swaps() and self._store.local:
            self._announce(
                "backward() returned with only this rank's own gradients, because swap_tensors() "
                "had removed hvdp's hooks. Call optimizer.zero_grad() after swapping parameters."
            )
        while self._store.local or not store.took_part or store.must_continue:
            self._close(comm, stepping)
        if not stepping:
            # A rank that was still in backward() may have more to send when it gets here.
            while store.must_continue or not store.window.have_met:
                if not self._close(comm, stepping=False, cancellable=True):
                    break
            self._watch()

    def agree(self, wish: str, value: object, stepping: bool = True) -> dict[int, Any] | None:
        """All ranks' values, if they can go on with scattered gradients."""
        self._bind()
        if not (self.scatter and self.scatter.is_open):
            return None
        self._leave_pass()
        values = self.scatter.agree(wish, value)
        if values is None:
            self.synchronize(stepping)
        return values

    def await_stragglers(self) -> None:
        """Before a step, take part in the rounds that other ranks may still run for this step."""
        comm, store = self._comm, self._store
        if comm is not None and store.window.is_irregular:
            store.examine()
        while comm is not None and (store.must_continue or not store.window.is_complete):
            self._close(comm, stepping=True, idle=not store.must_continue)

    def share_loss(self, loss: float | None) -> list[float]:
        """The losses of the ranks that have one."""
        comm, store = self._bind(), self._store
        if comm is None:
            return []
        if losses := self.agree("the loss", loss):
            return [each for each in losses.values() if each is not None]
        while True:
            self._close(comm, stepping=True, loss=loss)
            reports = store.window.reports.values()
            if all(report.closing for report in reports) and not store.must_continue:
                return [report.loss for report in reports if report.loss is not None]

    def stepped(self, updated: bool = True) -> None:
        """The gradients have been used. Unless `updated`, it was for a trial inside a step."""
        comm, reducer = self._comm, self.reducer
        was_local = bool(self._store.local) and not self._store.took_part
        self.passes = 0
        reducer.commit()
        with compat.without_subclasses():  # which would take this for a use of the gradients
            self._store.stepped()
        self._hooks.rest_guards()
        if comm is None:
            return
        if was_local:
            reducer.replica_check.excuse()
        if was_local or not updated:
            reducer.replica_check.take(reducer.steps, 0, skip=True)
        reducer.sample_weights()

    def clearing(self) -> None:
        self._leave_pass()
        self._hooks.follow_swaps()
        if self.scatter:
            self.scatter.clearing()
        self._store.clearing()

    def drop_round(self) -> None:
        """Take back what a backward pass that raised has left in flight."""
        comm, store = self._comm, self._store
        self.passes = 0
        if comm is not None and store.round.open:
            for bucket in store.round.open.values():
                comm.cancel(bucket)
            with suppress(PeerError):
                store.finish(comm)
            store.forget()


def _abandon(listeners: Mapping[GradHooks, int]) -> None:
    for listener, number in listeners.items():
        listener.abandon_pass(number)


class _BackwardCall:
    """One call of `backward()`, which may serve several optimizers.

    Autograd holds it through its callback, and drops it unfinished if the pass raises.
    """

    def __init__(self, listeners: dict[GradHooks, int]) -> None:
        """`listeners` has the number that each has given to this pass."""
        self.listeners = listeners
        self._on_failure = weakref.finalize(self, uncompiled(_abandon), self.listeners)
        self._on_failure.atexit = False

    def finish(self) -> None:
        for listener in self.listeners:
            listener.expect_pass()
        # A reentrant checkpoint runs a backward pass of its own inside a node of the outer one.
        node = compat.current_node()
        outer = [] if node is None else [edge for edge, _ in node.next_functions if edge]
        try:
            if outer:
                self._hand_over(outer)
            else:
                self._run_rounds()
        except BaseException:
            self._on_failure()
            raise
        self._on_failure.detach()

    def _run_rounds(self) -> None:
        due = [listener for listener in self.listeners if listener.end_pass()]
        while due:
            # All start before any waits, since ranks may have met the optimizers in any order.
            cancellable = [request for listener in due for request in listener.start_round()]
            due = [listener for listener in due if listener.await_round(cancellable)]

    def _hand_over(self, nodes: Sequence[Node]) -> None:
        def in_outer_pass(_: object) -> None:
            for handle in handles:
                handle.remove()
            for listener, number in self.listeners.items():
                notify_at_end(listener, number)

        hook = torch.compiler.disable(in_outer_pass)
        handles = [node.register_prehook(hook) for node in nodes]


_passes: weakref.WeakValueDictionary[int, _BackwardCall] = weakref.WeakValueDictionary()
_passes_lock = threading.Lock()  # autograd has a thread for each device


def notify_at_end(listener: GradHooks, number: int) -> None:
    """Called during a backward pass, to which the listener has given a number."""
    task = compat.current_task()
    with _passes_lock:
        running = _passes.get(task)
        if running is None:
            running = _passes[task] = _BackwardCall({})
            compat.call_at_end(partial(uncompiled(_BackwardCall.finish), running))
        running.listeners[listener] = number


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

    A hook stores into it straight from C, which costs no Python call. Between passes it has the
    class of `_expectant()` instead, whose `__setitem__` tells the owner that a pass has begun.
    """

    owner: weakref.ref[GradHooks]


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


def _guard(owner: GradHooks, index: int, _: Tensor) -> None:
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

    def __init__(self, hooks: ParameterHooks, index: int) -> None:
        self._hooks, self._index = weakref.ref(hooks), index

    def __del__(self) -> None:
        if (hooks := self._hooks()) is not None:
            hooks.follow_swap(self._index)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()  # a pickle must open without hvdp


class ParameterHooks:
    """The hooks on the parameters. A model may have thousands, so most run no Python code."""

    def __init__(self, owner: GradHooks) -> None:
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
        self._told: set[int] = set()
        self._guarded: set[int] = set()
        self._may_rest: set[int] = set()
        self._guards: dict[int, tuple[dict[int, object], int, object]] = {}
        """For each guard that may rest, its parameter's table of hooks, and its key and value."""

    def expect_pass(self) -> None:
        """Have the next gradient call `begin_pass`."""
        self._arrivals.__class__ = _expectant()

    def pass_begun(self) -> None:
        self._arrivals.__class__ = _Arrivals

    def take_arrivals(self) -> list[int]:
        indices = list(self._arrivals)
        # Another device's thread may be adding to it.
        deque(map(self._arrivals.pop, indices, repeat(None)), maxlen=0)
        return indices

    def rest_guards(self) -> None:
        """Until gradients are reduced again, take out the guards that only watch reduced ones."""
        for table, key, _ in self._guards.values():
            table.pop(key, None)

    def wake_guards(self) -> None:
        for table, key, guard in self._guards.values():
            table[key] = guard

    def attach(
        self, params: Sequence[Tensor], told: set[int], guarded: set[int], may_rest: set[int]
    ) -> None:
        """Replace all hooks. The owner hears of the gradients in `told` once they have arrived.

        A guard tells it before autograd accumulates one of those in `guarded`.
        """
        self.follow_swaps()
        for handles in self._handles:
            for handle in handles:
                handle.remove()
        self._params, self._told, self._guarded = list(params), told, guarded
        self._may_rest, self._guards = may_rest, {}
        self._identities = list(map(compat.identity, params))
        self._handles, self._tables = [[] for _ in params], [{} for _ in params]
        self._counts, self.with_others = [0] * len(params), set()
        for index in range(len(params)):
            self._attach(index)

    def _attach(self, index: int) -> None:
        param, handles, owner = self._params[index], self._handles[index], self._arrivals.owner()
        while handles:
            handles.pop().remove()
        others = list(compat.post_accumulate_hooks(param) or ())
        self.with_others.discard(index)
        self.with_others.update([index] if others else ())
        tell = uncompiled(_tell) if others or index in self._told else setitem
        with _trainable(param):
            hook = partial(tell, self._arrivals, index)
            handles.append(param.register_post_accumulate_grad_hook(hook))
            # One of these also ties the owner to the model, so that it does not end at a
            # different time on each rank.
            if index in self._guarded:
                guard = compat.unserializable_hook(partial(uncompiled(_guard), owner, index))
                handles.append(param.register_hook(guard))
                if index in self._may_rest:
                    self._guards[index] = compat.tensor_hooks(param), handles[-1].id, guard
        table = self._tables[index] = compat.post_accumulate_hooks(param)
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
        if list(map(compat.identity, self._params)) == self._identities:
            return False
        for index in range(len(self._params)):
            self.follow_swap(index)
        return True

    def follow_swap(self, index: int) -> None:
        if (
            index < len(self._params)
            and compat.identity(self._params[index]) != self._identities[index]
        ):
            param = self._params[index]
            self._identities[index] = compat.identity(param)
            compat.forget_hooks(param, OrderedDict)
            self._attach(index)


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
