"""The five collectives with their gradient rules, for every framework.

Each rule gives the true gradient of the sum of the ranks' losses. The optimizer's average then
makes that one process's gradient on the joined batches. With `horovod_gradient`, a rule gives what
Horovod's does, which is off by a factor of the number of ranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hvdp.adapter.framework import Call, Collective, Framework, T
from hvdp.core import collectives as requests
from hvdp.core.collectives import Arrays
from hvdp.core.communicator import Communicator
from hvdp.core.ops import OP_NAMES, Average, Sum
from hvdp.core.request import Request


@dataclass
class Allreduce(Collective):
    """The gradient of a sum or an average is the same reduction. Other ops have none."""

    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    keeps_shape = True

    def request(self, comm: Communicator, arrays: Arrays, outs: Any, device: str) -> Request:
        return requests.Allreduce(
            comm, arrays, outs, self.op, self.prescale, self.postscale, device
        )

    def backward(
        self, framework: Framework[T], call: Call, gradients: Mapping[int, T], *saved: Any
    ) -> Sequence[T]:
        if self.op not in (Average, Sum):
            raise self.no_derivative()
        return framework.apply(call, self, list(gradients.values()))

    def no_derivative(self) -> ValueError:
        return ValueError(
            f"allreduce with op={OP_NAMES[self.op]} has no derivative. Pass its input through "
            "detach() or stop_gradient(), or combine the result of allgather yourself."
        )


@dataclass
class Allgather(Collective):
    """Each member gets its own rows of the summed gradient."""

    horovod_gradient: bool = False
    saved_dtypes = ("int64",)

    def request(self, comm: Communicator, arrays: Arrays, outs: Any, device: str) -> Request:
        return requests.Allgather(arrays, device)

    def saved(self, request: requests.Allgather, inputs: Arrays) -> Sequence[Any]:
        return [self.spans(request.rows, request.comm.rank)]

    @staticmethod
    def spans(rows: Sequence[Sequence[int]], rank: int) -> list[tuple[int, int]]:
        """Where a member's rows start and stop in each result, from all members' `rows`."""
        return [(sum(shares[:rank]), sum(shares[: rank + 1])) for shares in rows]

    def backward(
        self, framework: Framework[T], call: Call, gradients: Mapping[int, T], *saved: Any
    ) -> Sequence[T]:
        (spans,) = saved
        reduction = Allreduce(Average if self.horovod_gradient else Sum)
        totals: Sequence[Any] = reduction.backward(framework, call, gradients)
        pairs = zip(gradients, totals, strict=True)
        return [total[spans[at][0] : spans[at][1]] for at, total in pairs]


@dataclass
class Broadcast(Collective):
    """The root gets the summed gradient, and the others get zeros."""

    root_rank: int
    names: Sequence[str] | None = None
    """The tensors' names, if the ranks must agree on those too."""
    horovod_gradient: bool = False
    keeps_shape = True
    saved_dtypes = ("bool",)

    def request(self, comm: Communicator, arrays: Arrays, outs: Any, device: str) -> Request:
        return requests.Broadcast(comm, arrays, outs, self.root_rank, device, self.names)

    def saved(self, request: Request, inputs: Arrays) -> Sequence[Any]:
        return [request.comm.global_rank == self.root_rank]

    def backward(
        self, framework: Framework[T], call: Call, gradients: Mapping[int, T], *saved: Any
    ) -> Sequence[T]:
        (is_root,) = saved
        reduction = Allreduce(Average if self.horovod_gradient else Sum)
        totals = reduction.backward(framework, call, gradients)
        return [framework.keep_if(is_root, total) for total in totals]


@dataclass
class Alltoall(Collective):
    """Takes one tensor. Each row's gradient goes back to its sender; unsent rows get zeros."""

    splits: Any = None
    """How many rows go to each member; by default, equally many."""
    saved_dtypes = ("int32", "int32")

    def request(self, comm: Communicator, arrays: Arrays, outs: Any, device: str) -> Request:
        return requests.Alltoall(comm, arrays[0], self.splits, device)

    def saved(self, request: Request, inputs: Arrays) -> Sequence[Any]:
        received, sent = request.result[1], request.metadata
        return [received.tolist(), len(inputs[0]) - sum(sent)]

    def backward(
        self, framework: Framework[T], call: Call, gradients: Mapping[int, T], *saved: Any
    ) -> Sequence[T]:
        received, unsent = saved
        returned = framework.apply(call, Alltoall(received), [gradients[0]])[0]
        return [framework.pad_rows(returned, unsent)]


@dataclass
class Reducescatter(Collective):
    """Its gradient is the members' gradients, scaled and gathered."""

    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    horovod_gradient: bool = False
    saved_dtypes = ("float64",)

    def request(self, comm: Communicator, arrays: Arrays, outs: Any, device: str) -> Request:
        return requests.Reducescatter(comm, arrays, self.op, self.prescale, self.postscale, device)

    def saved(self, request: Request, inputs: Arrays) -> Sequence[Any]:
        return [self.gradient_factor(request.comm.size)]

    def gradient_factor(self, size: int) -> float:
        excess = size if self.horovod_gradient else 1
        return self.prescale * self.postscale * (excess / (1 if self.op == Sum else size))

    def backward(
        self, framework: Framework[T], call: Call, gradients: Mapping[int, T], *saved: Any
    ) -> Sequence[T]:
        (factor,) = saved
        scaled = [framework.scale(gradient, factor) for gradient in gradients.values()]
        return framework.apply(call, Allgather(self.horovod_gradient), scaled)
