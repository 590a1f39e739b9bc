"""hvdp's compressors as a comm hook of DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvdp.adapter import ordered
from hvdp.compression.catalogue import make_hook
from hvdp.compression.feedback import CodecHook
from hvdp.gradients.buckets import TensorSpec
from hvdp.torch import compat
from hvdp.torch.distributed.staging import Staging, layout
from hvdp.torch.feedback import attach
from hvdp.torch.tensors import never_compiled, to_array, to_tensor

if TYPE_CHECKING:
    from hvdp.torch.distributed.group import Group


class CompressionHook:
    """Compresses the buckets of one model, and keeps the error feedback in its optimizer's state.

    A hook sees neither the step nor the loss scale, so it follows the optimizer for both. DDP
    rearranges its buckets after the first step, so residuals are kept by the parameters' names.
    """

    def __init__(self, optimizer: Optimizer, compression: object) -> None:
        """From now on the optimizer's `state_dict` has the residuals. `register` comes later."""
        # Accelerate and Fabric wrap the optimizer in one that runs no hooks.
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}.")
        if hasattr(optimizer, "skip_synchronize"):
            raise ValueError(
                "This optimizer comes from hvd.DistributedOptimizer, which reduces the gradients "
                "by itself. Give the comm hook a plain optimizer, or leave DDP out."
            )
        self._hook = hook = make_hook(compression, to_tensor, to_array)
        attach(optimizer, hook)
        optimizer.register_step_post_hook(never_compiled(lambda *_: hook.commit()))
        self._group: Group | None = None
        self._specs: dict[Tensor, TensorSpec] = {}
        self._params: dict[str, Tensor] = {}
        self._used: set[str] = set()
        """The coded parameters that have had a gradient since their bucket was last reduced."""
        self._may_be_unused = False

    def register(self, model: DistributedDataParallel) -> None:
        from hvdp.torch.distributed.group import Group

        model = compat.without_compiler(model)
        if not isinstance(model, DistributedDataParallel):
            raise ValueError(
                f"A comm hook needs a DistributedDataParallel, not a {type(model).__name__}. Pass "
                "the wrapped model, or use hvd.DistributedOptimizer(compression=...) without DDP."
            )
        if not isinstance(model.process_group, Group):
            raise ValueError(
                f"This model communicates through {dist.get_backend(model.process_group)}. Call "
                "hvd.init_process_group() in place of dist.init_process_group()."
            )
        model.register_comm_hook(self, _reduce)
        self._group, self._specs = model.process_group, {}
        self._may_be_unused = model.find_unused_parameters or model.static_graph
        for name, param in model.module.named_parameters():
            dtype = str(param.dtype).removeprefix("torch.")
            spec = self._specs[param] = TensorSpec(dtype, tuple(param.shape), name)
            if param.requires_grad and self._is_coded(spec):
                arriving = partial(_arriving, weakref.ref(self), name)
                param.register_hook(compat.unserializable_hook(arriving))
        self._params = {spec.name: param for param, spec in self._specs.items()}

    def _is_coded(self, spec: TensorSpec) -> bool:
        return isinstance(self._hook, CodecHook) and self._hook.compresses(spec)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Until the next step, the optimizer's `state_dict()` on rank `to` resumes exactly.

        All ranks call. With `to=None` every rank gets all ranks' residuals.
        """
        group = self._group
        if group is None or not isinstance(self._hook, CodecHook):
            return
        mine, is_here = self._hook.residuals.save(alone=True), to in (None, dist.get_rank())
        saved: list = [None] * group.size() * is_here
        if to is None:
            dist.all_gather_object(saved, mine, group)
        else:
            dist.gather_object(mine, saved or None, to, group)
        self._hook.residuals.hold_all(saved)

    def arriving(self, name: str) -> None:
        """A coded parameter is about to get a gradient."""
        self._used.add(name)
        if self._params[name].grad is None:  # what was reduced since the last step was dropped
            self._hook.forget([name])

    def reduce(self, buffer: Tensor, params: Sequence[Tensor]) -> Future[Tensor]:
        group = self._group
        assert group is not None
        if group.size() == 1 or buffer.is_sparse or params[0].is_complex():
            work = dist.all_reduce(buffer, dist.ReduceOp.AVG, group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])
        specs = [self._specs[param] for param in params]
        unused = [
            at
            for at, spec in enumerate(specs)
            if self._may_be_unused and self._is_coded(spec) and spec.name not in self._used
        ]
        self._used.difference_update(spec.name for spec in specs)
        # Outside a backward pass, this rank has run out of batches and DDP's join() sends zeros.
        has_joined = compat.current_task() < 0
        staging = Staging(group.comm, buffer)
        plan = ordered.through_hook(self._hook, specs, staging.in_place(buffer), unused, has_joined)
        agreed = (layout(params), self._hook.description, None)
        request = ordered.Ordered(ordered.COMPRESSED, agreed, plan, staging.gpu, staging.finish)
        return group.start(request, buffer, staging.gpu).get_future()


def _arriving(hook: weakref.ref[CompressionHook], name: str, _: Tensor) -> None:
    if (alive := hook()) is not None:
        alive.arriving(name)


@never_compiled
def _reduce(hook, bucket):  # type: ignore[no-untyped-def]
    """It has no annotations, since DDP refuses those that are strings."""
    return hook.reduce(bucket.buffer(), bucket.parameters())


def register_comm_hook(
    model: torch.nn.Module, optimizer: Optimizer, compression: object
) -> CompressionHook:
    """Have a DistributedDataParallel on hvdp's backend compress its gradients. All ranks call.

    `compression` is as for `DistributedOptimizer`. Call this before the first backward pass, and
    before loading the optimizer's state, which holds the error feedback.
    """
    hook = CompressionHook(optimizer, compression)
    hook.register(model)
    return hook
