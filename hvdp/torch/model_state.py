"""Knows where a module keeps state besides its parameters, and how to replace that."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.ao.quantization.fake_quantize import FakeQuantizeBase
from torch.ao.quantization.observer import ObserverBase
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from hvdp.adapter import Communicator, ProcessSet, runtime
from hvdp.torch import compat
from hvdp.torch.aliasing import write_back
from hvdp.torch.live_modules import live
from hvdp.torch.nested import digest, is_dense, is_random
from hvdp.torch.refusals import fault, start_of

EXTRA = compat.EXTRA_STATE
_owners: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
"""Tried first, since a script may broadcast at every step and the search is slow."""
_OBSERVERS = (compat.NormBase, ObserverBase, FakeQuantizeBase)
_STATISTICS = {"running", "moving", "tracked", "mean", "var"}
"""Words in the name of a buffer that each rank fills from its own batches."""
_LOCAL = "_is_local_to_rank"
_shown: WeakKeyDictionary[Communicator, WeakValueDictionary[int, nn.Module]] = WeakKeyDictionary()
_numbers: WeakKeyDictionary[Communicator, Iterator[int]] = WeakKeyDictionary()


class Drifting(Protocol):
    def stand_ins(self) -> dict[int, Tensor]:
        """By the id of each tensor that is this rank's own for now, its last shared value."""


outer_loops: WeakSet[Drifting] = WeakSet()
"""Those of the optimizers that step alone under DiLoCo in the present job."""
runtime.before_shutdown(outer_loops.clear)


class Slot(NamedTuple):
    """A place in a layer that holds a tensor or None, and that is no parameter."""

    layer: nn.Module
    key: str
    kind: str
    """A buffer is "persistent" or "transient", and a computed weight is "derived"."""

    def get(self) -> Tensor | None:
        return getattr(self.layer, self.key, None)


Form = tuple[str, Tensor | None, str, dict[str, int]]
"""What a slot holds, without the values. It is a plain tuple because commits store it.

That is its kind, a like tensor on the meta device, the type of its device ("none" for None, and
"other" if it is not dense), and the attributes that may record its length, as a cache's do.
"""


