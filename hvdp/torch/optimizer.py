"""`DistributedOptimizer`: makes an existing optimizer step on gradients reduced over the ranks."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdp import lonely
from hvdp.adapter import Adasum, Average, ProcessSet, Sum, global_process_set
from hvdp.compression import Compression
from hvdp.compression.catalogue import make_hook
from hvdp.compression.checkpoints import consolidate
from hvdp.gradients.arguments import checked_count, choose_groups, require_positive
from hvdp.gradients.reducer import GradientReducer
from hvdp.torch import compat
from hvdp.torch.feedback import attach
from hvdp.torch.grads import GradHooks
from hvdp.torch.sharding import ShardedUpdate
from hvdp.torch.sync_batch_norm import adopt_for, refuse_late_layers
from hvdp.torch.tensors import never_compiled, to_array, to_tensor
from hvdp.torch.updates import AdasumUpdate, Update

__all__ = ["DistributedOptimizer"]


class ParameterRegistry:
    """Connects an optimizer's parameters, as they are now, with the hooks that own them."""

    def __init__(self, hooks: GradHooks, names: dict[Tensor, str], update: Update | None) -> None:
        self.hooks = hooks
        self.update = update
        self.op = Adasum if isinstance(update, AdasumUpdate) else hooks.reducer.op
        self._has_stepped = False
        self.skipping = 0
        """The depth of `skip_synchronize()`."""
        self._given_names = names
        self._groups: list[list[Tensor]] = []
        self._has_scalars = False
        self._owners: list[GradHooks] = []
        self._transfers = -1

    def stepping(self, optimizer: Optimizer) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            if self.hooks.reducer.is_bound:
                refuse_late_layers(optimizer, self.hooks.reducer.process_set)

    def skip(self, levels: int) -> None:
        self.skipping += levels

    def _has_changed(self, optimizer: Optimizer) -> bool:
        groups = [group["params"] for group in optimizer.param_groups]
        if self._has_scalars:
            return list(map(id, chain(*groups))) != list(map(id, chain(*self._groups)))
        # Lists compare by identity first, at no cost. Only scalars could then be found equal.
        try:
            return groups != self._groups
        except (RuntimeError, ValueError):
            return True

    def owners(self, optimizer: Optimizer) -> list[GradHooks]:
        if self._has_changed(optimizer):
            known = set(chain.from_iterable(self._groups))
            self._groups = [list(group["params"]) for group in optimizer.param_groups]
            self._has_scalars = any(
                not is_lazy(param) and param.numel() == 1 for param in chain(*self._groups)
            )
            self._given_names = parameter_names(optimizer, self._given_names)
            self.hooks.serve(
                {
                    param: name
                    for param, name in self._given_names.items()
                    if param not in known or GradHooks.owner(param) in (None, self.hooks)
                }
            )
        if self._transfers != GradHooks.transfers:
            self._transfers = GradHooks.transfers
            owners = dict.fromkeys(map(GradHooks.owner, chain(*self._groups)))
            self._owners = [owner for owner in owners if owner is not None and self.op != Adasum]
        return self._owners


