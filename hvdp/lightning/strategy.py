"""`HorovodStrategy`: Lightning's DDP strategy, with hvdp's optimizer in place of the DDP wrapper.

Collectives, samplers and checkpoints are inherited, and run on the `hvdp` backend of
`torch.distributed`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hvdp.lightning import compat  # isort: split

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import hvdp.torch as hvd
from hvdp.adapter import runtime
from hvdp.errors import MismatchError
from hvdp.lightning.loops import Preemption
from hvdp.log import notice
from hvdp.torch.distributed.padding import without_padding
from hvdp.torch.loader import PreparedLoader

_SET_BY_THE_STRATEGY = {
    "optimizer": "return it from configure_optimizers()",
    "named_parameters": "the names are the LightningModule's",
    "backward_passes_per_step": "use Trainer(accumulate_grad_batches=...)",
    "process_set": "all ranks train together",
}


class _Job(compat.LightningEnvironment):
    """The launcher has decided this rank's place, and Lightning cannot change that."""

    creates_processes_externally = True

    def __init__(self) -> None:
        super().__init__()
        self._local_rank = hvd.local_rank()
        super().set_world_size(hvd.size())
        super().set_global_rank(hvd.rank())

    def local_rank(self) -> int:
        return self._local_rank

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass

    def teardown(self) -> None:
        """Lightning's own would delete WORLD_SIZE."""


def devices_of_host(asked: list[torch.device], ranks: int, visible: int) -> list[torch.device]:
    """A device for each of a host's `ranks`, given the Trainer's choice among `visible` ones."""
    if len(asked) >= ranks:
        return asked[:ranks]
    if asked[0].type == "cpu" or visible == 1:  # a scheduler may show each rank its own GPU only
        return asked[:1] * ranks
    if asked == [torch.device(asked[0].type, 0)] and visible >= ranks:  # Horovod's `devices=1`
        return [torch.device(asked[0].type, index) for index in range(ranks)]
    raise ValueError(
        f"This host runs {ranks} ranks, but the Trainer has only {', '.join(map(str, asked))}. "
        "Leave `devices` out, name a device for each rank, or start fewer ranks."
    )


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _is_wrapped(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "set_backward_passes_per_step")


def _clip_by_norm(optimizer: Any, clip_val: float) -> None:
    optimizer.clip_grad_norm_(clip_val)


