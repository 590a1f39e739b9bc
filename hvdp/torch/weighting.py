"""Weights each rank's gradients by its part of the batch that a prepared loader has dealt.

The loss is a mean over the rank's own samples, and the optimizer averages over the ranks. So a rank
with n of a batch's B samples needs the factor N * n / B. Hooks on the parameters apply it to each
backward pass by itself, which keeps accumulation right. They exist only while the parts are uneven.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvdp.adapter import Sum, global_process_set, runtime
from hvdp.gradients.registry import registry
from hvdp.torch import compat
from hvdp.torch.grads import counts
from hvdp.torch.grads.autograd import trainable, uncompiled
from hvdp.torch.grads.sync import GradientSync, owners
from hvdp.torch.model_state import outer_loops, shown_models

Factors = tuple[float, ...] | None
"""One for each rank, or None if the parts are even."""


class Dealt:
    """The latest batches of one loader. A loop that reads ahead trains on an earlier one."""

    def __init__(self, reads_ahead: bool | None = None) -> None:
        self.reads_ahead = reads_ahead
        """What the script has told `prepare`."""
        self.factors: deque[Factors] = deque(maxlen=1024)
        self.unused = 0
        """How many batches have come since the last backward pass."""
        self.ahead = 0
        """The most by which the loop has been seen to read ahead."""
        self.lead: int | None = None
        """How many batches the loop had to spare at its first pass: read ahead, or left out."""
        self.waiting = 0
        """How many of the latest batches the loop has yet to train on."""
        self.is_open = self.has_trained = self.has_passes = False
        self.first_batches: Sequence[weakref.ref[Tensor]] = ()
        """Of an epoch that has ended, if it would be wrong to train on its batches again."""

    @property
    def is_early(self) -> bool:
        """Whether a pass may be on the batch before the latest."""
        return bool(self.lead) and self.reads_ahead is not False

    def candidates(self) -> set[Factors]:
        return set(islice(reversed(self.factors), max(self.ahead + 1, self.unused)))


class _Weighting:
    """The training thread uses it between backward passes, and autograd's threads during one."""

    def __init__(self) -> None:
        self.has_stand_in = False
        """Whether this rank has no sample of the latest batch, and computes on another rank's."""
        self._loaders: weakref.WeakKeyDictionary[Dealt, None] = weakref.WeakKeyDictionary()
        self._is_settled = self._is_even = True
        """Whether no batch awaits its pass, and whether none in use is uneven."""
        self._current: set[Factors] = set()
        """Those of the batches that the last pass may have been on."""
        self._engine: weakref.ref[object] | None = None
        self._syncs: list[weakref.ref[GradientSync]] = []
        self._transfers = self._steps = -1
        self._hooks: list[RemovableHandle] = []

    def _follow(self) -> list[GradientSync]:
        """Catch up with the job and with the optimizers, and return the latter."""
        if self._engine is None or self._engine() is not runtime.engine():
            self._engine, self._current = weakref.ref(runtime.engine()), set()
            self._loaders.clear()
            self.has_stand_in = False
        if self._transfers != owners.transfers:
            self._transfers = owners.transfers
            self._syncs = [
                weakref.ref(sync)
                for sync in owners.all()
                if sync.reducer.process_set is global_process_set and not sync.is_passive
            ]
            self._unhook()
        return [sync for reference in self._syncs if (sync := reference()) is not None]

    def _count_steps(self) -> bool:
        """A loop on autograd.grad() has steps, but no passes. Says if there is an optimizer."""
        has_optimizer = bool(self._follow() or outer_loops)
        if self._steps != (steps := registry().steps_taken.total()):
            self._steps = steps
            self.settle(is_pass=False)
        return has_optimizer

    def is_training(self, loader: Dealt, is_first: bool) -> bool:
        """Whether the loop that asks for a batch now will run a backward pass on it."""
        is_likely = self._count_steps() and is_first and not is_evaluating()
        return torch.is_grad_enabled() and (loader.has_trained or is_likely)

    def untrained(self, loader: Dealt) -> int:
        """How many of the latest batches a resumed loop must get again."""
        if loader.waiting and self._engine and self._engine() is runtime.current():
            self._count_steps()
        lead = loader.waiting - 1 if loader.lead is None else loader.lead
        lead = 0 if loader.reads_ahead is False else lead
        if loader.waiting and lead > bool(loader.reads_ahead):
            raise ValueError(
                "The loop took several batches before its first backward pass, so hvdp cannot tell "
                "where it must resume. Give prepare() reads_ahead=True if it keeps one batch for "
                "the next pass, or reads_ahead=False if it keeps none. To load further ahead, use "
                "the DataLoader's num_workers and prefetch_factor."
            )
        return min(loader.waiting, 1 + max(lead, 0))

    def begin(self, loader: Dealt) -> None:
        self._follow()
        if loader not in self._loaders or not (loader.has_trained or loader.waiting):
            loader.factors.clear()
        loader.unused, loader.is_open, loader.has_trained = loader.waiting, True, False
        loader.first_batches, self._is_even = (), False

    def deal(self, loader: Dealt, parts: Sequence[int], is_training: bool) -> None:
        """The ranks have got so many samples each. Call `is_training` first."""
        if is_training or (loader.waiting and torch.is_grad_enabled()):
            loader.waiting += loader.has_trained or bool(shown_models(runtime.communicator()))
        else:
            loader.waiting = 0
        if not torch.is_grad_enabled():
            return
        scale, is_even = len(parts) / (sum(parts) or 1), min(parts) == max(parts)
        loader.factors.append(None if is_even else tuple(n * scale for n in parts))
        loader.unused, self.has_stand_in = loader.unused + 1, not parts[runtime.rank()]
        self._loaders[loader], self._is_settled = None, False
        if not (is_even and self._is_even):
            self._place_hooks()

    def _place_hooks(self) -> None:
        syncs = self._follow()
        in_use = (each for each in self._loaders if each.is_open or each.unused or each.ahead)
        self._is_even = not (any(self._current) or any(any(each.candidates()) for each in in_use))
        if self._is_even:
            self._unhook()
        elif not self._hooks:
            for sync in syncs:
                self._hook(sync)

    def end(self, loader: Dealt) -> None:
        """Its epoch is over, so what the script trains on next may come from elsewhere."""
        loader.is_open = False
        if loader.has_trained and not (loader.unused or loader.ahead):
            self._current, self.has_stand_in = set(), False
            self._place_hooks()

    def settle(self, is_pass: bool = True) -> None:
        """A backward pass is running, on the batches that have come since the last one."""
        if self._is_settled:
            return
        loaders = list(self._loaders)
        fresh = [each for each in loaders if each.unused]
        # A loader that has come and gone meanwhile was for evaluation, if there is another.
        if used := [each for each in fresh if each.is_open] or fresh:
            self._current = set().union(*(each.candidates() for each in used))
        for each in loaders:
            if each.is_open and each.unused:
                each.ahead, each.has_trained = max(each.ahead, each.unused - 1), True
                each.lead = each.unused - 1 if each.lead is None else each.lead
            each.unused, each.has_passes = 0, each.has_passes or is_pass
            # Where there are passes, a step may well come after the next batch was taken.
            if is_pass or not each.has_passes:
                each.waiting = min(each.waiting, int(each.is_open and each.is_early))
        self._is_settled = not any(each.waiting for each in loaders)

    def _own(self, is_sum: bool) -> float:
        if self._engine is None or self._engine() is not runtime.current():
            return 1.0
        self.settle()
        found = {tuple(map(bool, each)) if each and is_sum else each for each in self._current}
        if len({None if each and min(each) == max(each) else each for each in found}) > 1:
            raise ValueError(
                "The loop took several batches from prepared loaders before this backward pass, "
                "and they are divided differently among the ranks, so hvdp cannot tell how to "
                "weight it. Take one batch for each pass, and evaluate under torch.no_grad(). Or "
                "use drop_last=True with one batch size, or sum the loss and call add_count()."
            )
        factors = next(iter(found), None)
        return float(factors[runtime.rank()]) if factors else 1.0

    def weigh(self, owner: weakref.ref[GradientSync], index: int, grad: Tensor | None) -> object:
        if grad is None or (sync := owner()) is None:
            return None
        # With create_graph, autograd.grad() serves the rank's own loss, as in a gradient penalty.
        if torch.is_grad_enabled() and not compat.will_accumulate(sync.params.tensors[index]):
            return None
        return _times(grad, self._own(_is_summed(sync)))

    def across_ranks(
        self, collective: Callable[[list[Tensor]], Sequence[Tensor]], grads: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Gradients that go to other ranks would get the factor of the rank where they arrive."""
        if not self._hooks:
            return collective(list(grads))
        is_sum = any(_is_summed(sync) for sync in self._follow() if sync.reducer.is_bound)
        factor = self._own(is_sum or torch.is_grad_enabled())
        results = collective([_times(grad, factor) for grad in grads])
        return [_times(result, factor and 1 / factor) for result in results]

    def before_pass(self, count: counts.ItemCount) -> None:
        if self._hooks and self._transfers != owners.transfers:  # parameters have been added
            self._place_hooks()
        if self._is_settled and self._loaders and not any(each.is_open for each in self._loaders):
            self._refuse_replay()
        self.settle()
        if self._hooks and count.pending:
            count.pending *= self._own(is_sum=True)

    def _refuse_replay(self) -> None:
        for kept in (each.first_batches for each in self._loaders):
            if len(kept) > 1 and all(batch() is not None for batch in kept):
                raise ValueError(
                    "The loop trains on batches that it has kept from an epoch, as "
                    "itertools.cycle(loader) does. They have lost their weights or, after a "
                    "resume, are only a part of the data. Use `while True: yield from loader`."
                )

    def _hook(self, sync: GradientSync) -> None:
        weigh, owner = uncompiled(self.weigh), weakref.ref(sync)
        with compat.without_subclasses():
            for index, param in enumerate(sync.params.tensors):
                with trainable(param):
                    hook = compat.unserializable_hook(partial(weigh, owner, index))
                    self._hooks.append(param.register_hook(hook))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def is_evaluating() -> bool:
    modes = {model.training for model in shown_models(runtime.communicator()).values()}
    return modes == {False} or not torch.is_grad_enabled()


def _is_summed(sync: GradientSync) -> bool:
    count = sync.exchange.counts
    return sync.reducer.op == Sum or count.pending is not None or count.count is not None


def _times(grad: Tensor, factor: float) -> Tensor:
    """A product with 0 would keep what is not finite."""
    return grad if factor == 1 else grad * factor if factor else torch.zeros_like(grad)


weighting = _Weighting()
counts.before_pass.append(weighting.before_pass)