class _DistributedOptimizer(Optimizer):
    """What `DistributedOptimizer` adds to an optimizer's class."""

    _hvdp: ParameterRegistry

    op = property(lambda self: self._hvdp.op)
    process_set = property(lambda self: self._hvdp.hooks.reducer.process_set)
    sparse_as_dense = property(lambda self: self._hvdp.hooks.reducer.sparse_as_dense)
    gradient_predivide_factor = property(lambda self: self._hvdp.hooks.reducer.predivide)
    pending_count = property(lambda self: self._hvdp.hooks.pending_count)

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvdp.hooks.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce in every `passes`-th backward pass, counting from now."""
        passes = require_positive("backward_passes_per_step", passes)
        for hooks in {self._hvdp.hooks, *self._hvdp.owners(self)}:
            hooks.count_passes_anew(passes)

    @never_compiled
    def synchronize(self) -> None:
        """Make every `.grad` hold the reduced gradient. Nothing is reduced twice.

        A rank needs this before it reads gradients only if it ran fewer backward passes than
        `backward_passes_per_step`, or none, or set the gradients by hand.
        """
        for hooks in self._hvdp.owners(self):
            hooks.synchronize()

    @never_compiled
    def add_count(self, count: SupportsFloat) -> None:
        """The next backward pass is of a loss that is summed over so many samples or tokens.

        The reduced gradient is then the sum over all ranks and passes, divided by the total count.
        If one rank calls this before a pass, all must; a rank without data gives 0.
        """
        if self.op != Average:
            raise ValueError("add_count() makes the gradient a mean, so it needs op=Average.")
        count = checked_count(count.detach() if isinstance(count, Tensor) else count)
        for hooks in self._hvdp.owners(self):
            hooks.add_count(count)

    @never_compiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the reduced gradients by their joint norm, and return that. All ranks call."""
        if not float(norm_type) > 0:
            raise ValueError(f"norm_type must be above 0, not {norm_type!r}.")
        self._hvdp.owners(self)
        scatter = self._hvdp.hooks.scatter
        wish = f"clipping to {max_norm} in the norm {norm_type}"
        if scatter and self._hvdp.hooks.agree(wish, None, stepping=False):
            return scatter.clip(float(max_norm), float(norm_type))
        self.synchronize()
        params = dict.fromkeys(param for group in self.param_groups for param in group["params"])
        return torch.nn.utils.clip_grad_norm_(list(params), max_norm, norm_type)

    def wait_for_weights(self) -> None:
        """With `shard_gradients`, return once the weights of the last step have all arrived.

        Any use of a weight from Python waits by itself. This involves no other rank's script.
        """
        if self._hvdp.update is not None:
            self._hvdp.update.wait_for_weights()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, `step()` takes the gradients as they are."""
        self._hvdp.skip(1)
        try:
            yield
        finally:
            self._hvdp.skip(-1)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, backward passes only accumulate locally, so one rank may run them alone."""
        owners = self._hvdp.owners(self)
        for hooks in owners:
            hooks.pause(1)
        try:
            yield
        finally:
            for hooks in owners:
                hooks.pause(-1)

    @never_compiled
    def _reduce(self, owners: Sequence[GradHooks]) -> None:
        for hooks in owners:
            if hooks is self._hvdp.hooks and hooks.scatter and hooks.scatter.is_open:
                continue  # the update finds out whether the shares will do
            if not self._hvdp.skipping:
                hooks.synchronize(stepping=True)
            hooks.await_stragglers()

    @never_compiled
    def _stepped(self, owners: Sequence[GradHooks], updated: bool = True) -> None:
        for hooks in owners:
            hooks.stepped(updated)

    def _with_reduction(self, closure: Callable[[], Any], owners: Sequence[GradHooks]) -> Any:
        calls = 0

        def reduced_closure() -> Any:
            nonlocal calls
            if calls:
                self._stepped(owners, updated=False)
            calls += 1
            loss = closure()
            self._reduce(owners)
            # A line search decides on the loss, and all ranks must decide alike.
            return _reduced_loss(loss, owners[0]) if owners and not owners[0].paused else loss

        return reduced_closure

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Finish the reduction and step. All ranks call it equally often."""
        owners = self._hvdp.owners(self)
        if callable(closure):
            closure = self._with_reduction(closure, owners)
        else:
            self._reduce(owners)
        self._hvdp.stepping(self)
        if self._hvdp.update is not None:
            result = self._step_with_update(closure)
        elif closure is not None or args:
            result = super().step(closure, *args, **kwargs)
        else:
            result = super().step(**kwargs)
        self._stepped(owners)
        return result

    setattr(step, compat.RUNS_STEP_HOOKS, True)  # or torch would run the step hooks twice

    @never_compiled
    @compat.with_step_hooks
    def _step_with_update(self, closure: Any) -> Any:
        """The step hooks run around this, rather than around the local step, to see the result."""
        update = self._hvdp.update
        assert update is not None
        local_step = type(self).__bases__[1].step  # type: ignore[attr-defined]
        while getattr(local_step, compat.RUNS_STEP_HOOKS, False):
            local_step = local_step.__wrapped__
        with torch.enable_grad():
            loss = None if closure is None else closure()
        update.apply(self, update.reducer.bind(), lambda: local_step(self))
        return loss

    def state_dict(self) -> dict[str, Any]:
        if self._hvdp.update is not None:
            self._hvdp.update.require_whole(self)
        return super().state_dict()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for hooks in self._hvdp.owners(self):
            hooks.clearing()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._hvdp.owners(self)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Make `state_dict()` on rank `to` (None: on all) resume exactly. All ranks call.

        That gathers what error feedback still owes, and a sharded state. The latter arrives on
        every rank, and stays until the next step.
        """
        if self._hvdp.update is not None:
            self._hvdp.update.consolidate(self)
        consolidate(self._hvdp.hooks.reducer, to)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for hooks in self._hvdp.owners(self):
            hooks.drop_round()
        super().load_state_dict(*args, **kwargs)
        if self._hvdp.update is not None:
            self._hvdp.update.forget()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._hvdp.update is not None:
            self._hvdp.update.require_whole(self)
        # A copy is the plain optimizer: it starts no reductions, and loads without hvdp.
        state = {key: value for key, value in self.__getstate__().items() if key != "_hvdp"}
        state[lonely.WRAPPED_IN] = lonely.PROCESS  # so that another rank does not step it unwrapped
        return copyreg._reconstructor, (type(self).__bases__[1], object, None), state  # type: ignore[attr-defined]


