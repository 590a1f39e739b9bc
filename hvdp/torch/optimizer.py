"""`DistributedOptimizer`: makes an existing optimizer step on gradients reduced over the ranks."""

from __future__ import annotations

import copyreg
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal, SupportsFloat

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
from hvdp.gradients.protocol import STEP, SYNCHRONIZE
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.registry import JoinPart
from hvdp.torch import compat
from hvdp.torch.functions import allgather_object, broadcast_optimizer_state, broadcast_parameters
from hvdp.torch.grads.feedback import attach
from hvdp.torch.grads.sync import GradientSync, owners
from hvdp.torch.model_state import module_behind
from hvdp.torch.own_parts import OwnParts
from hvdp.torch.replica import TorchReplica
from hvdp.torch.sharding.spread_state import refuse_access
from hvdp.torch.sharding.update import ShardedUpdate, spread_entries
from hvdp.torch.sync_batch_norm import adopt_for, refuse_late_layers
from hvdp.torch.tensors import never_compiled, to_array, to_tensor
from hvdp.torch.updates import AdasumUpdate, Update

__all__ = ["DistributedOptimizer"]


class ParameterRegistry:
    """Connects an optimizer's parameters, as they are now, with the syncs that own them."""

    def __init__(
        self,
        sync: GradientSync,
        names: dict[Tensor, str],
        replica: TorchReplica,
        update: Update | None,
    ) -> None:
        self.sync, self.replica, self.update = sync, replica, update
        self.parts = OwnParts(sync.reducer, update if isinstance(update, ShardedUpdate) else None)
        self.op = Adasum if isinstance(update, AdasumUpdate) else sync.reducer.op
        self.skipping = 0
        """The depth of `skip_synchronize()`."""
        self._has_stepped = self._has_scalars = False
        self._names = names
        self._groups: list[list[Tensor]] = []
        self._owners: list[GradientSync] = []
        self._transfers = -1

    def stepping(self, optimizer: Optimizer) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            if self.sync.reducer.is_bound:
                refuse_late_layers(optimizer, self.sync.reducer.process_set)

    def _keeps_known_groups(self, groups: list[list[Tensor]]) -> bool:
        groups = groups[: len(self._groups)]
        if self._has_scalars:
            return list(map(id, chain(*groups))) == list(map(id, chain(*self._groups)))
        # Lists compare by identity first, at no cost. Only scalars could then be found equal.
        try:
            return groups == self._groups
        except (RuntimeError, ValueError):
            return False

    def follow(self, optimizer: Optimizer, has_only_added: bool = False) -> None:
        """Catch up with the optimizer's groups."""
        groups, known = optimizer.param_groups, set[Tensor]()
        is_kept = has_only_added or self._keeps_known_groups([group["params"] for group in groups])
        if is_kept and len(groups) == len(self._groups):
            return
        if not is_kept:
            known, self._groups, self._has_scalars = set(chain(*self._groups)), [], False
        names = parameter_names(groups, self._names, first=len(self._groups))
        self._names |= names
        self._groups += [list(group["params"]) for group in groups[len(self._groups) :]]
        self._has_scalars |= any(not is_lazy(param) and param.numel() == 1 for param in names)
        if is_kept:
            self.sync.serve_also(
                {p: name for p, name in names.items() if owners.of(p) is not self.sync}
            )
            return
        self._names = names
        is_ours = (None, self.sync)
        self.sync.serve(
            {p: n for p, n in names.items() if p not in known or owners.of(p) in is_ours}
        )

    def owners(self, optimizer: Optimizer) -> list[GradientSync]:
        self.follow(optimizer)
        if self._transfers != owners.transfers:
            self._transfers = owners.transfers
            found = dict.fromkeys(map(owners.of, chain(*self._groups))) if self.op != Adasum else {}
            self._owners = [each for each in {**found, self.sync: None} if each is not None]
        return self._owners


class _Joining(JoinPart):
    def __init__(self, optimizer: Optimizer, sync: GradientSync, replica: TorchReplica) -> None:
        self._optimizer, self._sync, self._replica = weakref.ref(optimizer), sync, replica

    def before(self) -> None:
        with compat.without_subclasses():
            self._sync.settle()

    def catch_up(self, root_rank: int) -> None:
        broadcast_parameters(self._replica.tensors(), root_rank)
        optimizer = self._optimizer()
        has_state = optimizer is not None and not isinstance(optimizer, torch.optim.LBFGS)
        if all(allgather_object(has_state)) and optimizer is not None:
            broadcast_optimizer_state(optimizer, root_rank)


