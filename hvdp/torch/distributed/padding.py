"""Keeps the samples that a `DistributedSampler` repeats out of Lightning's evaluations."""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from typing import cast

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from hvdp.torch import compat

_fabric_models: weakref.WeakSet[Module] = weakref.WeakSet()


class _EvenBatches(BatchSampler):
    """A rank that has one sample fewer splits a batch, so that all take equally many steps."""

    steps: int

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(super().__iter__())
        if len(batches) < self.steps:
            batches[-1:] = batches[-1][:-1], batches[-1][-1:]
        return iter(batches)


def without_padding(loader: DataLoader[object]) -> DataLoader[object]:
    """A like loader, without the samples that its `DistributedSampler` repeats."""
    padded, batches = loader.sampler, copy.copy(loader.batch_sampler)
    if not isinstance(padded, DistributedSampler):
        padded = getattr(batches, "sampler", padded)
    if not isinstance(padded, DistributedSampler) or padded.drop_last:
        return loader
    count, size = len(cast(Sized, padded.dataset)), padded.num_replicas
    if padded.total_size == count:
        return loader
    if count < size:
        raise ValueError(
            f"The evaluation has {count} sample(s) for {size} ranks, and each needs a batch. "
            "Use more samples, or pass use_distributed_sampler=False to have every rank "
            "evaluate them all."
        )
    sampler = copy.copy(padded)
    sampler.total_size, sampler.num_samples = count, len(range(padded.rank, count, size))
    if type(batches) is BatchSampler and batches.batch_size > 1 and not batches.drop_last:
        steps, batches = len(batches), _EvenBatches(sampler, batches.batch_size, False)
        batches.steps = steps
    elif batches is not None:
        vars(batches)["sampler"] = sampler
    loader = copy.copy(loader)
    vars(loader).update(sampler=sampler, batch_sampler=batches)  # it forbids assigning them
    vars(loader)[compat.LOADER_ITERATOR] = None  # persistent workers have the padded sampler
    return loader


@functools.cache
def watch_fabric() -> None:
    """Fabric may be imported later, so it is noticed when its `setup()` wraps a model."""
    register_module_module_registration_hook(torch.compiler.disable(_note_model))


def _note_model(wrapper: Module, name: str, model: Module) -> None:
    if name == "_original_module" and type(wrapper).__name__ == "_FabricModule":
        _fabric_models.add(model)
        kind: type = type(wrapper)
        _mend_fabric(kind, sys.modules[kind.__module__]._FabricDataLoader)


@functools.cache
def _mend_fabric(wrapper: type[Module], loaders: type[Iterable[object]]) -> None:
    """Fabric does not know what a loader is for, so the modes at a loop's start must tell."""
    padded, forward, grad_modes = loaders.__iter__, wrapper.forward, Counter[bool]()

    @functools.wraps(forward)
    def counted(*args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            grad_modes[torch.is_grad_enabled()] += 1
        return forward(*args, **kwargs)

    def for_training(loader: Iterable[object]) -> Iterator[object]:
        before = grad_modes.copy()
        yield from padded(loader)
        inner = vars(loader)["_dataloader"]
        if set(grad_modes - before) == {False} and without_padding(inner) is not inner:
            raise ValueError(
                "This loop began as one of training, so Fabric repeated some samples, but it has "
                "only evaluated. To count each sample once, call model.eval() before the loop, or "
                "put the whole loop under torch.no_grad()."
            )

    def iterate(loader: Iterable[object]) -> Iterator[object]:
        if torch.is_grad_enabled() and {each.training for each in _fabric_models} != {False}:
            return for_training(loader)
        if "for_evaluation" not in (fields := vars(loader)):
            twin = copy.copy(loader)
            vars(twin)["_dataloader"] = without_padding(fields["_dataloader"])
            fields["for_evaluation"] = twin
        return padded(fields["for_evaluation"])

    loaders.__iter__, wrapper.forward = iterate, counted  # type: ignore[method-assign]
