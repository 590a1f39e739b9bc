"""`TorchState`, and the handlers that restore PyTorch's objects in place."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeGuard

import torch
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler

from hvdp.adapter import global_process_set, runtime
from hvdp.control.rank import elastic_client
from hvdp.elastic.folder import Reducers
from hvdp.elastic.handlers import FROZEN_BYTES, CopyingHandler, StateHandler
from hvdp.elastic.loop import await_results_in_training
from hvdp.elastic.ranks import RANDOM, RankHandler
from hvdp.elastic.values import ObjectState
from hvdp.torch import compat, device, model_state
from hvdp.torch.elastic.accumulation import UnusedGradients
from hvdp.torch.elastic.sampler import ElasticSampler
from hvdp.torch.functions import broadcast_parameters, broadcast_states
from hvdp.torch.generators import DefaultGenerators
from hvdp.torch.pickling import from_host, mapped, reduce_tensor, to_host
from hvdp.torch.refusals import fault
from hvdp.torch.sharding.late_weights import LateWeights

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class _StateDictHandler(CopyingHandler):
    """For something with a state dict that is the same on all ranks, such as a scheduler."""

    def read(self) -> Any:
        return copy.deepcopy(self.value.state_dict())

    def write(self, content: Any) -> None:
        self.value.load_state_dict(copy.deepcopy(content))  # which may keep what it is given


class _RankHandler(RankHandler):
    @staticmethod
    def kept(state: Any) -> Any:
        return copy.deepcopy(mapped(to_host, state))

    @staticmethod
    def fresh(state: Any) -> Any:
        return mapped(from_host, copy.deepcopy(state))


class SamplerStateHandler(_StateDictHandler):
    """Loading also shares the rest of the epoch among the present ranks."""


class _ScalerStateHandler(_StateDictHandler):
    def write(self, content: Any) -> None:
        super().write(content)
        # After a step that failed halfway, it would refuse to unscale again.
        compat.forget_unscaling(self.value)


class _EpochHandler(CopyingHandler):
    """For a `DistributedSampler`, whose rank and size are each rank's own."""

    def __init__(self, value: DistributedSampler[int]) -> None:
        is_known = runtime.current() is not None
        place = (runtime.rank(), runtime.size()) if is_known else None
        self._follows_job = place == (value.rank, value.num_replicas)
        super().__init__(value)

    def read(self) -> int:
        return self.value.epoch

    def write(self, content: int | DistributedSampler[int]) -> None:
        sampler = self.value
        if self._follows_job and runtime.current() is not None:
            options = (sampler.shuffle, sampler.seed, sampler.drop_last)
            place = (runtime.size(), runtime.rank())
            if place != (sampler.num_replicas, sampler.rank):
                DistributedSampler.__init__(sampler, sampler.dataset, *place, *options)
        # An older commit holds the whole sampler.
        sampler.set_epoch(content.epoch if isinstance(content, DistributedSampler) else content)


def load_model(model: torch.nn.Module, content: Any) -> None:
    if hasattr(content, "forms"):
        model_state.fit(model, content.forms, ("persistent", "transient", "derived"))
    loaded = copy.copy(content)
    for name, value in content.items():
        if name.endswith(model_state.EXTRA):
            loaded[name] = copy.deepcopy(value)  # a layer may keep it, and change it later
    model.load_state_dict(loaded)
    slots = model_state.slots(model)
    for name, saved in getattr(content, "unsaved", {}).items():
        if name in slots:
            model_state.overwrite(slots[name], saved)
    model.zero_grad()  # or the failed step's gradients would add to the next one's


