"""Batch normalisation whose statistics cover the batches of all ranks.

A layer keeps its own `forward`, and its call of `F.batch_norm` is answered here. So a subclass
that adds an activation, or freezes its statistics, behaves as it does in one process.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from hvdp.adapter import ProcessSet, Sum, calls, global_process_set, name_ranks, runtime
from hvdp.errors import StepAbortedError
from hvdp.torch import compat, operations
from hvdp.torch.live_modules import live
from hvdp.torch.refusals import fault, start_of
from hvdp.torch.tensors import never_compiled

__all__ = ["SyncBatchNorm"]

M = TypeVar("M", bound=nn.Module)
_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _SumOverRanks(torch.autograd.Function):
    """A differentiable sum whose backward pass gives up if another rank's has raised.

    The statistics' gradient needs every rank. So all ranks then have one failed backward pass,
    and a loop that retries or skips such a batch stays in step.
    """

    @staticmethod
    def forward(ctx: Any, moments: Tensor, name: str | None, process_set: ProcessSet) -> Tensor:
        operation = operations.allreduce([moments], Sum, 1.0, 1.0, process_set)
        ctx.name, ctx.process_set = name, process_set
        ctx.is_training_thread = operation.comm.waits.training_thread == threading.get_ident()
        return operation.run("sync_batch_norm", name)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():  # a second derivative is to come
            return _SumOverRanks.apply(gradient, ctx.name, ctx.process_set), None, None
        comm, request, finish = operations.allreduce([gradient], Sum, 1.0, 1.0, ctx.process_set)
        # A numbered call would leave the ranks that gave it up one number ahead.
        calls.start(comm, request, "sync_batch_norm.grad", ctx.name or "unnamed", wake=False)
        with comm.waits.as_training_thread() if ctx.is_training_thread else nullcontext():
            comm.block(request, [request])
        if request.cancelled:
            raise StepAbortedError(
                "The step was aborted, and no weight has changed. SyncBatchNorm needs every "
                f"rank's backward pass, and that of {name_ranks(request.absent)} has raised or was "
                "left out. Catch hvd.StepAbortedError where the loop catches that failure."
            )
        return finish(calls.wait(request))[0], None, None


def _statistics(
    x: Tensor, name: str | None, process_set: ProcessSet
) -> tuple[float | Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel over all ranks."""
    axes = [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    if count:
        variance, mean = torch.var_mean(x, axes, correction=0)
    else:
        variance = mean = x.sum(axes)  # zeros that keep this rank in the backward pass
    # In float64 the sum of squares survives a mean that is far from zero.
    variance, mean = variance.double(), mean.double()
    moments = count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    moments = _SumOverRanks.apply(moments, name, process_set)
    total: float | Tensor = moments.detach()[0, 0]
    # Reading the total waits for a GPU, and this rank's own count mostly shows that it is enough.
    if x.is_cpu or count < 2:
        total = float(total)
        if total < 2:
            raise ValueError("SyncBatchNorm needs 2 or more values per channel over all ranks.")
    mean = moments[1] / total
    variance = (moments[2] / total - mean * mean).clamp(min=0)
    return total, mean.to(x.dtype), variance.to(x.dtype)


class _OverAllRanks(TorchFunctionMode):
    """Inside, on this thread, `F.batch_norm` takes its statistics from the whole process set."""

    def __init__(self, name: str | None, process_set: ProcessSet) -> None:
        super().__init__()
        self._name, self._process_set = name, process_set
        self.was_called = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is nn.functional.batch_norm:
            self.was_called, func = True, self._batch_norm
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return nn.functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(x, self._name, self._process_set)
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                running.data.lerp_(new.detach().to(running.dtype), momentum)
        shape = (-1,) + (1,) * (x.ndim - 2)
        factor = torch.rsqrt(variance + eps)
        if weight is not None:
            factor = factor * weight
        out = (x - mean.view(shape)) * factor.view(shape)
        return (out if bias is None else out + bias.view(shape)).to(input.dtype)


class _Synchronized(nn.Module):
    """Goes before a layer's own class."""

    process_set = global_process_set
    _sync_name: str | None = None
    """Known once the model has passed through hvdp. Until then, calls match by their order."""

    def _is_local(self) -> bool:
        uses_batch = self.training or self.running_mean is None
        return not uses_batch or runtime.size() == 1 or not self.process_set.included()

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        if self._is_local():
            return super().forward(*args, **kwargs)
        return self._forward_over_ranks(*args, **kwargs)

    @never_compiled
    def _forward_over_ranks(self, *args: object, **kwargs: object) -> Tensor:
        with _OverAllRanks(self._sync_name, self.process_set) as mode:
            out = super().forward(*args, **kwargs)
        if not mode.was_called:
            raise ValueError(
                f"{type(self).__name__} does not call torch.nn.functional.batch_norm, so its "
                "statistics cannot be synchronised. Use hvd.SyncBatchNorm in its place, or, if "
                "they are frozen, put this layer in eval mode."
            )
        return out


class _Adopted(_Synchronized):
    """Goes before `nn.SyncBatchNorm`, which without a group of its own would stay local."""

    def _is_local(self) -> bool:
        if not self.training or runtime.current() is None:
            return True
        group = torch.distributed
        is_served = group.is_available() and group.is_initialized() and group.get_world_size() > 1
        return is_served or super()._is_local()

    def __deepcopy__(self, memo: dict[int, object]) -> _Adopted:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # The script never asked for hvdp's layer, so its pickles go on loading without hvdp.
        state = {k: v for k, v in vars(self).items() if k not in ("process_set", "_sync_name")}
        return copyreg._reconstructor, (type(self).__bases__[1], object, None), state  # type: ignore[attr-defined]


class _Converted(_Synchronized):
    """Goes before a lazy layer's class or a subclass. No module has the result to import."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _new_converted, (type(self).__bases__[1],), vars(self)


@functools.cache
def _mixed(mixin: type, base: type) -> type[nn.Module]:
    namespace: dict[str, object] = {"__module__": __name__}
    if issubclass(base, LazyModuleMixin) and base.cls_to_become is not None:
        namespace["cls_to_become"] = _converted(base.cls_to_become)
    return type(base.__name__, (mixin, base), namespace)


def _converted(base: type) -> type[nn.Module]:
    if issubclass(base, _Adopted):
        base = base.__bases__[1]
    if issubclass(base, _Synchronized):
        return base
    return SyncBatchNorm if base in _STOCK else _mixed(_Converted, base)  # type: ignore[arg-type]


def _new_converted(base: type[nn.Module]) -> nn.Module:
    return object.__new__(_converted(base))


class SyncBatchNorm(_Synchronized, compat.BatchNorm):
    """Like `BatchNorm1d`, `2d` or `3d` on the joined batches, which may differ in size.

    In training, every rank must run the forward and the backward pass.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expects shape (batch, {self.num_features}, ...), "
                f"but got {tuple(input.shape)}."
            )

    @classmethod
    def convert_sync_batchnorm(cls, module: M, process_set: ProcessSet = global_process_set) -> M:
        """Synchronise all batch normalisation in `module` over `process_set`, and return it.

        Each layer changes its class in place, so it keeps its parameters, buffers, hooks and
        mode, and all that refers to it. On a rank outside the set it stays local.
        """
        if not isinstance(process_set, ProcessSet):
            raise ValueError(
                f"convert_sync_batchnorm takes a hvd.ProcessSet, not {type(process_set).__name__}."
            )
        for name, layer in module.named_modules():
            if isinstance(layer, torch.jit.ScriptModule) and "BatchNorm" in layer.original_name:
                raise ValueError(
                    f"{name!r} is TorchScript, and cannot be converted. Convert first."
                )
            if isinstance(layer, compat.BatchNorm):
                layer.__class__ = _converted(type(layer))  # type: ignore[assignment]
                vars(layer).update(process_set=process_set, _sync_name=name or None)
        return module