class _DistributedOptimizer(Optimizer):
    """What `DistributedOptimizer` adds to an optimizer's class."""

    _hvdp: ParameterRegistry

    op = property(lambda self: self._hvdp.op)
    process_set = property(lambda self: self._hvdp.sync.reducer.process_set)
    sparse_as_dense = property(lambda self: self._hvdp.sync.reducer.plan.sparse_as_dense)
    gradient_predivide_factor = property(
        lambda self: self._hvdp.sync.reducer.plan.gradient_predivide_factor
    )
    pending_count = property(lambda self: self._hvdp.sync.exchange.counts.pending)

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvdp.sync.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce in every `passes`-th backward pass, counting from now."""
        passes = require_positive("backward_passes_per_step", passes)
        for sync in self._hvdp.owners(self):
            sync.passes_per_step, sync.passes = passes, 0

    @never_compiled
    def synchronize(self) -> None:
        """Make every `.grad` hold the reduced gradient. Nothing is reduced twice.

        A rank needs this before it reads gradients only if it ran fewer backward passes than
        `backward_passes_per_step`, or none, or set the gradients by hand.
        """
        for sync in self._hvdp.owners(self) if self.op != Adasum else ():
            sync.close(SYNCHRONIZE, whole=True)

    @never_compiled
    def add_count(self, count: SupportsFloat) -> None:
        """The next backward pass is of a loss that is summed over so many samples or tokens.

        The reduced gradient is then the sum over all ranks and passes, divided by the total count.
        If one rank calls this before a pass, all must; a rank without data gives 0.
        """
        if self.op != Average:
            raise ValueError("add_count() makes the gradient a mean, so it needs op=Average.")
        count = checked_count(count.detach() if isinstance(count, Tensor) else count)
        for sync in self._hvdp.owners(self):
            sync.exchange.counts.add(count)

    @never_compiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the reduced gradients by their joint norm, and return that. All ranks call."""
        return clip_grad_norm_([self], max_norm, norm_type)

    def wait_for_weights(self) -> None:
        """With `shard_gradients`, return once the weights of the last step have all arrived.

        Any use of a weight from Python waits by itself. This involves no other rank's script.
        """
        if self._hvdp.update is not None:
            self._hvdp.update.wait_for_weights()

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
        syncs = self._hvdp.owners(self)
        for sync in syncs:
            sync.pause(1)
        try:
            yield
        finally:
            for sync in syncs:
                sync.pause(-1)

    @never_compiled
    def _reduce(self, syncs: Sequence[GradientSync], loss: Any = None) -> Any:
        """Returns the loss of all ranks, since a line search decides on it."""
        self.wait_for_weights()
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        value = loss.item() if is_tensor else float(loss) if isinstance(loss, int | float) else None
        own, outcome = self._hvdp.sync, None
        for sync in syncs:
            # A sharded update can use only the shares that it has dealt out itself.
            found = sync.close(STEP, sync is not own, bool(self._hvdp.skipping), value)
            outcome = found if sync is own else outcome
        comm, total = own.reducer.comm, own.exchange.counts.total
        if comm is not None and outcome is not None and len(outcome.reports) == comm.size:
            self._hvdp.replica.share_statistics(comm, own.reducer.name)
        if value is None or self.op == Adasum or not (outcome or total):
            return loss
        sent = [each.loss for each in outcome.reports.values()] if outcome else [value]
        losses = [each for each in sent if each is not None]
        value = sum(losses) / (total or (1 if self.op == Sum else len(losses)))
        return torch.full_like(loss, value) if is_tensor else value

    @never_compiled
    def _stepped(self, syncs: Sequence[GradientSync]) -> None:
        for sync in syncs:
            sync.stepped()
        self._hvdp.parts.offer()

    def _with_reduction(self, closure: Callable[[], Any], syncs: Sequence[GradientSync]) -> Any:
        calls = 0

        def reduced_closure() -> Any:
            nonlocal calls
            if calls:
                self._stepped(syncs)
            calls += 1
            return self._reduce(syncs, closure())

        return reduced_closure

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Finish the reduction and step. All ranks call it equally often."""
        syncs = self._hvdp.owners(self)
        if callable(closure):
            closure = self._with_reduction(closure, syncs)
        else:
            self._reduce(syncs)
        self._hvdp.stepping(self)
        if self._hvdp.update is not None:
            result = self._step_with_update(closure)
        elif closure is not None or args:
            result = super().step(closure, *args, **kwargs)
        else:
            result = super().step(**kwargs)
        self._stepped(syncs)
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
        """One rank may call it alone. The others hand over their parts while they wait."""
        with self._hvdp.parts.collected(self):
            return super().state_dict()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        super().zero_grad(*args, **kwargs)
        self._cleared()

    @never_compiled
    def _cleared(self) -> None:
        for sync in self._hvdp.owners(self):
            sync.cleared(is_all=sync is self._hvdp.sync)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._hvdp.follow(self, has_only_added=True)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Make `state_dict()` on rank `to` (None: on all) resume exactly. All ranks call.

        That gathers what error feedback still owes, and a sharded state. The latter arrives on
        every rank, and stays until the next step.
        """
        if self._hvdp.update is not None:
            self._hvdp.update.consolidate(self)
        consolidate(self._hvdp.sync.reducer, to)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for sync in self._hvdp.owners(self):
            sync.settle()
            sync.passes = 0
        super().load_state_dict(*args, **kwargs)
        if self._hvdp.update is not None:
            self._hvdp.update.forget()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._hvdp.update is not None and spread_entries(self):
            refuse_access()
        # A copy is the plain optimizer: it starts no reductions, and loads without hvdp.
        state = {key: value for key, value in self.__getstate__().items() if key != "_hvdp"}
        state[lonely.WRAPPED_IN] = lonely.PROCESS  # so that another rank does not step it unwrapped
        return copyreg._reconstructor, (type(self).__bases__[1], object, None), state  # type: ignore[attr-defined]


