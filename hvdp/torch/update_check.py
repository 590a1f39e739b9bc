"""Makes sure that all ranks begin an update of their weights from the same point.

Such an update leaves every rank with the same changes. A rank with other weights or options would
therefore spoil the result without making the replicas differ any further.
"""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from hvdp.adapter import Communicator, who_sent
from hvdp.environ import switch
from hvdp.errors import MismatchError
from hvdp.log import notice
from hvdp.torch import compat
from hvdp.torch.aliasing import checksum
from hvdp.torch.refusals import explain, fault
from hvdp.torch.tensors import to_array
from hvdp.torch.verdicts import gather, raise_problems, sides

_PROBES = 4  # of each weight; they show a change through `.data`, which has no version
_HOW_NOT_WHAT = ("foreach", "fused", "capturable")
_FORM = (id, Tensor.data_ptr, attrgetter("shape"), Tensor.stride, attrgetter("dtype"))
_is_trained = attrgetter("requires_grad")

Message = tuple[str, dict[str, Hashable], bool, bool, bytes, bytes]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Each parameter once, except those that no step could change in their present form."""
    listed = [param for group in optimizer.param_groups for param in group["params"]]
    params = dict(zip(map(id, listed), listed, strict=True))
    if {Parameter}.issuperset(map(type, listed)) and all(map(_is_trained, listed)):
        return list(params.values())  # the usual case, with no Python code run for each
    return [
        param
        for param in params.values()
        if not is_lazy(param)
        and (param.requires_grad or param.grad is not None or not fault(param))
        and not param.is_inference()
    ]


def describe(optimizer: Optimizer, param: Tensor) -> str:
    for number, group in enumerate(optimizer.param_groups):
        for index, member in enumerate(group["params"]):
            if member is param:
                return f"parameter {index} of group {number}, of shape {tuple(param.shape)}"
    return "a parameter that is in no group"


def _plain(option: object) -> Hashable:
    if type(option) in (float, bool, int, str, type(None)):
        return option
    if isinstance(option, list | tuple):
        return tuple(map(_plain, option))
    if isinstance(option, Tensor):
        return _plain(option.tolist())
    return float(option) if isinstance(option, numbers.Real) else type(option).__name__


def _options(optimizer: Optimizer) -> dict[str, Hashable]:
    keys = [key for key in optimizer.defaults if key not in _HOW_NOT_WHAT]
    return {
        f"{key!r} of group {number}": _plain(group.get(key))
        for number, group in enumerate(optimizer.param_groups)
        for key in keys
    }


def _memory(params: Sequence[Tensor]) -> list[object]:
    """Changes when a parameter moves. It is only ever compared."""
    try:
        return [list(map(read, params)) for read in _FORM]
    except RuntimeError:  # a sparse one has no address
        return [None] if len(params) == 1 else [_memory([param]) for param in params]


def _probe(param: Tensor) -> Tensor:
    values = param.detach()
    values = values.view(-1) if values.is_contiguous() else values[(0,) * (values.ndim - 1)]
    return values[:: len(values) // _PROBES + 1].detach()  # which lets go of the views between


class UpdateCheck:
    """The ordinary step costs one small message. All is compared once anything has changed."""

    def __init__(self) -> None:
        self._comm: Communicator | None = None
        self._params: list[Tensor] = []
        self._memory: list[object] = []
        self._next_memory: list[object] = []
        self._versions: list[int] = []
        self._probes: list[Tensor] = []
        self.probed: set[Tensor] = set()
        """The parameters of which this holds a view."""
        self._were_equal: set[str] = set()
        self._warned: set[str] = set()

    def _judge(self, what: str, difference: str, comm: Communicator) -> None:
        """What was never equal gets a warning, since a script may broadcast after a first step."""
        if not difference:
            self._were_equal.add(what)
        elif what in self._were_equal and not switch("HVDP_ALLOW_DIVERGENCE"):
            raise MismatchError(f"{difference} No weight has changed in this step.")
        elif what not in self._warned:
            self._warned.add(what)
            if comm.rank == 0:
                notice(difference)

    def _sample(self) -> bytes:
        values = to_array(torch.cat(self._probes)).tobytes() if self._probes else b""
        return hashlib.sha256(values).digest()[:8]

    def run(
        self, optimizer: Optimizer, comm: Communicator, name: str, is_edited: bool, note: bytes
    ) -> tuple[bool, dict[int, bytes]]:
        """Returns whether any rank has moved a parameter or `is_edited`, and the ranks' notes."""
        mine = self.message(optimizer, comm, is_edited, note)
        return self.judge(optimizer, comm, name, gather(comm, f"{name}.update", mine))

    def message(
        self, optimizer: Optimizer, comm: Communicator, is_edited: bool, note: bytes
    ) -> Message:
        """The first half of `run`, for a caller that sends it along with a message of its own."""
        params = self._params = parameters_of(optimizer)
        memory, problem = _memory(params), ""
        self._next_memory = memory
        if moved := memory != self._memory or comm is not self._comm:
            for param in filter(fault, params):
                problem = explain(f"The optimizer's {describe(optimizer, param)},", param) or ""
            # Reading a GPU's values would make every step wait for it.
            readable = [p for p in params if p.is_cpu and p.requires_grad and not problem]
            self._memory, self._probes = [], list(map(_probe, readable))
            self.probed = set(readable)
        written = self._versions != list(map(compat.version, params))
        return problem, _options(optimizer), moved or is_edited, written, self._sample(), note

    def judge(
        self, optimizer: Optimizer, comm: Communicator, name: str, everyone: Mapping[int, Message]
    ) -> tuple[bool, dict[int, bytes]]:
        problems, options, edits, writes, samples, notes = (
            dict(zip(everyone, column, strict=True))
            for column in zip(*everyone.values(), strict=True)
        )
        raise_problems(problems)
        self._judge("options", _option_difference(options), comm)
        # Weights that were never equal are compared again only once their samples agree.
        differed = "weights" not in self._were_equal
        if any(edits.values()) or any(writes.values()) or bool(sides(samples)) != differed:
            self._judge("weights", _weight_difference(optimizer, self._params, comm, name), comm)
        self._memory, self._comm = self._next_memory, comm
        return any(edits.values()), notes

    def updated(self) -> None:
        self._versions = list(map(compat.version, self._params))

    def forget(self) -> None:
        """The next `run` reports a change again, since its caller has not caught up with it."""
        self._memory = []


