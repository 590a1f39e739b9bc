"""Shows a model to the check of the replicas, and keeps its running statistics the same."""

from __future__ import annotations

import marshal
import numbers
import weakref
from collections.abc import Hashable, Mapping
from operator import is_, itemgetter

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdp.adapter import FIRST_ADDRESS, MEMORY, Communicator
from hvdp.gradients import digest
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.replicas import Replica
from hvdp.torch import compat, model_state, operations
from hvdp.torch.aliasing import digest_of
from hvdp.torch.grads.parameters import Parameters
from hvdp.torch.model_state import Slot, is_local, shown_models
from hvdp.torch.refusals import fault
from hvdp.torch.tensors import addresses, versions

_HOW_NOT_WHAT = ("foreach", "fused", "capturable")
_WORDS = np.frombuffer(MEMORY, np.uint16)


def _plain(option: object, reads_gpu: bool) -> Hashable:
    if type(option) in (float, bool, int, str, type(None)):
        return option
    if isinstance(option, list | tuple):
        return tuple(_plain(each, reads_gpu) for each in option)
    if isinstance(option, Tensor) and (option.is_cpu or reads_gpu):
        return _plain(option.tolist(), reads_gpu)
    return float(option) if isinstance(option, numbers.Real) else type(option).__name__


class _Ends:
    """Reads the first and last bytes of many host tensors in one call.

    They show at once most changes that no version does, as through `.data`.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        readable = [
            t for t in tensors if not fault(t) and t.is_cpu and t.itemsize > 1 and t.numel()
        ]
        self._storages = [tensor.untyped_storage() for tensor in readable]
        places = []
        for tensor in readable:
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            for element in (0, last):
                start = tensor.data_ptr() + element * tensor.itemsize - FIRST_ADDRESS
                places += [start // 2, (start + tensor.itemsize) // 2 - 1]
        self._places = np.array(places, np.intp)

    def read(self) -> bytes:
        return _WORDS.take(self._places).tobytes()


class TorchReplica(Replica):
    """The optimizer's parameters, and the rest of each model that they are known to be part of."""

    def __init__(
        self,
        optimizer: Optimizer,
        own: Parameters,
        given: Mapping[Tensor, str],
        model: nn.Module | None,
        reducer: GradientReducer,
    ) -> None:
        """`own` changes along with the optimizer. `given` may name parameters that it lacks."""
        self.is_gathered = False
        """Whether each step ends with the same weights on all ranks, whatever they were before."""
        self._optimizer, self._own, self._given = weakref.ref(optimizer), own, given
        self._model, self._reducer, self._process_set = model, reducer, reducer.process_set
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._statistics: list[Slot] = []
        self._others: dict[int, int] = {}
        """For each other model that was broadcast, the sum of its versions when first seen."""
        self._found_for: object = None
        self._ends = _Ends([])
        self._as_stepped: tuple[int, bytes] | None = None

    def _find(self) -> bool:
        """Returns whether the tensors are other ones than before, or lie elsewhere."""
        own, shown = self._own.names, shown_models(self._reducer.comm)
        models = [each for each in shown.values() if any(map(own.__contains__, each.parameters()))]
        models += [self._model] if self._model is not None and self._model not in models else []
        named, statistics = {**self._given, **own}, dict[tuple[int, str], Slot]()
        for model in models:
            state, found = model_state.compared(model, self._process_set)
            named |= {tensor: name for name, tensor in state.items() if tensor not in self._given}
            statistics |= {(id(slot.layer), slot.key): slot for slot in found}
        unique: dict[str, Tensor] = {}
        for tensor, name in named.items():
            if not is_local(tensor):
                unique[name if name not in unique else f"{name} ({len(unique)})"] = tensor
        before = self._tensors, self._addresses
        self._names, self._tensors = list(unique), list(unique.values())
        self._statistics, self._addresses = list(statistics.values()), addresses(self._tensors)
        for number, model in shown.items():
            if model not in models:
                self._others.setdefault(number, sum(versions(list(model.parameters()))))
        return before[1] != self._addresses or not all(map(is_, before[0], self._tensors))

    def _follow(self) -> None:
        now = self._own.moves, max(shown_models(self._reducer.comm), default=None)
        if self._found_for != now:
            self._find()
            self._found_for, self._ends = now, _Ends(self._own.tensors)

    def digests(self) -> dict[str, int]:
        with compat.without_subclasses():
            self._find()
            named = dict(zip(self._names, self._tensors, strict=True))
            # A model that every rank goes on changing is being trained, if not by this optimizer.
            for number, model in shown_models(self._reducer.comm).items():
                if sum(versions(list(model.parameters()))) > self._others.get(number, np.inf):
                    state, _ = model_state.compared(model, self._process_set)
                    label = f"{type(model).__name__} {number}"
                    named |= {f"{label}: {name}": t for name, t in state.items() if not is_local(t)}
        return _digests(named)

    def last_digests(self) -> dict[str, int]:
        with compat.without_subclasses():
            if self._as_stepped is None or self._find():
                return {}
            if self._as_stepped != (sum(versions(self._tensors)), self._ends.read()):
                return {}
        return _digests(dict(zip(self._names, self._tensors, strict=True)))

    def _groups(self) -> tuple[list[str], list[dict[str, object]]]:
        optimizer = self._optimizer()
        if optimizer is None:
            return [], []
        return [
            key for key in optimizer.defaults if key not in _HOW_NOT_WHAT
        ], optimizer.param_groups

    def options(self, reads_gpu: bool = True) -> dict[str, Hashable]:
        keys, groups = self._groups()
        return {
            f"{key!r} of group {number}": _plain(group.get(key), reads_gpu)
            for number, group in enumerate(groups)
            for key in keys
        }

    def summary(self) -> object:
        keys, groups = self._groups()
        try:
            options: object = marshal.dumps(list(map(itemgetter(*keys), groups)), 2)
        except (KeyError, TypeError, ValueError):  # there are tensors or other objects among them
            options = self.options(reads_gpu=False)
        self._follow()
        writes = sum(versions(self._tensors)) - self._as_stepped[0] if self._as_stepped else 0
        return options, writes, digest.of_bytes(self._ends.read())

    def progress(self) -> Hashable:
        optimizer = self._optimizer()
        first = next(iter(optimizer.state.values()), None) if optimizer else None
        return bool(first) if isinstance(first, dict) else first is not None

    def stepped(self) -> None:
        if self._as_stepped is None:
            self._follow()
        # The ends are read only where they were found to lie before this step.
        ends = b"" if self.is_gathered else self._ends.read()
        self._as_stepped = sum(versions(self._tensors)), ends

    def tensors(self) -> dict[str, Tensor]:
        """All that the ranks keep the same."""
        with compat.without_subclasses():
            self._find()
        named = dict(zip(self._names, self._tensors, strict=True))
        named |= {f"statistic {at}": slot.get() for at, slot in enumerate(self._statistics)}
        return {name: tensor for name, tensor in named.items() if not fault(tensor)}

    def share_statistics(self, comm: Communicator, name: str) -> None:
        """As under DDP, all ranks take the first one's, so they evaluate and save one model."""
        if self._found_for is None:
            with compat.without_subclasses():
                self._follow()
        if tensors := [t.data for slot in self._statistics if not fault(t := slot.get())]:
            send = operations.broadcast(tensors, comm.ranks[0], self._process_set, in_place=True)
            send.run(name, "running statistics")


def _digests(named: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: digest_of(tensor) for name, tensor in named.items() if not fault(tensor)}
