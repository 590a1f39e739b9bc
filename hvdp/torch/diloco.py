"""`DiLoCo` for PyTorch: finds the weights, and surrounds the optimizer's own step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from types import MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdp.adapter import Array, runtime
from hvdp.adapter.diloco import OuterLoop, State
from hvdp.torch import compat, model_state
from hvdp.torch.aliasing import write_back
from hvdp.torch.grads.autograd import uncompiled
from hvdp.torch.grads.feedback import convert
from hvdp.torch.live_modules import live
from hvdp.torch.optimizer import DistributedOptimizer
from hvdp.torch.refusals import explain, fault
from hvdp.torch.tensors import never_compiled, to_array, to_tensor
from hvdp.torch.weighting import weighting

KEY = "hvdp_diloco"
"""Beside "state" and "param_groups", where a plain optimizer ignores it."""


def _nothing(*_: object) -> None:
    pass


class _Hook(functools.partial):
    """Lies on a layer in mid-round, when the layer's weights are this rank's own."""

    def __deepcopy__(self, memo: dict[int, object]) -> Callable[..., None]:
        """A layer's tensors come before its hooks, so `memo` has their copies by now."""
        self.func.__self__.share_with_copies(self.args[0].values(), memo)  # type: ignore[attr-defined]
        return _nothing

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "In the middle of a round of DiLoCo, a pickled model would be this rank's own. Call "
            "optimizer.synchronize() on every rank first, or save model.state_dict()."
        )


def _models_of(params: Sequence[Tensor], saved: Collection[str]) -> list[nn.Module]:
    """The outermost modules that hold any of them, in the order of their first.

    One rank alone may have wrapped a model, so those come first that the ranks have broadcast, and
    then those whose names are in a `saved` state. The former also spare a search of the heap.
    """
    places = {param: at for at, param in enumerate(params)}

    def holders(models: Iterable[nn.Module]) -> dict[nn.Module, int]:
        return {
            model: min(found)
            for model in map(compat.without_compiler, models)
            if (found := [places[param] for param in model.parameters() if param in places])
        }

    def hold_all(models: Iterable[nn.Module]) -> bool:
        return {param for model in models for param in model.parameters()} >= places.keys()

    shown = model_state.shown_models(runtime.communicator() if runtime.current() else None)
    if not hold_all(firsts := holders(shown.values())):
        firsts = holders(live(nn.Module))
        named = [model for model in firsts if any(n in saved for n, _ in model.named_parameters())]
        firsts = holders(named) if hold_all(named) else firsts
    inner = {layer for model in firsts for layer in model.modules() if layer is not model}
    return sorted(firsts.keys() - inner, key=firsts.__getitem__)