def _is_large(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and not fault(value) and value.nbytes >= FROZEN_BYTES


def _has_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    words = getattr(torch, f"int{8 * min(first.itemsize, 8)}")
    return torch.equal(*(t.resolve_conj().reshape(-1).view(words) for t in (first, second)))


class _Awaiting:
    """Has `state_dict()` raise after an abort, before `torch.save` has emptied the older file."""

    __call__ = staticmethod(await_results_in_training)

    def __reduce__(self) -> tuple[type, tuple[type]]:
        return functools.partial, (slice,)  # does nothing, so a pickled model needs no hvdp


class ModelStateHandler(_StateDictHandler):
    """The copy is a state dict. Its attributes hold the tensors and shapes that it leaves out."""

    def __init__(self, value: torch.nn.Module) -> None:
        super().__init__(value)
        if elastic_client.current() and not isinstance(value, torch.jit.ScriptModule):
            value.register_state_dict_pre_hook(_Awaiting())

    def _unchanged(self, content: Mapping[str, object]) -> dict[int, torch.Tensor]:
        """The last copy of each frozen tensor that still has the same bytes, by the tensor's id.

        A version would not tell, since a write through `.data` leaves it as it was.
        """
        trained = {
            n for n, p in self.value.named_parameters(remove_duplicate=False) if p.requires_grad
        }
        before, found = getattr(self, "saved", {}), {}
        for name in content.keys() - trained:
            new, old = content[name], before.get(name)
            if _is_large(new) and _is_large(old) and _has_same_bytes(new, old):
                found[id(new)] = old
        return found

    def save(self) -> None:
        content = self.value.state_dict()
        unchanged = self._unchanged(content)
        self.saved = self._completed(copy.deepcopy(content, dict(unchanged)))
        self.frozen = list(unchanged.values())

    def read(self) -> Any:
        return self._completed(super().read())

    def _completed(self, content: Any) -> Any:
        if isinstance(content, OrderedDict):
            slots = model_state.slots(self.value)
            vars(content)["forms"] = {name: model_state.form_of(s) for name, s in slots.items()}
            vars(content)["unsaved"] = {
                name: tensor.detach().clone()
                for name, slot in slots.items()
                if slot.kind != "persistent"
                and (tensor := slot.get()) is not None
                and not is_lazy(tensor)
            }
        return content

    def write(self, content: Any) -> None:
        load_model(self.value, content)

    def sync(self) -> None:
        broadcast_parameters(self.value, 0)
        self.value.zero_grad()


class OptimizerStateHandler(_StateDictHandler):
    def gather(self) -> None:
        if hasattr(self.value, "_hvdp"):
            self.value.consolidate_state_dict(to=None)

    def write(self, content: Any) -> None:
        del self.value.param_groups[len(content["param_groups"]) :]  # added since the commit
        self._load(copy.deepcopy(content))

    def _load(self, content: Any) -> None:
        self.value.load_state_dict(content)
        self.value.zero_grad()

    def sync(self) -> None:
        mine = self.value.state_dict() if runtime.rank() == 0 else {}
        like = self.value.param_groups[0]["params"][0]
        self._load(broadcast_states([(mine, like)], 0, global_process_set)[0])


Registry = list[tuple[type, type[StateHandler]]]
_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (GradScaler, _ScalerStateHandler),
    (LRScheduler, _StateDictHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a type and its handler class. A value gets the first that it is an instance of."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    global _registry
    _registry = list(registry)


def has_state_dict(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def require_no_objects_in(name: str, value: Any) -> None:
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple) and any(map(has_state_dict, items)):
        raise ValueError(
            f"{name} is a {type(value).__name__} of objects that must be restored in place. "
            "Give each a keyword of its own, or put modules in a torch.nn.ModuleList."
        )


class TorchState(ObjectState):
    """Modules, optimizers, samplers and all else with a `state_dict` are restored in place.

    Each rank keeps its own random generators, and its own state of an object that hvdp does not
    know to be the same on all. Other keyword arguments are tracked as by `ObjectState`.
    """

    _reducers: ClassVar[Reducers] = {torch.Tensor: reduce_tensor}
    _rank_handler = _RankHandler

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(None, None, model=model, optimizer=optimizer, **kwargs)
        self._unused = UnusedGradients()
        self._track("_gradients", {})
        self._track(RANDOM, DefaultGenerators())

    def _optimizers(self) -> dict[str, Optimizer]:
        values = {name: handler.value for name, handler in sorted(self._handlers.items())}
        return {name: value for name, value in values.items() if isinstance(value, Optimizer)}

    def _gather(self) -> None:
        self._unused.gather(self._optimizers())
        super()._gather()

    def save(self) -> None:
        self._gradients = self._unused.read()
        super().save()

    def sync(self) -> None:
        self._saved["_gradients"] = self._unused.read()  # they go with the models as they are now
        super().sync()

    def _assign(self, values: dict[str, Any]) -> None:
        super()._assign(values)
        self._unused.write(self._optimizers(), self._gradients)

    def _handler_for(self, name: str, value: Any) -> StateHandler | None:
        if hasattr(value, "load_state_dicts"):
            return _RankHandler(value, name)
        for kind, handler in _registry:
            if isinstance(value, kind):
                return handler(value)
        if has_state_dict(value):
            return _RankHandler(value, name)
        if isinstance(value, DistributedSampler):
            return _EpochHandler(value)
        require_no_objects_in(f"state.{name}", value)
        return super()._handler_for(name, value)

    def _copy(self, value: Any) -> Any:
        # A loss, say, which deepcopy refuses while it is part of a graph.
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            value = value.detach()
        return super()._copy(value)

    def _store(self) -> None:
        gpus = getattr(torch, device.GPU_TYPE)
        if self._writer and gpus.is_initialized():
            gpus.current_stream().synchronize()  # the writer reads the copies on another
        super()._store()

    def restore(self) -> None:
        LateWeights.give_up_all()
        super().restore()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
            elif isinstance(handler, _EpochHandler):
                handler.write(handler.read())