@never_compiled
def clip_grad_norm_(
    optimizers: Iterable[Optimizer], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Clip the gradients of several optimizers by one norm, and return that. All ranks call."""
    max_norm, norm_type, given = float(max_norm), float(norm_type), dict.fromkeys(optimizers)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type!r}.")
    wrapped = [each for each in given if isinstance(each, _DistributedOptimizer)]
    if len(wrapped) < max(len(given), 1):
        raise ValueError(
            "hvd.clip_grad_norm_() takes a list of DistributedOptimizers. For parameters, use "
            "torch.nn.utils.clip_grad_norm_()."
        )
    norms, grads, whole = list[Tensor](), list[Tensor](), dict[Tensor, None]()
    # One that uses another's parameters makes that one's gradients whole too, so it goes first.
    for each in sorted(wrapped, key=lambda each: -len(each._hvdp.owners(each))):
        update, is_alone = each._hvdp.update, len(each._hvdp.owners(each)) == 1
        scatter = update.scatter if isinstance(update, ShardedUpdate) and is_alone else None
        if scatter and (found := scatter.norm(max_norm, norm_type)) is not None:
            norms.append(found[0])
            grads += found[1]
        else:
            each.synchronize()
            whole |= dict.fromkeys(chain(*(group["params"] for group in each.param_groups)))
    if not norms:
        return torch.nn.utils.clip_grad_norm_(list(whole), max_norm, norm_type)
    if rest := [param.grad.detach() for param in whole if param.grad is not None]:
        norms += compat.foreach.norm(rest, norm_type)
    norm = torch.linalg.vector_norm(torch.stack([n.to(norms[0]) for n in norms]), norm_type)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch has it
    for place in {grad.device for grad in grads + rest}:
        compat.foreach.mul_([g for g in grads + rest if g.device == place], factor.to(place))
    return norm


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


def parameter_names(
    groups: Sequence[dict[str, Any]], given: dict[Tensor, str], first: int = 0
) -> dict[Tensor, str]:
    """A name for each parameter that can have a gradient, from the `first` group on."""
    return {
        param: given.get(param, f"allreduce.noname.{number}.{index}")
        for number, group in enumerate(groups[first:], first)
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
    shard_optimizer: bool | Literal["whole_tensors"] = False,
    shard_gradients: bool = False,
) -> Any:
    """Make `optimizer` distributed and return it, with its state and its schedulers intact.

    Gradients are reduced during `backward()`, and `.grad` holds the result when it returns (on
    the last of `backward_passes_per_step` passes, which are summed). Every member of
    `process_set` wraps the same optimizers in the same order. Weights are not broadcast.

    With `shard_optimizer`, each rank keeps the state for, and updates, its share of the weights.
    "whole_tensors" allows that for any optimizer that updates each tensor by itself.
    With `shard_gradients`, it also receives only that share of the gradients, and the new weights
    arrive during the next forward pass.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    passes = require_positive("backward_passes_per_step", backward_passes_per_step)
    groups = choose_groups(num_groups, groups, lambda member: isinstance(member, Tensor))
    model, given = module_behind(named_parameters), given_names(optimizer, named_parameters)
    names = parameter_names(optimizer.param_groups, given)
    if isinstance(shard_optimizer, str) and shard_optimizer != "whole_tensors":
        raise ValueError(
            f"shard_optimizer is True, False or 'whole_tensors', and not {shard_optimizer!r}."
        )
    by_tensors = isinstance(shard_optimizer, str)
    shard_optimizer = bool(shard_optimizer or shard_gradients)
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
        is_eager=True,
    )
    sync = GradientSync(reducer, groups, is_passive=op == Adasum)
    replica = reducer.replicas.replica = TorchReplica(optimizer, sync.params, given, model, reducer)
    reducer.joining, replica.is_gathered = _Joining(optimizer, sync, replica), shard_optimizer
    update: Update | None = AdasumUpdate(reducer, optimizer, compression) if op == Adasum else None
    if shard_optimizer:
        update = ShardedUpdate(sync, optimizer, shard_gradients, by_tensors)
    reducer.bind()
    if isinstance(optimizer, _DistributedOptimizer) and optimizer._hvdp.update is not None:
        optimizer._hvdp.update.consolidate(optimizer)
    attach(optimizer, reducer.hook)
    if not isinstance(optimizer, _DistributedOptimizer):
        optimizer.__class__ = _distributed_class(type(optimizer))  # type: ignore[arg-type]
        _follow_new_class(optimizer)
    assert isinstance(optimizer, _DistributedOptimizer)
    optimizer._hvdp = ParameterRegistry(sync, names, replica, update)
    optimizer.set_backward_passes_per_step(passes)
    adopt_for(optimizer, names, process_set)
    return optimizer
