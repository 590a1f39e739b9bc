"""Shows a model to the check of the replicas, and keeps its running statistics the same."""

from __future__ import annotations

import marshal
import numbers
import weakref
from collections.abc import Hashable, Mapping
from operator import itemgetter

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdp.adapter import FIRST_ADDRESS, MEMORY, Communicator
from hvdp.gradients import digest
from hvdp.gradients.reducer import GradientReducer
from hvdp.gradients.replicas import Replica
from hvdp.torch import compat, model_state, operations
from hvdp.torch.aliasing import digest_of
from hvdp.torch.device import wait_for_gpus
from hvdp.torch.grads.parameters import Parameters
from hvdp.torch.model_state import Slot, is_local, shown_models
from hvdp.torch.refusals import fault
from hvdp.torch.tensors import addresses, span, versions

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
        self.tensors = [tensor for tensor in tensors if not is_local(tensor) and not fault(tensor)]
        self.addresses = addresses(self.tensors)
        readable = [t for t in self.tensors if t.is_cpu and t.itemsize > 1 and t.numel()]
        self._storages = [tensor.untyped_storage() for tensor in readable]
        places = []
        for tensor in readable:
            for element in (0, span(tensor) - 1):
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
        self._named: dict[str, Tensor] = {}
        self._statistics: list[Slot] = []
        self._others: dict[int, int] = {}
        """For each other model that was broadcast, the sum of its versions when first seen."""
        self._found_for: object = None
        self._ends = _Ends([])
        self._as_stepped: tuple[int, bytes] | None = None
        self._at_start: dict[int | None, dict[str, int]] = {}
        """The digests from before a first step that gathers, by the last broadcast before it."""

    def _find(self) -> None:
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
        self._named, self._statistics = unique, list(statistics.values())
        for number, model in shown.items():
            if model not in models:
                self._others.setdefault(number, sum(versions(list(model.parameters()))))

    def _last_broadcast(self) -> int | None:
        return max(shown_models(self._reducer.comm), default=None)

    def _follow(self) -> None:
        now = self._own.moves, self._reducer.generation, self._last_broadcast()
        if self._found_for != now:
            self._find()
            self._found_for, self._ends = now, _Ends(self._own.tensors)

    def digests(self) -> dict[str, int]:
        # A gather has blended the ranks' weights, so it only looks as if they had agreed.
        if blended := self._at_start.get(self._last_broadcast()):
            return blended
        with compat.without_subclasses():
            self._find()
            named = dict(self._named)
            # A model that every rank goes on changing is being trained, if not by this optimizer.
            for number, model in shown_models(self._reducer.comm).items():
                if sum(versions(list(model.parameters()))) > self._others.get(number, np.inf):
                    state, _ = model_state.compared(model, self._process_set)
                    label = f"{type(model).__name__} {number}"
                    named |= {f"{label}: {name}": t for name, t in state.items() if not is_local(t)}
        return _digests(named)

    def last_digests(self) -> dict[str, int]:
        """Only of the optimizer's own, since a script may merge them into frozen ones unseen."""
        if blended := self._at_start.get(self._last_broadcast()):
            return blended
        ends, names = self._ends, {tensor: name for name, tensor in self._named.items()}
        with compat.without_subclasses():
            is_in_place = addresses(ends.tensors) == ends.addresses
            if not is_in_place or self._as_stepped != (self._writes(), ends.read()):
                return {}
            if not wait_for_gpus(ends.tensors):  # the garbage collector may call from anywhere
                return {}
        return _digests({names[tensor]: tensor for tensor in ends.tensors if tensor in names})

    def _writes(self) -> int:
        return sum(versions([*self._named.values()]))

    def _groups(self) -> tuple[list[str], list[dict[str, object]]]:
        optimizer = self._optimizer()
        if optimizer is None:
            return [], []
        keys = [key for key in optimizer.defaults if key not in _HOW_NOT_WHAT]
        return keys, optimizer.param_groups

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
        writes = self._writes() - self._as_stepped[0] if self._as_stepped else 0
        return options, writes, digest.of_bytes(self._ends.read())

    def progress(self) -> Hashable:
        optimizer, self._at_start = self._optimizer(), {}
        if self.is_gathered:
            self._at_start = {self._last_broadcast(): self.digests()}
        first = next(iter(optimizer.state.values()), None) if optimizer else None
        return bool(first) if isinstance(first, dict) else first is not None

    def stepped(self) -> None:
        if self._as_stepped is None:
            self._follow()
        if self._reducer.steps > 1:
            self._at_start = {}
        # The ends are read only where they were found to lie before this step.
        ends = b"" if self.is_gathered else self._ends.read()
        self._as_stepped = self._writes(), ends

    def tensors(self) -> dict[str, Tensor]:
        """All that the ranks keep the same."""
        with compat.without_subclasses():
            self._find()
        statistics = {f"statistic {at}": each for at, each in enumerate(self._running_statistics())}
        return {name: each for name, each in self._named.items() if not fault(each)} | statistics

    def _running_statistics(self) -> list[Tensor]:
        """Writes to these leave the versions that a graph has saved."""
        found = (slot.get() for slot in self._statistics)
        return [tensor.data for tensor in found if tensor is not None and not fault(tensor)]

    def share_statistics(self, comm: Communicator, name: str) -> None:
        """As under DDP, all ranks take the first one's, so they evaluate and save one model."""
        if self._found_for is None:
            with compat.without_subclasses():
                self._follow()
        if tensors := self._running_statistics():
            send = operations.broadcast(tensors, comm.ranks[0], self._process_set, in_place=True)
            send.run(name, "running statistics")


def _digests(named: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: digest_of(tensor) for name, tensor in named.items() if not fault(tensor)}
