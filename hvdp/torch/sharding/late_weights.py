"""Lets `step()` return while weights are still being gathered. A weight's first use waits for it.

Until then the parameter has another class, whose `__torch_function__` torch calls for any use
from Python, however the model reaches it. The few calls that torch reports to no tensor, such as
`torch.tensor(p)`, are seen by a mode. A parameter that could be read in another way is awaited
in `step()`: one that shares its memory, or that no forward pass has been seen to use.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvdp.adapter import runtime
from hvdp.errors import HorovodInternalError
from hvdp.torch import compat
from hvdp.torch.sharding.gather import GatherWeights, WeightFlat

_LOOK_SECONDS = 0.1
_PATIENCE_SECONDS = 1.0
set_class: Callable[[Tensor, type], None] = vars(object)["__class__"].__set__

_FORM = "shape dtype device layout ndim is_cpu is_cuda is_sparse is_meta is_leaf requires_grad grad"
READS_NO_VALUES = frozenset(
    [getattr(Tensor, name).__get__ for name in (*_FORM.split(), "grad_fn", "nbytes", "itemsize")]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "stride")]
    + [Tensor.is_floating_point, Tensor.is_complex, Tensor.is_contiguous, Tensor.requires_grad_]
    + [Tensor.grad.__set__, Tensor.requires_grad.__set__, *compat.BOOKKEEPING]  # type: ignore[union-attr,attr-defined]
)


def instances(kind: type, values: Iterable[Any]) -> Iterator[Any]:
    """The arguments of exactly this class, also those inside lists and dicts."""
    for value in values:
        if type(value) is kind:
            yield value
        elif issubclass(type(value), list | tuple | dict):  # isinstance would read `__class__`
            yield from instances(kind, value.values() if isinstance(value, dict) else value)


class _LateParameter(nn.Parameter):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in READS_NO_VALUES:
            with compat.without_subclasses():
                return func(*args, **kwargs)
        used = list(instances(cls, (args, kwargs)))
        for param in used:
            LateWeights.release(param, is_used=True)
        if not used:  # it lies in some other container
            LateWeights.finish_all()
        return func(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type[nn.Parameter]:  # type: ignore[override]
        """TorchScript only asks what a parameter is, and from then on reads it from C++."""
        LateWeights.release(self)
        return nn.Parameter

    def __deepcopy__(self, memo: Any) -> Any:
        LateWeights.release(self)  # first, since the copy takes the original's class
        return self.__deepcopy__(memo)


class _UnreportedReads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if LateWeights.are_late() and _LateParameter not in types:
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) is _LateParameter and func not in READS_NO_VALUES:
                    LateWeights.release(value)
        return func(*args, **kwargs or {})


_MODE = _UnreportedReads()


def _use_mode(is_wanted: bool) -> None:
    """It lies below the script's own modes, which are taken off in the order in which they came.

    Only torch's mode for the default device insists on being lower still.
    """
    modes = compat.current_modes()
    if (_MODE in modes) != is_wanted:
        wanted = [mode for mode in modes if mode is not _MODE]
        if is_wanted:
            wanted.insert(bool(modes) and isinstance(modes[0], compat.DeviceMode), _MODE)
        for _ in modes:
            compat.pop_mode()
        for mode in wanted:
            compat.push_mode(mode)


class LateWeights:
    """The gathers of one optimizer. The training thread owns it, but any thread may `release`."""

    _owners: ClassVar[dict[int, LateWeights]] = {}
    """By the id of each parameter that has not been used since its step."""
    _unfinished: ClassVar[dict[LateWeights, None]] = {}

    def __init__(self) -> None:
        self._request: GatherWeights | None = None
        self._gathers: list[WeightFlat] = []
        self._waiting: dict[int, tuple[Tensor, WeightFlat]] = {}
        self._late: set[int] = set()
        """The ids of the parameters that the last step did not wait for."""
        self._unseen: set[int] = set()
        """Those that no forward pass has been seen to use since that step."""
        self._caught: dict[int, Tensor] = {}
        """The parameters whose use by a forward pass has been seen, and never been missed."""
        self._missed: set[int] = set()

    def start(self, request: GatherWeights, gathers: Sequence[WeightFlat], is_late: bool) -> None:
        """`request` has been submitted. Unless `is_late`, this waits for all of it."""
        for other in [each for each in self._unfinished if each._request and each._request.done]:
            other.finish()  # or a model that has taken its last step would be kept for good
        self._request, self._gathers, self._unfinished[self] = request, list(gathers), None
        if not is_late or compat.has_compiled(or_else=_before_compiling):
            self.finish()
            return
        request.communicator.wake()
        _use_mode(True)
        awaited = set()
        for gather in gathers:
            for param in gather.params:
                if _is_reachable_only_from_python(param):
                    self._waiting[id(param)], self._owners[id(param)] = (param, gather), self
                    set_class(param, _LateParameter)
                if id(param) in self._waiting and id(param) in self._caught:
                    self._late.add(id(param))
                else:
                    awaited.add(gather)
        self._unseen = set(self._waiting)
        for gather in awaited:
            self._await(gather)

    def _await(self, gather: WeightFlat) -> None:
        if not self._has_arrived(gather):
            self.finish()  # raises

    def _has_arrived(self, gather: WeightFlat) -> bool:
        """Waits until it has, or until the job has failed."""
        request, since = self._request, monotonic()
        while request and not request.done and not gather.arrived.wait(_LOOK_SECONDS):
            if not request.has_begun and monotonic() - since > _PATIENCE_SECONDS:
                with suppress(HorovodInternalError):  # only this wait shows in deadlock reports
                    request.comm.wait(request)
        return gather.arrived.is_set()

    @classmethod
    def are_late(cls) -> bool:
        return bool(cls._owners)

    @classmethod
    def await_before_fork(cls) -> None:
        """A child has no thread that could finish the gathers."""
        for weights in list(cls._unfinished) if runtime.current() else ():
            all(map(weights._has_arrived, weights._gathers))

    @classmethod
    def finish_all(cls) -> None:
        for weights in list(cls._unfinished):
            weights.finish()

    @classmethod
    def release(cls, param: Tensor, is_used: bool = False) -> None:
        """Wait for a parameter's values, and make it an ordinary one again."""
        self = cls._owners.get(id(param))
        if self is not None and (entry := self._waiting.get(id(param))):
            self._await(entry[1])
            if compat.current_task() < 0:
                self._unseen.discard(id(param))
                if is_used and id(param) not in self._missed:
                    self._caught[id(param)] = param
            self._waiting.pop(id(param), None)
            cls._owners.pop(id(param), None)
        set_class(param, nn.Parameter)

    def check_uses(self, trained: Iterable[tuple[Tensor, str]]) -> None:
        """These parameters have got a gradient, so the forward pass must have used them."""
        unseen = [pair for pair in trained if id(pair[0]) in self._unseen] if self._unseen else []
        missed = {id(param) for param, _ in unseen}
        self._missed |= missed
        for key in missed:
            self._caught.pop(key, None)
        self._unseen -= missed
        if stale := [name for param, name in unseen if id(param) in self._late]:
            raise RuntimeError(
                f"The forward pass has read {stale[0]!r} in a way that shard_gradients=True cannot "
                "see, as a C++ extension does, and may have got values from before the last "
                "step. Call optimizer.wait_for_weights() before such a pass."
            )

    def finish(self) -> None:
        """Wait for all weights. An error is raised once, so that a handler can load old ones."""
        request, gathers, waiting = self._request, self._gathers, self._waiting
        if request is None:
            return
        if runtime.current():  # which a forked child has not
            with suppress(HorovodInternalError):
                request.comm.wait(request)
        self._request = None
        self._gathers, self._waiting, self._late, self._unseen = [], {}, set(), set()
        self._unfinished.pop(self, None)
        for key, (param, _) in list(waiting.items()):
            self._owners.pop(key, None)
            set_class(param, nn.Parameter)
        if not self._unfinished:
            _use_mode(False)
        if request.stream is not None and request.error is None:
            request.stream.wait()
        if request.error is not None and not all(gather.arrived.is_set() for gather in gathers):
            raise request.error

    @classmethod
    def give_up_all(cls) -> None:
        """For a caller that will overwrite the weights, since the job has failed."""
        while cls._unfinished:
            with suppress(HorovodInternalError):
                cls.finish_all()


def _is_reachable_only_from_python(param: Tensor) -> bool:
    if type(param) is not nn.Parameter or not param.requires_grad or param.is_shared():
        return False
    if compat.tensors_on_memory(param) > 1:
        return False
    if compat.holders(param) == 1:
        return True
    # The last pass's graph holds it too, through one node. A further holder may be TorchScript.
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    return node is not None and compat.holders(param) == 2


def _before_compiling(_: object) -> None:
    LateWeights.finish_all()


runtime.before_shutdown(LateWeights.finish_all)
os.register_at_fork(before=LateWeights.await_before_fork)
