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

from hvdp.adapter import ordered, runtime
from hvdp.compression.catalogue import make_hook
from hvdp.compression.feedback import CodecHook
from hvdp.gradients.buckets import TensorSpec, plan_buckets
from hvdp.torch import compat, device
from hvdp.torch.distributed.staging import Call, counts, layout
from hvdp.torch.grads.feedback import attach
from hvdp.torch.tensors import never_compiled, to_array, to_tensor

if TYPE_CHECKING:
    from hvdp.torch.distributed.group import Group


class CompressionHook:
    """Compresses the gradients of one model, and keeps the error feedback in its optimizer's state.

    A hook sees neither the step nor the loss scale, so it follows the optimizer for both. DDP
    rearranges its buckets after the first step, also of a resumed run, and a codec's result depends
    on what travels together. So the gradients are dealt into fixed buckets of hvdp's own.

    The thread on which DDP calls its hooks owns this during a pass, and the script's otherwise.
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
        self._by_id: dict[int, Tensor] = {}
        self._buckets: list[list[Tensor]] = []
        self._may_be_unused = False
        self._used: set[str] = set()
        """The coded parameters that have had a gradient since they were last reduced."""
        self._unsent: dict[Tensor, Tensor] = {}
        """For each parameter, its part of a bucket that DDP has handed over in this pass."""
        self._works: list[dist.Work] = []

    def register(self, model: torch.nn.Module) -> None:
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
                'hvd.init_process_group("hvdp") to make the default group.'
            )
        if getattr(model, "skip_all_reduce_unused_params", False):
            raise ValueError(
                "The comm hook must see every bucket, so leave skip_all_reduce_unused_params out. "
                "A codec does not send what no rank has used."
            )
        model.register_comm_hook(self, _reduce)
        self._group, self._specs = model.process_group, {}
        self._may_be_unused = model.find_unused_parameters or model.static_graph
        for name, param in model.module.named_parameters():
            if param.requires_grad and name not in model.parameters_to_ignore:
                dtype = str(param.dtype).removeprefix("torch.")
                self._specs[param] = TensorSpec(dtype, tuple(param.shape), name)
        params, specs = list(self._specs), list(self._specs.values())
        engine, on_gpu = runtime.engine(), any(p.device.type == device.GPU_TYPE for p in params)
        usual = engine.bucket_bytes(on_gpu)
        limit = usual * self._hook.bucket_factor
        planned = plan_buckets(specs, reversed(range(len(specs))), limit)
        self._buckets = [[params[at] for at in bucket] for bucket in planned]
        for param, spec in self._specs.items():
            if self._is_coded(spec):
                # Strong references would make a cycle through autograd, which is never collected.
                arriving = partial(_arriving, weakref.ref(self), id(param))
                param.register_hook(compat.unserializable_hook(arriving))
        self._by_id = {id(param): param for param in params}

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

    def arriving(self, param_id: int) -> None:
        """A coded parameter is about to get a gradient."""
        param = self._by_id[param_id]
        self._used.add(name := self._specs[param].name)
        if param.grad is None:  # so whatever was reduced since the last step has been dropped
            self._hook.forget([name])

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """The last call of a pass waits for all, and DDP reads no result before that one."""
        group, buffer, params = self._group, bucket.buffer(), bucket.parameters()
        assert group is not None
        if bucket.index() == 0:
            self._unsent, self._works = {}, []  # a pass that raised has left these
        if group.size() == 1 or buffer.is_sparse or params[0].is_complex():
            self._works.append(dist.all_reduce(buffer, dist.ReduceOp.AVG, group, async_op=True))
        else:
            self._unsent.update(zip(params, buffer.split(counts(params)), strict=True))
        for members in self._buckets:
            ready = [param for param in members if param in self._unsent]
            if ready and (len(ready) == len(members) or bucket.is_last()):
                self._works.append(self._start(group, ready))
        while self._works and bucket.is_last():
            self._works.pop(0).wait()
        future: Future[Tensor] = Future()
        future.set_result(buffer)
        return future

    def _start(self, group: Group, params: Sequence[Tensor]) -> dist.Work:
        specs = [self._specs[param] for param in params]
        unused = [
            at
            for at, spec in enumerate(specs)
            if self._may_be_unused and self._is_coded(spec) and spec.name not in self._used
        ]
        self._hook.forget([specs[at].name for at in unused if params[at].grad is None])
        self._used.difference_update(spec.name for spec in specs)
        call = Call(group.comm, ordered.COMPRESSED, (), params[0])
        arrays = [call.in_place(self._unsent.pop(param)) for param in params]
        # Outside a backward pass, this rank has run out of batches and DDP's join() sends zeros.
        plan = ordered.through_hook(self._hook, specs, arrays, unused, compat.current_task() < 0)
        call.does(plan, layout(params), self._hook.description)
        return group.start(call, call.request(), is_async=True)


def _arriving(hook: weakref.ref[CompressionHook], param_id: int, _: Tensor) -> None:
    if (alive := hook()) is not None:
        alive.arriving(param_id)


@never_compiled
def _reduce(hook, bucket):  # type: ignore[no-untyped-def]
    """It has no annotations, since DDP refuses those that are strings."""
    return hook.reduce(bucket)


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