class _TorchLoop(OuterLoop):
    conversions = to_tensor, to_array

    def __init__(self, optimizer: Optimizer, **settings: Any) -> None:
        super().__init__(**settings)
        self._optimizer, self._models = optimizer, list[nn.Module]()
        self._skips_by_itself = getattr(optimizer, compat.TAKES_LOSS_SCALE, False)
        self._params: dict[Tensor, str] = {}
        self._places: dict[str, Tensor | model_state.Slot] = {}
        self._layers: dict[nn.Module, dict[str, str]] = {}
        """For each layer, the names of what it holds under each key."""
        self._last_trained: list[int] = []
        self._has_hooks = False
        self._own: dict[str, Tensor] = {}
        """This rank's weights, if the script has loaded others since the last step."""
        self._saved_names: Collection[str] = ()
        """While a state from mid-round is being loaded, the names of its weights."""
        model_state.outer_loops.add(self)
        # A prepared loader's position follows the passes, and one hook is enough to see them.
        note_pass = compat.unserializable_hook(uncompiled(lambda _: weighting.settle()))
        for param in [p for p in self._trained() if p.requires_grad and not is_lazy(p)][-1:]:
            param.register_hook(note_pass)

    def _trained(self) -> list[Tensor]:
        """A GAN's loop may turn `requires_grad` on for the backward pass alone."""
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        found = [param for param in params if param.requires_grad or param.grad is not None]
        is_all_off = not any(param.requires_grad for param in found)
        return params if is_all_off and (found or self._saved_names) else found

    def find(self) -> tuple[list[str], list[str]]:
        self._set_hooks(False)
        params = [param for param in self._trained() if not model_state.is_local(param)]
        if not self._params.keys() >= set(params):
            self._models = _models_of(params, self._saved_names)
        names, buffers = dict[Tensor, str](), {}
        for number, model in enumerate(self._models):
            prefix = f"model {number}: " if number else ""
            names |= {param: prefix + name for name, param in model.named_parameters()}
            for name, slot in model_state.slots(model).items():
                tensor, is_saved = slot.get(), slot.kind == "persistent"
                is_own = model_state.is_local(slot.layer) or model_state.is_local(tensor)
                if is_saved and not (is_own or fault(tensor) or model_state.is_random(tensor)):
                    buffers[prefix + name] = slot
        self._params = {p: names.get(p, f"parameter {at}") for at, p in enumerate(params)}
        for param, name in self._params.items():
            if problem := explain(f"DiLoCo needs each weight whole on each rank. {name!r}", param):
                raise ValueError(problem)
        self._places = {**{name: param for param, name in self._params.items()}, **buffers}
        self._layers = {
            layer: {
                k: self._params[p] for k, p in compat.parameters(layer).items() if p in self._params
            }
            for model in self._models
            for layer in model.modules()
        }
        for name, slot in buffers.items():
            self._layers[slot.layer][slot.key] = name
        return list(self._params.values()), list(buffers)

    def _tensor(self, name: str) -> Any:
        place = self._places[name]
        return place if isinstance(place, Tensor) else place.get()

    def read(self, name: str) -> Array:
        return to_array(self._tensor(name).detach())

    def write(self, name: str, value: Array) -> None:
        tensor = self._tensor(name)
        write_back([(0, tensor, to_tensor(value).to(tensor.dtype))], ())

    def _set_hooks(self, are_wanted: bool) -> None:
        self._own = {}
        model_state.outer_loops.add(self)  # again, after the ranks have regrouped
        if are_wanted != self._has_hooks:
            self._has_hooks = are_wanted
            for layer, names in self._layers.items():
                tables = compat.state_hooks(layer), compat.load_pre_hooks(layer)
                hooks = _Hook(self._saving, names), _Hook(self._loading, names)
                for table, hook in zip(tables, hooks, strict=True):
                    table.pop(id(self), None)
                    if are_wanted and names:
                        table[id(self)] = hook

    def _shared(self, name: str) -> Tensor:
        return to_tensor(self.anchors[name]).to(self._tensor(name))

    def stand_ins(self) -> dict[int, Tensor]:
        anchors = self.anchors if self.is_in_mid_round else {}
        return {id(self._tensor(name)): to_tensor(anchor) for name, anchor in anchors.items()}

    @torch.no_grad()
    def share_with_copies(self, names: Iterable[str], copies: dict[int, object]) -> None:
        for name in names:
            if isinstance(twin := copies.get(id(self._tensor(name))), Tensor):
                twin.copy_(self._shared(name))

    def _saving(self, names: dict[str, str], _: nn.Module, state: State, *more: Any) -> None:
        """A model's state holds the anchors, so that no script saves one rank's own weights."""
        for key, name in names.items():
            if not isinstance(state.get(more[0] + key), nn.Parameter | None):
                state[more[0] + key] = self._shared(name)

    def _loading(self, names: dict[str, str], state: State, prefix: str, *_: object) -> None:
        """Loading that state gives this rank its own weights back, which the anchors stand for."""
        for key, name in names.items():
            own = self._own.setdefault(name, self._tensor(name).detach().clone())
            given = state.get(prefix + key)
            if isinstance(given, Tensor) and torch.equal(given.to(own.device), self._shared(name)):
                state[prefix + key] = own

    def step(self, own_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._prepare()
        scaling = {} if self._skips_by_itself else vars(self._optimizer)
        if "found_inf" not in scaling:
            result = own_step(*args, **kwargs)
        else:
            # A GradScaler would skip step() unseen, so it has been told to leave that to us.
            overflow, scale = scaling["found_inf"], scaling["grad_scale"]
            scaling.update(found_inf=None, grad_scale=None)
            if scale is not None:
                factor = scale.double().reciprocal().float()
                for grad in (param.grad for param in self._trained() if param.grad is not None):
                    grad.mul_(factor.to(grad.device))
            result = None if overflow else own_step(*args, **kwargs)
        self._finish()
        return result

    @never_compiled
    def _prepare(self) -> None:
        _require_own_gradients(self._optimizer, self.host)
        if (trained := list(map(id, self._trained()))) != self._last_trained:
            new = (param for param in self._trained() if param not in self._params)
            if self.is_in_mid_round and not all(map(model_state.is_local, new)):
                self.synchronize()
            self._last_trained = trained
        self.before_step()

    @never_compiled
    def _finish(self) -> None:
        self.after_step()
        self._set_hooks(self.is_in_mid_round)

    @never_compiled
    def synchronize(self) -> None:
        super().synchronize()
        self._set_hooks(False)

    def load_state_dict(self, state: State) -> None:
        self._saved_names, self._last_trained = state.get("local", ()), []
        try:
            super().load_state_dict(state)
        finally:
            self._saved_names = ()
            self._set_hooks(self.is_in_mid_round)

    def load_ranks(self, states: Sequence[State]) -> None:
        """`load_state_dict`, from the states of all ranks of a job of another size."""
        self._optimizer.load_state_dict({**states[runtime.rank() % len(states)], KEY: {}})
        self.load_state_dicts([convert(each[KEY], Tensor, to_array) for each in states])

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        if self.host is not None:
            type(self._optimizer).synchronize(self._optimizer)  # type: ignore[attr-defined]
        return nn.utils.clip_grad_norm_(self._trained(), max_norm, norm_type)


def _require_own_gradients(optimizer: Optimizer, host: object) -> None:
    if getattr(optimizer, "process_set", host) is not host:
        raise ValueError(
            "An optimizer cannot be both a DiLoCo and a DistributedOptimizer, which would send "
            "gradients at every step. Give hvd.DiLoCo the plain optimizer, before hvd.prepare()."
        )


def DiLoCo(optimizer: Optimizer, **settings: Any) -> Any:
    """Make `optimizer` step alone, and share the weights every `sync_every` steps. Returns it.

    The settings are `sync_every=100`, `outer_lr=0.7`, `outer_momentum=0.9`, `compression=None`,
    `fragments=1`, `delay=0`, `alpha=0.0` and `dense_within_host=False`.

    All ranks begin with the same weights, step equally often, and call `optimizer.synchronize()`
    at the end. Until then `model.state_dict()` holds the last shared model.
    """
    if not isinstance(optimizer, Optimizer) or hasattr(optimizer, "_diloco"):
        raise ValueError(f"DiLoCo takes a plain torch.optim.Optimizer, not {type(optimizer)}.")
    _require_own_gradients(optimizer, None)
    loop = _TorchLoop(optimizer, **settings)
    if loop.host is not None:
        DistributedOptimizer(optimizer, process_set=loop.host)
    own_step = optimizer.step

    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return loop.step(own_step, *args, **kwargs)

    if hasattr(own_step, compat.SCHEDULER_MARK):
        setattr(step, compat.SCHEDULER_MARK, True)
    # A pickle of an optimizer holds none of these, and so opens as the plain one.
    vars(optimizer).update(
        {compat.TAKES_LOSS_SCALE: True},
        _diloco=loop,
        step=MethodType(step, optimizer),
        synchronize=loop.synchronize,
        load_state_dicts=loop.load_ranks,
        clip_grad_norm_=loop.clip_grad_norm_,
    )
    optimizer.register_state_dict_post_hook(
        lambda _, state: state.update({KEY: convert(loop.state_dict(), np.ndarray, to_tensor)})
    )
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state: loop.load_state_dict(convert(state.get(KEY, {}), Tensor, to_array))
    )
    return optimizer
