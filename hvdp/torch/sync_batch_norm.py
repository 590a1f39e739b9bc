"""Batch normalisation whose statistics cover the batches of all ranks.

A layer keeps its own `forward`, and its call of `F.batch_norm` is answered here. So a subclass
that adds an activation, or freezes its statistics, behaves as it does in one process.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from hvdp.adapter import ProcessSet, Sum, calls, global_process_set, name_ranks, runtime
from hvdp.errors import StepAbortedError
from hvdp.torch import compat, device, operations
from hvdp.torch.live_modules import live
from hvdp.torch.refusals import fault, start_of
from hvdp.torch.tensors import never_compiled
from hvdp.torch.weighting import weighting

__all__ = ["SyncBatchNorm"]

M = TypeVar("M", bound=nn.Module)
_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _SumInBackward(torch.autograd.Function):
    """A sum that gives up if another rank's backward pass has raised, so that all fail alike."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, call: _OverAllRanks) -> Tensor:
        comm, request, finish = operations.allreduce([sums], Sum, 1.0, 1.0, call.process_set)
        # A numbered call would leave the ranks that gave it up one number ahead.
        calls.start(comm, request, "sync_batch_norm.grad", call.name or "unnamed", wake=False)
        with comm.waits.as_training_thread() if call.on_training_thread else nullcontext():
            comm.block(request, [request])
        if request.cancelled:
            raise StepAbortedError(
                "The step was aborted, and no weight has changed. SyncBatchNorm needs every "
                f"rank's backward pass, and that of {name_ranks(request.absent)} has raised or was "
                "left out. Catch hvd.StepAbortedError where the loop catches that failure."
            )
        ctx.call = call
        return finish(calls.wait(request))[0]

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_gradient(gradient, ctx.call), None


def _sum_gradient(gradient: Tensor, call: _OverAllRanks) -> Tensor:
    return weighting.across_ranks(lambda one: [_SumInBackward.apply(*one, call)], [gradient])[0]


class _Normalize(torch.autograd.Function):
    """Keeps the input and all ranks' statistics. Its gradient includes the part through those."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        mean, variance, total, ctx.eps, ctx.call = rest
        ctx.save_for_backward(x, weight, mean, variance, total)
        return nn.functional.batch_norm(x, mean, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, total = ctx.saved_tensors
        axes, shape, dx = [0, *range(2, x.ndim)], (-1,) + (1,) * (x.ndim - 2), None
        if torch.is_grad_enabled() and ctx.needs_input_grad[0]:
            # A second derivative is to come, which needs the statistics as a function of x.
            sums = torch.stack([(x - mean.view(shape)).pow(power).sum(axes) for power in (1, 2)])
            shift, square = _SumInBackward.apply(sums, ctx.call) / total
            mean, variance = mean + shift, square - shift * shift
        invstd = torch.rsqrt(variance + ctx.eps)
        # The fused kernels cannot take an empty batch, or be differentiated across ranks.
        if fused := x.numel() and not torch.is_grad_enabled():
            how = (mean, invstd, True, ctx.eps, [False, True, True])
            _, dweight, dbias = compat.batch_norm_backward(dy, x, weight, None, None, *how)
        else:
            dweight, dbias = (dy * (x - mean.view(shape))).sum(axes) * invstd, dy.to(mean).sum(axes)
        if ctx.needs_input_grad[0]:
            level, slope = _sum_gradient(torch.stack([dbias, dweight]), ctx.call) / total
            if fused and x.device.type == device.GPU_TYPE:
                # It gets means and a count of 1, since a large job's total would overflow int32.
                means = (level, slope / invstd, x.new_ones(1, dtype=torch.int32))
                dx = compat.batch_norm_input_gradient(dy, x, mean, invstd, weight, *means)
            else:
                dx = (x - mean.view(shape)).mul_((-slope * invstd).view(shape)).add_(dy)
                dx = dx.sub_(level.view(shape)).mul_((weight * invstd).view(shape))
        return dx, dweight, dbias, None, None, None, None, None


class _OverAllRanks(TorchFunctionMode):
    """Inside, on this thread, `F.batch_norm` takes its statistics from the whole process set."""

    def __init__(self, name: str | None, process_set: ProcessSet) -> None:
        super().__init__()
        self.name, self.process_set, self.was_called = name, process_set, False
        waits = runtime.communicator(process_set).waits
        self.on_training_thread = waits.training_thread == threading.get_ident()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is nn.functional.batch_norm:
            self.was_called, func = True, self._batch_norm if kwargs["training"] else func
        return func(*args, **(kwargs or {}))

    def _batch_norm(self, x: Tensor, *running: Tensor | None, eps: float, **how: Any) -> Tensor:
        """torch gives a mode the input and the running statistics, and all the rest by name."""
        count, dtype = x.numel() // x.shape[1], torch.promote_types(x.dtype, torch.float32)
        count, ones = 0 if weighting.has_stand_in else count, x.new_ones(x.shape[1], dtype=dtype)
        # Without running statistics of this dtype to update, the CPU would round to that of x.
        own = compat.batch_norm_moments(x.detach(), *ones.repeat(2, 1), 0) if count else [ones] * 2
        # In float64 the sum of squares survives a mean that is far from zero.
        sums = torch.stack([ones, *own]).double()
        sums[2].addcmul_(sums[1], sums[1])
        operation = operations.allreduce([sums * count], Sum, 1.0, 1.0, self.process_set)
        (sums,) = operation.run("sync_batch_norm", self.name)
        total, (mean, square) = sums[0, 0], sums[1:] / sums[0]
        # Reading the total waits for a GPU, and this rank's count mostly shows that it is enough.
        if count < 2 and total < 2:
            raise ValueError("SyncBatchNorm needs 2 or more values per channel over all ranks.")
        mean, variance = mean.to(dtype), (square - mean * mean).clamp(min=0).to(dtype)
        for old, new in zip(running, (mean, variance * (total / (total - 1))), strict=True):
            if old is not None:
                old.data.lerp_(new.to(old.dtype), how["momentum"])
        weight = ones if how["weight"] is None else how["weight"].to(dtype)
        bias = ones * 0 if how["bias"] is None else how["bias"].to(dtype)
        return _Normalize.apply(x, weight, bias, mean, variance, total, eps, self)


class _Synchronized(nn.Module):
    """Goes before a layer's own class."""

    process_set = global_process_set
    _sync_name: str | None = None
    """Known once the model has passed through hvdp. Until then, calls match by their order."""

    def _is_local(self) -> bool:
        uses_batch = self.training or self.running_mean is None
        return not uses_batch or runtime.size() == 1 or not self.process_set.included()

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        forward = super().forward if self._is_local() else self._forward_over_ranks
        return forward(*args, **kwargs)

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