def _option_difference(options: Mapping[int, Mapping[str, Hashable]]) -> str:
    first = next(iter(options.values()))
    for other in options.values():
        for key in sorted({*first, *other}) if other != first else ():
            if first.get(key) != other.get(key):
                sent = who_sent({rank: each.get(key) for rank, each in options.items()})
                return (
                    f"The ranks' optimizers differ in the option {key}: {sent}. Set options, and "
                    "step or restore schedulers, alike on all ranks."
                )
    return ""


def _weight_difference(
    optimizer: Optimizer, params: Sequence[Tensor], comm: Communicator, name: str
) -> str:
    mine = tuple((tuple(p.shape), checksum(p) if p.requires_grad else None) for p in params)
    everyone = gather(comm, f"{name}.weights", mine)
    if sides(counts := {rank: len(each) for rank, each in everyone.items()}):
        raise MismatchError(
            f"The ranks' optimizers differ in their numbers of parameters: {who_sent(counts)}. "
            "Add and remove parameters on all ranks."
        )
    for at, param in enumerate(params):
        if sides(shapes := {rank: each[at][0] for rank, each in everyone.items()}):
            raise MismatchError(
                f"The optimizer's {describe(optimizer, param)}, has another shape on some ranks: "
                f"{who_sent(shapes)}. Build the same model on all ranks."
            )
    for at, param in enumerate(params):
        sums = {rank: each[at][1] for rank, each in everyone.items() if each[at][1] is not None}
        if ranks := sides(sums):
            return (
                f"The optimizer's {describe(optimizer, param)}, differs between {ranks} before "
                "the step. Call hvd.broadcast_parameters() before the first step and after "
                "loading a checkpoint, and edit weights alike on all ranks."
            )
    return ""