class HorovodStrategy(compat.DDPStrategy):
    """Trains on the ranks that the launcher has started. All ranks construct it.

    The arguments are those of `hvdp.torch.DistributedOptimizer`, and apply to each optimizer that
    the script has not wrapped itself. The learning rate is left as it is.
    """

    strategy_name = "horovod"
    parallel_devices: list[torch.device]
    num_nodes: int
    _preemption: Preemption | None = None

    def __init__(
        self, compression: Any = hvd.Compression.none, shard_optimizer: bool = False, **options: Any
    ) -> None:
        known = inspect.signature(hvd.DistributedOptimizer).parameters
        for name in options:
            if name in _SET_BY_THE_STRATEGY or name not in known:
                why = _SET_BY_THE_STRATEGY.get(name, "it takes the options of DistributedOptimizer")
                raise TypeError(f"HorovodStrategy has no argument {name!r}: {why}.")
        self._options = {"compression": compression, "shard_optimizer": shard_optimizer, **options}
        # Now and not in fit(), so that loggers and callbacks are built knowing their rank.
        hvd.init_process_group("hvdp")  # one order of launches must cover all that is on a GPU
        super().__init__(cluster_environment=_Job(), process_group_backend="hvdp")

    def __repr__(self) -> str:
        # A Trainer of the other package refuses the strategy, and quotes this as an invalid name.
        advice = compat.advice_on_packages()
        return f"<HorovodStrategy for {compat.PACKAGE}{advice and '; '}{advice}>"

    def set_world_ranks(self) -> None:
        """The Trainer calls this once it has chosen devices and nodes, which the job overrules."""
        job, asked = runtime.engine().job, self.parallel_devices
        hosts = len(set(job.hosts))
        if (len(asked) > job.local_size or self.num_nodes > hosts) and job.local_rank == 0:
            notice(
                f"The Trainer was given {len(asked)} device(s) on {self.num_nodes} node(s), but "
                f"the job has {job.local_size} rank(s) on this host, and {hosts} host(s). "
                "HorovodStrategy starts no processes; `horovodrun -np N` does."
            )
        visible = self.accelerator.auto_device_count()
        self.parallel_devices = devices_of_host(asked, job.local_size, visible)
        self.num_nodes = hosts
        super().set_world_ranks()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader: object) -> object:
        if self.lightning_module.trainer.state.stage in ("train", "predict"):
            return dataloader
        if isinstance(dataloader, PreparedLoader) and self.world_size > 1:
            raise ValueError(
                "In an evaluation, a loader from hvd.prepare gives the ranks different numbers of "
                "batches, which Lightning cannot follow. Pass the plain DataLoader, which it "
                "divides so that each sample counts once."
            )
        return without_padding(dataloader) if isinstance(dataloader, DataLoader) else dataloader

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        # Lightning divides a logged sum by the mean of the ranks' counts, which it would truncate.
        if isinstance(tensor, Tensor) and reduce_op in ("mean", "avg"):
            tensor = tensor if tensor.is_floating_point() else tensor / 1
        reduced: Tensor = super().reduce(tensor, group, reduce_op)
        return reduced

    def setup(self, trainer: compat.Trainer) -> None:
        super().setup(trainer)
        compat.leave_signals_alone(trainer)
        if trainer.state.fn == "fit":
            self._preemption = Preemption(trainer.callbacks)

    def configure_ddp(self) -> None:
        for layer in self.model.modules():
            # PyTorch's own layer, which `sync_batchnorm=True` puts in, refuses the CPU.
            if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None:
                hvd.SyncBatchNorm.convert_sync_batchnorm(layer)
        hvd.broadcast_parameters(self.model, root_rank=0)

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Callbacks and the Tuner also replace optimizers, and all of them come through here."""
        if optimizers is not self.optimizers:
            for optimizer in optimizers:
                self._wrap(getattr(optimizer, "optimizer", optimizer))
        compat.DDPStrategy.optimizers.fset(self, optimizers)

    def _wrap(self, optimizer: Optimizer) -> None:
        if _is_wrapped(optimizer):
            optimizer.set_backward_passes_per_step(1)  # type: ignore[attr-defined]
        elif params := _parameters(optimizer):  # Lightning's stand-in for no optimizer has none
            names = {param: name for name, param in self.lightning_module.named_parameters()}
            outside = {f"outside.{at}": p for at, p in enumerate(params) if p not in names}
            if outside:
                hvd.broadcast_parameters(outside, root_rank=0)
            named = [*((name, param) for param, name in names.items()), *outside.items()]
            hvd.DistributedOptimizer(optimizer, named, **self._options)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in filter(_is_wrapped, self.optimizers):
                stack.enter_context(optimizer.no_sync())  # type: ignore[attr-defined]
            yield

    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        if self._options.get("shard_gradients") and all(map(_is_wrapped, self.optimizers)):
            # Lightning's own clipping reads `.grad`, which would fetch the whole gradients.
            self.precision_plugin.clip_grad_by_norm = _clip_by_norm

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if getattr(optimizer, "pending_count", None) is not None:
            # Lightning has divided by the number of batches, and the total count covers those too.
            closure_loss = closure_loss * self.lightning_module.trainer.accumulate_grad_batches
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def _needs_whole_gradients(self) -> bool:
        return (
            not self._options.get("shard_gradients")
            or getattr(self.precision_plugin, "scaler", None) is not None
            or self.lightning_module.trainer.gradient_clip_algorithm == "value"
        )

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], object], model: Any = None, **kwargs: Any
    ) -> object:
        def reduced_closure() -> object:
            loss = closure()
            # Lightning unscales and clips next, also on a rank whose loss reached no parameter.
            optimizer.synchronize()
            return loss

        if not _is_wrapped(optimizer):  # it was put into the list of optimizers in place
            self._wrap(optimizer)
        chosen = (
            reduced_closure if _is_wrapped(optimizer) and self._needs_whole_gradients() else closure
        )
        return super().optimizer_step(optimizer, chosen, model, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> object:
        with self.block_backward_sync():  # a backward pass here, as for an attack, is local
            return super().validation_step(*args, **kwargs)

    def on_validation_start(self) -> None:
        if self.lightning_module.trainer.state.fn == "fit":
            self._align_replicas()

    def on_train_end(self) -> None:
        self._align_replicas()

    def _align_replicas(self) -> None:
        """Makes every rank evaluate the model that rank 0 saves."""
        module = self.lightning_module
        if buffers := list(module.named_buffers()):
            hvd.broadcast_parameters(buffers, root_rank=0)
        reduced = {p for each in filter(_is_wrapped, self.optimizers) for p in _parameters(each)}
        if rest := [(name, p) for name, p in module.named_parameters() if p not in reduced]:
            try:
                hvd.check_replicas(rest)
            except MismatchError as error:
                raise MismatchError(
                    f"{error} HorovodStrategy reduces gradients only for the optimizers that "
                    "configure_optimizers() returns, so return all of them."
                ) from None

    def teardown(self) -> None:
        if self._preemption:
            self._preemption.close()
        # The hooks stay on the parameters, and one rank alone may run backward() after fit().
        for optimizer in filter(_is_wrapped, self.optimizers):
            optimizer.set_backward_passes_per_step(sys.maxsize)  # type: ignore[attr-defined]
        super().teardown()