def _layers_beside(belongs: Callable[[Tensor], bool]) -> list[nn.Module]:
    """The cross-replica layers of each live model that has a tensor which `belongs`."""
    if not (layers := live(nn.SyncBatchNorm, _Synchronized)):
        return []

    def is_wanted(module: nn.Module) -> bool:
        return any(map(belongs, [*module.parameters(), *module.buffers()]))

    found = [layer for layer in layers if is_wanted(layer)]
    # A layer that is frozen, or not affine, is known only by the model around it.
    if rest := {id(layer) for layer in layers} - set(map(id, found)):
        for model in live(nn.Module):
            inside = [layer for layer in model.modules() if id(layer) in rest]
            if inside and is_wanted(model):
                found += inside
                rest -= set(map(id, inside))
    return found


def _adopt(layer: nn.Module, process_set: ProcessSet) -> None:
    if not isinstance(layer, _Synchronized) and runtime.size() > 1:
        layer.__class__ = _mixed(_Adopted, layer.__class__)  # type: ignore[arg-type]
    if isinstance(layer, _Adopted):
        layer.process_set = process_set


def adopt_in(model: nn.Module, process_set: ProcessSet) -> None:
    """Make the `nn.SyncBatchNorm` layers of a model work, unless an optimizer has done so."""
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, _Synchronized):
            _adopt(layer, process_set)


def adopt_beside(values: Iterable[object], process_set: ProcessSet) -> None:
    """The same for the models that these tensors come from."""
    tensors = [value for value in values if isinstance(value, Tensor) and not fault(value)]
    places = set(map(start_of, tensors)) - {0}
    for layer in _layers_beside(lambda tensor: not fault(tensor) and start_of(tensor) in places):
        adopt_in(layer, process_set)


def adopt_for(optimizer: Optimizer, names: Mapping[Tensor, str], process_set: ProcessSet) -> None:
    """Make the `nn.SyncBatchNorm` layers work in the model that `optimizer` trains."""
    for layer in _layers_beside(names.__contains__):
        _adopt(layer, process_set)
        # Only the members are sure to wrap this optimizer. A job of one may get more of them.
        is_ours = getattr(layer, "process_set", process_set) is process_set
        weight = compat.parameters(layer).get("weight")
        if is_ours and weight in names:
            vars(layer)["_sync_name"] = names[weight]


@never_compiled
def refuse_late_layers(optimizer: Optimizer, process_set: ProcessSet) -> None:
    """For the first step, by which time such a layer has used only this rank's batch."""
    params = {param for group in optimizer.param_groups for param in group["params"]}
    for layer in _layers_beside(params.__contains__):
        if not isinstance(layer, _Synchronized):
            _adopt(layer, process_set)
            if isinstance(layer, _Adopted) and not layer._is_local():
                raise ValueError(
                    "A torch.nn.SyncBatchNorm was added after DistributedOptimizer(), and has "
                    "used only this rank's batch. Add it before, or use "
                    "hvd.SyncBatchNorm.convert_sync_batchnorm(model)."
                )