@never_compiled
def _reduced_loss(loss: Any, hooks: GradHooks) -> Any:
    is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
    value = loss.item() if is_tensor else float(loss) if isinstance(loss, int | float) else None
    losses, count = hooks.share_loss(value), hooks.total_count
    if value is None or not (losses or count):
        return loss
    total = sum(losses or [value]) / (count or (1 if hooks.reducer.op == Sum else len(losses)))
    return torch.full_like(loss, total) if is_tensor else total


@functools.cache
def _distributed_class(base: type[Optimizer]) -> type[_DistributedOptimizer]:
    # Lightning and others know a wrapped optimizer by "horovod" in its type's name.
    namespace = {"__module__": "horovod.torch.optimizer", "__doc__": base.__doc__}
    return type(base.__name__, (_DistributedOptimizer, base), namespace)


def _follow_new_class(optimizer: Optimizer) -> None:
    """A scheduler puts a `step` on the instance that would bypass the class's new one."""
    patched = vars(optimizer).get("step")
    if patched is None or not hasattr(patched, compat.SCHEDULER_MARK):
        return

    @functools.wraps(patched)
    def step(*args: Any, **kwargs: Any) -> Any:
        setattr(optimizer, compat.HAS_STEPPED, True)
        return type(optimizer).step(optimizer, *args, **kwargs)

    vars(optimizer)["step"] = step


def parameter_names(optimizer: Optimizer, given: dict[Tensor, str]) -> dict[Tensor, str]:
    """A name for each parameter that can have a gradient."""
    return {
        param: given.get(param, f"allreduce.noname.{number}.{index}")
        for number, group in enumerate(optimizer.param_groups)
        for index, param in enumerate(group["params"])
        if param.dtype.is_floating_point or param.dtype.is_complex
    }


def given_names(optimizer: Optimizer, named_parameters: Iterable[Any] | None) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    names: dict[Tensor, str] = {}
    seen = set()
    for pair in named_parameters:
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise ValueError(
                "named_parameters must yield (name, parameter) pairs, as model.named_parameters() "
                f"does, but gave a {type(pair).__name__}."
            )
        name, param = pair
        if name in seen:
            raise ValueError(
                f"named_parameters has {name!r} twice. Give each model's names a prefix."
            )
        seen.add(name)
        names.setdefault(param, str(name))
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"Parameter {index} of group {number} is not in named_parameters. "
                    "Add it, or leave named_parameters out."
                )
    return names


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
    shard_gradients: bool = False,
) -> Any:
    """Make `optimizer` distributed and return it, with its state and its schedulers intact.

    Gradients are reduced during `backward()`, and `.grad` holds the result when it returns (on
    the last of `backward_passes_per_step` passes, which are summed). Every member of
    `process_set` wraps the same optimizers in the same order. Weights are not broadcast.

    With `shard_optimizer`, each rank keeps the state for, and updates, its share of the weights.
    With `shard_gradients`, it also receives only that share of the gradients, and the new weights
    arrive during the next forward pass.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    passes = require_positive("backward_passes_per_step", backward_passes_per_step)
    groups = choose_groups(num_groups, groups, lambda member: isinstance(member, Tensor))
    names = parameter_names(optimizer, given_names(optimizer, named_parameters))
    shard_optimizer = shard_optimizer or shard_gradients
    if op == Adasum and (shard_optimizer or gradient_predivide_factor != 1.0):
        raise ValueError(
            "With op=Adasum every rank steps on its own gradients, so it goes with neither "
            "shard_optimizer nor gradient_predivide_factor."
        )
    reducer = GradientReducer(
        next(iter(names.values()), "none"),
        process_set,
        Average if op == Adasum else op,
        gradient_predivide_factor,
        make_hook(compression, to_tensor, to_array),
        sparse_as_dense,
    )
    update: Update | None = AdasumUpdate(reducer, optimizer, compression) if op == Adasum else None
    hooks = GradHooks(reducer, groups)
    update = ShardedUpdate(hooks, optimizer, shard_gradients) if shard_optimizer else update
    reducer.bind()
    if op == Adasum:  # it reduces no gradients, and only keeps other optimizers off them
        hooks.pause(1)
    if isinstance(optimizer, _DistributedOptimizer) and optimizer._hvdp.update is not None:
        optimizer._hvdp.update.consolidate(optimizer)
    attach(optimizer, reducer.hook)
    if not isinstance(optimizer, _DistributedOptimizer):
        optimizer.__class__ = _distributed_class(type(optimizer))  # type: ignore[arg-type]
        _follow_new_class(optimizer)
    assert isinstance(optimizer, _DistributedOptimizer)
    optimizer._hvdp = ParameterRegistry(hooks, names, update)
    optimizer.set_backward_passes_per_step(passes)
    adopt_for(optimizer, names, process_set)
    return optimizer
