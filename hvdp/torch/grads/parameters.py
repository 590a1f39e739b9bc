"""Which parameters' gradients an optimizer reduces. Each has one owner, the latest to ask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor

from hvdp.gradients.buckets import Groups
from hvdp.gradients.reducer import GradientReducer
from hvdp.torch.grads.flat import axes_of, spec_of
from hvdp.torch.tensors import addresses

Owner = TypeVar("Owner")
TensorGroups = int | Sequence[Sequence[Tensor]] | None


class Ownership(Generic[Owner]):
    def __init__(self) -> None:
        # By id, since a weak reference to a parameter would stop `torch.utils.swap_tensors`.
        self._owners: WeakValueDictionary[int, Owner] = WeakValueDictionary()
        self.transfers = 0
        """Changes whenever a parameter gets another owner."""

    def of(self, param: Tensor) -> Owner | None:
        return self._owners.get(id(param))

    def all(self) -> list[Owner]:
        return list(dict.fromkeys(self._owners.values()))

    def give(self, params: Sequence[Tensor], owner: Owner | None) -> None:
        self.transfers += 1
        for param in params:
            if owner is None:
                del self._owners[id(param)]
            else:
                self._owners[id(param)] = owner


class Parameters:
    """The lists and dicts here are only ever changed in place, so others may hold them."""

    def __init__(self, reducer: GradientReducer, groups: TensorGroups) -> None:
        self.tensors: list[Tensor] = []
        self.names: dict[Tensor, str] = {}
        self.moves = 0
        """Grows whenever `follow` finds other tensors, or finds them in other memory."""
        self._reducer, self._groups = reducer, groups
        self._memory: list[object] | None = None

    def add(self, names: Mapping[Tensor, str]) -> None:
        self.tensors += names
        self.names |= names
        self._memory = None

    def clear(self) -> None:
        self.tensors.clear()
        self.names.clear()
        self._memory = None

    @property
    def have_changed(self) -> bool:
        """Whether some were added or removed since the last `follow`."""
        return self._memory is None

    def follow(self) -> None:
        """Tell the reducer if a parameter has been added, converted, moved or materialised."""
        memory: list[object] = [*addresses(self.tensors)]
        if not all(memory):  # a sparse or lazy parameter has no address
            memory += [(param.dtype, param.device, param.size()) for param in self.tensors]
        if memory == self._memory:
            return
        self._memory, self.moves, specs = memory, self.moves + 1, []
        for param, name in self.names.items():
            dtype = getattr(param, "grad_dtype", None) if param.requires_grad else None
            # Autograd lays a gradient out like its parameter, channels_last included.
            specs.append(spec_of(param, name, dtype or param.dtype, axes_of(param)))
        if tuple(specs) != self._reducer.plan.tensors:
            self._reducer.set_specs(specs, self._group_indices())

    def _group_indices(self) -> Groups:
        if self._groups is None or isinstance(self._groups, int):
            return self._groups
        index = {param: at for at, param in enumerate(self.tensors)}
        return [[index[param] for param in group if param in index] for group in self._groups]
