"""`DistributedOptimizer`: makes an existing optimizer step on gradients reduced over the ranks."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdp.compression import Compression
from hvdp.compression.catalogue import make_reducer
from hvdp.compression.checkpoints import consolidate
from hvdp.core.arguments import choose_groups, require_positive
from hvdp.core.gradients import GradientExchange
from hvdp.core.ops import Adasum, Average, Sum
from hvdp.core.process_sets import ProcessSet, global_process_set
from hvdp.torch.feedback import attach
from hvdp.torch.sharding import ShardedUpdate
from hvdp.torch.sync import GradientSync
from hvdp.torch.sync_batch_norm import adopt_for
from hvdp.torch.tensors import never_compiled, to_array, to_tensor
from hvdp.torch.updates import AdasumUpdate, Update
from hvdp.torch.wiring import Wiring, given_names, parameter_names

__all__ = ["DistributedOptimizer"]


class _Distributed(Optimizer):
    """What `DistributedOptimizer` adds to an optimizer's class."""

    _hvdp: Wiring

    op = property(lambda self: self._hvdp.op)
    process_set = property(lambda self: self._hvdp.sync.exchange.process_set)
    sparse_as_dense = property(lambda self: self._hvdp.sync.exchange.sparse_as_dense)
    gradient_predivide_factor = property(lambda self: self._hvdp.sync.exchange.predivide)

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvdp.sync.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce in every `passes`-th backward pass, counting from now."""
        passes = require_positive("backward_passes_per_step", passes)
        for sync in {self._hvdp.sync, *self._hvdp.syncs(self)}:
            sync.passes_per_step, sync.passes = passes, 0

    @never_compiled
    def synchronize(self) -> None:
        """Make every `.grad` hold the reduced gradient. Nothing is reduced twice.

        A rank needs this before it reads gradients only if it ran fewer backward passes than
        `backward_passes_per_step`, or none, or set the gradients by hand.
        """
        for sync in self._hvdp.syncs(self):
            sync.synchronize()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, `step()` takes the gradients as they are."""
        self._hvdp.skipping += 1
        try:
            yield
        finally:
            self._hvdp.skipping -= 1

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, backward passes only accumulate locally, so one rank may run them alone."""
        syncs = self._hvdp.syncs(self)
        for sync in syncs:
            sync.paused += 1
        try:
            yield
        finally:
            for sync in syncs:
                sync.paused -= 1

    @never_compiled
    def _reduce(self, syncs: Sequence[GradientSync]) -> None:
        for sync in syncs:
            if not self._hvdp.skipping:
                sync.synchronize(stepping=True)
            sync.await_stragglers()

    @never_compiled
    def _stepped(self, syncs: Sequence[GradientSync], updated: bool = True) -> None:
        for sync in syncs:
            sync.stepped(updated)

    def _with_reduction(self, closure: Callable[[], Any], syncs: Sequence[GradientSync]) -> Any:
        calls = 0

        def reduced_closure() -> Any:
            nonlocal calls
            if calls:
                self._stepped(syncs, updated=False)
            calls += 1
            loss = closure()
            self._reduce(syncs)
            # A line search decides on the loss, and all ranks must decide alike.
            return _reduced_loss(loss, syncs[0]) if syncs and not syncs[0].paused else loss

        return reduced_closure

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Finish the reduction and step. All ranks call it equally often."""
        syncs = self._hvdp.syncs(self)
        if callable(closure):
            closure = self._with_reduction(closure, syncs)
        else:
            self._reduce(syncs)
        if self._hvdp.update is not None:
            result = self._step_with_update(closure)
        elif closure is not None or args:
            result = super().step(closure, *args, **kwargs)
        else:
            result = super().step(**kwargs)
        self._stepped(syncs)
        return result

    step.hooked = True  # type: ignore[attr-defined]  # or torch would run the step hooks twice

    @never_compiled
    @Optimizer.profile_hook_step
    def _step_with_update(self, closure: Any) -> Any:
        """The step hooks run around this, rather than around the local step, to see the result."""
        update = self._hvdp.update
        assert update is not None
        local_step = type(self).__bases__[1].step  # type: ignore[attr-defined]
        while getattr(local_step, "hooked", False):
            local_step = local_step.__wrapped__
        with torch.enable_grad():
            loss = None if closure is None else closure()
        update.apply(self, update.exchange.bind(), lambda: local_step(self))
        return loss

    def state_dict(self) -> dict[str, Any]:
        if self._hvdp.update is not None:
            self._hvdp.update.require_whole(self)
        return super().state_dict()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for sync in self._hvdp.syncs(self):
            sync.clearing()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._hvdp.syncs(self)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Make `state_dict()` on rank `to` (None: on all) resume exactly. All ranks call.

        That gathers what error feedback still owes, and a sharded state. The latter arrives on
        every rank, and stays until the next step.
        """
        if self._hvdp.update is not None:
            self._hvdp.update.consolidate(self)
        consolidate(self._hvdp.sync.exchange, to)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for sync in self._hvdp.syncs(self):
            sync.drop_round()
        super().load_state_dict(*args, **kwargs)
        if self._hvdp.update is not None:
            self._hvdp.update.forget()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._hvdp.update is not None:
            self._hvdp.update.require_whole(self)
        # A copy is the plain optimizer: it starts no reductions, and loads without hvdp.
        state = {key: value for key, value in self.__getstate__().items() if key != "_hvdp"}
        return copyreg._reconstructor, (type(self).__bases__[1], object, None), state  # type: ignore[attr-defined]


@never_compiled
def _reduced_loss(loss: Any, sync: GradientSync) -> Any:
    is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
    value = loss.item() if is_tensor else float(loss) if isinstance(loss, int | float) else None
    losses = sync.share_loss(value)
    if not losses or value is None:
        return loss
    total = sum(losses) / (1 if sync.exchange.op == Sum else len(losses))
    return torch.full_like(loss, total) if is_tensor else total


@functools.cache
def _distributed_class(base: type[Optimizer]) -> type[_Distributed]:
    # Lightning and others know a wrapped optimizer by "horovod" in its type's name.
    namespace = {"__module__": "horovod.torch.optimizer", "__doc__": base.__doc__}
    return type(base.__name__, (_Distributed, base), namespace)


def _follow_new_class(optimizer: Optimizer) -> None:
    """A scheduler puts a `step` on the instance that would bypass the class's new one."""
    patched = vars(optimizer).get("step")
    if patched is None or not hasattr(patched, "_wrapped_by_lr_sched"):
        return

    @functools.wraps(patched)
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True  # type: ignore[attr-defined]
        return type(optimizer).step(optimizer, *args, **kwargs)

    vars(optimizer)["step"] = step


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    shard_optimizer: bool = False,
) -> Any:
    """Make `optimizer` distributed and return it, with its state and its schedulers intact.

    Gradients are reduced during `backward()`, and `.grad` holds the result when it returns (on
    the last of `backward_passes_per_step` passes, which are summed). Every member of
    `process_set` wraps the same optimizers in the same order. Weights are not broadcast.

    With `shard_optimizer`, each rank keeps the state for, and updates, its share of the weights.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    passes = require_positive("backward_passes_per_step", backward_passes_per_step)
    groups = choose_groups(num_groups, groups, lambda member: isinstance(member, Tensor))
    names = parameter_names(optimizer, given_names(optimizer, named_parameters))
    if op == Adasum and (shard_optimizer or gradient_predivide_factor != 1.0):
        raise ValueError(
            "With op=Adasum every rank steps on its own gradients, so it goes with neither "
            "shard_optimizer nor gradient_predivide_factor."
        )
    exchange = GradientExchange(
        next(iter(names.values()), "none"),
        process_set,
        Average if op == Adasum else op,
        gradient_predivide_factor,
        make_reducer(compression, to_tensor, to_array),
        sparse_as_dense,
    )
    update: Update | None = AdasumUpdate(exchange, optimizer, compression) if op == Adasum else None
    update = ShardedUpdate(exchange, optimizer) if shard_optimizer else update
    exchange.bind()
    sync = GradientSync(exchange, groups)
    sync.paused += op == Adasum  # for good; it only keeps other optimizers off the gradients
    if isinstance(optimizer, _Distributed) and optimizer._hvdp.update is not None:
        optimizer._hvdp.update.consolidate(optimizer)
    attach(optimizer, exchange)
    if not isinstance(optimizer, _Distributed):
        optimizer.__class__ = _distributed_class(type(optimizer))  # type: ignore[arg-type]
        _follow_new_class(optimizer)
    assert isinstance(optimizer, _Distributed)
    optimizer._hvdp = Wiring(sync, names, update)
    optimizer.set_backward_passes_per_step(passes)
    adopt_for(optimizer, names, process_set)
    return optimizer
