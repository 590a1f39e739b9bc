"""The collectives on lists of arrays, with their derivatives.

Gradients are scaled as in the other adapters, which for some is not the exact transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvdp.core import calls, collectives, runtime
from hvdp.core.arrays import Array
from hvdp.core.communicator import Communicator
from hvdp.core.ops import OP_NAMES, Adasum, Average, Sum
from hvdp.core.process_sets import ProcessSet
from hvdp.core.request import Request
from hvdp.errors import MismatchError
from hvdp.jax.bridge import Arrays, Axes, Callback, HostCall, Shape
from hvdp.transport.base import even_counts

R = TypeVar("R", bound=Request)


@dataclass(eq=False)
class Collective(HostCall):
    """Has one result for each input. An object serves one call in the script."""

    kind: str
    name: str | None
    process_set: ProcessSet

    @property
    def comm(self) -> Communicator:
        """Looked up at each use, as the job may have been resized."""
        return runtime.communicator(self.process_set)

    @property
    def backward(self) -> tuple[str, str | None, ProcessSet]:
        """The first arguments of a collective in this one's backward pass."""
        return self.kind + ".grad", self.name, self.process_set

    def send(self, request: R) -> R:
        calls.run(self.comm, request, self.kind, self.name)
        return request

    def for_tangents(self, positions: Sequence[int]) -> Collective:
        return replace(self)

    def jvp(self, tangents: dict[int, jax.Array]) -> dict[int, jax.Array]:
        results = self.for_tangents(list(tangents))(*tangents.values())
        return dict(zip(tangents, results, strict=True))

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        """All elements travel in one message, along a last axis that no collective looks at."""
        pairs = list(zip(inputs, axes, strict=True))
        outs = self(*(x if axis is None else jnp.moveaxis(x, axis, -1) for x, axis in pairs))
        return outs, [None if axis is None else x.ndim - 1 for x, axis in pairs]


class _OverRows(Collective):
    def with_rows(self, inputs: Sequence[Shape], rows: Callable[[int, int], int]) -> list[Shape]:
        """`rows` gives a result's number of rows from the input's position and length."""
        self._require_rows([len(each.shape) for each in inputs])
        return [Shape((rows(at, len(x)), *x.shape[1:]), x.dtype) for at, x in enumerate(inputs)]

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        self._require_rows([x.ndim - (a is not None) for x, a in zip(inputs, axes, strict=True)])
        return super().vmap(inputs, axes)

    def _require_rows(self, dimensions: Sequence[int]) -> None:
        if 0 in dimensions:
            raise ValueError(f"{self.kind} works along the first axis. Reshape a scalar to (1,).")


@dataclass(eq=False)
class Allreduce(Collective):
    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0

    def run(self, *arrays: Array) -> Sequence[Array]:
        request = collectives.Allreduce(
            self.comm, arrays, None, self.op, self.prescale, self.postscale
        )
        return self.send(request).result

    def for_tangents(self, positions: Sequence[int]) -> Collective:
        kind = Allreduce if self.op in (Average, Sum) else _ReverseOnly
        return kind(self.kind, self.name, self.process_set, self.op, self.prescale, self.postscale)

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        return Allreduce(*self.backward, self.op, self.prescale, self.postscale)(*gradients)

    def vmap(self, inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        if self.op == Adasum:  # it weighs each array by its norm
            return HostCall.vmap(self, inputs, axes)
        return super().vmap(inputs, axes)


class _ReverseOnly(Allreduce):
    def evaluate(self, inputs: Arrays, shapes: Sequence[Shape] | None) -> list[jax.Array]:
        raise ValueError(
            f"allreduce with op={OP_NAMES[self.op]} has no forward-mode derivative. Pass its "
            "input through jax.lax.stop_gradient, or combine the result of allgather yourself."
        )


class Replicated(Collective):
    """Returns values that all members share as they are, and averages their gradients."""

    def evaluate(self, inputs: Arrays, shapes: Sequence[Shape] | None) -> list[jax.Array]:
        return list(inputs)

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        return Allreduce(*self.backward)(*gradients)


@dataclass(eq=False)
class Allgather(_OverRows):
    rows: Sequence[Sequence[int]] | None = None
    """Each member's share of each result, once that is known."""
    even: bool = False
    """Whether a traced function relies on equal shares."""

    def run(self, *arrays: Array) -> Sequence[Array]:
        request = self.send(collectives.Allgather(arrays))
        if not self.even:
            self.rows = request.rows
        elif any(len(set(rows)) > 1 for rows in request.rows):
            raise MismatchError(
                "Under jit, allgather needs equally many rows on all ranks, but they have "
                f"{request.rows}. Pad the arrays, or gather outside jit."
            )
        return request.result

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        known, size, self.even = self.rows, self.comm.size, self.rows is None
        return self.with_rows(inputs, lambda at, rows: sum(known[at]) if known else rows * size)

    def for_tangents(self, positions: Sequence[int]) -> Collective:
        return replace(self, rows=self.rows and [self.rows[at] for at in positions])

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        rank, mine = self.comm.rank, []
        for at, gradient in enumerate(Allreduce(*self.backward)(*gradients)):
            start = sum(self.rows[at][:rank]) if self.rows else rank * len(inputs[at])
            mine.append(gradient[start : start + len(inputs[at])])
        return mine


@dataclass(eq=False)
class Broadcast(Collective):
    root_rank: int

    def run(self, *arrays: Array) -> Sequence[Array]:
        return self.send(collectives.Broadcast(self.comm, arrays, None, self.root_rank)).result

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        (is_root,) = Callback(lambda: runtime.rank() == self.root_rank, np.bool_)()
        return [jnp.where(is_root, each, 0) for each in Allreduce(*self.backward)(*gradients)]


@dataclass(eq=False)
class Reducescatter(_OverRows):
    op: int
    prescale: float
    postscale: float

    def run(self, *arrays: Array) -> Sequence[Array]:
        request = collectives.Reducescatter(
            self.comm, arrays, self.op, self.prescale, self.postscale
        )
        return self.send(request).result

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        comm = self.comm
        return self.with_rows(inputs, lambda _, rows: even_counts(rows, comm.size)[comm.rank])

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        size = self.comm.size
        factor = self.prescale * self.postscale * (size if self.op == Sum else 1)
        gather = Allgather(*self.backward, [even_counts(len(each), size) for each in inputs])
        return gather(*(gradient * factor for gradient in gradients))


@dataclass(eq=False)
class Alltoall(_OverRows):
    """Takes one array."""

    splits: Sequence[int] | None = None
    received: Sequence[int] | None = None
    even: bool = False
    """Whether a traced function relies on equal blocks."""

    def run(self, *arrays: Array) -> Sequence[Array]:
        request = self.send(collectives.Alltoall(self.comm, arrays[0], self.splits))
        out, received = request.result
        if not self.even:
            self.splits, self.received = request.metadata, received.tolist()
        return [out]

    def shapes(self, inputs: Sequence[Shape]) -> Sequence[Shape]:
        known, self.even = self.received, self.received is None
        if self.even and self.splits is not None:
            raise ValueError("Under jit, alltoall takes no `splits`: its shape must be known.")
        return self.with_rows(inputs, lambda _, rows: sum(known) if known else rows)

    def transpose(self, gradients: Arrays, inputs: Sequence[Shape]) -> Arrays:
        (returned,) = Alltoall(*self.backward, self.received, self.splits)(*gradients)
        unsent = jnp.zeros((len(inputs[0]) - len(returned), *returned.shape[1:]), returned.dtype)
        return [jnp.concatenate([returned, unsent])]