def _prefixed(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in model.named_modules(remove_duplicate=False):
        yield (f"{name}." if name else ""), layer


def slots(model: nn.Module) -> dict[str, Slot]:
    found = {}
    for prefix, layer in _prefixed(model):
        for key in dict(compat.buffers(layer).items()):  # TorchScript's cannot be iterated
            kind = "transient" if key in compat.transient_buffers(layer) else "persistent"
            found[prefix + key] = Slot(layer, key, kind)
        # These hooks compute a weight before each forward pass, and it may be read before that.
        for hook in compat.forward_pre_hooks(layer).values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                key = getattr(
                    hook, compat.PRUNED_NAME if isinstance(hook, BasePruningMethod) else "name"
                )
                found[prefix + key] = Slot(layer, key, "derived")
    return found


def keep_local(*parts: Tensor | nn.Module) -> None:
    """Declare that these tensors, or all of these modules, may differ between ranks.

    hvdp then neither compares them nor shares their running statistics.
    """
    for part in parts:
        if not isinstance(part, Tensor | nn.Module):
            raise ValueError(f"keep_local takes tensors and modules, not {type(part).__name__}.")
        inside = [*part.modules(), *part.parameters()] if isinstance(part, nn.Module) else [part]
        for each in inside:
            vars(each)[_LOCAL] = True


def is_local(part: object) -> bool:
    return _LOCAL in getattr(part, "__dict__", ())


def is_declared(model: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether the model's tensor of this name may differ. Lightning only prints its example."""
    path, _, key = name.rpartition(".")
    return is_local(tensor) or is_local(model.get_submodule(path)) or "example_input" in key


def is_statistic(slot: Slot, process_set: ProcessSet) -> bool:
    """Whether each rank fills it from its own batches."""
    layer, is_named_so = slot.layer, not _STATISTICS.isdisjoint(slot.key.split("_"))
    is_shared = isinstance(layer, compat.NormBase) and vars(layer).get("process_set") is process_set
    return not is_shared and (is_named_so or isinstance(layer, _OBSERVERS))


def compared(model: nn.Module, process_set: ProcessSet) -> tuple[dict[str, Tensor], list[Slot]]:
    """The parameters and saved buffers that must be equal on all ranks, and the statistics."""
    state, statistics = dict[str, Tensor](model.named_parameters()), []
    for name, slot in slots(model).items():
        tensor = slot.get()
        if slot.kind != "persistent" or is_local(slot.layer) or is_local(tensor):
            continue
        if is_statistic(slot, process_set):
            statistics.append(slot)
        elif tensor is not None and not is_random(tensor):
            state[name] = tensor
    return state, statistics


def show(model: nn.Module, comm: Communicator) -> None:
    """The ranks have made this model equal. They all call, so they give it the same number."""
    models = _shown.setdefault(comm, WeakValueDictionary())
    for number in [number for number, each in models.items() if each is model]:
        del models[number]
    models[next(_numbers.setdefault(comm, itertools.count(1)))] = model


def shown_models(comm: Communicator | None) -> Mapping[int, nn.Module]:
    return _shown.get(comm, {}) if comm else {}


def module_behind(iterator: object) -> nn.Module | None:
    """The module whose `parameters()` or `named_parameters()` this is, before it is used up."""
    found = (
        inspect.getgeneratorlocals(iterator).get("self") if inspect.isgenerator(iterator) else None
    )
    return found if isinstance(found, nn.Module) else None


def attributes(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that layers hold without telling torch, and that are part of no graph."""
    known = slots(model)
    return {
        prefix + key: value
        for prefix, layer in _prefixed(model)
        for key, value in vars(layer).items()
        if not fault(value) and value.is_leaf and prefix + key not in known
    }


def _sizes(layer: nn.Module, tensor: Tensor | None) -> dict[str, int]:
    numbers = {key: value for key, value in vars(layer).items() if type(value) is int}
    return {
        key: n for key, n in numbers.items() if (n <= 0 if tensor is None else n in tensor.shape)
    }


def form_of(slot: Slot) -> Form:
    tensor = slot.get()
    if tensor is None or not is_dense(tensor) or is_lazy(tensor):
        device = "none" if tensor is None else "other"
        return slot.kind, None, device, _sizes(slot.layer, None)
    like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return slot.kind, like, tensor.device.type, _sizes(slot.layer, tensor)


def fit(model: nn.Module, forms: Mapping[str, Form], kinds: tuple[str, ...]) -> None:
    """Add, remove and reshape the slots of these kinds, until they can take such tensors."""
    mine, layers = slots(model), dict(_prefixed(model))
    for name, slot in mine.items():
        if name not in forms and slot.kind in kinds and slot.kind != "derived":
            compat.buffers(slot.layer).pop(slot.key, None)
    for name, (kind, new, device, sizes) in forms.items():
        key = name.rpartition(".")[2]
        layer = layers.get(name.removesuffix(key))
        if layer is None or kind not in kinds or (kind == "derived" and name not in mine):
            continue  # the models differ in more than state, which whoever fills them reports
        if key not in compat.buffers(layer) and kind != "derived":
            vars(layer).pop(key, None)
            layer.register_buffer(key, None, persistent=kind == "persistent")
        old = getattr(layer, key)
        if device == "other" or _fits(old, new):
            continue
        if new is not None:
            near = [old, *layer.parameters(), *model.parameters(), *model.buffers()]
            devices = (t.device for t in near if t is not None and t.device.type == device)
            new = torch.zeros(new.shape, dtype=new.dtype, device=next(devices, device))
        for attribute in _sizes(layer, old).keys() & sizes.keys():
            setattr(layer, attribute, sizes[attribute])
        setattr(layer, key, new)


def _fits(old: Tensor | None, like: Tensor | None) -> bool:
    if old is None or like is None:
        return old is like
    return is_lazy(old) or (is_dense(old) and (old.shape, old.dtype) == (like.shape, like.dtype))


def overwrite(slot: Slot, value: Tensor) -> None:
    """In place if it can be, since the layer may hold views of the tensor."""
    old = slot.get()
    if old is not None and is_dense(value) and not is_lazy(old) and _fits(old, value):
        write_back([(0, old, value)], ())
    else:
        setattr(slot.layer, slot.key, value.clone())


def has_own_loading(model: nn.Module) -> bool:
    """Whether a layer that is not torch's own may derive something in `load_state_dict`."""
    return any(
        not compat.loader(type(layer)).__module__.startswith("torch.")
        or not type(layer).load_state_dict.__module__.startswith("torch.")
        or compat.load_post_hooks(layer)
        or any(not _is_stock(hook) for hook in compat.load_pre_hooks(layer).values())
        for layer in model.modules()
    )


def _is_stock(hook: object) -> bool:
    return getattr(getattr(hook, "hook", hook), "__module__", "").startswith("torch.nn.")


def _place(value: object) -> int:
    return start_of(value) if isinstance(value, Tensor) and not fault(value) else 0


def owner_of(content: Mapping[str, object]) -> nn.Module | None:
    """The module whose present `state_dict()` this is, if there is exactly one."""
    layers = list(getattr(content, compat.LAYERS_IN_STATE, ()))
    children = [name for name in layers if name and "." not in name]

    def matching(models: Iterable[nn.Module]) -> list[nn.Module]:
        return [
            model
            for model in models
            if [name for name, child in compat.children(model).items() if child is not None]
            == children
            and _is_state_of(model, content)
        ]

    if not layers:
        return None
    # Only shared memory proves that a model is the one, without a look at all the others.
    known = [model for model in _owners.values() if any(map(_place, model.parameters()))]
    owners = matching(known) or matching(live(nn.Module))
    return _owners.setdefault(id(owners[0]), owners[0]) if len(owners) == 1 else None


def _is_state_of(model: nn.Module, content: Mapping[str, object]) -> bool:
    held = dict(model.named_parameters(remove_duplicate=False))
    held |= {name: slot.get() for name, slot in slots(model).items()}  # type: ignore[misc]
    common = [name for name in held if name in content]
    # This comes first, since the state_dict() of an unrelated model may have effects.
    if any(_place(held[name]) != _place(content[name]) for name in common):
        return False
    if not common and any(True for _ in model.parameters()):
        return False
    try:
        theirs = model.state_dict()
        return list(theirs) == list(content) and all(
            (_place(value) and _place(value) == _place(content[name]))
            or digest(value, name) == digest(content[name], name)
            for name, value in theirs.items()
        )
    except Exception:
        return False  # it is not the model that has just given its state


def with_originals(tensor: Tensor) -> list[Tensor]:
    """A sparse or quantized tensor, and the parameters and buffers that it was detached from.

    `copy_` gives such a tensor new indices or a new scale, which those would not see.
    """

    def place(each: Tensor) -> int:
        if each.layout != tensor.layout or each.dtype != tensor.dtype:
            return 0
        values = compat.sparse_values(each) if each.is_sparse else each
        return compat.storage_identity(values.untyped_storage())

    if not (tensor.is_sparse or tensor.is_quantized):
        return [tensor]
    layers = live(nn.Module)
    held = [t for layer in layers for t in (*layer.parameters(False), *layer.buffers(False))]
    return [tensor, *(each for each in held if each is not tensor and place(each) == place(tensor))]
