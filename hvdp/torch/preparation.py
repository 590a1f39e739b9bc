"""`prepare`: turns the objects of a single-process script into those of one rank."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hvdp.adapter import runtime
from hvdp.adapter.order import is_before_elastic_run
from hvdp.torch import device
from hvdp.torch.functions import allgather_object, broadcast_optimizer_state, broadcast_parameters
from hvdp.torch.loader import PreparedLoader
from hvdp.torch.optimizer import DistributedOptimizer
from hvdp.torch.sources import Cost


def prepare(
    *objects: Any,
    balance: bool = False,
    cost: Cost = None,
    reads_ahead: bool | None = None,
    **options: Any,
) -> Any:
    """Make models, optimizers and `DataLoader`s distributed, and return them in the same order.

    All ranks call. It calls `init()`, makes the rank's GPU current, gives every rank the weights
    and optimizer state of rank 0, and passes `options` to `DistributedOptimizer`.

    A loader's `batch_size` is that of all ranks together. Each of rank 0's batches is dealt among
    the ranks, whose gradients are weighted for a loss that is a mean. With `balance`, faster ranks
    get more samples. `cost` evens out the work: it is a function of a sample, or a number for each.
    `reads_ahead` says that the loop takes the next batch before it trains on the present one.
    """
    for each in objects:
        if not isinstance(each, nn.Module | Optimizer | DataLoader | PreparedLoader):
            raise ValueError(
                f"prepare() takes models, optimizers and DataLoaders, not a {type(each).__name__}. "
                "A scheduler or a GradScaler needs no preparing."
            )
    models = [each for each in objects if isinstance(each, nn.Module)]
    optimizers = [each for each in objects if isinstance(each, Optimizer)]
    if options and not optimizers:
        raise ValueError(f"prepare() has no optimizer to pass {', '.join(options)} to.")
    if "process_set" in options:
        raise ValueError("prepare() serves all ranks. Use DistributedOptimizer for a process set.")
    prepared = [
        PreparedLoader(each, balance, cost, reads_ahead) if isinstance(each, DataLoader) else each
        for each in objects
    ]
    if (balance or cost is not None or reads_ahead) and not any(
        isinstance(o, DataLoader) for o in objects
    ):
        raise ValueError("balance, cost and reads_ahead need a DataLoader, and there is none.")
    runtime.init()
    _use_own_gpu(models, optimizers)
    for optimizer in optimizers:
        if hasattr(optimizer, "_diloco"):
            if options:
                raise ValueError(
                    "prepare() takes no options for a DiLoCo. Give them to hvd.DiLoCo."
                )
        elif options or not hasattr(optimizer, "_hvdp"):
            DistributedOptimizer(
                optimizer, **{"named_parameters": _names(models, optimizer), **options}
            )
    # A rank that joins an elastic job comes here alone, and gets its weights from the state.
    if not is_before_elastic_run():
        known = {param for model in models for param in model.parameters()}
        # Under DiLoCo, ranks that have all loaded a state keep their own, and their own weights.
        loops = {each: vars(each)["_diloco"] for each in optimizers if hasattr(each, "_diloco")}
        own = {
            each: loop.state_dict()
            for each, loop in loops.items()
            if all(allgather_object(bool(loop.anchors)))
        }
        for model in models:
            broadcast_parameters(model, 0)
        for optimizer in optimizers:
            broadcast_parameters([param for param in _params(optimizer) if param not in known], 0)
            if optimizer in own:
                loops[optimizer].load_state_dict(own[optimizer])
            elif runtime.size() > 1 and not isinstance(optimizer, torch.optim.LBFGS):
                broadcast_optimizer_state(optimizer, 0)
    return prepared[0] if len(prepared) == 1 else tuple(prepared)


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _names(models: Sequence[nn.Module], optimizer: Optimizer) -> Any:
    """Those of the model that has all of the optimizer's parameters, if one has."""
    params = set(_params(optimizer))
    owners = (model for model in models if params.issubset(model.parameters()))
    return next((model.named_parameters() for model in owners), None)


def _use_own_gpu(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
    gpus = getattr(torch, device.GPU_TYPE)
    if not gpus.is_available() or (runtime.size() == 1 and not is_before_elastic_run()):
        return
    own = torch.device(device.GPU_TYPE, runtime.local_rank() % gpus.device_count())
    gpus.set_device(own)
    for model in models:
        places = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
        if len(places) == 1 and places != {own} and places.pop().type == own.type:
            model.to(own)
            for optimizer in optimizers:
                if optimizer.state:  # loading puts the state where the parameters are
                    optimizer.load_state_dict(optimizer.state_dict())
